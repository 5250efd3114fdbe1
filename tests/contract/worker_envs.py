"""Envs that these tests run in workers. In a test's file, each would make them import pytest."""

import ctypes
import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from envs import WINDOWS, Counter, Echo, Scripted, Tally, Unknown

import gym3lite


class Holder(Scripted):
    def __init__(self, data=None, kept=()):
        super().__init__()
        self.data, self.kept = data, kept

    def hold(self, data):
        self.data = data

    def mark(self, value):
        self.data[0] += value
        return self.data[:2].tolist()

    def source(self):
        """The inode that the data is mapped from, and how."""
        if WINDOWS:  # which tells no inode
            return (1, "rw-p") if isinstance(self.data.base, ctypes.Array) else None
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, access, _, _, inode, *_ = line.split()
            start, stop = (int(edge, 16) for edge in span.split("-"))
            if start <= self.data.ctypes.data < stop:
                return int(inode), access

    def pid(self):
        return os.getpid()


class Gated(Counter):
    """Action 9 waits for the file "open"."""

    def step(self, action):
        while action == 9 and not Path("open").exists():
            time.sleep(0.01)
        return super().step(action)


class Meeting(Tally):
    """Its step ends only when another's has begun."""

    def __init__(self, name):
        super().__init__()
        self.name = name

    def act(self, ac):
        Path(f"arrived-{self.name}").touch()
        while len(list(Path().glob("arrived-*"))) < 2:
            time.sleep(0.01)
        super().act(ac)


class NeedsTask(Counter):
    def reset(self, *, seed=None, options=None):
        self.start = (options or vars(self))["start"]
        return super().reset(seed=seed, options={"start": self.start})


class SeededEcho(Echo):
    """Its info tells the exact type of each action."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        *results, info = super().step(action)
        return *results, {**info, "type": repr(action)}


class SharingInfo(Counter):
    shared = {"nested": {}}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        self.shared["nested"]["value"] = seed
        return super().reset(seed=seed)[0], self.shared

    def step(self, action):
        self.shared["nested"]["value"] = action
        return *super().step(action)[:4], self.shared


class SharingInfoBatch(Tally):
    def get_info(self):
        SharingInfo.shared["nested"]["value"] = self.total[0]
        return [SharingInfo.shared]


class Lonely(Counter):
    metadata = {"shares_process": False}  # noqa: RUF012


class Jealous(Unknown):
    """Cannot be built beside another of its class."""

    exists = False

    def __init__(self):
        super().__init__()
        assert not Jealous.exists
        Jealous.exists = True


class TwoGoals(Counter):
    reward_space = gymnasium.spaces.Box(-9, 9, (2,))

    def step(self, action):
        ob, rew, *rest = super().step(action)
        return ob, np.array([rew, -1]), *rest


def limited():
    return gymnasium.wrappers.TimeLimit(TwoGoals(), 2)


def local(seed=0):
    return gym3lite.FromGymEnv(Counter(), seed=seed)


def local_batch():
    return gym3lite.ConcatEnv([local(0), local(1), local(2)])
