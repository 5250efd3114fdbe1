"""The interface that every batch of environments offers."""

from collections.abc import Callable, Sequence
from typing import Any

from gym3lite._util.closing import Closing
from gym3lite.errors import NotSupportedError
from gym3lite.types import ValType

__all__ = ["Env"]


class Env(Closing):
    """A batch of `num` environments that reset themselves.

    Subclasses implement `observe` and `act`. `ob_space` and `ac_space` describe one row; batched
    values have `num` in front of each leaf's shape.
    """

    def __init__(self, ob_space: ValType, ac_space: ValType, num: int) -> None:
        self.ob_space = ob_space
        self.ac_space = ac_space
        self.num = num

    def observe(self) -> tuple[Any, Any, Any]:
        """Return `(rew, ob, first)` for the latest step. Calling it again changes nothing.

        `rew` is float32 and `first` is bool, both of shape `(num,)`. Where `first` is true, `ob`
        opens a new episode and `rew` is the last reward of the old one (0 before any action).
        """
        raise NotImplementedError

    def act(self, ac: Any) -> None:
        """Apply one action per row. It need not wait; calls in a row are all applied, in order."""
        raise NotImplementedError

    def get_info(self) -> list[dict[str, Any]]:
        """Return one dict per row for the latest step.

        A row whose episode just ended has the last step's info plus `terminated`, `truncated`,
        `final_ob` and `reset_info`.
        """
        return [{} for _ in range(self.num)]

    def callmethod(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the underlying envs. Each argument and the result is a list of `num`."""
        return getattr(self, method)(*args, **kwargs)

    def reset(self, seed: Any = None, options: Any = None, mask: Any = None) -> None:
        """Optional. Restart the rows where `mask` is true (default all), and no others.

        An int `seed` gives row `i` the seed `seed + i`. `seed` and `options` may be lists of `num`.
        """
        raise NotSupportedError(f"{type(self).__name__} does not implement reset()")

    def get_state(self) -> list[bytes]:
        """Optional. Return an exact snapshot of each row."""
        raise NotSupportedError(f"{type(self).__name__} does not implement get_state()")

    def set_state(self, states: Sequence[bytes]) -> None:
        """Optional. Restore one snapshot into each row."""
        raise NotSupportedError(f"{type(self).__name__} does not implement set_state()")

    def close(self) -> None:
        """Close every underlying env. Calling it again changes nothing."""

    def _apply(self, functions: Sequence[Callable[[Any], Any] | None]) -> list[Any]:
        """Run a function on the object behind each row. Adapters reach this by `callmethod`."""
        return [function(self) if function else None for function in functions]

    def _set_autoreset(self, enabled: bool) -> None:
        """When disabled, an ended row keeps its final observation, and its next `act` resets it."""
        raise NotSupportedError(f"{type(self).__name__} cannot put off its resets")

    def _begin_close(self) -> None:
        """Start closing without waiting, so that several envs can share one time limit."""
