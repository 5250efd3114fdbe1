"""Check every value that passes between an agent and an env."""

from typing import Any

import numpy as np

from gym3lite import types
from gym3lite._values.aliases import Info, Observed
from gym3lite._values.leaves import Tree
from gym3lite.wrapper import Wrapper

__all__ = ["AssertSpacesWrapper"]


class AssertSpacesWrapper(Wrapper):
    """Raises AssertionError for a value of the wrong structure, shape, dtype or discrete range."""

    def observe(self) -> Observed:
        rew, ob, first = self.env.observe()
        self._check(types.TensorType(types.Real(), self.rew_shape), rew, "rew")
        self._check(self.ob_space, ob, "ob")
        self._check(types.TensorType(types.Discrete(2, "bool"), ()), first, "first")
        return rew, ob, first

    def act(self, ac: Any) -> None:
        self._check(self.ac_space, ac, "ac")
        self.env.act(ac)

    def get_info(self) -> list[Info]:
        infos = self.env.get_info()
        if len(infos) != self.num or not all(isinstance(info, dict) for info in infos):
            raise AssertionError(f"get_info() must return {self.num} dicts, got {infos!r}")
        return infos

    def _check(self, space: types.ValType, value: object, name: str) -> None:
        tree = Tree(space, name)
        try:
            tree.actions(value, self.num)
        except ValueError as error:
            raise AssertionError(str(error)) from None
        for leaf, part in zip(tree.leaves, tree.flatten(value), strict=True):
            if np.ndim(part) == len(leaf.shape):
                raise AssertionError(f"{leaf.name} has shape {leaf.shape}, with no axis for rows")
            if not isinstance(part, np.ndarray) or part.dtype != leaf.dtype:
                found = getattr(part, "dtype", type(part).__name__)
                raise AssertionError(f"{leaf.name} must be an array of {leaf.dtype}, got {found}")
