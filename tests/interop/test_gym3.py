"""Code that imports from gym3 needs only the package's name changed."""

import importlib
import inspect
import pkgutil

import numpy as np
import pytest
from helpers import needs

import gym3lite

NOT_INCLUDED = {"internal", "libenv", "scripts"}


@needs("gym3", "torch")
def test_gym3s_import_paths():
    import gym3

    checked = set()
    for _, name, _ in pkgutil.iter_modules(gym3.__path__):
        if name in NOT_INCLUDED or name.endswith("_test"):
            continue
        theirs, ours = (importlib.import_module(f"{one}.{name}") for one in ("gym3", "gym3lite"))
        for key, value in vars(theirs).items():
            is_own = callable(value) and getattr(value, "__module__", "") == theirs.__name__
            if is_own and not key.startswith("_") and key not in ("main", "pod_equals"):
                assert inspect.isclass(getattr(ours, key)) == inspect.isclass(value)
                if key in gym3.__all__:
                    assert getattr(gym3lite, key) is getattr(ours, key)
                checked.add(f"{name}.{key}")
    assert {"interop.ToGymEnv", "subproc.SubprocError", "viewer.ViewerWrapper"} <= checked


def timed_out_by_gym():
    """Its episodes end after two steps, in turn by a time limit and by themselves."""
    import gym3

    class Timed(gym3.Env):
        time = 0

        def observe(self):
            return np.ones(1), np.array([self.time % 2]), np.array([self.time % 2 == 0])

        def act(self, ac):
            self.time += 1

        def get_info(self):
            return [{"TimeLimit.truncated": True} if self.time % 4 == 2 else {}]

    return gym3lite.FromGym3Env(Timed(*[gym3.types.discrete_scalar(2)] * 2, num=1))


@needs("gym3", "stable_baselines3")
def test_stable_baselines3_gets_the_truncation_and_no_made_up_observation():
    envs = gym3lite.ToBaselinesVecEnv(timed_out_by_gym())
    envs.reset()
    steps = [envs.step([0]) for _ in range(4)]
    assert [(done[0], info[0]) for _, _, done, info in steps[1::2]] == [
        (True, {"TimeLimit.truncated": True}),
        (True, {"TimeLimit.truncated": False}),
    ]


@needs("gym3")
def test_gymnasium_gets_the_truncation_and_no_made_up_observation():
    envs = gym3lite.ToGymVectorEnv(timed_out_by_gym(), "SameStep")
    envs.reset()
    steps = [envs.step([0]) for _ in range(4)]
    assert [(step[2][0], step[3][0], list(step[4])) for step in steps[1::2]] == [
        (False, True, ["final_info", "_final_info"]),
        (True, False, ["final_info", "_final_info"]),
    ]


@needs("gym3")
def test_what_must_show_a_truncated_episodes_last_observation_refuses():
    single = gym3lite.ToGymEnv(timed_out_by_gym())
    single.reset()
    single.step(0)
    with pytest.raises(gym3lite.NotSupportedError, match="to bootstrap from"):
        single.step(0)
    with gym3lite.Collector(1, timed_out_by_gym, use_subproc=False) as collector:
        with pytest.raises(gym3lite.NotSupportedError, match="to bootstrap from"):
            collector.collect(lambda ob, first: [0], 2)
