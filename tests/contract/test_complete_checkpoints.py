"""A checkpoint holds all that the rest of a run depends on, however the batch is stepped."""

import os
import random
import threading
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest
from helpers import START_METHODS, assert_same, needs, play, run_script

from gym3lite import (
    BatchSimulator,
    Collector,
    ConcatEnv,
    EnvManager,
    EnvPool,
    EpisodeStatsWrapper,
    FromGymEnv,
    SubprocEnv,
    ToGymVectorEnv,
    vectorize_gym,
)


class Short(gymnasium.Env):
    metadata = {"shares_process": True}  # noqa: RUF012
    observation_space = gymnasium.spaces.Box(0, 99, (2,))
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, length=3):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.float32([0, self.np_random.random()]), {}

    def step(self, action):
        self.steps += 1
        ob = np.float32([self.steps, self.np_random.random()])
        return ob, action + ob[1], self.steps == self.length, False, {"steps": self.steps}


class Long(Short):
    metadata = Short.metadata
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=5):
        super().__init__(length)


def short_batch():
    return FromGymEnv(Short())


def steps(env, count):
    return play(env, [[1] * env.num] * count), env.row_names


def kill(env, row=0):
    pid = env.call_on_envs([lambda _: os.getpid()] * env.num)[row]
    worker = psutil.Process(pid)
    worker.kill()
    worker.wait(60)


def curriculum(env):
    """The rest of a run, in which each row gets another env."""
    seen = [steps(env, 6)]
    for row in range(env.num):
        env.replace(row, Short, {"length": 2}, name=f"tiny {row}")
    return *seen, steps(env, 9)


BATCHES = {
    "here": partial(vectorize_gym, 2, Short, use_subproc=False, pad=True),
    **{
        method: partial(vectorize_gym, 2, Short, pad=True, start_method=method)
        for method in START_METHODS
    },
    "recycled": partial(vectorize_gym, 2, Short, pad=True, recycle_after=2),
    "wrapped": lambda seed: EpisodeStatsWrapper(
        ConcatEnv([vectorize_gym(1, Short, pad=True, seed=seed + row) for row in range(2)])
    ),
    "nested": lambda seed: SubprocEnv(lambda: vectorize_gym(1, Short, None, False, seed=seed)),
}


@pytest.mark.parametrize("kind", BATCHES)
def test_a_batch_that_was_built_at_start_up_goes_on_after_swaps(kind):
    later = Short if kind == "nested" else Long
    with BATCHES[kind](seed=0) as env, BATCHES[kind](seed=7) as resumed:
        env.reset(seed=3)
        env.replace(0, later, {"length": 4}, name="swapped")
        steps(env, 4)
        env.replace(env.num - 1, lambda: later(6), name="pending")
        states = env.get_state()
        expected = curriculum(env)
        for batch in resumed, env:
            batch.set_state(states)
            assert batch.row_names[0] == "swapped"
            assert_same(curriculum(batch), expected)
    assert expected[0][1][-1] == "pending"


@pytest.mark.parametrize("use_subproc", [False, True])
def test_going_back_to_before_a_swap_brings_the_first_env_back(use_subproc):
    with vectorize_gym(2, Short, None, use_subproc, seed=0, pad=True, row_names=["a", "b"]) as env:
        states = env.get_state()
        expected = steps(env, 7), env.ac_mask
        env.replace(0, Long)
        steps(env, 3)
        env.replace(1, Long)
        env.set_state(states)
        assert_same((steps(env, 7), env.ac_mask), expected)


def test_a_refused_state_leaves_swaps_as_they_were():
    lock = threading.Lock()

    def prepared():
        env = vectorize_gym(2, Short, use_subproc=False, seed=0, pad=True)
        env.replace(0, lambda: lock and Long(), name="swapped")
        steps(env, 3)
        env.replace(1, lambda: lock and Long(), name="pending")
        return env

    with (
        prepared() as env,
        prepared() as expected,
        vectorize_gym(2, Short, seed=1, pad=True) as other,
    ):
        other.replace(1, Long, {"length": 1})
        steps(other, 3)
        first, second = other.get_state()
        with pytest.raises(ValueError, match=r"env 1: .*corrupt"):
            env.set_state([first, second[:50] + second[51:]])
        assert_same(curriculum(env), curriculum(expected))
        with pytest.raises(ValueError, match=r"Long .* does not pickle.* Call replace\(\)"):
            vectorize_gym(2, Short, None, False, pad=True).set_state(prepared().get_state())


@pytest.mark.parametrize("before", [1, 3])
@pytest.mark.parametrize("is_deferred", [False, True])
@pytest.mark.parametrize("env_fn", [Short, short_batch])
def test_a_state_holds_a_restart_that_is_yet_to_be_reported(env_fn, is_deferred, before):
    def rest(env):
        seen = steps(env, 5)
        kill(env)
        return seen, steps(env, 5)

    def without_causes(value):
        if isinstance(value, list | tuple):
            return list(map(without_causes, value))
        if isinstance(value, dict):
            return {**value, "restarted": "restarted" in value}
        return value

    build = partial(vectorize_gym, 1, env_fn, seed=0, max_restarts=2)
    with build() as env, build() as resumed:
        for batch in env, resumed:
            batch.defer_resets(enabled=is_deferred)
        steps(env, before)
        shown = env.observe()
        kill(env)
        resumed.set_state(env.get_state())
        assert_same(resumed.observe(), shown)
        expected = without_causes(rest(env))
        assert_same(without_causes(rest(resumed)), expected)
    numbers = [step[1][0, 1] for seen, _ in expected for step in seen[1:] if step[2][0]]
    assert len(set(numbers)) == len(numbers) >= 2


