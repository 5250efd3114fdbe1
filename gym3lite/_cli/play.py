"""`gym3lite play`: play an env with the keyboard, and perhaps record the episodes."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from gym3lite._cli.targets import Target
from gym3lite._values.aliases import Info
from gym3lite._values.results import StepResult
from gym3lite.env import read_step
from gym3lite.errors import SubprocError
from gym3lite.interactive import Interactive
from gym3lite.wrappers.trajectory_recorder import TrajectoryRecorderWrapper

_ATARI_FRAMES_PER_SECOND = 60
_DEFAULT_TPS = 15


def play(
    target: Target, seed: int | None, tps: float | None, record: str | None, *, synchronous: bool
) -> int:
    """Play an env with the keyboard."""
    with ExitStack() as closing:
        env = closing.enter_context(target.batch(1, render_mode="rgb_array", seed=seed))
        tps = tps or env.call_on_envs([_own_speed] * env.num)[0]
        if record is not None:
            env = closing.enter_context(_Demonstrations(env, record))
        Interactive(env, synchronous=synchronous, info_key="rgb", tps=tps).run()
    return 0


def _own_speed(env: Any) -> float:
    """The speed that the env is meant to run at, in steps per second."""
    base = getattr(env, "unwrapped", env)
    metadata = getattr(env, "metadata", None) or {}
    if hasattr(base, "ale") and isinstance(skip := getattr(base, "_frameskip", None), int):
        return _ATARI_FRAMES_PER_SECOND / skip
    return metadata.get("render_fps") or metadata.get("video.frames_per_second") or _DEFAULT_TPS


class _Demonstrations(TrajectoryRecorderWrapper):
    """A trajectory recorder that keeps two things which the plain one would drop.

    After a restore it keeps the steps that led to the save. At the end it writes the unfinished
    episode, as truncated.
    """

    _steps_at_save: Sequence[tuple[Any, ...]] = ()

    def get_state(self) -> list[bytes]:
        states = super().get_state()
        self._steps_at_save = self._steps[0].copy()
        return states

    def set_state(self, states: Sequence[bytes]) -> None:
        """Restore the latest saved state. Earlier ones are not supported."""
        super().set_state(states)
        self._steps[0] = list(self._steps_at_save)

    def _info_to_keep(self, info: Info) -> Info:
        return super()._info_to_keep({key: value for key, value in info.items() if key != "rgb"})

    def _finish(self) -> None:
        ending = StepResult.without_endings((np.zeros(1, np.float32), None, np.zeros(1, bool)))
        with suppress(SubprocError):  # the steps before a crash are worth keeping too
            ending = read_step(self)
            ending.final_obs[0] = self._ob.take(self._ob.flatten(ending.ob), 0)
        ending.terminated[0], ending.truncated[0] = False, True
        if self._steps[0]:
            self._write(0, self._steps[0], ending)
        super()._finish()
