"""The envs that the benchmarks step, wrapped as trainers wrap them."""

from functools import partial

import gymnasium
from gymnasium import wrappers

cartpole = partial(gymnasium.make, "CartPole-v1")
frozen_lake = partial(gymnasium.make, "FrozenLake-v1")
ant = partial(gymnasium.make, "Ant-v5")
pong = partial(gymnasium.make, "ale_py:ALE/Pong-v5")
door_key = partial(gymnasium.make, "minigrid:MiniGrid-DoorKey-8x8-v0")
walker = partial(gymnasium.make, "shimmy:dm_control/walker-walk-v0")


def airstriker():
    import stable_retro

    return stable_retro.make("Airstriker-Genesis-v0", render_mode=None)


def hopper_stack():
    env = wrappers.ClipAction(wrappers.RecordEpisodeStatistics(gymnasium.make("Hopper-v5")))
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(env))


def breakout_stack():
    env = wrappers.AtariPreprocessing(gymnasium.make("ale_py:ALE/Breakout-v5", frameskip=1))
    return wrappers.FrameStackObservation(env, 4)


class Working(gymnasium.Env):
    """A step is `cost` units of arithmetic, of about 40 µs each."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)
    metadata = {"shares_process": True}  # noqa: RUF012

    def __init__(self, cost):
        self.terms = range(round(2000 * cost))

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        for _ in self.terms:
            pass
        return 0, 0.0, False, False, {}


class HalfReward(gymnasium.RewardWrapper):
    """A user's own wrapper. Nothing is known of it, so each env gets a process."""

    def reward(self, reward):
        return reward / 2


def own_cartpole():
    return HalfReward(cartpole())


def own_breakout_stack():
    return HalfReward(breakout_stack())


def own_hopper_stack():
    return HalfReward(hopper_stack())
