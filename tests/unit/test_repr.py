"""Each public class describes itself."""

import inspect

import gymnasium
import pytest
from envs import Counter
from helpers import CARTPOLE, case

import gym3lite
from gym3lite import testing

IN_PROCESS = {"env_kwargs": CARTPOLE, "use_subproc": False}
SPACES = "ob_space=R[4], ac_space=D2[]"
IDENTITY = "IdentityEnv(num=1, ob_space=D2[], ac_space=D2[])"


def from_baselines():
    from stable_baselines3.common.vec_env import DummyVecEnv

    return gym3lite.FromBaselinesVecEnv(DummyVecEnv([Counter]))


def over_identity(kind, rest="", modules=()):
    expected = f"{kind.__name__}({IDENTITY}{rest})"
    return case(lambda: kind(testing.IdentityEnv()), expected, modules=modules, name=kind.__name__)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: gym3lite.vectorize_gym(3, **IN_PROCESS), f"InProcessEnv(num=3, {SPACES})"),
        (
            lambda: gym3lite.SubprocEnv(None, CARTPOLE),
            f"SubprocEnv(num=1, {SPACES}, num_workers=1)",
        ),
        (lambda: gym3lite.FromGymEnv(Counter()), "FromGymEnv(<Counter instance>)"),
        (
            lambda: gym3lite.FromGymVectorEnv(gymnasium.vector.SyncVectorEnv([Counter] * 2)),
            "FromGymVectorEnv(SyncVectorEnv, num=2)",
        ),
        case(
            from_baselines,
            "FromBaselinesVecEnv(DummyVecEnv, num=1)",
            modules=["stable_baselines3"],
            name="FromBaselinesVecEnv",
        ),
        (
            lambda: gym3lite.ConcatEnv([testing.IdentityEnv() for _ in range(9)]),
            f"ConcatEnv([{IDENTITY}, {IDENTITY}, {IDENTITY}, ...], num=9)",
        ),
        (
            lambda: gym3lite.EnvPool(3, batch_size=2, **IN_PROCESS),
            f"EnvPool(num=3, batch_size=2, num_workers=1, {SPACES})",
        ),
        (
            lambda: gym3lite.EnvManager(3, episode_num=5, **IN_PROCESS),
            f"EnvManager(num=3, episode_num=5, num_workers=1, {SPACES})",
        ),
        (lambda: gym3lite.Collector(3, **IN_PROCESS), f"Collector(num=3, num_workers=1, {SPACES})"),
        (lambda: gym3lite.BatchSimulator(**IN_PROCESS), f"BatchSimulator(num_workers=1, {SPACES})"),
        (
            lambda: gym3lite.CachedEnvWrapper([Counter(), Counter()]),
            "CachedEnvWrapper(2 instances of <Counter instance>)",
        ),
        over_identity(gym3lite.EpisodeStatsWrapper),
        over_identity(gym3lite.ToGymEnv),
        over_identity(gym3lite.ToGymVectorEnv, ", autoreset_mode=AutoresetMode.NEXT_STEP"),
        over_identity(gym3lite.ToBaselinesVecEnv, modules=["stable_baselines3"]),
    ],
)
def test_repr_before_and_after_closing(make, expected):
    made = make()
    try:
        assert repr(made) == expected
    finally:
        made.close()
    assert repr(made) == expected


def test_an_errors_repr_names_its_envs():
    error = gym3lite.SubprocError("died", [2], -9, "a long traceback")
    assert repr(error) == "SubprocError('died', env_indices=[2], exitcode=-9)"


@pytest.mark.parametrize("module", [gym3lite, gym3lite.types, testing])
def test_no_public_class_is_left_with_the_default(module):
    classes = filter(inspect.isclass, (getattr(module, name) for name in module.__all__))
    assert [kind for kind in classes if kind.__repr__ is object.__repr__] == []
