"""How an episode ended never depends on what an env puts in its own infos."""

from contextlib import closing

import numpy as np
import pytest
from envs import Counter
from helpers import assert_same, play

import gym3lite
from gym3lite import vectorize_gym

OWN_INFO = {"terminated": True, "truncated": False, "final_ob": np.ones(3)}


class Misleading(Counter):
    def step(self, action):
        return *super().step(action)[:4], {**OWN_INFO}


class AddsNotes(gym3lite.Wrapper):
    can_defer_resets = True

    def get_info(self):
        return [{**info, "note": 1} for info in self.env.get_info()]


def local():
    return vectorize_gym(1, Misleading, {"length": 3}, use_subproc=False)


STACKS = {
    "in process": local,
    "in a worker": lambda: vectorize_gym(1, Misleading, {"length": 3}),
    "with statistics": lambda: gym3lite.EpisodeStatsWrapper(local()),
    "padded": lambda: gym3lite.ConcatEnv([local()], pad=True),
    "under a user's wrapper": lambda: AddsNotes(local()),
    "nested": lambda: vectorize_gym(1, local, use_subproc=False),
}


@pytest.mark.parametrize("stack", STACKS)
def test_an_envs_own_keys_end_no_episode(stack):
    with STACKS[stack]() as env:
        own = play(env, [[1]])[1][3][0]
        assert_same({key: own[key] for key in OWN_INFO}, OWN_INFO)
        adapters = []  # gymnasium 1.1 closes one that is dropped
        for mode in "NextStep", "Disabled", "SameStep":
            adapters.append(envs := gym3lite.ToGymVectorEnv(env, mode))
            envs.reset(seed=0)
            steps = [envs.step([1]) for _ in range(3)]
            assert [(step[2][0], step[3][0]) for step in steps] == [(0, 0), (0, 0), (0, 1)]
            last_info = steps[2][4].get("final_info", steps[2][4])
            assert steps[0][4]["terminated"][0] and last_info["terminated"][0]
        single = gym3lite.ToGymEnv(env)
        single.reset(seed=0)
        assert [single.step(1)[2:4] for _ in range(3)] == [(0, 0), (0, 0), (0, 1)]


def test_nor_do_they_in_the_drop_in():
    with closing(gym3lite.AsyncVectorEnv([Misleading])) as envs:
        _, _, terminated, _, infos = envs.step(np.array([1]))
    assert (terminated[0], infos["terminated"][0]) == (False, True)


def test_statistics_count_no_false_ending():
    env = gym3lite.EpisodeStatsWrapper(local())
    env.defer_resets()
    lengths = [infos[0].get("episode_length") for *_, infos in play(env, [[1]] * 3)]
    assert lengths == [None, None, None, 3]


CALLS_AFTER_CLOSE = {
    vectorize_gym: lambda env: [
        env.observe,
        env.get_info,
        env.get_state,
        env.reset,
        lambda: env.act([0]),
        lambda: env.callmethod("pid"),
        lambda: env.set_state([b""]),
        lambda: env.replace(0, Counter),
    ],
    gym3lite.EnvPool: lambda pool: [pool.recv, pool.reset, lambda: pool.get_info([0])],
    gym3lite.EnvManager: lambda manager: [manager.reset, lambda: manager.ready_obs],
    gym3lite.Collector: lambda collector: [lambda: collector.collect(lambda ob, first: [0], 1)],
}


@pytest.mark.parametrize("front", CALLS_AFTER_CLOSE)
def test_a_batch_that_was_never_reset_says_that_it_is_closed(front):
    env = front(1, Counter, use_subproc=False)
    env.close()
    for call in CALLS_AFTER_CLOSE[front](env):
        with pytest.raises(RuntimeError, match="closed"):
            call()


def test_the_drop_in_shows_no_key_of_an_ended_episode_beside_its_reset():
    class Scoring(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"success": 1.0}

    with closing(
        gym3lite.AsyncVectorEnv([lambda: Scoring(2)] * 2, autoreset_mode="SameStep")
    ) as envs:
        envs.reset()
        assert "success" in envs.step([0, 0])[4]
        infos = envs.step([0, 0])[4]
    assert "success" in infos["final_info"]
    assert "success" not in infos
