"""The reference: envs in a list, with no gym3lite code."""

import copy

import numpy as np
from envs import Traceable


class Row:
    """One env, and what its latest `step` or `reset` returned. Observations are scaled."""

    def __init__(self, index, scale=1):
        self.env, self.scale = Traceable(index), scale

    def reset(self, seed=None, options=None):
        ob, info = self.env.reset(seed=seed, options=options)
        self.ob, self.info = self.scale * ob, dict(info)
        self.rew, self.first, self.terminated, self.truncated = 0.0, True, False, False
        self.episode_return, self.episode_length, self.last_step = 0.0, 0, None

    def step(self, action):
        ob, self.rew, self.terminated, self.truncated, info = self.env.step(action)
        self.ob, self.info, self.first, self.last_step = self.scale * ob, dict(info), False, None
        self.episode_return += self.rew
        self.episode_length += 1

    @property
    def ended(self):
        return self.terminated or self.truncated

    def step_and_autoreset(self, action):
        """After an episode's end, `last_step` is this row as it was before the reset."""
        self.step(action)
        if self.ended:
            last_step = copy.copy(self)
            self.reset()
            self.rew, self.last_step = last_step.rew, last_step

    def native_info(self):
        last = self.last_step
        if last is None:
            return self.info
        ending = {"terminated": last.terminated, "truncated": last.truncated, "final_ob": last.ob}
        return {**last.info, **ending, "reset_info": self.info}


def seeded_rows(num, scale=1):
    rows = [Row(index, scale) for index in range(num)]
    reset_rows(rows, seed=0)
    return rows


def reset_rows(rows, seed=None, options=None, mask=None):
    for index, row in enumerate(rows):
        if mask is None or mask[index]:
            row.reset(seed + index if isinstance(seed, int) else seed and seed[index], options)


def column(rows, name, dtype=None):
    return np.array([getattr(row, name) for row in rows], dtype)
