"""Which stacks of layers are taken to be able to share a process."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from envs import Counter, Unknown
from gymnasium import wrappers

import gym3lite
from gym3lite._engine.sharing import Obstacle, obstacle_to_sharing


def cartpole():
    return gymnasium.make("CartPole-v1")


def obstacle(env):
    return (obstacle_to_sharing(env) or [None])[0]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (np.sign, None),
        (np.frompyfunc(abs, 1, 1), "TransformReward"),
        (lambda rew: np.clip(rew, -1, 1), "TransformReward"),
        (partial(np.clip, a_min=0, a_max=1), "TransformReward"),
        (np.random.normal, "TransformReward"),
    ],
)
def test_a_function_of_the_users_is_unknown(function, expected):
    assert obstacle(wrappers.TransformReward(cartpole(), function)) == expected


def declared(env):
    env.metadata = {**env.metadata, "shares_process": True}
    return env


class Mine(gymnasium.Wrapper):
    pass


class Declaring(gymnasium.Wrapper):
    metadata = {"shares_process": True}  # noqa: RUF012


class Declared(Counter):
    metadata = {**Counter.metadata, "shares_process": True}  # noqa: RUF012


class DeclaredOnce(gymnasium.Env):
    metadata = {"shares_process": True}  # noqa: RUF012


class CopiesMetadata(DeclaredOnce):
    def __init__(self):
        self.metadata = {**self.metadata, "render_fps": 5}


class MyWrapper(gym3lite.Wrapper):
    pass


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: wrappers.ClipReward(wrappers.FlattenObservation(cartpole()), 0, 1), None),
        (lambda: Mine(cartpole()), "Mine"),
        (lambda: declared(wrappers.TransformReward(cartpole(), abs)), None),
        (lambda: gym3lite.EpisodeStatsWrapper(gym3lite.FromGymEnv(cartpole())), None),
        (lambda: gym3lite.ToGymEnv(gym3lite.FromGymEnv(Mine(cartpole()))), "Mine"),
        (lambda: wrappers.TimeLimit(Declared(), 5), None),
        (lambda: Mine(Declared()), "Mine"),
        (CopiesMetadata, "CopiesMetadata"),
        (lambda: gym3lite.ToGymEnv(MyWrapper(gym3lite.FromGymEnv(Declared()))), "MyWrapper"),
        (lambda: wrappers.TransformReward(Declared(), abs), "TransformReward"),
        (lambda: declared(wrappers.TransformReward(Declared(), abs)), None),
        (lambda: wrappers.RenderCollection(Mine(Declared(5, "rgb_array"))), "Mine"),
        (lambda: Declaring(Mine(Unknown())), None),
        (lambda: Declaring(Mine(Declared())), None),
        (lambda: gymnasium.make("CartPole-v1", render_mode="human"), "TimeLimit"),
    ],
)
def test_every_layer_counts(make, expected):
    assert obstacle(make()) == expected


@pytest.mark.parametrize("shares", [True, False])
def test_a_subclass_inherits_only_the_need_for_a_process(shares):
    class Base(gymnasium.Env):
        metadata = {"shares_process": shares}  # noqa: RUF012

    class Derived(Base):
        pass

    assert obstacle_to_sharing(Base()) == (None if shares else Obstacle("Base", is_certain=True))
    assert obstacle_to_sharing(Derived()) == Obstacle("Derived", is_certain=not shares)
