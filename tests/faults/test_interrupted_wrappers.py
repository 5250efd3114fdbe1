"""What a wrapper or an adapter keeps about its env stays true after a caught Ctrl-C."""

import logging
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from envs import Counter, Unknown
from helpers import (
    assert_same,
    before_call,
    ctrl_c,
    eventually,
    needs,
    signal_own_process,
    step,
    within,
)
from interrupting import LineInterrupter

import gym3lite
from gym3lite import vectorize_gym
from gym3lite.interop._drop_in import DropIn

pytestmark = pytest.mark.usefixtures("no_leaks")


def interrupted_in_step(monkeypatch, number, **env_kwargs):
    """Two envs in this process, with a Ctrl-C in the step of this number."""
    before_call(monkeypatch, Counter, "step", ctrl_c, skip=2 * number - 1)
    return vectorize_gym(2, Counter, env_kwargs, seed=0, use_subproc=False)


def step_through_an_interrupt(env, steps):
    interrupts = 0
    for _ in range(steps):
        try:
            env.act([1, 1])
        except KeyboardInterrupt:
            interrupts += 1
    assert interrupts == 1


def test_episode_stats_count_the_interrupted_step(monkeypatch):
    with gym3lite.EpisodeStatsWrapper(interrupted_in_step(monkeypatch, 2)) as env:
        step_through_an_interrupt(env, 5)
        assert [info["episode_length"] for info in env.get_info()] == [5, 5]


def test_a_recorder_keeps_two_episodes_apart(monkeypatch):
    with gym3lite.TrajectoryRecorderWrapper(interrupted_in_step(monkeypatch, 5), "out") as env:
        step_through_an_interrupt(env, 10)
    episodes = [pickle.loads(path.read_bytes()) for path in Path("out").iterdir()]
    assert [episode["ob"][:, 0].tolist() for episode in episodes] == [[0, 1, 2, 3, 4]] * 4


@needs("imageio")
@pytest.mark.parametrize("number", [1, 5])
def test_a_video_has_each_frame_once(number, monkeypatch):
    import imageio.v2

    before_call(monkeypatch, Counter, "step", ctrl_c, skip=2 * number - 1)
    envs = vectorize_gym(2, Counter, use_subproc=False, render_mode="rgb_array")
    with gym3lite.VideoRecorderWrapper(envs, "out", info_key="rgb") as env:
        step_through_an_interrupt(env, 9)
    assert [len(imageio.v2.mimread(path)) for path in sorted(Path("out").iterdir())] == [5, 5]


class SlowToReset(Counter):
    def reset(self, *, seed=None, options=None):
        if options:
            Path("resetting").touch()
            eventually(Path("go on").exists)
        return super().reset(seed=seed)


@contextmanager
def interrupted_twice_while_resetting():
    def interrupt():
        assert eventually(Path("resetting").exists)
        for pause in 1.2, 0:
            signal_own_process(signal.SIGINT)
            time.sleep(pause)

    interrupter = threading.Thread(target=interrupt)
    interrupter.start()
    with within(2), pytest.raises(KeyboardInterrupt):
        yield
    interrupter.join()
    Path("go on").touch()


def test_after_a_second_interrupt_a_watcher_asks_for_a_reset():
    with gym3lite.EpisodeStatsWrapper(gym3lite.SubprocEnv(SlowToReset)) as env:
        step(env)
        with interrupted_twice_while_resetting():
            env.reset(options={"slowly": True})
        with pytest.raises(RuntimeError, match=r"earlier reset.. of EpisodeStatsWrapper: reset"):
            step(env)
        env.reset()
        for _ in range(5):
            step(env)
        assert env.get_info()[0]["episode_length"] == 5


def test_a_vector_env_invents_no_termination(monkeypatch):
    with closing(gym3lite.ToGymVectorEnv(interrupted_in_step(monkeypatch, 2, length=2))) as env:
        env.step([0, 0])
        with pytest.raises(KeyboardInterrupt):
            env.step([0, 0])
        ob, rew, terminated, truncated, _ = env.step([0, 0])
        assert not np.any([ob[:, 0], rew, terminated, truncated])


