"""Some envs and their rows of the batch. A shard knows nothing of processes."""

from collections.abc import Callable, Iterable, MutableSequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

from gym3lite._engine import limits
from gym3lite._engine.buffers import Buffers, Layout, is_opaque
from gym3lite._engine.slots import EnvSlot, Info, SingleEnv, SingleEnvSlot, step_single_envs
from gym3lite._spaces.joining import identical
from gym3lite._spaces.values import write_rows
from gym3lite.env import Env
from gym3lite.errors import NotSupportedError
from gym3lite.types import ValType

# A status is [row, ticks]: the env that is running now, and a count that shows progress within it.
# In place of a row:
STARTING, WHOLE = -2, -1

_NOTHING: Info = {}  # one object pickles once, and the caller copies each info anyway


class Factory(Protocol):
    def prepare(self, recipe: Any) -> Callable[[], SingleEnv | Env]:
        """Do the imports that a recipe needs, and return the function that builds its env."""


class Refusal(Exception):  # noqa: N818
    """Carries an error that the caller should get as it is, not as a failure of an env."""


class Shard:
    def __init__(self, status: MutableSequence[int], open_buffers: Callable[[Layout], Buffers]):
        self.status = status
        self.slots: list[SingleEnvSlot | EnvSlot] = []
        self.rows = slice(0, 0)
        self.task = ""  # which part of a long request is running, for error messages
        self._open_buffers = open_buffers

    def build(
        self, factory: Factory, recipes: list[Any], first_row: int, total: int | None
    ) -> list[tuple[int, ValType, ValType, int]]:
        """Build the envs. Return `(row, ob_space, ac_space, num)` wherever the spaces change.

        `total` is the size of the whole batch, or None if the one recipe decides it.
        """
        spaces: list[tuple[int, ValType, ValType, int]] = []
        gauge = limits.MemoryGauge(total or 0, len(recipes))
        for row, recipe in enumerate(recipes, first_row):
            self.status[0] = STARTING
            try:
                make = factory.prepare(recipe)
            finally:
                self.status[0] = row
            built = make()
            slot = EnvSlot(built, row) if isinstance(built, Env) else SingleEnvSlot(built, row)
            self.slots.append(slot)
            if total and slot.num != 1:
                raise ValueError(f"env_fn must return one env, but its Env has num={slot.num}")
            own = built.ob_space, built.ac_space
            try:
                if not spaces or not all(map(identical, spaces[-1][1:3], own)):
                    Layout(*own, total or slot.num)
                    spaces.append((row, *own, slot.num))
                gauge.count_env()
            except MemoryError as error:
                raise Refusal(error) from None
        self.rows = slice(first_row, self.slots[-1].rows.stop)
        return spaces

    def start(self, layout: Layout, seeds: list[Any], replacing: bool = False) -> None:
        self.buffers = buffers = self._open_buffers(layout)
        self._replacing = replacing
        plain = layout.ac.is_leaf and not layout.ac.leaves[0].opaque
        self._single_envs = [slot for slot in self.slots if isinstance(slot, SingleEnvSlot)]
        plain = plain and len(self._single_envs) == len(self.slots)
        self._first = buffers.first[self.rows].view("u1").data
        self._none_first = bytes(len(self._first))
        self._plain_actions = _action_reader(layout, buffers.ac[0][self.rows]) if plain else None
        # A pool may be reading the rows that a replacement takes over.
        scratch = Buffers(layout, None, is_opaque) if replacing else None
        for slot, seed in zip(self.slots, seeds, strict=True):
            self.status[0] = slot.row
            slot.attach(scratch or buffers)
            slot.start(seed, replacing)
            if scratch:
                slot.attach(buffers)

    def take_over(self, cause: str, results: list[Any], infos: list[Info]) -> None:
        """Show what the shard that this one replaces last showed."""
        write_rows(self.buffers.results, self.rows, results)
        for slot in self.slots:
            start = slot.row - self.rows.start
            slot.take_over(cause, infos[start : start + slot.num])

    def step(self, row: int) -> None:
        if row == WHOLE and self._plain_actions is not None:
            self._first[:] = self._none_first
            step_single_envs(self._single_envs, self._plain_actions(), self.status)
            return
        for slot in self._select(row):
            self.status[0] = slot.row
            slot.step(slot.action())

    def infos(self, row: int) -> list[Info]:
        if row == WHOLE and self._plain_actions is not None and not self._replacing:
            return [slot._info or _NOTHING for slot in self._single_envs]
        infos: list[Info] = []
        for slot in self._select(row):
            self.status[0] = slot.row
            infos += slot.infos()
        return infos

    def each(self, method: str, arguments: list[Any]) -> list[Any]:
        """Call every member even if one raises, so that the outcome is the same on any split."""
        results, failure = [], None
        for slot, own in zip(self.slots, arguments, strict=True):
            self.status[0] = slot.row
            try:
                results.append(getattr(slot, method)(*own))
            except Exception as error:
                failure = failure or (slot.row, error)
        if failure is None:
            return results
        self.status[0], cause = failure
        if isinstance(cause, NotSupportedError) and method != "callmethod":
            raise Refusal(NotSupportedError(f"env {self.status[0]}: {cause}")) from cause
        if isinstance(cause, ValueError) and method in ("check_state", "set_state"):
            raise Refusal(ValueError(f"env {self.status[0]}: {cause}")) from cause
        raise cause

    def close(self) -> None:
        with ExitStack() as closing:  # reaches every env, even if one raises or is interrupted
            while self.slots:
                closing.callback(self.slots.pop().close)

    def rows_of(self, row: int) -> slice:
        """The rows of the member at `row`, or of the whole shard."""
        found = [slot.rows for slot in self.slots if slot.row == row]
        return self.rows if row < 0 else found[0] if found else slice(row, row + 1)

    def _select(self, row: int) -> list[SingleEnvSlot | EnvSlot]:
        return self.slots if row == WHOLE else [self.slots[row - self.rows.start]]


def _action_reader(layout: Layout, actions: Any) -> Callable[[], Iterable[Any]]:
    """A function that gives each row's action, as a value that its env may keep."""
    leaf = layout.ac.leaves[0]
    if not leaf.choices:
        return actions.copy  # type: ignore[no-any-return]
    # Made once, not per step.
    scalars = {choice: leaf.dtype.type(choice) for choice in leaf.choices}
    return partial(map, scalars.__getitem__, actions.data)
