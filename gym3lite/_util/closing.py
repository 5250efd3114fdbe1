"""`with` for anything that has a `close`."""

from typing import TypeVar

_SelfT = TypeVar("_SelfT", bound="Closing")


class Closing:
    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: _SelfT) -> _SelfT:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
