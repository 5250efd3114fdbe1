"""Save and restore MuJoCo, under gymnasium and under dm_control."""

import pickle
import zlib
from itertools import accumulate
from typing import Any

import numpy as np

from gym3lite._snapshots.plain import Saved, Saver
from gym3lite._values.aliases import Array

# Large, and fixed once the model is compiled.
_ASSETS = ("tex_", "mesh_", "skin_", "bvh_", "oct_", "name", "paths", "text_")
_NOT_DATA = ("plugin_data",)  # pointers
_CONSTRAINT_COUNTS = ("ne", "nf", "nl")


class _Physics:
    """Saves and restores a MuJoCo model and its data.

    Another version of MuJoCo has other fields, so it gets only those whose meaning is stable.
    """

    def __init__(self, model: Any, data: Any) -> None:
        import mujoco

        self.model = model
        self.data = data
        self._mujoco = mujoco
        self._integration = mujoco.mjtState.mjSTATE_INTEGRATION
        model_arrays = _arrays(model) | _arrays(model.opt, "opt.") | _arrays(model.stat, "stat.")
        data_arrays = _arrays(data)
        self.arrays = {f"model.{name}": array for name, array in model_arrays.items()}
        self.arrays |= {f"data.{name}": array for name, array in data_arrays.items()}

        self._model_memory = _Memory(model_arrays, leave_out=_ASSETS)
        self._real_fields = {
            name for name, array in model_arrays.items() if array.dtype.kind == "f"
        }
        self._options = _numbers(model.opt)
        self._statistics = _numbers(model.stat)
        self._cached: tuple[object, bytes] = None, b""  # the model rarely changes

        self._data_memory = _Memory(data_arrays, leave_out=_NOT_DATA)
        self._data_numbers = [
            name
            for name in _numbers(data)
            if name.startswith("flg_") or name.endswith("_awake") or name in _CONSTRAINT_COUNTS
        ]
        self._contact_fields = [name for name in dir(data.contact) if name[0] != "_"]
        self._constraint_fields = [name for name in dir(data) if name.startswith("efc_")]
        self._layout = mujoco.__version__, self._model_memory.layout, self._data_memory.layout

    def kind(self) -> str:
        return f"model={zlib.crc32(bytes(self.model.names)):08x}"

    def save(self) -> Saved:
        state = np.empty(self._mujoco.mj_stateSize(self.model, self._integration))
        self._mujoco.mj_getState(self.model, self.data, state, self._integration)
        return {
            "model": self._packed_model(),
            "integration": state.tobytes(),
            "layout": self._layout,
            "data": self._data_memory.read(),
            "numbers": [getattr(self.data, name) for name in self._data_numbers],
            "sizes": self._sizes(),
            "contacts": [array.tobytes() for array in self._contact_arrays()],
        }

    def restore(self, saved: Saved) -> None:
        state = np.frombuffer(saved["integration"]).copy()
        if len(state) != self._mujoco.mj_stateSize(self.model, self._integration):
            raise ValueError("the state is from another model, or another version of MuJoCo")
        has_same_layout = saved.get("layout") == self._layout
        if saved["model"] != self._cached[1] or self._model_now() != self._cached[0]:
            self._unpack_model(saved["model"], has_same_layout=has_same_layout)

        def write() -> None:
            self._mujoco.mj_setState(self.model, self.data, state, self._integration)
            if has_same_layout:
                self._data_memory.write(saved["data"])
                for name, value in zip(self._data_numbers, saved["numbers"], strict=True):
                    setattr(self.data, name, value)

        # Only MuJoCo can lay out the solver's working memory, which dm_control's next step uses.
        # But that also updates what lagged a step behind at the save, so we write twice.
        write()
        self._mujoco.mj_forward(self.model, self.data)
        if has_same_layout:
            self._restore_contacts(saved["sizes"], saved["contacts"])
        write()

    def _sizes(self) -> tuple[int, int, int]:
        return self.data.ncon, self.data.nefc, getattr(self.data, "nJ", -1)

    def _contact_arrays(self) -> list[Array]:
        """The arrays of the contacts and their constraints. They move in memory at each step."""
        if not (self.data.ncon or self.data.nefc):
            return []
        contact = self.data.contact
        arrays = [getattr(contact, name) for name in self._contact_fields]
        arrays += [getattr(self.data, name) for name in self._constraint_fields]
        # For an array that it has not laid out, MuJoCo hands us uninitialised memory.
        return [array[:0] if array.flags.owndata else array for array in arrays]

    def _restore_contacts(self, sizes: tuple[int, int, int], saved: list[bytes]) -> None:
        if sizes != self._sizes():
            resize = getattr(self._mujoco._functions, "_realloc_con_efc", None)
            if resize is None:
                return
            resize(self.data, *(size for size in sizes if size >= 0))
        for array, content in zip(self._contact_arrays(), saved, strict=True):
            if content and len(content) == array.nbytes:
                array[...] = np.ndarray(array.shape, array.dtype, content)

    def _model_now(self) -> tuple[bytes, list[float], list[float]]:
        options = self.model.opt
        statistics = self.model.stat
        return (
            self._model_memory.read(),
            [getattr(options, name) for name in self._options],
            [getattr(statistics, name) for name in self._statistics],
        )

    def _packed_model(self) -> bytes:
        now = self._model_now()
        if now != self._cached[0]:
            fields = {name: bytes(view) for name, view in self._model_memory.views.items()}
            options = dict(zip(self._options, now[1], strict=True))
            statistics = dict(zip(self._statistics, now[2], strict=True))
            self._cached = now, zlib.compress(pickle.dumps((fields, options, statistics), 5), 1)
        return self._cached[1]

    def _unpack_model(self, packed: bytes, *, has_same_layout: bool) -> None:
        fields, options, *statistics = pickle.loads(zlib.decompress(packed))  # format 1 has none
        views = self._model_memory.views
        names = fields.keys() & views.keys()
        if not has_same_layout:  # versions of MuJoCo number their enums differently
            names &= self._real_fields
        for name in names:
            views[name][:] = fields[name]
        for owner, values in zip(
            (self.model.opt, self.model.stat), (options, *statistics), strict=False
        ):
            for name, value in values.items():
                if has_same_layout or (isinstance(value, float) and hasattr(owner, name)):
                    setattr(owner, name, value)
        self._cached = (self._model_now(), packed) if has_same_layout else (None, b"")


