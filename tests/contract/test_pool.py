import os
import random
import threading
import time
from collections import Counter as Tallies
from pathlib import Path

import numpy as np
import pytest
from envs import SIGKILL, Counter, Echo, Faulty, count_closed
from gymnasium import spaces
from helpers import (
    KILLED,
    assert_same,
    eventually,
    play,
    within,
)

import gym3lite
from contract.worker_envs import Gated
from gym3lite import EnvManager, EnvPool, SubprocError
from gym3lite._process.control import MessageRing

pytestmark = pytest.mark.usefixtures("no_leaks")


def assert_pool_equals_lockstep(pool, steps=25):
    plan = np.random.default_rng(0).integers(10, size=(steps, pool.num))
    with gym3lite.vectorize_gym(pool.num, Counter, seed=1, use_subproc=False) as env:
        expected = play(env, plan)
    times = np.zeros(pool.num, int)
    while (times <= steps).any():
        outstanding = (times <= steps).sum()
        ids, *shown = pool.recv()
        assert len(ids) == min(pool.batch_size, outstanding)
        for env_id, *found in zip(ids, *shown, pool.get_info(ids), strict=True):
            assert_same(found, [part[env_id] for part in expected[times[env_id]]])
        going = ids[times[ids] < steps]
        pool.send(plan[times[going], going], going)
        times[ids] += 1


@pytest.mark.parametrize(
    ("num", "options"),
    [
        (5, {"batch_size": 2, "num_workers": 3}),
        (5, {"batch_size": 1, "num_workers": 5, "max_restarts": 1}),
        (100, {"batch_size": 70, "num_workers": 2}),  # more than a worker takes at once
        (4, {}),
        (4, {"batch_size": 3, "use_subproc": False}),
    ],
)
@pytest.mark.slow
def test_each_trajectory_equals_lockstep(num, options):
    with EnvPool(num, Counter, seed=1, **options) as pool:
        assert_pool_equals_lockstep(pool)


def test_large_replies_in_flight_do_not_overwrite_each_other():
    rng = random.Random(0)
    with EnvPool(12, Echo, {"space": spaces.Text(1)}, batch_size=5, num_workers=1) as pool:
        sent = {}
        for _ in range(100):
            ids = pool.recv()[0].tolist()
            assert [info.get("action") for info in pool.get_info(ids)] == list(map(sent.get, ids))
            sent.update({one: rng.choice("abcdef") * rng.randrange(1, 30_000) for one in ids})
            pool.send([sent[one] for one in ids], ids)


def test_a_slow_env_holds_up_neither_send_nor_the_others():
    with EnvPool(2, Gated, batch_size=1, num_workers=2) as pool:
        pool.recv(), pool.recv()
        pool.send([9, 0], [0, 1])
        for _ in range(20):
            assert pool.recv()[0].tolist() == [1]
            pool.send([0], [1])
        pool.recv()
        Path("open").touch()
        assert pool.recv()[0].tolist() == [0]


@pytest.mark.timeout(20)
def test_once_asked_for_infos_do_not_wait_behind_other_steps():
    with EnvPool(2, Gated, batch_size=1, num_workers=1) as pool:
        pool.get_info([*pool.recv()[0], *pool.recv()[0]])
        pool.send([0, 9], [0, 1])
        assert pool.get_info(pool.recv()[0])[0]["steps"] == 1
        Path("open").touch()


def test_no_env_starves():
    with EnvPool(6, Counter, batch_size=1, num_workers=2) as pool:
        turns = Tallies()
        for _ in range(300):
            ids = pool.recv()[0]
            turns.update(ids.tolist())
            pool.send([0], ids)
            time.sleep(0.001)  # all are ready, so only the order decides
        assert min(turns[one] for one in range(6)) > 20


