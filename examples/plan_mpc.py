"""Swing up dm_control's cartpole by sampling plans. Needs gym3lite[dm-control]."""

import os

import numpy as np
from numpy.typing import NDArray

import gym3lite

os.environ.setdefault("MUJOCO_GL", "disable")  # physics only

PLANS, KNOTS, HOLD, STEPS = 32, 10, 8, 400  # a plan holds each of its knots for HOLD steps
rng = np.random.default_rng(0)


def make_cartpole() -> object:
    from dm_control import suite

    return suite.load("cartpole", "swingup")


def improve(sim: gym3lite.BatchSimulator, plan: NDArray[np.float64]) -> NDArray[np.float64]:
    """The best of `plan` and some noisy copies, each played from the current state."""
    noise = rng.normal(size=(PLANS, KNOTS, 1)) * np.linspace(0, 1, PLANS)[:, None, None]
    plans = np.clip(plan + noise, -1, 1)
    returns = sim.rollout(plans.repeat(HOLD, axis=1)).rew.sum(axis=1)
    return np.array(plans[returns.argmax()])


with gym3lite.BatchSimulator(make_cartpole) as sim:
    sim.reset(seed=0)
    random_return = sim.rollout(rng.uniform(-1, 1, (8, STEPS, 1))).rew.sum(axis=1).mean()

    plan, planned_return = np.zeros((KNOTS, 1)), 0.0
    for _ in range(STEPS // HOLD):
        plan = improve(sim, plan)
        ob, rew = sim.step(plan[0], n_repeat_action=HOLD)[1:3]
        planned_return += rew
        plan = np.concatenate([plan[1:], [[0]]])

print(f"planner: {planned_return:.0f}, random agent: {random_return:.0f}")
print(f"cosine of the pole at the end: {ob['position'][1]:.2f}")
