"""Windows cannot fork, and `start_method="fork"` is refused before any of this is used."""

from collections.abc import Callable, Collection, Mapping

from gym3lite._process.system.processes_windows import ChildProcess


class ForkedChild(ChildProcess):
    """A fork of this process."""

    def __init__(self, main: Callable[[], int], environment: Mapping[str, str]) -> None:
        raise NotImplementedError


def duplicate(descriptor: int) -> int:
    raise NotImplementedError


def point_at_nothing(descriptor: int) -> None:
    raise NotImplementedError


def has_used_gl(libraries: Collection[str]) -> bool:
    raise NotImplementedError
