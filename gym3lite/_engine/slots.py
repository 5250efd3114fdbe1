"""A slot runs one env of a shard, and writes each of its results into its rows of the batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol, TypeAlias

from gym3lite._engine.buffers import Buffers
from gym3lite._values.aliases import EnvVisitor, Info, Options, SingleStep
from gym3lite._values.arguments import MethodArguments, ResetArguments
from gym3lite._values.results import StepResult
from gym3lite.env import Env
from gym3lite.types import ValType

# The info of each of some rows; and by place among those, the infos of their automatic resets.
RowInfos: TypeAlias = tuple[list[Info], dict[int, Info]]
FROM_ROWS = object()  # in place of an action: take the one in the buffers


class BadResultError(ValueError):
    """What an env returned does not fit its rows."""


class SingleEnv(Protocol):
    """An env with gymnasium's `step` and `reset`, whichever library it comes from.

    :ivar autoresets: if not, it is simply stepped again after its episode has ended
    :ivar is_verbatim: `before_casts` keeps what the arrays would change, as for a drop-in
    """

    env: Any
    ob_space: ValType
    ac_space: ValType
    rew_shape: tuple[int, ...]
    autoresets: bool
    is_verbatim: bool
    step: Callable[[object], SingleStep]

    def reset(self, seed: int | None, options: Options) -> tuple[object, Info | None]: ...
    def before_casts(
        self, ob: object, rew: object, info: Info | None, *, has_ended: bool
    ) -> tuple[object, Info | None]: ...
    def method(self, name: str) -> Callable[..., object]: ...
    def save(self, result: Info) -> bytes: ...
    def check_saveable(self) -> None: ...
    def check(self, state: bytes) -> None: ...
    def load(self, state: bytes) -> Info: ...
    def close(self) -> None: ...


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
    :ivar candidate: has been built to succeed it, but the caller has not agreed yet
    """

    def __init__(self, index: int, env: SingleEnv | Env, num: int) -> None:
        self.index = index
        self.num = num
        self.env: Any = env
        self.awaits_first_reset = True
        self.successor: Successor | None = None
        self.candidate: Slot | None = None
        self.resets_deferred = False
        self._is_closed = False
        # What the next step does in place of taking its action.
        self._pending_reset: Callable[[], None] | None = None
        self._loss_cause: str | None = None  # after a restart, until a step has reported it
        self._had_ended = False  # so that the restart has cut off no episode

    def attach(self, buffers: Buffers, first_row: int) -> None:
        self.rows = slice(first_row, first_row + self.num)
        self._buffers = buffers
        self._ob, self._ac = buffers.layout.ob, buffers.layout.ac

    def read(self) -> StepResult:
        """What its rows show, but for the observations."""
        result = self._buffers.read(self.rows)
        infos, reset_infos = self.infos()
        result.infos, result.reset_infos = dict(enumerate(infos)), dict(reset_infos)
        return result

    def take_over(self, cause: str, infos: RowInfos) -> None:
        """Stand in for an env that was lost: show what it showed, and truncate at the next step."""
        self._had_ended = self._all_rows_wait()
        self._loss_cause = cause
        self._pending_reset = self._begin_after_loss if self._had_ended else self._report_loss
        self._show_infos(infos)

    def _begin_after_loss(self) -> None:
        cause = self._loss_cause or ""
        self._show_new_episode()
        self.show_restart(cause)

    def show_restart(self, cause: str) -> None:
        infos, reset_infos = self.infos()
        self._show_infos(([{**info, "restarted": cause} for info in infos], reset_infos))

    @property
    def is_lost(self) -> bool:
        return self._loss_cause is not None

    def shows_first(self) -> bool:
        return bool(self._buffers.first[self.rows].all())

    def _all_rows_wait(self) -> bool:
        flags = self._buffers.flags[self.rows].tolist()
        return all((terminated or cut) and not first for first, terminated, cut, _ in flags)

    def defer_resets(self, *, enabled: bool) -> None:
        self.resets_deferred = enabled

    def episode_is_over(self) -> bool:
        """Whether its rows show an episode's last step, and wait for their reset."""
        return self.is_lost or self._all_rows_wait()

    def waits_for_reset(self) -> bool:
        """Whether its next step would only begin an episode."""
        return self._had_ended if self.is_lost else self._all_rows_wait()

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

    def check_saveable(self) -> None:  # noqa: B027
        """Raise what `get_state` would, as far as that can be told before the first reset."""

    def check_state(self, states: list[bytes]) -> None:  # noqa: B027
        """Raise ValueError for a state that `set_state` would refuse, if that is easy to tell."""

    def save_old_envs_rows(self) -> Info | None:
        """What its rows show of an earlier env, unless `get_state` holds that."""
        return None

    def restore_old_envs_rows(self, saved: Info) -> None:  # noqa: B027
        """Call this after `set_state`."""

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
    def step_without_reset(self, action: object = FROM_ROWS) -> bool:
        """`step`, but with no reset after it, if that can be helped. Return whether it ended."""

    @abstractmethod
    def show_ending(self, ending: StepResult) -> None:
        """Show the episode that has just begun as the one after another env's last step."""

    @abstractmethod
    def infos(self) -> RowInfos: ...

    @abstractmethod
    def reset(self, given: ResetArguments) -> None: ...

    @abstractmethod
    def callmethod(self, name: str, given: MethodArguments) -> Any: ...

    @abstractmethod
    def call_on_envs(self, functions: list[EnvVisitor | None]) -> list[object]: ...

    @abstractmethod
    def get_state(self) -> list[bytes]: ...

    @abstractmethod
    def set_state(self, states: list[bytes]) -> None: ...

    @abstractmethod
    def _show_infos(self, infos: RowInfos) -> None: ...

    @abstractmethod
    def _show_new_episode(self) -> None:
        """Go on from an episode's last step, which a lost env has taken."""

    @abstractmethod
    def _report_loss(self) -> None:
        """End the lost episodes as truncated."""
