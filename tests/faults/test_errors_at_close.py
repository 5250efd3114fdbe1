"""close() raises what nobody has been told, once everything is closed."""

import pytest
from envs import Faulty, count_closed
from helpers import CRASHED, needs, step

import gym3lite
from gym3lite import ConcatEnv, SubprocEnv, SubprocError, vectorize_gym

pytestmark = pytest.mark.usefixtures("no_leaks")

IN_STEP = {"fault": "raise", "when": "step"}
IN_CLOSE = {"fault": "raise", "when": "close"}


def test_an_error_in_the_last_act_is_raised(protocol):
    env = vectorize_gym(3, Faulty, [{}, IN_STEP, {}], num_workers=2)
    env.act([0, 0, 0])
    with pytest.raises(SubprocError, match=r"^env 1 raised in act\(\): KeyError") as caught:
        env.close()
    assert (caught.value.remote_type, count_closed()) == (KeyError, 3)
    env.close()


def test_a_crash_in_the_last_act_is_raised(make):
    env = make(kwargs={"fault": "segfault", "when": "step"})
    env.act([0] * env.num)
    with pytest.raises(SubprocError, match=f"^env {make.last} died in its last call.*{CRASHED}"):
        env.close()


def test_a_crash_that_max_restarts_covers_is_only_logged(caplog):
    with SubprocEnv(Faulty, {"fault": "os._exit", "when": "step"}, max_restarts=1) as env:
        env.act([0])
    assert "exit code 4" in caplog.text


def test_an_error_in_a_pools_last_step_is_raised():
    pool = gym3lite.EnvPool(2, Faulty, [{}, IN_STEP], num_workers=1)
    pool.recv()
    pool.send([0], [0])
    pool.send([0], [1])
    with pytest.raises(SubprocError, match=r"^env 1 raised in act"):
        pool.close()


@pytest.mark.parametrize("joins", [False, True])
def test_a_failed_step_is_reported_once(joins):
    members = [vectorize_gym(2, Faulty, IN_STEP, num_workers=2) for _ in range(1 + joins)]
    env = ConcatEnv(members) if joins else members[0]
    with pytest.raises(SubprocError):
        step(env)
    env.close()
    assert count_closed() == env.num


@pytest.mark.parametrize("use_subproc", [False, True])
def test_the_first_error_in_close_is_raised_and_the_others_are_logged(use_subproc, caplog):
    kwargs = [{}, IN_CLOSE, IN_CLOSE, {}]
    env = vectorize_gym(4, Faulty, kwargs, use_subproc=use_subproc)
    with pytest.raises(SubprocError if use_subproc else KeyError, match="broken on purpose"):
        env.close()
    assert count_closed() == 4
    assert ["broken on purpose" in text for text in caplog.messages] == [True]
    env.close()


def test_a_concat_env_closes_all_members_and_names_its_own_row():
    env = ConcatEnv([SubprocEnv(Faulty, kwargs) for kwargs in ({}, IN_CLOSE, {})])
    with pytest.raises(SubprocError, match=r"^env 1 raised in close\(\)"):
        env.close()
    assert count_closed() == 3


@pytest.mark.parametrize("use_subproc", [False, True])
def test_an_exception_on_its_way_is_not_hidden(use_subproc, caplog):
    with pytest.raises(ZeroDivisionError), vectorize_gym(2, Faulty, IN_CLOSE, use_subproc):
        raise ZeroDivisionError
    assert (count_closed(), len(caplog.messages)) == (2, 2)


@pytest.mark.parametrize(
    "name", ["AsyncVectorEnv", pytest.param("SubprocVecEnv", marks=needs("stable_baselines3"))]
)
def test_a_drop_in_raises_the_envs_own_class_and_is_closed(name):
    envs = getattr(gym3lite, name)([lambda: Faulty(**IN_CLOSE)])
    with pytest.raises(KeyError, match="raised in close"):
        envs.close()
    assert envs.closed
