"""MuJoCo, under gymnasium and under dm_control."""

from typing import Any

import numpy as np

from gym3lite._snapshots.physics import Physics
from gym3lite._snapshots.plain import Saved, Saver
from gym3lite._values.aliases import Array


class PhysicsSaver(Saver):
    """Adds a MuJoCo model and its data."""

    worth_compressing = 100_000  # its numbers hardly shrink, and zlib takes as long as a step

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._physics = Physics(*self._model_and_data())

    def _model_and_data(self) -> tuple[Any, Any]:
        raise NotImplementedError

    def is_outdated(self) -> bool:
        model, data = self._model_and_data()
        return model is not self._physics.model or data is not self._physics.data

    def native_arrays(self) -> dict[str, Array]:
        return self._physics.arrays

    def save(self) -> Saved:
        return {**super().save(), "physics": self._physics.save()}

    def restore(self, saved: Saved) -> None:
        self._physics.restore(saved["physics"])
        for name, values in saved.get("derived", {}).items():  # format 1
            getattr(self._physics.data, name).reshape(-1)[:] = np.frombuffer(values)
        super().restore(saved)


class MujocoSaver(PhysicsSaver):
    """A gymnasium MuJoCo env."""

    skipped = frozenset(
        "camera_id camera_name data fullpath height model mujoco_renderer width".split()
    )

    def _model_and_data(self) -> tuple[Any, Any]:
        return self.layer.model, self.layer.data

    def kind(self) -> str:
        return f"{super().kind()}[{self._physics.kind()}]"

    def shared(self) -> dict[object, object]:
        model = self.layer.model
        return dict(enumerate([self.layer, model, self.layer.data, model.opt, model.stat]))


class DmControlSaver(PhysicsSaver):
    """A dm_control env, with its task."""

    skipped = frozenset({"_physics", "_task"})

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._task = Saver(layer.task)
        self._task.skipped = frozenset({"_random"})  # set in place: a new one is slow to make

    def _model_and_data(self) -> tuple[Any, Any]:
        return self.layer.physics.model.ptr, self.layer.physics.data.ptr

    def kind(self) -> str:
        task = self.layer.task
        # The suite's tasks share classes, and differ only in such settings as the speed to reach.
        settings = {
            name: value
            for name, value in vars(task).items()
            if isinstance(value, int | float | str) and name != "_visualize_reward"
            if type(task).__module__.startswith("dm_control.suite")
        }
        return f"{type(task).__name__}[{self._physics.kind()},{sorted(settings.items())}]"

    def shared(self) -> dict[object, object]:
        physics, (model, data) = self.layer.physics, self._model_and_data()
        parts = physics.model, physics.data, physics.named, model, data, model.opt, model.stat
        shared: dict[object, object] = dict(
            enumerate([self.layer, physics, self.layer.task, *parts])
        )
        for side, fields in physics.named._asdict().items():
            shared[f"named.{side}"] = fields
            shared.update((f"named.{side}.{name}", one) for name, one in fields._asdict().items())
        return shared

    def save(self) -> Saved:
        random = getattr(self.layer.task, "_random", None)
        name, key, *rest = random.get_state() if random else ("", np.empty(0))
        return {
            **super().save(),
            "task": self._task.save(),
            "random": (name, key.tobytes(), *rest),
        }

    def restore(self, saved: Saved) -> None:
        super().restore(saved)
        self._task.restore(saved["task"])
        name, key, *rest = saved["random"]
        if name:
            self.layer.task._random.set_state((name, np.frombuffer(key, np.uint32).tolist(), *rest))
