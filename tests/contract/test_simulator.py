import os
import threading
import time

import numpy as np
import pytest
from envs import Counter, Faulty, make_dm, make_retro
from helpers import (
    CARTPOLE,
    assert_same,
    case,
    row,
    slow,
    within,
)

import gym3lite
from gym3lite import BatchSimulator, SubprocError, types_np

pytestmark = pytest.mark.usefixtures("no_leaks")


def build(place):
    options = {"use_subproc": False} if place == "in process" else {"num_workers": 3}
    env_fn = (lambda: gym3lite.FromGymEnv(Counter())) if place == "of an Env" else Counter
    return BatchSimulator(env_fn, **options)


PLACES = ["workers", "in process", slow("of an Env")]


@pytest.fixture(scope="module", params=PLACES)
def shared_sim(request, share):
    return share(build, request.param)


@pytest.fixture
def sim(shared_sim):
    shared_sim.reset(seed=0)
    return shared_sim


def check_order_repeats_and_endings(sim):
    actions = np.arange(100) % 10
    one = sim.step_batch(actions)
    assert one.ob[:, 1].tolist() == actions.tolist()
    repeats = np.arange(100) % 6 + 1
    two = sim.step_batch(actions, one.states, repeats)
    taken = np.minimum(repeats, 4)
    assert_same(two.rew, np.float64(actions * taken))
    assert two.ob[:, 0].tolist() == (1 + taken).tolist()
    assert_same(two.terminated, (taken == 4) & (actions % 2 == 0))
    assert_same(two.truncated, (taken == 4) & (actions % 2 == 1))
    assert [info["steps"] for info in two.infos] == (1 + taken).tolist()
    over = sim.step_batch([9], [two.states[4]])
    assert (over.rew[0], over.terminated[0]) == (0, True)
    assert_same(over.ob[0], two.ob[4])


def test_order_repeats_and_endings(sim):
    check_order_repeats_and_endings(sim)
    assert sim.step_batch([]).ob.shape == (0, 3)


def test_the_current_state_is_the_same_for_all_workers(sim):
    start, ob = sim.reset(seed=3)
    assert_same(ob, Counter().reset(seed=3)[0])
    state, ob, rew, terminated, truncated, info = sim.step(4, n_repeat_action=2)
    assert (ob[1], rew, terminated, truncated, info["steps"]) == (8, 8, False, False, 2)
    assert sim.get_state() == state
    assert sim.step_batch([1] * 30).ob[:, 1].tolist() == [9] * 30
    sim.set_state(start)
    assert sim.step_batch([1] * 30).ob[:, 1].tolist() == [1] * 30
    alone = Counter()
    alone.reset(seed=3)
    assert_same(sim.reset()[1], alone.reset()[0])


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
def test_futures_and_that_a_closed_simulator_says_so(place):
    with build(place) as sim:
        sim.reset(seed=0)
        actions = np.array([1, 2])
        first = sim.step_batch(actions, blocking=False)
        actions[:] = 0
        sim.step(5)
        second, bad = (
            sim.step_batch([3], blocking=False),
            sim.step_batch([0], [b"?"], blocking=False),
        )
        assert (first.result().ob[:, 1].tolist(), second.result().ob[0, 1]) == ([1, 2], 8)
        assert isinstance(bad.exception(), ValueError)
    with pytest.raises(RuntimeError, match="closed"):
        sim.step_batch([0])


def test_rollout(sim):
    late = sim.step_batch([0], n_repeat_action=3).states[0]
    result = sim.rollout([[1, 2, 3], [4, 5, 6]], [sim.get_state(), late])
    assert_same(result.rew, np.float64([[1, 2, 3], [4, 5, 0]]))
    assert (result.lengths.tolist(), result.truncated.tolist()) == ([3, 2], [False, True])
    assert result.ob[:, :2].tolist() == [[3, 6], [5, 9]]
    assert sim.step_batch([1], result.states[:1]).ob[0, 1] == 7


