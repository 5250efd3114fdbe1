"""sb3-contrib's MaskablePPO on a padded batch, with no glue."""

import gymnasium
import numpy as np
import pytest
from envs import Tally
from gymnasium import spaces
from helpers import needs

import gym3lite

pytestmark = needs("sb3_contrib")


class Bandit(gymnasium.Env):
    """Its last action pays. Padding would turn any beyond that into action 0."""

    observation_space = spaces.Box(0, 9, (1,))

    def __init__(self, action_space):
        self.action_space = action_space
        self.ob = np.float32([spaces.flatdim(action_space)])

    def reset(self, *, seed=None, options=None):
        return self.ob, {}

    def step(self, action):
        return self.ob, float(np.all(action == self.ob - 1)), True, False, {}


class Restricted(Bandit):
    def action_masks(self):
        return np.arange(int(self.ob[0])) != 1


def padded(env_fn, *action_spaces):
    kwargs = [{"action_space": space} for space in action_spaces]
    env = gym3lite.vectorize_gym(len(kwargs), env_fn, kwargs, use_subproc=False, pad=True)
    return gym3lite.ToBaselinesVecEnv(env)


def test_it_learns_and_never_takes_an_action_of_padding():
    from sb3_contrib import MaskablePPO
    from stable_baselines3.common.vec_env import VecMonitor

    env = VecMonitor(padded(Bandit, *map(spaces.Discrete, [2, 5] * 4)))
    model = MaskablePPO("MlpPolicy", env, n_steps=16, learning_rate=0.01, seed=0).learn(128)
    assert model.rollout_buffer.actions.reshape(8, 16).max(1).tolist() == [1, 4] * 4
    model.learn(1500)
    chosen, _ = model.predict(env.reset(), action_masks=env.ac_mask, deterministic=True)
    assert chosen.tolist() == [1, 4] * 4


def masks_of(env):
    return [mask.astype(int).tolist() for mask in env.env_method("action_masks")]


def test_an_envs_own_masks_are_kept():
    env = padded([Restricted, Bandit, Restricted], *map(spaces.Discrete, [3, 2, 4]))
    assert masks_of(env) == [[1, 0, 1, 0], [1, 1, 0, 0], [1, 0, 1, 1]]


def test_several_choices_are_laid_end_to_end():
    env = padded([Restricted, Bandit], spaces.MultiDiscrete([3]), spaces.MultiDiscrete([2, 2]))
    assert masks_of(env) == [[1, 0, 1, 1, 0], [1, 1, 0, 1, 1]]


def test_a_batch_without_padding_does_not_pretend():
    env = gym3lite.vectorize_gym(1, Bandit, {"action_space": spaces.Discrete(2)}, False)
    assert not gym3lite.ToBaselinesVecEnv(env).has_attr("action_masks")


class Native(Tally):
    def action_masks(self):
        return [np.arange(10) < row for row in range(self.num)]

    def ac_mask(self):
        """Nothing to do with padding."""


@pytest.mark.parametrize("pad", [False, True])
def test_an_env_of_several_rows_gives_its_own_masks(pad):
    env = gym3lite.ToBaselinesVecEnv(gym3lite.ConcatEnv([Native(2), Native(3)], pad=pad))
    assert [sum(mask) for mask in masks_of(env)] == [0, 1, 0, 1, 2]
