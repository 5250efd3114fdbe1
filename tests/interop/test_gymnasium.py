"""The adapters to and from gymnasium."""

import copy
import gc
from functools import partial

import gymnasium
import numpy as np
import pytest
from envs import Counter, Echo, Scripted
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as vector_wrappers
from helpers import CARTPOLE, actions, assert_same, case, needs, play

import gym3lite
from gym3lite import (
    FromGymEnv,
    FromGymVectorEnv,
    NotSupportedError,
    ToGymEnv,
    ToGymVectorEnv,
    testing,
    vectorize_gym,
)


@pytest.mark.parametrize(
    "make",
    [
        lambda: FromGymEnv(gymnasium.make("CartPole-v1")),
        lambda: FromGymEnv(gymnasium.make("Blackjack-v1")),
        lambda: vectorize_gym(1, Counter, render_mode="rgb_array"),
        lambda: gym3lite.SubprocEnv(lambda: FromGymEnv(gymnasium.make("Pendulum-v1"))),
        lambda: testing.IdentityEnv(episode_len=3),
    ],
)
def test_to_gym_passes_check_env(make):
    with ToGymEnv(make()) as env:
        check_env(env)
        assert env.render_mode in [None, *env.metadata["render_modes"]]


@pytest.mark.parametrize("frames_in_info", ["rgb_array", None])
def test_to_gym_equals_the_env_itself(frames_in_info):
    ours = ToGymEnv(FromGymEnv(Counter(3, "rgb_array"), render_mode=frames_in_info))
    theirs = Counter(3)
    assert ours.render_mode == "rgb_array"
    resets = [{"seed": 1}, {}, {}, {"seed": 2, "options": {"start": 1}}, {}]
    for arguments, steps in zip(resets, [3, 1, 3, 2, 3], strict=True):
        assert_same(ours.reset(**arguments)[0], theirs.reset(**arguments)[0])
        for action in range(steps):
            assert_same(ours.render(), theirs.render())
            assert_same(ours.step(action)[:4], theirs.step(action)[:4])
        assert_same(ours.render(), theirs.render())
    with pytest.raises(gymnasium.error.ResetNeeded):
        ours.step(0)


def test_to_gym_says_when_it_cannot_reset():
    env = ToGymEnv(testing.TimingEnv(episode_len=2))
    env.reset()
    assert [env.step(0)[2] for _ in range(2)] == [False, True]
    env.reset()
    env.step(0)
    for arguments in {}, {"seed": 1}:
        with pytest.raises(gym3lite.NotSupportedError, match="cannot be"):
            env.reset(**arguments)
    with pytest.raises(ValueError, match="num == 1"):
        ToGymEnv(testing.TimingEnv(num=2))


class Careful(gymnasium.Wrapper):
    """Counter without its reuse of arrays, which SyncVectorEnv does not survive."""

    def __init__(self, **kwargs):
        super().__init__(Counter(**kwargs))

    def reset(self, **kwargs):
        return copy.deepcopy(super().reset(**kwargs))

    def step(self, action):
        return copy.deepcopy(super().step(action))


def assert_same_runs(ours, theirs, mode, steps=60, options=None):
    assert_same(ours.reset(seed=3, options=options), theirs.reset(seed=3, options=options))
    theirs.action_space.seed(0)
    for time in range(steps):
        ac = theirs.action_space.sample()
        found, (ob, rew, terminated, truncated, info) = ours.step(ac), theirs.step(ac)
        found_rew = found[1].astype(np.float32)
        assert_same(
            (found[0], found_rew, *found[2:]), (ob, np.float32(rew), terminated, truncated, info)
        )
        if ours.render_mode:
            assert_same(ours.render(), theirs.render())
        mask = terminated | truncated if mode is AutoresetMode.DISABLED else np.zeros(3, bool)
        mask[0] |= time % 17 == 16
        if mask.any():
            masked = {**(options or {}), "reset_mask": mask}
            assert_same(ours.reset(options=masked), theirs.reset(options=dict(masked)))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("env_fn", "options"),
    [
        case(partial(Careful, length=4, render_mode="rgb_array"), {"start": 1}, name="Counter"),
        case(partial(gymnasium.make, "CartPole-v1"), {"low": -0.1, "high": 0.1}, name="CartPole"),
        case(partial(gymnasium.make, "Blackjack-v1"), None, name="Blackjack"),
        case(partial(gymnasium.make, "Hopper-v5"), None, modules=["mujoco"], name="Hopper"),
    ],
)
@pytest.mark.slow
def test_vector_env_equals_sync_vector_env(mode, env_fn, options):
    use_subproc = env_fn.func is Careful or mode is AutoresetMode.NEXT_STEP
    ours = ToGymVectorEnv(vectorize_gym(3, env_fn, use_subproc=use_subproc), mode)
    theirs = SyncVectorEnv([env_fn] * 3, autoreset_mode=mode)
    assert isinstance(ours, gymnasium.vector.VectorEnv)
    assert ours.metadata["autoreset_mode"] is mode
    for name in "observation_space", "action_space", "single_action_space", "render_mode":
        assert getattr(ours, name) == getattr(theirs, name)
    assert_same_runs(ours, theirs, mode, options=options)
    ours.close()


