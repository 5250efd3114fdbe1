"""`replace` swaps a row's env when its episode ends."""

import os
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from envs import SIGKILL, Counter, Faulty, Logged, Tally, count_closed, make_retro
from gymnasium import spaces
from helpers import (
    CARTPOLE,
    assert_same,
    before_call,
    ctrl_c,
    needs,
    play,
    step,
)

import gym3lite
from gym3lite import NotSupportedError, SubprocError, vectorize_gym
from gym3lite._engine.lockstep import CurriculumBatch

pytestmark = pytest.mark.usefixtures("no_leaks")
HERE = {"use_subproc": False}


class Old(Logged):
    def __init__(self):
        super().__init__(length=3)

    def close(self):
        Path("log").write_text(" ".join(call[0] for call in self.log))


class Small(Faulty):
    """Observes two of Counter's three numbers, with 100 added to the steps."""

    observation_space, action_space = spaces.Box(-9, 999, (2,), np.float64), spaces.Discrete(4)

    def reset(self, **kwargs):
        ob, _ = super().reset(**kwargs)
        return np.add(ob[::2], (100, 0)), {"small": True}

    def step(self, action):
        ob, *rest = super().step(action)
        return np.add(ob[::2], (100, 0)), *rest


def as_env(env_fn):
    return lambda: gym3lite.FromGymEnv(env_fn())


def trace(env, steps):
    """For row 1: the first entry that it shows, its name and its number of actions."""
    seen = []
    for _ in range(steps):
        env.act([1] * env.num)
        names, mask = env.row_names, env.ac_mask  # they wait for the step themselves
        seen.append((env.observe()[1][1, 0], names[1], mask[1].sum()))
    return seen


OLD, SMALL = ("Old", 10), ("Small", 4)
SWAP = [(1, *OLD), (2, *OLD), (100, *SMALL), (101, *SMALL)]


@pytest.mark.parametrize("old", [Old, as_env(Old)], ids=["single", "Env"])
@pytest.mark.parametrize("new", [Small, as_env(Small)], ids=["single", "Env"])
def test_the_swap_is_an_ordinary_end_of_an_episode(old, new):
    with vectorize_gym(2, [Counter, old], seed=0, pad=True, **HERE) as env:
        env.replace(1, new)
        assert trace(env, 3) == SWAP[:3]
        env.call_on_envs([None] * 2)  # after which an Env's rows are read again
        rew, ob, first = env.observe()
        info = env.get_info()[1]
        assert (rew[1], first[1], ob[1, 2]) == (1, True, 0)
        assert info["final_ob"][:2].tolist() == [3, 3] and info["truncated"]
        assert (info["steps"], info["reset_info"]) == (3, {"small": True})
        assert env.ob_mask.tolist() == [[True] * 3, [True, True, False]]
        assert Path("log").read_text() == "reset step step step" + " reset" * (old is not Old)
        assert [one[0] for one in trace(env, 5)] == [101, 102, 103, 104, 100]
    assert count_closed() == 1


@pytest.mark.slow
def test_in_workers_the_other_rows_do_not_notice(protocol):
    with (
        vectorize_gym(4, Old, seed=0, pad=True, num_workers=2) as env,
        vectorize_gym(4, Old, seed=0, **HERE) as reference,
    ):
        env.replace(1, Small)
        assert trace(env, 4) == SWAP
        play(reference, [[1] * 4] * 4)
        for _ in range(5):
            assert_same(step(env)[1][[0, 2, 3]], step(reference)[1][[0, 2, 3]])


def test_through_wrappers_and_a_concat_env():
    members = [gym3lite.FromGymEnv(Counter()), vectorize_gym(1, Old, pad=True, seed=0, **HERE)]
    inner = gym3lite.AsynchronousWrapper(gym3lite.ConcatEnv(members))
    with gym3lite.TrajectoryRecorderWrapper(inner, "out") as env:
        env.replace(1, Small, {"length": 2})
        assert trace(env, 5)[:4] == SWAP
        with pytest.raises(NotSupportedError, match="build the envs with vectorize_gym"):
            env.replace(0, Small)
    episodes = [np.load(path, allow_pickle=True) for path in sorted(Path("out").iterdir())]
    assert [(one["name"], len(one["act"])) for one in episodes if one["row"]] == [
        ("Old", 3),
        ("Small", 2),
    ]


