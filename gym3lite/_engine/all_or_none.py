"""Restore states in all rows or in none. ConcatEnv uses this too."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from gym3lite._interrupts import HeldInterrupts, is_interrupt
from gym3lite.errors import SubprocError


class Part(NamedTuple):
    """Rows that one call restores.

    :param states_now: None if an env could not save its own
    :param all_or_nothing: whether `set_state` changes no row when it raises
    """

    set_state: Callable[[list[bytes]], None]
    new_states: list[bytes]
    states_now: list[bytes] | None
    all_or_nothing: bool


def states_if_any(get_state: Callable[[], list[bytes]]) -> list[bytes] | None:
    try:
        return get_state()
    except SubprocError:
        return None


def set_states(parts: Sequence[Part], cannot_undo: Callable[[BaseException], None]) -> None:
    """If a part refuses, put back those that may have changed, or else call `cannot_undo`."""
    changed: list[Part] = []
    with HeldInterrupts():
        try:
            for part in parts:
                if not part.all_or_nothing:
                    changed.append(part)
                part.set_state(part.new_states)
                if part.all_or_nothing:
                    changed.append(part)
        except BaseException as error:
            if isinstance(error, Exception) and not is_interrupt(error):
                _undo(changed, partial(cannot_undo, error))
            elif any(part.all_or_nothing for part in changed):  # going back could hang as well
                cannot_undo(error)
            raise


def _undo(parts: list[Part], cannot_undo: Callable[[], None]) -> None:
    with ExitStack() as undo:  # reaches every part, even if one raises
        for part in parts:
            if part.states_now is None:
                undo.callback(cannot_undo)
            else:
                undo.callback(part.set_state, part.states_now)
