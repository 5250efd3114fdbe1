"""`evaluate` starts and ends its own workers, so it is disturbed from inside its policy."""

import random
import signal
from functools import partial

import numpy as np
import pytest
from envs import Mortal

from gym3lite import evaluate

from . import fronts
from .disturbances import INTERRUPTS, Interrupter, Worker
from .model import Row
from .test_disturbed import SCALE

pytestmark = [pytest.mark.usefixtures("no_leaks"), pytest.mark.slow]
SEEDS = range(90)
TASKS = [{"row": seed % 4} for seed in SEEDS]
play = partial(evaluate, env_fn=Mortal, env_kwargs=TASKS, seeds=SEEDS, num=4, num_workers=2)


def score_in_the_model(seed):
    row = Row((0, 0, 0, -1, -1), task=seed % 4).reset(seed)
    while not row.ending:
        row = fronts.step_by_policy(row)
    return row.stats


def check(result):
    scores = np.column_stack([result.returns, result.lengths]).tolist()
    assert scores == [list(score_in_the_model(seed)) for seed in SEEDS]
    assert [info["ob"][4] for info in result.infos] == list(SEEDS)


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("seed", range(2 * SCALE))
def test_kills_change_no_score(seed, batch_size, caplog):
    rng, killers = random.Random(seed), []

    def policy(ob, first):
        if len(killers) < 4 and rng.random() < 0.2:
            killers.append(rng.choice(Worker.all()).send((rng.uniform(0, 0.001), signal.SIGKILL)))
        return fronts.policy(ob, first)

    check(play(policy, max_restarts=4, batch_size=batch_size))
    for killer in killers:
        killer.join()
    assert "restart 1 of 4" in caplog.text


@pytest.mark.parametrize("seed", range(3 * SCALE))
def test_an_interrupt_comes_out_and_leaves_nothing(seed):
    rng = random.Random(seed)
    number = rng.choice(list(INTERRUPTS))

    def policy(ob, first):
        if not interrupter.has_raised and rng.random() < 0.2:
            interrupter.set_timer(number, rng.uniform(2e-6, 5e-4))
        return fronts.policy(ob, first)

    with Interrupter() as interrupter, pytest.raises(INTERRUPTS[number]):
        interrupter.call(partial(play, policy), number, 0)
