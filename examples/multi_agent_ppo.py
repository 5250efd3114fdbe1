"""One policy for all the agents of simple_spread. Needs gym3lite[pettingzoo,sb3] and mpe2."""

import numpy as np
import torch
from mpe2 import simple_spread_v4
from numpy.typing import NDArray
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize

import gym3lite

GAMES, STEPS = 16, 60_000


def mean_return(model: PPO | None, normaliser: VecNormalize) -> float:
    """That of an agent over 50 games, each of 25 steps. With no model, the team acts at random."""
    rng, total = np.random.default_rng(0), 0.0
    with gym3lite.vectorize_gym(50, simple_spread_v4.parallel_env, seed=1000) as env:
        for _ in range(25):
            ac: NDArray[np.int64] = gym3lite.types_np.sample(env.ac_space, (env.num,), rng)
            if model:
                ac, _ = model.predict(
                    normaliser.normalize_obs(env.observe()[1]), deterministic=True
                )
            env.act(ac)
            total += float(env.observe()[0].mean())
    return total


torch.set_num_threads(1)  # the network is tiny

# Each agent is a row, so PPO sees 48 envs that share its parameters.
batch = gym3lite.vectorize_gym(GAMES, simple_spread_v4.parallel_env)
envs = VecNormalize(gym3lite.ToBaselinesVecEnv(batch), gamma=0.9)
model = PPO(
    "MlpPolicy",
    envs,
    2e-3,
    n_steps=25,
    batch_size=200,
    n_epochs=5,
    gamma=0.9,
    gae_lambda=0.8,
    seed=0,
)
model.learn(STEPS)
envs.close()
print(f"trained team: {mean_return(model, envs):.1f}, random team: {mean_return(None, envs):.1f}")
