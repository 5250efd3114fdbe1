"""Between a list of infos and gymnasium's dict of arrays, where `_key` marks who has `key`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gym3lite._engine.info_tables import OF_LAST_STEP, ROW, Table, unpack
from gym3lite._values.aliases import Array, Info
from gym3lite._values.results import StepResult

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


def batch_step_infos(result: StepResult, tables: list[Table], *, is_same_step: bool) -> Info:
    """The infos that a step returns. They are either all in `tables`, or all in `result`."""
    final_obs = result.final_obs if is_same_step else {}
    if not (result.infos or result.reset_infos):
        try:
            return _batch_tables(tables, final_obs, len(result.rew)) if tables or final_obs else {}
        except _UnlikeColumnsError:
            unpack(tables, result.infos, result.reset_infos)
    infos = result.infos
    for row, final_ob in final_obs.items():
        last_step = {"final_info": infos.get(row, {}), "final_obs": final_ob}
        infos[row] = {**last_step, **result.reset_infos.get(row, {})}
    return batch_infos(dict(sorted(infos.items())), len(result.rew))


class _UnlikeColumnsError(Exception):
    """Two tables have the same key for things that do not fit in one array of numbers."""


def _batch_tables(tables: list[Table], final_obs: dict[int, Any], num: int) -> Info:
    batched: Info = {}
    endings: Info = {}
    if final_obs:
        objects = np.empty(num, object)
        has_ended = np.zeros(num, bool)
        for row, final_ob in final_obs.items():
            objects[row] = final_ob
            has_ended[row] = True
        endings = {
            "final_info": {},
            "_final_info": has_ended,
            "final_obs": objects,
            "_final_obs": has_ended.copy(),
        }
    if not tables:
        return endings
    # Keys are in the order of the first row that has each.
    first_ended = min(final_obs, default=num)
    by_first_row = [(table.rows.item(table.rows.argmin()), table.origin, table) for table in tables]
    for first_row, origin, table in sorted(by_first_row):
        if first_row >= first_ended:
            batched |= endings
        mask = np.zeros(num, bool)
        mask[table.rows] = True
        into = endings["final_info"] if endings and origin == OF_LAST_STEP else batched
        _add_columns(into, table.records, table.rows, mask)
    return batched | endings


def _add_columns(batched: Info, records: Array, rows: Array, mask: Array) -> None:
    for key in records.dtype.names or ():
        if key == ROW:
            continue
        column = records[key]
        is_dict = column.dtype.names is not None
        if key not in batched:
            shape = mask.shape + column.shape[1:]
            whole: Any = {} if is_dict else np.zeros(shape, column.dtype)
            batched[key] = whole
            batched[f"_{key}"] = mask.copy()
        else:
            whole = batched[key]
            if is_dict != (type(whole) is dict):
                raise _UnlikeColumnsError
            if not is_dict and whole.shape[1:] != column.shape[1:]:
                raise _UnlikeColumnsError
            if not is_dict and whole.dtype != column.dtype:
                batched[key] = whole = whole.astype(np.promote_types(whole.dtype, column.dtype))
            batched[f"_{key}"][rows] = True
        if is_dict:
            _add_columns(whole, column, rows, mask)
        else:
            whole[rows] = column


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
