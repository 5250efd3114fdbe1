"""Send infos that hold only numbers as records in tables, and build dicts only on request.

Most envs give the same few numbers at every step, and numpy's scalars are slow to pickle. Infos
with the same keys and types share a table, so the caller can take whole columns from it.
"""

import pickle
import struct
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gym3lite._values.aliases import Array, Info

# Where an info comes from: any step but an episode's last, that one, or the reset that follows it.
OF_STEP, OF_LAST_STEP, OF_RESET = range(3)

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
_MOST_ARRAY_BYTES = 1024
_MOST_DEPTH = 3
_MOST_SCHEMAS = 1024  # that are cached. An env whose keys come and go may have hundreds.
ROW = "_row"
# Keys that have a meaning in gymnasium's batched infos, or to the drop-ins.
_RESERVED_PREFIXES = "_", "final_ob", "final_info", "gym3lite."

Entry: TypeAlias = tuple[int, int, Info]  # where the info comes from, and its row in the batch
Tables: TypeAlias = dict[bytes, bytearray]  # the records of each pickled schema
# Some tables; and by row, the other infos of steps and those of resets.
Packed: TypeAlias = tuple[Tables, dict[int, Info], dict[int, Info]]
# Each key, with a number's type, or an array's dtype and shape, or the fields of a dict.
Fields: TypeAlias = tuple[tuple[str, "type | _ArrayField | Fields"], ...]


class _ArrayField(NamedTuple):
    """An array in a record."""

    dtype: str
    shape: tuple[int, ...]


class _NotTabularError(Exception):
    """An info holds something that a record cannot."""


class Schema:
    """What the records of a table hold: a row's number, and then its info."""

    def __init__(self, origin: int, fields: Fields) -> None:
        self.origin = origin
        self.fields = fields
        self.pickled = pickle.dumps((origin, fields))
        self.dtype = np.dtype([(ROW, "<i8"), *_numpy_fields(fields)])
        self.pack = struct.Struct(f"<q{_struct_codes(fields)}").pack


def _numpy_fields(fields: Fields) -> list[Any]:
    described: list[Any] = []
    for key, field in fields:
        if isinstance(field, type):
            described.append((key, _DTYPES[_CODES[field]]))
        elif isinstance(field, _ArrayField):
            described.append((key, *field))
        else:
            described.append((key, _numpy_fields(field)))
    return described


def _struct_codes(fields: Fields) -> str:
    codes = ""
    for _, field in fields:
        if isinstance(field, type):
            codes += _CODES[field]
        elif isinstance(field, _ArrayField):
            codes += f"{np.dtype((field.dtype, field.shape)).itemsize}s"
        else:
            codes += _struct_codes(field)
    return codes


_schema = lru_cache(maxsize=_MOST_SCHEMAS)(Schema)


@lru_cache(maxsize=_MOST_SCHEMAS)
def _load_schema(pickled: bytes) -> Schema:
    return Schema(*pickle.loads(pickled))


# In a worker


def pack(entries: Iterable[Entry], tables: Tables) -> list[Entry]:
    """Add a record to `tables` for each info that fits in one, and return the other entries."""
    others = []
    for entry in entries:
        origin, row, info = entry
        values: Iterable[object] = info.values()
        try:
            schema = flat_schema(origin, *info, *map(type, values))
            if schema is None:
                values = []
                schema = _schema(origin, _flatten(info, values, _MOST_DEPTH))
            record = schema.pack(row, *values)
        except (_NotTabularError, struct.error):  # the latter for an int beyond 64 bits
            others.append(entry)
        else:
            tables.setdefault(schema.pickled, bytearray()).extend(record)
    return others


def as_dicts(entries: Iterable[Entry]) -> Packed:
    infos: dict[int, Info] = {}
    reset_infos: dict[int, Info] = {}
    for origin, row, info in entries:
        (reset_infos if origin == OF_RESET else infos)[row] = info
    return {}, infos, reset_infos


@lru_cache(maxsize=_MOST_SCHEMAS)
def flat_schema(origin: int, *keys_and_types: Any) -> Schema | None:
    """The schema of an info with these keys and then these types, if they are all numbers."""
    count = len(keys_and_types) // 2
    keys, types = keys_and_types[:count], keys_and_types[count:]
    if all(map(_is_plain, keys)) and _CODES.keys() >= set(types):
        return _schema(origin, tuple(zip(keys, types, strict=True)))
    return None


def _flatten(info: Info, values: list[object], depth: int) -> Fields:
    """Return an info's fields, and append what its record is made of to `values`."""
    fields: list[Any] = []
    for key, value in info.items():
        value_type = type(value)
        if not _is_plain(key):
            raise _NotTabularError
        if value_type in _CODES:
            fields.append((key, value_type))
            values.append(value)
        elif value_type is dict and value and depth:
            fields.append((key, _flatten(value, values, depth - 1)))
        elif value_type is np.ndarray and _is_small_array_of_numbers(value):
            fields.append((key, _ArrayField(value.dtype.str, value.shape)))
            values.append(value.tobytes())
        else:
            raise _NotTabularError
    return tuple(fields)


def _is_plain(key: object) -> bool:
    return type(key) is str and key != "" and not key.startswith(_RESERVED_PREFIXES)


def _is_small_array_of_numbers(array: Array) -> bool:
    is_numbers = array.dtype.kind in "biuf" and array.dtype.isnative
    return is_numbers and array.ndim > 0 and 0 < array.nbytes <= _MOST_ARRAY_BYTES


# In the caller


class Table:
    """The infos that have one schema.

    :ivar records: a structured array, whose names are the infos' keys
    :ivar rows: the row of each record, in no particular order
    """

    def __init__(self, pickled_schema: bytes, records: bytes) -> None:
        schema = _load_schema(pickled_schema)
        self.origin = schema.origin
        self.fields = schema.fields
        self.records = np.frombuffer(records, schema.dtype)
        self.rows = self.records[ROW].copy()


def join(parts: Iterable[Packed]) -> tuple[list[Table], dict[int, Info], dict[int, Info]]:
    """The tables of several shards or slots, and copies of their other infos."""
    chunks: dict[bytes, list[bytearray]] = {}
    infos: dict[int, Info] = {}
    reset_infos: dict[int, Info] = {}
    for tables, other_infos, other_reset_infos in parts:
        for pickled, chunk in tables.items():
            chunks.setdefault(pickled, []).append(chunk)
        if other_infos or other_reset_infos:
            infos |= {row: info.copy() for row, info in other_infos.items()}
            reset_infos |= {row: info.copy() for row, info in other_reset_infos.items()}
    joined = [Table(pickled, b"".join(records)) for pickled, records in chunks.items()]
    return joined, infos, reset_infos


def unpack(tables: Iterable[Table], infos: dict[int, Info], reset_infos: dict[int, Info]) -> None:
    """Add each record to the dict that it belongs in."""
    for table in tables:
        by_row = reset_infos if table.origin == OF_RESET else infos
        by_row.update(zip(table.rows.tolist(), _dicts(table.fields, table.records), strict=True))


def _dicts(fields: Fields, records: Array) -> list[Info]:
    infos: list[Info] = [{} for _ in range(len(records))]
    for key, field in fields:
        column: Any = records[key]
        if isinstance(field, _ArrayField):
            column = map(np.ndarray.copy, column)
        elif not isinstance(field, type):
            column = _dicts(field, column)
        elif field in _PYTHON_TYPES:
            column = column.tolist()
        for info, value in zip(infos, column):  # noqa: B905
            info[key] = value
    return infos
