"""gym3lite.make_vec, for an id whose entry point builds the vector env itself."""

import threading
from contextlib import closing

import gymnasium
import pytest
from envs import Counter, Unknown
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from helpers import assert_same, posix

import gym3lite


def tasks(num_envs, kind=AsyncVectorEnv, env_fn=Unknown, **kwargs):
    return kind([env_fn] * num_envs, **kwargs)


TASKS = EnvSpec("Tasks-v0", vector_entry_point=tasks)


def count_workers(envs):
    with closing(envs):
        return len({process.pid for process in envs.processes})


@pytest.mark.parametrize("mode", [None, "vector_entry_point"])
def test_an_async_vector_env_becomes_the_drop_in(mode):
    ours = gym3lite.make_vec(TASKS, 2, mode, autoreset_mode="SameStep")
    theirs = gymnasium.make_vec(TASKS, 2, mode, autoreset_mode="SameStep")
    with closing(ours), closing(theirs):
        assert (type(ours), type(theirs)) == (gym3lite.AsyncVectorEnv, AsyncVectorEnv)
        assert ours.spec == theirs.spec
        assert ours.autoreset_mode is theirs.autoreset_mode
        assert_same(ours.reset(seed=0), theirs.reset(seed=0))
        assert_same(ours.step([1, 2]), theirs.step([1, 2]))


def test_it_gets_the_worker_options_and_so_does_one_from_its_spec():
    envs = gym3lite.make_vec(TASKS, 3, num_workers=1, vector_kwargs={"timeout": 60})
    assert count_workers(envs) == 1
    assert count_workers(gym3lite.make_vec(envs.spec)) == 1


def test_its_options_are_added_to_those_of_a_patch():
    with gym3lite.patch(num_workers=1, timeout=60):
        assert count_workers(gym3lite.make_vec(TASKS, 2)) == 1
        assert count_workers(gym3lite.make_vec(TASKS, 2, num_workers=2)) == 2
        assert count_workers(gym3lite.make_vec(TASKS, 2, use_subproc=False)) == 0


def test_a_sync_vector_env_is_returned_with_a_warning():
    with pytest.warns(UserWarning, match="Tasks-v0 has built a SyncVectorEnv"):
        assert type(gym3lite.make_vec(TASKS, 2, kind=SyncVectorEnv)) is SyncVectorEnv


def test_options_that_would_have_no_effect_are_refused():
    closed = []

    class Closing(Counter):
        def close(self):
            closed.append(True)

    with pytest.raises(ValueError, match=r"SyncVectorEnv.*num_workers"):
        gym3lite.make_vec(TASKS, 1, kind=SyncVectorEnv, env_fn=Closing, num_workers=1)
    assert closed == [True]
    with pytest.raises(gymnasium.error.Error, match="vector_kwargs"):
        gym3lite.make_vec(TASKS, 1, vector_kwargs={"autoreset_mode": "SameStep"})


def kind_built_here():
    with closing(AsyncVectorEnv([Counter])) as envs:
        return type(envs)


def test_other_threads_get_the_original_meanwhile():
    found = []

    def build(env_fns):
        thread = threading.Thread(target=lambda: found.append(kind_built_here()))
        thread.start()
        thread.join()
        return AsyncVectorEnv(env_fns)

    with closing(gym3lite.make_vec(TASKS, 1, kind=build)) as envs:
        assert [type(envs), *found] == [gym3lite.AsyncVectorEnv, AsyncVectorEnv]


@posix
def test_forked_workers_get_the_original():
    class Nesting(Counter):
        def is_patched(self):
            try:
                AsyncVectorEnv([Counter], use_subproc=False).close()
            except TypeError:  # the original has no such argument
                return False
            return True

    with closing(gym3lite.make_vec(TASKS, 1, env_fn=Nesting, context="fork")) as envs:
        assert envs.call("is_patched") == (False,)
