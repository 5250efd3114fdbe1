"""What the process and Ray transports share: queues, failures, time-outs and restarts.

Ctrl-C can land between any two lines here. So one atomic append commits a set of requests, and
every later stage is safe to repeat.
"""

import math
import pickle
from collections import deque
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeVar

from gym3lite._engine import wire
from gym3lite._engine.shard import STARTING
from gym3lite._engine.transports.base import Request, Transport
from gym3lite._util.interrupts import HeldInterrupts
from gym3lite.errors import SubprocError, SubprocTimeoutError

HEALTH_CHECK_SECONDS = 0.05  # the longest sleep between two looks at the shards' health
SETUP = "its constructor"
_HANG_UP_CHECK_SECONDS = 0.001
_STARTUP_GRACE = 30.0  # added to `timeout` while an interpreter starts and imports


class Death(NamedTuple):
    cause: str
    exitcode: int | None = None
    stack: str | None = None


class Link:
    """The caller's end of one remote shard."""

    def __init__(self) -> None:
        self.open: deque[Request] = deque()
        self.answered = 0
        self.progress: tuple[Any, float] = (None, 0.0)

    def flush(self) -> None:
        """Send whichever open requests have not gone yet."""
        raise NotImplementedError

    def reply(self, request: Request) -> tuple[Any, ...] | None:
        """The `(code, row, payload, ...)` for the oldest open request, if it has come."""
        raise NotImplementedError

    def status(self) -> tuple[int, int]:
        raise NotImplementedError

    def calls_unseen(self) -> int:
        """How many env calls can pass with no change in `status`."""
        return 1

    def death(self) -> Death | None:
        raise NotImplementedError

    def stack(self) -> str | None:
        return None

    def destroy(self) -> None:
        """End the shard now. It writes nothing after this returns."""
        raise NotImplementedError


LinkT = TypeVar("LinkT", bound=Link)


class RemoteTransport(Transport, Generic[LinkT]):
    def __init__(self, spans: list[range], timeout: float | None) -> None:
        super().__init__(spans)
        self.links: list[LinkT] = []
        self._timeout = timeout or math.inf
        self._outbox: deque[Request] = deque()
        self._next_hang_up_check = self._next_inspection = 0.0

    def _connect(self, index: int) -> LinkT:
        raise NotImplementedError

    def _pause(self, link: LinkT | None) -> None:
        """Wait, for at most a TICK, for a reply from `link` or, given None, from any link."""
        raise NotImplementedError

    def _some_link_hung_up(self) -> bool:
        """A cheap hint that some shard has died."""
        return False

    def submit(self, requests: Iterable[Request]) -> None:
        self._outbox.extend(requests)
        self._dispatch()

    def _dispatch(self) -> None:
        outbox = self._outbox
        while outbox:
            request = outbox[0]
            link = self.links[request.shard]
            queue = link.open
            if not queue or queue[-1] is not request:
                request.number = (queue[-1].number if queue else link.answered) + 1
                queue.append(request)
            link.flush()
            outbox.popleft()

    def wait(self, enough: Callable[[], bool] | None = None) -> None:
        if self.failure:
            self.check()
        if self._outbox:
            self._dispatch()
        while True:
            if monotonic() > self._next_hang_up_check:
                self._check_health()
            awaited = None
            for link in self.links:
                if link.open:
                    awaited = self._collect(link) or awaited
            if awaited is None or (enough and enough()):
                return
            self._pause(None if enough else awaited)
            if self.failure:  # closed by another thread or a signal handler
                self.check()

    def _collect(self, link: LinkT) -> LinkT | None:
        """Take in the replies that have come. Return the link that owes more, if any does."""
        queue = link.open
        while queue:
            request = queue[0]
            reply = link.reply(request)
            if reply is None:
                return link
            if reply[0] != wire.DONE:
                if self._take_failure(request, pickle.loads(reply[2])):
                    return self.links[request.shard]
            elif request.on_reply:
                request.on_reply(reply[2])
            else:
                request.reply = reply[2]
            link.answered = request.number
            queue.popleft()
            if queue:
                link.flush()
        return None

    def _take_failure(self, request: Request, failure: wire.Failure) -> bool:
        """Return whether the shard was replaced."""
        rows = failure.rows or self.spans[request.shard]
        place = f"{request.call}, {failure.task}" if failure.task else request.call
        if failure.refusal:
            request.error = failure.refusal
        elif failure.exitcode is not None:
            text = f"exited in {place} with exit code {failure.exitcode} ({failure.text})"
            self._lose(request.shard, SubprocError(text, rows, failure.exitcode, failure.traceback))
            return True
        else:
            text = f"raised in {place}: {failure.text}"
            request.error = SubprocError(text, rows, None, failure.traceback)
            if request.fatal:
                self.fail(request.error)
        return False

    def _check_health(self) -> None:
        now = monotonic()
        if now > self._next_inspection or self._some_link_hung_up():
            for index in range(len(self.links)):
                self._inspect(index)
            self._next_inspection = now + HEALTH_CHECK_SECONDS
        self._next_hang_up_check = now + _HANG_UP_CHECK_SECONDS

    def _inspect(self, index: int) -> None:
        link = self.links[index]
        death = link.death()
        self._collect(link)  # what it finished before it died still counts
        if link is not self.links[index] or not (death or link.open):
            return
        now, (row, ticks) = monotonic(), link.status()
        span = self.spans[index]
        rows = [row] if row >= 0 and link.open and self.one_row_each else span
        place = f"in {link.open[0].call}" if link.open else "while idle"
        if death:
            text = f"died {place}: {death.cause}"
            return self._lose(index, SubprocError(text, rows, death.exitcode, death.stack))
        link.flush()
        mark = link.answered, row, ticks
        if link.progress[0] != mark:
            link.progress = mark, now
        allowed = self._timeout * link.calls_unseen() + (_STARTUP_GRACE if row == STARTING else 0)
        if now - link.progress[1] > allowed:
            text = f"timed out {place} after {self._timeout:g} s"
            self._lose(index, SubprocTimeoutError(text, rows, None, link.stack()))
        return None

    def _lose(self, index: int, error: SubprocError) -> None:
        with HeldInterrupts():
            old = self.links[index]
            setup = self.replacer(index, error) if self.replacer else None
            # From here until the replacement stands, any exception leaves the batch failed.
            earlier, self.failure = self.failure, self.failure or error
            old.destroy()
            if setup is None or earlier:
                self.check()
                return
            self.links[index] = self._connect(index)
            unfinished = [request for request in old.open if request.call != SETUP]
            if unfinished and unfinished[0] is old.open[0] and not unfinished[0].on_reply:
                unfinished[0].losses += 1
                if unfinished[0].losses > 1:  # this call would kill every replacement
                    unfinished.pop(0).error = error
            self.submit([*setup, *unfinished])
            if self.failure is error:
                self.failure = None
