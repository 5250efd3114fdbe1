"""What a caller gets when an env or its worker fails. Every test also checks for leaks."""

import gc
import os
import pickle
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from envs import Counter, Faulty, Scripted, UnpicklableError, count_closed
from gymnasium import spaces
from helpers import CARTPOLE, eventually, is_running, needs, within

import gym3lite
from gym3lite import SubprocEnv, SubprocError, SubprocTimeoutError, vectorize_gym
from gym3lite._engine import system

pytestmark = pytest.mark.usefixtures("no_leaks")


def force_portable_path(monkeypatch):
    """As on an ARM Mac: no memfd, no /proc, no affinity, and no order among stores."""
    monkeypatch.delattr(os, "memfd_create")
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(system, "_PROC", Path("/nowhere"))
    monkeypatch.setattr(system, "ORDERED_MEMORY", False)


@pytest.fixture(params=["SubprocEnv", "vectorize_gym", "portable"])
def make(request, monkeypatch):
    """Builds a batch whose last env gets `kwargs`, and shares its worker with another."""
    if request.param == "portable":
        force_portable_path(monkeypatch)

    def build(env_fn=Faulty, kwargs=None, **options):
        if request.param == "SubprocEnv":
            return SubprocEnv(lambda: gym3lite.FromGymEnv(env_fn(**kwargs or {})), **options)
        return vectorize_gym(3, env_fn, [None, None, kwargs], num_workers=2, **options)

    build.last = 0 if request.param == "SubprocEnv" else 2
    return build


def step(env):
    env.act(np.ones(env.num, int))
    return env.observe()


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
    "segfault": (-11, r"(?s)SIGSEGV.*envs\.py.*in _suffer"),
    "sigkill": (-9, "SIGKILL"),
    "sigterm": (-15, "SIGTERM"),
}


@pytest.mark.parametrize("fault", ["unpicklable", "sys.exit", "segfault"])
def test_failure_while_building(make, fault):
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
def test_exception(make, fault, when):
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
def test_death_while_busy_with_a_grandchild_holding_the_pipes(make, fault):
    exitcode, text = DIED[fault]
    with make(kwargs={"fault": fault, "when": "step", "child": "fork"}) as env:
        env.act([0] * env.num)
        with within(1), pytest.raises(SubprocError, match=text) as caught:
            env.observe()
        assert (caught.value.env_indices, caught.value.exitcode) == ([make.last], exitcode)
        assert_fails_again(env, caught.value)


@pytest.mark.parametrize("fault", ["raise", "segfault"])
@pytest.mark.parametrize("failing", [0, 1])
def test_failure_while_another_worker_is_busy(fault, failing):
    kwargs = [{"fault": fault if row == failing else "hang", "when": "step"} for row in (0, 1)]
    with vectorize_gym(2, Faulty, kwargs, num_workers=2) as env:
        env.act([0, 0])
        with within(1), pytest.raises(SubprocError, match=f"^env {failing} "):
            env.observe()


@pytest.mark.parametrize("child", [None, "fork"])
def test_death_while_idle(make, child):
    with make(kwargs={"child": child}) as env:
        pid = env.callmethod("pid")[-1]
        os.kill(pid, signal.SIGKILL)
        assert eventually(lambda: not is_running(pid))
        time.sleep(0.1)
        with pytest.raises(SubprocError, match=r"died while idle.*SIGKILL") as caught:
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
def test_an_info_that_cannot_make_the_trip(make, value):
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
def test_a_step_that_hangs(make, fault):
    with make(kwargs={"fault": fault, "when": "step"}, timeout=1) as env:
        with (
            within(1),
            pytest.raises(TimeoutError, match=rf"^env {make.last} timed out in act") as caught,
        ):
            step(env)
        assert isinstance(caught.value, SubprocTimeoutError)
        assert "_suffer" in caught.value.remote_traceback
        assert_fails_again(env, caught.value)


def test_a_constructor_that_hangs(make):
    with pytest.raises(SubprocTimeoutError, match=f"^env {make.last} timed out in its constructor"):
        make(kwargs={"fault": "deaf", "when": "build"}, timeout=1)


def test_the_timeout_is_per_env_and_ignores_the_callers_pauses():
    with vectorize_gym(12, Counter, {"pause": 0.25}, num_workers=1, timeout=2) as env:
        time.sleep(2.2)
        assert step(env)[0].tolist() == [1] * 12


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


