"""What a caller gets when an env or its worker fails. Every test also checks for leaks."""

import os
import pickle
import signal
import threading
import time
from pathlib import Path

import numpy as np
import protocols
import psutil
import pytest
from envs import (
    SIGKILL,
    WINDOWS,
    Counter,
    Faulty,
    Saving,
    Scripted,
    UnpicklableError,
    count_closed,
)
from helpers import (
    CRASHED,
    CRASHED_CODE,
    KILLED,
    KILLED_CODE,
    TERMINATED_CODE,
    eventually,
    is_running,
    needs,
    posix,
    step,
    within,
)

from gym3lite import SubprocError, SubprocTimeoutError, vectorize_gym

pytestmark = pytest.mark.usefixtures("no_leaks")


def assert_fails_again(env, error):
    ones = [1] * env.num
    for call in env.observe, env.get_info, env.reset, env.get_state, lambda: env.act(ones):
        with pytest.raises(type(error)) as again:
            call()
        assert str(again.value) == str(error)
    with pytest.raises(type(error)):
        env.callmethod("pid")


RAISED = {"raise": "KeyError", "unpicklable": "UnpicklableError", "interrupt": "KeyboardInterrupt"}
DIED = {
    "sys.exit": (3, "exit code 3"),
    "os._exit": (4, "exit code 4"),
    "segfault": (CRASHED_CODE, rf"(?s){CRASHED}.*envs\.py.*in _suffer"),
    "sigkill": (KILLED_CODE, KILLED),
    "sigterm": (TERMINATED_CODE, "SIGTERM|exit code 15"),
}


@pytest.mark.parametrize("fault", ["unpicklable", "sys.exit", "segfault"])
def test_a_failure_in_a_constructor_names_the_env(make, fault):
    with pytest.raises(SubprocError, match=f"^env {make.last} .* in its constructor") as caught:
        make(kwargs={"fault": fault, "when": "build"})
    assert caught.value.env_indices == [make.last]
    assert "_suffer" in caught.value.remote_traceback


def test_a_broken_env_is_not_taken_for_one_that_needs_its_own_process():
    kwargs = [{}] * 199 + [{"fault": "raise", "when": "build"}]
    with pytest.raises(SubprocError, match=r"^env 199 raised"):
        vectorize_gym(200, Faulty, kwargs)
    assert count_closed() <= 199


@pytest.mark.parametrize(
    ("fault", "when"), [("raise", "step"), ("unpicklable", "reset"), ("interrupt", "step")]
)
def test_an_exception_is_reported_with_its_env_and_traceback(make, fault, when):
    with make(kwargs={"fault": fault, "when": when, "length": 1}) as env:
        env.act([0] * env.num)
        with pytest.raises(SubprocError) as caught:
            env.observe()
        error = caught.value
        assert str(error).startswith(f"env {make.last} raised in act(): {RAISED[fault]}: ")
        assert "broken on purpose" in error.args[0]
        assert f"in {when}\n" in error.remote_traceback
        assert error.remote_traceback in str(error)
        assert (error.env_indices, error.exitcode) == ([make.last], None)
        assert str(pickle.loads(pickle.dumps(error))) == str(error)
        assert_fails_again(env, error)
    assert count_closed() == env.num


@pytest.mark.parametrize("fault", DIED)
def test_a_death_is_reported_though_a_grandchild_holds_the_pipes(make, fault):
    exitcode, text = DIED[fault]
    with make(kwargs={"fault": fault, "when": "step", "child": "fork"}) as env:
        env.act([0] * env.num)
        with within(1), pytest.raises(SubprocError, match=text) as caught:
            env.observe()
        assert (caught.value.env_indices, caught.value.exitcode) == ([make.last], exitcode)
        assert_fails_again(env, caught.value)


@pytest.mark.parametrize("fault", ["raise", "segfault"])
@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.slow
def test_a_failure_is_reported_while_another_worker_is_busy(fault, failing):
    kwargs = [{"fault": fault if row == failing else "hang", "when": "step"} for row in (0, 1)]
    with vectorize_gym(2, Faulty, kwargs, num_workers=2) as env:
        env.act([0, 0])
        with within(1), pytest.raises(SubprocError, match=f"^env {failing} "):
            env.observe()


