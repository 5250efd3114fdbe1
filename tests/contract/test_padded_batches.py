"""`pad=True` on the front ends gives what it gives on a ConcatEnv."""

import os
import pickle
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from envs import SIGKILL, Counter, Echo, Scripted, make_retro
from gymnasium import spaces
from helpers import (
    actions,
    assert_same,
    case,
    needs,
    play,
    row,
    step,
)

import gym3lite
from contract.worker_envs import Jealous, Lonely, SeededEcho
from gym3lite import ConcatEnv, vectorize_gym

pytestmark = pytest.mark.usefixtures("no_leaks")


def ids(*names):
    return None, [{"id": one, "max_episode_steps": 7} for one in names]


def echoes(*each):
    return SeededEcho, [{"space": space} for space in each]


CLASSIC = ids("CartPole-v1", "Acrobot-v1", "MountainCar-v0")
TREES = echoes(
    spaces.Dict(
        x=spaces.Box(1, 9, (1, 2), np.uint8),
        pair=spaces.Tuple([spaces.Discrete(2, start=1), spaces.Box(0, 1, ())]),
    ),
    spaces.Dict(
        x=spaces.Box(-9, 9, (2, 1), np.int8),
        pair=spaces.Tuple([spaces.Discrete(99), spaces.Box(0, 1, (), np.float64)]),
        name=spaces.Text(3),
    ),
    spaces.Dict(picks=spaces.MultiDiscrete([2, 5])),
)
MIXES = [
    case(CLASSIC, name="classic"),
    case(TREES, name="trees"),
    case(echoes(spaces.Box(-1, 1, (3,)), spaces.Box(-2, 2, (2,), np.float64)), name="reals"),
    case(echoes(spaces.MultiDiscrete([9]), spaces.MultiDiscrete([2, 3])), name="choices"),
    case(ids("Hopper-v5", "Ant-v5"), modules=["mujoco"], name="MuJoCo"),
    case(ids("ale_py:ALE/Breakout-v5", "ale_py:ALE/AirRaid-v5"), modules=["ale_py"], name="Atari"),
]


def concatenated(env_fn, kwargs):
    members = [
        vectorize_gym(1, env_fn, one, use_subproc=False, seed=index)
        for index, one in enumerate(kwargs)
    ]
    return ConcatEnv(members, pad=True)


def reference(mix, steps=20):
    with concatenated(*mix) as env:
        plan = actions(env, steps)
        described = [env.ob_space, env.ac_space, env.ob_mask, env.ac_mask, env.row_names]
        return plan, play(env, plan), described


def description_of(env):
    return [env.ob_space, env.ac_space, env.ob_mask, env.ac_mask, env.row_names]


@pytest.mark.parametrize("mix", MIXES)
def test_lockstep_in_this_process_equals_concat_env(mix):
    plan, shown, described = reference(mix)
    with vectorize_gym(len(mix[1]), *mix, seed=0, pad=True, use_subproc=False) as env:
        assert_same([description_of(env), play(env, plan)], [described, shown])


@pytest.mark.parametrize("mix", MIXES[:2])
@pytest.mark.slow
def test_lockstep_in_workers_equals_concat_env(mix, protocol):
    plan, shown, described = reference(mix)
    with vectorize_gym(3, *mix, seed=0, pad=True, num_workers=2) as env:
        assert_same([description_of(env), play(env, plan)], [described, shown])


def test_an_env_fn_may_return_an_env():
    plan, shown, described = reference(CLASSIC)
    kwargs = [{"num": 1, "env_kwargs": one, "use_subproc": False} for one in CLASSIC[1]]
    with vectorize_gym(3, vectorize_gym, kwargs, seed=0, pad=True, use_subproc=False) as env:
        assert_same([description_of(env), play(env, plan)], [described, shown])


def test_a_pool_equals_concat_env():
    plan, shown, described = reference(CLASSIC)
    with gym3lite.EnvPool(3, *CLASSIC, seed=0, pad=True, num_workers=2) as pool:
        assert_same(description_of(pool), described)
        for ac, expected in zip(plan, shown, strict=False):
            got, *results = pool.recv()
            assert_same([*row(tuple(results), got.argsort()), pool.get_info(range(3))], expected)
            pool.send(ac[got], got)


def test_a_manager_equals_concat_env():
    plan, shown, _ = reference(CLASSIC, steps=1)
    with gym3lite.EnvManager(3, *CLASSIC, seed=0, pad=True, use_subproc=False) as manager:
        steps = manager.step(dict(enumerate(plan[0])))
    assert_same(np.stack([one.obs for one in steps.values()]), shown[1][1])


