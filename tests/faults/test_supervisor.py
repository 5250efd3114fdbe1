"""The promises hold when it is the workers' supervisor that is killed or stopped."""

import os
import signal
import time
from pathlib import Path

import protocols
import psutil
import pytest
from envs import SIGKILL, WINDOWS, Counter, Faulty, count_closed
from helpers import (
    KILLED,
    KILLED_CODE,
    before_call,
    count_descriptors,
    eventually,
    is_running,
    play,
    posix,
    start_script,
    step,
    within,
)

from gym3lite import SubprocError, vectorize_gym
from gym3lite._process import system
from gym3lite._process.link import SupervisorLink

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.fixture(params=["fresh"] if WINDOWS else ["forked", "fresh"], autouse=True)
def kind_of_worker(request, monkeypatch):
    if request.param == "fresh" and not WINDOWS:
        protocols.portable(monkeypatch)


def supervisor_of(env):
    (pid,) = {psutil.Process(pid).ppid() for pid in env.callmethod("pid")}
    assert pid != os.getpid()
    return pid


def kill(pid):
    os.kill(pid, SIGKILL)
    assert eventually(lambda: not is_running(pid))


def test_supervisor_death_is_reported_and_the_envs_are_closed(no_leaks):
    with vectorize_gym(3, Faulty, {"child": "session"}, num_workers=2) as env:
        kill(supervisor_of(env))
        assert eventually(lambda: not no_leaks.processes())
        assert count_closed() == 3
        with pytest.raises(SubprocError, match=rf"supervisor \d+ {KILLED}") as caught:
            step(env)
        assert caught.value.exitcode == KILLED_CODE


@posix
def test_workers_that_ignore_sigterm_end_with_their_supervisor(no_leaks):
    def stubborn():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return Counter()

    with vectorize_gym(1, stubborn) as env:
        supervisor = supervisor_of(env)
        step(env)
        time.sleep(0.1)
        kill(supervisor)
        assert eventually(lambda: not no_leaks.processes())


def test_supervisor_death_is_reported_while_a_worker_is_stuck(no_leaks):
    kwargs = {"fault": "gil", "when": "step", "child": "session"}
    with vectorize_gym(1, Faulty, kwargs) as env:
        supervisor = supervisor_of(env)
        env.act([0])
        assert eventually(Path("suffering").exists)
        kill(supervisor)
        with within(1), pytest.raises(SubprocError, match="supervisor"):
            env.observe()
        assert eventually(lambda: not no_leaks.processes())


def test_dead_supervisor_is_replaced_with_its_workers():
    with vectorize_gym(2, Counter, seed=0, num_workers=2, max_restarts=3) as env:
        descriptors = count_descriptors()
        kill(first := supervisor_of(env))
        assert supervisor_of(env) != first
        assert count_descriptors() == descriptors
        assert all("supervisor" in info["restarted"] for info in play(env, [[1, 1]])[-1][3])
        kill(env.callmethod("pid")[1])
        assert KILLED in play(env, [[1, 1]])[-1][3][1]["restarted"]


def test_supervisor_killed_during_restart_is_replaced(monkeypatch):
    def kill_new_child():
        for child in psutil.Process().children():
            if child.pid not in older:
                kill(child.pid)

    with vectorize_gym(1, Counter, seed=0, max_restarts=2) as env:
        older = {child.pid for child in psutil.Process().children()}
        kill(supervisor_of(env))
        before_call(monkeypatch, SupervisorLink, "wait_until_ready", kill_new_child)
        assert step(env)[2].all()


def test_close_is_quick_just_after_the_supervisor_dies():
    env = vectorize_gym(2, Faulty, {"child": "fork"}, num_workers=2)
    os.kill(supervisor_of(env), SIGKILL)
    with within(0):
        env.close()
    assert count_closed() == 2


@posix
def test_close_is_quick_when_a_fork_outlives_its_worker_and_supervisor(monkeypatch):
    monkeypatch.setattr("gym3lite._engine.protocol.STUCK_AFTER", 30)
    env = vectorize_gym(1, Faulty, {"child": "fork"})
    (worker,) = env.callmethod("pid")
    supervisor = supervisor_of(env)
    os.kill(supervisor, signal.SIGSTOP)
    kill(worker), kill(supervisor)
    with within(0), pytest.raises(SubprocError, match="did not finish close"):
        env.close()


@posix
def test_stopped_supervisor_is_continued():
    with vectorize_gym(1, Faulty, {"fault": "os._exit", "when": "step", "child": "fork"}) as env:
        os.kill(supervisor_of(env), signal.SIGSTOP)
        with within(1), pytest.raises(SubprocError, match="exit code 4"):
            step(env)


@posix
def test_supervisor_survives_sigterm():
    with vectorize_gym(1, Counter) as env:
        os.kill(supervisor := supervisor_of(env), signal.SIGTERM)
        assert step(env)[0] == 1
        assert supervisor_of(env) == supervisor


@posix
def test_an_exit_code_reaches_a_caller_that_ignores_its_children():
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with vectorize_gym(1, Faulty, {"fault": "sigkill", "when": "step"}) as env:
            with pytest.raises(SubprocError, match=KILLED):
                step(env)
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_an_interpreter_that_cannot_start_is_reported(monkeypatch):
    monkeypatch.setenv("PYTHONHOME", os.getcwd())
    with pytest.raises(SubprocError, match=r"in its constructor: .* exit code 1"):
        vectorize_gym(2, Counter, num_workers=2)


@pytest.mark.parametrize("first", ["supervisor", "caller"])
def test_a_stuck_worker_ends_when_caller_and_supervisor_are_killed(first, no_leaks):
    code = f"""
        import os, time, psutil, envs, gym3lite
        from gym3lite._process import system
        system.CAN_FORK = {system.CAN_FORK}
        env = gym3lite.vectorize_gym(1, envs.Faulty, dict(fault="gil", when="step", child="spawn"))
        print(psutil.Process(env.callmethod("pid")[0]).ppid(), flush=True)
        env.act([0])
        time.sleep(1000)
    """
    with start_script(code) as caller:
        pids = [int(caller.stdout.readline()), caller.pid]
        assert eventually(Path("suffering").exists)
        for pid in pids if first == "supervisor" else pids[::-1]:
            kill(pid)
    assert eventually(lambda: not no_leaks.processes())


def test_supervisor_that_cannot_fork_does_not_import_numpy(monkeypatch):
    monkeypatch.setattr(system, "CAN_FORK", False)
    Path("numpy.py").write_text("import sys; sys.exit(42)")
    with pytest.raises(SubprocError, match=r"worker \d+ exited with exit code 42"):
        vectorize_gym(1, Counter, worker_env={"PYTHONPATH": os.getcwd()})
