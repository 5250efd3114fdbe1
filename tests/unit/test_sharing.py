"""Which stacks of layers are taken to be able to share a process."""

import os
import random
from functools import partial

import gymnasium
import numpy as np
import pytest
from envs import Counter
from gymnasium import wrappers

from gym3lite._engine.process_state import Sharing
from gym3lite._engine.sharing import sharing_of

LIMIT, COUNTS = 10, []


def cartpole():
    return gymnasium.make("CartPole-v1")


def jitter(rew):
    return rew + np.random.normal()


class Jitter:
    def __call__(self, rew):
        return jitter(rew)


def scaled_by(scale):
    return lambda rew: scale * rew


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda rew: np.clip(rew, -LIMIT, LIMIT), Sharing.SAFE),
        (lambda rew: float(max(rew, 0)), Sharing.SAFE),
        (np.sign, Sharing.SAFE),
        (partial(np.clip, a_min=0, a_max=1), Sharing.SAFE),
        (scaled_by(0.1), Sharing.SAFE),
        (jitter, Sharing.UNKNOWN),
        (lambda rew: jitter(rew), Sharing.UNKNOWN),
        (Jitter(), Sharing.UNKNOWN),
        (np.random.normal, Sharing.UNKNOWN),
        (lambda rew: random.gauss(rew, 1), Sharing.UNKNOWN),
        (lambda rew: float(os.environ["SCALE"]) * rew, Sharing.UNKNOWN),
        (lambda rew: COUNTS.append(rew), Sharing.UNKNOWN),
        (lambda rew: sum(jitter(rew) for _ in range(2)), Sharing.UNKNOWN),
    ],
)
def test_a_function_of_the_users(function, expected):
    assert sharing_of(wrappers.TransformReward(cartpole(), function)) is expected


class Mine(gymnasium.Wrapper):
    pass


class Declaring(gymnasium.Wrapper):
    metadata = {"shares_process": True}  # noqa: RUF012


class Declared(Counter):
    metadata = {**Counter.metadata, "shares_process": True}  # noqa: RUF012


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: wrappers.ClipReward(wrappers.FlattenObservation(cartpole()), 0, 1), Sharing.SAFE),
        (lambda: Mine(cartpole()), Sharing.UNKNOWN),
        (lambda: wrappers.TimeLimit(Declared(), 5), Sharing.SAFE),
        (lambda: Mine(Declared()), Sharing.UNKNOWN),
        (lambda: wrappers.RenderCollection(Mine(Declared(5, "rgb_array"))), Sharing.UNKNOWN),
        (lambda: Declaring(Mine(Counter())), Sharing.SAFE),
        (lambda: Declaring(Mine(Declared())), Sharing.SAFE),
        (lambda: gymnasium.make("CartPole-v1", render_mode="human"), Sharing.UNKNOWN),
    ],
)
def test_every_layer_counts(make, expected):
    assert sharing_of(make()) is expected
