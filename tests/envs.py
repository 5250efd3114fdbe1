"""Envs for the tests. Workers import this file, so it imports little."""

import ctypes
import faulthandler
import os
import random
import signal
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import gym3lite
from gym3lite import space_to_type

WINDOWS = sys.platform == "win32"
SIGKILL = 9  # Windows has no such signal, but `os.kill` makes this the exit code
# A child of an env's that never ends by itself.
SLEEPER = ["sh", "-c", "trap '' TERM; sleep 1000"]
if WINDOWS:
    SLEEPER = [sys.executable, "-S", "-c", "import time; time.sleep(1000)"]


SHARES = {"shares_process": True}


class Sharing:
    """Declares for each subclass too that it can share a process, so that tests start few."""

    metadata = SHARES

    def __init_subclass__(cls):
        super().__init_subclass__()
        cls.metadata = cls.metadata


class Counter(Sharing, gymnasium.Env):
    """Observes [steps in the episode, sum of all actions, a draw]. It reuses its array and dict."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = spaces.Discrete(10)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10, **SHARES}  # noqa: RUF012

    def __init__(self, length=5, render_mode=None, pause=0.0, reset_pause=0.0):
        self.length, self.render_mode = length, render_mode
        self.pause, self.reset_pause = pause, reset_pause
        self.ob, self.info, self.steps = np.zeros(3), {}, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.reset_pause:
            time.sleep(self.reset_pause)
        if seed is not None:
            self.ob[1] = self.steps = 0
        self.ob[0], self.ob[2] = (options or {}).get("start", 0), self.np_random.random()
        self.info.clear()
        self.info["began"] = True
        return self.ob, self.info

    def step(self, action):
        if self.pause:
            time.sleep(self.pause)
        self.steps += 1
        self.ob[:2] += 1, action
        self.info.clear()
        self.info.update(steps=self.steps, seen=self.ob)
        over = bool(self.ob[0] >= self.length)
        return self.ob, float(action), over and action % 2 == 0, over and action % 2 == 1, self.info

    def render(self):
        return np.full((15, 21, 3), 20 * int(self.ob[0]) % 256, np.uint8)

    def add(self, one, other=0):
        return one + other

    def pid(self):
        return os.getpid()


class Unknown(Counter):
    """Says nothing about sharing a process, as most users' envs do."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012


class Logged(Counter):
    """Keeps a log of the calls that it gets."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.log = []

    def reset(self, *, seed=None, options=None):
        self.log.append(("reset", seed, options))
        return super().reset(seed=seed, options=options)

    def step(self, action):
        self.log.append(("step", action))
        return super().step(action)

    def render(self):
        self.log.append(("render",))
        return super().render()

    def note(self, value):
        self.log.append(("note", value))


class UnpicklableError(Exception):
    def __init__(self, text, lock):
        super().__init__(text)
        self.lock = lock


def _raise(error):
    raise error


def _hang_deaf():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(1000)


def _hold_gil():
    if WINDOWS:
        ctypes.PyDLL("kernel32").Sleep(1_000_000)
    libc = ctypes.PyDLL(None)
    mutex = ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)  # no signal ends this wait


FAULTS = {
    "raise": lambda: _raise(KeyError("broken on purpose")),
    "unpicklable": lambda: _raise(UnpicklableError("broken on purpose", threading.Lock())),
    "interrupt": lambda: _raise(KeyboardInterrupt("broken on purpose")),
    "sys.exit": lambda: sys.exit(3),
    "os._exit": lambda: os._exit(4),
    "segfault": faulthandler._read_null if WINDOWS else lambda: ctypes.string_at(0),
    "sigkill": lambda: os.kill(os.getpid(), SIGKILL),
    "sigterm": lambda: signal.raise_signal(signal.SIGTERM),
    "hang": lambda: time.sleep(1000),
    "deaf": _hang_deaf,
    "gil": _hold_gil,
}


class Faulty(Counter):
    """Suffers `fault` in "build", "step", "reset" (any but the first) or "close"."""

    def __init__(self, fault=None, when=None, child=None, at_step=1, **kwargs):
        super().__init__(**kwargs)
        self.fault, self.when, self.at_step, self.folder = fault, when, at_step, Path.cwd()
        if child and WINDOWS:
            flags = subprocess.DETACHED_PROCESS if child == "session" else 0
            self.child = subprocess.Popen(SLEEPER, close_fds=child != "fork", creationflags=flags)
        elif child == "fork" and os.fork() == 0:  # keeps every descriptor of the worker open
            _hang_deaf()
        elif child in ("spawn", "session"):
            self.child = subprocess.Popen(SLEEPER, start_new_session=child == "session")
        self._suffer("build")

    def _suffer(self, when):
        if when == self.when:
            (self.folder / "suffering").touch()
            FAULTS[self.fault]()

    def reset(self, **kwargs):
        if self.steps:
            self._suffer("reset")
        return super().reset(**kwargs)

    def step(self, action):
        if self.steps + 1 == self.at_step:
            self._suffer("step")
        return super().step(action)

    def suffer(self, fault):
        return FAULTS[fault]() if fault else None

    def close(self):
        (self.folder / f"closed-{uuid.uuid4().hex}").touch()
        self._suffer("close")


def count_closed():
    return len(list(Path().glob("closed-*")))


class Scripted(Sharing, gymnasium.Env):
    """Its step returns whatever `result()` gives for "ob", "rew", "done" and "info"."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=None, result=dict):
        self.observation_space, self.result = space or spaces.Discrete(2), result

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        given = {"ob": self.observation_space.sample(), "rew": 0, "done": False, "info": {}}
        given.update(self.result())
        return given["ob"], given["rew"], given["done"], False, given["info"]

    def run(self, function, *args):
        return function(*args)


