"""close() ends in bounded time, closes every env that it can, and leaves nothing behind."""

import contextlib
import gc
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import psutil
import pytest
from envs import SIGKILL, SLEEPER, Counter, Faulty, count_closed
from helpers import (
    KILLED,
    SPARE_SIGNAL,
    START_METHODS,
    eventually,
    is_running,
    posix,
    run_script,
    signal_own_process,
    step,
    within,
)

import gym3lite
from gym3lite import SubprocEnv, SubprocError, vectorize_gym
from gym3lite._engine import protocol

pytestmark = [pytest.mark.usefixtures("no_leaks"), pytest.mark.slow]


@pytest.mark.parametrize(("fault", "when"), [("hang", "step"), ("gil", "step"), ("deaf", "close")])
def test_close_is_bounded(make, fault, when):
    env = make(kwargs={"fault": fault, "when": when, "child": "spawn"}, close_timeout=0.5)
    env.act([0] * env.num)
    is_cut_off = pytest.raises(SubprocError, match=r"close\(\)")
    with within(5), contextlib.nullcontext() if fault == "hang" else is_cut_off:
        env.close()
    assert count_closed() >= (env.num if fault != "gil" else env.num - 2)


def test_close_ends_a_child_that_left_the_process_group(no_leaks):
    with SubprocEnv(Faulty, {"child": "session"}):
        assert any("sleep" in process.cmdline()[-1] for process in no_leaks.processes())


@pytest.mark.parametrize(("fault", "closed"), [("gil", 0), ("hang", 4)])
def test_hung_members_share_one_time_limit(fault, closed):
    # The first member takes all the time, so the others must be terminated while we wait for it.
    kwargs = [{"fault": kind, "when": "step"} for kind in ["gil", *[fault] * 4]]
    members = [SubprocEnv(Faulty, own, close_timeout=2) for own in kwargs]
    env = gym3lite.ConcatEnv(list(map(gym3lite.Wrapper, members)))
    env.act([0] * 5)
    with within(5), pytest.raises(SubprocError, match=r"^env 0 did not finish close"):
        env.close()
    assert count_closed() == closed


def test_close_ends_a_child_that_was_started_while_closing(no_leaks):
    class Littering(Counter):
        def close(self):
            subprocess.Popen(SLEEPER, start_new_session=True)
            Path("littered").touch()
            time.sleep(1000)

    with pytest.raises(gym3lite.SubprocTimeoutError):
        SubprocEnv(Littering, close_timeout=0.5).close()
    assert Path("littered").exists()
    assert eventually(lambda: not no_leaks.processes())


def test_a_timed_out_worker_closes_its_env_and_loses_its_children(no_leaks, monkeypatch):
    monkeypatch.setattr("gym3lite._process.link.EXIT_SECONDS", 5)
    with SubprocEnv(
        Faulty, {"fault": "hang", "when": "step", "child": "session"}, timeout=1
    ) as env:
        with pytest.raises(gym3lite.SubprocTimeoutError):
            step(env)
        assert count_closed() == 1
        assert eventually(lambda: not no_leaks.processes())


def test_a_wait_ends_when_the_env_is_closed_by_a_signal_handler(protocol):
    env = SubprocEnv(Faulty, {"fault": "hang", "when": "step"}, close_timeout=1)
    before = signal.signal(SPARE_SIGNAL, lambda *_: env.close())
    sender = threading.Timer(0.3, signal_own_process, [SPARE_SIGNAL])
    sender.start()
    with pytest.raises(RuntimeError, match="closed"):
        step(env)
    sender.join()
    signal.signal(SPARE_SIGNAL, before)


@pytest.mark.parametrize("killed", [False, True])
def test_close_returns_as_soon_as_the_workers_are_gone(make, killed, monkeypatch):
    monkeypatch.setattr(protocol, "STUCK_AFTER", 30)
    env = make()
    for pid in set(env.callmethod("pid")) if killed else ():
        os.kill(pid, SIGKILL)
    has_lost_envs = pytest.raises(SubprocError, match=f"did not finish close.*{KILLED}")
    with within(0), has_lost_envs if killed else contextlib.nullcontext():
        env.close()


def test_close_from_another_thread_ends_a_wait(make):
    env = make(kwargs={"fault": "hang", "when": "step"}, close_timeout=1)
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
def test_closed_envs_that_are_still_referenced_leak_nothing(no_leaks):
    kept = []
    sizes = []
    for cycle in range(50):
        env = vectorize_gym(1, Counter) if cycle % 2 else SubprocEnv(Counter)
        kept.append((env, step(env)))
        env.close()
        sizes.append(psutil.Process().memory_info().rss)
    no_leaks.assert_restored()
    assert sizes[-1] - sizes[10] < 2.5e6
    with pytest.raises(RuntimeError, match="closed"):
        kept[0][0].observe()


@posix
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


def test_a_close_as_a_step_starts_gives_the_usual_error(monkeypatch):
    env = vectorize_gym(1, Counter, seed=0)
    monkeypatch.setattr("gym3lite._process.fast_stepper.fence", env.close)  # as a handler might
    with pytest.raises(RuntimeError, match="closed"):
        env.act([0])


class Detaching(Faulty):
    """Starts a program with a session of its own and no variables. A daemon loses its parent."""

    def __init__(self, *, daemon):
        super().__init__()
        script = "sleep 1000 >/dev/null & echo $!" + ("" if daemon else "; wait")
        self.shell = subprocess.Popen(
            ["sh", "-c", script], start_new_session=True, env={}, stdout=subprocess.PIPE
        )
        self.simulator = int(self.shell.stdout.readline())

    def simulator_pid(self):
        return self.simulator


@posix
@pytest.mark.parametrize("start_method", START_METHODS)
@pytest.mark.parametrize("daemon", [False, True])
def test_a_detached_simulator_ends_with_its_own_worker(daemon, start_method):
    options = {"num_workers": 2, "max_restarts": 1, "start_method": start_method}
    with vectorize_gym(2, Detaching, {"daemon": daemon}, **options) as env:
        lost, kept = env.callmethod("simulator_pid")
        os.kill(env.callmethod("pid")[0], SIGKILL)
        step(env)
        assert eventually(lambda: not is_running(lost))
        assert is_running(kept)
        simulators = env.callmethod("simulator_pid")
    assert eventually(lambda: not any(map(is_running, simulators)))
