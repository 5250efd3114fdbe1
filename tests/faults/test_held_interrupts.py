"""A Ctrl-C in the middle of what cannot be repeated waits for the end of the call."""

import os
from functools import partial

import pytest
from envs import SIGKILL, Counter
from helpers import (
    assert_same,
    before_call,
    ctrl_c,
    play,
    step,
)
from interrupting import LineInterrupter

import gym3lite
from gym3lite import EnvPool, vectorize_gym
from gym3lite._engine.single_envs import SingleEnvAdapter
from gym3lite._process.link import ProcessLink

pytestmark = pytest.mark.usefixtures("no_leaks")

TWO_ROWS = {
    "in process": lambda: vectorize_gym(2, Counter, use_subproc=False),
    "ConcatEnv": lambda: gym3lite.ConcatEnv([gym3lite.FromGymEnv(Counter()) for _ in range(2)]),
}


@pytest.mark.parametrize("kind", TWO_ROWS)
def test_an_interrupt_between_two_rows_still_steps_both(kind, monkeypatch):
    before_call(monkeypatch, Counter, "step", ctrl_c, skip=1)
    with TWO_ROWS[kind]() as env:
        with pytest.raises(KeyboardInterrupt):
            env.act([3, 4])
        assert env.observe()[0].tolist() == [3, 4]


@pytest.mark.parametrize("kind", TWO_ROWS)
def test_an_interrupt_between_two_resets_still_resets_both(kind, monkeypatch):
    before_call(monkeypatch, Counter, "reset", ctrl_c, skip=2)
    with TWO_ROWS[kind]() as env:
        step(env)
        with pytest.raises(KeyboardInterrupt):
            env.reset()
        assert env.observe()[2].tolist() == [True, True]


@pytest.mark.parametrize("kind", [*TWO_ROWS, "workers"])
def test_resets_are_deferred_in_all_rows_or_in_none(kind):
    interrupter = LineInterrupter(turns=2)
    with TWO_ROWS.get(kind, partial(vectorize_gym, 2, Counter))() as env:
        while interrupter.interrupts([env.defer_resets]):
            env.reset(options={"start": 4})
            assert step(env)[2].tolist() == [not env.resets_deferred] * 2
            env.defer_resets(enabled=False)


def test_an_interrupted_close_can_be_repeated():
    interrupter = LineInterrupter(turns=2)
    was_interrupted = True
    while was_interrupted:
        closed = []
        members = [gym3lite.testing.IdentityEnv() for _ in range(2)]
        for index, member in enumerate(members):
            member.close = partial(closed.append, index)
        env = gym3lite.ConcatEnv(members)
        was_interrupted = interrupter.interrupts([env.close])
        env.close()
        assert closed == [0, 1]


def test_an_interrupt_lets_a_single_env_finish_its_step(monkeypatch):
    before_call(monkeypatch, Counter, "step", ctrl_c)
    with gym3lite.FromGymEnv(Counter()) as env:
        with pytest.raises(KeyboardInterrupt):
            env.act([3])
        assert env.observe()[0].tolist() == [3]


@pytest.mark.parametrize("kind", TWO_ROWS)
def test_an_interrupted_set_state_restores_every_env(kind, monkeypatch):
    with TWO_ROWS[kind]() as env:
        states = env.get_state()
        saved = env.observe()
        step(env)
        before_call(monkeypatch, SingleEnvAdapter, "load", ctrl_c, skip=1)
        with pytest.raises(KeyboardInterrupt):
            env.set_state(states)
        assert_same(env.observe(), saved)


def test_an_interrupted_restart_is_completed(monkeypatch):
    with vectorize_gym(1, Counter, max_restarts=1) as env:
        os.kill(env.callmethod("pid")[0], SIGKILL)
        before_call(monkeypatch, ProcessLink, "destroy", ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            env.callmethod("pid")
        assert "restarted" in play(env, [[0]])[-1][3][0]


@pytest.mark.parametrize("call", ["recv", "send", "reset"])
def test_an_interrupted_pool_call_leaves_each_env_in_one_place(call):
    class Interrupting(set):
        def update(self, slots):
            super().update(slots)
            ctrl_c()

        def difference_update(self, slots):
            super().difference_update(slots)
            ctrl_c()

    with EnvPool(2, Counter, {"pause": 0.05}, num_workers=1) as pool:
        ready = pool._batch._ready
        if call != "recv":
            pool.recv()
        ready.received = Interrupting(ready.received)
        with pytest.raises(KeyboardInterrupt):
            getattr(pool, call)(*([[1, 1], [0, 1]] if call == "send" else []))
        ready.received = set(ready.received)
        if call != "send":  # which has not happened
            assert sorted(pool.recv()[0]) == [0, 1]
        pool.send([5, 5], [0, 1])
        assert pool.recv()[1].tolist() == [5, 5]
