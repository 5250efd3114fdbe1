"""`gym3lite check`"""

import random
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from gym3lite._cli.measure import sample_actions
from gym3lite._cli.targets import Target
from gym3lite._engine.batch import describe_difference
from gym3lite._rows.games import idle_rows
from gym3lite._spaces.values import Tree
from gym3lite._util.aliases import Array, Bools
from gym3lite.env import Env
from gym3lite.errors import NotSupportedError, SubprocError
from gym3lite.types import OpaqueType, ValType

# What `observe` returns, then final observations, and the rows of a game that are idle.
_Shown: TypeAlias = tuple[Array, object, Bools, list[object], Bools]

_SNAPSHOTS, _REPLAY_STEPS = 10, 30


class _FindingError(Exception):
    """What is wrong, and the remedy."""


def check(target: Target, steps: int) -> int:
    """Check an env's values, its seeding, its isolation and its snapshots."""
    failed: list[str] = []

    def report(name: str, test: Callable[[Target, int], None], needs: list[str]) -> None:
        verdict, detail = "ok", ""
        try:
            if blocker := next((one for one in needs if one in failed), None):
                raise NotSupportedError(f"mend {blocker} first")
            test(target, steps)
        except NotSupportedError as error:
            verdict, detail = "n/a", str(error)
        except _FindingError as error:
            verdict, detail = "FAIL", "{}\n      remedy: {}".format(*error.args)
        except SubprocError as error:
            remedy = (
                "fix this error; for a value, return what the space declares, or change the space"
            )
            verdict, detail = "FAIL", f"{_first_line(error)}\n      remedy: {remedy}"
        failed.extend([name] if verdict == "FAIL" else [])
        print(f"{verdict:<6}{name}{': ' if detail else ''}{detail}", flush=True)

    report("values", _check_values, [])
    report("seeding", _check_seeding, ["values"])
    report("isolation", _check_isolation, ["values", "seeding"])
    report("snapshots", _check_snapshots, ["values"])
    return 1 if failed else 0


def _check_values(target: Target, steps: int) -> None:
    with target.batch(1) as env:
        tree = Tree(env.ob_space, "ob")
        for step, (rew, ob, _, finals, idle) in enumerate(_play(env, steps)):
            if not np.isfinite(rew).all():
                raise _FindingError(
                    f"the reward is {rew[~np.isfinite(rew)][0]} at step {step}",
                    "return a finite one",
                )
            for parts in [leaf[~idle] for leaf in tree.flatten(ob)], tree.stack(finals):
                for leaf, part in zip(tree.leaves, parts, strict=True):
                    if (stray := _first_stray(leaf.type, part)) is not None:
                        raise _FindingError(
                            f"{leaf.name} has {stray} at step {step}, which is outside its space",
                            "widen observation_space, or clip the observation",
                        )


def _first_stray(leaf: ValType, batch: Array) -> str | None:
    if isinstance(leaf, OpaqueType):
        return next((repr(value) for value in batch if not leaf.space.contains(value)), None)
    outside = batch[~((leaf.eltype.low <= batch) & (batch <= leaf.eltype.high))]
    return str(outside[0]) if outside.size else None


def _check_seeding(target: Target, steps: int) -> None:
    with target.batch(1, seed=0) as one, target.batch(1, seed=0) as other:
        expected = _play(one, steps)
        _compare(
            expected,
            _play(other, steps),
            "two runs with one seed differ",
            "call super().reset(seed=seed), and draw every random number from self.np_random",
        )
        one.reset(seed=0)
        _compare(
            expected,
            _play(one, steps),
            "a used env differs from a new one after reset(seed=0)",
            "make reset() set everything that step() changes",
        )


def _check_isolation(target: Target, steps: int) -> None:
    with target.batch(2, seed=0, num_workers=2) as apart:
        expected = _play(apart, steps)
    try:
        together = target.batch(2, seed=0, num_workers=1)
    except SubprocError:
        raise NotSupportedError("two cannot share a process, so each gets its own") from None
    with together:
        _compare(
            expected,
            _play(together, steps),
            "envs that share a process disturb each other",
            "keep state on the instance, not in globals, on the class or in numpy's global "
            "generator; until then, pass num_workers=num",
        )


def _check_snapshots(target: Target, steps: int) -> None:
    length = max(_REPLAY_STEPS, steps // _SNAPSHOTS)
    remedy = (
        "keep all state, generators included, in the env's attributes, or give it "
        "get_state() and set_state(state) that cover it all"
    )
    with target.batch(1, seed=0) as env, target.batch(1, seed=0) as other:
        saves = [(env.get_state(), _play(env, length)) for _ in range(_SNAPSHOTS)]
        never_saved = [_play(other, length) for _ in saves]
        for state, expected in random.Random(0).sample(saves, len(saves)):
            other.set_state(state)
            problem = "a restored env differs from the original"
            _compare(expected, _play(other, length), problem, remedy)
    saved = [shown for _, part in saves for shown in part]
    unsaved = [shown for part in never_saved for shown in part]
    if _first_difference(unsaved, saved):
        with target.batch(1, seed=0) as control:  # an env that no seed fixes differs anyway
            again = [shown for _ in saves for shown in _play(control, length)]
        if not _first_difference(unsaved, again):
            remedy = "make its get_state() only read"
            _compare(unsaved, saved, "a run that is saved differs from one that is not", remedy)


def _play(env: Env, steps: int) -> list[_Shown]:
    """What the env shows now, and after each of a fixed series of actions."""
    shown: list[_Shown] = []
    for ac in [None, *sample_actions(env.ac_space, (env.num,), steps)]:
        if ac is not None:
            env.act(ac)
        rew, ob, first = env.observe()
        infos = env.get_info() if first.any() else []
        finals = [info["final_ob"] for info in infos if "final_ob" in info]
        shown.append((rew, ob, first, finals, idle_rows(env)))
    return shown


def _compare(expected: list[_Shown], found: list[_Shown], problem: str, remedy: str) -> None:
    if difference := _first_difference(expected, found):
        raise _FindingError(f"{problem} {difference}", remedy)


def _first_difference(expected: list[_Shown], found: list[_Shown]) -> str | None:
    for step, (one, other) in enumerate(zip(expected, found, strict=True)):
        for name, wanted, got in zip(("rew", "ob", "first"), one, other, strict=False):
            if difference := _describe(name, wanted, got):
                return f"at step {step}: {difference}"
    return None


def _describe(name: str, wanted: Any, got: Any) -> str | None:
    if data_equivalence(wanted, got, exact=True):
        return None
    if isinstance(wanted, dict | tuple):
        keys = wanted if isinstance(wanted, dict) else range(len(wanted))
        parts = (_describe(f"{name}[{key!r}]", wanted[key], got[key]) for key in keys)
        return next(filter(None, parts), None)
    if wanted.dtype == object:
        return f"{name} is {got} and not {wanted}"
    return describe_difference(name, wanted, got)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