@pytest.mark.parametrize("child", [None, "fork"])
def test_a_death_while_idle_is_reported_by_the_next_call(make, child):
    with make(kwargs={"child": child}) as env:
        pid = env.callmethod("pid")[-1]
        os.kill(pid, SIGKILL)
        assert eventually(lambda: not is_running(pid))
        time.sleep(0.1)
        with pytest.raises(SubprocError, match=rf"died while idle.*{KILLED}") as caught:
            env.observe()
        assert caught.value.env_indices[-1] == make.last


def test_methods_that_fail_leave_the_env_usable(make):
    with make(Scripted) as env:
        step(env)

        def last_only(function):
            return [int] * (env.num - 1) + [function]

        for call, complaint in [
            (("missing",), r"callmethod\('missing'\): AttributeError"),
            (("run", last_only(lambda: 1 / 0)), f"^env {make.last} .*'run'.*ZeroDivisionError"),
            (("run", last_only(threading.Lock)), f"^env {make.last} .*'run'.*cannot be pickled"),
            (("run", last_only(lambda: UnpicklableError("x", None))), "'run'.*cannot be unpickled"),
        ]:
            with pytest.raises(SubprocError, match=complaint):
                env.callmethod(*call)
            assert env.callmethod("run", [abs] * env.num, [-1] * env.num) == [1] * env.num
        with pytest.raises(TypeError, match=r"'run'.*cannot be pickled"):
            env.callmethod("run", [threading.Lock()] * env.num)
        assert not step(env)[2].any()


@pytest.mark.parametrize("value", [threading.Lock, lambda: UnpicklableError("x", None)])
def test_an_unpicklable_info_fails_only_get_info(make, value):
    counter = iter(range(99))

    def result():
        return {"rew": (count := next(counter)), "info": {"bad": value() if count < 3 else 1}}

    with make(Scripted, {"result": result}) as env:
        for count in range(3):
            assert step(env)[0][-1] == count
            with pytest.raises(SubprocError, match=rf"^env {make.last} .*info\['bad'\]"):
                env.get_info()
        assert step(env)[0][-1] == 3
        assert env.get_info()[-1] == {"bad": 1}


@pytest.mark.parametrize("fault", ["hang", "gil"])
def test_a_step_that_hangs_times_out(make, fault):
    with make(kwargs={"fault": fault, "when": "step"}, timeout=1) as env:
        with (
            within(1),
            pytest.raises(TimeoutError, match=rf"^env {make.last} timed out in act") as caught,
        ):
            step(env)
        assert isinstance(caught.value, SubprocTimeoutError)
        if fault == "hang" or not WINDOWS:  # where writing the stack takes the GIL
            assert "_suffer" in caught.value.remote_traceback
        assert_fails_again(env, caught.value)


@pytest.mark.slow
def test_a_constructor_that_hangs_times_out(make):
    with pytest.raises(SubprocTimeoutError, match=f"^env {make.last} timed out in its constructor"):
        make(kwargs={"fault": "deaf", "when": "build"}, timeout=1)


@pytest.mark.slow
def test_the_timeout_is_per_env_and_ignores_the_callers_pauses():
    with vectorize_gym(12, Counter, {"pause": 0.25}, num_workers=1, timeout=2) as env:
        time.sleep(2.2)
        assert step(env)[0].tolist() == [1] * 12


@pytest.mark.slow
def test_large_messages_and_much_printing(make, capfd):
    def result():
        print("x" * 10_000_000)
        return {"info": {"large": np.full(100_000_000, 7, np.uint8)}}

    with make(Scripted, {"result": result}) as env:
        for _ in range(2):  # fetched on request, then sent with the step
            step(env)
            large = env.get_info()[-1]["large"]
            assert (large.size, large.min(), large.max()) == (100_000_000, 7, 7)
        payloads = [b""] * (env.num - 1) + [large.tobytes()]
        assert env.callmethod("run", [bytes] * env.num, payloads) == payloads
        assert env.callmethod("run", [len] * env.num, [b"x" * 9999] * env.num) == [9999] * env.num
    assert len(capfd.readouterr().out) == 2 * 10_000_001


