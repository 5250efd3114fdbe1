"""The manual's table of features is true: each is either taken or refused, as it says."""

import asyncio
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from envs import Counter
from helpers import TESTS, needs

import gym3lite

PAGE = (TESTS.parent / "docs/start.md").read_text(encoding="utf-8")
HEADER, _, *ROWS = (
    [cell.strip() for cell in line.split("|")[1:-1]]
    for line in PAGE[PAGE.index("| Feature |") :].partition("\n\n")[0].splitlines()
)


def call_and_close(front, call):
    with closing(front):
        call(front)


def of_class(kind, make, call, **options):
    call_and_close(kind(1, make, **options), call)


def drop_in(make, call, **options):
    call_and_close(gym3lite.AsyncVectorEnv([make], **options), call)


def leases(make, call, **options):
    async def lease(pool):
        async with pool.lease() as env:
            await env.reset()
            await env.step(1)
        call(pool)

    of_class(gym3lite.EnvPool, make, lambda pool: asyncio.run(lease(pool)), **options)


def evaluation(make, call, **options):
    call(gym3lite.evaluate(lambda ob, first: [1] * len(first), make, seeds=[0], **options))


def simulator(make, call, **options):
    call_and_close(gym3lite.BatchSimulator(make, **options), call)


WAYS = {
    "`vectorize_gym`": partial(of_class, gym3lite.vectorize_gym),
    "Drop-ins": drop_in,
    "`EnvPool`": partial(of_class, gym3lite.EnvPool),
    "Leases": leases,
    "`EnvManager`": partial(of_class, gym3lite.EnvManager),
    "`Collector`": partial(of_class, gym3lite.Collector),
    "`evaluate`": evaluation,
    "`BatchSimulator`": simulator,
}


def game():
    from games import Arena

    return Arena()


def two_rewards():
    env = gymnasium.wrappers.TransformReward(Counter(), lambda rew: np.array([rew, 0]))
    env.reward_space = gymnasium.spaces.Box(0, 9, (2,))
    return env


FEATURES = {
    "Games": {"make": game},
    "`pad`": {"pad": (gymnasium.spaces.Box(-np.inf, np.inf, (5,), float), Counter.action_space)},
    "Vector rewards": {"make": two_rewards},
    "`replace`": {"call": lambda front: front.replace(0, Counter)},
    "`get_state`": {"call": lambda front: front.get_state()},
    "`max_restarts`": {"max_restarts": 1},
    "`recycle_after`": {"recycle_after": 1},
    "`use_subproc=False`": {"use_subproc": False},
    "`render_mode`": {"render_mode": "rgb_array"},
}


@needs("pettingzoo")
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0].partition("]")[0].strip("[`"))
def test_feature(row):
    given = {"make": Counter, "call": id, **FEATURES[row[0].partition("]")[0].lstrip("[")]}
    found = []
    for way in HEADER[1:]:
        needs_workers = way == "Leases" or given.keys() & {"max_restarts", "recycle_after"}
        try:
            WAYS[way](**{"use_subproc": bool(needs_workers), **given})
            found.append("Yes")
        except (AttributeError, RuntimeError, TypeError, ValueError):
            found.append("No")
    assert found == [cell.replace("Not needed", "Yes") for cell in row[1:]]
