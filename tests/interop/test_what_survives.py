"""What an env declares or returns reaches the user through each adapter."""

import pickle
import threading

import gymnasium
import pytest
from envs import Counter
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from helpers import assert_same, case, needs

import gym3lite
from gym3lite import FromGymEnv, ToBaselinesVecEnv, ToGymEnv, ToGymVectorEnv, vectorize_gym

pytestmark = pytest.mark.usefixtures("no_leaks")


class Dice(spaces.Discrete):
    pass


class Described(Counter):
    metadata = {"render_modes": ["ansi", "rgb_array"], "author": "us"}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.action_space = Dice(10, seed=4)


@pytest.mark.parametrize(
    "adapt", [ToGymEnv, ToGymVectorEnv, case(ToBaselinesVecEnv, modules=["stable_baselines3"])]
)
def test_spaces_and_metadata(adapt):
    original = SyncVectorEnv([Described]) if adapt is ToGymVectorEnv else Described()
    with vectorize_gym(1, Described, use_subproc=adapt is not ToGymEnv) as batch:
        env = adapt(batch)
    assert isinstance(getattr(env, "single_action_space", env.action_space), Dice)
    assert env.metadata == original.metadata
    for _ in range(9):
        assert_same(env.action_space.sample(), original.action_space.sample())


def test_a_space_that_cannot_be_used_is_rebuilt():
    def make():
        env = Described()
        env.action_space.lock = threading.Lock()
        return env

    with ToGymEnv(vectorize_gym(1, make)) as env:
        assert env.action_space == spaces.Discrete(10)
    narrowed = gym3lite.Wrapper(FromGymEnv(Described()), ac_space=gym3lite.types.discrete_scalar(3))
    assert ToGymEnv(narrowed).action_space == spaces.Discrete(3)


class Talkative(gymnasium.Wrapper):
    """Its infos use the keys with which gym3lite tells of an episode's end."""

    def __init__(self):
        super().__init__(Counter(2))

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0].copy(), {"final_ob": 1}

    def step(self, action):
        ob, *result, _ = super().step(action)
        return ob.copy(), *result, {"terminated": 2, "truncated": 3, "own_info": 4, "reset_info": 5}


@pytest.mark.parametrize(
    ("mode", "of_vector_env"), [("NextStep", False), ("SameStep", False), ("SameStep", True)]
)
def test_the_envs_own_info_keys(mode, of_vector_env):
    if of_vector_env:
        batch = gym3lite.FromGymVectorEnv(SyncVectorEnv([Talkative]))
    else:
        batch = FromGymEnv(Talkative())
    ours, theirs = ToGymVectorEnv(batch, mode), SyncVectorEnv([Talkative], autoreset_mode=mode)
    assert_same(ours.reset(seed=0), theirs.reset(seed=0))
    for action in range(6):
        assert_same(ours.step([action]), theirs.step([action]))


@needs("pygame")
@pytest.mark.parametrize("given_to", ["env", "batch"])
def test_a_list_of_frames(given_to):
    listing = {"render_mode": "rgb_array_list"}
    kwargs = {"id": "CartPole-v1", **(listing if given_to == "env" else {})}
    with vectorize_gym(2, env_kwargs=kwargs, **(listing if given_to == "batch" else {})) as batch:
        ours, theirs = (
            ToGymVectorEnv(batch),
            gymnasium.make_vec("CartPole-v1", 2, "sync", **listing),
        )
        for env in ours, theirs:
            env.reset(seed=0)
            env.step([0, 1])
        assert ours.render_mode == "rgb_array_list"
        assert_same(ours.render(), theirs.render())
        theirs.close()  # it has started pygame, which may hold descriptors


def test_a_missing_attribute_is_an_attribute_error():
    with gym3lite.ConcatEnv([vectorize_gym(2, Counter, num_workers=1)]) as batch:
        env = ToGymVectorEnv(batch)
        for call in env.get_attr, env.call:
            with pytest.raises(AttributeError, match="nothing") as caught:
                call("nothing")
            assert isinstance(caught.value, gym3lite.SubprocError)
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_the_parts_of_a_plain_space_are_seeded_apart():
    env = Counter()
    env.action_space = spaces.Tuple([spaces.Discrete(100)] * 2)
    found, expected = (
        ToGymEnv(FromGymEnv(env)).action_space,
        spaces.Tuple(map(spaces.Discrete, [100] * 2)),
    )
    assert found.seed(1) == expected.seed(1)
    assert found.sample() == expected.sample()
