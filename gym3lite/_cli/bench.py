"""`gym3lite bench`: find the fastest settings for an env."""

import os
import statistics
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from gym3lite import interop
from gym3lite._cli.check import first_line
from gym3lite._cli.measure import (
    BareLoop,
    Contestant,
    Limit,
    compete,
    lockstep,
    ratio,
    sample_actions,
    timed,
)
from gym3lite._cli.targets import Target, obstacle_in
from gym3lite._engine.limits import usable_cores
from gym3lite.env import Env

_SAME_STEP = AutoresetMode.SAME_STEP  # the default mode would count each reset as a step


def bench(target: Target, num: int, rounds: int) -> int:
    """Find the fastest number of workers for an env, and compare with gymnasium's vector envs."""
    with ExitStack() as stack:
        default = stack.enter_context(target.batch(num))
        if default.call_on_envs([lambda env: isinstance(env, Env)] * default.num)[0]:
            raise TypeError("bench takes a gymnasium, gym or dm_env env or a game, and not an Env")
        workers = len(set(default.call_on_envs([lambda env: os.getpid()] * default.num)))
        obstacle = obstacle_in(default)
        can_share = not (obstacle and obstacle.is_certain)
        cores = min(workers, usable_cores())
        limit = stack.enter_context(Limit(cores if can_share else workers, BareLoop, target=target))
        # These come before any env is in this process, because gymnasium may fork it.
        others = _start_each(_vector_envs(target, default, workers, stack, can_share=can_share))
        settings = {f"num_workers={workers}": lockstep(default)}
        if can_share:
            settings |= _start_each(_other_settings(target, num, cores, workers, stack))
        rates = compete({"limit": limit, **settings, **others}, rounds)
    shares = {name: ratio(samples, rates["limit"]) for name, samples in rates.items()}
    print(f"{'setting':<26}{'steps/s':>12}{'of the limit':>14}")
    for name in sorted(shares, key=shares.__getitem__, reverse=True):
        print(f"{name:<26}{statistics.median(rates[name]):>12,.0f}{shares[name]:>14.2f}")
    best = max(settings, key=shares.__getitem__)
    print(f"best for {num} envs: {best}, at {shares[best]:.2f} of the limit")
    for name in [name for name in others if name.startswith("gymnasium")]:
        print(f"that is {ratio(rates[best], rates[name]):.2f} times the speed of {name}")
    if obstacle and best != f"num_workers={num}":
        print(f"first let `gym3lite check` test whether {obstacle.class_name} can share a process")
    options = [best, "pad=True"] if default.num > num else [best]
    print("", target.code(num, *options), sep="\n")
    return 0


def _start_each(starters: dict[str, Callable[[], Contestant]]) -> dict[str, Contestant]:
    contestants = {}
    for name, start in starters.items():
        try:
            contestant = start()
            contestant(0.01)
        except Exception as error:  # as when two of these envs cannot be in one process
            print(f"left out {name}: {type(error).__name__}: {first_line(error)}")
        else:
            contestants[name] = contestant
    return contestants


def _other_settings(
    target: Target, num: int, cores: int, default_workers: int, stack: ExitStack
) -> dict[str, Callable[[], Contestant]]:
    def start(**options: Any) -> Contestant:
        return lockstep(stack.enter_context(target.batch(num, **options)))

    counts = sorted({1, max(1, cores // 2), cores, min(num, 2 * cores)} - {default_workers})
    starters: dict[str, Callable[[], Contestant]] = {
        f"num_workers={count}": partial(start, num_workers=count) for count in counts
    }
    return starters | {"use_subproc=False": partial(start, use_subproc=False)}


def _vector_envs(
    target: Target, default: Env, workers: int, stack: ExitStack, *, can_share: bool
) -> dict[str, Callable[[], Contestant]]:
    """Starters for gymnasium's vector envs and our drop-in, if the env is one that they take."""

    def start(vector_class: Callable[..., Any], **options: Any) -> Contestant:
        env_fns = [partial(target.env_fn, **target.env_kwargs)] * num
        envs = stack.enter_context(
            closing(vector_class(env_fns, autoreset_mode=_SAME_STEP, **options))
        )
        envs.reset()
        return timed(envs.step, sample_actions(default.ac_space, (num,)), num)

    num = default.num
    if not default.call_on_envs([lambda env: isinstance(env, gymnasium.Env)] * num)[0]:
        return {}
    starters: dict[str, Callable[[], Contestant]] = {
        "gym3lite.AsyncVectorEnv": partial(start, interop.AsyncVectorEnv, num_workers=workers),
        "gymnasium.AsyncVectorEnv": partial(start, AsyncVectorEnv),
    }
    if can_share:
        starters["gymnasium.SyncVectorEnv"] = partial(start, SyncVectorEnv)
    return starters
