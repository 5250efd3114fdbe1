"""The Collector against the limit, and a whole training run."""

import statistics
import time
from contextlib import ExitStack, closing
from functools import partial

import cloudpickle
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import gym3lite
from benchmarks import workloads
from benchmarks.common import limit, print_table
from benchmarks.drop_ins import SAME_STEP
from gym3lite._cli.measure import compete, ratio, sample_actions, timed

STEPS = 128
WORKLOADS = {"Ant-v5 x 16": (workloads.ant, 16), "CartPole-v1 x 64": (workloads.cartpole, 64)}


class Sampled:
    """A trivial policy, with random actions like those that the limit takes."""

    def __init__(self, collector):
        self.actions = np.array(sample_actions(collector.ac_space, (), 1021 + collector.num))

    def __call__(self, ob, first):
        start = np.random.randint(1021)
        return self.actions[start : start + len(first)]


def collecting(collector):
    collect = partial(collector.collect, steps=STEPS)
    return timed(collect, [Sampled(collector)], STEPS * collector.num)


def collector_speed(options):
    table = []
    for name, (env_fn, num) in WORKLOADS.items():
        if options.only in name:
            with ExitStack() as stack:
                ours = collecting(stack.enter_context(gym3lite.Collector(num, env_fn)))
                rates = compete({"ours": ours, "limit": limit(stack, env_fn)}, options.rounds)
            table.append({"Workload": name, "Collector / the limit": ratio(*rates.values())})
    print_table(table)


class Stepper:
    """`collect` for a gymnasium vector env, with the policy in the caller."""

    def __init__(self, kind, num, **options):
        self.env = kind([workloads.cartpole] * num, **SAME_STEP, **options)
        self.ob, self.returns = self.env.reset(seed=0)[0], np.zeros(num)
        self.first, self.close = np.ones(num, bool), self.env.close

    def collect(self, policy, steps):
        columns, final_obs, returns = [], [], []
        for _ in range(steps):
            ob, ac = self.ob, policy(self.ob, self.first)
            self.ob, rew, terminated, truncated, infos = self.env.step(ac)
            columns.append((ob, ac, rew.astype("f"), terminated, truncated))
            self.first = terminated | truncated
            self.returns += rew
            if self.first.any():
                final_obs.extend(infos["final_obs"][self.first])
                returns.extend(self.returns[self.first])
                self.returns[self.first] = 0
        arrays = map(np.array, zip(*columns, strict=True))
        final_ob = np.reshape(final_obs, (-1, 4))
        return gym3lite.Experience(*arrays, final_ob, self.ob, np.array(returns))


def training(options):
    from examples import collector_ppo as ppo

    cloudpickle.register_pickle_by_value(ppo)  # as when it is run, so that no worker imports torch
    num, ppo.UPDATES = ppo.NUM_ENVS, 50
    makers = {
        "Collector": partial(gym3lite.Collector, num, workloads.cartpole, seed=0),
        "gym3lite.AsyncVectorEnv": partial(Stepper, gym3lite.AsyncVectorEnv, num),
        "SyncVectorEnv": partial(Stepper, SyncVectorEnv, num),
        "AsyncVectorEnv": partial(Stepper, AsyncVectorEnv, num, context="fork"),
    }
    returns = {name: [] for name in makers}

    def whole_run(name, seconds):
        started = time.perf_counter()
        with closing(makers[name]()) as source:
            returns[name].append(ppo.train(source.collect))
        return time.perf_counter() - started

    times = compete(
        {name: partial(whole_run, name) for name in makers}, max(1, options.rounds // 10)
    )
    print_table(
        [
            {
                "Source": name,
                "Whole run (s)": statistics.median(own),
                "Against Collector": ratio(own, times["Collector"]),
                "Final return": round(statistics.median(returns[name])),
            }
            for name, own in times.items()
        ]
    )
