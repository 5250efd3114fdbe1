"""An env whose own memory and whose observations have the sizes that a test asks for."""

import functools

import gymnasium
import numpy as np
from gymnasium import spaces

from gym3lite import NotSupportedError


@functools.cache  # a Box takes several times the memory of its values
def _bytes(count):
    return spaces.Box(0, 255, (count,), np.uint8)


class Heavy(gymnasium.Env):
    action_space = spaces.Discrete(2)
    metadata = {"shares_process": True}  # noqa: RUF012

    def __init__(self, ob_bytes, ballast):
        self.observation_space, self.ballast = _bytes(ob_bytes), np.ones(ballast, np.uint8)

    def reset(self, *, seed=None, options=None):
        if options:
            raise NotSupportedError("it takes no options")
        return self.observation_space.low, {}
