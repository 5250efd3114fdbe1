"""Changing one word leaves the trained weights the same to the last bit."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest
from helpers import assert_same, needs

import gym3lite

pytestmark = pytest.mark.timeout(400)


def weights(module):
    return [one.detach().numpy().copy() for one in module.parameters()]


def train_on_atari(vec_env_cls):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    options = {"vec_env_cls": vec_env_cls, "env_kwargs": {"max_episode_steps": 250}}
    base = make_atari_env("ale_py:BreakoutNoFrameskip-v4", 4, seed=1, **options)
    with closing(VecFrameStack(base, 4)) as envs:
        model = PPO("CnnPolicy", envs, n_steps=48, batch_size=96, n_epochs=1, seed=1)
        before = weights(model.policy)
        model.learn(384)
    assert model.ep_info_buffer
    assert not np.array_equal(before[0], weights(model.policy)[0])
    return weights(model.policy)


@needs("stable_baselines3", "ale_py", "cv2")
def test_stable_baselines3_on_atari(capfd):
    from stable_baselines3.common.vec_env import SubprocVecEnv

    expected = train_on_atari(lambda env_fns: SubprocVecEnv(env_fns, "fork"))
    assert_same(train_on_atari(gym3lite.SubprocVecEnv), expected)
    assert "leaked" not in capfd.readouterr().err


def normalised_hopper():
    wrappers = gymnasium.wrappers
    env = wrappers.ClipAction(wrappers.RecordEpisodeStatistics(gymnasium.make("Hopper-v5")))
    env = wrappers.NormalizeObservation(env)
    env = wrappers.TransformObservation(env, lambda ob: np.clip(ob, -10, 10), None)
    env = wrappers.NormalizeReward(env)
    return wrappers.TransformReward(env, lambda rew: np.clip(rew, -10, 10))


def train_on_mujoco(vector_env_cls):
    """A policy gradient in float64, so that rounding a reward or an action would show."""
    import torch

    torch.manual_seed(1)
    policy = torch.nn.Linear(11, 3, dtype=torch.float64)
    optimizer, episodes = torch.optim.Adam(policy.parameters(), 0.01), 0
    with closing(vector_env_cls([normalised_hopper] * 4)) as envs:
        ob, _ = envs.reset(seed=1)
        for update in range(6):
            loss = 0
            for _ in range(50):
                choices = torch.distributions.Normal(policy(torch.tensor(ob).double()), 0.5)
                action = choices.sample()
                given = action.numpy().astype(np.float32 if update % 2 else np.float64)
                ob, rew, terminated, _, _ = envs.step(given)
                loss -= choices.log_prob(action).sum(1) @ torch.tensor(rew)
                episodes += terminated.sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert episodes > 8
    return weights(policy)


@needs("torch", "mujoco")
def test_a_gymnasium_loop_on_normalised_mujoco():
    found = train_on_mujoco(gym3lite.AsyncVectorEnv)
    for stock in gymnasium.vector.AsyncVectorEnv, gymnasium.vector.SyncVectorEnv:
        assert_same(found, train_on_mujoco(stock))
