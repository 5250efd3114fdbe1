"""The caller's record of which env is in each slot."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gym3lite._engine.buffers import Numbers, pick
from gym3lite._engine.building import Description
from gym3lite._values.aliases import Array
from gym3lite._values.joining import join_rew_shapes, join_types
from gym3lite._values.masks import Side, pad_mask, space_of
from gym3lite._values.rows import RowSpec, join_specs, mask_for
from gym3lite._values.trees import map_leaves
from gym3lite.types import ValType


class Tasks:
    """Tracks which env is in each slot, including pending replacements.

    A replacement gets a number, which its rows show in the `task` array once it has taken over.
    """

    def __init__(self, descriptions: list[Description], slot_rows: list[slice]) -> None:
        self._descriptions, self._slot_rows = descriptions, slot_rows
        self._masks: dict[Side, object] = {}
        self.expected: dict[int, tuple[int, Description]] = {}  # by slot
        self.shown: Array | None = None  # the batch's `task` array, until it closes
        self._count = 0
        self._specs: list[RowSpec] | None = None

    def expect(self, slot: int, description: Description) -> int:
        """Return the number that the slot's rows will show when this has come."""
        self._catch_up()
        self._count += 1
        self.expected[slot] = self._count, description
        return self._count

    def present_and_expected(self, slot: int) -> list[Description]:
        present = self.descriptions[slot]
        return [present, self.expected[slot][1]] if slot in self.expected else [present]

    def _catch_up(self) -> None:
        if self.shown is not None:
            for slot, (number, _) in list(self.expected.items()):
                if self.shown[self._slot_rows[slot].start] == number:
                    self.take_expected(slot)

    def take_expected(self, slot: int) -> None:
        if expected := self.expected.get(slot):
            self.change(slot, expected[1])
            self.expected.pop(slot, None)

    def change(self, slot: int, description: Description) -> None:
        self._masks, self._specs = {}, None
        self._descriptions[slot] = description

    def release(self) -> None:
        self._catch_up()
        self.shown = None

    @property
    def descriptions(self) -> list[Description]:
        self._catch_up()
        return self._descriptions

    @property
    def rows_expecting(self) -> list[int]:
        self._catch_up()
        return [self._slot_rows[slot].start for slot in self.expected]

    @property
    def specs(self) -> list[RowSpec]:
        descriptions = self.descriptions
        if self._specs is None:
            self._specs = join_specs(description.rows for description in descriptions)
        return self._specs

    def names_of(self, rows: Numbers) -> list[str]:
        return [spec.name for spec in pick(self.specs, rows)]

    def rename(self, names: list[str]) -> None:
        for slot, (description, rows) in enumerate(
            zip(self.descriptions, self._slot_rows, strict=True)
        ):
            self.change(slot, description.named(names[rows]))

    @property
    def have_masks(self) -> bool:
        """Whether some env has masks of its own."""
        return any(description.has_masks for description in self.descriptions)

    def mask(self, side: Side, joined: ValType, own_masks: Sequence[object] | None) -> Any:
        """:param own_masks: by slot, with None for an env that has none"""
        specs = self.specs
        if side not in self._masks:
            self._masks[side] = mask_for(specs, joined, side)
        mask = map_leaves(lambda leaf: leaf.copy(), [self._masks[side]])
        for slot, own in enumerate(own_masks or ()):
            if own is not None:
                description, rows = self._descriptions[slot], self._slot_rows[slot]
                padded = pad_mask(
                    own, space_of(description, side), joined, len(description.rows), side
                )
                map_leaves(
                    lambda whole, part, rows=rows: np.copyto(whole[rows], part), [mask, padded]
                )
        return mask


def join_spaces(
    descriptions: Mapping[int, Description], *, pad: bool
) -> tuple[ValType, ValType, tuple[int, ...]]:
    """The batch's observation space, action space and reward shape."""
    # An env that has the very spaces of an earlier one adds nothing.
    distinct: dict[object, tuple[str, Description]] = {}
    for slot, one in descriptions.items():
        key = id(one.ob_space), id(one.ac_space), one.rew_shape
        distinct.setdefault(key, (f"env {slot}", one))
    labelled = dict(distinct.values())
    return (
        join_types({label: one.ob_space for label, one in labelled.items()}, "ob", pad=pad),
        join_types({label: one.ac_space for label, one in labelled.items()}, "ac", pad=pad),
        join_rew_shapes({label: one.rew_shape for label, one in labelled.items()}),
    )
