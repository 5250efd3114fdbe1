"""A ConcatEnv reports its members' failures as those of one batch."""

import os

import pytest
from envs import SIGKILL, Counter, Faulty, Saving, Scripted
from helpers import (
    CRASHED,
    case,
    step,
    within,
)

import gym3lite
from gym3lite import ConcatEnv, SubprocEnv, SubprocError, vectorize_gym

pytestmark = pytest.mark.usefixtures("no_leaks")


def rows(num):
    return vectorize_gym(num, Counter, use_subproc=False)


AFTER_THREE_ROWS = {
    "plain": lambda env: ConcatEnv([rows(3), env]),
    "wrapped": lambda env: ConcatEnv([rows(3), gym3lite.AsynchronousWrapper(env)]),
    "nested": lambda env: ConcatEnv([rows(2), ConcatEnv([rows(1), env])]),
}


@pytest.mark.parametrize("place", AFTER_THREE_ROWS)
def test_a_restart_names_the_row_of_the_whole_batch(place, caplog):
    kwargs = [{}, {"fault": "sigkill", "when": "step"}]
    with AFTER_THREE_ROWS[place](
        vectorize_gym(2, Faulty, kwargs, num_workers=2, max_restarts=1)
    ) as env:
        step(env)
        assert env.get_info()[4]["restarted"].startswith("env 4 died")
    assert "restart 1 of 1: env 4 died" in caplog.text


def test_a_cut_off_names_the_row_of_the_whole_batch():
    env = AFTER_THREE_ROWS["plain"](SubprocEnv(Saving, {"seconds": 100}, close_timeout=0.1))
    with pytest.raises(SubprocError, match=r"env 3 timed out in close\(\)"):
        env.close()


def test_a_bad_result_in_this_process_names_the_row_of_the_whole_batch():
    members = [Scripted(), Scripted(result=lambda: {"rew": "much"})]
    with (
        ConcatEnv(list(map(gym3lite.FromGymEnv, members))) as env,
        pytest.raises(ValueError, match=r"^env 1: the reward"),
    ):
        step(env)


def crashing(**options):
    return SubprocEnv(Faulty, {"fault": "segfault", "when": "step"}, **options)


def stuck(**options):
    return vectorize_gym(1, Faulty, {"fault": "hang", "when": "step"}, seed=0, **options)


@pytest.fixture
def _impatient(monkeypatch):
    monkeypatch.setattr("gym3lite._engine.protocol.STUCK_AFTER", 0.1)


@pytest.mark.usefixtures("_impatient")
@pytest.mark.parametrize(
    "members",
    [
        case(lambda: [rows(1), stuck(), crashing()], name="plain"),
        case(lambda: [ConcatEnv([rows(1), stuck()]), crashing()], name="stuck one nested"),
        case(lambda: [stuck(), ConcatEnv([rows(1), crashing()])], name="crashed one nested"),
        case(lambda: [rows(1), ConcatEnv([stuck(), crashing()])], name="both nested"),
        case(
            lambda: [*map(gym3lite.AsynchronousWrapper, [rows(1), stuck(), crashing()])],
            name="asynchronous",
        ),
    ],
)
def test_a_stuck_member_hides_no_crash(members):
    with ConcatEnv(members()) as env:
        env.act([0] * 3)
        for call in env.observe, env.get_info, env.reset, lambda: env.callmethod("pid"):
            with within(1), pytest.raises(gym3lite.SubprocError, match=rf"^env 2 died.*{CRASHED}"):
                call()


@pytest.mark.usefixtures("_impatient")
def test_a_stuck_method_hides_no_crash():
    with ConcatEnv([vectorize_gym(1, Faulty) for _ in range(2)]) as env:
        os.kill(env.callmethod("pid")[1], SIGKILL)
        with within(1), pytest.raises(gym3lite.SubprocError, match=r"^env 1 died"):
            env.callmethod("suffer", ["hang", None])


def test_a_slow_member_outlasts_a_restart_and_a_crash_of_another():
    slow = vectorize_gym(1, Counter, {"pause": 0.6})
    with ConcatEnv([slow, crashing(max_restarts=1)]) as env:
        assert step(env)[0].tolist() == [1, 0]
        with pytest.raises(gym3lite.SubprocError, match=r"^env 1 died"):
            step(env)
        assert step(slow)[0].tolist() == [1]


def test_an_error_that_is_kept_holds_no_members_memory(no_leaks):
    env = ConcatEnv([vectorize_gym(1, Counter), crashing()])
    with env, pytest.raises(SubprocError) as caught:
        step(env)
    no_leaks.assert_restored()
    assert caught.value.env_indices == [1]
