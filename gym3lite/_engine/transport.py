"""The interface between a batch and the place where its shards run, and its in-process form."""

import copy
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn, Protocol, TypeAlias

from gym3lite._engine import info_tables, protocol
from gym3lite._engine.buffers import Buffers, Layout, Numbers, RowMap
from gym3lite._engine.membership import Membership
from gym3lite._engine.pickling import Pickling
from gym3lite._engine.protocol import CALL, STEP, WHOLE_SHARD, Operation, Request
from gym3lite._engine.shard import Shard
from gym3lite._engine.slots import BadResultError
from gym3lite._interrupts import HeldInterrupts, noting_envs_handlers
from gym3lite._values.copying import detach_info
from gym3lite._values.rows import with_names
from gym3lite.errors import SubprocError, _name_envs

ShardFunction: TypeAlias = Callable[[Shard], object]
# Given a lost shard and the cause: the requests that set up its replacement, or None to fail.
Restarter: TypeAlias = Callable[[int, SubprocError], list[Request] | None]


class Receiver(Protocol):
    """Receives the results of a shard's rows."""

    shard: int

    def accept(self, reply: bytes) -> None: ...


class Transport(ABC):
    """Owns the shards of a batch, sends them requests and waits for their replies.

    It is not thread-safe, but for `wake`, and `begin_close`, which ends another thread's `wait`.

    :ivar failure: once set, every call raises it
    :ivar spend_restart: counts an exception that a shard has survived, unless none is left
    :ivar recycler: gives the requests that set up a shard from the Handover of its old process
    :ivar names_of: gives the names of some rows, as far as they are known
    """

    is_remote = False
    is_local = False  # whether the shards are in other processes of this machine

    def __init__(self, row_map: RowMap) -> None:
        self.row_map = row_map
        self.lock = threading.RLock()
        self.failure: BaseException | None = None
        self.restarter: Restarter | None = None
        self.spend_restart: Callable[[SubprocError], bool] = lambda error: False
        self.recycler: Callable[[int, Any], list[Request] | None] = lambda shard, handover: None
        self.membership = Membership()
        self.names_of: Callable[[Numbers], list[str]] = lambda rows: []

    def name_envs(self, rows: Numbers) -> str:
        """Name rows as the user counts them, for a message that no ConcatEnv can renumber."""
        return _name_envs(self.membership.shift(rows))

    def with_names(self, message: str, rows: Numbers) -> str:
        return with_names(message, self.names_of(rows))

    @abstractmethod
    def allocate(self, layout: Layout) -> Buffers:
        """The caller's view of the batch's arrays."""

    @abstractmethod
    def call(self, shard: int, operation: Operation, function: ShardFunction) -> Request:
        """A request to run `function` where the shard is."""

    def plain_call(self, shard: int, operation: Operation, function: ShardFunction) -> Request:
        """A quicker `call`, for a function of ours whose arguments are only numbers and text."""
        return self.call(shard, operation, function)

    def call_each(self, operation: Operation, functions: Sequence[ShardFunction]) -> list[Request]:
        """A request for each shard."""
        return self.call_some(operation, dict(enumerate(functions)))

    def call_some(self, operation: Operation, by_shard: dict[int, ShardFunction]) -> list[Request]:
        return [self.call(shard, operation, function) for shard, function in by_shard.items()]

    @abstractmethod
    def call_for_infos(self, shard: int, which: int, *, verify: bool) -> Request:
        """A request whose result is these infos: Packed and ours to keep, or their pickle.

        :param verify: the last pickle did not load, so let the shard look for the key at fault
        """

    @abstractmethod
    def result(self, request: Request) -> Any:
        """What a finished call returned. Raises its error if it failed."""

    @abstractmethod
    def submit(self, requests: Iterable[Request]) -> None:
        """Send all of these or, after a Ctrl-C, perhaps none."""

    @abstractmethod
    def wait(self, enough: Callable[[], bool] | None = None, deadline: float = math.inf) -> None:
        """Take in replies until `enough()`, until none is outstanding, or until `deadline`."""

    def allow_waking(self) -> None:  # noqa: B027
        """Prepare for `wake`."""

    def wake(self) -> None:  # noqa: B027
        """Make another thread's `wait` ask its `enough` again soon. It needs no lock."""

    @abstractmethod
    def close(self, *, hurry: bool = False) -> None:
        """Close the envs and end the shards. With `hurry`, they get hardly any time."""

    def has_taken(self, request: Request) -> bool:
        """Whether a request will run, after an interrupt in `submit`. Only if `is_remote`."""
        raise NotImplementedError

    @property
    def is_idle(self) -> bool:
        """Whether every request had been answered by the end of the last `wait`."""
        return True

    def local_pid(self, shard: int) -> int | None:
        """The id of the shard's worker, if that is a process of this machine."""
        return None

    def expect_termination(self, pid: int) -> None:  # noqa: B027
        """Let the next SIGTERM end this worker, even if the caller handles that signal."""

    def pickling(self) -> Pickling:
        """How to pickle a message for the shards."""
        return Pickling()

    def recipe_pickling(self) -> Pickling | None:
        """How to pickle the recipe of a replacement, unless it stays in this process."""
        return None

    def regroup(self, shard_slots: list[Numbers]) -> None:
        """Reassign slots while envs are built. Existing shards stay, and the rest are started."""
        raise NotImplementedError

    def forbid_new_shards(self) -> None:  # noqa: B027
        """No shard will be added or replaced, so free what only that needs."""

    def submit_with_publishes(self, calls: list[Request], publishes: list[Request]) -> None:
        """Submit calls that may change rows. Those rows are published even if a call fails."""
        self.submit([*calls, *publishes])

    def allow_fast_steps(self, receivers: Sequence[Receiver]) -> None:  # noqa: B027
        """Name each shard's receiver, in a lockstep batch whose actions are in shared arrays."""

    def start_fast_step(self, code: int) -> bool:
        """Step every shard, all of them idle, by a shortcut. Return False if there is none now."""
        return False

    def recover(self) -> None:  # noqa: B027
        """Forget any failure that a reset repairs, since all rows are about to be reset."""

    def begin_close(self) -> None:
        self.failure = RuntimeError("the env is closed")

    def check(self) -> None:
        if self.failure:
            if isinstance(self.failure, SubprocError):
                self.membership.outermost.has_failed = True
            # A copy: a traceback on the stored error would keep its frames, and so the env, alive.
            raise copy.copy(self.failure)

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self.check()


