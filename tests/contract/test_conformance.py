"""The contract of Env, checked on every implementation and transport."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from envs import Counter
from helpers import actions, assert_same, case, needs, play, row

import gym3lite
from contract.worker_envs import local, local_batch
from gym3lite import testing, types


def counters(num=3, seed=0, **options):
    return gym3lite.vectorize_gym(num, Counter, seed=seed, **options)


def mixed():
    nested = gym3lite.ConcatEnv([gym3lite.SubprocEnv(partial(local, 1)), counters(1, seed=2)])
    return gym3lite.ConcatEnv([local(0), nested])


def from_vector(mode):
    vector = gymnasium.vector.SyncVectorEnv([Counter] * 3, autoreset_mode=mode)
    return gym3lite.FromGymVectorEnv(vector, seed=0)


class Same(gym3lite.ObservationWrapper):
    def observation(self, ob):
        return ob


def from_sb3():
    from stable_baselines3.common.vec_env import DummyVecEnv

    return gym3lite.FromBaselinesVecEnv(DummyVecEnv([lambda: gymnasium.make("CartPole-v1")] * 2))


def from_gym3():
    import gym3

    return gym3lite.FromGym3Env(gym3.testing.TimingEnv(num=2, episode_len=3))


def from_dm():
    from envs import make_dm

    return gym3lite.FromDmEnv(make_dm("cartpole", "balance", time_limit=0.05))


# Each of these is rows of Counter with the seeds 0, 1, ...
COMPLETE = {
    "FromGymEnv": local,
    "in process": partial(counters, use_subproc=False),
    "one worker": partial(counters, num_workers=1),
    "restartable": partial(counters, max_restarts=1, timeout=60),
    "of Envs": lambda: gym3lite.vectorize_gym(3, local, seed=0, use_subproc=False),
    "of both kinds": lambda: gym3lite.vectorize_gym(
        3, [local, Counter, local], seed=0, num_workers=2
    ),
    "SubprocEnv": lambda: gym3lite.SubprocEnv(local_batch),
    "ConcatEnv": mixed,
    "padded": lambda: gym3lite.ConcatEnv([local(0), local(1)], pad=True),
    "Wrapper": lambda: gym3lite.Wrapper(local_batch()),
    "AssertSpacesWrapper": lambda: testing.AssertSpacesWrapper(local_batch()),
    "AsynchronousWrapper": lambda: gym3lite.AsynchronousWrapper(local_batch()),
    "ObservationWrapper": lambda: Same(local_batch()),
    "EpisodeStatsWrapper": lambda: gym3lite.EpisodeStatsWrapper(local_batch()),
    "TrajectoryRecorderWrapper": lambda: gym3lite.TrajectoryRecorderWrapper(local_batch(), "out"),
}
BASIC = [
    *(case(partial(from_vector, mode), name=mode) for mode in ("NextStep", "SameStep", "Disabled")),
    case(testing.IdentityEnv, name="IdentityEnv"),
    case(partial(testing.TimingEnv, num=2, episode_len=3), name="TimingEnv"),
    case(partial(testing.FixedSequenceEnv, episode_len=3, num=2), name="FixedSequenceEnv"),
    case(from_sb3, modules=["stable_baselines3"], name="FromBaselinesVecEnv"),
    case(from_gym3, modules=["gym3"], name="FromGym3Env"),
    case(from_dm, modules=["dm_control"], name="FromDmEnv"),
]


@pytest.mark.parametrize("make", BASIC)
def test_basic_contract(make):
    with make() as env:
        check_basic_contract(env)


@pytest.mark.filterwarnings("error::UserWarning:contract")
@pytest.mark.slow
@pytest.mark.parametrize("make", [*(case(COMPLETE[name], name=name) for name in COMPLETE), *BASIC])
def test_each_env_passes_check_env(make):
    testing.check_env(make, steps=80)


def check_basic_contract(env, more_checks=()):
    checked = testing.AssertSpacesWrapper(env)
    rew, _, first = checked.observe()
    assert not rew.any()
    assert first.all()
    for check in more_checks:
        check(env)
    shown = play(checked, actions(env, 80))
    assert any(first.any() for _, _, first, _ in shown[1:])
    assert_same((*env.observe(), env.get_info()), shown[-1])
    env.close()
    env.close()


@pytest.mark.parametrize("name", COMPLETE)
def test_complete_contract(name, no_leaks):
    with COMPLETE[name]() as env:
        check_complete_contract(env)


@pytest.mark.slow
def test_complete_contract_on_each_protocol(protocol, no_leaks):
    with counters(num_workers=2) as env:
        check_complete_contract(env)


def check_complete_contract(env):
    checks = check_episodes, check_methods, check_reset, check_states, check_bad_calls
    check_basic_contract(env, checks)
    for call in env.observe, env.get_info, partial(env.act, np.zeros(env.num, int)):
        with pytest.raises(RuntimeError, match="closed"):
            call()


def check_episodes(env):
    plan = actions(env, 12)
    shown = play(env, plan)  # all kept, so that reuse of an array would show
    for index in range(env.num):
        alone = Counter()
        assert_same(row(shown[0][1], index), alone.reset(seed=index)[0])
        assert shown[0][3][index] == {"began": True}
        for ac, (rew, ob, first, infos) in zip(plan, shown[1:], strict=True):
            expected, reward, terminated, truncated, info = alone.step(ac[index])
            info = {**info, "seen": expected.copy()}
            if terminated or truncated:
                info.update(terminated=terminated, truncated=truncated, final_ob=expected.copy())
                expected, info["reset_info"] = alone.reset()
            assert (rew[index], first[index]) == (reward, terminated or truncated)
            assert_same(ob[index], expected)
            found = {key: value for key, value in infos[index].items() if "episode_" not in key}
            assert_same(found, info)
    for ac in plan[:2]:
        env.act(ac)
    assert [info["steps"] for info in env.get_info()] == [14] * env.num


def check_methods(env):
    rows = list(range(env.num))
    assert env.callmethod("add", rows, other=[10] * env.num) == [10 + index for index in rows]


def check_reset(env):
    _, before, _ = env.observe()
    mask = np.arange(env.num) == env.num - 1
    env.reset(seed=5, options={"start": 2}, mask=mask)
    rew, ob, first = env.observe()
    assert_same(ob[:-1], before[:-1])
    assert_same(ob[-1], Counter().reset(seed=5 + env.num - 1, options={"start": 2})[0])
    assert (first == mask).all()
    assert rew[-1] == 0
    assert env.get_info()[-1] == {"began": True}


def check_states(env):
    states, plan = env.get_state(), actions(env, 12)
    assert [type(state) for state in states] == [bytes] * env.num
    expected = play(env, plan)
    with pytest.raises(ValueError, match="corrupt"):
        env.set_state([*states[:-1], states[-1][:-1]])
    assert_same(play(env, []), expected[-1:])
    env.set_state(states)
    assert_same(play(env, plan), expected)


def check_bad_calls(env):
    before = play(env, [])
    too_many = np.zeros(env.num + 1, int)
    for call in (
        partial(env.act, too_many),
        partial(env.act, np.array([0] * (env.num - 1) + [10])),
        partial(env.reset, seed=-1),
        partial(env.reset, seed=too_many),
        partial(env.reset, mask=too_many[1:]),
        partial(env.reset, options=3),
        partial(env.set_state, []),
    ):
        with pytest.raises((ValueError, TypeError, AssertionError)):
            call()
        assert_same(play(env, []), before)


def check_lacks_optional_calls(env):
    for call in env.reset, env.get_state, partial(env.set_state, [b""]):
        with pytest.raises(gym3lite.NotSupportedError, match="TimingEnv"):
            call()
    assert env.observe()[2].all()


def test_optional_calls_that_an_env_lacks():
    check_lacks_optional_calls(testing.TimingEnv())


def test_wrapper_keeps_an_empty_space_and_unwraps():
    base = testing.TimingEnv()
    wrapped = gym3lite.Wrapper(gym3lite.Wrapper(base), ob_space=types.DictType())
    assert wrapped.ob_space == types.DictType()
    assert gym3lite.unwrap(wrapped) is base


@pytest.mark.parametrize("make", [local, lambda: gym3lite.SubprocEnv(local)])
def test_what_a_wrapper_sees_while_resets_are_deferred(make):
    with make() as env:
        env.defer_resets()
        shown = play(env, [[1]] * 7)
    assert [ob[0, 0] for _, ob, _, _ in shown] == [0, 1, 2, 3, 4, 5, 0, 1]
    assert [first[0] for _, _, first, _ in shown] == [True, *[False] * 5, True, False]
    assert [rew[0] for rew, _, _, _ in shown] == [0, 1, 1, 1, 1, 1, 0, 1]
    (last,), (reset,) = shown[5][3], shown[6][3]
    assert (last["terminated"], last["truncated"], "reset_info" in last) == (False, True, False)
    assert reset == {"began": True}


class Logged(gym3lite.Wrapper):
    can_defer_resets = True

    def __init__(self, env):
        super().__init__(env)
        self.calls = []

    def act(self, ac):
        self.calls.append("act")
        super().act(ac)

    def reset(self, seed=None, options=None, mask=None):
        self.calls.append(("reset", list(mask)))
        super().reset(seed, options, mask)

    def callmethod(self, method, *args, **kwargs):
        self.calls.append(method)
        return super().callmethod(method, *args, **kwargs)


def test_a_nested_wrapper_gets_only_the_calls_that_were_made():
    logged = Logged(local())
    inner = gym3lite.vectorize_gym(1, lambda: gym3lite.ConcatEnv([logged]), use_subproc=False)
    env = gym3lite.ToGymVectorEnv(gym3lite.ConcatEnv([inner, local(1)]))
    assert (env.env.can_reset, env.env.can_defer_resets, logged.calls) == (True, True, [])
    env.reset(seed=0)
    env.step([1, 1])
    env.reset(options={"reset_mask": np.array([False, True])})
    assert logged.calls == [("reset", [True]), "act"]


@pytest.mark.parametrize(
    "place", [gym3lite.Wrapper, lambda env: gym3lite.SubprocEnv(lambda: env), gym3lite.ConcatEnv]
)
def test_nothing_changes_if_one_env_lacks_an_ability(place):
    able = testing.IdentityEnv(episode_len=9)
    unable = testing.TimingEnv(able.ob_space)
    unable = place([unable] if place is gym3lite.ConcatEnv else unable)
    with gym3lite.ConcatEnv([able, unable]) as env:
        check_lacks_optional_calls(unable)
        assert (env.can_reset, env.can_defer_resets) == (False, False)
        env.act([0, 0])
        for call in env.reset, env.defer_resets:
            with pytest.raises(gym3lite.NotSupportedError, match="member 1: "):
                call()
        assert not (env.observe()[2].any() or able.resets_deferred)
        env.reset(mask=[True, False])
        assert env.observe()[2].tolist() == [True, False]


def test_nothing_changes_if_one_env_of_a_batch_lacks_an_ability():
    env_fns = [
        partial(testing.IdentityEnv, episode_len=2),
        partial(testing.TimingEnv, types.discrete_scalar(2)),
    ]
    with gym3lite.vectorize_gym(2, env_fns, use_subproc=False) as env:
        env.act([0, 0])
        for call in env.reset, env.defer_resets:
            with pytest.raises(gym3lite.NotSupportedError, match="env 1: TimingEnv"):
                call()
        assert [first[0] for _, _, first, _ in play(env, [[0, 0]])] == [False, True]


def test_a_wrapper_that_forwards_reset_in_vain_is_tried_first():
    able = testing.IdentityEnv(episode_len=9)
    env = gym3lite.ConcatEnv([able, Logged(testing.TimingEnv(able.ob_space))])
    env.act([0, 0])
    with pytest.raises(gym3lite.NotSupportedError, match="TimingEnv"):
        env.reset()
    assert not env.observe()[2].any()


def deferring():
    env = gym3lite.FromGymEnv(Counter(1))
    env.defer_resets()
    return env


def test_a_batch_resets_an_env_that_was_deferring():
    with gym3lite.EnvManager(1, deferring, use_subproc=False) as manager:
        assert manager.step({0: 0})[0].done


@needs("stable_baselines3")
def test_the_baselines_adapter_resets_an_env_that_was_deferring():
    env = gym3lite.ToBaselinesVecEnv(gym3lite.ConcatEnv([deferring()]))
    assert env.step([0])[2].all()