class Echo(Sharing, gymnasium.Env):
    """Observes its action, and ends an episode at every other step."""

    def __init__(self, space):
        self.observation_space = self.action_space = space
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        batch = gym3lite.types_np.sample(space_to_type(self.observation_space), (1,))
        return gym3lite.types.multimap(lambda leaf: leaf[0], batch), {}

    def step(self, action):
        self.steps += 1
        return action, 0.0, self.steps % 2 == 0, False, {"action": action}


class Tally(Sharing, gym3lite.Env):
    """A native Env of many rows that observes the sum of each row's actions, in a reused array."""

    def __init__(self, num=1):
        scalar = gym3lite.types.TensorType(gym3lite.types.Real(), ())
        super().__init__(scalar, gym3lite.types.discrete_scalar(10), num)
        self.total, self.steps = np.zeros(num, np.float32), 0
        self.square = lambda x: x**2

    def observe(self):
        return np.zeros(self.num, np.float32), self.total, np.full(self.num, self.steps == 0)

    def act(self, ac):
        self.total += ac
        self.steps += 1

    def get_info(self):
        return [{"steps": self.steps} for _ in range(self.num)]

    def set_total(self, values):
        self.total[:] = values
        return list(values)


def make_retro(render_mode=None, **kwargs):
    import stable_retro

    return stable_retro.make("Airstriker-Genesis-v0", render_mode=render_mode, **kwargs)


def make_dm(domain, task, **task_kwargs):
    from dm_control import suite

    return suite.load(domain, task, task_kwargs)


class Traceable(Sharing, gymnasium.Env):
    """Observes [row, episode, step, last action, seed], so a stray value shows its source.

    A seeded reset forgets everything. Episodes differ in length and in how they end.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (5,), np.float64)
    action_space = spaces.Discrete(10)

    def __init__(self, row):
        self.row, self.episode, self.seed, self.bonus = row, 0, -1, 0
        self.ob, self.info = np.zeros(5), {}  # reused, as many envs do

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.episode, self.seed, self.bonus = 0, seed, 0
        self.episode += 1
        self.time = (options or {}).get("start", 0)
        return self._show(-1, began=self.episode)

    def step(self, action):
        self.time += 1
        over = self.time > (self.row + self.episode) % 4
        ending = (self.row + self.episode) % 3
        ob, info = self._show(action, time=self.time)
        return ob, float(action + self.bonus), over and ending > 0, over and ending < 2, info

    def _show(self, action, **info):
        self.ob[:] = self.row, self.episode, self.time, action, self.seed
        self.info.clear()
        self.info.update(info)
        return self.ob, self.info

    def set_bonus(self, bonus):
        self.bonus = bonus
        return self.row, self.episode


class Saving(Faulty):
    """Its `close` takes this long to write its file."""

    def __init__(self, seconds, **kwargs):
        super().__init__(**kwargs)
        self.seconds = seconds

    def close(self):
        (self.folder / "saving").touch()
        time.sleep(self.seconds)
        super().close()


class Mortal(gymnasium.Env):
    """Observes [row, episode, step, last action, seed], by rules that a model can call too.

    Every seed that a restart derives shows as RESTARTED.
    """

    RESTARTED = 100
    observation_space = spaces.Box(-np.inf, np.inf, (5,), np.float64)
    action_space = spaces.Discrete(10)
    metadata = Counter.metadata

    def __init__(self, row, render_mode=None):
        self.ob, self.render_mode = (row, 0, 0, -1, -1), render_mode

    @classmethod
    def start(cls, ob, seed):
        row, episode, time, _, own_seed = ob
        if seed is not None:
            return row, 1, 0, -1, min(seed, cls.RESTARTED)
        is_untouched = (episode, time, own_seed) == (
            1,
            0,
            cls.RESTARTED,
        )  # however often it is reset
        return row, episode + (not is_untouched), 0, -1, own_seed

    @staticmethod
    def after(ob, action):
        row, episode, time, _, seed = ob
        over, terminates = time >= (row + episode) % 4, bool((row + episode) % 3)
        return (
            (row, episode, time + 1, action, seed),
            action,
            over and terminates,
            over and not terminates,
        )

    def reset(self, *, seed=None, options=None):
        self.ob = self.start(self.ob, seed)
        return np.array(self.ob, float), {"ob": np.array(self.ob)}

    def step(self, action):
        self.ob, rew, terminated, truncated = self.after(self.ob, int(action))
        return (
            np.array(self.ob, float),
            float(rew),
            terminated,
            truncated,
            {"ob": np.array(self.ob)},
        )

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)

    def echo(self, value):
        return value


class Noisy(Counter):
    """Draws from the global generators as it is built."""

    metadata = {}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self._noise = random.random(), np.random.random()

    def noise(self):
        return self._noise
