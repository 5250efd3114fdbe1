"""Any handler's exception is treated like Ctrl-C, and the handlers stay as the user set them."""

import faulthandler
import multiprocessing
import os
import signal
import time
from functools import partial
from pathlib import Path

import pytest
from envs import WINDOWS, Counter, Faulty, Scripted, count_closed
from helpers import SPARE_SIGNAL, before_call, posix, run_script, step, within
from interrupting import AlarmError, LineInterrupter, raise_alarm_error

import gym3lite
from gym3lite import EnvPool, SubprocEnv, vectorize_gym
from gym3lite._process.ending import Ending
from gym3lite._process.transport import ProcessTransport

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.fixture
def handle():
    """Installs a handler for this test."""
    before = {}
    yield lambda number, handler: before.setdefault(number, signal.signal(number, handler))
    for number, handler in before.items():
        signal.signal(number, handler)


def in_process(env_fn=Counter, **env_kwargs):
    return vectorize_gym(2, env_fn, env_kwargs, seed=0, use_subproc=False)


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, SPARE_SIGNAL, *([] if WINDOWS else [signal.SIGRTMIN])]
)
def test_a_handler_that_raises_between_two_rows_still_steps_both(number, handle, monkeypatch):
    handle(number, raise_alarm_error)
    before_call(monkeypatch, Counter, "step", lambda: signal.raise_signal(number), skip=1)
    with in_process() as env:
        with pytest.raises(AlarmError):
            env.act([3, 4])
        assert env.observe()[0].tolist() == [3, 4]


def test_no_handler_of_ours_is_left_installed(handle):
    handle(SPARE_SIGNAL, raise_alarm_error)
    interrupter = LineInterrupter(SPARE_SIGNAL)
    with in_process() as env:
        while interrupter.interrupts([lambda: env.act([1, 1])]):
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            assert signal.getsignal(SPARE_SIGNAL) is raise_alarm_error
            assert len(set(env.observe()[1][:, 1])) == 1
    assert {"__enter__", "__exit__", "step_all"} <= interrupter.functions()


@posix
def test_a_native_handler_is_kept():
    with Path("stacks").open("w") as file, in_process() as env:
        faulthandler.register(signal.SIGINT, file)
        try:
            step(env)
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            pytest.fail("Python's handler has taken the native one's place")
        finally:
            faulthandler.unregister(signal.SIGINT)
    assert "test_a_native_handler_is_kept" in Path("stacks").read_text()


def test_a_handler_that_an_env_installs_is_kept(handle, monkeypatch):
    handle(signal.SIGINT, signal.default_int_handler)
    before_call(monkeypatch, Counter, "step", lambda: handle(signal.SIGINT, raise_alarm_error))
    with in_process() as env:
        step(env)
    assert signal.getsignal(signal.SIGINT) is raise_alarm_error


def test_an_interrupted_send_leaves_each_env_in_one_place(handle, monkeypatch):
    handle(SPARE_SIGNAL, raise_alarm_error)
    with EnvPool(2, Counter, num_workers=1) as pool:
        pool.recv()
        interrupt = lambda: signal.raise_signal(SPARE_SIGNAL)  # noqa: E731
        before_call(monkeypatch, ProcessTransport, "_dispatch", interrupt)
        with pytest.raises(AlarmError):
            pool.send([1, 2], [0, 1])
        assert pool.recv()[1].tolist() == [1, 2]


def test_an_interrupted_close_ends_the_workers(handle, monkeypatch, no_leaks):
    handle(SPARE_SIGNAL, raise_alarm_error)
    env = SubprocEnv(Faulty, {"fault": "hang", "when": "close"})
    interrupt = lambda: signal.raise_signal(SPARE_SIGNAL)  # noqa: E731
    before_call(monkeypatch, ProcessTransport, "begin_close", interrupt)
    with within(2), pytest.raises(AlarmError):
        env.close()
    assert not no_leaks.processes()


