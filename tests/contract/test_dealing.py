"""Each worker gets its share of each kind of env, and no result shows which worker has which."""

import collections
import os
from functools import partial

import gymnasium
import numpy as np
import pytest
from envs import SIGKILL, Counter, Faulty
from helpers import (
    actions,
    assert_same,
    play,
    step,
)
from hypothesis import given
from hypothesis import strategies as st

import gym3lite
from gym3lite import SubprocError, vectorize_gym
from gym3lite._engine.options import assign_to_workers

pytestmark = pytest.mark.usefixtures("no_leaks")

TWO_KINDS = [{"length": length} for length in [2] * 4 + [3] * 4]


@given(st.lists(st.integers(0, 5), min_size=1, max_size=40), st.integers(1, 9))
def test_any_deal_is_even(kinds, workers):
    hands = assign_to_workers(kinds, workers := min(workers, len(kinds)))
    assert sorted(env for hand in hands for env in hand) == list(range(len(kinds)))
    assert all(list(hand) == sorted(hand) for hand in hands)
    assert {len(hand) for hand in hands} <= {len(kinds) // workers, -(-len(kinds) // workers)}
    for kind, total in collections.Counter(kinds).items():
        counts = [sum(kinds[env] == kind for env in hand) for hand in hands]
        assert max(counts) - min(counts) <= 1 or total == 1


@pytest.mark.parametrize(
    ("lengths", "with_row_0"),
    [
        ([2] * 4 + [3] * 4, [0, 1, 4, 5]),
        ([2] * 8, [0, 1, 2, 3]),
        ([2, 3] * 4, [0, 1, 2, 3]),
        (range(1, 9), [0, 1, 2, 3]),
    ],
)
def test_rows_stay_in_blocks_unless_that_is_uneven(lengths, with_row_0):
    assert list(assign_to_workers(lengths, 2)[0]) == with_row_0


def test_results_do_not_show_which_worker_has_which_row(protocol):
    with (
        vectorize_gym(8, Counter, TWO_KINDS, seed=0, num_workers=2) as env,
        vectorize_gym(8, Counter, TWO_KINDS, seed=0, use_subproc=False) as plain,
    ):
        assert_same(play(env, actions(env, 9)), play(plain, actions(env, 9)))
        pids = env.callmethod("pid")
    assert [row for row, pid in enumerate(pids) if pid == pids[0]] == [0, 1, 4, 5]


def test_a_drop_in_keeps_its_rows_in_order():
    env_fns = [partial(Counter, **kwargs) for kwargs in TWO_KINDS]
    env = gym3lite.AsyncVectorEnv(env_fns, num_workers=2)
    plain = gymnasium.vector.SyncVectorEnv(env_fns)
    for convert in np.array, np.ndarray.tolist, partial(np.array, dtype="i4"):
        assert_same(env.reset(seed=0), plain.reset(seed=0))
        for ac in np.random.default_rng(0).integers(10, size=(5, 8)):
            assert_same(env.step(convert(ac))[:4], plain.step(ac)[:4])
    assert env.get_attr("length") == plain.get_attr("length")
    assert tuple(one.pid for one in env.processes) == env.call("pid")
    env.close()


def test_a_pool_keeps_each_row_with_its_id():
    with gym3lite.EnvPool(8, Counter, TWO_KINDS, num_workers=2) as pool:
        ids = pool.recv()[0]
        for _ in range(2):
            pool.send(ids, ids)
            ids, rew, _, first = pool.recv()
            assert rew.tolist() == ids.tolist()
        assert sorted(ids[first]) == [0, 1, 2, 3]


def test_an_error_names_the_first_row_that_failed_and_a_death_the_workers_rows():
    with vectorize_gym(8, Faulty, TWO_KINDS, num_workers=2) as env:
        with pytest.raises(SubprocError, match=r"^env 2 raised"):
            env.callmethod("suffer", [None, None, "raise", None, "raise", None, None, None])
        os.kill(env.callmethod("pid")[0], SIGKILL)
        with pytest.raises(SubprocError, match=r"^envs 0 to 1, 4 to 5 died") as caught:
            env.callmethod("pid")
        assert caught.value.env_indices == [0, 1, 4, 5]


def test_a_restart_truncates_just_the_workers_rows():
    kwargs = [{"length": length} for length in [8] * 4 + [9] * 4]
    with vectorize_gym(8, Counter, kwargs, seed=0, num_workers=2, max_restarts=1) as env:
        before = step(env)[1]
        os.kill(env.callmethod("pid")[0], SIGKILL)
        env.callmethod("pid")
        assert step(env)[2].nonzero()[0].tolist() == [0, 1, 4, 5]
        assert_same(env.get_info()[5]["final_ob"], before[5])


def test_envs_that_need_their_own_process_still_get_one(two_cores):
    class Alone(Counter):
        metadata = {"shares_process": False}  # noqa: RUF012

    with vectorize_gym(4, Alone, TWO_KINDS[::2]) as env:
        assert len(set(env.callmethod("pid"))) == 4
        assert env.call_on_envs([lambda one: one.length] * 4) == [2, 2, 3, 3]