def test_mistakes_lose_nothing():
    with EnvPool(3, Counter, batch_size=2, use_subproc=False) as pool:
        assert pool.recv()[0].tolist() == [0, 1]
        for ac, ids, complaint in [
            ([1, 1], [0, 3], "no env 3"),
            ([1], [-1], "no env -1"),
            ([1, 1], [0, 0], "repeated"),
            ([1, 1], [0, 2], "still busy"),
            ([1, 1], [0.0, 1.0], "ints"),
            ([1], [0, 1], "shape"),
            ([1], [], "shape"),
            ([1, 10], [0, 1], "outside"),
        ]:
            with pytest.raises((ValueError, TypeError), match=complaint):
                pool.send(ac, ids)
        with pytest.raises(ValueError, match="still busy"):
            pool.get_info([2])
        assert pool.recv()[0].tolist() == [2]
        with pytest.raises(RuntimeError, match="outstanding"):
            pool.recv()
        pool.send([4, 5], [1, 0])
        ids, _, ob, _ = pool.recv()
        assert dict(zip(ids, ob[:, 1], strict=True)) == {1: 4, 0: 5}


def test_reset_and_close_with_steps_in_flight():
    with EnvPool(4, Counter, {"pause": 0.002}, batch_size=3) as pool:
        pool.send([1, 1, 1], pool.recv()[0])
        pool.reset(seed=1)
        assert_pool_equals_lockstep(pool)
        pool.reset(mask=[False, True, False, False])
        assert pool.recv()[0].tolist() == [1]
        pool.send([1] * 4, range(4))
    with pytest.raises(RuntimeError, match="closed"):
        pool.recv()


def drive(pool, until=lambda ids: False):
    while not until(ids := pool.recv()[0]):
        pool.send(np.zeros(len(ids), int), ids)


@pytest.mark.parametrize(
    ("fault", "text"), [("raise", "KeyError"), ("sigkill", KILLED), ("hang", "timed out")]
)
@pytest.mark.slow
def test_a_failure_surfaces_while_other_envs_keep_coming(fault, text):
    kwargs = [{}, {}, {"fault": fault, "when": "step", "at_step": 3}]
    with EnvPool(3, Faulty, kwargs, batch_size=1, num_workers=2, timeout=1) as pool:
        for _ in range(2):
            with within(1), pytest.raises(SubprocError, match=f"^env 2 .*{text}"):
                drive(pool)


@pytest.mark.slow
def test_restart_truncates_each_lost_env_once():
    class Telling(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"pid": os.getpid()}

    options = {"batch_size": 1, "num_workers": 2, "max_restarts": 3, "seed": 0}
    with EnvPool(6, Telling, {"length": 10**9, "pause": 0.001}, **options) as pool:
        last, truncations, killed = {}, Tallies(), 0
        while sum(truncations.values()) < 9:
            (env_id,), _, (ob,), (first,) = pool.recv()
            (info,) = pool.get_info([env_id])
            if "restarted" in info:
                assert_same(info["final_ob"], last[env_id])
                truncations[env_id] += 1
            elif not first:
                assert ob[0] == last[env_id][0] + 1
            last[env_id] = ob
            if env_id == 0 and ob[0] >= 5 and sum(truncations.values()) == 3 * killed:
                os.kill(info["pid"], SIGKILL)
                killed += 1
            pool.send([1], [env_id])
        assert truncations == {0: 3, 1: 3, 2: 3}


@pytest.mark.slow
def test_a_replacement_does_not_overwrite_a_step_that_waits_to_be_read():
    kwargs = [{}, {}, {"fault": "os._exit", "when": "step", "reset_pause": 2}]
    with EnvPool(3, Faulty, kwargs, batch_size=1, num_workers=1, max_restarts=1) as pool:
        pool.send([7] * 3, [pool.recv()[0][0] for _ in range(3)])
        time.sleep(0.5)
        assert pool.recv()[1] == 7
        time.sleep(1.5)  # the replacement is partway through its resets
        assert pool.recv()[1] == 7


