"""An info shows what its step returned, whatever the envs do to their objects later."""

import array
import collections
import dataclasses
import enum
import logging
import pickle
import sys
import threading
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import gymnasium
import numpy as np
import pytest
from envs import Counter
from helpers import case, step

import gym3lite
from contract.worker_envs import SharingInfo, SharingInfoBatch
from gym3lite import vectorize_gym


@dataclasses.dataclass
class Record:
    values: list


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenRecord:
    values: list


@dataclasses.dataclass(eq=False)
class Task:
    values: list


class Plain:
    def __init__(self, values):
        self.values, self.itself = values, self


class Slotted:
    __slots__ = ("unset", "values")

    def __init__(self, values):
        self.values = values


class AttributeDict(dict):
    values = property(lambda self: self["values"])


class OwnAttributes(dict):
    def __init__(self, values):
        super().__init__(values=values)
        self.__dict__ = self


class WithHook(Plain):
    def __getstate__(self):
        return vars(self)

    def __setstate__(self, state):
        self.__dict__ = state


Pair = collections.namedtuple("Pair", ["values", "other"])


def tensor():
    import torch

    return torch.zeros(1)


def in_object_array():
    holder = np.empty((), object)
    holder[()] = [0]
    return holder


def cell(holder):
    """The list-like whose first entry the env changes."""
    if isinstance(holder, MappingProxyType):
        return holder["values"]
    if isinstance(holder, np.void):
        return holder
    if isinstance(holder, np.ndarray):
        return holder.item()
    return (
        holder
        if isinstance(holder, collections.deque | array.array) or hasattr(holder, "grad")
        else holder.values
    )


DATA = [
    case(lambda: Record([0]), name="dataclass"),
    case(lambda: FrozenRecord([0]), name="frozen dataclass"),
    case(lambda: collections.deque([0], maxlen=1), name="deque"),
    case(lambda: Pair([0], None), name="namedtuple"),
    case(lambda: SimpleNamespace(values=[0]), name="namespace"),
    case(lambda: AttributeDict(values=[0]), name="dict subclass"),
    case(lambda: array.array("i", [0]), name="array.array"),
    case(lambda: OwnAttributes([0]), name="dict that is its own __dict__"),
    case(lambda: MappingProxyType({"values": [0]}), name="mapping proxy"),
    case(lambda: np.zeros(1, "i4, i4")[0], name="record"),
    case(in_object_array, name="object array"),
    case(tensor, modules=["torch"], name="tensor"),
]
OBJECTS = [
    case(lambda: Task([0]), name="dataclass with no eq"),
    case(lambda: Plain([0]), name="object"),
    case(lambda: Slotted([0]), name="slots"),
    case(lambda: WithHook([0]), name="hook"),
]


class Holding(Counter):
    """Writes each action into the holder, and -1 at a reset."""

    def __init__(self, holder, length=1):
        super().__init__(length)
        self.holder = holder

    def reset(self, **kwargs):
        cell(self.holder)[0] = -1
        return super().reset(**kwargs)

    def step(self, action):
        cell(self.holder)[0] = int(action)
        return *super().step(action)[:4], {"nested": {"holder": self.holder}}


def check_last_infos(makers, **options):
    env_fns = [lambda make=make: Holding(make()) for make in makers]
    with vectorize_gym(len(makers), env_fns, **options) as env:
        env.act([7] * env.num)
        holders = [info["nested"]["holder"] for info in env.get_info()]
    assert [(type(one), cell(one)[0]) for one in holders] == [(type(make()), 7) for make in makers]


@pytest.mark.parametrize("make", DATA + OBJECTS)
def test_the_last_info_does_not_show_the_reset(make):
    check_last_infos([make], use_subproc=False)


def test_the_last_info_from_a_worker_does_not_show_the_reset():
    check_last_infos([lambda: Record([0]), lambda: Plain([0])], num_workers=1)


@pytest.mark.parametrize("make", DATA + OBJECTS)
def test_envs_may_share_what_their_infos_hold(make):
    holder = make()
    with vectorize_gym(3, lambda: Holding(holder, length=9), use_subproc=False) as env:
        env.act([3, 4, 5])
        assert [cell(info["nested"]["holder"])[0] for info in env.get_info()] == [3, 4, 5]


def values(infos):
    return [info["nested"]["value"] for info in infos]


def test_envs_in_one_worker_may_share_a_nested_dict():
    with vectorize_gym(3, SharingInfo, num_workers=1, seed=0) as env:
        assert values(env.get_info()) == [0, 1, 2]
        env.act([3, 4, 5])
        assert values(env.get_info()) == [3, 4, 5]


def test_envs_of_a_pool_may_share_a_nested_dict():
    with gym3lite.EnvPool(3, SharingInfo, num_workers=1) as pool:
        pool.recv()
        pool.send([3, 4, 5], [0, 1, 2])
        pool.recv()
        assert values(pool.get_info([0, 1, 2])) == [3, 4, 5]


def test_native_envs_may_share_a_nested_dict():
    with vectorize_gym(3, SharingInfoBatch, num_workers=1) as env:
        env.act([3, 4, 5])
        assert values(env.get_info()) == [3, 4, 5]


class Outcome(enum.Enum):
    WON = 1


class Direction(Pair, enum.Enum):
    UP = 0, 1


