"""Describe each built env to the caller, make its slot, and track which env is in each slot."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from gym3lite._engine.buffers import Layout, Numbers, pick
from gym3lite._engine.env_slot import EnvSlot
from gym3lite._engine.padded import Padded, PaddedSingleEnv
from gym3lite._engine.sharing import Obstacle
from gym3lite._engine.single_slot import SingleEnvSlot
from gym3lite._engine.slots import SingleEnv, Slot
from gym3lite._values.aliases import Array
from gym3lite._values.masks import Side, pad_mask, space_of
from gym3lite._values.padding import Padding, join_rew_shapes, needs_padding
from gym3lite._values.rows import RowSpec, join_specs, mask_for, names_of, renamed
from gym3lite._values.spaces import identical
from gym3lite._values.trees import map_leaves
from gym3lite._values.wrapper_rule import Ability
from gym3lite.env import Env, has_masks, lacks_reset, render_mode_of, why_not
from gym3lite.types import ValType


class Factory(Protocol):
    """Builds envs from recipes. Only the factory knows what is in a recipe."""

    def set_up_worker(self, index: int) -> None: ...

    def run_worker_init(self, index: int) -> None: ...

    def load(self, pickled: bytes) -> Any:
        """Load what was pickled as the recipes were."""

    def prepare(self, recipe: Any, *, is_rebuild: bool) -> Callable[[], SingleEnv | Env]:
        """Do the imports that a recipe needs, and return the function that builds its env."""

    def obstacle_to_sharing(self, env: Any) -> Obstacle | None: ...

    def can_reuse(self, env: Any, *, may_reuse: bool) -> bool:
        """Whether a seeded reset makes it as good as new. `may_reuse` speaks for unknown envs."""


class Source(NamedTuple):
    """What `replace` builds an env from.

    :param stored: the same, in a form that a state can hold. Empty for a slot's first env.
    :param seed: for its first episode
    """

    recipe: object
    stored: Mapping[str, Any]
    seed: int | None = None


class Description(NamedTuple):
    """What the caller learns about one env.

    :param rows: a spec for each of its rows
    :param obstacle: what keeps it from sharing a process
    :param has_masks: it is an Env whose masks do not follow from `rows`, so only it can tell them
    :param lacking: why it cannot do each of these things
    :param render_mode: the mode that an Env declares
    :param own_name: as it was before any renaming
    :param source: the caller adds it to an env that replaces another
    :param is_adapter: it is a single env of another library's, and no Env
    """

    ob_space: ValType
    ac_space: ValType
    rew_shape: tuple[int, ...]
    rows: list[RowSpec]
    obstacle: Obstacle | None
    has_masks: bool = False
    lacking: Mapping[Ability, str] = {}
    render_mode: str | None = None
    own_name: str = ""
    source: Source = Source(None, {})
    is_adapter: bool = False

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
        return Description(
            *spaces,
            env.rew_shape,
            [RowSpec(name, *spaces, 0)],
            obstacle,
            own_name=name,
            is_adapter=True,
        )
    has_no_reset = lacks_reset(env) and not env.can_reset
    reasons = {
        Ability.RESET: f"{env} does not implement reset()" if has_no_reset else "",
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
        env.row_names[0],
    )


def make_slot(index: int, env: SingleEnv | Env, pad_to: Layout | None = None) -> Slot:
    padded = env
    if pad_to:
        spaces = pad_to.ob.type, pad_to.ac.type
        if any(map(needs_padding, (env.ob_space, env.ac_space), spaces, ("ob", "ac"))):
            padded = Padded(env, *spaces) if isinstance(env, Env) else PaddedSingleEnv(env, *spaces)
    slot = EnvSlot(index, padded) if isinstance(padded, Env) else SingleEnvSlot(index, padded)
    slot.env = env
    return slot


class Tasks:
    """Tracks which env is in each slot, including pending replacements.

    A replacement gets a number, which it writes to the `task` array once it has taken over.
    """

    def __init__(self, descriptions: list[Description], slot_rows: list[slice]) -> None:
        self._descriptions = descriptions
        self._slot_rows = slot_rows
        self._masks: dict[Side, object] = {}
        self.expected: dict[int, tuple[int, Description]] = {}  # by slot
        self.task_numbers: Array | None = None  # the batch's `task` array, until it closes
        self._last_number = 0
        self._specs: list[RowSpec] | None = None

    def expect(self, slot: int, description: Description) -> int:
        """Register a replacement for a slot, and return its task number."""
        self._catch_up()
        self._last_number += 1
        self.expected[slot] = self._last_number, description
        return self._last_number

    def expected_in(self, slot: int) -> Description | None:
        self._catch_up()
        return self.expected[slot][1] if slot in self.expected else None

    def present_and_expected(self, slot: int) -> list[Description]:
        present = self.descriptions[slot]
        return [present, self.expected[slot][1]] if slot in self.expected else [present]

    def _catch_up(self) -> None:
        """Take in the replacements that have taken over since the last look."""
        if self.task_numbers is not None:
            for slot, (number, _) in list(self.expected.items()):
                if self.task_numbers[self._slot_rows[slot].start] == number:
                    self.take_expected(slot)

    def take_expected(self, slot: int) -> None:
        if expected := self.expected.get(slot):
            self.change(slot, expected[1])
            self.expected.pop(slot, None)

    def change(self, slot: int, description: Description) -> None:
        self._masks = {}
        self._specs = None
        self._descriptions[slot] = description

    def release(self) -> None:
        self._catch_up()
        self.task_numbers = None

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
        for slot, description in enumerate(self.descriptions):
            self.change(slot, description.named(names[self._slot_rows[slot]]))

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
        for slot, env_mask in enumerate(own_masks or ()):
            if env_mask is not None:
                description = self._descriptions[slot]
                space = space_of(description, side)
                padded = pad_mask(env_mask, space, joined, len(description.rows), side)
                map_leaves(partial(_write_part, self._slot_rows[slot]), [mask, padded])
        return mask


def _write_part(rows: slice, whole: Array, part: Array) -> None:
    np.copyto(whole[rows], part)


def join_spaces(
    descriptions: Mapping[int, Description], *, pad: Padding
) -> tuple[ValType, ValType, tuple[int, ...]]:
    """The batch's observation space, action space and reward shape."""
    # An env whose spaces are the same objects as an earlier env's adds nothing.
    distinct: dict[object, tuple[str, Description]] = {}
    for slot, env in descriptions.items():
        key = id(env.ob_space), id(env.ac_space), env.rew_shape
        distinct.setdefault(key, (f"env {slot}", env))
    labelled = dict(distinct.values())
    return (
        pad.join({label: env.ob_space for label, env in labelled.items()}, "ob"),
        pad.join({label: env.ac_space for label, env in labelled.items()}, "ac"),
        join_rew_shapes({label: env.rew_shape for label, env in labelled.items()}),
    )
