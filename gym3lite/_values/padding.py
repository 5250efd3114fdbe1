"""Move values between an env's own spaces and those of a padded batch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gym3lite import types_np
from gym3lite._values.aliases import Array
from gym3lite._values.joining import UnlikeSpacesError, join_types
from gym3lite._values.leaves import Leaf, Tree
from gym3lite._values.masks import corner
from gym3lite.types import Discrete, ValType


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
        places = {leaf.name: place for place, leaf in enumerate(self._joined.leaves)}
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

    def pad_batch(self, ob: object) -> object:
        size = len(self._own.flatten(ob, lenient=True)[0])
        padded = self._joined.flatten(types_np.zeros(self._joined.type, (size,)))
        for place, part in zip(self._places, self._own.observations(ob, size), strict=True):
            padded[place][corner(part.shape)] = part
        return self._joined.unflatten(padded)

    def cut_batch(self, ac: object) -> object:
        parts = self._joined.flatten(ac)
        pairs = zip(self._own.leaves, self._places, strict=True)
        return self._own.unflatten([_cut(leaf, parts[place]) for leaf, place in pairs])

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
