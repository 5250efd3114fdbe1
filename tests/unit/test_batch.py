"""Envs with any number of rows share a batch."""

import copy
import os
import sys

import numpy as np
import pytest
from envs import SIGKILL, Counter, Faulty
from helpers import (
    assert_same,
    play,
)

import gym3lite

pytestmark = pytest.mark.usefixtures("no_leaks")


def mixed(last_kwargs=None, use_subproc=True, front=gym3lite.vectorize_gym, **options):
    """Slots of 2, 1, 3 and 2 rows."""

    def rows(num, **kwargs):  # goes by value, so workers do not import this file, and so pytest
        return gym3lite.ConcatEnv([gym3lite.FromGymEnv(Faulty(**kwargs)) for _ in range(num)])

    kwargs = [{"num": 2}, {}, {"num": 3}, {"num": 2, **(last_kwargs or {})}]
    env_fns = [rows, Faulty, rows, rows]
    return front(4, env_fns, kwargs, use_subproc=use_subproc, **options)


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
        os.kill(env.callmethod("pid")[-1], SIGKILL)
        _, _, first, infos = play(env, [[0] * 8])[-1]
    assert first.tolist() == [False] * 3 + [True] * 5
    assert_same([info["final_ob"] for info in infos[3:]], list(last[3:]))


def single_envs(steps):
    with gym3lite.vectorize_gym(8, Counter, use_subproc=False, seed=3) as env:
        return play(env, [range(8)] * steps)


def test_a_seed_counts_up_through_the_rows():
    with mixed(use_subproc=False, seed=3, row_names=[*"abcd"]) as env:
        assert_same(play(env, [range(8)] * 6), single_envs(6))
        assert "".join(env.row_names) == "aabcccdd"
    with pytest.raises(ValueError, match="row_names must be a list of 8, got 5"):
        mixed(use_subproc=False, row_names=[*"abcde"])


@pytest.mark.parametrize("options", [{"use_subproc": False}, {"num_workers": 2}], ids=str)
def test_a_pool_steps_all_the_rows_of_an_env(options):
    expected, times = single_envs(12), np.zeros(8, int)
    with mixed(front=gym3lite.EnvPool, seed=3, batch_size=2, **options) as pool:
        while times.max() < 12:
            ids, *shown = pool.recv()
            for row, *found in zip(ids, *shown, pool.get_info(ids), strict=True):
                assert_same(found, [part[row] for part in expected[times[row]]])
            assert len({"aabcccdd"[row] for row in ids}) == 2
            part = [row for row in ids if row != 2][1:]
            with pytest.raises(ValueError, match="rows step together"):
                pool.send(part, part)
            pool.send(ids[::-1], ids[::-1])
            times[ids] += 1
        assert pool.num == 8


def test_a_collector():
    with mixed(front=gym3lite.Collector, seed=3, num_workers=2) as collector:
        found = collector.collect(lambda ob, first: np.full(len(ob), 3), 6)
    assert found.ob.shape == (6, 8, 3) and found.truncated[4].all()
    assert_same(found.ob[0], single_envs(0)[0][1])
    assert found.episode_returns.tolist() == found.final_ob[:, 1].tolist() == [15] * 8


def test_a_front_end_of_single_envs_names_the_others():
    with pytest.raises(ValueError, match="has 2 rows: vectorize_gym, EnvPool and Collector"):
        mixed(front=gym3lite.EnvManager, use_subproc=False)


@pytest.mark.skipif(sys.version_info < (3, 13), reason="copy.replace is new in Python 3.13")
def test_copy_replace_keeps_the_other_fields_of_a_result():
    with gym3lite.BatchSimulator(Counter, use_subproc=False) as sim:
        assert copy.replace(sim.rollout([[1]], keep=["ob"]), ob=None).steps.keys() == {"ob"}
    with gym3lite.Collector(1, Counter, use_subproc=False) as collector:
        experience = collector.collect(lambda ob, first: [0], 1)
    experience.alive[:] = False
    assert not copy.replace(experience, ob=None).alive.any()
