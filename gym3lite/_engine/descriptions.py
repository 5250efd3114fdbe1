"""What a shard tells the caller about each env, and the caller's record of that."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from gym3lite._engine.buffers import Layout, Numbers, pick
from gym3lite._engine.padded import Padded, PaddedSingleEnv
from gym3lite._engine.sharing import Obstacle
from gym3lite._engine.slots import EnvSlot, SingleEnv, SingleEnvSlot, Slot
from gym3lite._values.aliases import Array
from gym3lite._values.masks import Side, pad_mask, space_of
from gym3lite._values.padding import join_rew_shapes, join_types, needs_padding
from gym3lite._values.rows import RowSpec, join_specs, mask_for, names_of, renamed
from gym3lite._values.spaces import identical
from gym3lite._values.trees import map_leaves
from gym3lite._values.wrapper_rule import Ability
from gym3lite.env import Env, has_masks, lacks_reset, render_mode_of, why_not
from gym3lite.types import ValType


class Factory(Protocol):
    """Builds envs. What a recipe is, is its own business."""

    def set_up_worker(self, index: int) -> None: ...

    def prepare(self, recipe: Any) -> Callable[[], SingleEnv | Env]:
        """Do the imports that a recipe needs, and return the function that builds its env."""

    def obstacle_to_sharing(self, env: Any) -> Obstacle | None: ...

    def remembers_episodes(self, env: Any) -> bool:
        """Whether it is known that earlier episodes still matter after a seeded reset."""


class Description(NamedTuple):
    """What the caller learns about one env.

    :param rows: a spec for each of its rows
    :param obstacle: what keeps it from sharing a process
    :param has_masks: it is an Env whose masks do not follow from `rows`, so only it can tell them
    :param lacking: why it cannot do each of these things
    :param render_mode: that which an Env declares
    """

    ob_space: ValType
    ac_space: ValType
    rew_shape: tuple[int, ...]
    rows: list[RowSpec]
    obstacle: Obstacle | None
    has_masks: bool = False
    lacking: Mapping[Ability, str] = {}
    render_mode: str | None = None

    @property
    def name(self) -> str:
        return self.rows[0].name

    @property
    def is_single_row(self) -> bool:
        return len(self.rows) == 1 and self.rows[0].agent is None

    def named(self, names: Iterable[str]) -> "Description":
        return self._replace(rows=renamed(self.rows, names))


def describe(env: SingleEnv | Env, factory: Factory, previous: Description | None) -> Description:
    """:param previous: its spaces are reused if they are equal, so that they are pickled once"""
    spaces = env.ob_space, env.ac_space
    if previous and all(map(identical, spaces, (previous.ob_space, previous.ac_space))):
        spaces = previous.ob_space, previous.ac_space
    obstacle = factory.obstacle_to_sharing(env)
    if not isinstance(env, Env):
        (name,) = names_of(env.env, 1)
        return Description(*spaces, env.rew_shape, [RowSpec(name, *spaces, 0)], obstacle)
    reasons = {
        Ability.RESET: f"{env} does not implement reset()"
        if lacks_reset(env) and not env.can_reset
        else "",
        Ability.DEFERRED_RESETS: why_not(env, Ability.DEFERRED_RESETS),
        Ability.FINAL_OB: why_not(env, Ability.FINAL_OB),
    }
    lacking = {ability: reason for ability, reason in reasons.items() if reason}
    return Description(
        *spaces,
        env.rew_shape,
        env.row_specs,
        obstacle,
        has_masks(env),
        lacking,
        render_mode_of(env),
    )


def make_slot(index: int, env: SingleEnv | Env, pad_to: Layout | None = None) -> Slot:
    shown = env
    if pad_to:
        spaces = pad_to.ob.type, pad_to.ac.type
        if any(map(needs_padding, (env.ob_space, env.ac_space), spaces)):
            shown = Padded(env, *spaces) if isinstance(env, Env) else PaddedSingleEnv(env, *spaces)
    slot = EnvSlot(index, shown) if isinstance(shown, Env) else SingleEnvSlot(index, shown)
    slot.env = env
    return slot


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
