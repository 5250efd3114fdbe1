"""The Envs under test, and what their tests share. Each is `NUM` rows of Traceable."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from envs import Traceable
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test

import gym3lite

NUM = 4
ROWS = [{"row": row} for row in range(NUM)]

action = st.integers(0, 9)
actions = st.lists(action, min_size=NUM, max_size=NUM)
seed = st.none() | st.integers(0, 99)
seeds = seed | st.lists(seed, min_size=NUM, max_size=NUM)
options = st.none() | st.fixed_dictionaries({"start": st.integers(0, 2)})
masks = st.none() | st.lists(st.booleans(), min_size=NUM, max_size=NUM)


def run(machine, *args):
    """Workers take long to start, so all examples share them, and begin with a seeded reset."""
    run_state_machine_as_test(
        lambda: machine(*args), settings=settings(max_examples=12, stateful_step_count=50)
    )


def local(num=NUM):
    return gym3lite.vectorize_gym(num, Traceable, ROWS[:num], use_subproc=False)


def workers(num=NUM, **more):
    return gym3lite.vectorize_gym(num, Traceable, ROWS[:num], num_workers=min(num, 2), **more)


def dealt(num=NUM):
    """As if the envs were of two kinds, so that neither worker's rows are neighbours."""
    hands = [list(range(start, num, 2)) for start in range(min(num, 2))]
    with mock.patch("gym3lite._engine.options.assign_to_workers", return_value=hands):
        return workers(num, max_restarts=1)


def single(row):
    return gym3lite.FromGymEnv(Traceable(row))


def joined(num=NUM, **more):
    """One row in this process, and the others as one Env in a worker."""

    def rows_from_one():  # it uses nothing from this file, so the worker imports no hypothesis
        return gym3lite.ConcatEnv([gym3lite.FromGymEnv(Traceable(row)) for row in range(1, num)])

    others = [gym3lite.SubprocEnv(rows_from_one)] if num > 1 else []
    return gym3lite.ConcatEnv([single(0), *others], **more)


class Doubled(gym3lite.ObservationWrapper):
    def observation(self, ob):
        return 2 * ob


class Tripled(gym3lite.Wrapper):
    """It changes no final_ob, so it is right only while resets are deferred."""

    can_reset = can_defer_resets = True

    def observe(self):
        rew, ob, first = self.env.observe()
        return rew, 3 * ob, first

    def act(self, ac):
        self.env.act(ac)

    def get_info(self):
        return [
            {key: info[key] for key in info.keys() & {"time", "began"}}
            for info in self.env.get_info()
        ]


def gym3_style(num=NUM):
    return Doubled(gym3lite.EpisodeStatsWrapper(Tripled(local(num))))


def wrapped(num=NUM):
    recorded = gym3lite.TrajectoryRecorderWrapper(gym3lite.AsynchronousWrapper(local(num)), "out")
    return Doubled(gym3lite.EpisodeStatsWrapper(recorded))


class Stack(NamedTuple):
    build: Callable
    scale: int = 1
    has_stats: bool = False

    def stats(self, row):
        """What EpisodeStatsWrapper adds to the info of this row, which is at an episode's end."""
        names = ["episode_return", "episode_length"] if self.has_stats else []
        return {name: getattr(row, name) for name in names}


STACKS = {
    "in process": Stack(local),
    "workers": Stack(workers),
    "restartable": Stack(lambda num=NUM: workers(num, max_restarts=1)),
    "dealt": Stack(dealt),
    "of Envs": Stack(lambda num=NUM: gym3lite.vectorize_gym(num, single, ROWS[:num])),
    "ConcatEnv": Stack(joined),
    "padded": Stack(lambda num=NUM: joined(num, pad=True)),
    "wrappers": Stack(wrapped, scale=2, has_stats=True),
}
GYM3_STYLE = Stack(gym3_style, scale=6, has_stats=True)


def check_recorded_episodes():
    """Each is one env's steps in one episode, in order, with the actions that it took."""
    paths = list(Path("out").iterdir())
    assert paths
    for path in paths:
        episode = pickle.loads(path.read_bytes())
        obs = [*episode["ob"], episode["final_ob"]]
        steps = list(zip(obs[:-1], episode["act"], obs[1:], strict=True))
        for before, ac, after in steps[:-1] if "restarted" in episode["final_info"] else steps:
            assert after.tolist() == [*before[:2], before[2] + 1, ac, before[4]]
        assert episode["terminated"] or episode["truncated"]
