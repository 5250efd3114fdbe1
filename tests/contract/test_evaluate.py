"""`evaluate` gives what a plain loop over fresh envs gives."""

import contextlib
import os
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from envs import SIGKILL, Counter, Faulty, Logged, Tally, count_closed, make_retro
from helpers import (
    CARTPOLE,
    KILLED,
    assert_same,
    before_call,
    needs,
    python_environment,
    run_script,
    slow,
)

import gym3lite
from gym3lite import Evaluation, SubprocError, evaluate

pytestmark = pytest.mark.usefixtures("no_leaks")
HERE = {"use_subproc": False}


def lean(ob, first):
    return (ob[:, 2] > 0).astype(int)


def ones(ob, first):
    return np.ones(len(first), int)


def plain_loop(policy, makers, seeds):
    returns, lengths, infos = [], [], []
    for make, seed in zip(makers, seeds, strict=True):
        env, rewards, over = make(), [], False
        ob, _ = env.reset(seed=seed)
        while not over:
            ob, rew, terminated, truncated, info = env.step(policy(ob[None], [not rewards])[0])
            over, rewards = terminated or truncated, [*rewards, rew]
        returns.append(sum(map(np.float64, rewards)))
        lengths.append(len(rewards))
        infos.append(info)
    return np.array(returns), np.array(lengths), infos


def cartpole():
    return gymnasium.make("CartPole-v1")


def normalised():
    wrappers = gymnasium.wrappers
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(cartpole()))


@pytest.mark.parametrize("make", [cartpole, normalised])
@pytest.mark.parametrize(
    ("num", "options"), [(1, HERE), (4, HERE), (13, HERE), slow(None, {}), slow(3, {})], ids=str
)
def test_the_result_does_not_depend_on_num(make, num, options):
    seeds = [5, 0, 5, *range(20, 27)]
    found = evaluate(lean, make, seeds=seeds, num=num, **options)
    assert_same(found[:3], plain_loop(lean, [make] * 10, seeds))
    assert found.names == ["CartPole-v1"] * 10 and len(set(found.lengths)) > 4


@pytest.mark.slow
def test_every_way_of_stepping(protocol):
    found = evaluate(lean, cartpole, seeds=range(9), num=4)
    assert_same(found[:3], plain_loop(lean, [cartpole] * 9, range(9)))


def test_an_env_fn_may_return_an_env():
    found = evaluate(lean, lambda: gym3lite.FromGymEnv(cartpole()), seeds=range(5), num=2, **HERE)
    assert_same(found[:3], plain_loop(lean, [cartpole] * 5, range(5)))


def test_envs_get_one_reset_for_each_seed_and_no_idle_step():
    envs = []

    def make(length):
        envs.append(Logged(length=length))
        return envs[-1]

    found = evaluate(ones, make, [{"length": 1}, {"length": 3}], seeds=[7, 8], num=3, **HERE)
    assert [env.log for env in envs] == [
        [("reset", 7, None), ("step", 1)],
        [("reset", 8, None), *[("step", 1)] * 3],
        [],
    ]
    assert [info["steps"] for info in found.infos] == [1, 3]


def test_rows_keep_their_places():
    seen = []

    def policy(ob, first):
        seen.append((ob[:, 0].tolist(), first.tolist()))
        return ones(ob, first)

    evaluate(policy, Counter, {"length": 2}, seeds=range(3), num=2, **HERE)
    assert seen == [
        ([0, 0], [True, True]),
        ([1, 1], [False, False]),
        ([0, 2], [True, False]),
        ([1, 2], [False, False]),
    ]


@pytest.mark.parametrize(("num", "options"), [(1, HERE), (9, HERE), slow(4, {})], ids=str)
def test_unlike_tasks(num, options):
    ids = ["CartPole-v1"] * 4 + ["MountainCar-v0", "Acrobot-v1"] * 2
    kwargs = [{"id": one, "max_episode_steps": 30} for one in ids]

    def last_choice(ob, first, ac_mask):
        assert ob.shape == (num, 6)
        return ac_mask.sum(1) - 1

    found = evaluate(last_choice, None, kwargs, seeds=range(8), num=num, pad=True, **options)
    makers = [lambda own=own: gymnasium.make(**own) for own in kwargs]
    expected = plain_loop(lambda ob, first: [1 if ob.shape[1] == 4 else 2], makers, range(8))
    assert_same(found, (*expected, ids))


def test_tasks_that_do_not_fit_are_refused_before_any_is_played():
    kwargs = [CARTPOLE, CARTPOLE, {"id": "Acrobot-v1"}]
    with pytest.raises(ValueError, match=r"env 2 has R\[6\].*pad=True"):
        evaluate(pytest.fail, None, kwargs, seeds=range(3), num=1, **HERE)


def test_the_table():
    result = Evaluation(
        np.array([1.0, 200, 3]), np.array([1, 2, 4]), [{}] * 3, ["a", "Longer", "a"]
    )
    assert str(result).splitlines() == [
        "Task    Episodes  Mean return  Standard error  Mean length",
        "a              2         2.00            1.00          2.5",
        "Longer         1       200.00               -          2.0",
    ]


