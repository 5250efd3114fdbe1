"""An env gets no reset that the user did not ask for."""

import os

import gymnasium
import numpy as np
import pytest
from envs import SIGKILL, Counter, Logged
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import (
    assert_same,
    needs,
    play,
    slow,
)

import gym3lite
from contract.worker_envs import NeedsTask
from gym3lite import FromGymEnv, SubprocEnv, vectorize_gym

pytestmark = pytest.mark.usefixtures("no_leaks")

PLAIN, SEEDED = ("reset", None, None), ("reset", 1, None)


def logs(env):
    return env.call_on_envs([lambda env: env.log] * env.num)


def pair():
    return gym3lite.ConcatEnv([FromGymEnv(Logged()), FromGymEnv(Logged())])


class Stacking(gym3lite.Wrapper):
    """As written for gym3, with the two lines that let every call pass."""

    can_reset = can_defer_resets = True

    def act(self, ac):
        self.env.act(ac)

    def observe(self):
        return self.env.observe()

    def get_info(self):
        return self.env.get_info()


def wrapped():
    env = gym3lite.AsynchronousWrapper(vectorize_gym(2, Logged, use_subproc=False))
    env = gym3lite.TrajectoryRecorderWrapper(gym3lite.EpisodeStatsWrapper(Stacking(env)), "out")
    return gym3lite.ConcatEnv([env], pad=True)


BATCHES = {
    "in process": lambda: vectorize_gym(2, Logged, use_subproc=False),
    "ConcatEnv": pair,
    "wrapped": wrapped,
    "workers": lambda: vectorize_gym(2, Logged, num_workers=1),
    "restartable": lambda: SubprocEnv(pair, max_restarts=1),
}
each_batch = pytest.mark.parametrize(
    "kind", ["in process", "ConcatEnv", "wrapped", slow("workers"), slow("restartable")]
)


@each_batch
@pytest.mark.parametrize(
    ("call", "log"),
    [
        (lambda env: env.observe(), [PLAIN]),
        (lambda env: env.get_info(), [PLAIN]),
        (lambda env: env.act([3, 3]), [PLAIN, ("step", 3)]),
        (lambda env: env.callmethod("note", [7, 7]), [PLAIN, ("note", 7)]),
        (lambda env: env.reset(), [PLAIN]),
        (lambda env: env.reset(seed=[1, 1]), [SEEDED]),
        (lambda env: [env.reset([1, 1], mask=mask) for mask in np.eye(2, dtype=bool)], [SEEDED]),
    ],
    ids=["observe", "get_info", "act", "callmethod", "reset", "seeded reset", "row by row"],
)
def test_what_causes_the_first_reset(kind, call, log):
    with BATCHES[kind]() as env:
        assert (logs(env), env.awaits_first_reset) == ([[], []], True)
        call(env)
        assert env.get_info()[0].keys() & {"began", "steps"}
        assert (logs(env), env.awaits_first_reset) == ([log, log], False)


def test_a_seed_is_the_first_reset_of_its_row():
    with vectorize_gym(2, Logged, seed=[1, None], use_subproc=False) as env:
        assert logs(env) == [[SEEDED], []]
        adapter = gym3lite.ToGymVectorEnv(env)
        adapter.reset()
        assert logs(env) == [[SEEDED], [PLAIN]]


def use_vector_env(envs, seed):
    assert envs.get_attr("length") == (5, 5)
    envs.set_attr("length", [1, 2])
    envs.call("note", 7)
    envs.reset(seed=seed)
    for action in range(4):
        envs.step(np.array([action, action]))
    envs.reset(options={"start": 1})
    return envs.get_attr("log")


@each_batch
@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_the_calls_equal_those_of_sync_vector_env(kind, seed, mode):
    expected = use_vector_env(SyncVectorEnv([Logged] * 2, autoreset_mode=mode), seed)
    with BATCHES[kind]() as env:
        assert use_vector_env(gym3lite.ToGymVectorEnv(env, mode), seed) == expected


def use_vec_env(envs, seed):
    from stable_baselines3.common.vec_env import VecNormalize

    envs = VecNormalize(envs)
    envs.set_attr("length", 2)
    envs.env_method("note", 7)
    envs.env_method("note", 8, indices=1)
    assert envs.has_attr("log")
    if seed:
        envs.seed(seed)
    envs.reset()
    for action in range(4):
        envs.step(np.array([action, action]))
    return envs.get_attr("log")


@needs("stable_baselines3")
@each_batch
@pytest.mark.parametrize("seed", [None, 1])
def test_the_calls_equal_those_of_dummy_vec_env(kind, seed):
    from stable_baselines3.common.vec_env import DummyVecEnv

    with BATCHES[kind]() as env:
        found = use_vec_env(gym3lite.ToBaselinesVecEnv(env), seed)
    assert found == use_vec_env(DummyVecEnv([Logged] * 2), seed)


def test_to_gym_env_resets_once():
    env = gym3lite.ToGymEnv(FromGymEnv(logged := Logged(render_mode="rgb_array")))
    assert env.render_mode == "rgb_array"
    env.reset(seed=1)
    assert logged.log == [SEEDED]


def test_reading_the_render_mode_is_no_reset_but_rendering_is():
    env = gym3lite.ToGymEnv(Stacking(FromGymEnv(logged := Logged())))
    assert (env.render_mode, logged.log) == (None, [])
    env = gym3lite.ToGymEnv(FromGymEnv(logged := Logged(render_mode="rgb_array")))
    assert env.render().shape == (15, 21, 3)
    assert logged.log == [PLAIN, ("render",)]


