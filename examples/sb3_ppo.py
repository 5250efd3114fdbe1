"""Train PPO on CartPole through stable-baselines3. Needs gym3lite[sb3]."""

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecMonitor

import gym3lite

torch.set_num_threads(1)  # the network is tiny; leave the cores to the envs
env = VecMonitor(
    gym3lite.ToBaselinesVecEnv(gym3lite.vectorize_gym(8, env_kwargs={"id": "CartPole-v1"}))
)
model = PPO(
    "MlpPolicy",
    env,
    n_steps=32,
    batch_size=256,
    n_epochs=20,
    gamma=0.98,
    gae_lambda=0.8,
    learning_rate=lambda remaining: 1e-3 * remaining,
    clip_range=lambda remaining: 0.2 * remaining,
    seed=0,
)
model.learn(50_000)
print(f"mean return: {evaluate_policy(model, env, 16)[0]:.0f}")
env.close()
