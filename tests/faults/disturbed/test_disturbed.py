"""`DISTURBANCES=50 tests/run tests/faults/disturbed -s` makes 50 times as many, and counts them."""

import collections
import os
import random
import signal
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from contract.model.stacks import check_recorded_episodes
from helpers import within

from gym3lite import SubprocError

from . import fronts, subjects
from .disturbances import INTERRUPTS, Interrupter, Worker
from .model import Worlds

SCALE = int(os.environ.get("DISTURBANCES", "1"))
pytestmark = [
    pytest.mark.usefixtures("no_leaks"),
    pytest.mark.slow,
    pytest.mark.timeout(100 + 20 * SCALE),
]


class Run:
    """Makes random calls, and holds their results against the model."""

    def __init__(self, front):
        self.front = front
        self.worlds = Worlds(front.num)
        self.rng = random.Random(SCALE)
        self.counts = collections.Counter()
        self.seconds = collections.defaultdict(lambda: 1e-4)
        self.history = collections.deque(maxlen=12)
        self.doomed = None
        self.make(front.restart())

    def choose(self):
        call = self.front.choose(self.rng, self.worlds.any())
        # A death while a replacement is being built is put down to its constructor, and raised.
        builds_envs = "replace" in self.front.calls and call.name in ("replace", "set_state")
        return self.choose() if self.doomed and builds_envs else call

    def make(self, call, through=lambda function: function()):
        """Return whether it was interrupted."""
        self.counts["calls"] += 1
        self.history.append(call.name)
        self.allow_loss()
        started = time.perf_counter()
        try:
            result = through(call.make)
        except tuple(INTERRUPTS.values()):
            self.history.append(f"interrupted {call.name}")
            self.counts["interrupts"] += 1
            self.worlds.interrupted(call)
            if recovery := self.front.recover():
                self.make(recovery)
            return True
        except Exception as error:
            self.worlds.raised(call, error)
        else:
            self.seconds[call.name] = min(
                time.perf_counter() - started, 2 * self.seconds[call.name]
            )
            self.worlds.returned(call, result)
        finally:
            self.allow_loss()
        return False

    def allow_loss(self):
        if self.doomed and self.front.loses_rows:
            self.worlds.may_lose(self.doomed.rows, self.doomed.deaths, self.front.steps_rows_apart)

    def make_one_and_try_to_interrupt(self, interrupter):
        call = self.choose()
        number = self.rng.choice(list(INTERRUPTS))
        delay = self.rng.uniform(2e-6, 1.5 * self.seconds[call.name])
        was_interrupted = self.make(call, partial(interrupter.call, number=number, delay=delay))
        assert was_interrupted == interrupter.has_raised, f"swallowed at\n{interrupter.place}"
        while len(self.worlds.possible) > 30:
            self.make(self.choose())

    def interrupt(self, count, workers=()):
        """Now and then, one of these workers is stopped for a while too."""
        stopper = None
        with Interrupter() as interrupter:
            while self.counts["interrupts"] < count:
                if workers and self.rng.random() < 0.02 and not (stopper and stopper.is_alive()):
                    signals = (self.delay(), signal.SIGSTOP), (10 * self.delay(), signal.SIGCONT)
                    stopper = self.rng.choice(workers).send(*signals)
                    self.counts["stops"] += 1
                self.make_one_and_try_to_interrupt(interrupter)
        if stopper:
            stopper.join()

    def delay(self):
        return self.rng.uniform(0, 0.002)

    def kill_and_see_a_restart(self, worker):
        if isinstance(self.front, fronts.Native):  # the model has no death before an earlier step
            self.make(self.front.observe())
        worker.wait()
        pid = worker.pid
        self.doomed = worker
        worker.deaths += 1
        self.counts["kills"] += 1
        worker.send((self.delay(), self.rng.choice([signal.SIGKILL] * 3 + [signal.SIGTERM])))
        with Interrupter() as interrupter:
            while worker.pid == pid:
                self.make_one_and_try_to_interrupt(interrupter)
        self.doomed = None
        if self.front.loses_rows:
            self.worlds.have_lost(worker.rows, worker.deaths)
        self.go_on(15)

    def go_on(self, calls):
        for _ in range(calls):
            self.make(self.choose())


@pytest.fixture
def start(request, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    runs = []

    def start(subject, **options):
        front = subject(**options)
        request.addfinalizer(front.env.close)
        runs.append(Run(front))
        return runs[0]

    yield start
    for run in runs:
        print(f"\nCOUNTS {dict(run.counts)}, last {list(run.history)}")
    if Path("out").exists():
        check_recorded_episodes()


def how_many(count, subject):
    return SCALE * count // (10 if subject is subjects.watched else 1)  # each episode starts ffmpeg


@pytest.mark.parametrize("subject", subjects.IN_PROCESS)
def test_interrupts_in_this_process(subject, start):
    start(subject, use_subproc=False).interrupt(how_many(200, subject))


@pytest.mark.parametrize("subject", subjects.IN_WORKERS)
def test_interrupts_and_stops_and_then_a_kill(subject, start):
    run = start(subject)
    run.interrupt(how_many(200, subject), Worker.all())
    victims = Worker.all() if subject is subjects.cached else [run.rng.choice(Worker.all())]
    for worker in victims:
        worker.send((run.delay(), signal.SIGKILL))
    run.counts["kills"] += 1
    with within(1), pytest.raises(SubprocError, match="SIGKILL"):
        run.go_on(100_000)
    if len(victims) > 1:
        with suppress(SubprocError):  # unless a call has reported the other death too
            run.front.env.close()


@pytest.mark.parametrize("subject", subjects.RESTARTABLE)
def test_kills_and_interrupts_with_restarts(subject, start):
    kills = 3 * SCALE
    run = start(subject, max_restarts=kills)
    workers = Worker.all()
    for _ in range(kills):
        run.kill_and_see_a_restart(run.rng.choice(workers))