def test_mistakes_name_the_index(sim):
    good = sim.get_state()
    for call, complaint in [
        (
            lambda: sim.step_batch([0] * 40, [good] * 31 + [good[:-1]] + [good] * 8),
            "state 31: .*corrupt",
        ),
        (lambda: sim.step_batch([0, 0], [good, None]), "state 1 must be bytes"),
        (lambda: sim.step_batch([0, 0], [good]), "index 1 has no state"),
        (lambda: sim.step_batch([0, 0], good), "list of 2"),
        (lambda: sim.step_batch([0, 0], None, [1, 0]), "index 1"),
        (lambda: sim.step_batch([0, 10]), r"at \[1\]"),
        (lambda: sim.step_batch(0), "batch axis"),
        (lambda: sim.rollout([0, 1]), "time axes"),
        (lambda: sim.set_state(b"junk"), "not a gym3lite state"),
    ]:
        with pytest.raises((ValueError, TypeError), match=complaint):
            call()
        assert sim.step_batch([1, 2]).rew.tolist() == [1, 2]


def test_an_env_that_raises_leaves_the_simulator_usable():
    with BatchSimulator(Faulty, {"fault": "raise", "when": "step", "at_step": 2}) as sim:
        with pytest.raises(SubprocError, match="at index 1: KeyError"):
            sim.step_batch([0, 0], n_repeat_action=[1, 2])
        assert sim.step_batch([1, 2]).rew.tolist() == [1, 2]


def test_a_restart_repeats_the_lost_work(no_leaks):
    with BatchSimulator(Counter, num_workers=2, max_restarts=1) as sim:
        sim.reset(seed=0)
        worker = next(one for one in no_leaks.processes() if one.parent().ppid() == os.getpid())
        worker.kill()
        check_order_repeats_and_endings(sim)


def test_an_env_that_cannot_be_saved_is_refused():
    with pytest.raises(gym3lite.NotSupportedError):
        BatchSimulator(gym3lite.testing.TimingEnv, num_workers=1)


@pytest.mark.parametrize(
    ("env_fn", "kwargs"),
    [
        case(None, CARTPOLE, name="CartPole"),
        case(make_dm, {"domain": "finger", "task": "spin"}, modules=["dm_control"], name="finger"),
        case(make_retro, None, modules=["stable_retro"], name="Retro"),
    ],
)
@pytest.mark.slow
def test_plans_from_a_live_env_come_true(env_fn, kwargs):
    with gym3lite.vectorize_gym(1, env_fn, kwargs) as env, BatchSimulator(env_fn, kwargs) as sim:
        plans = types_np.sample(sim.ac_space, (4, 6), np.random.default_rng(0))
        start = env.get_state()
        result = sim.rollout(plans, start * 4)
        for index, plan in enumerate(plans):
            env.set_state(start)
            for ac, rew in zip(plan, result.rew[index], strict=True):
                env.act(ac[None])
                assert env.observe()[0][0] == np.float32(rew)
            assert_same(row(env.observe()[1], 0), row(result.ob, index))


@pytest.mark.slow
def test_the_timeout_of_a_rollout_is_per_step():
    kwargs = {"length": 99, "pause": 0.2}
    with BatchSimulator(Counter, kwargs, num_workers=1, timeout=1.5) as sim:
        assert sim.rollout([[1] * 12]).rew.sum() == 12


def test_a_result_does_not_wait_for_the_futures_callbacks():
    has_result = threading.Event()
    with gym3lite.BatchSimulator(Counter, {"pause": 0.1}, use_subproc=False) as simulator:
        future = simulator.step_batch([3], blocking=False)
        future.add_done_callback(lambda _: has_result.wait(30))
        with within(20):
            assert future.result().rew.tolist() == [3]
        has_result.set()


def test_the_timeout_is_for_each_call_of_a_method():
    class Slow(Counter):
        def think(self):
            time.sleep(0.3)

    with BatchSimulator(Slow, num_workers=1, timeout=1) as sim:
        assert sim.callmethod("think", states=[sim.get_state()] * 18) == [None] * 18
