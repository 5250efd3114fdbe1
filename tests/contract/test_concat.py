import copy

import gymnasium
import numpy as np
import pytest
from envs import Counter, Echo, Faulty, Scripted, Tally
from gymnasium import spaces
from helpers import actions, assert_same, case, play

import gym3lite
from contract.worker_envs import Meeting
from gym3lite import ConcatEnv, FromGymEnv, SubprocEnv, testing, vectorize_gym


def echo(space):
    return FromGymEnv(Echo(space))


def test_members_of_different_size_and_kind():
    with ConcatEnv([Tally(2), SubprocEnv(Tally, {"num": 3}), ConcatEnv([Tally(1)])]) as env:
        env.act(np.arange(6))
        assert env.observe()[1].tolist() == [0, 1, 2, 3, 4, 5]
        assert env.callmethod("set_total", [5, 4, 3, 2, 1, 0]) == [5, 4, 3, 2, 1, 0]
        assert env.observe()[1].tolist() == [5, 4, 3, 2, 1, 0]
        with pytest.raises(ValueError, match="list of 6, got 2"):
            env.callmethod("set_total", [1, 2])


def test_members_in_workers_step_concurrently():
    with ConcatEnv([SubprocEnv(Meeting, {"name": name}, timeout=30) for name in "ab"]) as env:
        env.act([1, 2])
        assert env.observe()[1].tolist() == [1, 2]


def test_errors_name_the_row_of_the_whole_batch():
    kwargs = [{}, {"fault": "raise", "when": "step"}]
    with ConcatEnv([FromGymEnv(Counter()), vectorize_gym(2, Faulty, kwargs)]) as env:
        env.act([0, 0, 0])
        for call in env.observe, lambda: env.act([0, 0, 0]), env.get_info:
            with pytest.raises(gym3lite.SubprocError, match=r"^env 2 raised") as caught:
                call()
            assert caught.value.env_indices == [2]


def test_a_member_that_raises_leaves_no_half_step_to_observe():
    with ConcatEnv([FromGymEnv(Counter()), FromGymEnv(Faulty("raise", "step", at_step=2))]) as env:
        env.act([1, 1])
        with pytest.raises(KeyError, match="on purpose"):
            env.act([1, 1])
        with pytest.raises(RuntimeError, match="reset"):
            env.observe()
        env.reset(seed=0)
        env.act([2, 3])
        assert env.observe()[1][:, 1].tolist() == [2, 3]


def test_a_method_reaches_every_member_even_if_one_raises():
    env = ConcatEnv([Tally(), Tally()])
    with pytest.raises(ValueError, match="could not convert"):
        env.callmethod("set_total", ["x", 3])
    assert env.observe()[1].tolist() == [0, 3]


def test_reset_moves_nothing_if_a_member_lacks_it():
    able = testing.IdentityEnv(episode_len=9)
    env = ConcatEnv([able, testing.TimingEnv(able.ob_space)])
    env.act([0, 0])
    with pytest.raises(gym3lite.NotSupportedError):
        env.reset()
    assert not env.observe()[2].any()


BOX, PAIR = spaces.Box(0, 1, (2,)), spaces.Discrete(2)


@pytest.mark.parametrize(
    ("one", "other", "pad", "complaint"),
    [
        (BOX, spaces.Box(0, 1, (3,)), False, r"ob\['x'\]: member 1 has R\[3\].*pad=True"),
        (BOX, spaces.Box(0, 1, (2,), np.float64), False, "member 1 has .*float64"),
        (PAIR, spaces.Discrete(3), False, "member 1 has D3"),
        (BOX, spaces.Box(0, 1, (2, 2)), True, r"ob\['x'\]: member 1 has R\[2,2\]"),
        (BOX, spaces.MultiBinary(2), True, r"ac\['x'\]: member 1 has D2\[2\]"),
        (BOX, spaces.Dict(y=BOX), True, r"ob\['x'\]: member 1 has Dict"),
        (BOX, spaces.Box(0, 2**60, (2,), np.int64), True, "cannot hold the values of member 1"),
    ],
)
def test_unequal_spaces_are_refused_by_member_and_leaf(one, other, pad, complaint):
    with pytest.raises(ValueError, match=complaint):
        ConcatEnv([echo(spaces.Dict(x=one)), echo(spaces.Dict(x=other))], pad=pad)


