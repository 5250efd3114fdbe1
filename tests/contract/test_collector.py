"""A Collector gives what lockstep would, with the policy in the workers."""

import os
import queue
import random
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from envs import FAULTS, SIGKILL, Counter, Echo, Faulty, Tally
from gymnasium import spaces
from helpers import (
    assert_same,
    before_call,
    ctrl_c,
    needs,
    row,
    run_script,
    within,
)

import gym3lite
from gym3lite import Collector, SubprocError, SubprocTimeoutError, types_np
from gym3lite.collector import CollectorBatch

pytestmark = pytest.mark.usefixtures("no_leaks")

LENGTHS = [{"length": length} for length in (2, 2, 3, 3, 7)]


def by_rule(ob, first):
    ac = (ob[:, 1] + 9 * ob[:, 2] + first).astype(int) % 10
    ob[:], first[:] = np.nan, False  # they are its own
    return ac


def ones(ob, first):
    return np.ones(len(first), int)


def in_lockstep(env, policy, steps):
    """The fields of an Experience, from an Env with episode statistics."""
    columns, final_obs, returns = [], [], []
    for _ in range(steps):
        _, ob, _ = env.observe()
        env.act(ac := policy(*env.observe()[1:]))
        (rew, next_ob, _), infos = env.observe(), env.get_info()
        flags = [np.array([one.get(key, False) for one in infos]) for key in ENDINGS]
        columns.append((ob, ac, rew, *flags))
        final_obs += [info["final_ob"] for info in infos if "final_ob" in info]
        returns += [info["episode_return"] for info in infos if "final_ob" in info]
    alive = np.ones((steps, env.num), bool)
    arrays = map(types_np.stack, zip(*columns, strict=True))
    return *arrays, final_obs, next_ob, returns, alive, {}, {}


ENDINGS = "terminated", "truncated"


def at_new_episodes(collector):
    """Its Counters are in step, so their episodes end together."""
    while collector.collect(lambda ob, first: [0, 0], 1).next_ob[0, 0]:
        pass
    return collector


@pytest.fixture(scope="module")
def shared_collector(share):
    return share(Collector, 2, Counter, num_workers=1)


@pytest.fixture(params=["in process", "worker"])
def collector(request, shared_collector):
    if request.param == "worker":
        yield at_new_episodes(shared_collector)
    else:
        with Collector(2, Counter, seed=0, use_subproc=False) as collector:
            yield collector


def assert_equals_lockstep(collector, env_fn, env_kwargs, policy, steps=(1, 9, 6)):
    plain = gym3lite.vectorize_gym(collector.num, env_fn, env_kwargs, use_subproc=False, seed=3)
    with collector, gym3lite.EpisodeStatsWrapper(plain) as env:
        for count in steps:
            found = collector.collect(policy, count)
            final_obs = [row(found.final_ob, at) for at in range(len(found.episode_returns))]
            assert_same(found._replace(final_ob=final_obs), in_lockstep(env, policy, count))


@pytest.mark.parametrize(
    "options", [{"use_subproc": False}, {"num_workers": 2, "max_restarts": 1}], ids=str
)
def test_equals_lockstep(options):
    collector = Collector(5, Counter, LENGTHS, seed=3, **options)
    assert_equals_lockstep(collector, Counter, LENGTHS, by_rule)


def test_trees_text_and_vector_rewards_from_two_workers():
    class Parrot(Echo):
        reward_space = spaces.Box(-99, 99, (2,))

        def reset(self, *, seed=None, options=None):
            return {"word": "a", "pair": (seed or 0, np.zeros(2, "f"))}, {}

        def step(self, action):
            ob, _, *rest = super().step(action)
            return ob, np.array([action["pair"][0], -1]), *rest

    def policy(ob, first):
        number, vector = ob["pair"]
        return {"word": ob["word"] + "b", "pair": (number + 1, vector + 1)}

    pair = spaces.Tuple([spaces.Discrete(99), spaces.Box(0, 9, (2,))])
    kwargs = {"space": spaces.Dict(word=spaces.Text(9), pair=pair)}
    collector = Collector(3, Parrot, kwargs, seed=3, num_workers=2)
    assert_equals_lockstep(collector, Parrot, kwargs, policy)


