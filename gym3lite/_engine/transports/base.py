"""The seam: a transport owns shards, sends them requests and waits for replies."""

import copy
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from gym3lite._engine.buffers import Buffers, Layout
from gym3lite.errors import SubprocError


class Request:
    """`call` is the user's name for it. A `fatal` one that fails leaves rows in an unknown state.

    `on_reply` may run twice if a Ctrl-C cuts in.
    """

    __slots__ = (
        "call",
        "code",
        "env_calls",
        "error",
        "fatal",
        "losses",
        "number",
        "on_reply",
        "payload",
        "reply",
        "row",
        "shard",
    )

    def __init__(
        self,
        shard: int,
        code: int,
        row: int,
        payload: Any,
        call: str,
        fatal: bool,
        on_reply: Callable[[Any], None] | None = None,
    ) -> None:
        self.shard, self.code, self.row, self.payload = shard, code, row, payload
        self.call, self.fatal, self.on_reply = call, fatal, on_reply
        self.number = self.losses = self.env_calls = 0
        self.reply: Any = None
        self.error: Exception | None = None

    @property
    def finished(self) -> bool:
        return self.reply is not None or self.error is not None


class Receiver(Protocol):
    """Takes in what a shard shows. With nothing travelling, that is just its pickled infos."""

    shard: int
    infos: Any

    def accept(self, update: bytes) -> None: ...


# Given a lost shard and the cause: the requests that set up its replacement, or None to fail.
Replacer = Callable[[int, SubprocError], "list[Request] | None"]


class Transport:
    """`spans` holds each shard's rows. Hold `lock` around any use."""

    remote = True

    def __init__(self, spans: list[range]) -> None:
        self.spans = spans
        self.lock = threading.RLock()
        self.failure: Exception | None = None
        self.replacer: Replacer | None = None
        self.one_row_each = True  # false if the one env is itself a batch

    def allocate(self, layout: Layout) -> Buffers:
        raise NotImplementedError

    def submit(self, requests: Iterable[Request]) -> None:
        """Send all of these or, after a Ctrl-C, perhaps none."""
        raise NotImplementedError

    def allow_fast_steps(self, receivers: Sequence[Receiver]) -> None:
        """Name each shard's receiver, for a lockstep batch in which nothing travels or restarts."""

    def start_fast_step(self, code: int) -> bool:
        """Step every shard, all of them idle, by a shortcut. Return False if there is none now."""
        return False

    def wait(self, enough: Callable[[], bool] | None = None) -> None:
        """Take in replies until `enough()`, or until none is outstanding."""
        raise NotImplementedError

    def begin_close(self) -> None:
        self.failure = RuntimeError("the env is closed")

    def close(self, *, hurry: bool = False) -> None:
        raise NotImplementedError

    def check(self) -> None:
        if self.failure:
            # A copy: a traceback on the stored error would keep its frames, and so the env, alive.
            raise copy.copy(self.failure)

    def recover(self, mask: list[bool]) -> None:
        """Forget a failure that resetting these rows will mend."""
        if isinstance(self.failure, StoppedError) and all(mask):
            self.failure = None

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or error
        self.check()


class StoppedError(RuntimeError):
    """An in-process batch stopped between two rows. A full reset mends it."""
