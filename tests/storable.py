"""Envs whose states hold gym3lite's own objects. The fixtures name these classes: keep them here.

It uses only public names, so any release can write a fixture: `python tests/storable.py FILE`.
"""

import os
import pickle
import sys
import tempfile
from contextlib import closing
from copy import copy
from functools import partial
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
from envs import Counter

import gym3lite
from gym3lite import ConcatEnv, FromGymEnv, ToGymEnv, testing, types

# Each case is saved after these steps: in mid-episode, at an episode's end, and just after it.
SAVED_AFTER = 2, 3, 4
ACTION = 1


class Clock(gym3lite.Env):
    """Observes a picture of its time, and truncates its episodes after three steps."""

    def __init__(self):
        picture = types.TensorType(types.Discrete(256, "uint8"), (2, 4, 3))
        super().__init__(types.DictType(picture=picture), types.discrete_scalar(3), 1)
        self.time, self.total = 0, 0

    def _picture(self, time):
        return np.full((2, 4, 3), 10 * time + self.total, np.uint8)

    def observe(self):
        ob = {"picture": self._picture(self.time)[None]}
        return np.float32([self.total]), ob, np.array([self.time == 0])

    def act(self, ac):
        self.time, self.total = (self.time + 1) % 3, self.total + int(ac[0])

    def get_info(self):
        if self.time or not self.total:
            return [{}]
        final_ob = {"picture": self._picture(3)}
        return [{"terminated": False, "truncated": True, "final_ob": final_ob, "reset_info": {}}]


class Doubled(gym3lite.ObservationWrapper):
    def observation(self, ob):
        return 2 * ob


class HalfReward(gym3lite.Wrapper):
    def observe(self):
        rew, ob, first = self.env.observe()
        return rew / 2, ob, first


class CountsActs(gym3lite.Wrapper):
    acts = 0

    def act(self, ac):
        self.acts += 1
        self.env.act(ac)

    def get_info(self):
        return [{**info, "acts": self.acts} for info in self.env.get_info()]


class KeepsSteps(gym3lite.StepWatcher):
    latest = None

    def on_step(self, step):
        self.before, self.latest = self.latest, step

    def get_info(self):
        infos = super().get_info()
        before = getattr(self, "before", None)
        return [{**info, "ended_before": bool(before and before.ended[0])} for info in infos]


class PicklesItself(testing.FixedSequenceEnv):
    def get_state(self):
        return [pickle.dumps(vars(self))]

    def set_state(self, states):
        vars(self).update(pickle.loads(states[0]))


class OldType:
    """As the original gym3's TensorType of a Discrete."""

    shape, n, dtype_name = (), 10, "int64"
    eltype = property(lambda self: self)


class OldEnv:
    """As an env of the original gym3."""

    ob_space = ac_space = OldType()
    num, time = 1, 0

    def observe(self):
        return np.float32([self.time]), np.array([self.time % 10]), np.array([self.time % 3 == 0])

    def act(self, ac):
        self.time += 1

    def get_info(self):
        return [{"time": self.time}]


class KeepsResults(Counter):
    """Holds one of each class of value, and shows them in its infos."""

    def step(self, action):
        if not self.steps:
            self.values = make_values()
        ob, rew, terminated, truncated, info = super().step(action)
        return ob, rew, terminated, truncated, {**info, **describe_values(self.values)}


def make_values():
    options = {"use_subproc": False}
    with gym3lite.Collector(1, Counter, seed=0, **options) as collector:
        experience = collector.collect(lambda ob, first: [1], 2)
    with gym3lite.BatchSimulator(Counter, **options) as simulator:
        simulator.reset(seed=0)
        batch_step, rollout = simulator.step_batch([1]), simulator.rollout([[1, 2]], keep=["ob"])
    with gym3lite.EnvManager(1, Counter, seed=0, **options) as manager:
        timestep = manager.step({0: 1})[0]
    evaluation = gym3lite.evaluate(lambda ob, first: [1], Counter, seeds=[0], **options)
    text = types.OpaqueType(gymnasium.spaces.Text(3))
    real = types.TensorType(types.Real(low=0, high=1), (2,))
    space = types.DictType(a=types.TupleType(real, types.discrete_scalar(2)), b=text)
    errors = gym3lite.SubprocTimeoutError("late", [1]), gym3lite.NotSupportedError("no")
    return experience, batch_step, rollout, timestep, evaluation, space, errors


def describe_values(values):
    experience, batch_step, rollout, timestep, evaluation, space, errors = values
    return {
        "experience": [experience.rew, experience.alive],
        "planned": [batch_step.rew, rollout.rew, rollout.steps["ob"][0]],
        "scores": [timestep.reward, evaluation.returns],
        "texts": [str(space), str(space["a"][0].eltype.high), *map(repr, errors)],
    }


def identity():
    return testing.IdentityEnv(types.discrete_scalar(5), episode_len=3)


def picture():
    return gym3lite.ExtractDictObWrapper(Clock(), "picture")


def named(env):
    env.row_names, env.ac_mask = ["named"], np.array([[True, True, False]])
    return env


def vector_env(mode):
    return gymnasium.vector.SyncVectorEnv([partial(Counter, 3)], autoreset_mode=mode)


