"""Envs and actions that only a true drop-in passes on unchanged."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Awkward(gymnasium.Env):
    """Returns float64 for a float32 Box, and logs the exact form of each call."""

    observation_space = spaces.Box(-9, 9, (2,), np.float32)
    metadata = {"shares_process": True, "render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, action_space=None, reward_size=(), nested=False):
        self.action_space, self.reward_size = action_space or spaces.Discrete(3), reward_size
        self.log, self.time = [], 0
        if nested:
            self.observation_space = spaces.Dict(a=self.observation_space, b=spaces.Discrete(9))

    def reset(self, **kwargs):
        super().reset(seed=kwargs.get("seed"))
        self.log.append(f"reset {kwargs}")
        self.time = self.np_random.integers(3)
        return self._observe(), {"final_ob": 1, "terminated": 1.0, "reset_info": 2}

    def step(self, action):
        self.log.append(f"step {type(action)} {getattr(action, 'dtype', '')} {action!r}")
        self.time += 1
        rew = self.np_random.random(self.reward_size or None)
        info = {"terminated": 0.5, "nested": {"time": self.time}}
        if self.time % 2:  # as gym3lite tells of an episode's end
            info.update(final_ob=1, truncated=True)
        return self._observe(), rew, self.time == 4, self.time >= 4 and self.time % 3 > 0, info

    def _observe(self):
        ob = self.np_random.random(2)
        ob = ob.astype(np.float32) if self.time == 2 else ob
        return {"a": ob, "b": 3} if isinstance(self.observation_space, spaces.Dict) else ob

    def render(self):
        self.log.append("render")
        return np.full((2, 2, 3), self.time, np.uint8)


class Numeric(Awkward):
    """Observes a number of a given type. Its infos are all numbers, with keys that come and go."""

    observation_space = spaces.Discrete(99)

    def __init__(self, ob_type):
        super().__init__()
        self.ob_type = ob_type

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"level": 1.5, "mask": np.int8([1, 0])}

    def step(self, action):
        *results, _ = super().step(action)
        info = {"level": 0.5 * int(self.time), "speed": np.float32(0.1)}
        if self.time % 2 == 0:
            info |= {"episode": {"l": int(self.time)}, "mask": np.int8([0, self.time])}
        return *results, info

    def _observe(self):
        return self.ob_type(self.time)


def make(ob_type=None, **kwargs):
    return Numeric(ob_type) if ob_type else Awkward(**kwargs)


BOX, PAIR = spaces.Box(-1, 1, (2,)), spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (1,))])
THIRDS = np.arange(6).reshape(3, 2) / 3
# Each for three envs: their keywords, and the actions of some steps.
CASES = {
    "discrete": ({}, [np.arange(3), [0, 1, 2], np.int32([2, 1, 0]), np.array([7, -1, 0])]),
    "box": ({"action_space": BOX}, [np.float32(THIRDS), THIRDS, THIRDS.tolist(), THIRDS[:, :1]]),
    "integer box": ({"action_space": spaces.Box(0, 2, (2,), int)}, [np.float32(THIRDS)]),
    "any dtype": ({}, [np.array([1, 0, 1], dtype) for dtype in ("?", "u1", "f2", ">i4", "O")]),
    "int": ({"ob_type": int}, [np.arange(3)]),
    "numpy int": ({"ob_type": np.int64}, [np.arange(3)]),
    "array of no axes": ({"ob_type": np.array}, [np.arange(3)]),
    "nested": ({"nested": True}, [np.arange(3)]),
}