def test_an_env_that_does_not_tell_how_it_ended():
    class Brief(Tally):
        def observe(self):
            return np.ones(1, "f"), self.total, np.array([self.steps % 2 == 0])

    with Collector(1, Brief, use_subproc=False) as collector:
        found = collector.collect(ones, 4)
    assert (found.terminated[:, 0].tolist(), found.truncated.any()) == ([False, True] * 2, False)
    assert (found.final_ob.tolist(), found.episode_returns.tolist()) == ([1, 3], [2, 2])


class Constant:
    def __init__(self, action):
        self.weights = np.full(2**18, action)  # large enough to be mapped

    def __call__(self, ob, first):
        return self.weights[: len(first)]


@pytest.mark.parametrize("use_subproc", [False, True])
def test_each_call_has_the_weights_of_its_time_and_they_run_in_order(use_subproc):
    policy, futures = Constant(0), []
    kwargs, options = {"length": 99, "pause": 0.01}, {"num_workers": 1, "use_subproc": use_subproc}
    with Collector(2, Counter, kwargs, **options) as collector:
        for action in 1, 2:
            policy.weights[:] = action
            futures.append(collector.collect(policy, 2, blocking=False))
        policy.weights[:] = 3
        found = [collector.collect(policy, 2)]
        found[:0] = [future.result() for future in futures]
    assert [one.next_ob[0, :2].tolist() for one in found] == [[2, 2], [4, 6], [6, 12]]


def test_the_caller_is_free_while_it_collects_and_a_futures_callback_may_collect(tmp_path):
    def waiting(ob, first):
        while not (tmp_path / "go").exists():
            time.sleep(0.001)
        return [1] * len(first)

    found = queue.SimpleQueue()
    with Collector(2, Counter, num_workers=1) as collector:
        future = collector.collect(waiting, 3, blocking=False)
        future.add_done_callback(lambda _: found.put(collector.collect(waiting, 1)))
        assert not future.done()
        (tmp_path / "go").touch()
        assert future.result().rew.sum() == 6
        assert found.get(timeout=10).next_ob[0, 0] == 4


@pytest.mark.parametrize("use_subproc", [False, True])
def test_closing_ends_the_futures(use_subproc):
    with Collector(1, Counter, {"pause": 0.01}, use_subproc=use_subproc) as collector:
        futures = [collector.collect(lambda ob, first: [1], 2000, blocking=False) for _ in range(2)]
        time.sleep(0.1)
    for future in futures:
        with within(10), pytest.raises(RuntimeError, match="closed"):
            future.result()
    with pytest.raises(RuntimeError, match="closed"):
        collector.collect(ones, 1)


def draws(policy, seed, env_fn=Echo):
    kwargs = {"space": spaces.Box(0, 1, (2,), float)}
    with Collector(2, env_fn, kwargs, seed=seed, num_workers=2) as collector:
        return np.concatenate([collector.collect(policy, 2).ac for _ in range(2)])


def test_generators_are_distinct_and_follow_from_the_seed_even_if_a_constructor_seeds():
    def drawing(ob, first):
        return [[np.random.random(), random.random()]]

    def seeding(space):
        np.random.seed(0)
        random.seed(0)
        return Echo(space)

    found = []
    for seed in 0, 1, [5, 5], None, None:
        drawing(None, None)  # with no seed, they follow from the caller's generators
        found.append(draws(drawing, seed))
    before = random.getstate()
    assert len(np.unique(found)) == np.size(found)
    assert_same(draws(drawing, 0, seeding), found[0])
    Collector(1, Counter, seed=0, use_subproc=False).close()
    assert random.getstate() == before


@needs("torch")
def test_a_module_that_seeds_torch_and_numpy_does_not_make_workers_alike():
    Path("agent.py").write_text(
        "import numpy, torch\ntorch.manual_seed(0), numpy.random.seed(0)\n"
        "def policy(ob, first): return torch.tensor([[torch.rand(()), numpy.random.random()]])"
    )
    code = """
        import agent, numpy as np
        from contract.test_collector import draws
        found = draws(agent.policy, 0)
        print(len(np.unique(found)), (found == draws(agent.policy, 0)).all())
    """
    assert run_script(code)[0] == "16 True\n"


