"""Answer requests that come as bytes, for a shard outside the caller's process."""

import copyreg
import io
import marshal
import os
import pickle
from time import perf_counter
from typing import Any

import numpy as np

from gym3lite._engine import info_tables, pickling, protocol
from gym3lite._engine.failure_reports import describe_failure
from gym3lite._engine.protocol import (
    CALL,
    DONE,
    FAILED,
    RETIRED,
    RUNNING_SLOT,
    STEP,
    SURVIVED,
    WHOLE_SHARD,
    WITH_INFOS,
    StepOrder,
)
from gym3lite._engine.renewal import Handover, Retire
from gym3lite._engine.shard import Shard
from gym3lite._snapshots.pickling import reduce_array
from gym3lite._values.leaves import write_rows

# Infos are full of numpy scalars and small arrays, which numpy pickles slowly.
_OWN_REDUCERS: dict[type, Any] = {
    np.ndarray: reduce_array,
    np.float64: lambda value: (np.float64, (float(value),)),
    np.int64: lambda value: (np.int64, (int(value),)),
}


def serve(shard: Shard, code: int, which: int, payload: bytes) -> tuple[int, bytes]:
    """The code and the payload of the reply. An env's exception, whatever it is, becomes one."""
    reply = (RETIRED, b"") if shard.has_retired else _answer(shard, code, which, payload)
    return with_survived(shard, *reply) if shard.survived else reply


def with_survived(shard: Shard, code: int, payload: bytes) -> tuple[int, bytes]:
    failures, shard.survived = shard.survived, []
    return SURVIVED, pickle.dumps((failures, code, payload))


def _answer(shard: Shard, code: int, which: int, payload: bytes) -> tuple[int, bytes]:
    try:
        if code == CALL:
            reply = _pickle_result(shard, pickle.loads(payload)(shard))
        elif payload:
            reply = _step_as_ordered(shard, code, pickle.loads(payload))
        else:
            if code & STEP:
                shard.step()
            reply = encode_results(shard, which, code)
    except BaseException as error:
        return failure_reply(shard, error)
    shard.status[RUNNING_SLOT] = WHOLE_SHARD
    shard.task = ""
    return DONE, reply


def _step_as_ordered(shard: Shard, code: int, order: StepOrder) -> bytes:
    """Take a step that came with a StepOrder.

    For chosen slots, the reply has each one's infos, and tells how long they took together.
    """
    slots, leaves, raw_actions = order
    buffers = shard.buffers
    started = perf_counter()
    rows = shard.rows if slots is None else shard.rows_of_several(slots)
    if leaves:
        write_rows(buffers.pickled_actions, rows, leaves)
    if slots is None:
        shard.step(raw_actions)
        return encode_results(shard, WHOLE_SHARD, code)
    shard.step_several(slots, rows)
    infos = [infos_if_they_pickle(shard, slot) for slot in slots] if code & WITH_INFOS else None
    shard.status[RUNNING_SLOT] = slots[0] if len(slots) == 1 else WHOLE_SHARD
    copied = buffers.copy_rows(rows, only_pickled=True) if buffers.pickled_results else None
    return _dumps((perf_counter() - started, copied, infos))


def encode_results(shard: Shard, which: int, code: int) -> bytes:
    """The reply to a STEP or a PUBLISH: any arrays that are not shared, and any infos."""
    reply = infos_if_they_pickle(shard, which) if code & WITH_INFOS else b""
    if not shard.buffers.pickled_results:
        return reply
    shard.status[RUNNING_SLOT] = which
    return _dumps((shard.buffers.copy_rows(shard.rows_of(which), only_pickled=True), reply))


def failure_reply(shard: Shard, error: BaseException) -> tuple[int, bytes]:
    # A process that an env forked ends by its exception, and must not answer for the worker.
    if isinstance(error, protocol.Terminated) or os.getpid() != shard.pid:
        raise error
    if isinstance(error, Retire):
        return _retire(shard, error.handover)
    failure = describe_failure(error, shard.status[RUNNING_SLOT], shard.task)
    shard.status[RUNNING_SLOT] = WHOLE_SHARD
    shard.task = ""
    return FAILED, pickle.dumps(failure)


def _retire(shard: Shard, handover: Handover) -> tuple[int, bytes]:
    shard.task = "sending its last step to a new process"
    try:
        payload = _dumps(handover)
    except Exception as error:
        return failure_reply(shard, error)
    shard.has_retired = True
    shard.status[RUNNING_SLOT] = WHOLE_SHARD
    return RETIRED, payload


def infos_if_they_pickle(shard: Shard, which: int) -> bytes:
    """The infos as bytes, or b"" on failure: only a user who asks gets the error."""
    try:
        tables: info_tables.Tables = {}
        entries = shard.infos(which, tables)
        if entries and (others := info_tables.pack(entries, tables)):
            _, infos, reset_infos = info_tables.as_dicts(others)
            return _dumps((tables, infos, reset_infos))
        return marshal.dumps(tables) if tables else protocol.NO_INFOS  # far quicker than pickle
    except Exception:
        return b""


def pickled_infos(shard: Shard, which: int, *, verify: bool) -> bytes:
    """The infos as bytes, or an error that names the key that cannot make the trip."""
    infos = info_tables.as_dicts(shard.infos(which))
    try:
        pickled = _dumps(infos)
        if verify:
            pickle.loads(pickled)
        return pickled
    except Exception:
        for slot in shard.select(which):
            shard.status[RUNNING_SLOT] = slot.index
            slot_infos, reset_infos = slot.infos()
            for info in *slot_infos, *reset_infos.values():
                for key, value in info.items():
                    _check_round_trip(value, f"info[{key!r}]")
        raise


def _pickle_result(shard: Shard, result: object) -> bytes:
    try:
        return _dumps(result)
    except Exception:
        if isinstance(result, list):  # one entry per slot, so we can name the env
            for slot, value in zip(shard.slots, result, strict=False):
                shard.status[RUNNING_SLOT] = slot.index
                _check_round_trip(value, "the result")
        raise


def _check_round_trip(value: object, name: str) -> None:
    try:
        pickle.loads(_dumps(value))
    except Exception as error:
        raise TypeError(f"{name} cannot be pickled: {error}") from None


# Pickling replies


class _Pickler(pickle.Pickler):
    """Has a copy of `copyreg`'s table among its reducers, because a ChainMap would be slow."""

    dispatch_table = dict(_OWN_REDUCERS)  # noqa: RUF012


_registered: dict[type, Any] = {}
_file = io.BytesIO()
_pickler = _Pickler(_file, 5)  # kept, because making one costs as much as a small info


def _dumps(value: object) -> bytes:
    if _registered != copyreg.dispatch_table:
        _registered.clear()
        _registered.update(copyreg.dispatch_table)
        _Pickler.dispatch_table.clear()
        _Pickler.dispatch_table.update(_OWN_REDUCERS | _registered)
    try:
        _pickler.dump(value)
        return _file.getvalue()
    except Exception:  # such as an instance of a class from the caller's __main__
        return pickling.dumps_reply(value)
    finally:
        _pickler.clear_memo()
        _file.seek(0)
        _file.truncate()
