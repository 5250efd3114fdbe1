"""What an env knows of the ConcatEnv that it is part of."""

import copy
from collections.abc import Callable, Iterable
from threading import get_ident
from time import perf_counter

from gym3lite.errors import SubprocError

_CHECK_SECONDS = 0.2


class MemberFailed(BaseException):
    """Ends the wait for one member, because another has failed.

    Like an interrupt, it passes through wrappers and inner ConcatEnvs. The ConcatEnv that owns
    `membership` catches it.
    """

    def __init__(self, membership: "Membership", error: SubprocError) -> None:
        super().__init__()
        self.membership = membership
        self.error = error


class Membership:
    """A place in a ConcatEnv, which may itself be a member of another.

    :param offset: its first row in the `outer` ConcatEnv
    :ivar checks: for each thread that is calling the members, a function that raises if one failed
    :ivar has_failed: in the outermost, whether the user has been told of a member's failure
    """

    def __init__(self, offset: int = 0, outer: "Membership | None" = None) -> None:
        self._offset = offset
        self.outer = outer
        self.checks: dict[int, Callable[[], None]] = {}
        self.has_failed = False
        self._last_check = 0.0

    def check_other_members(self, waiting_since: float) -> None:
        """Call this now and then during a wait, so that other members' failures surface."""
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
    def outermost(self) -> "Membership":
        return self.outer.outermost if self.outer else self

    @property
    def first_row(self) -> int:
        """The first row's number in the outermost ConcatEnv, which is what the user sees."""
        return self._offset + (self.outer.first_row if self.outer else 0)

    def shift(self, rows: Iterable[int]) -> list[int]:
        return [self.first_row + row for row in rows]


def shifted(error: SubprocError, offset: int) -> SubprocError:
    """A member's error, with its rows counted as the whole batch does."""
    copied = copy.copy(error)
    copied.env_indices = [offset + index for index in error.env_indices]
    return copied