def test_a_planner_takes_a_batchs_state_unless_its_episode_is_lost():
    with vectorize_gym(1, Short, seed=0, max_restarts=1) as env, BatchSimulator(Short) as simulator:
        (state,) = env.get_state()
        assert_same(simulator.step(1, state)[1], steps(env, 1)[0][-1][1][0])
        kill(env)
        with pytest.raises(ValueError, match="lost in a restart"):
            simulator.step(1, *env.get_state())


@pytest.mark.parametrize("start_method", START_METHODS)
def test_a_new_process_finds_the_scripts_own_envs(start_method):
    script = f"""
        import pathlib, pickle, gymnasium, gym3lite
        class Scaled(gymnasium.RewardWrapper):
            def reward(self, reward): return reward * SCALE
        def make(length): return Scaled(gymnasium.make("CartPole-v1", max_episode_steps=length))
        SCALE = 3
        if __name__ == "__main__":
            path = pathlib.Path("saved")
            kwargs = {{"id": "CartPole-v1", "max_episode_steps": 2}}
            options = dict(seed=0, num_workers=2, start_method="{start_method}")
            env = gym3lite.vectorize_gym(2, None, kwargs, **options)
            if path.exists():
                env.set_state(pickle.loads(path.read_bytes()))
            else:
                env.replace(0, make, {{"length": 3}})
                for _ in range(3):
                    env.act([0, 0])
                env.replace(1, lambda: make(4))
                path.write_bytes(pickle.dumps(env.get_state()))
            for _ in range(6):
                env.act([0, 0])
                print(env.observe())
        """
    printed = run_script(script)
    assert (run_script(script), "[3., 3.]" in printed[0]) == (printed, True)


def test_an_adapters_state_holds_the_swaps_below_it():
    def build():
        return ToGymVectorEnv(vectorize_gym(1, Short, None, False, seed=0, pad=True))

    envs, resumed = build(), build()
    envs.reset()
    envs.env.replace(0, Long)
    for _ in range(5):
        envs.step(np.ones(1, int))
    resumed.set_state(envs.get_state())
    assert_same(*([one.step(np.ones(1, int)) for _ in range(9)] for one in (envs, resumed)))


# The other ways of stepping


def noisy(ob, first, ac_mask):
    noise = np.random.rand(*ac_mask.shape) + random.random()
    return (noise * ac_mask).argmax(1)


def noisy_by_torch(ob, first, ac_mask):
    import torch

    return (torch.rand(ac_mask.shape).numpy() * ac_mask).argmax(1)


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"recycle_after": 3}])
@pytest.mark.parametrize("policy", [noisy, pytest.param(noisy_by_torch, marks=needs("torch"))])
def test_a_collector_resumes_with_its_returns_noise_and_swaps(policy, options):
    if policy is noisy_by_torch:
        options = {**options, "start_method": START_METHODS[-1]}
    build = partial(Collector, 3, Short, seed=0, pad=True, **options)
    with build() as collector, build() as resumed:
        collector.replace(0, Long)
        future = collector.collect(policy, 4, blocking=False)
        collector.replace(2, Long)
        states = collector.get_state()
        assert future.done()
        assert collector.call_on_envs([lambda env: env.steps, None, None]) == [1, None, None]
        resumed.set_state(states)
        resumed.set_state(resumed.get_state())
        expected = collector.collect(policy, 12)
        assert_same(resumed.collect(policy, 12), expected)
        assert resumed.row_names == ["Long", "Short", "Long"]
    assert (expected.ac[2:].max(0).tolist(), expected.terminated.sum(0).tolist()) == (
        [1, 2, 1],
        [2, 4, 3],
    )


@pytest.mark.parametrize("use_subproc", [False, True])
@pytest.mark.parametrize("begins_with", ["recv", "send"])
def test_a_pool_resumes_with_the_rows_that_it_had_handed_out(begins_with, use_subproc):
    def rest(pool, ids):
        seen = []
        for _ in range(12):
            pool.send([1] * len(ids), ids)
            ids, *result = pool.recv()
            seen.append((ids, result, pool.get_info(ids), pool.row_names))
        return seen

    options = {"batch_size": 2, "seed": 0, "pad": True, "use_subproc": use_subproc}
    build = partial(EnvPool, 3, Short, num_workers=1, **options)
    with build() as pool, build() as resumed:
        pool.replace(1, Long)
        ids = rest(pool, pool.recv()[0])[-1][0]
        pool.replace(2, Long)
        assert pool.call_on_envs([lambda env: env.length] * 3) == [3, 5, 3]
        resumed.set_state(pool.get_state())
        if begins_with == "recv":
            assert sorted(resumed.recv()[0]) == sorted(ids)
        expected = rest(pool, ids)
        assert_same(rest(resumed, ids), expected)
    assert expected[-1][-1] == ["Short", "Long", "Long"]


def test_a_manager_resumes_with_its_budget_and_returns():
    def rest(manager):
        seen = []
        while not manager.done:
            seen.append(manager.step(dict.fromkeys(manager.ready_obs, 1)))
        return seen

    build = partial(EnvManager, 2, Short, episode_num=3, seed=0, pad=True)
    with build() as manager, build() as resumed:
        manager.replace(0, Long)
        for _ in range(4):
            manager.step({0: 1, 1: 1})
        assert manager.call_on_envs([lambda env: env.length] * 2) == [5, 3]
        with pytest.raises(ValueError, match="not a gym3lite state"):
            manager.set_state([b"x", b"y"])
        resumed.set_state(manager.get_state())
        assert_same(resumed.ready_obs, manager.ready_obs)
        expected = rest(manager)
        assert_same(rest(resumed), expected)
    assert len(expected) == 9