@pytest.mark.parametrize("defers", [True, False])
def test_a_gym_env_knows_that_its_episode_is_over(defers, monkeypatch):
    class Plain(gym3lite.Wrapper):
        can_defer_resets = defers

    before_call(monkeypatch, Counter, "step", ctrl_c, skip=1)
    with gym3lite.ToGymEnv(Plain(gym3lite.FromGymEnv(Counter(length=2)))) as env:
        env.reset()
        env.step(0)
        with pytest.raises(KeyboardInterrupt):
            env.step(0)
        with pytest.raises(gymnasium.error.ResetNeeded):
            env.step(0)


def test_a_reset_after_an_interrupted_first_step_resets(monkeypatch):
    with closing(gym3lite.ToGymVectorEnv(interrupted_in_step(monkeypatch, 1))) as env:
        with pytest.raises(KeyboardInterrupt):
            env.step([0, 0])
        assert env.reset()[0][:, 0].tolist() == [0, 0]


def test_an_adapted_vector_env_shows_the_interrupted_step(monkeypatch):
    before_call(monkeypatch, Counter, "step", ctrl_c, skip=1)
    with gym3lite.FromGymVectorEnv(gymnasium.vector.SyncVectorEnv([Counter] * 2)) as env:
        with pytest.raises(KeyboardInterrupt):
            env.act([3, 4])
        assert env.observe()[1][:, 1].tolist() == [3, 4]


def run_until_calm(calls, check):
    """Interrupt the calls at each line, those of the standard library's locks included."""
    interrupter = LineInterrupter()
    calm_runs = 0
    while calm_runs < 10:
        calm_runs = 0 if interrupter.interrupts(calls) else calm_runs + 1
        check()
    assert "__enter__" in interrupter.functions()


def test_an_asynchronous_wrapper_neither_hangs_nor_shows_a_stale_step():
    inner = vectorize_gym(1, Counter, {"pause": 0.002}, seed=0, use_subproc=False)
    with gym3lite.AsynchronousWrapper(inner) as env:

        def check():
            shown = env.observe()
            time.sleep(0.004)
            assert_same(shown, inner.observe())

        run_until_calm([partial(env.act, [1]), env.observe], check)


@pytest.mark.parametrize("executor", [nullcontext, ThreadPoolExecutor])
def test_a_cached_env_does_not_hang(executor):
    instances = [Counter(reset_pause=0.002) for _ in range(2)]
    with executor() as pool, gym3lite.CachedEnvWrapper(instances, executor=pool) as env:

        def check():
            assert [env.reset()[0][0] for _ in instances] == [0, 0]

        run_until_calm([partial(env.reset, seed=0), env.reset], check)


def test_a_simulators_future_does_not_hang():
    with gym3lite.BatchSimulator(Counter, {"pause": 0.002}, use_subproc=False) as simulator:

        def check():
            assert simulator.step_batch([3], blocking=False).result().rew.tolist() == [3]

        check()
        run_until_calm([check], check)


def test_a_manager_reports_every_episode_of_its_budget():
    interrupter = LineInterrupter(turns=1)
    budget = 3
    reported = []

    def step_and_count():
        reported.append(manager.step({0: 1})[0].done)

    with gym3lite.EnvManager(1, Counter, {"length": 1}, episode_num=budget) as manager:
        while not manager.done:
            interrupter.interrupts([step_and_count])
    assert reported == [True] * budget
    assert len(interrupter.places) > 100


@needs("stable_baselines3")
def test_an_interrupted_reset_is_not_shown_as_a_step(monkeypatch):
    with closing(gym3lite.SubprocVecEnv([Counter])) as env:
        env.reset()
        env.step_async(np.array([1]))
        before_call(monkeypatch, DropIn, "finish_step", ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            env.reset()
        with pytest.raises(RuntimeError, match="needs a call of step_async"):
            env.step_wait()


def test_an_interrupt_leaves_no_log_handler_locked(monkeypatch):
    class Interrupted(logging.StreamHandler):
        def handle(self, record):
            self.acquire()
            ctrl_c()
            self.release()

    logger = logging.getLogger("gym3lite")
    handler = Interrupted()
    monkeypatch.setattr("gym3lite._engine.options.Placement.default_workers", lambda self: 1)
    monkeypatch.setattr(logger, "handlers", [handler])
    logger.setLevel(logging.INFO)
    try:
        with pytest.raises(KeyboardInterrupt):
            vectorize_gym(2, Unknown)
    finally:
        logger.setLevel(logging.NOTSET)
    with ThreadPoolExecutor() as other_thread:
        assert other_thread.submit(handler.lock.acquire, blocking=False).result()
    handler.createLock()
