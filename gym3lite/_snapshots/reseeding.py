"""Give an env and its wrappers new random streams, in the middle of an episode."""

import random
import zlib
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from gym3lite._snapshots.ale import Emulator
from gym3lite._snapshots.stack import layers_of
from gym3lite._util.copying import IMMUTABLE
from gym3lite.errors import NotSupportedError

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random, Emulator
_DEPTH = 4  # enough for a generator in a part of a Dict space
_BARREN = frozenset({"_cached_spec", "_physics", "spec"})  # large, and with no generator


def reseed(env: object, seed: int) -> None:
    """Each generator's stream follows from `seed` and its place, the same in any worker."""
    layers = layers_of(env)
    seen = set(map(id, layers))
    found = [
        one
        for index, layer in enumerate(layers)
        for one in _generators_in(layer, str(index), _DEPTH, seen)
    ]
    if not found:
        raise NotSupportedError(f"{type(layers[-1]).__name__} has no random generator to reseed")
    for place, generator in found:
        _reseed(generator, np.random.SeedSequence([seed, zlib.crc32(place.encode())]))


def _generators_in(owner: object, place: str, depth: int, seen: set[int]) -> Iterator[Any]:
    parts = [part for part in _parts(owner) if type(part[1]) not in IMMUTABLE]
    for name, value in sorted(parts, key=lambda part: part[0]):
        if id(value) in seen or name in _BARREN:
            continue
        seen.add(id(value))
        if isinstance(value, _GENERATORS):
            yield f"{place}.{name}", value
        elif depth > 1:
            yield from _generators_in(value, f"{place}.{name}", depth - 1, seen)


def _parts(owner: object) -> list[tuple[str, object]]:
    if isinstance(owner, dict):
        return [
            (str(key if type(key) in IMMUTABLE else index), value)
            for index, (key, value) in enumerate(owner.items())
        ]
    if isinstance(owner, list | tuple):
        return [(str(index), value) for index, value in enumerate(owner)]
    if isinstance(owner, FunctionType):
        parts = []
        for name, cell in zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable is not set yet
                parts.append((name, cell.cell_contents))
        return parts
    if isinstance(owner, type | ModuleType):  # no state holds these
        return []
    return list(getattr(owner, "__dict__", {}).items())


def _reseed(generator: Any, seeds: np.random.SeedSequence) -> None:
    """In place, since several objects may share one generator."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seeds).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed(seeds.generate_state(4))
    elif isinstance(generator, random.Random):
        generator.seed(seeds.generate_state(4).tobytes())
    else:
        generator.reseed(seeds)
