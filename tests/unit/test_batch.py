"""The engine by itself: envs with any number of rows share a batch."""

import os
import signal

import numpy as np
import pytest
from envs import Counter, Faulty
from helpers import assert_same, play

import gym3lite
from gym3lite._build.launch import launch
from gym3lite._build.lockstep import LockstepEnv
from gym3lite._build.options import Placement
from gym3lite._engine.batch import LockstepBatch

pytestmark = pytest.mark.usefixtures("no_leaks")


def rows(num, **kwargs):
    return gym3lite.ConcatEnv([gym3lite.FromGymEnv(Faulty(**kwargs)) for _ in range(num)])


def mixed(last_kwargs=None, use_subproc=True, **options):
    """Slots of 2, 1, 3 and 2 rows."""
    kwargs = [{"num": 2}, {}, {"num": 3}, {"num": 2, **(last_kwargs or {})}]
    env_fns = [rows, Faulty, rows, rows]
    return LockstepEnv(
        launch(
            LockstepBatch,
            4,
            env_fns,
            kwargs,
            Placement(options, use_subproc=use_subproc),
            max_rows=None,
        )
    )


@pytest.mark.parametrize("options", [{"use_subproc": False}, {"num_workers": 2}], ids=str)
def test_slots_of_any_size_equal_single_envs(options):
    plan, mask = np.random.default_rng(0).integers(10, size=(12, 8)), np.arange(8) % 3 == 0
    shown = []
    with mixed(**options) as env, gym3lite.vectorize_gym(8, Counter, use_subproc=False) as singles:
        for one in env, singles:
            one.reset(seed=1)
            states, before = one.get_state(), play(one, plan)
            one.reset(seed=20, mask=mask)
            after = play(one, plan)
            one.set_state(states[::-1])
            shown.append([before, after, play(one, plan), one.callmethod("add", range(8))])
    assert_same(*shown)


@pytest.mark.parametrize("fault", ["raise", "sigkill"])
@pytest.mark.slow
def test_an_error_names_the_rows_of_its_slot(fault):
    with mixed({"fault": fault, "when": "step"}, num_workers=2) as env:
        with pytest.raises(gym3lite.SubprocError, match=r"^envs 6 to 7 ") as caught:
            play(env, [[0] * 8])
        assert caught.value.env_indices == [6, 7]


@pytest.mark.slow
def test_a_restart_truncates_the_rows_of_its_shard():
    with mixed(num_workers=2, max_restarts=1) as env:
        last = play(env, [range(8)])[-1][1]
        os.kill(env.callmethod("pid")[-1], signal.SIGKILL)
        _, _, first, infos = play(env, [[0] * 8])[-1]
    assert first.tolist() == [False] * 3 + [True] * 5
    assert_same([info["final_ob"] for info in infos[3:]], list(last[3:]))
