"""States that hold gym3lite's own objects still open, whichever release saved them."""

import pickle
from contextlib import closing
from functools import cache

import numpy as np
import pytest
import storable
from helpers import TESTS, assert_same, needs, posix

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
@pytest.mark.parametrize("format_version", [2])
@pytest.mark.skipif(np.__version__ < "2", reason="numpy 1 cannot read numpy 2's RandomState")
def test_a_stored_state_replays(name, format_version):
    check_replay(name, stored(format_version)[name])


@each_case
def test_a_new_state_replays(name):
    check_replay(name, storable.save_states(name))
