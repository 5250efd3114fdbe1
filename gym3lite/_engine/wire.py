"""Requests and replies as bytes, for shards outside the caller's process."""

import io
import pickle
import traceback
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from gym3lite._engine.protocol import Terminated
from gym3lite._engine.shard import WHOLE, Refusal, Shard
from gym3lite._spaces.values import read_rows, write_rows
from gym3lite._util.copying import reduce_array

# Request codes. The reply to PUBLISH or STEP tells what the rows show; either may add WITH_INFOS.
PUBLISH, STEP, WITH_INFOS, CALL, RECALL = 0, 1, 2, 4, 8
# Reply codes.
DONE, FAILED = 0, 1
# In place of a list of empty infos, which is all that many envs have to say.
NO_INFOS = b"-"


class Failure(NamedTuple):
    rows: range
    text: str
    task: str = ""
    traceback: str | None = None
    exitcode: int | None = None
    refusal: Exception | None = None


def serve(shard: Shard, code: int, row: int, payload: bytes) -> tuple[int, bytes]:
    """Handle one request. An env's exception, whatever it is, becomes a reply."""
    try:
        if code == CALL:
            function, args = pickle.loads(payload)
            reply = DONE, _dump_result(shard, function(shard, *args))
        else:
            if payload:
                actions = pickle.loads(payload)
                write_rows(shard.buffers.pickled_actions, _span(shard, row), actions)
            if code & STEP:
                shard.step(row)
            plain = not (code & WITH_INFOS or shard.buffers.pickled_results)
            reply = DONE, b"" if plain else update(shard, row, code)
    except BaseException as error:
        return failed(shard, error)
    shard.status[0], shard.task = WHOLE, ""
    return reply


def failed(shard: Shard, error: BaseException) -> tuple[int, bytes]:
    if isinstance(error, Terminated):
        raise error
    failure = _describe(shard, error)
    shard.status[0], shard.task = WHOLE, ""
    return FAILED, pickle.dumps(failure)


def update(shard: Shard, row: int, code: int) -> bytes:
    try:
        listed = shard.infos(row) if code & WITH_INFOS else None
        infos = b"" if listed is None else dumps(listed) if any(listed) else NO_INFOS
    except Exception:  # reported if the caller does ask for these infos
        infos = b""
    if not shard.buffers.pickled_results:
        return infos
    shard.status[0] = row
    return dumps((read_rows(shard.buffers.pickled_results, _span(shard, row)), infos))


def pickled_infos(shard: Shard, row: int, verify: bool) -> bytes:
    """The infos as bytes, or an error that names the key that cannot make the trip."""
    infos = shard.infos(row)
    try:
        pickled = dumps(infos)
        if verify:
            pickle.loads(pickled)
        return pickled
    except Exception:
        for own_row, info in enumerate(infos, _span(shard, row).start):
            shard.status[0] = own_row
            for key, value in info.items():
                _check_round_trip(value, f"info[{key!r}]")
        raise


def _dump_result(shard: Shard, result: Any) -> bytes:
    try:
        return dumps(result)
    except Exception:
        if isinstance(result, list):
            for slot, value in zip(shard.slots, result, strict=False):
                shard.status[0] = slot.row
                _check_round_trip(value, "the result")
        raise


def _check_round_trip(value: Any, name: str) -> None:
    try:
        pickle.loads(dumps(value))
    except Exception as error:
        raise TypeError(f"{name} cannot be pickled: {error}") from None


def _span(shard: Shard, row: int) -> slice:
    return shard.rows if row == WHOLE else slice(row, row + 1)


def _describe(shard: Shard, error: BaseException) -> Failure:
    span = shard.rows_of(shard.status[0])
    rows = range(span.start, span.stop)
    if isinstance(error, Refusal):
        return Failure(rows, "", refusal=error.args[0])
    try:
        text = f"{type(error).__name__}: {error}"
    except Exception:
        text = type(error).__name__
    exitcode = None
    if isinstance(error, SystemExit):
        exitcode = int(error.code or 0) if isinstance(error.code, int | None) else 1
    return Failure(rows, text, shard.task, "".join(traceback.format_exception(error)), exitcode)


class _Pickler(pickle.Pickler):
    """Infos are full of numpy scalars and small arrays, which numpy pickles slowly."""

    dispatch_table = {  # noqa: RUF012
        np.ndarray: reduce_array,
        np.float64: lambda value: (np.float64, (float(value),)),
        np.int64: lambda value: (np.int64, (int(value),)),
    }


_file = io.BytesIO()
_pickler = _Pickler(_file, 5)  # kept, because making one costs as much as a small info


def dumps(value: Any) -> bytes:
    try:
        _pickler.dump(value)
        return _file.getvalue()
    except Exception:  # such as an instance of a class from the caller's __main__
        return bytes(cloudpickle.dumps(value))
    finally:
        _pickler.clear_memo()
        _file.seek(0)
        _file.truncate()