def test_a_refused_reset_leaves_no_stale_rows():
    class Refusing(Counter):
        def reset(self, *, seed=None, options=None):
            if options:
                raise gym3lite.NotSupportedError("no options")
            return super().reset(seed=seed)

    with EnvPool(2, Refusing, {"pause": 0.05}) as pool:
        pool.recv()
        with pytest.raises(gym3lite.NotSupportedError):
            pool.reset(options={"a": 1})
        pool.send([7, 7], pool.recv()[0])
        assert pool.recv()[1].tolist() == [7, 7]


def test_close_finishes_queued_steps():
    class Noting(Gated, Faulty):
        def step(self, action):
            Path(f"stepped-{id(self)}").touch()
            return super().step(action)

    opener = threading.Timer(1, Path("open").touch)  # ends the first step during close()
    with EnvPool(16, Noting, num_workers=1) as pool:
        pool.send([9] * 16, pool.recv()[0])
        assert eventually(lambda: list(Path().glob("stepped-*")))
        opener.start()
    opener.join()
    assert (len(list(Path().glob("stepped-*"))), count_closed()) == (16, 16)


def test_manager_reset_recovers_from_a_failed_first_step():
    with EnvManager(1, Faulty, {"fault": "raise", "when": "step"}, use_subproc=False) as manager:
        with pytest.raises(KeyError):
            manager.step({0: 1})
        manager.reset()
        assert manager.ready_obs[0][0] == 0


def test_manager_moves_only_the_given_envs_and_keeps_a_budget_for_each():
    with EnvManager(
        2, Counter, [{"length": 1}, {"length": 3}], episode_num=2, use_subproc=False
    ) as manager:
        before = manager.ready_obs
        (step,) = manager.step({0: 4}).values()
        assert (step.obs[:2].tolist(), step.reward, step.done) == ([1, 4], 4, True)
        assert step.info["eval_episode_return"] == 4
        assert manager.ready_obs[0][0] == 0
        assert_same(manager.ready_obs[1], before[1])
        returns = []
        while not manager.done:
            for env_id, step in manager.step(dict.fromkeys(manager.ready_obs, 2)).items():
                returns += [(env_id, step.info["eval_episode_return"])] if step.done else []
        assert returns == [(0, 2), (1, 6), (1, 6)]
        assert manager.ready_obs == {} == manager.step({})
        for env_id, complaint in (0, "no episodes left"), (2, "unknown"):
            with pytest.raises(ValueError, match=complaint):
                manager.step({env_id: 0})
        manager.reset()
        with pytest.raises(ValueError, match="outside"):
            manager.step({0: 1, 1: 10})
        assert [ob[0] for ob in manager.ready_obs.values()] == [0, 0]


def test_manager_seeds():
    def draws():
        manager.reset()
        return [ob[2] for ob in manager.ready_obs.values()]

    alone = [Counter().reset(seed=seed)[0][2] for seed in range(4)]
    with EnvManager(2, Counter, seed=1, use_subproc=False) as manager:
        assert draws() == alone[1:3]
        for seed, expected in (2, alone[2:]), ([3, 0], alone[::-3]), ({1: 1, 0: 2}, alone[2:0:-1]):
            manager.seed(seed)
            assert draws() == expected
        assert draws() != expected


@pytest.mark.parametrize(("pause", "expected"), [(0.0, 1), (0.002, 4)])
def test_only_quick_envs_share_a_message(pause, expected, monkeypatch):
    sent, put = [], MessageRing.put
    monkeypatch.setattr(MessageRing, "put", lambda *args: sent.append(None) or put(*args))
    with gym3lite.EnvPool(4, Counter, {"pause": pause}, num_workers=1) as pool:
        counts = []
        for _ in range(20 if pause else 300):
            ids = pool.recv()[0]
            sent.clear()
            pool.send(ids, ids)
            counts.append(len(sent))
        ids, rew, _, _ = pool.recv()
    assert (min(counts), rew.tolist()) == (expected, ids.tolist())
