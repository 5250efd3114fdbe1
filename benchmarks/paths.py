"""The native API off its plainest path."""

from contextlib import ExitStack
from functools import partial

import gym3lite
from benchmarks import workloads
from benchmarks.common import limit, print_table
from benchmarks.waiting import first_ready
from gym3lite import vectorize_gym
from gym3lite._cli.measure import compete, lockstep, ratio


def cartpoles(stack, num=64, **options):
    return lockstep(stack.enter_context(vectorize_gym(num, workloads.cartpole, **options)))


def pool(stack, *, infos):
    env = stack.enter_context(gym3lite.EnvPool(64, workloads.cartpole, batch_size=32))
    return first_ready(env, env.get_info if infos else lambda ids: None), limit(
        stack, workloads.cartpole
    )


def uneven(stack):
    env = stack.enter_context(
        vectorize_gym(16, workloads.Working, [{"cost": 1}] * 8 + [{"cost": 10}] * 8)
    )
    return lockstep(env), limit(stack, partial(workloads.Working, 5.5))


def restartable(stack):
    return cartpoles(stack, max_restarts=1), cartpoles(stack)


PAIRS = {
    "EnvPool of 64 CartPoles in batches of 32 / the limit": partial(pool, infos=False),
    "That EnvPool with get_info() / the limit": partial(pool, infos=True),
    "8 cheap envs, then 8 that cost ten times as much / the limit": uneven,
    "CartPole x 64 with max_restarts / without": restartable,
}


def paths(options):
    table = []
    for name, make in PAIRS.items():
        if options.only in name:
            with ExitStack() as stack:
                rates = compete(dict(enumerate(make(stack))), options.rounds)
            table.append({"Pair": name, "Ratio": ratio(rates[0], rates[1])})
    print_table(table)
