"""A call that fails partway leaves every row whole, and shows it as it is."""

import os

import pytest
from envs import SIGKILL, Counter, Tally
from helpers import (
    assert_same,
    play,
    step,
)

from gym3lite import SubprocError, vectorize_gym

pytestmark = pytest.mark.usefixtures("no_leaks")

both = pytest.mark.parametrize("options", [{"use_subproc": False}, {"num_workers": 1}], ids=str)


@both
def test_a_method_reaches_every_env_even_if_one_raises(options):
    class Fussy(Counter):
        def set_length(self, length):
            self.length = int(length)

    with vectorize_gym(2, Fussy, **options) as env:
        with pytest.raises((ValueError, SubprocError), match="invalid literal"):
            env.callmethod("set_length", ["one", "1"])
        assert step(env)[2].tolist() == [False, True]


@both
def test_a_batch_shows_what_a_failed_method_changed(options):
    class Clumsy(Tally):
        def stumble(self):
            self.act([5])
            raise KeyError

    with vectorize_gym(1, Clumsy, **options) as env:
        assert env.get_info() == [{"steps": 0}]
        with pytest.raises((KeyError, SubprocError)):
            env.callmethod("stumble")
        assert (env.observe()[1].tolist(), env.get_info()) == ([5], [{"steps": 1}])


class Picky(Counter):
    """Finds out only while it restores that it cannot take a sum of 9."""

    restores = 0

    def get_state(self):
        return self.ob.copy()

    def set_state(self, state):
        if state[1] == 9:
            raise ValueError("not that one")
        self.ob[:] = state
        self.restores = self.restores + 1


@both
def test_a_corrupt_state_is_refused_before_any_env_is_touched(options):
    with vectorize_gym(2, Picky, **options) as env:
        with pytest.raises(ValueError, match="env 1"):
            env.set_state([env.get_state()[0], b"corrupt"])
        assert env.call_on_envs([lambda env: env.restores] * 2) == [0, 0]


@pytest.mark.parametrize("lost", [False, True])
def test_set_state_rolls_back_when_one_env_refuses(lost):
    with vectorize_gym(2, Picky, num_workers=1, max_restarts=1) as env:
        env.act([1, 9])
        states = env.get_state()
        now = play(env, [[1, 1]])[-1]
        if lost:
            os.kill(env.callmethod("pid")[0], SIGKILL)
        with pytest.raises(ValueError, match="not that one"):
            env.set_state(states)
        assert_same(play(env, [])[0], now)
        assert ("restarted" in play(env, [[1, 1]])[-1][3][0]) == lost