def test_a_collector_equals_concat_env_and_its_policy_can_ask_for_the_masks_of_its_rows():
    def last_choice(ob, first, ac_mask):
        return ac_mask.sum(1) - 1

    mix = ids(*["CartPole-v1"] * 2, *["Acrobot-v1"] * 2, "MountainCar-v0")
    with concatenated(*mix) as env:
        shown = play(env, [[2] * 5] * 20)
    with gym3lite.Collector(5, *mix, seed=0, pad=True, num_workers=2) as collector:
        found = collector.collect(lambda ob, first: np.full(len(ob), 2), 20)
        assert collector.collect(last_choice, 2).ac.tolist() == [[1, 1, 2, 2, 2]] * 2
    assert_same(found.ob, np.stack([ob for _, ob, _, _ in shown[:-1]]))
    finals = [info["final_ob"] for *_, infos in shown for info in infos if "final_ob" in info]
    assert_same(found.final_ob, np.stack(finals))


@pytest.mark.parametrize("steps", [3, 7], ids=["within an episode", "at its end"])
def test_states_fit_the_same_env_with_any_padding(steps):
    options = {"seed": 0, "use_subproc": False}
    with (
        vectorize_gym(3, *CLASSIC, pad=True, **options) as env,
        vectorize_gym(1, None, CLASSIC[1][0], **options) as alone,
    ):
        play(env, [[1] * 3] * steps)
        expected, states = play(alone, [[1]] * steps)[-1:], env.get_state()
        later = play(env, [[0] * 3] * 9)
        env.set_state(states)
        assert_same(play(env, [[0] * 3] * 9), later)
        alone.reset()
        alone.set_state(states[:1])
        assert_same(play(alone, []), expected)


@pytest.mark.slow
def test_a_restarted_worker_pads_too():
    with vectorize_gym(3, *CLASSIC, pad=True, num_workers=1, max_restarts=1) as env:
        last = step(env)[1]
        os.kill(env.call_on_envs([lambda _: os.getpid()] * 3)[0], SIGKILL)
        _, ob, first = step(env)
        assert first.all() and np.array_equal(ob != 0, env.ob_mask & (ob != 0))
        assert_same([info["final_ob"] for info in env.get_info()], list(last))


def test_an_observation_is_checked_against_its_own_space():
    result = lambda: {"ob": np.zeros(3, "f")}  # noqa: E731
    kwargs = [{"space": spaces.Box(0, 1, (size,)), "result": result} for size in (3, 2)]
    with vectorize_gym(2, Scripted, kwargs, pad=True, use_subproc=False) as env:
        with pytest.raises(ValueError, match=r"env 1: ob has shape \(3,\), expected \(2,\)"):
            step(env)


def test_without_pad_the_error_suggests_it():
    with pytest.raises(ValueError, match=r"env 1 has R\[6\].*; pad=True joins these"):
        vectorize_gym(3, *CLASSIC, use_subproc=False)


def processes_of(env):
    pids = env.call_on_envs([lambda _: os.getpid()] * env.num)
    return [pids.count(pid) for pid in pids]


@pytest.mark.parametrize(
    "kinds", ["CCCCCCLL", "LCCCLCCC", "JJJJCCCC", "CCLCCCCC"], ids=lambda kinds: kinds
)
@pytest.mark.slow
def test_only_the_envs_that_need_a_process_get_one(kinds, two_cores):
    env_fns = [{"C": Counter, "L": Lonely, "J": Jealous}[kind] for kind in kinds]
    with vectorize_gym(8, env_fns, pad=True, seed=0) as env:
        counts = processes_of(env)
        assert step(env)[1][:, 2].tolist() == [np.random.default_rng(i).random() for i in range(8)]
    assert all(count == 1 for count, kind in zip(counts, kinds, strict=True) if kind != "C")
    assert round(sum(1 / count for count in counts)) <= 3 + 8 - kinds.count("C")


@needs("ale_py", "stable_retro")
def test_retro_beside_atari(two_cores):
    env_fns = [lambda: make_retro(use_restricted_actions=discrete())] * 2 + [None] * 4
    kwargs = [{}] * 2 + [{"id": f"ale_py:ALE/{game}-v5"} for game in ("Pong", "Breakout")] * 2
    with vectorize_gym(6, env_fns, kwargs, pad=True) as env:
        assert processes_of(env) == [1, 1, 2, 2, 2, 2]
        assert step(env)[1].shape == (6, 224, 320, 3)
        assert env.ac_mask.sum(1).tolist() == [126, 126, 6, 4, 6, 4]


def discrete():
    import stable_retro

    return stable_retro.Actions.DISCRETE


