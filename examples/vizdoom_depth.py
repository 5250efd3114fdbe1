"""ViZDoom's screen and depth buffer, channels first. Needs gym3lite[vizdoom]."""

import numpy as np

import gym3lite

doom = {"id": "vizdoom.gymnasium_wrapper:VizdoomBasic-v1", "depth_buffer_enabled": True}

with gym3lite.ChannelsFirstWrapper(gym3lite.vectorize_gym(2, env_kwargs=doom, seed=0)) as env:
    for _ in range(50):
        env.act(gym3lite.types_np.sample(env.ac_space, (env.num,)))
        rew, ob, first = env.observe()
        rgbd = np.concatenate([ob["screen"], ob["depth"]], axis=1)

print(f"network input: {rgbd.shape}")