def failing_at_step_2(fault):
    fail = FAULTS[fault]
    return lambda ob, first: fail() if ob[0, 0] == 2 else [1] * len(first)


@pytest.mark.parametrize(
    ("collector", "kind", "complaint"),
    [
        ("in process", KeyError, "on purpose"),
        ("worker", SubprocError, "stopped at step 2, because the policy raised KeyError"),
    ],
    indirect=["collector"],
)
def test_a_policys_exception_is_its_own_and_episodes_go_on(collector, kind, complaint):
    with pytest.raises(kind, match=complaint) as caught:
        collector.collect(failing_at_step_2("raise"), 4)
    assert getattr(caught.value, "remote_type", KeyError) is KeyError
    assert collector.collect(ones, 3).episode_returns.tolist() == [5, 5]


class Unloadable(Constant):
    def __setstate__(self, state):
        raise ImportError("no such module")


@pytest.mark.parametrize(
    ("policy", "steps", "kind", "complaint"),
    [
        (3, 1, TypeError, "policy must be a function"),
        (threading.Lock().acquire, 1, TypeError, "policy must be picklable"),
        (ones, 0, ValueError, "steps must be at least 1"),
        (ones, 1.0, TypeError, "steps must be an int"),
        (ones, 10**13, MemoryError, "steps of 2 envs would need"),
        (lambda ob, first: [1] * 3, 1, SubprocError, r"policy's action has shape \(3,\)"),
        (lambda ob, first: [1, 10], 1, SubprocError, "policy's action has 10"),
        (Unloadable(0), 1, SubprocError, "before the first step, because the policy raised Import"),
    ],
)
def test_a_bad_call_moves_no_env(policy, steps, kind, complaint, shared_collector):
    before = shared_collector.collect(ones, 1).next_ob
    with pytest.raises(kind, match=complaint):
        shared_collector.collect(policy, steps)
    assert_same(shared_collector.collect(ones, 1).ob[0], before)


def test_a_policy_that_crashes():
    with Collector(2, Counter, num_workers=1, timeout=1) as collector:
        with within(20), pytest.raises(SubprocError, match=r"^envs 0 to 1 died in the policy"):
            collector.collect(failing_at_step_2("segfault"), 4, blocking=False).result()


@pytest.mark.parametrize(("fault", "complaint"), [("raise", "raised"), ("sigkill", "died")])
def test_an_envs_failure_names_it_and_lasts(fault, complaint):
    kwargs = [{}, {"fault": fault, "when": "step", "at_step": 2}]
    with Collector(2, Faulty, kwargs, num_workers=1) as collector:
        for _ in range(2):
            with pytest.raises(SubprocError, match=rf"^env 1 {complaint} in collect\(\)"):
                collector.collect(lambda ob, first: [1, 1], 3)


def test_the_timeout_is_for_one_step_and_for_a_policy_that_hangs():
    complaint = "^envs 0 to 1 timed out in the policy"
    with Collector(2, Counter, {"pause": 0.04}, num_workers=1, timeout=1) as collector:
        assert collector.collect(lambda ob, first: [1, 1], 15).rew.sum() == 30
        with within(20), pytest.raises(SubprocTimeoutError, match=complaint):
            collector.collect(failing_at_step_2("hang"), 4, blocking=False).result()


def test_a_restart_truncates_the_lost_episodes(tmp_path):
    def dying_once(ob, first):
        if ob[0, 0] == 3 and len(first) == 1 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), SIGKILL)
        return [2] * len(first)

    with Collector(3, Counter, seed=0, num_workers=2, max_restarts=1) as collector:
        before = collector.collect(dying_once, 2)
        found = collector.collect(dying_once, 3)
    assert_same(found.ob[0], before.next_ob)
    assert_same(found.final_ob[0], before.next_ob[0])
    assert found.ob[:, :, 0].T.tolist() == [[2, 0, 1], [2, 3, 4], [2, 3, 4]]
    assert (np.argwhere(found.truncated).tolist(), found.rew[0, 0]) == ([[0, 0]], 0)
    assert found.episode_returns.tolist() == [4, 10, 10]