def from_baselines():
    from stable_baselines3.common.vec_env import DummyVecEnv

    vec_env = DummyVecEnv([partial(Counter, 3)])
    vec_env.seed(0)
    return gym3lite.FromBaselinesVecEnv(vec_env)


# An Env under ToGymEnv is saved by its attributes.
UNDER_TO_GYM_ENV = {
    "IdentityEnv": identity,
    "TimingEnv": lambda: testing.TimingEnv(types.discrete_scalar(2), episode_len=3),
    "FixedSequenceEnv": lambda: testing.FixedSequenceEnv(2, 3),
    "own Env": lambda: named(Clock()),
    "observation wrappers": lambda: Doubled(gym3lite.ChannelsFirstWrapper(picture())),
    "AssertSpacesWrapper": lambda: testing.AssertSpacesWrapper(gym3lite.Wrapper(Clock())),
    "EpisodeStatsWrapper": lambda: gym3lite.EpisodeStatsWrapper(Clock()),
    "deferring EpisodeStatsWrapper": lambda: gym3lite.EpisodeStatsWrapper(identity()),
    "own StepWatcher": lambda: KeepsSteps(identity()),
    "gym3 wrappers": lambda: CountsActs(gym3lite.EpisodeStatsWrapper(HalfReward(Clock()))),
    "ConcatEnv": lambda: ConcatEnv([HalfReward(Clock())], row_names=["only"]),
    "padded ConcatEnv": lambda: ConcatEnv([Clock()], pad=True),
    "TrajectoryRecorderWrapper": lambda: gym3lite.TrajectoryRecorderWrapper(Clock(), "out"),
    "VideoRecorderWrapper": lambda: gym3lite.VideoRecorderWrapper(picture(), "out"),
    "FromGym3Env": lambda: gym3lite.FromGym3Env(OldEnv()),
    "FromGymVectorEnv": lambda: gym3lite.FromGymVectorEnv(vector_env("SameStep"), seed=0),
    "ToGymVectorEnv": lambda: gym3lite.FromGymVectorEnv(gym3lite.ToGymVectorEnv(identity())),
    "FromBaselinesVecEnv": from_baselines,
    "ToBaselinesVecEnv": lambda: gym3lite.FromBaselinesVecEnv(gym3lite.ToBaselinesVecEnv(Clock())),
}


class Awkward(Counter):
    """Returns what a batch's arrays cannot hold, and an info with the keys of an episode's end."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float32)

    def step(self, action):
        ob, rew, terminated, truncated, info = super().step(action)
        return ob, np.array([rew, -1]), terminated, truncated, {**info, "final_ob": self.steps}


class Native:
    """Gives an Env the calls of a drop-in."""

    def __init__(self, make, *, defers=False):
        self.env = make()
        self.get_state, self.close = self.env.get_state, self.env.close
        if defers:
            self.env.defer_resets()

    def reset(self):
        return self.env.observe(), self.env.get_info()

    def step(self, actions):
        self.env.act(actions * self.env.num)
        return self.reset()

    def set_state(self, states):
        self.env.set_state(states)
        return self.reset()


def under_to_gym_env(make):
    return Native(lambda: FromGymEnv(ToGymEnv(make())))


def game():
    from games import Arena

    return gym3lite.FromPettingZooEnv(Arena(((0, 2), (0, 4), (3, 4))), seed=0)


class SeededAwkward(Awkward):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=None if self.steps else 0)


def drop_in(mode):
    return gym3lite.AsyncVectorEnv([partial(SeededAwkward, 3)], autoreset_mode=mode)


CASES = {
    **{name: partial(under_to_gym_env, make) for name, make in UNDER_TO_GYM_ENV.items()},
    "results": lambda: Native(lambda: FromGymEnv(KeepsResults(3), seed=0)),
    "own pickle": lambda: Native(PicklesItself),
    "deferred": lambda: Native(lambda: FromGymEnv(Counter(3), seed=0), defers=True),
    "game": lambda: Native(game),
    "deferred game": lambda: Native(game, defers=True),
    "same-step drop-in": lambda: drop_in("SameStep"),
    "next-step drop-in": lambda: drop_in("NextStep"),
    "disabled drop-in": lambda: drop_in("Disabled"),
    "SubprocVecEnv": lambda: gym3lite.SubprocVecEnv([partial(SeededAwkward, 3)]),
}


def save_states(name):
    """By the number of steps before it. A recorder cannot be saved while its video is open."""
    states = {}
    with closing(CASES[name]()) as env:
        env.reset()
        for steps in range(1, max(SAVED_AFTER) + 1):
            env.step([ACTION])
            if steps in SAVED_AFTER and (steps == 3 or name != "VideoRecorderWrapper"):
                states[steps] = env.get_state()
    return states


if __name__ == "__main__":
    import storable  # so that the states name this module, and not __main__

    fixture = Path(sys.argv[1]).resolve()
    # Recorders keep their folder, which must stay relative to work in any test.
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Path, "absolute", copy):
        os.chdir(folder)
        fixture.write_bytes(pickle.dumps({name: storable.save_states(name) for name in CASES}, 4))
