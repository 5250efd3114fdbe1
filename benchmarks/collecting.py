"""The Collector against the limit."""

from contextlib import ExitStack
from functools import partial

import numpy as np

import gym3lite
from benchmarks import workloads
from benchmarks.common import limit, print_table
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