def test_a_restart_after_a_call_that_raised_reports_the_return_of_the_lost_episode():
    def policy(ob, first):
        return [9] if ob[0, 0] < 9 and not Path("later").exists() else [1]

    with Collector(1, Counter, {"length": 10}, max_restarts=1) as collector:
        collector.collect(policy, 9)
        Path("later").touch()
        with pytest.raises(SubprocError, match="the policy raised"):
            collector.collect(lambda ob, first: [1] if ob[0, 0] != 5 else 1 / 0, 9)
        os.kill(collector.call_on_envs([lambda env: os.getpid()])[0], SIGKILL)
        assert collector.collect(ones, 1).episode_returns.tolist() == [5]


class Crashing(Counter):
    """Each instance dies in its 40th step."""

    lifetime = 0

    def step(self, action):
        self.lifetime += 1
        if self.lifetime == 40:
            os.kill(os.getpid(), SIGKILL)
        return super().step(action)


@pytest.mark.slow
def test_a_long_call_outlives_many_crashes_and_its_memory_goes_on():
    def policy(ob, first, memory, extras):
        memory["time"] = memory.get("time", -1) + 1
        extras["time"] = [memory["time"]]
        return [1]

    with Collector(1, Crashing, {"length": 999}, seed=0, max_restarts=20) as collector:
        found = collector.collect(policy, 150)
    assert found.extras["time"][:, 0].tolist() == list(range(150))
    assert 3 < found.truncated.sum() < 8
    assert found.episode_returns.tolist() == found.final_ob[:, 0].tolist()
    assert found.episode_returns.sum() + found.next_ob[0, 0] == found.rew.sum()


@pytest.mark.slow
def test_a_policy_that_kills_every_worker_is_given_up_on():
    with Collector(1, Counter, max_restarts=99) as collector:
        with pytest.raises(SubprocError, match="died in the policy"):
            collector.collect(lambda ob, first: os.kill(os.getpid(), SIGKILL), 50)
        assert collector.collect(ones, 3).rew.sum() == 2


class Screen(Counter):
    observation_space = spaces.Box(0, 255, (200, 200), np.uint8)

    def reset(self, *, seed=None, options=None):
        return np.zeros((200, 200), np.uint8), super().reset(seed=seed)[1]

    def step(self, action):
        _, *rest = super().step(action)
        return np.full((200, 200), self.ob[0], np.uint8), *rest


def test_a_large_result_comes_in_parts_and_is_held_once():
    kwargs = [{"length": length} for length in (30, 50, 70)]
    with Collector(3, Screen, kwargs, seed=3, num_workers=2) as collector:
        tracemalloc.start()
        found = collector.collect(ones, 210)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 1.5 * found.ob.nbytes
    assert_same(found.ob[:, :, 9, 9], (np.arange(210)[:, None] % [30, 50, 70]).astype(np.uint8))
    assert_same(found.final_ob[:, 0, 0], found.ob[found.terminated | found.truncated][:, 0, 0] + 1)


def test_an_interrupt_loses_only_that_calls_result(collector, monkeypatch):
    before_call(monkeypatch, CollectorBatch, "_results", ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        collector.collect(ones, 3)
    found = collector.collect(ones, 2)
    assert (found.ob[0, :, 0].tolist(), found.episode_returns.tolist()) == ([3, 3], [5, 5])


def test_in_process_an_interrupt_stops_it_after_the_step():
    class Interrupted(Counter):
        def step(self, action):
            if self.steps == 1:
                ctrl_c()
            return super().step(action)

    with Collector(2, Interrupted, use_subproc=False) as collector:
        with pytest.raises(KeyboardInterrupt):
            collector.collect(ones, 99)
        assert collector.collect(ones, 1).ob[0, :, 1].tolist() == [2, 2]


def test_it_is_no_env():
    with Collector(1, Counter, use_subproc=False) as collector:
        with pytest.raises(TypeError, match="wrap each env inside its env_fn"):
            gym3lite.ToGymVectorEnv(collector)
