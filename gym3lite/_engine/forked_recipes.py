"""Recipes for workers that are forks of the caller.

A worker's first env is built from the caller's own objects. Envs that share that worker must not
share those too, so each of them gets a copy. Where no copy is sure to be true, the env is better
off with a fork of its own.
"""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gym3lite._engine import shared_memory
from gym3lite._engine.inheritance import Inheritance
from gym3lite._engine.pickling import Pickling
from gym3lite._interrupts import pass_on_interrupt
from gym3lite._snapshots.pickling import rebuilds_itself

_LARGEST_COPY = 1 << 20  # in bytes. Forks share the memory of what is larger.
# Packages whose objects are all data, and come back from a pickle as they were.
_PLAIN_PACKAGES = frozenset(
    "abc argparse builtins collections dataclasses datetime enum functools gymnasium logging "
    "ml_collections numpy omegaconf operator pathlib pydantic random re types typing".split()
)
_PICKLING_HOOKS = "__del__", "__getstate__", "__reduce__", "__reduce_ex__", "__setstate__"


class ForkedRecipe(NamedTuple):
    """A recipe as the caller has it, and a pickle of it or else what prevents that."""

    original: Any
    copy: bytes = b""
    uncopyable: str = ""


def refer_to(recipes: Sequence[object], inheritance: Inheritance) -> list[bytes]:
    """For each recipe, a pickle that loads as its ForkedRecipe. Equal recipes get the same."""
    references: dict[object, bytes] = {}
    by_id = {}
    for key, recipe in {id(recipe): recipe for recipe in recipes}.items():
        forked = _with_copy(recipe, inheritance)
        content = forked.copy or key
        if content not in references:
            references[content] = inheritance.add(forked)
        by_id[key] = references[content]
    return [by_id[id(recipe)] for recipe in recipes]


def _with_copy(recipe: object, inheritance: Inheritance) -> ForkedRecipe:
    pickling = _TruePickling(inheritance=inheritance)
    try:
        return ForkedRecipe(recipe, copy=pickling.dumps(recipe))
    except _UncopyableError as error:
        return ForkedRecipe(recipe, uncopyable=str(error))
    except Exception as error:
        pass_on_interrupt(error)
        return ForkedRecipe(recipe, uncopyable="an object that cannot be pickled")


class _UncopyableError(Exception):
    """Names what a recipe holds that is not plain data."""


class _TruePickling(Pickling):
    """Takes only what is small and plain, and runs none of the user's pickling code."""

    def new_file(self) -> io.BytesIO:
        return _SmallFile()

    def reduce(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, type):
            return super().reduce(value)
        if not all(map(_is_plain, type(value).__mro__)) or rebuilds_itself(value):
            raise _UncopyableError(f"a {type(value).__name__}")
        if isinstance(value, memoryview) or shared_memory.is_shared(value):
            raise _UncopyableError("shared memory")
        if isinstance(value, np.ndarray) and value.nbytes > _LARGEST_COPY:
            raise _UncopyableError("a large array")
        return None


def _is_plain(cls: type) -> bool:
    package = str(cls.__module__).partition(".")[0]
    return package in _PLAIN_PACKAGES or not any(hook in vars(cls) for hook in _PICKLING_HOOKS)


class _SmallFile(io.BytesIO):
    """Stops a pickler early."""

    def write(self, content: Any) -> int:
        if self.tell() + memoryview(content).nbytes > _LARGEST_COPY:
            raise _UncopyableError("much data")
        return super().write(content)
