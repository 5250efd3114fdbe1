"""What a shard asks of each of its slots."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

from gym3lite._engine.buffers import Buffers
from gym3lite._values.aliases import Array, EnvVisitor, Info
from gym3lite._values.arguments import MethodArguments, ResetArguments
from gym3lite.types import ValType


class BadResultError(ValueError):
    """What an env returned does not fit its rows."""


class Described(Protocol):
    """Tells what one row's values look like."""

    ob_space: ValType
    ac_space: ValType
    rew_shape: tuple[int, ...]


class Successor(NamedTuple):
    """What takes a slot's place when its episode ends.

    :param slot: None if its env can be built only once the old one is closed
    """

    task: int
    recipe: object
    seed: int | None
    slot: "Slot | None"


class Slot(ABC):
    """One env, and its `num` rows. Every list here has one entry for each of those rows.

    :param index: its place among the slots of the whole batch
    :ivar env: as the factory built it, with no padding
    :ivar games: which of its rows are those of each multi-agent game
    :ivar candidate: has been built to succeed it, but the caller has not agreed yet
    """

    def __init__(self, index: int, env: Described, num: int) -> None:
        self.index, self.num, self.rew_shape = index, num, env.rew_shape
        self.env: Any = env
        self.games: list[slice] = []
        self.awaits_first_reset = True
        self.successor: Successor | None = None
        self.candidate: Slot | None = None
        self._resets_deferred = self._is_closed = False
        # What the next step does in place of taking its action.
        self._pending_reset: Callable[[], None] | None = None
        # In a replacement, until a step has reported the loss: its cause, and the last infos.
        self._loss_cause: str | None = None
        self._infos_before_loss: list[Info] = []

    def attach(self, buffers: Buffers, first_row: int) -> None:
        self.rows = slice(first_row, first_row + self.num)
        self._buffers, self._ob, self._ac = buffers, buffers.layout.ob, buffers.layout.ac

    def take_over(self, cause: str, infos: list[Info]) -> None:
        """Stand in for an env that was lost: show what it showed, and truncate at the next step."""
        self._loss_cause, self._infos_before_loss = cause, infos
        self._pending_reset = self._report_loss

    def defer_resets(self, *, enabled: bool) -> None:
        self._resets_deferred = enabled

    def waits_for_reset(self) -> bool:
        """Whether its next step would only begin an episode."""
        return not self._loss_cause and self.episode_is_over()

    def begin(self, seed: int | None) -> None:
        """Begin the first episode now."""
        self.start(seed, after_loss=False)
        self.ensure_reset()

    def close(self) -> None:
        with ExitStack() as closing:
            for spare in self.candidate, self.successor and self.successor.slot:
                if spare:
                    closing.callback(spare.close)
            self.close_env()

    def close_env(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self.env.close()

    def _refuse_if_lost(self) -> None:
        if self._loss_cause:
            raise RuntimeError("its state was lost in a restart: act() or reset() first")

    @abstractmethod
    def _report_loss(self) -> None:
        """End the lost episodes as truncated."""

    @abstractmethod
    def start(self, seed: int | None, *, after_loss: bool) -> None:
        """Begin the first episode, unless that can wait: there is no seed, and no env was lost."""

    @abstractmethod
    def ensure_reset(self) -> None:
        """Begin the first episode, if nothing has yet."""

    @abstractmethod
    def step(self) -> None:
        """Take the actions that are in the buffers."""

    @abstractmethod
    def step_without_reset(self) -> bool:
        """`step`, but with no reset after it, if that can be helped. Return whether it ended."""

    @abstractmethod
    def show_ending(self, rew: Array, infos: list[Info]) -> None:
        """Show the episode that has just begun as the one after another env's last step."""

    @abstractmethod
    def episode_is_over(self) -> bool:
        """Whether the first row shows an episode's last step, and waits for its reset."""

    @abstractmethod
    def infos(self) -> list[Info]: ...

    @abstractmethod
    def reset(self, given: ResetArguments) -> None: ...

    @abstractmethod
    def callmethod(self, name: str, given: MethodArguments) -> Any: ...

    @abstractmethod
    def call_on_envs(self, functions: list[EnvVisitor | None]) -> list[object]: ...

    @abstractmethod
    def get_state(self) -> list[bytes]: ...

    @abstractmethod
    def check_saveable(self) -> None:
        """Raise what `get_state` would, as far as that can be told before the first reset."""

    @abstractmethod
    def check_state(self, states: list[bytes]) -> None:
        """Raise ValueError for a state that `set_state` would refuse, if that is easy to tell."""

    @abstractmethod
    def set_state(self, states: list[bytes]) -> None: ...
