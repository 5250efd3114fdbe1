"""Find a saver for each layer of a wrapped env or game, and make one state of them all."""

import hashlib
import io
import re
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import numpy as np

from gym3lite._snapshots import bullet, envelope, global_generators, legacy
from gym3lite._snapshots.atari import AtariSaver
from gym3lite._snapshots.leftovers import Leftovers
from gym3lite._snapshots.mujoco import DmControlSaver, MujocoSaver
from gym3lite._snapshots.pickling import (
    NativeMemory,
    Pickler,
    Unpickler,
    module_of,
    rebuilds_itself,
)
from gym3lite._snapshots.plain import (
    FramesSaver,
    HookSaver,
    MonitorSaver,
    OwnSaver,
    Saved,
    Saver,
    leftovers_of,
    unsupported,
)
from gym3lite._snapshots.retro import RetroSaver
from gym3lite._values.aliases import Array, EnvVisitor, Info
from gym3lite._values.copying import detach
from gym3lite._values.kinds import inner_game
from gym3lite._values.leaves import Tree
from gym3lite.errors import NotSupportedError
from gym3lite.types import ValType

hooks: dict[type, tuple[EnvVisitor, Callable[[Any, Any], None]]] = {}
_WITHOUT_BULLET = "gymnasium.", "minigrid.", "mpe2."
# By class name, so that nothing imports a simulator in order to recognise it.
_SAVERS: dict[str, type[Saver]] = {
    "ale_py.env.AtariEnv": AtariSaver,
    "dm_control.rl.control.Environment": DmControlSaver,
    "gym3lite.interop.single_env.ToGymEnv": OwnSaver,
    "gymnasium.envs.mujoco.mujoco_env.MujocoEnv": MujocoSaver,
    "gymnasium.wrappers.rendering.RecordVideo": FramesSaver,
    "gymnasium.wrappers.rendering.RenderCollection": FramesSaver,
    # It is plain Python, although pickle would build a new one.
    "mpe2._mpe_utils.simple_env.SimpleEnv": Saver,
    "retro.retro_env.RetroEnv": RetroSaver,
    "stable_baselines3.common.monitor.Monitor": MonitorSaver,
    "stable_retro.retro_env.RetroEnv": RetroSaver,
    "shimmy.dm_control_compatibility.DmControlCompatibilityV0": Saver,
}
_STATELESS = ("OrderEnforcing", "PassiveEnvChecker")
_PYTHON = sys.implementation.cache_tag
_DIGEST_SIZE = 16


def register_snapshot(
    env_class: type, get_state: EnvVisitor, set_state: Callable[[Any, Any], None]
) -> None:
    """Save envs of this class with `get_state(env)`, and restore them with `set_state(env, saved)`.

    `saved` may be anything that pickles. Register before building the batch.
    """
    if not isinstance(env_class, type) or not callable(get_state) or not callable(set_state):
        raise TypeError("register_snapshot takes a class and two functions")
    hooks[env_class] = get_state, set_state


def note_as_built(env: object) -> dict[int, Leftovers]:
    """What a Snapshotter needs from the env's start: by id, for each layer that saves itself."""
    layers = layers_to_save(env)
    return {id(layer): leftovers_of(layer) for layer in layers if _saves_itself(type(layer))}