def test_with_deferred_resets_the_swap_is_the_reset():
    with vectorize_gym(2, Old, seed=0, pad=True, **HERE) as env:
        env.defer_resets()
        env.replace(1, Small, {"length": 1})
        ended, began = (101, *SMALL), (100, *SMALL)
        assert trace(env, 6) == [*SWAP[:2], (3, *OLD), began, ended, began]


def test_a_reset_ends_the_episode_too():
    with vectorize_gym(2, Old, seed=0, pad=True, **HERE) as env:
        env.replace(1, Small, name="next")
        env.reset(mask=[True, False])
        assert env.row_names == ["Old", "Old"]
        env.reset(seed=5, options={"start": 2})
        assert env.observe()[1][1].tolist() == [102, np.random.default_rng(6).random(), 0]
        assert env.row_names == ["Old", "next"]


def test_an_env_that_has_not_begun_goes_at_once():
    with vectorize_gym(2, Old, pad=True, **HERE) as env:
        env.replace(1, Small)
        assert env.row_names == ["Old", "Small"] and Path("log").read_text() == ""
        assert env.awaits_first_reset and env.observe()[1][1, 0] == 100


def test_only_the_latest_counts_and_all_are_closed():
    with vectorize_gym(2, Old, seed=0, pad=True, **HERE) as env:
        env.replace(1, Faulty)
        env.replace(1, Small)
        assert count_closed() == 1 and trace(env, 4) == SWAP
        env.replace(0, Faulty)
    assert count_closed() == 3


def draws(seed, **options):
    """Each new env's first, from the generator that its seed sets."""
    with vectorize_gym(2, Counter, {"length": 1}, seed=seed, **options) as env:
        found = [*env.observe()[1][:, 2]]
        for _ in range(3):
            for row in 0, 1:
                env.replace(row, Counter, {"length": 1})
            found += [*step(env)[1][:, 2]]
        return found


def test_seeds_are_distinct_and_reproducible():
    first = draws(0, **HERE)
    assert len(set(first)) == 8 and first == draws(0, num_workers=2)
    assert not set(first) & set(draws(2, **HERE) + draws(None, **HERE))


def with_spaces(**changes):
    return type("Changed", (Faulty,), changes)


@pytest.mark.parametrize(
    ("env_fn", "pad", "complaint"),
    [
        (Small, False, r"Small cannot replace env 1: .*R\[2\].*pad=True"),
        (with_spaces(action_space=spaces.Discrete(11)), True, "ac would have to be D11"),
        (with_spaces(action_space=spaces.Box(0, 1, ())), True, "cannot join ac"),
        (with_spaces(observation_space=spaces.Box(0, 1, (4,))), True, r"R\[4\].*batch has R\[3\]"),
        (with_spaces(reward_space=spaces.Box(0, 1, (2,))), True, "rewards have shape"),
    ],
)
def test_an_env_that_does_not_fit_is_refused_and_closed(env_fn, pad, complaint):
    with vectorize_gym(2, Old, seed=0, pad=pad, **HERE) as env:
        env.replace(1, Counter)
        with pytest.raises(ValueError, match=complaint):
            env.replace(1, env_fn)
        assert count_closed() == 1
        assert [name for _, name, _ in trace(env, 3)] == ["Old", "Old", "Counter"]


def test_wider_real_bounds_are_refused():
    with vectorize_gym(2, Small, pad=True, **HERE) as env:
        wider = with_spaces(
            observation_space=spaces.Box(0, 1000, (2,), np.float64), action_space=spaces.Discrete(2)
        )
        with pytest.raises(ValueError, match=r"ob would have to be .* to 1000"):
            env.replace(0, wider)
        env.replace(1, Small)
        assert env.row_names == ["Small", "Small"]


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ((2, Counter), "row must be from 0 to 1"),
        ((0, "CartPole-v1"), "must be callable"),
        ((0, None, {"id": "Nothing-v0"}), "unknown env id"),
        ((0, Tally, {"num": 2}), "env"),
    ],
)
def test_bad_arguments(args, complaint):
    with vectorize_gym(2, None, CARTPOLE, **HERE) as env:
        with pytest.raises((TypeError, ValueError), match=complaint):
            env.replace(*args)
        assert not step(env)[2].any()


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_a_constructor_that_raises_leaves_the_batch_working(workers):
    with vectorize_gym(2, Old, seed=0, num_workers=workers) as env:
        with pytest.raises(SubprocError, match=r"^env 1 raised in .*constructor.*on purpose"):
            env.replace(1, Faulty, {"fault": "raise", "when": "build"})
        assert trace(env, 3)[-1] == (0, *OLD)


