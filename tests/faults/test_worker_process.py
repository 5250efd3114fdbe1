"""What a worker inherits, passes on to its children, and does about signals."""

import multiprocessing
import os
import pty
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import psutil
import pytest
from envs import Faulty, count_closed
from helpers import eventually, in_worker, python_environment, start_script, step

from gym3lite import SubprocError, vectorize_gym

pytestmark = pytest.mark.usefixtures("no_leaks")


def test_a_child_of_an_env_inherits_no_descriptor_of_ours():
    def descriptors_of_a_child():
        with subprocess.Popen(["cat"], stdin=-1, stdout=-1, close_fds=False) as child:
            os.write(child.stdin.fileno(), b"up")
            child.stdout.read(2)
            return psutil.Process(child.pid).num_fds()

    assert in_worker(descriptors_of_a_child) == 3


def test_a_worker_does_not_inherit_blocked_signals():
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        assert not in_worker(lambda: signal.pthread_sigmask(signal.SIG_BLOCK, []))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def test_a_worker_ignores_sigint():
    assert in_worker(lambda: signal.raise_signal(signal.SIGINT) or "alive") == "alive"


def test_a_second_sigterm_does_not_cut_close_short():
    class Harried(Faulty):
        def close(self):
            signal.raise_signal(signal.SIGTERM)
            super().close()

    with vectorize_gym(1, Harried, {"fault": "sigterm", "when": "step"}) as env:
        with pytest.raises(SubprocError, match="SIGTERM"):
            step(env)
    assert count_closed() == 1


def terminate_a_fork():
    context = multiprocessing.get_context("fork")
    started = context.Event()
    child = context.Process(target=lambda: started.set() or time.sleep(1000))
    child.start()
    started.wait()
    child.terminate()
    child.join()
    return child.exitcode


def test_a_fork_of_a_worker_can_be_terminated_at_any_moment():
    def fork_and_terminate():
        if (pid := os.fork()) == 0:
            time.sleep(5)
            os._exit(0)
        os.kill(pid, signal.SIGTERM)  # Python forgets a signal that it catches during the fork
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def all_are_terminated():
        return all(fork_and_terminate() == -signal.SIGTERM for _ in range(20))

    assert in_worker(all_are_terminated)


def let_a_fork_end(ending):
    if (pid := os.fork()) == 0:
        ending()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@pytest.mark.parametrize("when", ["step", "method"])
@pytest.mark.parametrize(
    ("fork", "exitcode"),
    [
        (terminate_a_fork, -signal.SIGTERM),
        (lambda: let_a_fork_end(lambda: sys.exit(3)), 3),
        (lambda: let_a_fork_end(lambda: 1 / 0), 1),
    ],
    ids=["terminated", "exits", "raises"],
)
def test_a_fork_of_a_worker_ends_without_touching_the_batch(fork, exitcode, when):
    class Forking(Faulty):
        def step(self, action):
            return *super().step(action)[:4], {"exitcode": self.fork()}

        def fork(self):
            with open("calls", "a") as file:
                file.write("x")
            return fork()

    with vectorize_gym(2, Forking, num_workers=1) as env:
        if when == "step":
            step(env)
            assert env.get_info() == [{"exitcode": exitcode}] * 2
        else:
            assert env.callmethod("fork") == [exitcode] * 2
        assert env.callmethod("add", [1, 2]) == [1, 2]
        assert (Path("calls").read_text(), count_closed()) == ("xx", 0)


@pytest.mark.slow
def test_a_worker_may_write_to_a_terminal_that_stops_background_jobs():
    code = """
        import fcntl, termios, envs, gym3lite
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        with gym3lite.vectorize_gym(1, envs.Scripted, timeout=5) as env:
            env.callmethod("run", [lambda: print("from the env", flush=True)])
    """
    screen, terminal = pty.openpty()
    settings = termios.tcgetattr(terminal)
    settings[3] |= termios.TOSTOP
    termios.tcsetattr(terminal, termios.TCSANOW, settings)
    with (
        open(screen, "rb", 0) as shown,
        open(terminal, "wb", 0),
        start_script(code, stdin=terminal, stdout=terminal, start_new_session=True) as caller,
    ):
        assert (caller.communicate()[1], caller.returncode) == ("", 0)
        assert b"from the env" in shown.read(100)


@pytest.mark.slow
def test_a_worker_cleans_up_after_a_killed_caller(no_leaks):
    code = """
        import os, signal, subprocess, envs, gym3lite

        def litter():
            print("buffered")
            subprocess.run("sleep 1000 &", shell=True)  # in its group, but no descendant
            subprocess.Popen(["sleep", "1000"], start_new_session=True)  # the other way round

        env = gym3lite.vectorize_gym(1, envs.Scripted)
        env.callmethod("run", [litter])
        os.kill(os.getpid(), signal.SIGKILL)
    """
    environment = python_environment(PYTHONUNBUFFERED="")
    with open("out", "w") as out, start_script(code, stdout=out, env=environment) as caller:
        caller.wait()
    assert eventually(lambda: not no_leaks.processes())
    assert Path("out").read_text() == "buffered\n"


ENDINGS = {
    "exec": "os.execvp('sleep', ['sleep', '1000'])",
    # This fork runs none of Python's hooks, so it keeps every pipe open.
    "native fork": "time.sleep(1000) if ctypes.PyDLL(None).fork() == 0 else os._exit(0)",
}


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
def test_workers_close_when_the_caller_is_gone_in_other_ways(ending, no_leaks):
    code = f"""
        import ctypes, os, time, envs, gym3lite
        env = gym3lite.vectorize_gym(1, envs.Faulty)
        print(flush=True)
        {ENDINGS[ending]}
    """
    with start_script(code) as caller:
        caller.stdout.readline()
        closed = eventually(count_closed)
        for process in no_leaks.processes():
            process.kill()
    assert closed == 1
