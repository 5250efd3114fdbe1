"""A batch that cannot start says why, does no needless work, and leaves nothing behind."""

import errno
import os
import uuid
from pathlib import Path

import pytest
from envs import FAULTS, SIGKILL, Counter, Faulty, Tally, count_closed
from helpers import (
    before_call,
    ctrl_c,
    slow,
    step,
    within,
)

from gym3lite import EnvManager, SubprocEnv, SubprocError, vectorize_gym
from gym3lite._engine import protocol
from gym3lite._process import system
from gym3lite._process.link import SupervisorLink

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.mark.parametrize(
    ("row", "fail"),
    [(0, FAULTS["raise"]), (1, FAULTS["raise"]), slow(1, FAULTS["hang"])],
    ids=["first in its process", "in a later process", "timed out"],
)
def test_an_env_that_fails_to_build_is_tried_once(row, fail, monkeypatch):
    def build():
        Path(f"tried-{uuid.uuid4().hex}").touch()
        fail()

    monkeypatch.setattr("gym3lite._engine.limits.usable_cores", lambda: 1)
    with pytest.raises(SubprocError, match=f"^env {row} "):
        vectorize_gym(2, [build if index == row else Counter for index in (0, 1)], timeout=1)
    assert len(list(Path().glob("tried-*"))) == 1


@pytest.mark.slow
def test_a_slow_import_is_no_timeout(monkeypatch):
    Path("sluggish.py").write_text(
        f"import os, time, envs\ntime.sleep(0 if os.getpid() == {os.getpid()} else 3)\n"
        "def make():\n    return envs.Counter()"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    with vectorize_gym(1, __import__("sluggish").make, timeout=1.5) as env:
        assert step(env)[0] == 1


def test_a_failed_start_does_not_wait_for_the_other_workers(monkeypatch):
    def fail_second():
        while not Path("suffering").exists():
            pass
        raise KeyError

    monkeypatch.setattr(protocol, "STUCK_AFTER", 30)
    kwargs = [{"fault": "hang", "when": "build"}, {}]
    with within(10), pytest.raises(SubprocError, match=r"^env 1 raised"):
        vectorize_gym(2, [Faulty, fail_second], kwargs, num_workers=2)


def test_a_failure_to_start_the_second_worker_leaks_nothing(monkeypatch, no_leaks):
    def fail():
        raise OSError(errno.EAGAIN, "no more processes")

    before_call(monkeypatch, SupervisorLink, "start_worker", fail, skip=1)
    with pytest.raises(OSError, match="no more processes") as caught:
        vectorize_gym(2, Counter, num_workers=2)
    no_leaks.assert_restored()  # while the traceback still holds all that was opened
    assert caught.value.errno == errno.EAGAIN


@pytest.mark.parametrize(
    ("owner", "name"), [(system.ChildProcess, "__init__"), (SupervisorLink, "start_worker")]
)
def test_an_interrupt_as_a_process_starts_leaves_no_process(owner, name, monkeypatch, no_leaks):
    start = getattr(owner, name)

    def start_and_interrupt(*args):
        started = start(*args)
        ctrl_c()
        return started

    monkeypatch.setattr(owner, name, start_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        vectorize_gym(2, Counter, num_workers=2)
    assert not no_leaks.processes()


def test_an_env_fn_that_returns_the_same_object_twice_is_refused():
    env = Counter()
    with pytest.raises(ValueError, match="same object twice"):
        vectorize_gym(2, lambda: env, use_subproc=False)


def test_an_env_of_several_rows_is_refused_and_closed():
    class Closable(Tally):
        def close(self):
            Path("closed-tally").touch()

    with pytest.raises(SubprocError, match="has 2 rows"):
        EnvManager(1, Closable, {"num": 2})
    assert count_closed() == 1


def test_an_env_that_cannot_take_a_seed_is_refused_but_can_be_restarted():
    class Mortal(Tally):
        def pid(self):
            return os.getpid()

    with pytest.raises(SubprocError, match="cannot be given a seed"):
        vectorize_gym(1, Mortal, seed=0)
    with SubprocEnv(Mortal, max_restarts=1) as env:
        os.kill(env.callmethod("pid"), SIGKILL)
        assert step(env)[2].all()