class _StoppedError(RuntimeError):
    """The batch stopped between two rows. A reset of all rows repairs it."""


class InlineTransport(Transport):
    """Runs each request as it is submitted. Nothing is pickled, and errors pass as they are."""

    def __init__(self, num_slots: int) -> None:
        super().__init__(RowMap([range(num_slots)]))
        self._buffers: Buffers
        self._shard = Shard([WHOLE_SHARD, 0], lambda layout: self._buffers)

    def allocate(self, layout: Layout) -> Buffers:
        self._buffers = Buffers(layout, None, lambda leaf: False)
        return self._buffers

    def call(self, shard: int, operation: Operation, function: ShardFunction) -> Request:
        return Request(shard, CALL, WHOLE_SHARD, function, operation)

    def call_for_infos(self, shard: int, which: int, *, verify: bool) -> Request:
        def copied_infos(shard: Shard) -> info_tables.Packed:
            return info_tables.as_dicts(
                (origin, row, detach_info(info)) for origin, row, info in shard.infos(which)
            )

        return self.call(shard, protocol.GET_INFO, copied_infos)

    def result(self, request: Request) -> Any:
        return request.reply

    def submit_with_publishes(self, calls: list[Request], publishes: list[Request]) -> None:
        # Nothing runs after an exception. A PUBLISH carries no data here, so it can go first.
        self.submit([*publishes, *calls])

    def submit(self, requests: Iterable[Request]) -> None:
        requests = list(requests)
        operation = requests[-1].operation if requests else protocol.GET_INFO
        if operation is protocol.GET_INFO:
            self._run(requests)
        elif operation is protocol.ACT:
            with HeldInterrupts():  # it must not stop between two rows
                self._run(requests)
        else:
            with nullcontext() if operation.is_setup else HeldInterrupts(), noting_envs_handlers():
                self._run(requests)

    def _run(self, requests: list[Request]) -> None:
        for request in requests:
            try:
                if request.code == CALL:
                    request.reply = request.payload(self._shard)
                elif request.code & STEP and request.slot == WHOLE_SHARD:
                    self._shard.step()
                elif request.code & STEP:
                    self._shard.step_several([request.slot], self._shard.rows_of(request.slot))
            except BaseException as error:
                self._raise(request.operation, error)
            if request.on_reply:
                request.on_reply(b"")

    def _raise(self, operation: Operation, error: BaseException) -> NoReturn:
        if isinstance(error, protocol.Refusal):
            raise error.error from error.__cause__
        slot = self._shard.status[protocol.RUNNING_SLOT]
        rows = self.row_map.rows(0, slot)[:1]
        env = self.name_envs(rows)
        if operation.fatal and slot != protocol.IN_POLICY:
            self.failure = _StoppedError(
                f"an earlier {operation.name} stopped at {env} "
                f"with {type(error).__name__}: {operation.remedy}"
            )
        if isinstance(error, BadResultError):
            raise ValueError(self.with_names(f"{env}: {error}", rows)) from None
        raise error

    def wait(self, enough: Callable[[], bool] | None = None, deadline: float = math.inf) -> None:
        self.check()

    def recover(self) -> None:
        if isinstance(self.failure, _StoppedError):
            self.failure = None

    def close(self, *, hurry: bool = False) -> None:
        self.begin_close()  # which another thread's long call may notice
        with self.lock:
            self._shard.close()
