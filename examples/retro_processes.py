"""Retro allows one emulator per process, so each gets its own. Needs gym3lite[retro]."""

import numpy as np
import stable_retro

import gym3lite


def make_airstriker() -> object:
    return stable_retro.make("Airstriker-Genesis-v0", render_mode=None)


with gym3lite.vectorize_gym(4, make_airstriker, timeout=60, max_restarts=3) as env:
    score = np.zeros(env.num)
    for _ in range(600):
        env.act(gym3lite.types_np.sample(env.ac_space, (env.num,)))
        rew, ob, first = env.observe()
        score += rew

print(f"frames: {ob.shape}, scores: {score}")
