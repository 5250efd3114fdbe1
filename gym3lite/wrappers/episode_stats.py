"""Report each episode's return and length."""

import struct
from collections.abc import Sequence

import numpy as np

from gym3lite._snapshots import envelope
from gym3lite._util import arguments
from gym3lite._util.aliases import Bools, Info
from gym3lite.env import Env
from gym3lite.wrappers.step_watcher import Step, StepWatcher

__all__ = ["EpisodeStatsWrapper"]

_KIND = "EpisodeStatsWrapper"
_COUNTS = struct.Struct("<dq?")  # return, length, whether the episode has just ended


class EpisodeStatsWrapper(StepWatcher):
    """Adds `episode_return` and `episode_length` to the info of a row whose episode just ended."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._returns = np.zeros(env.num)
        self._lengths = np.zeros(env.num, np.int64)
        self._ended = np.zeros(env.num, bool)

    def on_step(self, step: Step) -> None:
        for row in self._ended.nonzero()[0].tolist():
            self._returns[row] = self._lengths[row] = 0
        self._returns += np.where(step.stepped, step.rew, 0)
        self._lengths += step.stepped
        self._ended = step.ended

    def on_reset(self, rows: Bools) -> None:
        self._returns[rows] = self._lengths[rows] = 0
        self._ended = self._ended & ~rows

    def get_info(self) -> list[Info]:
        infos = list(super().get_info())
        for row in self._ended.nonzero()[0].tolist():
            infos[row] = {
                **infos[row],
                "episode_return": self._returns.item(row),
                "episode_length": self._lengths.item(row),
            }
        return infos

    def get_state(self) -> list[bytes]:
        rows = zip(super().get_state(), self._returns, self._lengths, self._ended, strict=True)
        return [
            envelope.seal(_KIND, _COUNTS.pack(*counts) + inner, envelope.RAW)
            for inner, *counts in rows
        ]

    def set_state(self, states: Sequence[bytes]) -> None:
        bodies = []
        for row, state in enumerate(arguments.row_states(states, self.num)):
            try:
                bodies.append(envelope.unseal(state, _KIND))
            except ValueError as error:
                raise ValueError(f"env {row}: {error}") from None
        super().set_state([body[_COUNTS.size :] for body in bodies])
        for row, body in enumerate(bodies):
            self._returns[row], self._lengths[row], self._ended[row] = _COUNTS.unpack_from(body)
