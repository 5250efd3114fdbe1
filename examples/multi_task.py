"""One policy over three unlike tasks, padded into one batch."""

import numpy as np

import gym3lite

ids = ["CartPole-v1", "Acrobot-v1", "MountainCar-v0"]
members = [gym3lite.vectorize_gym(2, env_kwargs={"id": one}, num_workers=1) for one in ids]
weights = np.random.default_rng(0).normal(size=(6, 3))

with gym3lite.ConcatEnv(members, pad=True) as env:
    for _ in range(100):
        rew, ob, first = env.observe()
        logits = np.where(env.ac_mask, ob @ weights, -np.inf)  # CartPole has no third action
        env.act(logits.argmax(axis=1))

    print(f"real entries: {env.ob_mask.sum(axis=1)}, real actions: {env.ac_mask.sum(axis=1)}")
