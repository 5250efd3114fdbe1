"""Check a caller's arguments, and spread them over rows."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from gym3lite._values.aliases import (
    Array,
    Mask,
    Options,
    RowOptions,
    Seed,
)

# An Env that holds others may offer only its `callmethod` as a way to them. So our own Envs answer
# `callmethod(CALL_ON_ENVS, functions)` themselves, and do not look for it on the envs.
CALL_ON_ENVS = "call_on_envs"


class AdapterCall(str):
    """The name of a method that an adapter calls. Such a call causes no first reset.

    The name itself carries this flag, because a wrapper written for gym3 passes on nothing else.
    """


class ResetArguments(NamedTuple):
    """The arguments of `Env.reset`, with one entry per row."""

    seeds: list[int | None]
    options: list[Options]
    mask: list[bool]

    def concerns(self, rows: slice) -> bool:
        """Whether the env of these rows must have a `reset`. An empty mask concerns every env."""
        return any(self.mask[rows]) or not any(self.mask)

    def of_rows(self, rows: slice | Sequence[int]) -> "ResetArguments":
        if isinstance(rows, slice):
            return ResetArguments(self.seeds[rows], self.options[rows], self.mask[rows])
        return ResetArguments._make([values[row] for row in rows] for values in self)


class MethodArguments(NamedTuple):
    """The arguments of `Env.callmethod` that follow the method's name."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]


def whole_number(value: object, name: str, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if not least <= int(value) <= most:
        limits = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {limits}, got {value}")
    return int(value)


def positive_number(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not float(value) > 0:
        raise ValueError(f"{name} must be above 0, got {value}")
    return float(value)


def is_list(value: object) -> TypeGuard[Sequence[Any] | Array]:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def one_per_row(values: object, num: int, name: str) -> list[Any]:
    if not is_list(values):
        raise TypeError(f"{name} must be a list of {num}, got {type(values).__name__}")
    if len(values) != num:
        raise ValueError(f"{name} must be a list of {num}, got {len(values)}")
    return list(values)


def spread(value: object, num: int, name: str) -> list[Any]:
    """One value per row: a list must have `num` entries, and anything else is repeated."""
    return one_per_row(value, num, name) if is_list(value) else [value] * num


def row_seeds(seed: Seed, num: int, games: Sequence[slice] = ()) -> list[int | None]:
    """A seed for each row. An int counts up through the rows, and a game's rows share a seed."""
    if seed is None or is_list(seed):
        return [
            None if row_seed is None else whole_number(row_seed, "seed", least=0)
            for row_seed in spread(seed, num, "seed")
        ]
    current = whole_number(seed, "seed", least=0) - 1
    later_agents = {row for rows in games for row in range(rows.start + 1, rows.stop)}
    seeds: list[int | None] = []
    for row in range(num):
        if row not in later_agents:
            current += 1
        seeds.append(current)
    return seeds


def row_mask(mask: Mask, num: int) -> list[bool]:
    if mask is None:
        return [True] * num
    array = np.asarray(mask)
    if array.dtype != bool:  # ints could as well be row numbers
        raise TypeError(f"mask must hold bools, got {array.dtype}")
    if array.shape != (num,):
        raise ValueError(f"mask must have shape ({num},), got {array.shape}")
    return list(array.tolist())


def reset_arguments(
    seed: Seed, options: RowOptions, mask: Mask, num: int, games: Sequence[slice] = ()
) -> ResetArguments:
    row_options = spread(options, num, "options")
    for entry in row_options:
        if entry is not None and not isinstance(entry, Mapping):
            raise TypeError(f"options must be a dict, got {entry!r}")
    chosen = row_mask(mask, num)
    for rows in games:
        if any(chosen[rows]) and not all(chosen[rows]):
            raise ValueError(
                f"rows {rows.start} to {rows.stop - 1} are one game, which resets as a whole, "
                f"but the mask has {chosen[rows]} for them"
            )
    return ResetArguments(row_seeds(seed, num, games), row_options, chosen)


def row_states(states: object, num: int) -> list[bytes]:
    checked = one_per_row(states, num, "states")
    for index, state in enumerate(checked):
        if not isinstance(state, bytes):
            raise TypeError(f"state {index} must be bytes, got {type(state).__name__}")
    return checked


def split_call(call: MethodArguments, spans: Sequence[slice]) -> list[MethodArguments]:
    """Cut arguments that have one entry per row into those of each span of rows."""
    args, kwargs = call
    for name, values in [*enumerate(args), *kwargs.items()]:
        one_per_row(values, spans[-1].stop, f"callmethod argument {name}")
    return [
        MethodArguments(
            [values[span] for values in args], {key: values[span] for key, values in kwargs.items()}
        )
        for span in spans
    ]


def method_results(results: object, num: int, method: str) -> list[Any]:
    """Check one env's `callmethod` result. If it is None, each of its rows gets None."""
    return [None] * num if results is None else one_per_row(results, num, f"{method}()'s result")
