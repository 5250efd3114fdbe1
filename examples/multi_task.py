"""A small curriculum over unlike tasks in one padded batch, with a report for each task."""

import numpy as np
from numpy.typing import NDArray

import gym3lite

TASKS = ["CartPole-v1", "Acrobot-v1"]
SOLVED = {"CartPole-v1": 200, "Acrobot-v1": -120}  # the return at which a task needs no more rows
CANDIDATES = 8
Array = NDArray[np.float64]


def choose(weights: Array, ob: Array, ac_mask: Array) -> NDArray[np.int64]:
    """A linear policy for each row. CartPole has no third action, so the mask leaves that out."""
    logits = np.einsum("ro,roa->ra", ob, weights)
    return np.asarray(np.where(ac_mask, logits, -np.inf).argmax(axis=1))


rng = np.random.default_rng(0)
best = {task: (-np.inf, np.zeros((6, 3))) for task in TASKS}  # a return, and its weights

# The batch's spaces are fixed when it is built, so it starts with both tasks.
kwargs = [{"id": TASKS[row % 2]} for row in range(CANDIDATES)]
batch = gym3lite.vectorize_gym(CANDIDATES, env_kwargs=kwargs, pad=True, seed=0)
with gym3lite.EpisodeStatsWrapper(batch) as env:
    playing, weights = env.row_names, rng.normal(size=(env.num, 6, 3))
    while unsolved := [task for task in TASKS if best[task][0] < SOLVED[task]]:
        env.act(choose(weights, env.observe()[1], env.ac_mask))
        for row in np.flatnonzero(env.observe()[2]).tolist():
            # Random search: each episode tries new weights.
            score = env.get_info()[row]["episode_return"]
            if score > best[playing[row]][0]:
                best[playing[row]] = score, weights[row].copy()
            playing[row], weights[row] = env.row_names[row], rng.normal(size=(6, 3))
            if playing[row] not in unsolved:  # the curriculum: move on after this episode
                env.replace(row, None, {"id": unsolved[0]})
    print({task: playing.count(task) for task in TASKS}, "rows at the end")


def policy(ob: Array, first: Array, ac_mask: Array) -> NDArray[np.int64]:
    tasks = np.where(ac_mask[:, 2], TASKS[1], TASKS[0])
    return choose(np.array([best[task][1] for task in tasks]), ob, ac_mask)


kwargs = [{"id": task} for task in TASKS for _ in range(20)]
print(gym3lite.evaluate(policy, env_kwargs=kwargs, seeds=[*range(20)] * 2, pad=True))
