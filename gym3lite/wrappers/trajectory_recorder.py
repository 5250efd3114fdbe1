"""Record episodes as pickles. docs/tools.md specifies the format; users keep these files."""

import os
import pickle
import uuid
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from gym3lite._values.aliases import Bools, Info
from gym3lite._values.copying import detach
from gym3lite._values.kinds import is_overridden
from gym3lite._values.leaves import Tree
from gym3lite._values.padding import RowPadding, needs_padding
from gym3lite._values.results import StepResult, show_alive
from gym3lite.env import Env, read_step, walk
from gym3lite.types import ValType
from gym3lite.wrapper import Wrapper
from gym3lite.wrappers._recorder import NumberedFiles, Recorder
from gym3lite.wrappers.step_watcher import Step

__all__ = ["TrajectoryRecorderWrapper"]

_VERSION = 1


class TrajectoryRecorderWrapper(Recorder):
    """Writes each episode of each row to a pickle of its own in `directory`.

    `act[t]` is taken on seeing `ob[t]` and `info[t]`, and earns `reward[t]`. `terminated`,
    `truncated`, `final_ob` and `final_info` tell how the episode ended. `row` and `name` tell
    whose it is. In a padded batch, `act` is in the env's own action space. An episode that
    `reset`, `set_state` or `close` cuts off is written as truncated.
    """

    # By row: its name and its own action space, when its episode began. Older states have none.
    _tasks: Mapping[int, tuple[str, ValType]] = {}
    # By row: the observation and the info after its latest step. Older states have none.
    _after: Mapping[int, tuple[object, Info]] = {}

    def __init__(
        self, env: Env, directory: str | os.PathLike[str], filename_prefix: str = ""
    ) -> None:
        super().__init__(env)
        self._files = NumberedFiles(directory, filename_prefix, 9, ".pickle")
        self._ob, self._ac = Tree(env.ob_space, "ob"), Tree(env.ac_space, "ac")
        self._steps: list[list[tuple[Any, ...]]] = [[] for _ in range(env.num)]
        weakref.finalize(self, _finish_dropped, type(self), vars(self), os.getpid())

    def act(self, ac: Any) -> None:
        actions = self._ac.actions(ac, self.num)
        result = read_step(self)
        show_alive(result, self._games)
        obs = self._ob.observations(result.ob, self.num)
        self._before = [
            (
                self._ob.take(obs, row),
                self._ac.take(actions, row),
                self._info_to_keep(result.current_info(row)),
            )
            for row in range(self.num)
        ]
        if starting := [row for row, steps in enumerate(self._steps) if not steps]:
            tasks = self._current_tasks()
            self._tasks = {**self._tasks, **{row: tasks[row] for row in starting}}
        super().act(ac)

    def _info_to_keep(self, info: Info) -> Info:
        return detach(info)

    def _current_tasks(self) -> list[tuple[str, ValType]]:
        """Each row's name, and the space that its recorded actions are cut down to.

        A wrapper's own `act` may turn an action into any other, so under one, none is cut.
        """
        may_change_actions = any(
            is_overridden(layer.act) for _, layer in walk(self.env) if isinstance(layer, Wrapper)
        )
        return [
            (spec.name, self.ac_space if may_change_actions else spec.ac_space)
            for spec in self.row_specs
        ]

    def on_step(self, step: Step) -> None:
        result = read_step(self.env)
        show_alive(result, self._games)
        obs = self._ob.observations(result.ob, self.num)
        finished = []
        after = {**self._after}
        for row in np.flatnonzero(step.stepped).tolist():
            self._steps[row].append((*self._before[row], step.rew[row]))
            info = self._info_to_keep(result.infos.get(row, {}))
            after[row] = self._ob.take(obs, row), info
            if step.ended[row]:
                finished.append((row, _ending_in(result, row, info)))
        self._after = after
        self._write_all(finished)

    def on_reset(self, rows: Bools) -> None:
        cut_off = [row for row in np.flatnonzero(rows).tolist() if self._steps[row]]
        self._write_all([(row, _cut_at(*self._after.get(row, (None, {})))) for row in cut_off])

    def _write_all(self, endings: list[tuple[int, Info]]) -> None:
        """All these episodes are over, and each is tried, even if one cannot be written."""
        with ExitStack() as writing:
            for row, ending in reversed(endings):
                writing.callback(self._write, row, self._steps[row], ending)
                self._steps[row] = []

    def _write(self, row: int, steps: list[tuple[Any, ...]], ending: Info) -> None:
        obs, actions, infos, rewards = zip(*steps, strict=True)
        name, ac_space = self._tasks.get(row) or self._current_tasks()[row]
        if needs_padding(ac_space, self.ac_space, "ac"):
            actions = tuple(map(RowPadding(ac_space, self.ac_space, "ac").cut, actions))
        ac_tree = Tree(ac_space, "ac")
        episode = {
            "version": _VERSION,
            "row": row,
            "name": name,
            "ob": self._ob.unflatten(self._ob.stack(obs)),
            "act": ac_tree.unflatten(ac_tree.stack(actions)),
            "reward": np.array(rewards, np.float32),
            "info": list(infos),
            **ending,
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


def _finish_dropped(cls: Any, attributes: dict[str, object], pid: int) -> None:
    """Write the open episodes of a recorder that was dropped, or is still open at the exit."""
    if os.getpid() == pid:
        remains = object.__new__(cls)
        remains.__dict__ = attributes
        remains._finish()


def _ending_in(result: StepResult, row: int, info: Info) -> Info:
    is_known = result.terminated[row] or result.truncated[row]
    return {
        "terminated": result.terminated.item(row) if is_known else None,
        "truncated": result.truncated.item(row) if is_known else None,
        "final_ob": result.final_obs.get(row),
        "final_info": info,
    }


def _cut_at(ob: object, info: Info) -> Info:
    return {"terminated": False, "truncated": True, "final_ob": ob, "final_info": info}
