"""A wrapper or an adapter refuses the wrong kind of object at once, and says what to do."""

from functools import partial

import gymnasium
import pytest
from envs import Counter, Faulty, count_closed
from helpers import case, needs

import gym3lite
from gym3lite import testing

TAKE_AN_ENV = [
    *map(
        case,
        [
            gym3lite.Wrapper,
            gym3lite.ObservationWrapper,
            gym3lite.StepWatcher,
            gym3lite.AsynchronousWrapper,
            gym3lite.ChannelsFirstWrapper,
            gym3lite.EpisodeStatsWrapper,
            gym3lite.ViewerWrapper,
            gym3lite.ToGymEnv,
            gym3lite.ToGymVectorEnv,
            testing.AssertSpacesWrapper,
        ],
    ),
    case(partial(gym3lite.ExtractDictObWrapper, key="x"), name="ExtractDictObWrapper"),
    case(partial(gym3lite.TrajectoryRecorderWrapper, directory="out"), name="trajectories"),
    case(partial(gym3lite.VideoRecorderWrapper, directory="out"), name="videos"),
    case(lambda env: gym3lite.ConcatEnv([env]), name="ConcatEnv"),
    case(gym3lite.ToBaselinesVecEnv, modules=["stable_baselines3"]),
]
FROM_OTHERS = [
    gym3lite.FromGymEnv,
    gym3lite.FromDmEnv,
    gym3lite.FromGymVectorEnv,
    gym3lite.FromBaselinesVecEnv,
    gym3lite.FromGym3Env,
]


def vector():
    return gymnasium.vector.SyncVectorEnv([Faulty])


@pytest.mark.parametrize("wrap", TAKE_AN_ENV)
def test_what_is_not_an_env(wrap):
    for value, remedy in [
        (Counter(), "got Counter: .* FromGymEnv"),
        (vector(), "FromGymVectorEnv"),
        (testing.TimingEnv, "call it first"),
        ("CartPole-v1", "vectorize_gym"),
        (None, "got NoneType$"),
    ]:
        with pytest.raises(TypeError, match=f"needs a gym3lite.Env, .*{remedy}"):
            wrap(value)


@pytest.mark.parametrize("wrap", [*TAKE_AN_ENV, *FROM_OTHERS])
def test_a_pool_or_a_manager_is_left_as_it_is(wrap):
    with (
        gym3lite.EnvPool(1, Counter, use_subproc=False) as pool,
        gym3lite.EnvManager(1, Counter, use_subproc=False) as manager,
        gym3lite.BatchSimulator(Counter, use_subproc=False) as simulator,
    ):
        for value in pool, manager, simulator:
            with pytest.raises(TypeError, match="wrap each env inside its env_fn"):
                wrap(value)
        assert pool.recv()[3].all()
        assert manager.step({0: 2})[0].reward == 2


@pytest.mark.parametrize(
    ("adapter", "make", "remedy"),
    [
        (gym3lite.FromGymEnv, vector, "FromGymVectorEnv"),
        (gym3lite.FromGymEnv, lambda: Counter, "call it first"),
        (gym3lite.FromGymVectorEnv, Faulty, "FromGymEnv"),
        (gym3lite.FromGymVectorEnv, testing.TimingEnv, "an Env already"),
        (gym3lite.FromBaselinesVecEnv, vector, "FromGymVectorEnv"),
        (gym3lite.FromBaselinesVecEnv, Faulty, "FromGymEnv"),
        (gym3lite.FromGym3Env, Faulty, "FromGymEnv"),
    ],
)
def test_the_wrong_adapter(adapter, make, remedy):
    value = make()
    with pytest.raises(TypeError, match=f"^{adapter.__name__} needs .*{remedy}"):
        adapter(value)
    assert count_closed() == 0


@needs("gym3", "stable_baselines3")
def test_other_libraries_batches_are_recognised():
    import gym3
    from stable_baselines3.common.vec_env import DummyVecEnv

    for wrap in gym3lite.Wrapper, gym3lite.FromGymEnv:
        with pytest.raises(TypeError, match="FromGym3Env"):
            wrap(gym3.testing.TimingEnv())
        with pytest.raises(TypeError, match="FromBaselinesVecEnv"):
            wrap(DummyVecEnv([Counter]))


@pytest.mark.parametrize("join", [gym3lite.ConcatEnv, gym3lite.CachedEnvWrapper])
def test_one_env_in_place_of_a_list(join):
    with pytest.raises(TypeError, match="needs a list"):
        join(testing.TimingEnv())
