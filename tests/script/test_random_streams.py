"""Forked workers do not repeat each other's random numbers."""

import random

import numpy as np
from envs import Scripted

from gym3lite import vectorize_gym


def test_each_worker_has_its_own_global_streams():
    def draw():
        return random.random(), np.random.random()

    with vectorize_gym(3, Scripted, num_workers=3) as env:
        assert len(set(np.ravel(env.callmethod("run", [draw] * 3)))) == 6
