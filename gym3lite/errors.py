"""The exceptions that gym3lite defines."""

from collections.abc import Iterable, Sequence

__all__ = ["NotSupportedError", "SubprocError", "SubprocTimeoutError"]


class NotSupportedError(NotImplementedError):
    """An env lacks an optional call, or the platform lacks a feature."""


class SubprocError(Exception):
    """An env in a worker raised, or its worker died.

    :ivar env_indices: the rows that failed
    :ivar exitcode: the worker's exit code (minus the signal's number), or None if it did not exit
    :ivar remote_traceback: the worker's traceback or stack as text, or None
    :ivar remote_type: the class of the exception that the env raised, or None
    """

    def __init__(
        self,
        message: str = "",
        env_indices: Iterable[int] = (),
        exitcode: int | None = None,
        remote_traceback: str | None = None,
        remote_type: type[BaseException] | None = None,
    ) -> None:
        super().__init__(message)
        self.env_indices = list(env_indices)
        self.exitcode = exitcode
        self.remote_traceback = remote_traceback
        self.remote_type = remote_type

    def __str__(self) -> str:
        text = str(self.args[0])
        if self.env_indices:
            text = f"{_name_envs(self.env_indices)} {text}"
        return f"{text}\n\n{self.remote_traceback}" if self.remote_traceback else text

    def __repr__(self) -> str:
        fields = f"env_indices={self.env_indices}, exitcode={self.exitcode}"
        return f"{type(self).__name__}({self.args[0]!r}, {fields})"

    def __copy__(self) -> "SubprocError":
        copied = type(self).__new__(type(self))
        copied.args = self.args
        vars(copied).update(vars(self))
        return copied

    def __reduce__(self) -> tuple[object, ...]:
        # Without `remote_type`, which may be a class that plain pickle cannot name.
        return type(self), (self.args[0], self.env_indices, self.exitcode, self.remote_traceback)


class SubprocTimeoutError(SubprocError, TimeoutError):
    """An env took longer than `timeout` over one call."""


def _name_envs(rows: Sequence[int]) -> str:
    """Name these rows for a message, as in "env 3" or "envs 0 to 3, 8 to 11"."""
    present = set(rows)
    starts = [row for row in rows if row - 1 not in present]
    ends = [row for row in rows if row + 1 not in present]
    runs = (
        str(start) if start == end else f"{start} to {end}"
        for start, end in zip(starts, ends, strict=True)
    )
    return f"{'env' if len(rows) == 1 else 'envs'} {', '.join(runs)}"
