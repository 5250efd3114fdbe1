"""When the poller polls and when it rests, by a clock that only its yields move."""

import pytest

from gym3lite._process import polling

QUICK, TIME_SLICE = 1e-5, 0.004


class Machine:
    def __init__(self, patch):
        self.now = self.yields = self.seconds_per_yield = 0
        self.poller = polling.Poller(enabled=True)
        patch.setattr(polling, "perf_counter", lambda: self.now)
        patch.setattr(polling, "yield_core", self._yield_core)

    def _yield_core(self):
        self.now += self.seconds_per_yield
        self.yields += 1

    def polled(self, waits, seconds_per_yield, ready_after=1):
        """In how many of these waits the poller polled at all."""
        self.seconds_per_yield, count = seconds_per_yield, 0
        for _ in range(waits):
            self.yields = 0
            self.poller.poll(lambda: self.yields >= ready_after)
            count += self.yields > 0
        return count


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def test_it_rests_while_the_cores_are_busy_however_long_they_were_idle(machine):
    assert machine.polled(10_000, QUICK) == 10_000
    assert machine.polled(100, TIME_SLICE) < 10
    machine.now += 1
    assert machine.polled(100, QUICK) == 100


def test_it_seldom_polls_through_long_waits(machine):
    assert machine.polled(1000, QUICK, ready_after=10**6) < 30
    assert machine.polled(1000, QUICK) > 900
