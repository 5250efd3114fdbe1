"""Play an env by a fixed plan, and find where two such runs differ."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from gym3lite._cli.measure import sample_actions
from gym3lite._engine.simulation import describe_difference
from gym3lite._values.aliases import Array, Bools, Info
from gym3lite.env import Env, read_step

_ARRAYS = np.ndarray | np.generic
# Other objects may have no `==`, and would then always differ.
_COMPARABLE = Number, str, bytes, set, frozenset
# RecordEpisodeStatistics and Monitor note here how long an episode took.
_CLOCK = "['episode']['t']"


class Shown(NamedTuple):
    """What an env shows after one step. `idle` marks the rows of a game that sit it out."""

    rew: Array
    ob: object
    first: Bools
    info: list[Info]
    idle: Bools


class Difference(NamedTuple):
    """The first between two runs."""

    text: str
    is_only_in_infos: bool


def run_plan(env: Env, steps: int) -> list[Shown]:
    """What the env shows now, and after each of a fixed series of actions."""
    shown = [Shown(*env.observe(), env.get_info(), ~read_step(env).alive)]
    for ac in sample_actions(env.ac_space, (env.num,), steps):
        env.act(ac)
        shown.append(Shown(*env.observe(), env.get_info(), ~read_step(env).alive))
    return shown


def first_difference(expected: list[Shown], found: list[Shown]) -> Difference | None:
    for names in ("rew", "ob", "first"), ("info",):
        for step, (one, other) in enumerate(zip(expected, found, strict=True)):
            for name in names:
                for text in _differences(name, getattr(one, name), getattr(other, name)):
                    return Difference(f"at step {step}: {text}", name == "info")
    return None


def _differences(name: str, wanted: Any, got: Any) -> Iterator[str]:
    if name.endswith(_CLOCK):
        return
    if isinstance(wanted, Mapping) and isinstance(got, Mapping):
        if wanted.keys() != got.keys():
            yield f"{name} has the keys {list(got)} and not {list(wanted)}"
            return
        for key in wanted:
            yield from _differences(f"{name}[{key!r}]", wanted[key], got[key])
    elif _is_sequence(wanted) and _is_sequence(got):
        if len(wanted) != len(got):
            yield f"{name} has {len(got)} entries and not {len(wanted)}"
            return
        for index, pair in enumerate(zip(wanted, got, strict=True)):
            yield from _differences(f"{name}[{index}]", *pair)
    elif is_dataclass(wanted) and type(wanted) is type(got):
        for key in (field.name for field in fields(wanted)):
            yield from _differences(f"{name}.{key}", getattr(wanted, key), getattr(got, key))
    elif isinstance(wanted, _ARRAYS | float) and isinstance(got, _ARRAYS | float):
        yield from filter(None, [_array_difference(name, np.asarray(wanted), np.asarray(got))])
    elif type(wanted) is not type(got) or (isinstance(wanted, _COMPARABLE) and wanted != got):
        yield f"{name} is {got!r} and not {wanted!r}"


def _is_sequence(value: object) -> bool:
    holds_objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim > 0
    return holds_objects or isinstance(value, list | tuple)


def _array_difference(name: str, wanted: Array, got: Array) -> str | None:
    if wanted.shape != got.shape:
        return f"{name} has the shape {got.shape} and not {wanted.shape}"
    if wanted.dtype.kind in "biufc" and got.dtype.kind in "biufc":
        return describe_difference(name, wanted, got)
    is_same = wanted.dtype == object or np.array_equal(wanted, got)
    return None if is_same else f"{name} is {got} and not {wanted}"
