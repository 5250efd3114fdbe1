"""Show one member of a ConcatEnv in the spaces of the whole batch."""

from typing import Any, TypeVar

import numpy as np

from gym3lite import types_np
from gym3lite._rows.masks import corner
from gym3lite._spaces.leaves import Leaf
from gym3lite._spaces.values import Tree
from gym3lite._util.aliases import Array, Info, Observed
from gym3lite._util.endings import checking_final_ob
from gym3lite.env import Env
from gym3lite.types import Discrete, ValType
from gym3lite.wrapper import Wrapper

_T = TypeVar("_T")


class Padded(Wrapper):
    """Zero-pads observations up to `ob_space`, and cuts actions down from `ac_space`."""

    def __init__(self, env: Env, ob_space: ValType, ac_space: ValType) -> None:
        super().__init__(env, ob_space, ac_space)
        self._own_ob, self._ob = Tree(env.ob_space, "ob"), Tree(ob_space, "ob")
        self._own_ac, self._ac = Tree(env.ac_space, "ac"), Tree(ac_space, "ac")

    def observe(self) -> Observed:
        rew, ob, first = self.env.observe()
        return rew, self._pad(self._own_ob.observations(ob, self.num), self.num), first

    def get_info(self) -> list[Info]:
        return [
            {**info, "final_ob": self._pad_one(info["final_ob"])} if "final_ob" in info else info
            for info in self.env.get_info()
        ]

    def act(self, ac: Any) -> None:
        given = _by_name(self._ac, self._ac.flatten(ac))
        parts = [_cut(leaf, given[leaf.name]) for leaf in self._own_ac.leaves]
        self.env.act(self._own_ac.unflatten(parts))

    def _pad(self, parts: list[Array], num: int) -> object:
        padded = types_np.zeros(self.ob_space, (num,))
        targets = _by_name(self._ob, self._ob.flatten(padded))
        for leaf, part in zip(self._own_ob.leaves, parts, strict=True):
            targets[leaf.name][corner(part.shape)] = part
        return padded

    def _pad_one(self, ob: object) -> object:
        with checking_final_ob():
            parts = self._own_ob.stack([ob])
        return self._ob.take(self._ob.flatten(self._pad(parts, 1)), 0)


def _by_name(tree: Tree, parts: list[_T]) -> dict[str, _T]:
    return {leaf.name: part for leaf, part in zip(tree.leaves, parts, strict=True)}


def _cut(leaf: Leaf, actions: Array) -> Array:
    actions = actions[corner((len(actions), *leaf.shape))]
    if not leaf.opaque and isinstance(leaf.type.eltype, Discrete):
        low, high = leaf.type.eltype.low, leaf.type.eltype.high
        actions = np.where((low <= actions) & (actions <= high), actions, low)
    return leaf.convert(actions, (len(actions),))
