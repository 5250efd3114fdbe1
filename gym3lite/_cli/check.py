"""`gym3lite check`: test an env's values, seeding, isolation and snapshots."""

import os
import random
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gym3lite._cli.measure import sample_actions
from gym3lite._cli.targets import Target, obstacle_in
from gym3lite._engine import generators
from gym3lite._engine.simulation import describe_difference
from gym3lite._values.aliases import Array, Bools, Info
from gym3lite._values.leaves import Tree
from gym3lite.env import Env, read_step
from gym3lite.errors import NotSupportedError, SubprocError, SubprocTimeoutError
from gym3lite.types import OpaqueType, ValType

_SNAPSHOTS = 10
_REPLAY_STEPS = 30
_TRIES_TO_SHARE = 3
_SEEDING_REMEDY = "call super().reset(seed=seed), and draw every random number from self.np_random"
_PACKAGE = Path(__file__).parent.parent
_FRAME = re.compile(r'File "(.+)", line (\d+),? in (\S+)')
_ARRAYS = np.ndarray | np.generic
# Other objects may have no `==`, and would then always differ.
_COMPARABLE = Number, str, bytes, set, frozenset
# RecordEpisodeStatistics and Monitor note here how long an episode took.
_CLOCK = "['episode']['t']"


class _Result(NamedTuple):
    """An env's result after one step. `idle` marks the rows of a game that sit it out."""

    rew: Array
    ob: object
    first: Bools
    info: list[Info]
    idle: Bools


class _FindingError(Exception):
    """What is wrong, and the remedy."""


def check(target: Target, steps: int, timeout: float | None) -> int:
    """Check an env's values, its seeding, its isolation and its snapshots."""
    checks = _Checks(partial(target.batch, timeout=timeout), steps)
    checks.report("values", checks.values, needs=[])
    checks.report("seeding", checks.seeding, needs=["values"])
    checks.report("isolation", checks.isolation, needs=["values", "seeding"])
    checks.report("snapshots", checks.snapshots, needs=["values"])
    return 1 if checks.failed else 0