@pytest.mark.parametrize("steps", [1, 4], ids=["before the swap", "after it"])
@pytest.mark.slow
def test_a_restart_builds_the_new_task(steps, caplog):
    with vectorize_gym(2, Old, seed=0, pad=True, num_workers=2, max_restarts=1) as env:
        env.replace(1, Small)
        name = trace(env, steps)[-1][1]
        os.kill(env.callmethod("pid")[1], SIGKILL)
        assert trace(env, 2) == SWAP[2:]
    assert f"[{name}]" in caplog.text


@pytest.mark.slow
def test_an_error_of_the_new_env_has_its_name():
    with vectorize_gym(2, Old, seed=0, pad=True, num_workers=1) as env:
        env.replace(1, Small, {"fault": "segfault", "when": "step"})
        with pytest.raises(SubprocError, match=r"^env 1 died .*\[Small\]"):
            for _ in range(4):
                step(env)


def test_after_a_ctrl_c_nothing_is_replaced(monkeypatch):
    with vectorize_gym(2, Old, seed=0, pad=True, **HERE) as env:
        before_call(monkeypatch, CurriculumBatch, "_check_fits", ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            env.replace(1, Small)
        assert trace(env, 3)[-1] == (0, *OLD)
        env.replace(1, Small)
        assert count_closed() == 1 and trace(env, 4) == SWAP


class Lonely(Faulty):
    metadata = {"shares_process": False}  # noqa: RUF012


@pytest.mark.slow
def test_an_env_that_needs_a_process_cannot_join_a_shared_one():
    with vectorize_gym(2, Old, num_workers=1) as env:
        with pytest.raises(ValueError, match=r"not known to be able to share.*num_workers=2"):
            env.replace(1, Lonely)
        assert count_closed() == 1


@needs("stable_retro")
def test_retro_replaces_retro():
    def level(steps):
        return gymnasium.wrappers.TimeLimit(make_retro(), steps)

    with vectorize_gym(2, level, {"steps": 2}, seed=0) as env:
        with pytest.raises(ValueError, match="cannot replace env 0"):
            env.replace(0, None, CARTPOLE)
        env.replace(0, level, {"steps": 3}, name="longer")
        shown = play(env, [np.zeros((2, 12), bool)] * 5)
        assert [time for time, (_, _, first, _) in enumerate(shown) if first[0]] == [0, 2, 5]
        assert env.row_names == ["longer", "Airstriker-Genesis-v0"]


def test_an_adapters_first_reset_makes_the_swap():
    batch = vectorize_gym(2, Old, seed=0, pad=True, **HERE)
    env = gym3lite.ToGymVectorEnv(gym3lite.ConcatEnv([gym3lite.Wrapper(batch)]))
    env.env.replace(1, Small)
    assert env.reset()[0][:, ::2].tolist() == [[0, np.random.default_rng(0).random()], [100, 0]]
    env.close()


@pytest.mark.slow
def test_a_constructor_that_crashes_costs_one_restart():
    with vectorize_gym(2, Old, seed=0, num_workers=1, max_restarts=1) as env:
        with pytest.raises(SubprocError, match=r"^env 1 died in the constructor of its replace"):
            env.replace(1, Faulty, {"fault": "sigkill", "when": "build"})
        assert trace(env, 2) == [(0, *OLD), (1, *OLD)]


@pytest.mark.slow
def test_an_error_in_closing_is_the_old_envs():
    with vectorize_gym(1, Faulty, {"fault": "raise", "when": "close", "length": 1}, seed=0) as env:
        env.replace(0, Counter)
        with pytest.raises(SubprocError, match=r"closing the env that is replaced.*\[Faulty\]"):
            step(env)
