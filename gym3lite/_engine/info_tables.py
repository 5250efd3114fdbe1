"""Send infos that hold only numbers as rows of a table, and build dicts only on request.

Most envs give the same few numbers at every step, and numpy's scalars are slow to pickle.
"""

import pickle
import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from gym3lite._values.aliases import Array, Bools, Info

# Each type's code, which means the same to `struct` and to numpy.
_CODES: dict[type, str] = {
    float: "d",
    int: "q",
    bool: "?",
    np.float64: "d",
    np.float32: "f",
    np.int64: "q",
    np.int32: "i",
}
_PYTHON_TYPES = frozenset({float, int, bool})
_DTYPES = {"d": "<f8", "f": "<f4", "q": "<i8", "i": "<i4", "?": "?"}

# The pickled keys and types; a record for each row; and by position, the infos that do not fit.
Packed: TypeAlias = tuple[bytes, bytes, dict[int, Info]]


class _Schema(NamedTuple):
    """The keys and the types that the records have."""

    keys: tuple[str, ...]
    types: tuple[type, ...]
    pickled: bytes
    record: struct.Struct
    dtype: np.dtype[np.void]


@lru_cache(maxsize=64)
def _schema(keys: tuple[str, ...], types: tuple[type, ...]) -> _Schema | None:
    # gymnasium's batched infos give the other keys a meaning.
    is_plain = all(
        type(key) is str and key and not key.startswith(("_", "final_ob")) for key in keys
    )
    if not (is_plain and _CODES.keys() >= set(types)):
        return None
    codes = [_CODES[value_type] for value_type in types]
    dtype = np.dtype([(key, _DTYPES[code]) for key, code in zip(keys, codes, strict=True)])
    return _Schema(
        keys, types, pickle.dumps((keys, types)), struct.Struct("<" + "".join(codes)), dtype
    )


@lru_cache(maxsize=64)
def _load_schema(pickled: bytes) -> _Schema:
    return _schema(*pickle.loads(pickled))  # type: ignore[return-value]


def pack(infos: list[Info], ended: bytes) -> Packed | list[Info]:
    """Pack infos as a table if the first or the last is all numbers, and else return them.

    :param ended: a flag for each info. An episode's last info stays a dict, as trainers want it.
    """
    for example in infos[0], infos[-1]:
        if example and (schema := _schema((*example,), (*map(type, example.values()),))):
            break
    else:
        return infos
    keys, types, pickled, record, _ = schema
    records = []
    others = {}
    try:
        for position, info in enumerate(infos):
            fits = (*info,) == keys and (*map(type, info.values()),) == types
            if fits and not ended[position]:
                records.append(record.pack(*info.values()))
            else:
                records.append(bytes(record.size))
                others[position] = info
    except struct.error:  # an int beyond 64 bits
        return infos
    return pickled, b"".join(records), others


def unpack(packed: Packed) -> list[Info]:
    schema = _load_schema(packed[0])
    rows: Iterable[Iterable[object]] = schema.record.iter_unpack(packed[1])
    if not _PYTHON_TYPES.issuperset(schema.types):
        records = np.frombuffer(packed[1], schema.dtype)
        columns = [
            records[key].tolist() if value_type in _PYTHON_TYPES else records[key]
            for key, value_type in zip(schema.keys, schema.types, strict=True)
        ]
        rows = zip(*columns, strict=True)
    infos = [dict(zip(schema.keys, values)) for values in rows]  # noqa: B905
    for position, info in packed[2].items():
        infos[position] = info
    return infos


class Table(NamedTuple):
    """The infos of a whole batch, in the rows of `has_row`. The other rows' records are zeros."""

    schema: bytes
    records: Array
    has_row: Bools

    def infos(self) -> dict[int, Info]:
        infos = unpack((self.schema, self.records.tobytes(), {}))
        return {row: infos[row] for row in self.has_row.nonzero()[0].tolist()}


def join(
    parts: Sequence[Packed | list[Info]], pickled: bytes, order: list[int] | None
) -> tuple[dict[int, Info], Table]:
    """Join the shards' infos. Return copies of those that do not fit the schema, and the table.

    :param pickled: the table's schema
    :param order: where each row is among the shards' joined rows
    """
    dtype = _load_schema(pickled).dtype
    start = 0
    chunks = []
    others = {}
    for part in parts:
        if isinstance(part, tuple) and part[0] == pickled:
            _, chunk, unpacked = part
        else:
            unpacked = dict(enumerate(unpack(part) if isinstance(part, tuple) else part))
            chunk = bytes(len(unpacked) * dtype.itemsize)
        for position, info in unpacked.items():
            others[start + position] = info.copy()
        chunks.append(chunk)
        start += len(chunk) // dtype.itemsize
    records = np.frombuffer(b"".join(chunks), dtype)
    if order:
        records = records[order]
        others = {row: others[place] for row, place in enumerate(order) if place in others}
    has_row = np.frombuffer(bytearray(b"\1" * start), bool)
    for row in others:
        has_row[row] = False
    return others, Table(pickled, records, has_row)
