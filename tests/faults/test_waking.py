"""Each side wakes the other at once. Periodic checks would hide a lost wake-up, so they are off."""

import os
import sys
import threading
import time
from pathlib import Path

import pytest
from envs import Counter, Faulty, Scripted
from helpers import eventually, posix, step, within

from gym3lite import EnvPool, SubprocError, vectorize_gym
from gym3lite._engine import remote
from gym3lite._process import control, fast_stepper, link, transport
from gym3lite._process.system import bells

pytestmark = [pytest.mark.usefixtures("no_leaks"), pytest.mark.timeout(40)]

NEVER = 1000


@pytest.fixture
def no_health_checks(monkeypatch):
    for module in remote, transport:
        monkeypatch.setattr(module, "HEALTH_CHECK_SECONDS", NEVER)


def test_caller_and_worker_wake_each_other(protocol, no_health_checks, monkeypatch):
    monkeypatch.setattr(fast_stepper, "_REPORT_SECONDS", NEVER)

    class Sleepy(Counter):
        def step(self, action):
            bells._LONGEST_SLEEP = NEVER
            Path(f"stepped-{self.steps}").touch()
            return super().step(action)

    with vectorize_gym(1, Sleepy, {"pause": 0.05}) as env:
        step(env)
        time.sleep(1.1)  # until the sleep that began before that step has ended
        env.act([1])
        assert eventually(Path("stepped-1").exists)  # though we have not asked for the result
        assert env.observe()[1][0, 1] == 2


@pytest.mark.slow
def test_an_exception_wakes_a_caller_that_waits_for_another_worker(no_health_checks):
    class Late(Counter):
        def step(self, action):
            time.sleep(0.2)
            raise KeyError

    kwargs = [{}, {"fault": "hang", "when": "step"}]
    with vectorize_gym(2, [Late, Faulty], kwargs, num_workers=2) as env:
        with within(1), pytest.raises(SubprocError, match=r"^env 0 raised"):
            step(env)


@posix
def test_a_worker_that_is_losing_its_pipes_is_reported_at_once(no_health_checks, monkeypatch):
    def die_slowly():
        eventually(Path("go").exists)
        for descriptor in range(3, 1024):
            if Path(f"/dev/fd/{descriptor}").is_fifo():
                os.dup2(0, descriptor)
        Path("dying").touch()
        time.sleep(0.3)
        os._exit(4)

    monkeypatch.setattr(link, "EXIT_SECONDS", 10)
    with vectorize_gym(1, Scripted) as env:
        env.callmethod("run", [lambda: threading.Thread(target=die_slowly).start()])
        Path("go").touch()
        assert eventually(Path("dying").exists)
        time.sleep(0.01)
        with pytest.raises(SubprocError, match="exit code 4"):
            env.observe()


def step_a_long_queue(pool):
    pool.send([3] * pool.num, range(pool.num))
    while True:
        try:
            return pool.recv()[1].tolist()
        except KeyboardInterrupt:
            pass


def test_steps_queued_beyond_the_ring_are_sent_as_it_empties(no_health_checks):
    num = 3 * control.WINDOW
    with EnvPool(num, Counter, num_workers=1) as pool:
        pool.recv()
        assert step_a_long_queue(pool) == [3] * num


def test_steps_queued_beyond_the_ring_are_sent_despite_interrupts(monkeypatch):
    def interrupted_flush(self, flush=link.ProcessLink.flush):
        if sys._getframe(1).f_code.co_name == "_collect":
            raise KeyboardInterrupt
        flush(self)

    num = 2 * control.WINDOW
    with EnvPool(num, Counter, num_workers=1) as pool:
        pool.recv()
        monkeypatch.setattr(link.ProcessLink, "flush", interrupted_flush)
        assert step_a_long_queue(pool) == [3] * num