def test_a_first_reset_of_some_rows_of_a_vector_env():
    envs = [Logged(), Logged()]
    env = gym3lite.FromGymVectorEnv(SyncVectorEnv([lambda: envs[0], lambda: envs[1]]))
    env.reset(seed=1, mask=[True, False])
    assert [env.log for env in envs] == [[SEEDED], [PLAIN]]


def test_a_wrapper_that_adds_frames_declares_its_render_mode():
    class Drawing(gym3lite.Wrapper):
        render_mode = "rgb_array"

        def get_info(self):
            return [{"rgb": np.zeros((2, 2, 3), np.uint8)}]

    env = gym3lite.ToGymEnv(Drawing(FromGymEnv(logged := Logged())))
    assert logged.log == []
    assert env.render_mode == "rgb_array"


@needs("imageio")
def test_a_video_recorder_checks_its_picture_without_a_reset():
    env = FromGymEnv(logged := Logged(), render_mode="rgb_array")
    gym3lite.VideoRecorderWrapper(env, "out", info_key="rgb")
    with pytest.raises(ValueError, match="a picture has shape"):
        gym3lite.VideoRecorderWrapper(env, "out")
    assert logged.log == []


class Forwarding(gymnasium.vector.VectorWrapper):
    """Of a kind that gym3lite has not heard of."""


def from_baselines(env_fns):
    from stable_baselines3.common.vec_env import DummyVecEnv

    return gym3lite.FromBaselinesVecEnv(DummyVecEnv(env_fns))


@pytest.mark.parametrize(
    "adapt",
    [
        lambda env_fns: gym3lite.FromGymVectorEnv(SyncVectorEnv(env_fns)),
        lambda env_fns: gym3lite.FromGymVectorEnv(Forwarding(SyncVectorEnv(env_fns))),
        pytest.param(from_baselines, marks=needs("stable_baselines3")),
    ],
)
@pytest.mark.parametrize("seed", [None, 1])
def test_adapters_from_other_batches_wait_too(adapt, seed):
    first, other = Logged(), Logged()
    env = adapt([lambda: first, lambda: other])
    assert first.log == []
    if seed:
        env.reset(seed=seed)
    env.act([3, 3])
    assert [entry[:2] for entry in first.log] == [("reset", seed), ("step", 3)]


@pytest.mark.parametrize("use_subproc", [False, True])
def test_an_env_that_needs_options_for_its_first_reset(use_subproc):
    options = {"start": 2}
    with vectorize_gym(2, NeedsTask, use_subproc=use_subproc, num_workers=1) as env:
        env.reset(options=options)
        assert env.observe()[1][:, 0].tolist() == [2, 2]
    with gym3lite.EnvPool(2, NeedsTask, use_subproc=use_subproc, num_workers=1) as pool:
        pool.reset(options=options)
        assert pool.recv()[2][:, 0].tolist() == [2, 2]
    with gym3lite.BatchSimulator(NeedsTask, use_subproc=use_subproc) as sim:
        sim.reset(options=options)
        assert sim.step_batch([0] * 9).ob[:, 0].tolist() == [3] * 9


def test_a_seeded_reset_equals_the_envs_own_under_a_normaliser():
    def make():
        return gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))

    expected = make().reset(seed=1)[0]
    with gym3lite.EnvManager(1, make, use_subproc=False) as manager:
        manager.seed(1)
        manager.reset()
        assert_same(manager.ready_obs[0], expected)
    with gym3lite.BatchSimulator(make, use_subproc=False) as sim:
        assert_same(sim.reset(seed=1)[1], expected)
    gym3lite.testing.check_env(lambda: FromGymEnv(make()), steps=80)


def test_a_pool_and_a_manager_reset_when_they_are_first_asked():
    envs = [Logged(), Logged()]
    pool = gym3lite.EnvPool(1, lambda: envs[0], use_subproc=False)
    manager = gym3lite.EnvManager(1, lambda: envs[1], use_subproc=False)
    assert [env.log for env in envs] == [[], []]
    assert pool.recv()[3].all()
    manager.reset()
    assert list(manager.ready_obs) == [0]
    assert [env.log for env in envs] == [[PLAIN], [PLAIN]]


@needs("stable_baselines3")
def test_a_monitor_that_allows_no_early_reset():
    from stable_baselines3.common.monitor import Monitor

    env = FromGymEnv(Monitor(Counter(), allow_early_resets=False))
    env.reset(seed=1)
    assert play(env, [[1]] * 5)[-1][3][0]["episode"]["l"] == 5


def test_a_worker_that_is_lost_before_the_first_reset_has_lost_nothing():
    with vectorize_gym(2, Logged, seed=[None, 1], num_workers=1, max_restarts=1) as env:
        os.kill(env.call_on_envs([Logged.pid, None])[0], SIGKILL)
        (_, _, first, infos), (rew, _, _, later) = play(env, [[3, 3]])
        assert (first.tolist(), infos) == ([True, True], [{"began": True}] * 2)
        assert (rew.tolist(), ["restarted" in info for info in later]) == ([3, 0], [False, True])
        assert logs(env)[0] == [PLAIN, ("step", 3)]


def test_an_error_in_the_first_reset_names_it():
    with vectorize_gym(1, NeedsTask) as env:
        with pytest.raises(gym3lite.SubprocError, match=r"^env 0 raised in the first reset\(\)"):
            env.observe()
