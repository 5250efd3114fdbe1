"""Between a list of infos and gymnasium's dict of arrays, where `_key` marks who has `key`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gym3lite._engine.info_tables import Table
from gym3lite._values.aliases import Array, Info

_COMMON_NUMBERS = frozenset({int, float, bool, np.float64, np.float32, np.int64})


def batch_infos(infos: Mapping[int, Info], num: int) -> Info:
    """Batch infos as gymnasium does.

    :param infos: by row, in increasing order. Rows with an empty info may be left out.
    """
    columns: dict[str, dict[int, Any]] = {}
    for row, info in infos.items():
        for key, value in info.items():
            if key in columns:
                columns[key][row] = value
            else:
                columns[key] = {row: value}
    batched: Info = {}
    for key, column in columns.items():
        rows = _index(column, num)
        batched[key] = _as_objects(column, num) if key == "final_obs" else _batch(column, rows, num)
        batched[f"_{key}"] = mask = np.zeros(num, bool)
        mask[rows] = True
    return batched


def batch_table(table: Table, infos: dict[int, Info]) -> Info:
    """Like `batch_infos`, for the rows of a table and the infos of the other rows."""
    records = table.records
    has_row = table.has_row
    others = batch_infos(infos, len(records)) if infos else {}
    batched: Info = {}
    if not has_row[0]:
        if not has_row.any():
            return others
        # Keys are in the order of the first row that has each.
        for row in range(has_row.argmax()):
            batched |= {name: None for key in infos[row] for name in (key, f"_{key}")}
    for key in records.dtype.names or ():
        other = others.pop(key, None)
        mask_key = f"_{key}"
        other_mask = others.pop(mask_key, None)
        if other is None and other_mask is None:
            batched[key] = records[key].copy()
            batched[mask_key] = has_row.copy()
        elif type(other) is np.ndarray and other.ndim == 1 and other.dtype.kind in "biuf":
            batched[key] = np.where(has_row, records[key], other)
            batched[mask_key] = has_row | other_mask
        else:
            return batch_infos(dict(sorted((table.infos() | infos).items())), len(records))
    batched.update(others)
    return batched


def _index(column: dict[int, Any], num: int) -> slice | Array:
    """An index for the column's rows. A slice is quicker, and most keys are in all rows or one."""
    if len(column) == num:
        return slice(None)
    if len(column) == 1:
        (row,) = column
        return slice(row, row + 1)
    return np.array([*column])


def _batch(column: dict[int, Any], rows: slice | Array, num: int) -> Array | Info:
    """The dtype holds every value: 0 in one row must not turn another's 0.7 into 0."""
    values = [*column.values()]
    types = {*map(type, values)}
    if not types <= _COMMON_NUMBERS:
        if types == {dict} or all(issubclass(cls, dict) for cls in types):
            return batch_infos(column, num)
        are_numbers = all(cls in _COMMON_NUMBERS or issubclass(cls, np.number) for cls in types)
        are_arrays = types == {np.ndarray} and len({value.shape for value in values}) == 1
        if not (are_numbers or are_arrays):
            return _as_objects(column, num)
    stacked = np.array(values)
    if len(values) == num:
        return stacked
    batch = np.zeros((num, *stacked.shape[1:]), stacked.dtype)
    batch[rows] = stacked
    return batch


def _as_objects(column: dict[int, Any], num: int) -> Array:
    batch = np.empty(num, object)
    for row, value in column.items():
        batch[row] = value
    return batch


def split_infos(batched: Mapping[str, Any], num: int) -> list[Info]:
    infos: list[Info] = [{} for _ in range(num)]
    for key, values in batched.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in batched:
            continue
        if isinstance(values, Mapping) and key != "final_obs":
            values = split_infos(values, num)
        elif not hasattr(values, "__len__") or isinstance(values, str) or len(values) != num:
            values = [values] * num  # one value for the whole batch
        for row in np.flatnonzero(batched.get(f"_{key}", [True] * num)):
            infos[row][key] = values[row]
    return infos
