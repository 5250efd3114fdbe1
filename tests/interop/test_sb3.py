from functools import partial

import gymnasium
import numpy as np
import pytest
from envs import Counter, Echo
from gymnasium import spaces
from helpers import CARTPOLE, actions, assert_same, needs, play

from gym3lite import FromBaselinesVecEnv, ToBaselinesVecEnv, vectorize_gym

pytestmark = needs("stable_baselines3")

short_cartpole = partial(gymnasium.make, **CARTPOLE, max_episode_steps=20)


def dummy(env_fn, num=3):
    from stable_baselines3.common.vec_env import DummyVecEnv

    return DummyVecEnv([env_fn] * num)


@pytest.mark.parametrize("env_fn", [short_cartpole, partial(gymnasium.make, "Taxi")])
def test_equals_dummy_vec_env(env_fn):
    from stable_baselines3.common.vec_env import VecEnv

    ours, theirs = ToBaselinesVecEnv(vectorize_gym(3, env_fn)), dummy(env_fn)
    assert isinstance(ours, VecEnv)
    assert isinstance(ours, ToBaselinesVecEnv)
    for env in ours, theirs:
        env.seed(5)
        env.set_options([{"low": -0.1, "high": 0.1}, {}, {}])
    for _ in range(2):  # the seeds and options apply only once
        assert_same(ours.reset(), theirs.reset())
        for ac in actions(ours.env, 210):
            assert_same(ours.step(ac), theirs.step(ac))
            assert_same(ours.reset_infos, theirs.reset_infos)
    ours.close()


def test_attributes_methods_and_frames():
    env = ToBaselinesVecEnv(
        vectorize_gym(
            3, lambda: gymnasium.wrappers.TimeLimit(Counter(), 9), render_mode="rgb_array"
        )
    )
    env.set_attr("length", 1, indices=[1])
    assert env.get_attr("length", indices=[1, 0]) == [1, 5]
    env.reset()
    assert env.step(np.zeros(3))[2].tolist() == [False, True, False]
    assert env.env_method("add", 1, other=2, indices=2) == [3]
    assert env.env_method("add", 4) == [4, 4, 4]
    assert env.env_is_wrapped(gymnasium.wrappers.TimeLimit) == [True] * 3
    assert env.env_is_wrapped(gymnasium.wrappers.Autoreset, 0) == [False]
    assert (env.has_attr("add"), env.has_attr("nothing")) == (True, False)
    with pytest.raises(AttributeError, match="nothing"):
        env.get_attr("nothing")
    assert [frame[0, 0, 0] for frame in env.get_images()] == [20, 0, 20]
    assert env.render().shape == (30, 42, 3)
    env.close()


def test_normalize_monitor_and_evaluation_agree_with_dummy_vec_env():
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

    results = []
    for base in ToBaselinesVecEnv(vectorize_gym(3, short_cartpole)), dummy(short_cartpole):
        env = VecNormalize(VecMonitor(base))
        model = PPO("MlpPolicy", env, n_steps=64, batch_size=64, seed=0).learn(192)
        results.append(
            (evaluate_policy(model, env, 6, return_episode_rewards=True), env.obs_rms.mean)
        )
        env.close()
    assert_same(*results)


def test_from_baselines_equals_vectorize_gym():
    env = FromBaselinesVecEnv(dummy(partial(gymnasium.make, "Pendulum-v1", max_episode_steps=7)))
    env.reset(seed=4)
    plan, kwargs = actions(env, 20), {"id": "Pendulum-v1", "max_episode_steps": 7}
    with vectorize_gym(3, env_kwargs=kwargs, seed=4, use_subproc=False) as reference:
        for found, expected in zip(play(env, plan), play(reference, plan), strict=True):
            for info in found[3]:
                info.pop("TimeLimit.truncated", None)
            assert_same(found, expected)


@pytest.mark.parametrize("indices", [None, [2, 0]])
def test_reset_as_a_method(indices):
    ours, theirs = ToBaselinesVecEnv(vectorize_gym(3, short_cartpole)), dummy(short_cartpole)
    for kwargs in {"seed": 3}, {"indices": indices}, {"indices": indices, "seed": 4}:
        assert_same(ours.env_method("reset", **kwargs), theirs.env_method("reset", **kwargs))
        assert_same(ours.step(np.ones(3, int)), theirs.step(np.ones(3, int)))
    ours.close()


PAIR = spaces.Tuple([spaces.Discrete(4)] * 2)
NAMED = spaces.Dict(a=spaces.Discrete(4), b=spaces.Discrete(4))


@pytest.mark.parametrize(
    ("space", "given"),
    [
        (PAIR, [(0, 1), (2, 3)]),
        (PAIR, ((0, 1), (2, 3))),
        (PAIR, np.array([(0, 1), (2, 3)])),
        (PAIR, (np.array([0, 2]), np.array([1, 3]))),
        (NAMED, [{"a": 0, "b": 1}, {"a": 2, "b": 3}]),
        (NAMED, np.array([{"a": 0, "b": 1}, {"a": 2, "b": 3}])),
        (NAMED, {"a": [0, 2], "b": [1, 3]}),
    ],
)
def test_tuple_and_dict_actions_come_one_per_env(space, given):
    expected = [(0, 1), (2, 3)] if space is PAIR else [{"a": 0, "b": 1}, {"a": 2, "b": 3}]
    for batch in (
        vectorize_gym(2, Echo, {"space": space}, use_subproc=False),
        FromBaselinesVecEnv(dummy(partial(Echo, space), 2)),
    ):
        env = ToBaselinesVecEnv(batch)
        assert [info["action"] for info in env.step(given)[3]] == expected
        with pytest.raises(ValueError, match="one for each env"):
            env.step([*expected, expected[0]])
