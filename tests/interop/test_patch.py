"""gym3lite.patch, under which the original vector envs build the drop-ins."""

import os
import threading
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from envs import Counter, Unknown
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from helpers import START_METHODS, assert_same, needs, posix, run_script

import gym3lite

pytestmark = pytest.mark.usefixtures("two_cores")

CARTPOLE = partial(gymnasium.make, "CartPole-v1")


def count_workers(envs):
    with closing(envs):
        return len({process.pid for process in envs.processes})


def is_patched():
    with closing(AsyncVectorEnv([CARTPOLE])) as envs:
        return isinstance(envs, gym3lite.AsyncVectorEnv)


def test_gymnasiums_make_vec_gives_the_same_results_from_a_drop_in():
    def play(envs):
        with closing(envs):
            return [envs.spec, envs.reset(seed=0), *(envs.step([0, 1, 1]) for _ in range(30))]

    with gym3lite.patch():
        ours = gymnasium.make_vec("CartPole-v1", 3, "async")
    theirs = gymnasium.make_vec("CartPole-v1", 3, "async")
    assert (type(ours), type(theirs)) == (gym3lite.AsyncVectorEnv, AsyncVectorEnv)
    assert isinstance(ours, AsyncVectorEnv)
    assert_same(play(ours), play(theirs))


def test_a_call_holds_in_all_threads_until_it_is_closed():
    found = []
    with closing(gym3lite.patch(use_subproc=False)):
        thread = threading.Thread(target=lambda: found.append(is_patched()))
        thread.start()
        thread.join()
    assert found == [True]
    assert not is_patched()


def test_an_exception_undoes_it():
    with pytest.raises(KeyError), gym3lite.patch():
        raise KeyError
    assert not is_patched()


def test_the_newest_patch_counts_and_any_can_be_undone():
    with gym3lite.patch(num_workers=1) as outer:
        with gym3lite.patch():
            assert count_workers(AsyncVectorEnv([Unknown] * 2)) == 2
        assert count_workers(AsyncVectorEnv([Unknown] * 2)) == 1
        with gym3lite.patch(use_subproc=False):
            outer.close()
            assert count_workers(AsyncVectorEnv([Unknown] * 2)) == 0
        assert not is_patched()


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"num_wrokers": 2}, TypeError, "did you mean 'num_workers'"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"start_method": "thread"}, ValueError, "start_method"),
        ({"use_subproc": False, "timeout": 1}, ValueError, "need workers"),
    ],
)
def test_bad_options_are_refused_at_once(options, error, text):
    with pytest.raises(error, match=text):
        gym3lite.patch(**options)
    assert not is_patched()


@pytest.mark.parametrize(
    ("num", "arguments", "workers"),
    [
        (3, {}, 2),
        (1, {}, 1),
        (3, {"num_workers": 1}, 1),
        (3, {"max_concurrency": 1}, 1),
        (3, {"use_subproc": False}, 0),
    ],
)
def test_the_number_of_workers(num, arguments, workers):
    with gym3lite.patch(num_workers=2, timeout=60):
        assert count_workers(AsyncVectorEnv([Unknown] * num, **arguments)) == workers


@posix
def test_a_start_method_that_the_library_chooses_wins():
    class Marked(Counter):
        def is_fork(self):
            return "GYM3LITE_MARK" in vars(os)

    def forks(*arguments):
        with closing(AsyncVectorEnv([Marked], True, True, *arguments)) as envs:
            return envs.call("is_fork")[0]

    with pytest.MonkeyPatch.context() as marking, gym3lite.patch(start_method="spawn"):
        marking.setattr(os, "GYM3LITE_MARK", True, raising=False)
        assert [forks(), forks(None), forks("fork")] == [False, False, True]


def test_other_classes_take_no_options_from_it():
    with gym3lite.patch(num_workers=1):
        assert type(gymnasium.make_vec("CartPole-v1", 2, "sync")) is SyncVectorEnv
        assert count_workers(gym3lite.AsyncVectorEnv([Unknown] * 2)) == 2


def test_a_subclass_keeps_the_originals_workers():
    with gym3lite.patch():

        class Piped(gymnasium.vector.AsyncVectorEnv):
            pass

        with pytest.warns(UserWarning, match="its subclass Piped") as caught:
            envs = Piped([CARTPOLE])
    with closing(envs):
        assert caught[0].filename == __file__
        assert len(envs.parent_pipes) == 1
        assert envs.reset()[0].shape == (1, 4)


def test_a_worker_function_keeps_the_originals_workers():
    worker = gymnasium.vector.async_vector_env._async_worker
    with gym3lite.patch(), pytest.warns(UserWarning, match="`worker` function"):
        envs = AsyncVectorEnv([CARTPOLE], worker=worker)
    with closing(envs):
        assert type(envs) is AsyncVectorEnv
        assert envs.reset()[0].shape == (1, 4)


@needs("stable_baselines3")
def test_sb3_imported_before():
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    def play(envs):
        with closing(envs):
            return [envs.reset(), *(envs.step(np.array([0, 1]))[0] for _ in range(30))]

    with gym3lite.patch(num_workers=1):
        ours = make_vec_env("CartPole-v1", 2, seed=0, vec_env_cls=SubprocVecEnv)
        dummy = make_vec_env("CartPole-v1", 2, seed=0)
    assert type(dummy) is DummyVecEnv
    assert isinstance(ours, gym3lite.SubprocVecEnv)
    assert isinstance(ours, SubprocVecEnv)
    assert len({process.pid for process in ours.processes}) == 1
    assert_same(play(ours), play(dummy))


@needs("stable_baselines3")
def test_sb3_imported_afterwards():
    run_script("""
        import sys
        import gymnasium
        import gym3lite

        undo = gym3lite.patch(use_subproc=False)
        assert not {"torch", "stable_baselines3"} & sys.modules.keys()
        from stable_baselines3.common.vec_env import SubprocVecEnv

        if __name__ == "__main__":
            env_fns = [lambda: gymnasium.make("CartPole-v1")]
            assert len(SubprocVecEnv(env_fns, start_method=None).envs) == 1
            undo.close()
            envs = SubprocVecEnv(env_fns)
            assert type(envs) is SubprocVecEnv
            assert envs.reset().shape == (1, 4)
            envs.close()
    """)


@pytest.mark.parametrize("start_method", START_METHODS)
def test_at_the_top_of_a_script_it_holds_in_workers_too(start_method):
    out, err = run_script(f"""
        from gymnasium.vector import AsyncVectorEnv
        from envs import Counter
        import gym3lite

        undo = gym3lite.patch(start_method={start_method!r}, worker_init=lambda index: None)

        class Nesting(Counter):
            def inner_package(self):
                inner = AsyncVectorEnv([Counter], use_subproc=False)
                inner.close()
                return type(inner).__module__.partition(".")[0]

        if __name__ == "__main__":
            with gym3lite.patch(start_method={start_method!r}) as newer:
                envs = AsyncVectorEnv([Nesting] * 2)
            print(*envs.call("inner_package"))
            envs.close()
    """)
    assert (out, err) == ("gym3lite gym3lite\n", "")
