"""close() ends in bounded time, closes every env that it can, and leaves nothing behind."""

import gc
import os
import signal
import threading

import psutil
import pytest
from envs import Counter, Faulty, count_closed
from helpers import run_script, step, within

import gym3lite
from gym3lite import SubprocEnv, SubprocError, vectorize_gym
from gym3lite._engine import protocol

pytestmark = [pytest.mark.usefixtures("no_leaks"), pytest.mark.slow]


@pytest.mark.parametrize(("fault", "when"), [("hang", "step"), ("gil", "step"), ("deaf", "close")])
def test_close_is_bounded(make, fault, when):
    env = make(kwargs={"fault": fault, "when": when, "child": "spawn"})
    env.act([0] * env.num)
    with within(5):
        env.close()
    assert count_closed() >= (env.num if fault != "gil" else env.num - 2)


def test_close_ends_a_child_that_left_the_process_group(no_leaks):
    with SubprocEnv(Faulty, {"child": "session"}):
        assert any("sleep" in process.cmdline()[-1] for process in no_leaks.processes())


def test_close_reaches_the_env_behind_one_that_hangs():
    vectorize_gym(3, Faulty, [{"fault": "hang", "when": "close"}, {}, {}], num_workers=1).close()
    assert count_closed() == 3


def test_hung_members_share_one_time_limit():
    kwargs = {"fault": "gil", "when": "step"}
    env = gym3lite.ConcatEnv([gym3lite.Wrapper(SubprocEnv(Faulty, kwargs)) for _ in range(4)])
    env.act([0] * 4)
    with within(5):
        env.close()


@pytest.mark.parametrize("killed", [False, True])
def test_close_returns_as_soon_as_the_workers_are_gone(make, killed, monkeypatch):
    monkeypatch.setattr(protocol, "TERMINATE_AFTER", 30)
    monkeypatch.setattr(protocol, "KILL_AFTER", 31)
    env = make()
    for pid in set(env.callmethod("pid")) if killed else ():
        os.kill(pid, signal.SIGKILL)
    with within(0):
        env.close()


def test_close_from_another_thread_ends_a_wait(make):
    env = make(kwargs={"fault": "hang", "when": "step"})
    closer = threading.Timer(0.3, env.close)
    closer.start()
    with pytest.raises(RuntimeError, match="closed"):
        step(env)
    closer.join()


def test_dropping_the_env_closes_it(make):
    env = make()
    num = env.num
    del env
    assert count_closed() == num


def test_dropping_a_failed_env_closes_it(make):
    env = make(kwargs={"fault": "raise", "when": "step"})
    with pytest.raises(SubprocError):
        step(env)
    num = env.num
    del env
    gc.collect()
    assert count_closed() == num


@pytest.mark.timeout(400)
def test_many_cycles_with_references_kept(no_leaks):
    kept, sizes = [], []
    for cycle in range(200):
        env = vectorize_gym(1, Counter) if cycle % 2 else SubprocEnv(Counter)
        kept.append((env, step(env)))
        env.close()
        sizes.append(psutil.Process().memory_info().rss)
    no_leaks.assert_restored()
    assert sizes[-1] - sizes[20] < 10e6
    with pytest.raises(RuntimeError, match="closed"):
        kept[0][0].observe()


def test_close_needs_no_free_descriptor():
    code = """
        import contextlib, os, resource, envs, gym3lite
        env = gym3lite.vectorize_gym(2, envs.Counter, num_workers=2)
        pids = env.callmethod("pid")
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        with contextlib.suppress(OSError):
            while True:
                os.dup(0)
        env.close()
        print([os.path.exists(f"/proc/{pid}") for pid in pids])
    """
    assert run_script(code) == ("[False, False]\n", "")
