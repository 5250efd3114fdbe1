"""An env that is costly to start: its module imports torch, and it reads all of a large array."""

import gymnasium
import torch


class HeavyEnv(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, data):
        self.data, self.total = data, torch.tensor(data.sum())

    def reset(self, *, seed=None, options=None):
        return 0, {}
