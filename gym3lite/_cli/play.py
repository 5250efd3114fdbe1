"""`gym3lite play`: play an env with the keyboard, and perhaps record the episodes."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from gym3lite._cli.targets import Target
from gym3lite._values.aliases import Bools, Info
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
    """A trajectory recorder in which a restore takes back the steps since the save."""

    def get_state(self) -> list[bytes]:
        states = super().get_state()
        self._at_save = self._steps[0].copy(), self._after
        return states

    def set_state(self, states: Sequence[bytes]) -> None:
        """Restore the latest saved state. Earlier ones are not supported."""
        super().set_state(states)
        steps, self._after = self._at_save
        self._steps[0] = steps.copy()

    def on_reset(self, rows: Bools) -> None:
        """Only a restore calls this."""

    def _finish(self) -> None:
        super().on_reset(np.ones(self.num, bool))

    def _info_to_keep(self, info: Info) -> Info:
        return super()._info_to_keep({key: value for key, value in info.items() if key != "rgb"})