@pytest.mark.parametrize(
    ("members", "complaint"),
    [([], "at least one"), ([Counter()], "FromGymEnv"), ([Tally()] * 2, "same")],
)
def test_bad_members(members, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        ConcatEnv(members)


@pytest.mark.parametrize("made", [lambda env: env, copy.deepcopy], ids=["built", "copied"])
@pytest.mark.parametrize(
    "change",
    [
        "env.envs[0] = other",
        "del env.envs[0]",
        "env.envs.append(other)",
        "env.envs.reverse()",
        "env.envs += [other]",
        "env.envs = [other, env.envs[1]]",
    ],
)
def test_members_cannot_be_changed(change, made):
    env = made(ConcatEnv([Tally(), Tally()]))
    members = env.envs[:]
    with pytest.raises(TypeError, match="make a new ConcatEnv"):
        exec(change, {"env": env, "other": Tally()})
    assert env.envs == members


def test_a_subclass_may_store_its_members_again():
    class Storing(ConcatEnv):
        def __init__(self, envs):
            self.envs = envs
            super().__init__(envs)
            self.envs = envs

    assert Storing([Tally(), Tally(2)]).num == 3


def test_real_observations_bounds_give_their_envelope():
    members = [gym3lite.FromGymEnv(Scripted(spaces.Box(*pair, (2,)))) for pair in [(-1, 1), (0, 5)]]
    eltype = ConcatEnv(members).ob_space.eltype
    assert (eltype.low, eltype.high) == (-1, 5)


def test_padding_unites_keys_dtypes_and_ranges():
    small = spaces.Dict(x=spaces.Box(1, 9, (1,), np.uint8), pick=spaces.Discrete(2, start=1))
    large = spaces.Dict(
        x=spaces.Box(-9, 9, (2,), np.int8), pick=spaces.Discrete(4), name=spaces.Text(3)
    )
    env = ConcatEnv([echo(small), echo(large)], pad=True)
    ac = {"x": [[5, 7], [-3, 4]], "pick": [3, 3], "name": ["no", "yes"]}
    expected = {"x": np.int16([[5, 0], [-3, 4]]), "pick": np.array([1, 3]), "name": [None, "yes"]}
    env.act(ac)
    assert_same(env.observe()[1], expected)
    env.act(ac)
    assert_same(env.get_info()[0]["final_ob"], {key: rows[0] for key, rows in expected.items()})
    assert env.ob_mask["x"].tolist() == env.ac_mask["x"].tolist() == [[True, False], [True, True]]
    assert env.ob_mask["name"].tolist() == [False, True]
    assert env.ac_mask["pick"].tolist() == [[False, True, True, False], [True] * 4]


@pytest.mark.parametrize(
    "ids",
    [
        case(["CartPole-v1", "Acrobot-v1", "MountainCar-v0"], name="classic"),
        case(["Hopper-v5", "Walker2d-v5", "Ant-v5"], modules=["mujoco"], name="MuJoCo"),
        case(["ale_py:ALE/Pong-v5", "ale_py:ALE/Breakout-v5"], modules=["ale_py"], name="Atari"),
    ],
)
def test_each_padded_row_equals_its_env_alone(ids):
    kwargs = [{"id": one, "max_episode_steps": 25} for one in ids]
    members = [vectorize_gym(1, None, one, use_subproc=one is kwargs[0], seed=1) for one in kwargs]
    with ConcatEnv(members, pad=True) as env:
        plan = actions(env, 60)
        shown = play(testing.AssertSpacesWrapper(env), plan)
    for index, own_kwargs in enumerate(kwargs):
        alone, real = gymnasium.make(**own_kwargs), env.ob_mask[index]
        ac_mask = env.ac_mask[index]
        assert ac_mask.sum() == spaces.flatdim(alone.action_space)
        expected = alone.reset(seed=1)[0]
        for ac, before, (rew, _, first, infos) in zip(plan, shown, shown[1:], strict=False):
            assert_same(before[1][index][real], expected.ravel())
            assert not before[1][index][~real].any()
            ac = ac[index][ac_mask] if ac.ndim == 2 else ac[index] * ac_mask[ac[index]]
            expected, reward, terminated, truncated, _ = alone.step(ac)
            assert (rew[index], first[index]) == (np.float32(reward), terminated or truncated)
            if first[index]:
                assert_same(infos[index]["final_ob"][real], expected.ravel())
                expected = alone.reset()[0]


def test_pendulums_with_different_gravity():
    kwargs = [{"id": "Pendulum-v1", "g": g} for g in (1.6, 3.7, 9.8)]
    with vectorize_gym(3, env_kwargs=kwargs, seed=[0] * 3, use_subproc=False) as env:
        ob = play(env, [np.zeros((3, 1))] * 20)[-1][1]
    assert len({one.tobytes() for one in ob}) == 3
    for index, own_kwargs in enumerate(kwargs):
        alone = gymnasium.make(**own_kwargs)
        alone.reset(seed=0)
        assert_same(ob[index], [alone.step(np.zeros(1, "f"))[0] for _ in range(20)][-1])
