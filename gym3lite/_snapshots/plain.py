"""Save an object by its attributes. The simulators' savers add their native state to this."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, TypeAlias

import gymnasium
from gymnasium import spaces

from gym3lite._snapshots import envelope, legacy, own_objects
from gym3lite._snapshots.leftovers import Leftovers
from gym3lite._values.aliases import Array, EnvVisitor
from gym3lite._values.copying import detach
from gym3lite.errors import NotSupportedError

# Descriptions. No step depends on them, and they belong to the env being restored.
_NOT_STATE = frozenset(
    "_cached_spec _ezpickle_args _ezpickle_kwargs _metadata _saved_kwargs metadata render_mode "
    "spec".split()
)
_SCALARS = frozenset({int, float, bool, str, type(None)})
_WRITE_A_HOOK = (
    "Give the class get_state() and set_state(state), or call gym3lite.register_snapshot() for it"
)
Saved: TypeAlias = dict[str, Any]  # what one layer saves


def unsupported(owner: object, reason: str, remedy: str = _WRITE_A_HOOK) -> NotSupportedError:
    return NotSupportedError(f"{type(owner).__name__} cannot be saved exactly: {reason}. {remedy}")


class Saver:
    """Saves and restores one layer: a simulator, or a wrapper without what it wraps."""

    skipped: frozenset[str] = frozenset()
    codec = envelope.ZLIB
    worth_compressing = envelope.WORTH_COMPRESSING
    covers_inner_layers = False

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        # gymnasium makes the generator at its first use, which a replay would do with new entropy.
        if isinstance(layer, gymnasium.Env) and layer.unwrapped is layer:
            layer.np_random  # noqa: B018

    def check_saveable(self) -> None:
        """Refuse to save. Unlike a refusal in the constructor, this lets stored states load."""

    def kind(self) -> str:
        """What must be the same in the env that a state is restored into."""
        return type(self.layer).__name__

    def shared(self) -> dict[object, object]:
        """Objects that attributes may refer to, and that a restore must keep in place.

        States hold the keys, so these must never change.
        """
        return {0: self.layer}

    def native_arrays(self) -> dict[str, Array]:
        """The simulator's own memory, by name. A view of it must come back as a view."""
        return {}

    def is_outdated(self) -> bool:
        """Whether the env has replaced the simulator that this saver was made for."""
        return False

    def save(self) -> Saved:
        attributes = {}
        generators = {}
        for name, value in vars(self.layer).items():
            if self._is_state(name, value):
                attributes[name] = value
            elif isinstance(value, spaces.Space):  # an env may sample from its own spaces
                generators[name] = [space.np_random for space in _subspaces(value)]
        kept = [name for name in vars(self.layer) if name not in attributes]
        return {"attributes": attributes, "kept": kept, "space_generators": generators}

    def restore(self, saved: Saved) -> None:
        attributes = vars(self.layer)
        for name in attributes.keys() - saved["attributes"].keys() - set(saved["kept"]):
            if self._is_state(name, attributes[name]):  # it was first set after the save
                del attributes[name]
        # A None from before the first render() must not take away half of an open window.
        attributes.update(
            (name, value)
            for name, value in saved["attributes"].items()
            if value is not None or not _is_graphics(attributes.get(name))
        )
        for name, generators in saved["space_generators"].items():
            if isinstance(attributes.get(name), spaces.Space):
                for space, generator in zip(_subspaces(attributes[name]), generators, strict=True):
                    space._np_random = generator

    def _is_state(self, name: str, value: object) -> bool:
        if name in self.skipped or name in _NOT_STATE:
            return False
        if type(value) in _SCALARS:
            return True
        return not (isinstance(value, spaces.Space) or _is_fixed_code(value) or _is_graphics(value))


class OwnSaver(Saver):
    """A layer of one of gym3lite's own classes."""

    def save(self) -> Saved:
        saved = super().save()
        saved["fields"], saved["attributes"] = own_objects.to_fields(
            type(self.layer), saved["attributes"]
        )
        return saved

    def restore(self, saved: Saved) -> None:
        attributes = saved["attributes"]
        if "fields" in saved:
            attributes = own_objects.from_fields(type(self.layer), (saved["fields"], attributes))
        else:
            legacy.upgrade_attributes(self.layer, attributes)
        super().restore({**saved, "attributes": attributes})


class FramesSaver(Saver):
    """gymnasium's wrappers that collect frames. Videos go on in the restored env's own folder."""

    skipped = frozenset({"video_folder"})

    def save(self) -> Saved:
        saved = super().save()
        attributes = saved["attributes"]
        for name in attributes.keys() & {"frame_list", "recorded_frames", "render_history"}:
            # Renderers return views, which need not stay views.
            attributes[name] = detach(attributes[name])
        return saved


class MonitorSaver(Saver):
    """stable-baselines3's Monitor goes on writing to the restored env's own file."""

    skipped = frozenset({"results_writer"})


class HookSaver(Saver):
    """A pair of functions from the env's author or its user.

    :param leftovers: unless the pair has been registered, and so declared to be complete
    """

    covers_inner_layers = True

    def __init__(
        self,
        layer: object,
        get_state: EnvVisitor,
        set_state: Callable[[Any, Any], None],
        leftovers: Leftovers | None = None,
    ) -> None:
        super().__init__(layer)
        self._get = get_state
        self._set = set_state
        self._leftovers = leftovers

    def save(self) -> Saved:
        saved = {"own": self._get(self.layer), "generator": vars(self.layer).get("_np_random")}
        if self._leftovers:
            saved["leftovers"] = self._leftovers.save()
        return saved

    def restore(self, saved: Saved) -> None:
        leftovers = self._leftovers if "leftovers" in saved else None
        if leftovers:
            leftovers.drop_newer(saved["leftovers"])
        self._set(self.layer, saved["own"])
        if saved["generator"] is not None:
            self.layer._np_random = saved["generator"]
        if leftovers:  # last, since `set_state` may call `reset`
            leftovers.restore(saved["leftovers"])


def leftovers_of(layer: object) -> Leftovers:
    return Leftovers(layer, {*_NOT_STATE, "_np_random"})


def _subspaces(space: spaces.Space[object]) -> list[spaces.Space[object]]:
    inner = getattr(space, "spaces", ())
    children = inner.values() if isinstance(inner, dict) else inner
    return [space, *(subspace for child in children for subspace in _subspaces(child))]


def _is_fixed_code(value: object) -> bool:
    """gymnasium's own lambdas hold only settings. A user's closure may hold state, and is saved."""
    function = value.func if isinstance(value, partial) else value
    return isinstance(function, FunctionType) and function.__module__.startswith("gymnasium.")


def _is_graphics(value: Any) -> bool:
    """Whether render() left this behind: pygame's surfaces, clocks and fonts, or a list of them."""
    if type(value) in (list, tuple) and value:
        value = value[0]
    cls = type(value)
    return cls.__module__.startswith("pygame") and cls.__name__ in ("Surface", "Clock", "Font")
