"""A caller may catch Ctrl-C anywhere, and go on."""

import os
import random
import signal
import threading
import time
from functools import partial
from pathlib import Path

import protocols
import pytest
from envs import Counter
from helpers import case, eventually, posix, signal_own_process, start_script, within
from interrupting import LineInterrupter

import gym3lite

pytestmark = [pytest.mark.usefixtures("no_leaks"), pytest.mark.slow]

PRELUDE = "import signal, numpy as np, envs, gym3lite\n"
INTERRUPTED_LOOP = """
armed, caught, steps, total = False, 0, 0, 0

def on_interrupt(*_):
    global armed
    if armed:  # one interrupt per attempt, so that this script's own accounts stay whole
        armed = False
        raise KeyboardInterrupt

signal.signal(signal.SIGINT, on_interrupt)
print(flush=True)
rng = np.random.default_rng(0)
while caught < 1000:
    value, returned, extra = int(rng.integers(1, 10)), False, rng.integers(4)
    try:
        armed = True
        env.act(np.full(env.num, value))
        returned = True
        env.observe()
        if extra == 0:
            env.get_info()
        elif extra == 1:
            echoed = env.callmethod("add", [bytes(9000)] * env.num, [bytes([value])] * env.num)
            assert echoed == [bytes(9000) + bytes([value])] * env.num
        armed = False
    except KeyboardInterrupt:
        caught += 1
        if returned and rng.integers(2):  # go straight on, with the step still in flight
            steps, total = steps + 1, total + value
            continue
    (now,) = {info.get("steps", 0) for info in env.get_info()}
    assert now == steps + 1 or (now == steps and not returned), (now, steps)
    steps, total = now, total + value * (now - steps)
    assert env.observe()[1][:, 1].tolist() == [total] * env.num
signal.signal(signal.SIGINT, signal.SIG_IGN)
print("consistent")
"""
BUILD = "env = gym3lite.vectorize_gym(5, envs.Counter, num_workers=3)"


@posix
def test_thousands_of_interrupts(protocol):
    build = (
        f"import protocols, pytest; protocols.{protocol.__name__}(pytest.MonkeyPatch()); {BUILD}"
    )
    rng = random.Random(0)
    with start_script(PRELUDE + build + INTERRUPTED_LOOP, start_new_session=True) as caller:
        try:
            caller.stdout.readline()
            while caller.poll() is None:
                time.sleep(rng.uniform(0, 0.0006))
                rng.choice([os.kill, os.killpg])(caller.pid, signal.SIGINT)
            assert caller.communicate() == ("consistent\n", "")
        finally:
            caller.kill()


# A large reply makes every fast step a recalled one, so two protocols reach all of its lines.
@pytest.mark.parametrize(
    ("protocol", "spill"),
    [
        *(case(force, False, name=force.__name__) for force in protocols.ALL),
        case(protocols.only_fast_steps, True, name="large"),
        case(protocols.portable, True, name="large, portable"),
    ],
    indirect=["protocol"],
)
def test_an_interrupt_at_every_line(protocol, spill):
    padding = "x" * (70_000 if spill else 1)

    class Padded(Counter):
        def step(self, action):
            *result, info = super().step(action)
            return *result, {**info, "padding": padding}

    interrupter = LineInterrupter()
    steps = 0
    outcomes = set()
    calm_runs = 0
    with gym3lite.vectorize_gym(4, Padded, num_workers=2) as env:
        calls = [
            partial(env.act, [1] * 4),
            env.observe,
            env.get_info,
            partial(env.callmethod, "add", [padding] * 4, ["y"] * 4),
        ]
        while calm_runs < 20:  # some lines run only now and then
            calm_runs = 0 if interrupter.interrupts(calls) else calm_runs + 1
            (now,) = set(env.observe()[1][:, 1])
            outcomes.add(now - steps)
            steps = now
            assert [info.get("steps", 0) for info in env.get_info()] == [steps] * 4
            assert env.callmethod("add", [steps] * 4) == [steps] * 4
    assert outcomes == {0, 1}
    assert {"start_fast_step", "put", "_collect"} <= interrupter.functions()
    if protocol is protocols.recalled_steps:
        assert "_recall" in interrupter.functions()


class SlowToRestore(Counter):
    def get_state(self):
        return self.ob.copy()

    def set_state(self, state):
        Path("restoring").touch()
        time.sleep(1000)


@pytest.mark.parametrize("joined", [False, True])
def test_a_second_interrupt_breaks_into_a_hung_set_state(joined):
    def interrupt_twice():
        assert eventually(Path("restoring").exists)
        for pause in 1.5, 0:
            signal_own_process(signal.SIGINT)
            time.sleep(pause)

    env = gym3lite.SubprocEnv(SlowToRestore)
    env = gym3lite.ConcatEnv([gym3lite.FromGymEnv(Counter()), env]) if joined else env
    interrupter = threading.Thread(target=interrupt_twice)
    with env:
        states = env.get_state()
        interrupter.start()
        with within(2), pytest.raises(KeyboardInterrupt):
            env.set_state(states)
        interrupter.join()
