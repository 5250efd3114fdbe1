"""Subclass stable-baselines3's VecEnv without importing it, and so torch, before it is needed."""

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, TypeAlias

from typing_extensions import Self

from gym3lite.util import require

Indices: TypeAlias = int | Iterable[int] | None

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv as _VecEnv
else:
    _VecEnv = object


class LazyVecEnv(_VecEnv):
    """Its instances are of a subclass that has VecEnv as a base."""

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        instance: Self = object.__new__(_with_vec_env_base(cls))
        return instance

    def _rows(self, indices: Indices) -> list[int]:
        rows = range(self.num_envs)
        if indices is None:
            return list(rows)
        return [rows[index] for index in (indices if isinstance(indices, Iterable) else [indices])]


@cache
def _with_vec_env_base(cls: type) -> type:
    base = require("stable_baselines3.common.vec_env", extra="sb3").VecEnv
    if issubclass(cls, base):
        return cls
    both: type = type(base)(cls.__name__, (cls, base), {"__module__": cls.__module__})
    return both