def test_what_has_an_identity_stays_itself():
    class Telling(Counter):
        def step(self, action):
            return *super().step(action)[:4], objects

    built = Telling(length=2)
    others = built, threading.Lock(), object(), Outcome.WON, Plain, cell, np
    others += Direction.UP, built.step, sys.__stderr__, logging.getLogger("game")
    objects = {str(index): one for index, one in enumerate(others)}
    with gym3lite.FromGymEnv(built) as env:
        for _ in range(2):
            step(env)
            assert [key for key, one in objects.items() if env.get_info()[0][key] is not one] == []


def test_an_object_has_one_copy_throughout_the_info():
    class Telling(Holding):
        def step(self, action):
            info = {
                "pair": [self.holder, Plain(lock)],
                "by": {self.holder: 1},
                "set": {self.holder},
            }
            return *super().step(action)[:4], info

    lock = threading.Lock()
    with gym3lite.FromGymEnv(Telling(Plain([0]))) as env:
        env.act([7])
        info = env.get_info()[0]
    agent = info["pair"][0]
    assert (agent.values, agent.itself, info["pair"][1].values) == ([7], agent, lock)
    assert (info["by"], info["set"]) == ({agent: 1}, {agent})


def test_an_env_in_its_own_info_is_not_built_again():
    class Telling(Counter, gymnasium.utils.EzPickle):
        def step(self, action):
            loop = [self]
            loop.append(loop)
            return *super().step(action)[:4], {"user": collections.UserDict(env=self), "loop": loop}

    with gym3lite.FromGymEnv(built := Telling()) as env:
        step(env)
        info = env.get_info()[0]
        assert info["user"]["env"] is info["loop"][1][0] is built


@pytest.mark.parametrize("link", [Plain, Record, lambda inner: Pair(inner, None)])
def test_the_end_of_a_long_chain_does_not_show_the_reset(link):
    class Telling(Holding):
        def step(self, action):
            return *super().step(action)[:4], {"latest": latest}

    latest = first = Plain([0])
    for _ in range(5000):
        latest = link(latest)
    with gym3lite.FromGymEnv(Telling(first)) as env:
        env.act([7])
        shown = env.get_info()[0]["latest"]
    for _ in range(5000):
        shown = shown.values
    assert shown.values == [7]


@pytest.mark.parametrize("use_subproc", [False, True])
def test_thousands_of_objects_do_not_show_the_reset(use_subproc):
    class Crowd(Counter):
        def reset(self, **kwargs):
            for member in members:
                member.values = -1
            return super().reset(**kwargs)

        def step(self, action):
            for member in members:
                member.values = int(action)
            return *super().step(action)[:4], {"members": members}

    members = [Record(0) for _ in range(2500)]
    with vectorize_gym(1, Crowd, {"length": 1}, use_subproc) as env:
        env.act([7])
        assert {member.values for member in env.get_info()[0]["members"]} == {7}


def test_a_recorder_keeps_each_steps_value_of_a_reused_object():
    with gym3lite.TrajectoryRecorderWrapper(
        gym3lite.FromGymEnv(Holding(Plain([0]), 3)), "."
    ) as env:
        for action in 4, 5, 6:
            env.act([action])
    episode = pickle.loads(Path("000000000.pickle").read_bytes())
    infos = [*episode["info"][1:], episode["final_info"]]
    assert [info["nested"]["holder"].values for info in infos] == [[4], [5], [6]]


def test_any_number_of_containers_and_an_array_of_objects_do_not_show_the_reset():
    class Telling(Holding):
        def reset(self, **kwargs):
            for tally in tallies:
                tally.clear()
            return super().reset(**kwargs)

        def step(self, action):
            for tally in tallies:
                tally["hits"] += 1
            info = {"tallies": tallies, "objects": np.array([self.holder])}
            return *super().step(action)[:4], info

    tallies = [collections.defaultdict(int) for _ in range(1200)]
    with gym3lite.FromGymEnv(Telling(Plain([0]))) as env:
        env.act([7])
        info = env.get_info()[0]
    assert (sum(one["hits"] for one in info["tallies"]), info["objects"][0].values) == (1200, [7])


class Proxy:
    def __init__(self, values):
        self._fields = {"values": values}

    def __getattr__(self, name):
        try:
            return self._fields[name]
        except KeyError:
            raise AttributeError(name) from None


class TupleWithMore(tuple):
    def __init__(self, values):
        self.values = values


class Forgetful(Plain):
    def __getstate__(self):
        return {}


class ReadOnly(dict):
    clear = update = __setitem__ = None

    def __reduce__(self):
        return ReadOnly, (dict(self),)


@pytest.mark.parametrize(
    ("hold", "read"),
    [
        *((cls, lambda held: held.values) for cls in (Proxy, TupleWithMore, Forgetful)),
        (lambda values: ReadOnly({(0, 1): values}), lambda held: held[0, 1]),
        (lambda values: np.array([(values,)], [("at", object)]), lambda held: held["at"][0]),
        (ValueError, lambda held: held.args[0]),
        (memoryview, lambda held: held),
    ],
)
def test_an_unusual_holder_is_copied_whole(hold, read):
    class Telling(Counter):
        def reset(self, **kwargs):
            values[0] = 0
            return super().reset(**kwargs)

        def step(self, action):
            values[0] = action
            return *super().step(action)[:4], {"held": hold(values)}

    values = bytearray(1)
    with gym3lite.FromGymEnv(Telling(length=1)) as env:
        env.act([7])
        assert read(env.get_info()[0]["held"])[0] == 7
