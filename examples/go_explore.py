"""Go-Explore on Montezuma's Revenge, until it has the first key. Needs gym3lite[atari].

It keeps a saved state for each cell (a place in the game), returns to cells that it has seldom
chosen, and explores from them at random.
"""

from dataclasses import dataclass

import gymnasium
import numpy as np

import gym3lite

BATCH, HORIZON = 32, 5
ROOM, X, Y = 3, 42, 43  # addresses in the game's memory


def make_env() -> gymnasium.Env[np.ndarray, int]:
    return gymnasium.make(
        "ale_py:ALE/MontezumaRevenge-v5",
        obs_type="ram",
        frameskip=16,
        repeat_action_probability=0.0,
    )


@dataclass
class Cell:
    """The best known way to a place."""

    state: bytes
    path: list[int]
    score: float
    times_chosen: int = 0


def explore(sim: gym3lite.BatchSimulator, rng: np.random.Generator) -> Cell:
    best = Cell(sim.reset(seed=0)[0], [], 0.0)
    archive: dict[object, Cell] = {"start": best}
    while not best.score:
        cells = list(archive.values())
        weights = np.array([1 / (1 + cell.times_chosen) ** 2 for cell in cells])
        starts = [cells[i] for i in rng.choice(len(cells), BATCH, p=weights / weights.sum())]
        plans = rng.integers(18, size=(BATCH, HORIZON))
        result = sim.rollout(plans, [cell.state for cell in starts], keep=["ob", "infos", "states"])
        for index, start in enumerate(starts):
            start.times_chosen += 1
            for time, ram in enumerate(result.steps["ob"][index]):
                if result.steps["infos"][index][time]["lives"] < 6:
                    break
                path = start.path + plans[index, : time + 1].tolist()
                score = start.score + result.rew[index, : time + 1].sum()
                place = ram[ROOM], ram[X] // 8, ram[Y] // 8, score
                if place not in archive or len(path) < len(archive[place].path):
                    archive[place] = Cell(result.steps["states"][index][time], path, score)
                    best = max(best, archive[place], key=lambda cell: cell.score)
    return best


with gym3lite.BatchSimulator(make_env) as simulator:
    found = explore(simulator, np.random.default_rng(0))

env = make_env()
env.reset(seed=0)
replayed = sum(float(env.step(action)[1]) for action in found.path)
print(f"found: {found.score:.0f}, replayed in gymnasium: {replayed:.0f}, steps: {len(found.path)}")
