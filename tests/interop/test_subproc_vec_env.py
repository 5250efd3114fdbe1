"""gym3lite.SubprocVecEnv, against stable-baselines3's."""

from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from envs import Counter, Faulty, Scripted
from helpers import assert_same, needs

import gym3lite
from gym3lite import SubprocVecEnv
from interop.awkward import CASES, PAIR, Awkward, make

pytestmark = [needs("stable_baselines3"), pytest.mark.usefixtures("two_cores")]

SB3_CASES = {
    **CASES,
    "tuple": ({"action_space": PAIR}, [[(row, np.ones(1)) for row in range(3)]]),
    "vector reward": ({"reward_size": 2}, [np.arange(3)]),
}


def limited(**kwargs):
    return gymnasium.wrappers.TimeLimit(make(**kwargs), 3)


def run(kind, env_fn, plan):
    """All that the VecEnv returns, and each call that its envs get."""
    with closing(kind([env_fn] * 3, "fork")) as envs:
        envs.set_attr("note", 5, indices=[0, 2])
        seen = [
            envs.metadata["render_modes"],
            envs.render_mode,
            envs.action_space,
            envs.observation_space,
        ]
        envs.seed(1)
        envs.set_options([{}, {"a": 1}, {}])
        for time in range(14):
            if time % 7 == 0:
                seen += [envs.reset(), envs.reset_infos, envs.render()]
            seen += [envs.step(plan[time % len(plan)]), envs.reset_infos]
        seen += [envs.env_method("reset", seed=8), envs.env_method("reset", indices=1)]
        seen += [envs.step(plan[0]), envs.has_attr("note"), envs.get_attr("note", -1)]
        return [*seen, envs.env_is_wrapped(gymnasium.wrappers.TimeLimit), envs.get_attr("log")]


@pytest.mark.parametrize("name", SB3_CASES)
def test_equals_the_original(name):
    from stable_baselines3.common import vec_env

    kwargs, plan = SB3_CASES[name]
    env_fn = partial(Awkward if name == "discrete" else limited, **kwargs)
    assert_same(run(SubprocVecEnv, env_fn, plan), run(vec_env.SubprocVecEnv, env_fn, plan))


def test_a_subclass_as_vec_env_cls():
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecEnv

    class Negated(SubprocVecEnv):
        def step_wait(self):
            ob, rewards, *rest = super().step_wait()
            return ob, -rewards, *rest

    options = {"vec_env_cls": Negated, "vec_env_kwargs": {"num_workers": 1}}
    with closing(make_vec_env("CartPole-v1", 2, seed=3, **options)) as envs:
        theirs = make_vec_env("CartPole-v1", 2, seed=3)
        assert isinstance(envs, VecEnv)
        assert_same(envs.reset(), theirs.reset())
        assert [envs.action_space.sample() for _ in range(9)] == [
            theirs.action_space.sample() for _ in range(9)
        ]
        assert envs.step(np.array([0, 1]))[1].tolist() == [-1, -1]


def test_mistakes_and_failures(no_leaks):
    with pytest.raises(ValueError, match="teleport"):
        SubprocVecEnv([Counter], "teleport")
    with closing(SubprocVecEnv([Counter, partial(Faulty, "raise", "step", at_step=2)])) as envs:
        envs.reset()
        for call, kind in [
            (envs.step_wait, RuntimeError),
            (lambda: envs.step([1]), ValueError),
            (lambda: envs.step({"a": 1, "b": 2}), ValueError),
            (lambda: envs.get_attr("nothing"), AttributeError),
        ]:
            with pytest.raises(kind):
                call()
        with pytest.warns(UserWarning, match="no images"):
            assert envs.get_images() == [None, None]
        assert envs.step([1, 2])[1].tolist() == [1, 2]
        with pytest.raises(KeyError) as caught:
            envs.step([1, 2])
        assert isinstance(caught.value, gym3lite.SubprocError)
    assert envs.closed


@needs("gym")
def test_an_env_of_old_gym():
    def make():
        import gym

        return gym.make("CartPole-v1").unwrapped

    with closing(SubprocVecEnv([make])) as envs:
        assert envs.action_space == gymnasium.spaces.Discrete(2)
        envs.seed(0)
        first = envs.reset()
        envs.seed(0)
        assert_same(envs.reset(), first)
        assert envs.step([0])[1] == 1


@needs("moviepy")
def test_a_video_gets_the_envs_frame_rate():
    from stable_baselines3.common.vec_env import VecVideoRecorder

    envs = SubprocVecEnv([partial(gymnasium.make, "CartPole-v1", render_mode="rgb_array")])
    with closing(VecVideoRecorder(envs, "videos", lambda step: False)) as recorder:
        assert recorder.frames_per_sec == 50


def test_a_last_observation_of_none_passes():
    with closing(
        SubprocVecEnv([partial(Scripted, result={"ob": None, "done": True}.copy)])
    ) as envs:
        envs.reset()
        obs, _, dones, infos = envs.step(np.zeros(1, int))
    assert (obs[0] in (0, 1), dones[0], infos[0]["terminal_observation"]) == (True, True, None)


@pytest.mark.parametrize("pending", [None, 7])
def test_a_checkpoint_holds_pending_seeds(pending):
    functions = [partial(gymnasium.make, "CartPole-v1")] * 2
    with closing(SubprocVecEnv(functions)) as envs, closing(SubprocVecEnv(functions)) as resumed:
        envs.seed(1), resumed.seed(1)
        envs.reset()
        if pending:
            envs.seed(pending)
            envs.set_options({"low": 1, "high": 2})
        obs = resumed.set_state(envs.get_state())
        with gym3lite.vectorize_gym(2, functions, use_subproc=False) as native:
            native.set_state(envs.get_state())
            assert_same(native.observe()[1], obs)
        assert_same(resumed.reset(), envs.reset())