def test_a_handler_that_does_not_raise_leaves_close_its_time(handle, monkeypatch):
    class SlowToClose(Faulty):
        def close(self):
            time.sleep(0.3)
            super().close()

    notes = []
    handle(SPARE_SIGNAL, lambda *_: notes.append(1))
    env = SubprocEnv(SlowToClose)
    before_call(monkeypatch, Ending, "advance", lambda: signal.raise_signal(SPARE_SIGNAL))
    env.close()
    assert (notes, count_closed()) == ([1], 1)


ALARM = """
import signal, time, envs, gym3lite

def on_alarm(*_):
    raise TimeoutError

signal.signal(signal.SIGALRM, on_alarm)
"""


@posix
def test_an_alarm_waits_for_a_step_but_not_for_a_hung_one():
    code = """
env = gym3lite.vectorize_gym(2, envs.Faulty, {"pause": 0.3, "fault": "hang", "when": "step",
                                              "at_step": 2}, seed=0, use_subproc=False)
for _ in range(2):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.25)
        env.act([3, 4])
    except TimeoutError:
        try:
            print(env.observe()[0])
        except RuntimeError as error:
            print(error)
"""
    assert run_script(ALARM + code)[0].splitlines() == [
        "[3. 4.]",
        "an earlier act() stopped at env 0 with TimeoutError: reset() all rows",
    ]


@posix
def test_an_env_catches_its_own_alarm():
    code = """
class Limited(envs.Counter):
    def step(self, action):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            time.sleep(1)
        except TimeoutError:
            action = 9
        return super().step(action)

env = gym3lite.vectorize_gym(2, Limited, use_subproc=False)
env.act([3, 4])
print(env.observe()[0])
"""
    assert run_script(ALARM + code)[0] == "[9. 9.]\n"


@pytest.mark.parametrize(
    "trigger",
    ["signal.raise_signal(signal.SIGUSR1)", "signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)"],
)
@posix
def test_an_env_gets_its_other_signals_at_once(trigger):
    code = f"""
        import signal, time, envs, gym3lite

        def cut_off(*args):
            raise TimeoutError

        class Listening(envs.Counter):
            def __init__(self):
                super().__init__()
                for number in signal.SIGUSR1, signal.SIGVTALRM:
                    signal.signal(number, cut_off)

            def step(self, action):
                try:
                    {trigger}
                    end = time.process_time() + 2
                    while time.process_time() < end:
                        sum(range(1000))
                except TimeoutError:
                    action = 9
                return super().step(action)

        env = gym3lite.vectorize_gym(1, Listening, use_subproc=False)
        env.act([3])
        print(env.observe()[0])
    """
    assert run_script(code)[0] == "[9.]\n"


@posix
def test_an_envs_fork_gets_its_signals():
    def signal_self():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            os._exit(7)

    class Forking(Counter):
        def step(self, action):
            child = multiprocessing.get_context("fork").Process(target=signal_self)
            child.start()
            child.join()
            exit_code = child.exitcode
            child.close()
            return super().step(exit_code)

    with in_process(Forking) as env:
        assert step(env)[0].tolist() == [7, 7]


class TimeOut:
    def __call__(self, number, frame):
        raise TimeoutError


def forgetful(number, frame):
    del number, frame
    raise TimeoutError


def used_once(*arguments):
    signal.signal(SPARE_SIGNAL, signal.SIG_IGN)
    raise TimeoutError


class SignalsWhenPickled:
    def __reduce__(self):
        signal.raise_signal(SPARE_SIGNAL)
        return int, ()


class SignalsWhenLoaded:
    def __reduce__(self):
        return signal.raise_signal, (SPARE_SIGNAL,)


@pytest.mark.parametrize("handler", [TimeOut(), forgetful, used_once])
def test_a_handlers_exception_is_not_blamed_on_a_pickle(handler, request):
    request.addfinalizer(partial(signal.signal, SPARE_SIGNAL, signal.getsignal(SPARE_SIGNAL)))
    with gym3lite.vectorize_gym(1, Scripted) as env:
        for function in SignalsWhenPickled(), SignalsWhenLoaded:
            signal.signal(SPARE_SIGNAL, handler)
            with pytest.raises(TimeoutError):
                env.callmethod("run", [function])
