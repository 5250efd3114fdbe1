"""Between a list of infos and gymnasium's dict of arrays, where `_key` marks who has `key`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gym3lite._util.aliases import Array, Info


def batch_infos(infos: list[Info]) -> Info:
    if not any(infos):
        return {}
    columns: dict[str, dict[int, Any]] = {}
    for row, info in enumerate(infos):
        if info:
            for key, value in info.items():
                columns.setdefault(key, {})[row] = value
    batched: Info = {}
    for key, column in columns.items():
        if key != "final_obs" and all(isinstance(value, dict) for value in column.values()):
            batched[key] = batch_infos([column.get(row, {}) for row in range(len(infos))])
        else:
            batched[key] = _batch_column(column, len(infos), as_objects=key == "final_obs")
        batched[f"_{key}"] = mask = np.zeros(len(infos), bool)
        mask[list(column)] = True
    return batched


def _batch_column(column: dict[int, Any], num: int, *, as_objects: bool) -> Array:
    """The dtype holds every value: 0 in one row must not turn another's 0.7 into 0."""
    values = list(column.values())
    kinds = set(map(type, values))
    numbers = all(kind in (int, float, bool) or issubclass(kind, np.number) for kind in kinds)
    arrays = kinds == {np.ndarray} and len({value.shape for value in values}) == 1
    if (numbers or arrays) and not as_objects:
        stacked = np.array(values)
        batch = np.zeros((num, *stacked.shape[1:]), stacked.dtype)
        batch[list(column)] = stacked
        return batch
    batch = np.full(num, None, object)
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