def test_vector_env_attributes_and_calls():
    ours = ToGymVectorEnv(vectorize_gym(3, lambda: gymnasium.Wrapper(Counter()), num_workers=2))
    theirs = SyncVectorEnv([Careful] * 3)
    for env in ours, theirs:
        env.set_attr("length", [1, 2, 3])
        env.set_attr("note", "same")
        assert env.get_attr("length") == (1, 2, 3)
        assert env.get_attr("note") == ("same",) * 3
        assert env.call("add", 1, other=2) == (3, 3, 3)
    assert_same_runs(ours, theirs, AutoresetMode.NEXT_STEP)
    assert ours.np_random_seed == (3, 4, 5)
    ours.close()


def test_the_first_reset_keeps_the_seed_of_vectorize_gym():
    env = ToGymVectorEnv(vectorize_gym(2, Counter, seed=8, use_subproc=False))
    theirs = SyncVectorEnv([Careful] * 2)
    assert_same(env.reset(), theirs.reset(seed=8))
    assert_same(env.reset(), theirs.reset())


def test_gymnasium_wrappers_on_top():
    def wrapped(env):
        env = vector_wrappers.NormalizeObservation(vector_wrappers.RecordEpisodeStatistics(env))
        return vector_wrappers.NormalizeReward(env)

    ours = wrapped(ToGymVectorEnv(vectorize_gym(3, env_kwargs=CARTPOLE, use_subproc=False)))
    theirs = wrapped(SyncVectorEnv([partial(gymnasium.make, **CARTPOLE)] * 3))
    assert_same(ours.reset(seed=0), theirs.reset(seed=0))
    for ac in np.random.default_rng(0).integers(2, size=(100, 3)):
        assert_same(ours.step(ac)[:4], theirs.step(ac)[:4])
    assert list(ours.env.env.return_queue) == list(theirs.env.env.return_queue) != []
    ours.close()


class Doubled(gym3lite.ObservationWrapper):
    can_defer_resets = True

    def observation(self, ob):
        return 2 * ob

    def act(self, ac):
        super().act(9 - np.asarray(ac))


class Borrowing(ToGymVectorEnv):
    def __del__(self):
        """Before gymnasium 1.3, dropping a vector env closes it."""


@pytest.fixture(scope="module")
def doubled(share):
    return share(
        lambda: Doubled(gym3lite.ConcatEnv([vectorize_gym(2, Counter), FromGymEnv(Counter())]))
    )


@pytest.mark.parametrize("mode", AutoresetMode)
def test_our_wrappers_underneath(doubled, mode):
    def make_theirs():
        env = gymnasium.wrappers.TransformObservation(Careful(), lambda ob: 2 * ob, None)
        return gymnasium.wrappers.TransformAction(env, lambda ac: 9 - ac, None)

    ours = Borrowing(doubled, mode)
    assert_same_runs(ours, SyncVectorEnv([make_theirs] * 3, autoreset_mode=mode), mode)


def test_episode_stats_do_not_count_the_reset_step():
    env = ToGymVectorEnv(gym3lite.EpisodeStatsWrapper(FromGymEnv(Counter(2))))
    env.reset()
    infos = [env.step([3])[4] for _ in range(6)]
    found = [(one["episode_return"][0], one["episode_length"][0]) for one in infos[1::3]]
    assert found == [(6, 2), (6, 2)]
    assert sum("episode_return" in one for one in infos) == 2


def test_an_env_says_which_mode_it_supports():
    with pytest.raises(NotSupportedError, match="SAME_STEP"):
        ToGymVectorEnv(testing.TimingEnv())
    env = ToGymVectorEnv(testing.TimingEnv(episode_len=1), AutoresetMode.SAME_STEP)
    env.reset()
    assert env.step([0])[2].all()


def test_disabled_mode_refuses_to_step_an_ended_row():
    env = ToGymVectorEnv(FromGymEnv(Counter(1)), AutoresetMode.DISABLED)
    env.step([0])
    with pytest.raises(ValueError, match="reset_mask"):
        env.step([0])


