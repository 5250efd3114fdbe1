"""In every front end, envs share a process only if that is known or declared to be safe."""

import os
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from envs import Counter, Unknown
from helpers import CARTPOLE, assert_same, play

import gym3lite
from gym3lite import vectorize_gym

pytestmark = pytest.mark.usefixtures("no_leaks", "two_cores")


class CountsInItsClass(Unknown):
    built = 0

    def __init__(self):
        super().__init__(length=1)
        type(self).built += 1
        self.number = type(self).built

    def step(self, action):
        ob, _, *rest = super().step(action)
        return ob, self.number, *rest


def lockstep_rewards():
    with vectorize_gym(4, CountsInItsClass) as env:
        return play(env, [[0] * 4])[1][0]


def pool_rewards():
    with gym3lite.EnvPool(4, CountsInItsClass) as pool:
        pool.send([0] * 4, pool.recv()[0])
        return pool.recv()[1]


def manager_rewards():
    with gym3lite.EnvManager(4, CountsInItsClass) as manager:
        return [step.reward for step in manager.step(dict.fromkeys(range(4), 0)).values()]


def collector_rewards():
    with gym3lite.Collector(4, CountsInItsClass) as collector:
        return collector.collect(lambda ob, first: [0] * len(first), 1).rew[0]


def evaluation_returns():
    return gym3lite.evaluate(lambda ob, first: [0] * 4, CountsInItsClass, seeds=range(4)).returns


def drop_in_rewards():
    with closing(gym3lite.AsyncVectorEnv([CountsInItsClass] * 4)) as envs:
        return envs.step(np.zeros(4, int))[1]


@pytest.mark.parametrize(
    "run",
    [
        lockstep_rewards,
        pool_rewards,
        manager_rewards,
        collector_rewards,
        evaluation_returns,
        drop_in_rewards,
    ],
)
def test_an_unknown_env_sees_no_other(run):
    assert list(run()) == [1, 1, 1, 1]


def test_an_env_that_seeds_numpy_keeps_its_own_stream():
    class Seeding(Unknown):
        def reset(self, *, seed=None, options=None):
            np.random.seed(seed)
            return super().reset(seed=seed)

        def step(self, action):
            return super().step(np.random.randint(1000))

    with vectorize_gym(4, Seeding, seed=0) as env:
        rewards = play(env, [[0] * 4])[1][0]
    assert rewards.tolist() == [np.random.RandomState(seed).randint(1000) for seed in range(4)]


RUNNING_MEAN = np.zeros(4, np.float32)


def with_global_running_mean():
    env = gymnasium.make(**CARTPOLE)
    return gymnasium.wrappers.TransformObservation(
        env, lambda ob: np.add(0.9 * RUNNING_MEAN, ob, out=RUNNING_MEAN), env.observation_space
    )


def test_a_transform_with_a_users_function_is_unknown():
    with closing(gym3lite.AsyncVectorEnv([with_global_running_mean] * 4)) as envs:
        found = envs.reset(seed=0)[0]
    assert_same(found, np.stack([gymnasium.make(**CARTPOLE).reset(seed=i)[0] for i in range(4)]))


class Loner(Unknown):
    metadata = {"shares_process": False}  # noqa: RUF012


def pids(env):
    return env.call_on_envs([lambda env: os.getpid()] * env.num)


@pytest.mark.parametrize(
    ("env_fn", "options", "processes", "hints"),
    [
        (partial(gymnasium.make, **CARTPOLE), {}, 2, 0),
        (Counter, {}, 2, 0),
        (Unknown, {"num_workers": 1}, 1, 0),
        (Loner, {}, 3, 0),
        (Unknown, {}, 3, 1),
    ],
)
def test_processes_and_the_hint(env_fn, options, processes, hints, caplog):
    with vectorize_gym(3, env_fn, **options) as env:
        assert len(set(pids(env))) == processes
    assert len(caplog.messages) == hints
    assert all("because Unknown " in text and "gym3lite check" in text for text in caplog.messages)


def test_a_warning_if_num_workers_overrules_a_declaration():
    with pytest.warns(UserWarning, match="Loner needs a process to itself.*num_workers=2"):
        vectorize_gym(2, Loner, num_workers=1).close()


@pytest.mark.parametrize("pad", [False, True])
def test_in_a_mix_an_unknown_env_is_alone_and_is_built_once(pad):
    def unknown(row):
        Path(f"built-{row}").touch(exist_ok=False)
        return Unknown()

    env_fns = [partial(unknown, row) if row in (1, 2, 7) else Counter for row in range(8)]
    with vectorize_gym(8, env_fns, seed=0, pad=pad) as env:
        found, shown = pids(env), play(env, [range(8)])
    assert [found.count(found[row]) for row in (1, 2, 7)] == [1, 1, 1]
    assert len(set(found)) < 8
    with vectorize_gym(8, Unknown, seed=0, use_subproc=False) as reference:
        assert_same(shown, play(reference, [range(8)]))


def test_safe_envs_behind_an_unknown_one_still_share():
    with vectorize_gym(8, [Unknown] + [Counter] * 7) as env:
        assert len(set(pids(env))) == 3


@pytest.mark.parametrize("env_kwargs", [None, [{"length": 1 + seed % 2} for seed in range(8)]])
def test_evaluate_starts_few_processes_for_unknown_envs(env_kwargs, caplog, monkeypatch):
    monkeypatch.setattr(gym3lite.evaluation, "_ROWS_PER_WORKER", 3)
    sizes = set()

    def policy(ob, first):
        sizes.add(len(ob))
        return [1] * len(ob)

    result = gym3lite.evaluate(policy, Unknown, env_kwargs, seeds=range(8))
    assert result.lengths.tolist() == ([1, 2] * 4 if env_kwargs else [5] * 8)
    assert sizes == {3}
    (hint,) = caplog.messages
    assert "because Unknown " in hint


def test_an_unknown_env_cannot_replace_one_that_shares():
    with vectorize_gym(4, Counter) as env:
        with pytest.raises(ValueError, match=r"Unknown is not known.*num_workers=4"):
            env.replace(0, Unknown)
        assert env.row_names == ["Counter"] * 4


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}])
def test_a_replacement_is_not_built_beside_an_unknown_env(options):
    def note_process():
        Path(f"built-in-{os.getpid()}").touch()
        return Unknown()

    with vectorize_gym(1, Unknown, seed=0, **options) as env:
        env.replace(0, note_process)
        marker = Path(f"built-in-{pids(env)[0]}")
        assert not marker.exists()
        env.reset()
        assert marker.exists()
