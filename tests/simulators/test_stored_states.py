"""States that a release saved still open. Never write a fixture again."""

import pickle
from functools import partial
from importlib.metadata import version

import gymnasium
import numpy as np
import pytest
from envs import WINDOWS, make_dm, make_retro
from helpers import TESTS, actions, assert_same, case, needs, play, windows

import gym3lite
from gym3lite import FromGymEnv, ToGymEnv, testing

gym = partial(gymnasium.make, max_episode_steps=30)


def stored(name, format_version=1):
    return [(TESTS / "fixtures" / f"state-v{format_version}-{name}.bin").read_bytes()]


FIXTURES = {
    "cartpole": lambda: gym3lite.EpisodeStatsWrapper(FromGymEnv(gym("CartPole-v1"), seed=0)),
    "hopper": lambda: FromGymEnv(gym("Hopper-v5"), seed=0),
    "reacher": lambda: gym3lite.FromDmEnv(make_dm("reacher", "easy", time_limit=0.6), seed=0),
    "pong": lambda: FromGymEnv(gym("ale_py:ALE/Pong-v5"), seed=0),
    "airstriker": lambda: FromGymEnv(make_retro(), seed=0),
}


@pytest.mark.parametrize(
    "name",
    [
        case("cartpole"),
        case("hopper", modules=["mujoco"]),
        case("reacher", modules=["dm_control"]),
        case("pong", modules=["ale_py"]),
        case("airstriker", modules=["stable_retro"]),
    ],
)
@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_stored_states_still_open(name, format_version):
    """Each fixture was saved 20 steps into this plan."""
    if name == "hopper" and tuple(map(int, version("mujoco").split(".")[:2])) < (3, 5):
        pytest.skip("before MuJoCo 3.5 this plan leads elsewhere")
    with FIXTURES[name]() as env:
        plan = actions(env, 50)
        expected = play(env, plan)[20:]
        env.set_state(stored(name, format_version))
        if name == "pong" and WINDOWS:  # which reads the generator for sticky actions another way
            plan, expected = plan[:20], expected[:1]
        for found, wanted in zip(play(env, plan[20:]), expected, strict=True):
            # Another processor may round physics differently from the one that saved the state.
            close = gym3lite.types.multimap(np.allclose, found[:3], wanted[:3])
            assert close == gym3lite.types.multimap(lambda _: True, close)
            assert found[3][0].keys() == wanted[3][0].keys()
            assert found[3][0].get("episode_length") == wanted[3][0].get("episode_length")


@needs("mujoco")
@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_a_state_sets_the_physics_of_any_version_of_mujoco(format_version):
    hopper = gym("Hopper-v5")
    with FromGymEnv(hopper, seed=0) as env:
        before = hopper.unwrapped._get_obs()
        env.set_state(stored("hopper", format_version))
        assert_same(hopper.unwrapped._get_obs(), env.observe()[1][0])
        assert not np.allclose(hopper.unwrapped._get_obs(), before)


def test_a_state_from_an_episodes_last_step_in_next_step_mode():
    adapters = []

    def ended():
        env = FromGymEnv(gym("CartPole-v1", max_episode_steps=3), seed=0)
        adapter = gym3lite.ToGymVectorEnv(gym3lite.EpisodeStatsWrapper(env))
        assert [adapter.step([1])[3][0] for _ in range(3)] == [False, False, True]
        adapters.append(adapter)  # before gymnasium 1.3, dropping it closes the env
        return adapter.env

    restored, plan = ended(), [[0]] * 6
    play(restored, plan[:2])
    restored.set_state(stored("ended"))
    for found, wanted in zip(play(restored, plan), play(ended(), plan), strict=True):
        assert np.allclose(found[1], wanted[1])
        assert_same(found[::2], wanted[::2])
        assert found[3][0].get("episode_length") == wanted[3][0].get("episode_length")


NATIVE_ENVS = {
    "identity": lambda: gym3lite.EpisodeStatsWrapper(
        testing.IdentityEnv(gym3lite.types.discrete_scalar(5), episode_len=4)
    ),
    "padded": lambda: gym3lite.ConcatEnv([testing.FixedSequenceEnv()], pad=True),
}


@pytest.mark.parametrize("name", NATIVE_ENVS)
@windows
def test_a_state_that_holds_our_own_objects(name):
    """An Env under ToGymEnv is saved by its attributes, so this state names private classes."""
    if name == "identity" and np.__version__.startswith("1."):
        pytest.skip("numpy 2 pickled this RandomState, and numpy 1 cannot read that")
    original, restored = (FromGymEnv(ToGymEnv(NATIVE_ENVS[name]())) for _ in range(2))
    expected = play(original, [[1]] * 120)[6:]
    restored.set_state(stored(name))
    for found, wanted in zip(play(restored, [[1]] * 114), expected, strict=True):
        assert_same(found[:3], wanted[:3])
        assert found[3][0].get("episode_return") == wanted[3][0].get("episode_return")


def test_a_users_own_pickle_may_name_a_module_that_has_moved():
    """As from a subclass of IdentityEnv whose get_state() pickled its attributes."""
    tree_class = pickle.loads(b"cgym3lite._values\nTree\n.")
    assert tree_class(gym3lite.types.discrete_scalar(2), "ac").actions([1], 1) == [[1]]


@needs("pettingzoo")
def test_the_states_of_a_game():
    """Saved 3 steps into this plan, when one agent had left and another had just joined."""
    from games import Arena

    original, restored = (gym3lite.FromPettingZooEnv(Arena(), seed=seed) for seed in (0, 1))
    plan = [[1, 2, 3]] * 12
    restored.set_state([state for agent in "abc" for state in stored(f"game-{agent}", 2)])
    assert_same(play(restored, plan[3:]), play(original, plan)[3:])


def with_a_curriculum(cls, **options):
    return cls(2, env_kwargs={"id": "CartPole-v1", "max_episode_steps": 3}, seed=0, **options)


def collect(collector, steps):
    return collector.collect(lambda ob, first: np.random.randint(2, size=len(first)), steps)


def prepare_curriculum(collector):
    collector.replace(0, None, {"id": "CartPole-v1", "max_episode_steps": 4}, name="swapped")
    collect(collector, 5)
    collector.replace(1, None, {"id": "CartPole-v1", "max_episode_steps": 5}, name="pending")


def test_a_stored_record_still_opens():
    """It was saved after `prepare_curriculum`."""
    states = pickle.loads((TESTS / "fixtures" / "state-v3-records.pickle").read_bytes())
    build = partial(with_a_curriculum, gym3lite.Collector, recycle_after=3)
    with build() as resumed, build() as expected:
        prepare_curriculum(expected)
        resumed.set_state(states)
        for found, wanted in zip(collect(resumed, 14)[:9], collect(expected, 14)[:9], strict=True):
            assert np.allclose(found, wanted)
        assert resumed.row_names == ["swapped", "pending"]