def test_batched_infos_and_text_lose_nothing():
    kwargs = [{"result": lambda value=value: {"info": {"x": value}}} for value in (0, 0.7)]
    env = ToGymVectorEnv(vectorize_gym(2, Scripted, kwargs, use_subproc=False))
    assert env.step([0, 0])[4]["x"].tolist() == [0, 0.7]
    env = ToGymVectorEnv(FromGymEnv(Echo(spaces.Text(5))))
    assert env.step(("hello",))[0] == ("hello",)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_from_sync_vector_env_equals_vectorize_gym(mode):
    ours = FromGymVectorEnv(SyncVectorEnv([Careful] * 3, autoreset_mode=mode), seed=2)
    plan = actions(ours, 20)
    with vectorize_gym(3, Counter, seed=2, use_subproc=False) as reference:
        assert_same(play(ours, plan), play(reference, plan))


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("num", [1, 3])
@pytest.mark.slow
def test_from_async_vector_env_without_shared_memory(wrapped, num):
    vector = gymnasium.vector.AsyncVectorEnv([Careful] * num, shared_memory=False)
    vector = vector_wrappers.ClipReward(vector, 0, 9) if wrapped else vector
    with FromGymVectorEnv(vector, seed=2) as ours, vectorize_gym(num, Counter, seed=2) as reference:
        plan = actions(ours, 12)
        for env in ours, reference:
            play(env, plan[:2])
            env.reset(mask=np.arange(num) == 0)  # so that rows end at different steps
        assert_same(play(ours, plan), play(reference, plan))


def assert_every_step_is_cartpole(env):
    plan, physics = actions(env, 150), gymnasium.make(**CARTPOLE).unwrapped
    shown = play(env, plan)
    for ac, before, (rew, ob, first, infos) in zip(plan, shown, shown[1:], strict=False):
        assert (rew == 1).all()
        assert (abs(ob[first]) <= 0.05).all()
        for index, info in enumerate(infos):
            physics.reset()
            physics.state = before[1][index].astype(float)
            expected, _, terminated, _, _ = physics.step(ac[index])
            assert np.allclose(info.get("final_ob", ob[index]), expected, atol=1e-5)
            assert first[index] == terminated
    assert sum(first.sum() for _, _, first, _ in shown) > 15


def test_from_gymnasiums_vector_cartpole():
    vector = gymnasium.make_vec("CartPole-v1", 4, "vector_entry_point")
    assert_every_step_is_cartpole(FromGymVectorEnv(vector, seed=0))


@needs("envpool")
def test_from_envpool():
    import envpool

    with FromGymVectorEnv(envpool.make_gymnasium("CartPole-v1", num_envs=4, seed=0)) as env:
        assert_every_step_is_cartpole(env)
    with pytest.raises(ValueError, match="batch_size=4"):
        FromGymVectorEnv(envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2))


@needs("ale_py")
def test_from_ale_vector_env():
    from ale_py.vector_env import AtariVectorEnv

    make = partial(AtariVectorEnv, "pong", 2, max_num_frames_per_episode=120)
    with pytest.raises(NotSupportedError, match="SAME_STEP"):
        FromGymVectorEnv(make())
    env, native = (
        FromGymVectorEnv(make(autoreset_mode="SameStep"), 0),
        make(autoreset_mode="SameStep"),
    )
    plan = actions(env, 70)
    start, *shown = play(env, plan)
    assert_same(start[1], native.reset(seed=0)[0])
    for ac, (_, ob, first, infos) in zip(plan, shown, strict=True):
        expected, _, terminated, truncated, info = native.step(ac)
        assert_same((ob, first), (expected, terminated | truncated))
        for index in np.flatnonzero(first):
            assert_same(infos[index]["final_ob"], info["final_obs"][index])
    assert sum(first.sum() for _, _, first, _ in shown) >= 2


def test_a_vector_env_that_ignores_the_mask_is_refused():
    class Deaf(SyncVectorEnv):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)

    with pytest.raises(NotSupportedError, match="one row at a time"):
        FromGymVectorEnv(Deaf([Careful] * 2)).observe()

    class Forgetful(SyncVectorEnv):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed, options=options and {})

    forgetful = FromGymVectorEnv(Forgetful([Careful] * 2))
    for _ in range(2):
        with pytest.raises(NotSupportedError, match="one row at a time"):
            forgetful.observe()
    with pytest.raises(NotSupportedError, match="SAME_STEP"):
        FromGymVectorEnv(vector_wrappers.RecordEpisodeStatistics(SyncVectorEnv([Careful] * 2)))
    twice = ToGymVectorEnv(FromGymVectorEnv(SyncVectorEnv([Careful] * 2)), "SameStep")
    with pytest.raises(NotSupportedError, match="cannot set 'length'"):
        twice.set_attr("length", [1, 2])
    heeding = vector_wrappers.ClipReward(SyncVectorEnv([Careful] * 2), 0, 1)
    assert play(FromGymVectorEnv(heeding), [[5, 5]] * 6)[-1][0].tolist() == [1, 1]


@pytest.mark.parametrize("mode", ["NextStep", "no such mode"])
def test_a_refused_env_stays_open(mode):
    class Dropping(ToGymVectorEnv):
        def __del__(self):  # as before gymnasium 1.3
            if not self.closed:
                self.close()

    class Closable(testing.TimingEnv):
        closed = False

        def close(self):
            self.closed = True

    with pytest.raises((NotSupportedError, ValueError)):
        Dropping(env := Closable(), mode)
    gc.collect()
    assert not env.closed
