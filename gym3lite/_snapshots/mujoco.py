"""MuJoCo, under gymnasium and under dm_control."""

import pickle
import zlib
from typing import Any

import numpy as np

from gym3lite._snapshots.plain import Saved, Saver

# Large, and fixed once the model is compiled.
_ASSETS = ("_", "tex_", "mesh_", "skin_", "bvh_", "oct_", "name", "paths", "text_")
# An env may read these before it steps, when they still lag a step behind the positions.
_DERIVED = (
    "xpos xquat xmat xipos ximat geom_xpos geom_xmat site_xpos site_xmat subtree_com cinert cvel "
    "cacc cfrc_ext cfrc_int qfrc_actuator qfrc_constraint sensordata ten_length".split()
)


class Physics:
    """The integration state, and the model as well, because resets randomise its fields."""

    def __init__(self, model: Any, data: Any) -> None:
        import mujoco

        self.model, self._data, self._mujoco = model, data, mujoco
        self._what = mujoco.mjtState.mjSTATE_INTEGRATION
        named = {name: getattr(model, name) for name in dir(model) if not name.startswith(_ASSETS)}
        named |= {
            f"opt.{name}": getattr(model.opt, name) for name in ("gravity", "wind", "magnetic")
        }
        self._fields = {
            name: array.reshape(-1).view(np.uint8).data
            for name, array in named.items()
            if isinstance(array, np.ndarray) and array.size and array.dtype.kind == "f"
        }
        self._options = ("timestep", "density", "viscosity")
        self._cached: tuple[object, bytes] = None, b""  # the model rarely changes

    def kind(self) -> str:
        return f"model={zlib.crc32(bytes(self.model.names)):08x}"

    def save(self) -> dict[str, bytes]:
        state = np.empty(self._mujoco.mj_stateSize(self.model, self._what))
        self._mujoco.mj_getState(self.model, self._data, state, self._what)
        return {"model": self._packed_model(), "integration": state.tobytes()}

    def restore(self, saved: dict[str, bytes]) -> None:
        state = np.frombuffer(saved["integration"]).copy()
        if len(state) != self._mujoco.mj_stateSize(self.model, self._what):
            raise ValueError("the state is from another model, or another version of MuJoCo")
        if saved["model"] != self._cached[1] or self._model_now() != self._cached[0]:
            self._unpack_model(saved["model"])
        self._mujoco.mj_setState(self.model, self._data, state, self._what)
        self._mujoco.mj_forward(self.model, self._data)
        # Again, because that changed the solver's warm start.
        self._mujoco.mj_setState(self.model, self._data, state, self._what)

    def _model_now(self) -> tuple[bytes, list[float]]:
        options = self.model.opt
        return b"".join(self._fields.values()), [getattr(options, name) for name in self._options]

    def _packed_model(self) -> bytes:
        now = self._model_now()
        if now != self._cached[0]:
            fields = {name: bytes(view) for name, view in self._fields.items()}
            options = dict(zip(self._options, now[1], strict=True))
            self._cached = now, zlib.compress(pickle.dumps((fields, options), 5), 1)
        return self._cached[1]

    def _unpack_model(self, packed: bytes) -> None:
        fields, options = pickle.loads(zlib.decompress(packed))
        for name in fields.keys() & self._fields.keys():
            self._fields[name][:] = fields[name]
        for name, value in options.items():
            setattr(self.model.opt, name, value)
        self._cached = self._model_now(), packed


class MujocoSaver(Saver):
    """Adds the physics of a gymnasium MuJoCo env."""

    skipped = frozenset(
        "camera_id camera_name data fullpath height model mujoco_renderer width".split()
    )

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._physics = Physics(layer.model, layer.data)

    def kind(self) -> str:
        return f"{super().kind()}[{self._physics.kind()}]"

    def shared(self) -> list[object]:
        return [self.layer, self.layer.model, self.layer.data]

    def save(self) -> Saved:
        derived = {name: getattr(self.layer.data, name).tobytes() for name in _DERIVED}
        return {**super().save(), "physics": self._physics.save(), "derived": derived}

    def restore(self, saved: Saved) -> None:
        self._physics.restore(saved["physics"])
        for name, values in saved["derived"].items():
            getattr(self.layer.data, name).reshape(-1)[:] = np.frombuffer(values)
        super().restore(saved)

    def _is_state(self, name: str, value: object) -> bool:
        """A view of MuJoCo's memory is restored with the physics, and must stay a view."""
        base = getattr(value, "base", None) if isinstance(value, np.ndarray) else None
        while isinstance(base, np.ndarray):
            base = base.base
        return isinstance(base, bytes | bytearray | memoryview | None) and super()._is_state(
            name, value
        )


class DmControlSaver(Saver):
    """Adds the physics and the task of a dm_control env."""

    skipped = frozenset({"_physics", "_task"})

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._physics = Physics(layer.physics.model.ptr, layer.physics.data.ptr)
        self._task = Saver(layer.task)
        self._task.skipped = frozenset({"_random"})  # set in place: a new one is slow to make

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

    def shared(self) -> list[object]:
        return [self.layer, self.layer.physics, self.layer.task]

    def save(self) -> Saved:
        random = getattr(self.layer.task, "_random", None)
        name, key, *rest = random.get_state() if random else ("", np.empty(0))
        return {
            **super().save(),
            "physics": self._physics.save(),
            "task": self._task.save(),
            "random": (name, key.tobytes(), *rest),
        }

    def restore(self, saved: Saved) -> None:
        self._physics.restore(saved["physics"])
        self._task.restore(saved["task"])
        name, key, *rest = saved["random"]
        if name:
            self.layer.task._random.set_state((name, np.frombuffer(key, np.uint32).tolist(), *rest))
        super().restore(saved)
