"""gym3lite.AsyncVectorEnv's arguments, errors, time-outs and processes."""

import multiprocessing
import threading
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import protocols
import pytest
from envs import Counter, Echo, Faulty, Scripted, Unknown, count_closed
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AutoresetMode
from helpers import KILLED, assert_same, play, slow, within

import gym3lite
from gym3lite import AsyncVectorEnv
from interop.awkward import Awkward

pytestmark = pytest.mark.usefixtures("no_leaks", "two_cores")


@pytest.fixture(scope="module")
def echoes(share):
    def make():
        env = Echo(spaces.Text(5))
        env.metadata = {"lock": threading.Lock(), "render_fps": 3, "shares_process": True}
        return env

    return share(AsyncVectorEnv, [make] * 2, shared_memory=False, max_concurrency=1)


def test_text_needs_no_shared_memory(echoes):
    echoes.reset()
    assert echoes.step(("hello", "there"))[0] == ("hello", "there")


def test_max_concurrency_sets_the_workers(echoes):
    assert len({process.pid for process in echoes.processes}) == 1


def test_metadata_that_does_not_pickle_is_left_out(echoes):
    assert list(echoes.metadata) == ["render_fps", "shares_process", "autoreset_mode"]


def test_envs_in_one_worker_share_no_argument():
    class Grabbing(Counter):
        def step(self, action):
            action += 1
            return super().step(int(action[0]))

        def grab(self, items):
            self.kept.append(0)
            return items.pop(), len(self.kept)

    with closing(AsyncVectorEnv([Grabbing] * 2, num_workers=1)) as envs:
        assert len({process.pid for process in envs.processes}) == 1
        envs.set_attr("kept", ([],) * 2)
        assert envs.call("grab", [1, 2]) == ((2, 1), (2, 1))
        assert envs.step([np.array([1])] * 2)[1].tolist() == [2, 2]


def boxes(*shapes):
    return [partial(Scripted, spaces.Box(0, 1 + row, one, int)) for row, one in enumerate(shapes)]


@pytest.mark.slow
def test_observation_modes():
    given = spaces.Box(0, 5, (2, 3), int), spaces.Box(0, 5, (3,), int)
    for mode in "different", given:
        ours, theirs = (
            kind(boxes((3,), (3,)), observation_mode=mode)
            for kind in (AsyncVectorEnv, gymnasium.vector.SyncVectorEnv)
        )
        assert ours.observation_space == theirs.observation_space
        assert ours.single_observation_space == theirs.single_observation_space
        assert ours.reset()[0] in ours.observation_space
        ours.close()


@pytest.mark.parametrize(
    ("env_fns", "options", "kind", "complaint"),
    [
        (boxes((3,), (3,)), {}, RuntimeError, "observation_mode='different'"),
        (boxes((3,), (4,)), {"observation_mode": "different"}, RuntimeError, "shape or dtype"),
        (boxes((3,), (3, 3)), {}, RuntimeError, "cannot join"),
        ([Awkward, partial(Awkward, spaces.Discrete(2))], {}, RuntimeError, "action space"),
        ([partial(Faulty, "raise", "build")], {}, KeyError, "on purpose"),
        ([Counter], {"observation_mode": "other"}, ValueError, "'same', 'different'"),
        ([Counter], {"observation_mode": (1, 2)}, TypeError, "two spaces"),
        ([Counter], {"context": "teleport"}, ValueError, "teleport"),
        ([Counter], {"max_concurrency": 0}, ValueError, "max_concurrency"),
        ([Counter], {"worker": print}, gym3lite.NotSupportedError, "wrapper"),
        (Counter, {}, TypeError, "list of functions"),
    ],
)
@pytest.mark.slow
def test_refusals(env_fns, options, kind, complaint):
    with pytest.raises(kind, match=complaint):
        AsyncVectorEnv(env_fns, **options)


def test_calls_out_of_order_and_other_mistakes_lose_nothing():
    envs = AsyncVectorEnv([Counter] * 2)
    for wait in envs.reset_wait, envs.step_wait, envs.call_wait:
        with pytest.raises(NoAsyncCallError):
            wait()
    envs.reset_async(seed=0)
    for begin in envs.reset, envs.render, envs.get_state, partial(envs.step, [1, 1]):
        with pytest.raises(AlreadyPendingCallError) as caught:
            begin()
        assert caught.value.name == "reset"
    envs.reset_wait()
    for call, kind in [
        (lambda: envs.step([1]), ValueError),
        (lambda: envs.get_attr("nothing"), AttributeError),
        (lambda: envs.call("add", 1, "2"), TypeError),
        (lambda: envs.call("reset"), ValueError),
        (lambda: envs.reset(seed=[1]), ValueError),
        (lambda: envs.reset(options={"reset_mask": np.zeros(2, bool)}), ValueError),
    ]:
        with pytest.raises(kind):
            call()
    assert envs.step([1, 2])[0][:, :2].tolist() == [[1, 1], [1, 2]]
    envs.step_async([1, 1])
    with pytest.warns(UserWarning, match="`step` call was pending"):
        envs.close()
    with pytest.raises(ClosedEnvironmentError):
        envs.reset()