class _Checks:
    """Each raises _FindingError or SubprocError if it fails, and NotSupportedError if it is moot.

    :param batch: builds a batch of the env
    """

    def __init__(self, batch: Callable[..., Env], steps: int) -> None:
        self._batch = batch
        self._steps = steps
        self.failed: list[str] = []
        self._tip = ""  # to print if the check that is running passes

    def report(self, name: str, test: Callable[[], None], needs: list[str]) -> None:
        try:
            if blocker := next((needed for needed in needs if needed in self.failed), None):
                raise NotSupportedError(f"mend {blocker} first")
            test()
        except NotSupportedError as error:
            print(f"n/a   {name}: {error}", flush=True)
        except _FindingError as error:
            self._fail(name, *error.args)
        except SubprocError as error:
            self._fail(name, first_line(error), _remedy_for(error))
        else:
            print(f"ok    {name}: {self._tip}" if self._tip else f"ok    {name}", flush=True)
            self._tip = ""

    def _fail(self, name: str, problem: str, remedy: str) -> None:
        self.failed.append(name)
        print(f"FAIL  {name}: {problem}\n      remedy: {remedy}", flush=True)

    def values(self) -> None:
        with self._batch(1) as env:
            tree = Tree(env.ob_space, "ob")
            for step, result in enumerate(_run_plan(env, self._steps)):
                _check_values(tree, result, step)

    def seeding(self) -> None:
        with self._batch(1, seed=0) as env, self._batch(1, seed=0) as other:
            expected = _run_plan(env, self._steps)
            actual = _run_plan(other, self._steps)
            _compare(expected, actual, "two runs with one seed differ", _SEEDING_REMEDY)
            env.reset(seed=0)
            # An info may well count over all episodes, as Atari's `frame_number` does.
            _compare(
                _without_infos(expected),
                _without_infos(_run_plan(env, self._steps)),
                "a used env differs from a new one after reset(seed=0)",
                "make reset() set everything that step() changes",
            )

    def isolation(self) -> None:
        with self._batch(2, seed=0, num_workers=2) as apart:
            obstacle = obstacle_in(apart)
            if obstacle and obstacle.is_certain:
                raise NotSupportedError("it needs a process of its own, and gets one")
            expected = _run_plan(apart, self._steps)
        with self._two_together() as together:
            before = together.call_on_envs([_process_state] * together.num)[0]
            actual = _run_plan(together, self._steps)
            after = together.call_on_envs([_process_state] * together.num)[0]
        shared = " and ".join(name for name, state in before.items() if state != after[name])
        _compare(
            expected,
            actual,
            "envs that share a process disturb each other",
            f"keep state on the instance, not in {shared or 'globals or on the class'}; "
            "until then, leave num_workers unset",
        )
        if obstacle:
            self._tip = f'for speed, put "shares_process": True in {obstacle.class_name}.metadata'

    def _two_together(self) -> Env:
        """Build two envs in one process. Sharing is to blame only if the second always fails."""
        errors: list[SubprocError] = []
        while len(errors) < _TRIES_TO_SHARE:
            try:
                env = self._batch(2, seed=0, num_workers=1)
            except SubprocError as error:
                if 0 in error.env_indices or isinstance(error, SubprocTimeoutError):
                    raise
                errors.append(error)
            else:
                if not errors:
                    return env
                env.close()
                raise errors[0]
        raise NotSupportedError("two cannot share a process, so each gets its own")

    def snapshots(self) -> None:
        length = max(_REPLAY_STEPS, self._steps // _SNAPSHOTS)
        remedy = (
            "keep all state, generators included, in the env's attributes, or give it "
            "get_state() and set_state(state) that cover it all"
        )
        if causes := [name for name in ("seeding", "isolation") if name in self.failed]:
            remedy = f"mend {causes[0]} first, which is the likely cause"
        with self._batch(1, seed=0) as env, self._batch(1, seed=0) as other:
            saves = [(env.get_state(), _run_plan(env, length)) for _ in range(_SNAPSHOTS)]
            unsaved = [result for _ in saves for result in _run_plan(other, length)]
            for state, expected in random.Random(0).sample(saves, len(saves)):
                other.set_state(state)
                problem = "a restored env differs from the original"
                _compare(expected, _run_plan(other, length), problem, remedy)
        saved = [result for _, part in saves for result in part]
        if "seeding" not in self.failed and _first_difference(unsaved, saved):
            with self._batch(1, seed=0) as control:
                again = [result for _ in saves for result in _run_plan(control, length)]
            _compare(unsaved, again, "two runs with one seed sometimes differ", _SEEDING_REMEDY)
            problem = "a run that is saved differs from one that is not"
            _compare(unsaved, saved, problem, "make its get_state() only read")


def _process_state(env: object) -> dict[str, object]:
    """What all envs in a worker have in common, by names that a remedy can use."""
    return {
        **generators.states(),
        "os.environ": dict(os.environ),
        "the working directory": os.getcwd(),
    }


def _check_values(tree: Tree, result: _Result, step: int) -> None:
    if (bad_rewards := result.rew[~np.isfinite(result.rew)]).size:
        raise _FindingError(f"the reward is {bad_rewards[0]} at step {step}", "return a finite one")
    finals = [info["final_ob"] for info in result.info if "final_ob" in info]
    for parts in [leaf[~result.idle] for leaf in tree.flatten(result.ob)], tree.stack(finals):
        for leaf, part in zip(tree.leaves, parts, strict=True):
            if (outside := _first_outside(leaf.type, part)) is not None:
                raise _FindingError(
                    f"{leaf.name} has {outside} at step {step}, which is outside its space",
                    "find where the NaN comes from"
                    if outside == "nan"
                    else "widen observation_space, or clip the observation",
                )


def _first_outside(leaf: ValType, batch: Array) -> str | None:
    if isinstance(leaf, OpaqueType):
        return next((repr(value) for value in batch if not leaf.space.contains(value)), None)
    outside = batch[~((leaf.eltype.low <= batch) & (batch <= leaf.eltype.high))]
    return str(outside[0]) if outside.size else None


# Comparing runs


def _run_plan(env: Env, steps: int) -> list[_Result]:
    """The env's result now, and after each of a fixed series of actions."""
    results = [_Result(*env.observe(), env.get_info(), ~read_step(env).alive)]
    for ac in sample_actions(env.ac_space, (env.num,), steps):
        env.act(ac)
        results.append(_Result(*env.observe(), env.get_info(), ~read_step(env).alive))
    return results


def _without_infos(run: list[_Result]) -> list[_Result]:
    return [result._replace(info=[]) for result in run]


def _compare(expected: list[_Result], actual: list[_Result], problem: str, remedy: str) -> None:
    if difference := _first_difference(expected, actual):
        if difference.is_only_in_infos:
            remedy = (
                f"only infos differ, which is harmless if this is a time or an id; else {remedy}"
            )
        raise _FindingError(f"{problem} {difference.text}", remedy)


class _Difference(NamedTuple):
    """The first difference between two runs."""

    text: str
    is_only_in_infos: bool


def _first_difference(expected: list[_Result], actual: list[_Result]) -> _Difference | None:
    """A difference in the infos counts only if there is no other."""
    for names in ("rew", "ob", "first"), ("info",):
        for step, (wanted, got) in enumerate(zip(expected, actual, strict=True)):
            for name in names:
                for text in _differences(name, getattr(wanted, name), getattr(got, name)):
                    return _Difference(f"at step {step}: {text}", name == "info")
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


# Explaining a worker's error


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _remedy_for(error: SubprocError) -> str:
    frames = _FRAME.findall(error.remote_traceback or "")
    text = first_line(error)
    if "most recent call first" in (error.remote_traceback or ""):
        frames.reverse()
    path, line, function = frames[-1] if frames else ("", "", "")
    place = f" at {path}:{line}, in {function}" if frames else ""
    is_our_check = Path(path).is_relative_to(_PACKAGE)
    if isinstance(error, SubprocTimeoutError):
        return f"find what it waits for{place}, or raise --timeout if it is only slow"
    if error.exitcode is not None and error.remote_type is None:
        return f"find what ends its process{place}; until then, train with max_restarts"
    if "pickled" in text and is_our_check:
        return "keep that value out of the info, or make it picklable"
    if "in its constructor" in text and (is_our_check or error.remote_type is TypeError):
        return "check the env's -k arguments, and that it is a gymnasium env"
    if is_our_check:
        return "return what the space declares, or change the space"
    return f"mend the error{place}"
