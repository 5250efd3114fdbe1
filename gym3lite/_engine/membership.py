"""What an env knows of the ConcatEnv that it is part of."""

import copy
from collections.abc import Callable, Iterable
from threading import get_ident
from time import perf_counter

from gym3lite.errors import SubprocError

_CHECK_SECONDS = 0.2


class MemberFailed(BaseException):
    """Ends the wait for one member, because another has failed.

    It passes through wrappers and inner ConcatEnvs as an interrupt does, up to `membership`'s own.
    """

    def __init__(self, membership: "Membership", error: SubprocError) -> None:
        super().__init__()
        self.membership, self.error = membership, error


class Membership:
    """A place in a ConcatEnv, which may itself be a member of another.

    :param offset: its first row, as the `outer` one counts
    :ivar checks: by thread, while a ConcatEnv calls its members: raises if one of them has failed
    """

    def __init__(self, offset: int = 0, outer: "Membership | None" = None) -> None:
        self._offset, self.outer = offset, outer
        self.checks: dict[int, Callable[[], None]] = {}
        self._last_check = 0.0

    def check_other_members(self, waiting_since: float) -> None:
        """Call this now and then during a wait, which would else hide their failures."""
        if self.outer:
            self.outer.check_other_members(waiting_since)
        check = self.checks.get(get_ident())
        if check and perf_counter() > max(waiting_since, self._last_check) + _CHECK_SECONDS:
            try:
                check()
            except SubprocError as error:
                raise MemberFailed(self, error) from None
            self._last_check = perf_counter()

    @property
    def first_row(self) -> int:
        """As the user counts, who calls the outermost."""
        return self._offset + (self.outer.first_row if self.outer else 0)

    def shift(self, rows: Iterable[int]) -> list[int]:
        return [self.first_row + row for row in rows]


def shifted(error: SubprocError, offset: int) -> SubprocError:
    """A member's error, with its rows counted as the whole batch does."""
    copied = copy.copy(error)
    copied.env_indices = [offset + index for index in error.env_indices]
    return copied