class Snapshotter:
    """Saves and restores one env with all its wrappers."""

    def __init__(
        self, env: object, ob_space: ValType, ac_space: ValType, as_built: dict[int, Leftovers]
    ) -> None:
        self._env = env
        self._as_built = as_built
        self._spaces = (ob_space, ac_space)
        self._find_savers()

    def _find_savers(self) -> None:
        env = self._env
        ob_space, ac_space = self._spaces
        layers = layers_to_save(env)
        self._savers: list[Saver] = []
        for layer in layers:
            if type(layer).__name__ in _STATELESS:
                continue
            try:
                self._savers.append(_saver_for(layer, self._as_built.get(id(layer))))
            except NotSupportedError:
                if not any(saver.covers_inner_layers for saver in self._savers):
                    raise
                break
        for saver in self._savers:
            if saver.layer is not layers[-1]:
                saver.skipped |= {"env", "_env"}
        # Attributes may refer to layers. The state names those, and the restore keeps its own.
        self._shared: dict[object, object] = {
            (index, place): value
            for index, saver in enumerate(self._savers)
            for place, value in saver.shared().items()
        }
        self._shared |= {
            type(layer).__name__: layer for layer in layers if type(layer).__name__ in _STATELESS
        }
        arrays = {
            (index, name): array
            for index, saver in enumerate(self._savers)
            for name, array in saver.native_arrays().items()
        }
        self._shared.update(arrays.items())
        self._native = NativeMemory(arrays.values())
        self._names = {id(value): name for name, value in self._shared.items()}
        self._codec = max(saver.codec for saver in self._savers)
        self._least = max(saver.worth_compressing for saver in self._savers)
        leaves = Tree(ob_space, "ob").leaves + Tree(ac_space, "ac").leaves
        outline = repr([(leaf.name, leaf.shape, leaf.dtype.name) for leaf in leaves])
        env_id = getattr(vars(getattr(env, "unwrapped", env)).get("spec"), "id", "")
        stack = "/".join(saver.kind() for saver in self._savers)
        self._kind = f"{env_id} {stack} spaces={zlib.crc32(outline.encode()):08x}".strip()

    def _refresh_if_outdated(self) -> None:
        if any(saver.is_outdated() for saver in self._savers):
            self._find_savers()

    def saveable(self) -> list[Saver]:
        """The savers to use. One that refuses is left out if a hook above it covers its layer."""
        for index, saver in enumerate(self._savers):
            try:
                saver.check_saveable()
            except NotSupportedError:
                if not any(outer.covers_inner_layers for outer in self._savers[:index]):
                    raise
                return self._savers[:index]
        return self._savers

    def save(self, result: Info) -> bytes:
        """:param result: the row's current step result, which the state holds too"""
        self._refresh_if_outdated()
        layers = [saver.save() for saver in self.saveable()]
        result = detach(result)
        if _is_frame(result.get("ob")):
            result["ob"] = _equal_saved_frame(result["ob"], layers)
        content = {"layers": layers, "shown": result}
        if global_generators.belong_to_env:
            content["generators"] = global_generators.save()
        try:
            body = self._pickle(content)
        except Exception:
            body = self._pickle({**content, "layers": self._picklable(layers, result)})
        return envelope.seal(self._kind, body, self._codec, self._least)

    def check(self, state: bytes) -> None:
        self._refresh_if_outdated()
        envelope.check(state, self._kind)

    def load(self, state: bytes) -> Info:
        """Restore the env, and return the step result that was saved with it."""
        self._refresh_if_outdated()
        body = envelope.unseal(state, self._kind)
        layers, result, generators = self._unpickle(body, is_legacy=envelope.version_of(state) < 3)
        for saver, layer in reversed(list(zip(self._savers, layers, strict=False))):
            try:
                saver.restore(layer)
            except (AttributeError, LookupError, TypeError) as error:
                if isinstance(saver, HookSaver) and "own" in layer:  # from the user's function
                    raise
                raise envelope.corrupt(f"it does not fit {saver.kind()}: {error!r}") from error
        if generators and global_generators.belong_to_env:  # last, since a hook may draw
            global_generators.restore(generators)
        return result

    def _unpickle(self, body: bytes, *, is_legacy: bool) -> tuple[list[Saved], Info, Saved | None]:
        file = io.BytesIO(body)
        python = file.read(16).rstrip().decode(errors="replace")
        if python not in ("", _PYTHON) and re.fullmatch(r"\w+-?\d+", python):
            raise ValueError(f"the state holds functions compiled for {python}, not {_PYTHON}")
        try:
            saved = Unpickler(file, self._shared, is_legacy=is_legacy).load()
            layers = [{**layer} for layer in saved["layers"]]
            result = {**saved["shown"]}
            if is_legacy:
                result = legacy.upgrade_result(result)
        except Exception as error:
            text = f"the state is corrupt, or needs code that is missing here: {error!r}"
            raise ValueError(text) from error
        is_covered = any(saver.covers_inner_layers for saver in self._savers[: len(layers)])
        if len(layers) > len(self._savers) or (len(layers) < len(self._savers) and not is_covered):
            raise envelope.corrupt(f"it has {len(layers)} layers, not {len(self._savers)}")
        return layers, result, saved.get("generators")

    def _pickle(self, value: object) -> bytes:
        file = io.BytesIO()
        file.write(b" " * 16)
        pickler = Pickler(file, self._names, self._native)
        pickler.dump(value)
        if pickler.holds_code:
            file.seek(0)
            file.write(_PYTHON.encode()[:16])
        return file.getvalue()

    def _picklable(self, layers: list[Saved], result: Info) -> list[Saved]:
        """Drop the layers that a hook above them covers, or raise and name the attribute."""
        for index, (saver, layer) in enumerate(zip(self._savers, layers, strict=False)):
            parts = {**layer.get("attributes", layer)}
            if index == 0:
                parts["info"] = [result["info"], result.get("reset_info")]
            for name, value in parts.items():
                try:
                    self._pickle(value)
                except Exception as error:
                    if any(outer.covers_inner_layers for outer in self._savers[:index]):
                        return layers[:index]
                    raise unsupported(
                        saver.layer, f"its `{name}` does not pickle ({error})"
                    ) from None
        return layers


