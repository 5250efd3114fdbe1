"""Show an Env, or a single env's values, in the spaces of a whole batch."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gym3lite import types_np
from gym3lite._values.aliases import Array, Info, Observed
from gym3lite._values.joining import UnlikeSpacesError, join_types
from gym3lite._values.leaves import Leaf, Tree
from gym3lite._values.masks import corner
from gym3lite._values.results import checking_final_ob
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


def needs_padding(own: ValType, joined: ValType) -> bool:
    """Whether they differ in more than real-valued bounds."""
    try:
        join_types({"own": own, "joined": joined}, "ob")
    except UnlikeSpacesError:
        return True
    return False


class RowPadding:
    """Moves one row's values between an env's own type and the larger one of its batch."""

    def __init__(self, own: ValType, joined: ValType, name: str) -> None:
        self._own, self._joined = Tree(own, name), Tree(joined, name)
        places = _by_name(self._joined, list(range(len(self._joined.leaves))))
        self._places = [places[leaf.name] for leaf in self._own.leaves]
        self._corners = [corner(leaf.shape) for leaf in self._own.leaves]

    def padder(self) -> Callable[[object], object]:
        """A function that checks an observation and pads it, into arrays that it reuses."""
        own, joined = self._own, self._joined
        arrays = joined.flatten(types_np.zeros(joined.type, ()))
        parts: list[Any] = [
            None if leaf.opaque else one for leaf, one in zip(joined.leaves, arrays, strict=True)
        ]
        targets = [
            (place, None if leaf.opaque else arrays[place][index])
            for leaf, place, index in zip(own.leaves, self._places, self._corners, strict=True)
        ]

        def pad(ob: object) -> object:
            for (place, target), part in zip(targets, own.observations(ob)):  # noqa: B905
                if target is None:
                    parts[place] = part
                else:
                    target[...] = part
            return joined.unflatten(parts)

        return pad

    def pad_anew(self, ob: object) -> object:
        return self._joined.own(self.padder()(ob))

    def unpad(self, ob: object) -> object:
        parts = self._joined.flatten(ob)
        return self._own.own(
            self._own.unflatten(
                [
                    parts[place] if leaf.opaque else np.asarray(parts[place])[index]
                    for leaf, place, index in zip(
                        self._own.leaves, self._places, self._corners, strict=True
                    )
                ]
            )
        )

    def cut(self, action: object) -> object:
        """The action that the env takes, given one of the batch."""
        parts = [action] if self._joined.is_leaf else self._joined.flatten(action)
        return self._own.unflatten(
            [
                _cut_one(leaf, parts[place], index)
                for leaf, place, index in zip(self._own.leaves, self._places, self._corners)  # noqa: B905
            ]
        )


def _cut_one(leaf: Leaf, action: Any, index: object) -> object:
    """As `_cut`, which would take as long as a cheap env's step."""
    if leaf.opaque:
        return action
    if leaf.choices:
        return leaf.dtype.type(action if action in leaf.choices else leaf.type.eltype.low)
    if leaf.dtype.kind == "f" and action.dtype == leaf.dtype and leaf.shape:
        return action[index].copy()
    return _cut(leaf, np.asarray(action)[None])[0].copy()
