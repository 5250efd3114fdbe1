"""Envs that cannot share a process get their own, and those on the safe list really can."""

import os
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from envs import Counter, make_retro
from helpers import actions, assert_same, needs, play

from gym3lite import vectorize_gym

pytestmark = pytest.mark.usefixtures("no_leaks", "two_cores")


def pids(env):
    return env.call_on_envs([lambda env: os.getpid()] * env.num)


class Falling(gymnasium.Env):
    """A ball in pybullet."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (), np.float64)
    action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, own_client=False):
        import pybullet

        with open("builds", "a") as file:
            file.write("x")
        if own_client:
            from pybullet_utils.bullet_client import BulletClient

            self.bullet = BulletClient(pybullet.DIRECT)
        else:
            self.bullet = pybullet
            pybullet.connect(pybullet.DIRECT)
        self.bullet.setGravity(0, 0, -10)
        self.ball = self.bullet.createMultiBody(1)

    def reset(self, *, seed=None, options=None):
        return 0.0, {}

    def step(self, action):
        self.bullet.stepSimulation()
        return self.bullet.getBasePositionAndOrientation(self.ball)[0][2], 0, False, False, {}


@needs("pybullet")
@pytest.mark.parametrize(("own_client", "processes"), [(False, 5), (True, 2)])
def test_pybullet(own_client, processes):
    with vectorize_gym(5, Falling, {"own_client": own_client}) as env:
        heights = play(env, [[0] * 5] * 9)[-1][1]
        assert (len(set(pids(env))), Path("builds").read_text()) == (processes, "xxxxx")
    with vectorize_gym(1, Falling) as alone:
        assert heights.tolist() == play(alone, [[0]] * 9)[-1][1].tolist() * 5


@needs("pybullet")
def test_pybullet_warns_if_it_is_made_to_share():
    with pytest.warns(UserWarning, match="once per process.*num_workers=2"):
        vectorize_gym(2, Falling, num_workers=1).close()


@needs("stable_retro")
def test_retro_is_not_built_twice():
    def make():
        with open("builds", "a") as file:
            file.write("x")
        return make_retro()

    with vectorize_gym(3, make) as env:
        assert (len(set(pids(env))), Path("builds").read_text()) == (3, "xxx")


class Loner(Counter):
    metadata = {"shares_process": False}  # noqa: RUF012


@pytest.mark.slow
@pytest.mark.parametrize("max_restarts", [0, 1])
def test_rows_keep_their_order_when_a_worker_is_split(max_restarts):
    env_fns = [Counter, Loner, Counter, Counter, Loner, Counter, Counter, Counter]
    with (
        vectorize_gym(8, env_fns, seed=0, max_restarts=max_restarts) as env,
        vectorize_gym(8, Counter, seed=0, use_subproc=False) as reference,
    ):
        found, plan = pids(env), actions(env, 7)
        assert [found.index(pid) for pid in found] == [0, 0, 2, 3, 4, 5, 6, 7]
        assert_same(play(env, plan), play(reference, plan))
        if max_restarts:
            psutil.Process(found[4]).kill()
            assert np.flatnonzero(play(env, plan[:1])[1][2]).tolist() == [4]