class _Memory:
    """Many arrays, read and written as one run of bytes."""

    def __init__(self, arrays: dict[str, Array], leave_out: tuple[str, ...]) -> None:
        self.views = {
            name: array.reshape(-1).view(np.uint8).data
            for name, array in arrays.items()
            if array.flags.writeable and not name.startswith(leave_out)
        }
        sizes = list(map(len, self.views.values()))
        self._places = [
            (view, slice(end - len(view), end))
            for view, end in zip(self.views.values(), accumulate(sizes), strict=True)
        ]
        self.layout = zlib.crc32(repr((list(self.views), sizes)).encode())

    def read(self) -> bytes:
        return b"".join(self.views.values())

    def write(self, content: bytes) -> None:
        for view, place in self._places:
            view[:] = content[place]


def _arrays(struct: object, prefix: str = "") -> dict[str, Array]:
    """The struct's arrays that stay in one place: MuJoCo always returns the same object."""
    return {
        prefix + name: array
        for name in dir(struct)
        if name[0] != "_" and isinstance(array := getattr(struct, name), np.ndarray)
        if array.size and array is getattr(struct, name)
    }


def _numbers(struct: object) -> list[str]:
    """The names of the struct's scalar fields."""
    return [
        name
        for name in dir(struct)
        if name[0] != "_" and isinstance(getattr(struct, name), int | float)
    ]


class PhysicsSaver(Saver):
    """Adds a MuJoCo model and its data."""

    worth_compressing = 100_000  # its numbers hardly shrink, and zlib takes as long as a step

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._physics = _Physics(*self._model_and_data())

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
        physics = self.layer.physics
        model, data = self._model_and_data()
        parts = physics.model, physics.data, physics.named, model, data, model.opt, model.stat
        shared: dict[object, object] = dict(
            enumerate([self.layer, physics, self.layer.task, *parts])
        )
        for side, fields in physics.named._asdict().items():
            shared[f"named.{side}"] = fields
            shared.update(
                (f"named.{side}.{name}", field) for name, field in fields._asdict().items()
            )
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
