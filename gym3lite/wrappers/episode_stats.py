"""Report each episode's return and length."""

import math
import struct
from collections.abc import Sequence

import numpy as np

from gym3lite._snapshots import envelope
from gym3lite._values import arguments
from gym3lite._values.aliases import Bools, Info
from gym3lite._values.results import StepResult
from gym3lite.env import Env
from gym3lite.wrappers.step_watcher import Step, StepWatcher

__all__ = ["EpisodeStatsWrapper"]

_KIND = "EpisodeStatsWrapper"


class EpisodeStatsWrapper(StepWatcher):
    """Adds `episode_return` and `episode_length` to the info of a row whose episode just ended."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._returns = np.zeros((env.num, *env.rew_shape))
        self._lengths = np.zeros(env.num, np.int64)
        self._ended = np.zeros(env.num, bool)

    def on_step(self, step: Step) -> None:
        for row in self._ended.nonzero()[0].tolist():
            self._returns[row] = self._lengths[row] = 0
        self._returns += np.where(step.stepped, np.asarray(step.rew).T, 0).T
        self._lengths += step.stepped
        self._ended = step.ended

    def on_reset(self, rows: Bools) -> None:
        self._returns[rows] = self._lengths[rows] = 0
        self._ended = self._ended & ~rows

    def get_info(self) -> list[Info]:
        infos = list(super().get_info())
        for row, totals in self._totals().items():
            infos[row] = {**infos[row], **totals}
        return infos

    def _read_step_result(self) -> StepResult:
        result = super()._read_step_result()
        for row, totals in self._totals().items():
            result.infos[row] = {**result.infos.get(row, {}), **totals}
        return result

    def _totals(self) -> dict[int, Info]:
        """The info entries of the rows whose episode has just ended."""
        totals = {}
        for row in self._ended.nonzero()[0].tolist():
            total = self._returns[row].copy() if self.rew_shape else self._returns.item(row)
            totals[row] = {"episode_return": total, "episode_length": self._lengths.item(row)}
        return totals

    def _state_format(self) -> tuple[str, struct.Struct]:
        """The kind of state, and its counts: the return, the length, and whether it has ended."""
        size = math.prod(self.rew_shape)
        kind = f"{_KIND} of {size} rewards" if size > 1 else _KIND
        return kind, struct.Struct(f"<{size}dq?")

    def get_state(self) -> list[bytes]:
        kind, counts = self._state_format()
        rows = zip(super().get_state(), self._returns, self._lengths, self._ended, strict=True)
        return [
            envelope.seal(kind, counts.pack(*total.flat, length, ended) + inner, envelope.RAW)
            for inner, total, length, ended in rows
        ]

    def set_state(self, states: Sequence[bytes]) -> None:
        kind, counts = self._state_format()
        bodies = envelope.unseal_rows(arguments.row_states(states, self.num), kind)
        for row, body in enumerate(bodies):
            if len(body) < counts.size:
                raise ValueError(f"env {row}: {envelope.corrupt('its counts are missing')}")
        with self._whole("set_state()"):
            super().set_state([body[counts.size :] for body in bodies])
            for row, body in enumerate(bodies):
                *total, self._lengths[row], self._ended[row] = counts.unpack_from(body)
                self._returns[row] = np.reshape(total, self.rew_shape)
