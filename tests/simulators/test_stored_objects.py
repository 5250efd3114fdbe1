"""States that hold gym3lite's own objects still open, whichever release saved them."""

import pickle
import re
from contextlib import closing
from functools import cache

import numpy as np
import pytest
import storable
from helpers import TESTS, assert_same, needs, posix

from gym3lite._snapshots import own_objects

MARKS = {
    "TrajectoryRecorderWrapper": [posix],  # its state holds a PosixPath
    "VideoRecorderWrapper": [posix, needs("imageio")],
    "FromBaselinesVecEnv": [needs("stable_baselines3")],
    "ToBaselinesVecEnv": [needs("stable_baselines3")],
    "SubprocVecEnv": [needs("stable_baselines3")],
    "game": [needs("pettingzoo")],
    "deferred game": [needs("pettingzoo")],
}
each_case = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, [])) for name in storable.CASES]
)
STEPS = 9


@cache
def stored(format_version):
    return pickle.loads(
        (TESTS / "fixtures" / f"state-v{format_version}-objects.pickle").read_bytes()
    )


def play(env, steps):
    return [env.step([storable.ACTION]) for _ in range(steps)]


def check_replay(name, states_by_step):
    with closing(storable.CASES[name]()) as original:
        original.reset()
        expected = play(original, STEPS)
        for steps, states in states_by_step.items():
            shown = original.set_state(states)
            is_native = isinstance(original, storable.Native)
            assert_same(shown, expected[steps - 1] if is_native else expected[steps - 1][0])
            assert_same(play(original, STEPS - steps), expected[steps:])


@each_case
@pytest.mark.parametrize("format_version", [2, 3])
@pytest.mark.skipif(np.__version__ < "2", reason="numpy 1 cannot read numpy 2's RandomState")
def test_a_stored_state_replays(name, format_version):
    check_replay(name, stored(format_version)[name])


@each_case
def test_a_new_state_replays(name):
    check_replay(name, storable.save_states(name))


def test_every_listed_class_is_where_the_table_says():
    for name in own_objects.OWN_CLASSES:
        assert own_objects.find_class(name).__name__ == name


@each_case
def test_a_new_state_names_nothing_that_may_move(name, monkeypatch):
    unlisted = set()

    def note_unlisted(kind, attributes):
        named, others = to_fields(kind, attributes)
        unlisted.update(key for key in others if key.startswith("_"))
        return named, others

    to_fields = own_objects.to_fields
    monkeypatch.setattr(own_objects, "to_fields", note_unlisted)
    content = b"".join(state for states in storable.save_states(name).values() for state in states)
    # Those of gymnasium's and stable-baselines3's base classes are not ours to name.
    assert unlisted <= {"_np_random", "_np_random_seed", "_options", "_seeds"}
    if name != "own pickle":  # which gym3lite does not make
        modules = set(re.findall(rb"gym3lite\.[\w.]+", content))
        assert modules <= {b"gym3lite._snapshots.pickling", b"gym3lite.given"}
