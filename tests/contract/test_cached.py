import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import sleep

import gymnasium
import pytest
from envs import WINDOWS, Counter, Faulty, Scripted, count_closed, make_retro
from gymnasium.utils.env_checker import check_env
from helpers import CARTPOLE, assert_same, eventually, needs, within

import gym3lite
from gym3lite import CachedEnvWrapper
from gym3lite._engine import options

pytestmark = pytest.mark.usefixtures("no_leaks")

SHORT_CARTPOLE = {**CARTPOLE, "max_episode_steps": 2}


@pytest.fixture(params=["threads", "executor", "processes"])
def make(request):
    with ThreadPoolExecutor(1) as executor:

        def build(env_fn, size=3, **kwargs):
            if request.param == "processes":
                return CachedEnvWrapper.in_processes(env_fn, size, kwargs)
            given = executor if request.param == "executor" else None
            return CachedEnvWrapper([env_fn(**kwargs) for _ in range(size)], executor=given)

        yield build
        assert executor.submit(abs, -1).result() == 1  # it stays the caller's


def episodes(env, seed):
    starts = []
    for episode in range(8):
        starts.append(env.reset(seed=None if episode else seed)[0][2])
        for _ in range(episode % 3):
            env.step(0)
    return starts


def test_check_env_seeds_and_options(make):
    with make(gymnasium.make, **SHORT_CARTPOLE) as env:
        for check in check_a_seed_fixes_all_later_episodes, check_options_are_honoured, check_env:
            check(env)


def check_a_seed_fixes_all_later_episodes(env):
    with CachedEnvWrapper([gymnasium.make(**SHORT_CARTPOLE) for _ in range(3)]) as other:
        env.reset()
        expected = episodes(env, 4)
        assert expected == episodes(env, 4) == episodes(other, 4) != episodes(env, 5)
    assert len(set(expected)) == 8
    assert expected[0] == gymnasium.make(**CARTPOLE).reset(seed=4)[0][2]


def check_options_are_honoured(env):
    for start in 0, 2, 2, 2, 2, 3, 0:
        ob, _ = env.reset(options={"low": start, "high": start} if start else None)
        assert round(ob[0]) == round(env.step(0)[0][0]) == start


def test_reset_does_not_wait_for_the_used_instance():
    gate = threading.Event()

    class Slow(Counter):
        def reset(self, **kwargs):
            if self.steps:
                gate.wait()
            return super().reset(**kwargs)

    with CachedEnvWrapper([Slow(), Slow()]) as env:
        for _ in range(2):
            env.reset()
            env.step(1)
        assert [one.ob[0] for one in env.envs] == [1, 1]
        gate.set()
        assert env.reset()[0][0] == 0


def test_a_failed_reset_is_raised_by_the_reset_that_needs_it(make):
    with make(Faulty, size=2, fault="raise", when="reset") as env:
        for _ in range(2):
            env.reset()
            env.step(0)
        with pytest.raises((KeyError, gym3lite.SubprocError), match="on purpose"):
            env.reset()
        with pytest.raises(gymnasium.error.ResetNeeded):
            env.step(0)
    assert eventually(lambda: count_closed() == 2)


@pytest.mark.slow
def test_close_with_a_hung_reset_in_a_worker(monkeypatch, caplog):
    monkeypatch.setitem(options._DEFAULTS, "close_timeout", 1)
    env = CachedEnvWrapper.in_processes(Faulty, 2, {"fault": "gil", "when": "reset"})
    env.reset()
    env.step(0)
    env.reset()
    assert eventually(Path("suffering").exists)
    with within(5):
        env.close()
    assert "did not finish close" in caplog.text
    with pytest.raises(RuntimeError, match="closed"):
        env.reset()


def test_inside_vectorize_gym():
    def threaded():
        return CachedEnvWrapper([Counter(2), Counter(2)])

    in_processes = partial(CachedEnvWrapper.in_processes, Counter, 2, {"length": 2})
    with gym3lite.vectorize_gym(2, [threaded, in_processes], seed=[3, 3]) as env:
        for time in range(1, 9):
            env.act([1, 1])
            _, ob, first = env.observe()
            assert_same(ob[0], ob[1])
            assert first.tolist() == [time % 2 == 0] * 2


@needs("stable_retro")
def test_retro():
    with CachedEnvWrapper.in_processes(make_retro, 2) as env:
        start = env.reset()[0]
        for _ in range(60):
            ob = env.step(env.action_space.sample())[0]
        assert (ob != start).any()
        assert_same(env.reset()[0], start)


def test_bad_instances():
    one = Counter()
    context = multiprocessing.get_context("spawn" if WINDOWS else "fork")
    with ProcessPoolExecutor(1, mp_context=context) as processes:
        for arguments, complaint in [
            ([[]], "at least one"),
            ([[one, one]], "twice"),
            ([[one, gymnasium.make(**CARTPOLE)]], "observation_space"),
            ([[one], 2, processes], "in_processes"),
        ]:
            with pytest.raises((ValueError, TypeError), match=complaint):
                CachedEnvWrapper(*arguments)
    del processes


def test_rewards_from_processes_are_exact():
    with CachedEnvWrapper.in_processes(Scripted, 1, {"result": {"rew": 0.1}.copy}) as env:
        env.reset()
        assert env.step(0)[1] == 0.1


def test_a_reset_that_nobody_needs_may_fail_during_close():
    class Late(Faulty):
        def reset(self, *, seed=None, options=None):
            if seed != 0:
                Path("begun").touch()
                sleep(0.5)
                raise KeyError("late")
            return super().reset(seed=seed)

    with gym3lite.CachedEnvWrapper.in_processes(Late, 2) as env:
        env.reset(seed=0)
        assert eventually(Path("begun").exists)
    assert eventually(lambda: count_closed() == 2)
