"""`evaluate` gives what a plain loop over fresh envs gives."""

import contextlib
import os
import time
from functools import partial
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
from gym3lite._engine.evaluation_batch import EvaluationBatch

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
        ({"options": [{}]}, "options must be a list of 2"),
        ({"chunk": 2}, r"policy's action has shape \(2,\), expected \(2, 2\)"),
        ({"chunk": 0}, "chunk must be at least 1"),
        ({"num": 2, "batch_size": 3}, "batch_size must be from 1 to 2"),
        ({"env_fn": lambda: gym3lite.vectorize_gym(2, Counter, **HERE)}, "is a batch"),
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

    before_call(monkeypatch, EvaluationBatch, "_begin", kill)
    died = pytest.raises(gym3lite.SubprocError, match=f"^env 0 died .*{KILLED}")
    with contextlib.nullcontext() if max_restarts else died:
        result = gym3lite.evaluate(
            lambda ob, first: [1], make, seeds=range(2), num=1, max_restarts=max_restarts
        )
        assert result.returns.tolist() == [5, 5]


@pytest.mark.parametrize(
    ("num", "batch_size", "options"),
    [
        (5, 2, HERE),
        (3, 3, HERE),
        slow(6, 1, {}),
        slow(None, 4, {}),
        slow(4, 2, {"recycle_after": 1}),
    ],
    ids=str,
)
def test_the_result_does_not_depend_on_batch_size(num, batch_size, options):
    def with_memory(ob, first, rows, memory):
        """It acts on the observation of the step before."""
        assert 0 < len(rows) == len(set(rows)) <= batch_size
        earlier = [ob[at] if first[at] else memory[row] for at, row in enumerate(rows)]
        memory.update(zip(rows, ob, strict=True))
        return lean(np.array(earlier), first)

    memory = {}
    alone = partial(with_memory, rows=[0], memory=memory)
    found = evaluate(
        with_memory, cartpole, seeds=range(9), num=num, batch_size=batch_size, **options
    )
    assert_same(found[:3], plain_loop(alone, [cartpole] * 9, range(9)))


@pytest.mark.slow
def test_with_batch_size_a_slow_reset_holds_up_no_other_env():
    class Waiting(Counter):
        def reset(self, *, seed=None, options=None):
            while seed == 0 and not Path("go").exists():
                time.sleep(0.01)
            return super().reset(seed=seed)

    def policy(ob, first, memory):
        memory["steps"] = memory.get("steps", 0) + 1
        if memory["steps"] == 15:
            Path("go").touch()
        return [1]

    found = evaluate(
        policy, Waiting, seeds=range(4), num=2, num_workers=2, batch_size=1, timeout=30
    )
    assert found.lengths.tolist() == [5] * 4


@pytest.mark.parametrize("options", [HERE, slow({"num_workers": 1, "batch_size": 2})], ids=str)
def test_chunks_are_played_until_they_or_the_episode_end(options):
    seen = []

    def policy(ob, first):
        seen.extend(ob[:, 0].tolist())
        return ob[:, :1].astype(int) + np.array([1, 2, 3])

    kwargs = [{"length": length} for length in (1, 7, 3, 5)]
    found = evaluate(policy, Counter, kwargs, seeds=range(4), num=3, chunk=3, **options)
    assert (found.lengths.tolist(), found.returns.tolist()) == ([1, 7, 3, 5], [1, 28, 6, 15])
    assert options is HERE or sorted(seen) == [0, 0, 0, 0, 3, 3, 6]


def test_options_go_to_the_reset_of_their_seed():
    options = [{"start": 3}, None, {"start": 1}]
    found = evaluate(ones, Counter, seeds=[0, 0, 0], options=options, num=2, **HERE)
    assert found.lengths.tolist() == [2, 5, 4]


def test_names_rng_and_extras():
    def policy(ob, first, names, rng, extras):
        extras["unused"] = first
        return [int(name) + 3 * rng.integers(2) for name in names]

    def play(seeds):
        return evaluate(policy, Counter, seeds=seeds, row_names=[*"012"], num=1, **HERE).returns

    assert (play([4, 5, 6]) % 3).tolist() == [0, 2, 1]
    assert play([4, 5, 6]).tolist() == play([4, 5, 6]).tolist() != play([7, 8, 9]).tolist()


class Harder(Counter):
    def reset(self, *, seed=None, options=None):
        self.length += 1
        return super().reset(seed=seed)


@pytest.mark.parametrize("options", [HERE, slow({})], ids=str)
def test_an_unknown_env_is_rebuilt_for_each_episode_unless_it_may_be_reused(options):
    play = partial(evaluate, ones, Harder, seeds=range(3), num=1, **options)
    assert play().lengths.tolist() == [6, 6, 6]
    assert play(reuse_envs=True).lengths.tolist() == [6, 7, 8]


def test_a_known_env_is_built_once():
    built = []
    evaluate(lean, lambda: built.append(1) or cartpole(), seeds=range(3), num=1, **HERE)
    assert built == [1]


@pytest.mark.slow
def test_an_env_that_draws_from_a_global_generator_scores_the_same_for_any_num():
    class Careless(gymnasium.Wrapper):
        def step(self, action):
            ob, _, *rest = super().step(action)
            return ob, np.random.random(), *rest

    found = [evaluate(ones, lambda: Careless(Counter()), seeds=range(4), num=num) for num in (1, 3)]
    assert_same(found[0].returns, found[1].returns)
    assert len(set(found[0].returns)) == 4


@needs("pettingzoo")
@pytest.mark.parametrize(
    ("chunk", "options"), [(None, HERE), (2, HERE), (None, {"batch_size": 1})], ids=str
)
def test_games(chunk, options):
    from games import Arena

    def policy(ob, first, names):
        ac = np.array(["abc".index(name) for name in names])
        return np.repeat(ac[:, None], chunk, 1) if chunk else ac

    kwargs = [{}, {"lives": ((0, 1), (0, 3), (0, 2))}, {}]
    found = evaluate(policy, Arena, kwargs, seeds=range(3), num=2, chunk=chunk, **options)
    assert found.returns.tolist() == [[2, 10, 3], [1, 6, 6], [2, 10, 3]]
    assert (found.lengths.tolist(), found.names) == ([5, 3, 5], ["arena"] * 3)
    last_times = {agent: (~info["action_mask"]).sum() - 1 for agent, info in found.infos[0].items()}
    assert last_times == {"a": 2, "b": 5, "c": 4}
    assert "1.67, 8.67, 4.00" in str(found)


@needs("pettingzoo")
def test_games_of_unlike_sizes_are_refused():
    from games import Arena

    with pytest.raises(ValueError, match="as many agents"):
        evaluate(ones, Arena, [{}, {"lives": ((0, 1),)}], seeds=range(2), **HERE)


def test_the_success_rate():
    infos = [{"success": np.float32(1)}] * 8 + [{"is_success": False}, {}, {}]
    result = Evaluation(np.zeros(11), np.ones(11), infos, ["a"] * 10 + ["b"])
    header, first, second = str(result).splitlines()
    assert header.endswith("Success (95% CI)") and second.endswith(" -")
    assert first.endswith("80.0% (49.0% to 94.3%)")
