"""Give an env and its wrappers new random streams, in the middle of an episode."""

import random
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from gym3lite._snapshots import global_generators
from gym3lite._snapshots.atari import emulator_of
from gym3lite._snapshots.stack import layers_to_save
from gym3lite._values.copying import IMMUTABLE
from gym3lite.errors import NotSupportedError

GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_DEPTH = 4  # enough for a generator in a part of a Dict space
# These are large, and hold no generator.
_NOT_SEARCHED = frozenset({"_cached_spec", "_gym3lite_emulator", "_physics", "spec"})


def reseed(env: object, seed: int) -> None:
    """Each generator's stream follows from `seed` and its place, the same in any worker."""
    layers = layers_to_save(env)
    generators = list(_generators_in(layers))
    if global_generators.belong_to_env:
        global_generators.reseed(seed)
    elif not generators:
        raise NotSupportedError(f"{type(layers[-1]).__name__} has no random generator to reseed")
    for place, generator in generators:
        reseed_generator(generator, np.random.SeedSequence([seed, zlib.crc32(place.encode())]))


def _generators_in(layers: list[object]) -> Iterator[tuple[str, object]]:
    """Each generator with its path. The search is by level, so the path is the shortest."""
    level = _numbered(layers)
    seen = set(map(id, layers))
    for _ in range(_DEPTH):
        owners = level
        level = []
        for place, owner in owners:
            parts = [part for part in _parts(owner) if type(part[1]) not in IMMUTABLE]
            for name, value in sorted(parts, key=lambda part: part[0]):
                if id(value) in seen or name in _NOT_SEARCHED:
                    continue
                seen.add(id(value))
                if isinstance(value, GENERATORS) or emulator_of(value):
                    yield f"{place}.{name}", emulator_of(value) or value
                else:
                    level.append((f"{place}.{name}", value))


def _numbered(values: Iterable[object]) -> list[tuple[str, object]]:
    return [(str(index), value) for index, value in enumerate(values)]


def _parts(owner: object) -> list[tuple[str, object]]:
    if isinstance(owner, dict):
        return [
            (str(key if type(key) in IMMUTABLE else index), value)
            for index, (key, value) in enumerate(owner.items())
        ]
    if isinstance(owner, list | tuple | deque):
        return _numbered(owner)
    if isinstance(owner, partial):
        return [("func", owner.func), *_numbered(owner.args), *owner.keywords.items()]
    if isinstance(owner, MethodType | BuiltinMethodType):
        return [("self", owner.__self__)]
    if isinstance(owner, FunctionType):
        parts = []
        for name, cell in zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable is not set yet
                parts.append((name, cell.cell_contents))
        return parts
    if isinstance(owner, type | ModuleType):  # no state holds these
        return []
    slots = [
        (name, getattr(owner, name, None))
        for base in type(owner).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    ]
    return [*getattr(owner, "__dict__", {}).items(), *slots]


def reseed_generator(generator: Any, seeds: np.random.SeedSequence) -> None:
    """Reseed a generator in place, since several objects may share it."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seeds).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed(seeds.generate_state(4))
    elif isinstance(generator, random.Random):
        generator.seed(seeds.generate_state(4).tobytes())
    else:
        generator.reseed(seeds)
