"""The drop-ins with use_subproc=False, and their `envs`."""

import os
import threading
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from envs import Counter
from gymnasium.vector import AutoresetMode
from helpers import assert_same, case, needs

import gym3lite
from gym3lite import AsyncVectorEnv, SubprocVecEnv
from interop import test_like_gymnasium, test_subproc_vec_env
from interop.awkward import make

pytestmark = pytest.mark.usefixtures("no_leaks")

both_classes = pytest.mark.parametrize(
    "kind",
    [
        case(AsyncVectorEnv, name="gymnasium"),
        case(SubprocVecEnv, modules=["stable_baselines3"], name="sb3"),
    ],
)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("name", test_like_gymnasium.GYM_CASES)
def test_async_vector_env_gives_the_results_of_workers(name, mode):
    kwargs, plan = test_like_gymnasium.GYM_CASES[name]
    env_fn = partial(make, **kwargs)
    play = partial(test_like_gymnasium.run, AsyncVectorEnv, env_fn, plan, autoreset_mode=mode)
    assert_same(play(use_subproc=False), play(num_workers=1))


@needs("stable_baselines3")
@pytest.mark.parametrize("name", test_subproc_vec_env.SB3_CASES)
def test_subproc_vec_env_gives_the_results_of_workers(name):
    def play(**options):
        def build(env_fns, start_method):
            return SubprocVecEnv(env_fns, **options)

        return test_subproc_vec_env.run(build, partial(make, **kwargs), plan)

    kwargs, plan = test_subproc_vec_env.SB3_CASES[name]
    assert_same(play(use_subproc=False), play(num_workers=1))


@both_classes
def test_envs_are_the_scripts_own_objects(kind):
    own = [Counter(), Counter()]
    lock = threading.Lock()
    with closing(kind([lambda env=env: env for env in own], use_subproc=False)) as envs:
        assert envs.envs == tuple(own)
        assert envs.processes == []
        envs.set_attr("lock", lock)
        assert own[1].lock is lock
        assert envs.get_attr("ob")[1] is own[1].ob
        del own[0].lock, own[1].lock
        envs.reset()
        states = envs.get_state()
        envs.step([3, 4])
        assert [env.steps for env in own] == [1, 1]
        envs.set_state(states)
        envs.step([5, 6])
        assert [env.ob[1] for env in envs.envs] == [5, 6]


def test_objects_in_options_are_not_copied():
    class Keeping(Counter):
        def reset(self, *, seed=None, options=None):
            self.level = options.pop("level")
            return super().reset(seed=seed)

    level = Counter()
    with closing(AsyncVectorEnv([Keeping] * 2, use_subproc=False)) as envs:
        envs.reset(options={"level": level})
        assert [env.level for env in envs.envs] == [level, level]


@both_classes
def test_an_exception_arrives_unchanged_and_a_reset_repairs_the_batch(kind):
    error = KeyError("bad move")

    class Picky(Counter):
        def step(self, action):
            if action == 9:
                raise error
            return super().step(action)

    with closing(kind([Picky] * 2, use_subproc=False)) as envs:
        with pytest.raises(AttributeError):
            envs.get_attr("missing")
        assert envs.step([1, 2])[1].tolist() == [1, 2]
        for actions in [1, 9], np.array([1, 9]):
            with pytest.raises(KeyError) as caught:
                envs.step(actions)
            assert caught.value is error
            with pytest.raises(RuntimeError, match="stopped at env 1"):
                envs.step([1, 2])
            envs.reset()
            assert envs.step([1, 2])[1].tolist() == [1, 2]


@both_classes
def test_with_workers_envs_names_get_attr(kind):
    with closing(kind([Counter])) as envs:
        with pytest.raises(AttributeError, match=r"get_attr.*use_subproc=False"):
            envs.envs[0]
        envs.envs = "a subclass may use the name"
        assert envs.envs == "a subclass may use the name"


@needs("stable_baselines3")
def test_envs_is_found_through_sb3s_wrappers():
    from stable_baselines3.common.vec_env import VecNormalize

    with closing(VecNormalize(SubprocVecEnv([Counter], use_subproc=False))) as envs:
        assert type(envs.envs[0]) is Counter
    with closing(VecNormalize(SubprocVecEnv([Counter]))) as envs:
        with pytest.raises(AttributeError, match="get_attr"):
            envs.envs[0]


@both_classes
def test_options_that_need_workers_are_refused(kind):
    with pytest.raises(ValueError, match="need workers"):
        kind([Counter], use_subproc=False, timeout=5)


def test_make_vec():
    spec = gymnasium.envs.registration.EnvSpec("Counter-v0", Counter, disable_env_checker=True)
    with closing(gym3lite.make_vec(spec, 2, use_subproc=False)) as envs:
        assert envs.call("pid") == (os.getpid(),) * 2
        with closing(gym3lite.make_vec(envs.spec)) as again:
            assert len(again.envs) == 2
