"""Each front end against the yardstick, with as many workers on both sides."""

from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

import gym3lite
from benchmarks import workloads
from benchmarks.common import CORES, SAME_STEP, actions_for, print_table, shares
from benchmarks.yardstick import Yardstick
from gym3lite._cli.measure import compete, lockstep, timed


class Workload(NamedTuple):
    env_fn: object
    num: int
    workers: int


WORKLOADS = {
    "Own CartPole x 16": Workload(workloads.own_cartpole, 16, 16),
    "Own Hopper stack x 16": Workload(workloads.own_hopper_stack, 16, 16),
    "CartPole x 16": Workload(workloads.cartpole, 16, CORES),
    "CartPole x 64": Workload(workloads.cartpole, 64, CORES),
    "FrozenLake x 64": Workload(workloads.frozen_lake, 64, CORES),
    "Hopper stack x 16": Workload(workloads.hopper_stack, 16, CORES),
    "Breakout stack x 8": Workload(workloads.breakout_stack, 8, CORES),
    "Airstriker x 4": Workload(workloads.airstriker, 4, 4),
}


def in_another_dtype(actions):
    return [batch.astype(np.float64 if batch.dtype.kind == "f" else np.int32) for batch in actions]


def contestants_for(stack, name, workload):
    env_fn, num, workers = workload
    actions = actions_for(env_fn, num)

    def keep(env):
        return stack.enter_context(closing(env))

    def drop_in(kind, actions=actions, **options):
        env = keep(kind([env_fn] * num, **options))
        env.reset()
        return timed(env.step, actions, num)

    contestants = {
        "yardstick": timed(keep(Yardstick(env_fn, num, workers, actions[0])).step, actions, num),
        "Native": lockstep(keep(gym3lite.vectorize_gym(num, env_fn))),
        "AsyncVectorEnv": drop_in(gym3lite.AsyncVectorEnv, **SAME_STEP),
        "In next-step mode": drop_in(gym3lite.AsyncVectorEnv),
        "With another dtype": drop_in(
            gym3lite.AsyncVectorEnv, in_another_dtype(actions), **SAME_STEP
        ),
        "SubprocVecEnv": drop_in(gym3lite.SubprocVecEnv),
    }
    if name == "CartPole x 64":
        members = [gym3lite.vectorize_gym(num // 4, env_fn) for _ in range(4)]
        contestants["ConcatEnv of four"] = lockstep(keep(gym3lite.ConcatEnv(members)))
        crowded = keep(Yardstick(env_fn, num, 4 * workers, actions[0]))
        contestants["Yardstick with that many workers"] = timed(crowded.step, actions, num)
    return contestants


def against_the_yardstick(options):
    table = []
    for name, workload in WORKLOADS.items():
        if options.only in name:
            with ExitStack() as stack:
                rates = compete(contestants_for(stack, name, workload), options.rounds)
            table.append({"Workload": name, **shares(rates, base="yardstick")})
    print_table(table)