def test_in_process_exceptions_propagate_and_leave_no_half_step():
    kwargs = [{}, {"fault": "raise", "when": "step", "at_step": 2}]
    with vectorize_gym(2, Faulty, kwargs, use_subproc=False) as env:
        step(env)
        with pytest.raises(KeyError, match="on purpose"):
            step(env)
        for call in env.observe, lambda: env.reset(mask=[True, False]):
            with pytest.raises(RuntimeError, match="stopped at env 1 with KeyError: reset"):
                call()
        env.reset(seed=0)
        assert step(env)[1][:, 0].tolist() == [1, 1]


@needs("vizdoom")
def test_a_killed_vizdoom_worker_takes_the_game_with_it(no_leaks):
    with vectorize_gym(1, env_kwargs={"id": "vizdoom.gymnasium_wrapper:VizdoomBasic-v1"}) as env:
        env.reset()
        (game,) = [process for process in no_leaks.processes() if process.name() == "vizdoom"]
        segments = {
            Path(mapping.path) for mapping in game.memory_maps() if "/dev/shm/" in mapping.path
        }
        game.parent().kill()
        with pytest.raises(SubprocError, match=KILLED):
            step(env)
        assert eventually(lambda: not is_running(game.pid))
    for segment in segments:  # only ViZDoom's own close() removes these
        segment.unlink(missing_ok=True)


@pytest.mark.slow
@pytest.mark.parametrize("force", [protocols.fast_steps, protocols.messages])
@posix
def test_a_stopped_worker_is_not_blamed_on_the_env_that_ran_last(force, monkeypatch):
    force(monkeypatch)
    with vectorize_gym(2, Counter, num_workers=1, timeout=1) as env:
        pid = env.callmethod("pid")[0]
        step(env)
        os.kill(pid, signal.SIGSTOP)
        assert eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        with pytest.raises(SubprocTimeoutError, match=r"^envs 0 to 1 timed out"):
            step(env)


def test_a_crashed_workers_children_end_before_the_batch_is_closed(no_leaks):
    with vectorize_gym(1, Faulty, {"fault": "segfault", "when": "step", "child": "spawn"}) as env:
        with pytest.raises(SubprocError, match=CRASHED):
            step(env)
        assert eventually(lambda: not no_leaks.processes())


def test_a_step_that_was_finished_before_a_death_is_not_lost(monkeypatch):
    protocols.messages(monkeypatch)
    with vectorize_gym(1, Counter, max_restarts=1) as env:
        pid = env.callmethod("pid")[0]
        env.act([7])
        time.sleep(0.5)
        os.kill(pid, SIGKILL)
        assert eventually(lambda: not is_running(pid))
        assert (env.observe()[0].tolist(), env.observe()[2].tolist()) == ([7], [False])


def test_an_exception_that_cannot_be_printed_is_reported_by_its_type():
    class MuteError(Exception):
        def __str__(self):
            raise TypeError

    def fail():
        raise MuteError

    with vectorize_gym(1, Scripted) as env:
        with pytest.raises(SubprocError, match=r"raised in callmethod\('run'\): MuteError"):
            env.callmethod("run", [fail])


@pytest.mark.slow
@pytest.mark.parametrize("max_restarts", [0, 1])
@pytest.mark.parametrize("linger", ["thread", "close"])
@posix
def test_a_terminated_worker_is_lost_even_if_it_is_slow_to_exit(linger, max_restarts):
    def make():
        is_first = not Path("built").exists()
        Path("built").touch()
        if is_first and linger == "thread":
            threading.Thread(target=time.sleep, args=[1000]).start()
        return Saving(2 * (is_first and linger == "close"))

    with within(5), vectorize_gym(1, make, seed=0, max_restarts=max_restarts) as env:
        os.kill(env.callmethod("pid")[0], signal.SIGTERM)
        assert eventually(Path("saving").exists)
        if max_restarts:
            assert step(env)[2].all()
        else:
            with pytest.raises(SubprocError, match="SIGTERM") as caught:
                step(env)
            assert (caught.value.exitcode, count_closed()) == (-15, linger == "thread")
    assert count_closed() == 1 + max_restarts