def _is_frame(value: object) -> TypeGuard[Array]:
    return type(value) is np.ndarray and value.dtype == np.uint8 and value.ndim > 1


def _equal_saved_frame(frame: Array, layers: list[Saved]) -> Array:
    """An equal frame that a layer keeps, if there is one. Pickle then writes the two as one."""
    kept = (value for layer in layers for value in layer.get("attributes", {}).values())
    alike = (other for other in kept if _is_frame(other) and other.shape == frame.shape)
    return next((other for other in alike if (other == frame).all()), frame)


def layers_to_save(env: object) -> list[object]:
    """`env` and all that it wraps, by the conventions of each library."""
    if (game := inner_game(env)) is not None:
        return [env, *layers_to_save(game)]
    attributes = getattr(env, "__dict__", {})
    if any(base.__name__ == "Wrapper" for base in type(env).__mro__) and "env" in attributes:
        return [env, *layers_to_save(attributes["env"])]
    if hasattr(attributes.get("_env"), "action_spec"):  # a wrapper of a dm_env env
        return [env, *layers_to_save(attributes["_env"])]
    return [env]


def _saves_itself(cls: type) -> bool:
    # MujocoEnv has a set_state(qpos, qvel) of its own, which is no half of such a pair.
    setter = next((base for base in cls.__mro__ if "set_state" in vars(base)), None)
    return hasattr(cls, "get_state") and setter is not None and _full_name(setter) not in _SAVERS


def _saver_for(layer: object, leftovers: Leftovers | None) -> Saver:
    cls: Any = type(layer)
    names = [_full_name(base) for base in cls.__mro__]
    for base in cls.__mro__:
        if base in hooks:
            return HookSaver(layer, *hooks[base])
    if _saves_itself(cls):
        return HookSaver(layer, cls.get_state, cls.set_state, leftovers)
    if builtin := next((name for name in names if name in _SAVERS), None):
        return _SAVERS[builtin](layer)
    is_innermost = len(layers_to_save(layer)) == 1
    if is_innermost and not names[0].startswith(_WITHOUT_BULLET) and bullet.has_a_world():
        raise unsupported(layer, bullet.REASON)
    if rebuilds_itself(layer):
        raise unsupported(layer, "it is an EzPickle, so a copy of it is a new env")
    if not hasattr(layer, "__dict__") or any(vars(base).get("__slots__") for base in cls.__mro__):
        raise unsupported(layer, "it keeps state outside its __dict__")
    return Saver(layer)


def _full_name(cls: type) -> str:
    return f"{module_of(cls)}.{cls.__qualname__}"


class GameSnapshotter:
    """Saves and restores a multi-agent game, with a state for each of its rows.

    The first row's state holds the game. All hold its digest, so that a mix can be refused.
    """

    def __init__(
        self,
        game: object,
        agents: list[str],
        ob_space: ValType,
        ac_space: ValType,
        as_built: dict[int, Leftovers],
    ) -> None:
        self._whole = Snapshotter(game, ob_space, ac_space, as_built)
        name = (getattr(game, "metadata", None) or {}).get("name", "a game")
        self._kinds = [f"{agent} of {name}" for agent in agents]

    def save(self, result: Info) -> list[bytes]:
        game_state = self._whole.save(result)
        digest = hashlib.blake2b(game_state, digest_size=_DIGEST_SIZE).digest()
        return [
            envelope.seal(kind, digest if row else digest + game_state, envelope.RAW)
            for row, kind in enumerate(self._kinds)
        ]

    def load(self, states: Sequence[bytes]) -> Info:
        first, *others = map(envelope.unseal, states, self._kinds)
        if any(other != first[:_DIGEST_SIZE] for other in others):
            raise ValueError(
                "a game is restored as a whole, so all its rows need their states from the same "
                "game and the same get_state()"
            )
        return self._whole.load(first[_DIGEST_SIZE:])
