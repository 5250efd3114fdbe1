"""Record episodes as pickles. docs/recording.md specifies the format; users keep these files."""

import os
import pickle
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from gym3lite._values.aliases import Bools, Info
from gym3lite._values.copying import detach
from gym3lite._values.leaves import Tree
from gym3lite._values.padding import RowPadding, needs_padding
from gym3lite._values.results import without_ending
from gym3lite._values.rows import names_of
from gym3lite.env import Env
from gym3lite.types import ValType
from gym3lite.wrappers._recorder import NumberedFiles, Recorder
from gym3lite.wrappers.step_watcher import Step

__all__ = ["TrajectoryRecorderWrapper"]

_VERSION = 1


class TrajectoryRecorderWrapper(Recorder):
    """Writes each finished episode of each row to a pickle of its own in `directory`.

    `act[t]` is taken on seeing `ob[t]` and `info[t]`, and earns `reward[t]`. `terminated`,
    `truncated`, `final_ob` and `final_info` tell how the episode ended. `row` and `name` tell
    whose it is. In a padded batch, `act` is in the env's own action space.
    """

    # By row: its name and its own action space, when its episode began. Older states have none.
    _tasks: Mapping[int, tuple[str, ValType]] = {}

    def __init__(
        self, env: Env, directory: str | os.PathLike[str], filename_prefix: str = ""
    ) -> None:
        super().__init__(env)
        self._files = NumberedFiles(directory, filename_prefix, 9, ".pickle")
        self._ob, self._ac = Tree(env.ob_space, "ob"), Tree(env.ac_space, "ac")
        self._steps: list[list[tuple[Any, ...]]] = [[] for _ in range(env.num)]

    def act(self, ac: Any) -> None:
        actions = self._ac.actions(ac, self.num)
        obs = self._ob.observations(self.observe()[1], self.num)
        # After an automatic reset, the rest of the info belongs to the episode before.
        infos = [info.get("reset_info", info) for info in self.get_info()]
        self._before = [
            (self._ob.take(obs, row), self._ac.take(actions, row), self._info_to_keep(info))
            for row, info in enumerate(infos)
        ]
        if starting := [row for row, steps in enumerate(self._steps) if not steps]:
            tasks = self._current_tasks()
            self._tasks = {**self._tasks, **{row: tasks[row] for row in starting}}
        super().act(ac)

    def _info_to_keep(self, info: Info) -> Info:
        return detach(info)

    def _current_tasks(self) -> list[tuple[str, ValType]]:
        return list(zip(names_of(self, self.num), self.env._own_ac_spaces(), strict=True))  # noqa: SLF001

    def on_step(self, step: Step) -> None:
        for row in np.flatnonzero(step.stepped):
            self._steps[row].append((*self._before[row], step.rew[row]))
        finished = [(row, self._steps[row]) for row in np.flatnonzero(step.ended)]
        self.on_reset(step.ended)
        infos = self._guarded_env.get_info() if finished else []
        for row, steps in finished:
            self._write(int(row), steps, infos[row])

    def on_reset(self, rows: Bools) -> None:
        for row in np.flatnonzero(rows):
            self._steps[row] = []

    def _write(self, row: int, steps: list[tuple[Any, ...]], last_info: Info) -> None:
        obs, actions, infos, rewards = zip(*steps, strict=True)
        name, ac_space = self._tasks.get(row) or self._current_tasks()[row]
        if needs_padding(ac_space, self.ac_space):
            actions = tuple(map(RowPadding(ac_space, self.ac_space, "ac").cut, actions))
        own_ac = Tree(ac_space, "ac")
        episode = {
            "version": _VERSION,
            "row": row,
            "name": name,
            "ob": self._ob.unflatten(self._ob.stack(obs)),
            "act": own_ac.unflatten(own_ac.stack(actions)),
            "reward": np.array(rewards, np.float32),
            "info": list(infos),
            **{key: last_info.get(key) for key in ("terminated", "truncated", "final_ob")},
            "final_info": self._info_to_keep(without_ending(last_info)),
        }
        draft = self._files.directory / f".{uuid.uuid4().hex}.tmp"
        try:
            with draft.open("wb") as file:
                pickle.dump(episode, file, protocol=4)
            self._files.claim(draft)
        finally:
            draft.unlink(missing_ok=True)

    def _finish(self) -> None:
        self.on_reset(np.ones(self.num, bool))