def test_close_with_dead_workers(make):
    env = make()
    for pid in set(env.callmethod("pid")):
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


def nested(depth):
    return spaces.Tuple([nested(depth - 1)]) if depth else spaces.Discrete(2)


def huge():
    return gym3lite.testing.TimingEnv(gym3lite.types.TensorType(gym3lite.types.Real(), (2**28,)))


@pytest.mark.parametrize(
    ("arguments", "kind", "complaint"),
    [
        ({"num": 0}, ValueError, "num must be at least 1"),
        ({"num": 2.0}, TypeError, "num must be an int"),
        ({"num_workers": 0}, ValueError, "num_workers must be at least 1"),
        ({"num_workers": 3}, ValueError, "num_workers must be from 1 to 2"),
        ({"env_kwargs": {"id": "CartPol-v1"}}, ValueError, "unknown env id.*CartPole"),
        ({"env_kwargs": {"id": "nowhere:Thing-v0"}}, ValueError, "No module named 'nowhere'"),
        ({"env_kwargs": None}, ValueError, "pass an env_fn"),
        ({"env_kwargs": [CARTPOLE]}, ValueError, "list of 2, got 1"),
        ({"env_fn": "CartPole-v1"}, TypeError, "callable"),
        ({"env_kwargs": {**CARTPOLE, "lock": threading.Lock()}}, TypeError, "picklable"),
        ({"timeout": 0}, ValueError, "timeout must be above 0"),
        ({"timeout": 1, "use_subproc": False}, ValueError, "need workers"),
        ({"backend": "thread"}, ValueError, "'process' or 'ray'"),
        ({"num": 10**12}, MemoryError, "the limit here is"),
        ({"num": 10**4, "env_fn": huge, "env_kwargs": None}, MemoryError, "the limit here is"),
        ({"env_fn": Scripted, "env_kwargs": {"space": nested(33)}}, SubprocError, "limit is 32"),
        ({"env_fn": dict, "env_kwargs": None}, SubprocError, "expected a gymnasium"),
        ({"env_kwargs": [CARTPOLE, {"id": "Acrobot-v1"}]}, ValueError, r"env 1 has R\[6\]"),
    ],
)
def test_quick_refusals(arguments, kind, complaint):
    with pytest.raises(kind, match=complaint):
        vectorize_gym(**{"num": 2, "env_kwargs": CARTPOLE, **arguments})


def test_nesting_up_to_the_limit_works():
    with SubprocEnv(Scripted, {"space": nested(32)}) as env:
        assert str(step(env)[1]).count("(") == 33


def test_envs_that_would_outgrow_memory_are_refused_early():
    def heavy():
        env = Counter()
        env.ballast = np.ones(2**17)
        return env

    with pytest.raises(MemoryError, match="1000000 envs would need"):
        vectorize_gym(10**6, heavy, num_workers=1)


def test_too_few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        with pytest.raises(OSError, match=r"limit of 200.*ulimit -n"):
            vectorize_gym(100, Counter, num_workers=100)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_in_process_exceptions_propagate_and_leave_no_half_step():
    kwargs = [{}, {"fault": "raise", "when": "step", "at_step": 2}]
    with vectorize_gym(2, Faulty, kwargs, use_subproc=False) as env:
        step(env)
        with pytest.raises(KeyError, match="on purpose"):
            step(env)
        with pytest.raises(RuntimeError, match="stopped at env 1 with KeyError: reset"):
            env.observe()
        env.reset(seed=0)
        assert step(env)[1][:, 0].tolist() == [1, 1]


def test_windows_runs_in_process_and_says_so(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    for ask in lambda: vectorize_gym(2, Counter), lambda: SubprocEnv(Counter):
        with pytest.raises(gym3lite.NotSupportedError, match="use_subproc=False"):
            ask()


@needs("vizdoom")
def test_a_killed_vizdoom_worker_takes_the_game_with_it(no_leaks):
    with vectorize_gym(1, env_kwargs={"id": "vizdoom.gymnasium_wrapper:VizdoomBasic-v1"}) as env:
        (game,) = [one for one in no_leaks.processes() if one.name() == "vizdoom"]
        segments = {Path(one.path) for one in game.memory_maps() if "/dev/shm/" in one.path}
        game.parent().kill()
        with pytest.raises(SubprocError, match="SIGKILL"):
            step(env)
        assert eventually(lambda: not is_running(game.pid))
    for segment in segments:  # only ViZDoom's own close() removes these
        segment.unlink(missing_ok=True)