def test_names_and_vector_rewards():
    class Two(Counter):
        reward_space = gymnasium.spaces.Box(0, 9, (2,))

        def step(self, action):
            ob, rew, *rest = super().step(action)
            return ob, np.array([rew, 2.0]), *rest

    found = evaluate(ones, Two, seeds=[0, 1], row_names=["x", "y"], **HERE)
    assert (found.returns.tolist(), found.names) == ([[5, 10]] * 2, ["x", "y"])
    assert "5.00, 10.00" in str(found)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"seeds": 10}, r"as range\(100\) does"),
        ({"seeds": []}, "empty"),
        ({"seeds": [0, None]}, "a seed must be an int"),
        ({"num": 0}, "num must be"),
        ({"env_kwargs": [{}] * 3}, "env_kwargs must be a list of 2"),
        ({"row_names": ["a"]}, "row_names must be a list of 2"),
        ({"policy": None}, "policy must be a function"),
        ({"policy": lambda ob, first: [0] * 3}, "has shape"),
        ({"env_fn": Tally}, "not implement reset"),
    ],
)
def test_bad_arguments(changes, complaint):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=complaint):
        evaluate(**{"policy": ones, "env_fn": Counter, "seeds": [0, 1], **HERE, **changes})


def test_a_policys_exception_passes_and_the_envs_are_closed():
    with pytest.raises(ZeroDivisionError):
        evaluate(lambda ob, first: 1 / 0, Faulty, seeds=range(5), num=2)
    assert count_closed() == 2


class Fragile(Counter):
    """Dies in the episode with seed 4: once, or always."""

    def __init__(self, always=False):
        super().__init__()
        self.always = always

    def step(self, action):
        if (
            self.np_random_seed == 4
            and self.steps == 2
            and (self.always or not Path("died").exists())
        ):
            Path("died").touch()
            os.kill(os.getpid(), SIGKILL)
        return super().step(action)


@pytest.mark.slow
def test_an_error_names_the_task_and_the_seed():
    with pytest.raises(SubprocError, match=r"died .*\[Fragile with seed 4\]"):
        evaluate(ones, Fragile, {"always": True}, seeds=range(9), num=4, max_restarts=1)


@pytest.mark.slow
def test_after_a_restart_the_lost_episodes_are_played_from_their_start():
    found = evaluate(ones, Fragile, seeds=range(9), num=4, max_restarts=1)
    assert Path("died").exists()
    assert_same(found[:3], plain_loop(ones, [Counter] * 9, range(9)))


@pytest.mark.slow
def test_a_progress_bar_shows_only_on_a_terminal():
    code = """
        import gym3lite
        gym3lite.evaluate(lambda ob, first: [0], None, {"id": "CartPole-v1"}, seeds=range(7), num=1)
    """
    assert run_script(code)[1] == ""
    ours, theirs = os.openpty()
    try:
        run_script(
            code,
            stderr=theirs,
            env={**python_environment(), "TQDM_NCOLS": "80", "TQDM_NROWS": "24"},
        )
        assert "/7" in os.read(ours, 9999).decode()
    finally:
        os.close(ours)
        os.close(theirs)


@needs("stable_retro")
def test_rows_go_from_one_retro_level_to_another():
    def level(steps):
        return gymnasium.wrappers.TimeLimit(make_retro(), steps)

    kwargs = [{"steps": steps} for steps in (2, 2, 3, 4, 5)]
    found = evaluate(lambda ob, first: np.zeros((3, 12), bool), level, kwargs, seeds=[0] * 5, num=3)
    assert found.lengths.tolist() == [2, 2, 3, 4, 5]


class Record:
    seed = None


class Recording(Counter):
    def __init__(self):
        super().__init__()
        self.record = Record()

    def reset(self, *, seed=None, options=None):
        self.record.seed = seed
        return super().reset(seed=seed)

    def step(self, action):
        return *super().step(action)[:4], {"record": self.record}


def test_a_reset_does_not_change_the_last_info():
    found = evaluate(ones, Recording, seeds=range(3), num=1, **HERE)
    assert [info["record"].seed for info in found.infos] == [0, 1, 2]


@pytest.mark.parametrize("max_restarts", [0, 1])
def test_a_worker_that_dies_before_its_first_episode(max_restarts, monkeypatch):
    def kill():
        os.kill(int(Path("pid").read_text()), SIGKILL)

    def make():
        Path("pid").write_text(str(os.getpid()))
        return Counter()

    before_call(monkeypatch, gym3lite.evaluation._EvaluationBatch, "_install", kill)
    died = pytest.raises(gym3lite.SubprocError, match=f"^env 0 died .*{KILLED}$")
    with contextlib.nullcontext() if max_restarts else died:
        result = gym3lite.evaluate(
            lambda ob, first: [1], make, seeds=range(2), num=1, max_restarts=max_restarts
        )
        assert result.returns.tolist() == [5, 5]