def through_a_worker(*mix):
    return gym3lite.SubprocEnv(lambda: concatenated(*mix))


def by_pad(*mix):
    return vectorize_gym(len(mix[1]), *mix, pad=True, use_subproc=False)


def through_adapters(*mix):
    return gym3lite.FromGymVectorEnv(gym3lite.ToGymVectorEnv(by_pad(*mix), "SameStep"))


def test_above_a_wrapper_that_changes_actions_they_are_recorded_as_given():
    class Mirror(gym3lite.Wrapper):
        def act(self, ac):
            self.env.act(2 - np.asarray(ac))

    with gym3lite.TrajectoryRecorderWrapper(Mirror(by_pad(*CLASSIC)), "out") as env:
        play(env, [[2] * 3] * 7)
    assert pickle.loads(Path("out/000000000.pickle").read_bytes())["act"].tolist() == [2] * 7


@pytest.mark.parametrize("make", [through_adapters, concatenated, by_pad, through_a_worker])
def test_a_trajectory_has_its_row_and_the_action_that_the_env_took(make):
    with gym3lite.TrajectoryRecorderWrapper(gym3lite.Wrapper(make(*TREES)), "out") as env:
        play(env, actions(env, 8))
    episodes = [pickle.loads(path.read_bytes()) for path in sorted(Path("out").iterdir())]
    assert [(one["row"], one["name"]) for one in episodes] == [
        (index, "SeededEcho") for index in range(3)
    ] * 4
    for one in episodes:
        taken = [one["info"][1]["action"], one["final_info"]["action"]]
        assert_same([row(one["act"], time) for time in (0, 1)], taken)


@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("joins", [False, True])
def test_unlike_action_bounds_need_pad_and_each_env_gets_an_action_within_its_own(joins, shape):
    kwargs = [{"space": spaces.Box(-limit, limit, shape)} for limit in (1, 100)]

    def build(**options):
        if joins:
            return gym3lite.ConcatEnv(
                [gym3lite.FromGymEnv(Echo(**own)) for own in kwargs], **options
            )
        return gym3lite.vectorize_gym(2, Echo, kwargs, use_subproc=False, **options)

    with pytest.raises(ValueError, match=r"from -100.0 to 100.0.*pad=True"):
        build()
    with build(pad=True) as env:
        env.act(np.stack([np.full(shape, -50), np.full(shape, 150)]))
        assert_same(env.observe()[1], np.stack([np.full(shape, ac, "f4") for ac in (-1, 150)]))


CARTPOLE, ACROBOT = {"id": "CartPole-v1"}, {"id": "Acrobot-v1"}


def test_given_spaces_make_one_task_look_as_it_does_among_several():
    with gym3lite.vectorize_gym(2, None, [CARTPOLE, ACROBOT], False, seed=0, pad=True) as both:
        pad = both.ob_space, both.ac_space
        expected = both.observe()[1][:1], both.ac_mask[:1]
    concat = gym3lite.ConcatEnv([gym3lite.vectorize_gym(1, None, CARTPOLE, seed=0)], pad=pad)
    with concat, gym3lite.vectorize_gym(1, None, CARTPOLE, seed=0, pad=pad) as env:
        for one in concat, env:
            assert_same((one.observe()[1], one.ac_mask), expected)
        env.replace(0, None, ACROBOT)
        env.reset()
        assert env.ob_mask.all()
    seen = []
    gym3lite.evaluate(lambda ob, first: seen.append(ob) or [2], None, CARTPOLE, seeds=[0], pad=pad)
    assert_same(seen[0], expected[0])


@pytest.mark.parametrize("cls", [gym3lite.EnvPool, gym3lite.EnvManager, gym3lite.Collector])
def test_given_spaces_may_be_gymnasiums_and_must_be_large_enough(cls):
    wide, choices = gymnasium.spaces.Box(-np.inf, np.inf, (9,)), gymnasium.spaces.Discrete(2)
    with cls(1, None, CARTPOLE, pad=(wide, choices), use_subproc=False) as env:
        assert env.ob_mask.tolist() == [[True] * 4 + [False] * 5]
    with pytest.raises(ValueError, match="env 0 does not fit the spaces in pad: ac would have"):
        cls(1, None, ACROBOT, pad=(wide, choices), use_subproc=False)


@pytest.mark.parametrize("pad", ["no", 9, (4, 2), gymnasium.spaces.Discrete(2)])
def test_what_is_neither_a_bool_nor_given_spaces_is_refused(pad):
    with pytest.raises(TypeError, match="pad must be True, False or"):
        gym3lite.vectorize_gym(1, None, CARTPOLE, pad=pad)