@pytest.mark.parametrize("force", ["fast_steps", slow("messages"), slow("only_fast_steps")])
def test_each_wait_times_out_and_later_results_are_not_stale(force, monkeypatch):
    class Gated(Counter):
        def gate(self):
            while not Path("open").exists():
                time.sleep(0.01)

        def step(self, action):
            self.gate()
            return super().step(action)

    getattr(protocols, force)(monkeypatch)
    with closing(AsyncVectorEnv([Gated] * 2)) as envs:
        envs.reset()
        for begin, wait in [
            (partial(envs.step_async, np.array([1, 1])), envs.step_wait),
            (partial(envs.call_async, "gate"), envs.call_wait),
            (envs.reset_async, envs.reset_wait),
            (partial(envs.step_async, np.array([2, 2])), envs.step_wait),
        ]:
            with within(0.1), pytest.raises(multiprocessing.TimeoutError):
                begin()
                wait(timeout=0.1)
        Path("open").touch()
        envs.step_async(np.array([4, 4]))
        assert envs.step_wait(timeout=60)[0][:, :2].tolist() == [[2, 7]] * 2


@pytest.mark.parametrize(("fault", "kind"), [("raise", KeyError), ("sigkill", EOFError)])
@pytest.mark.slow
def test_a_failure_has_the_originals_type_and_ours(fault, kind):
    envs = AsyncVectorEnv([Faulty, partial(Faulty, fault, "step")])
    envs.reset()
    for _ in range(2):
        with pytest.raises(kind, match=r"^env 1 ") as caught:
            envs.step([0, 0])
        assert isinstance(caught.value, gym3lite.SubprocError)
    envs.close()
    assert not any(process.is_alive() for process in envs.processes)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.slow
def test_a_restart_is_a_truncation(mode):
    with closing(AsyncVectorEnv([Counter] * 2, autoreset_mode=mode, max_restarts=1)) as envs:
        envs.reset()
        (worker,) = envs.processes[1:]
        worker.kill()
        worker.join()
        _, rewards, _, truncated, infos = envs.step([3, 3])
        assert (rewards.tolist(), truncated.tolist()) == ([3, 0], [False, True])
        assert KILLED in infos.get("final_info", infos)["restarted"][1]
        assert envs.processes[1].is_alive()


def test_a_subclass_and_dropping_it():
    class Negated(AsyncVectorEnv[np.ndarray, np.ndarray]):
        def step_wait(self, timeout=None):
            ob, rewards, *rest = super().step_wait(timeout)
            return ob, -rewards, *rest

    envs = Negated([Faulty] * 2)
    assert isinstance(envs, gymnasium.vector.AsyncVectorEnv)
    assert envs.step([1, 2])[1].tolist() == [-1, -2]
    del envs
    assert count_closed() == 2


class Seeding(Unknown):
    """Keeps its randomness in numpy's global generator."""

    def __init__(self):
        super().__init__()
        with open("builds", "a") as file:
            file.write("x")

    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed=seed)

    def step(self, action):
        return super().step(action)[0], np.random.rand(), False, False, {}


@pytest.mark.slow
def test_an_unknown_env_gets_its_own_process_and_one_hint(caplog):
    with closing(AsyncVectorEnv([Seeding] * 5)) as envs:
        envs.reset(seed=0)
        expected = [np.random.RandomState(seed).rand() for seed in range(5)]
        assert envs.step([0] * 5)[1].tolist() == expected
        assert envs.call("pid") == tuple(process.pid for process in envs.processes)
    assert Path("builds").read_text() == "xxxxx"
    assert ["num_workers=2" in record.message for record in caplog.records] == [True]


def ending_on_none():
    return Scripted(spaces.Box(0, 1, (2,)), {"ob": None, "done": True}.copy)


def test_a_last_observation_of_none_passes_in_same_step_mode():
    with closing(AsyncVectorEnv([ending_on_none] * 2, autoreset_mode="SameStep")) as envs:
        envs.reset()
        obs, _, terminated, _, infos = envs.step([0, 0])
    assert obs in envs.observation_space and terminated.all()
    assert (infos["final_obs"].tolist(), infos["_final_obs"].all()) == ([None, None], True)
    with closing(AsyncVectorEnv([ending_on_none])) as envs:
        envs.reset()
        with pytest.raises(gym3lite.SubprocError, match="ob is not an array"):
            envs.step([0])


@pytest.mark.parametrize("mode", AutoresetMode)
def test_it_goes_into_from_gym_vector_env_under_a_wrapper(mode):
    envs = gymnasium.vector.VectorWrapper(AsyncVectorEnv([Counter] * 2, autoreset_mode=mode))
    with gym3lite.FromGymVectorEnv(envs, seed=0) as ours:
        with gym3lite.vectorize_gym(2, Counter, seed=0, use_subproc=False) as expected:
            for step_shown, wanted in zip(
                *(play(env, [[1, 2]] * 7) for env in (ours, expected)), strict=True
            ):
                assert_same(step_shown[:3], wanted[:3])
