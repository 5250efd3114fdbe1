"""What the process and Ray transports share: queues, failures, time-outs and restarts.

Ctrl-C can land between any two lines here, so each stage is safe to repeat. protocol.py says how.
"""

import copy
import math
import pickle
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from time import perf_counter
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from gym3lite._engine import protocol, serving
from gym3lite._engine.blame import Blame, Death, LastWords, place_of
from gym3lite._engine.buffers import Numbers, RowMap
from gym3lite._engine.exact_pickling import ExactPickling
from gym3lite._engine.inheritance import Inheritance
from gym3lite._engine.pickling import CallPickling, Pickling
from gym3lite._engine.protocol import DONE, IN_POLICY, Failure, Operation, Request
from gym3lite._engine.start_methods import Conventions
from gym3lite._engine.transport import Restarter, ShardFunction, Transport
from gym3lite._interrupts import HeldInterrupts, pass_on_interrupt
from gym3lite._interrupts.closing import is_exception_on_its_way, log_all, raise_first
from gym3lite._process.script import ScriptSettings
from gym3lite._process.system import Stopwatch
from gym3lite.errors import SubprocError, SubprocTimeoutError

HEALTH_CHECK_SECONDS = 0.05  # how often we look for dead and hung shards, and so the longest sleep
HANG_UP_CHECK_SECONDS = 0.001
_KEEPERS_CHECK_SECONDS = 0.1
_SHORT_WAIT_SECONDS = 0.005  # for one shard, while others have callers of their own
_LARGEST_KEPT_CALL = 4 << 20  # in bytes. Reusing the room of smaller ones makes them faster.
IMPORT_SECONDS = 30.0  # added to `timeout` while an interpreter starts and imports
LinkT = TypeVar("LinkT", bound="Link")


class RemoteOptions(NamedTuple):
    """The worker options that every remote transport follows.

    :param script, inheritance: workers that are forks of the caller have only the second
    :param variables: gives the environment variables for a worker's index
    :param modules: the modules that the envs need, where importing them ahead saves time
    """

    timeout: float
    close_timeout: float
    script: ScriptSettings | None
    inheritance: Inheritance | None
    conventions: Conventions
    variables: Callable[[int], dict[str, str]]
    modules: Sequence[str] = ()


class Keeper(Protocol):
    """Deals with failures itself, so that none reaches the rest of the batch."""

    def on_answer(self, request: Request) -> None:
        """The request has failed."""

    def on_loss(self, shard: int, error: SubprocError) -> None:
        """The shard has been taken down."""


class Link(ABC):
    """The caller's end of one remote shard.

    :ivar open: the requests that have no reply yet, oldest first
    :ivar answered: the number of the last request that has one
    :ivar counted: the number of the last request with restarts, and how many of them were allowed
    :ivar has_spent_space: a call has needed room that later ones are unlikely to
    :ivar is_down: its shard is ending or has ended, and nothing has taken its place yet
    """

    def __init__(self) -> None:
        self.open: deque[Request] = deque()
        self.answered = 0
        self.counted = 0, 0
        self.has_spent_space = False
        self.is_down = False
        self._progress: tuple[int, int, int] | None = None
        self._since_progress = Stopwatch()

    @abstractmethod
    def flush(self) -> None:
        """Send whichever open requests have not gone yet."""

    @abstractmethod
    def reply(self, request: Request) -> tuple[int, bytes] | None:
        """The code and the payload that answer the oldest open request, if they have come."""

    @abstractmethod
    def status(self) -> tuple[int, int]:
        """The shard's RUNNING_SLOT and PROGRESS, as far as we can see them."""

    @abstractmethod
    def death(self) -> Death | None: ...

    @abstractmethod
    def destroy(self) -> None:
        """End the shard now. It writes nothing after this returns."""

    def abandon(self) -> None:
        """The batch has failed. What is slow about ending the shard may wait for `close`."""
        self.destroy()

    def begin_destroy(self) -> None:
        """As `destroy`, but leave any waiting to calls of `has_ended`."""
        self.destroy()

    def has_ended(self) -> bool:
        return True

    def free_space(self) -> None:
        """Give back the room that a large call took. No request may be open."""
        self.has_spent_space = False

    def calls_unseen(self) -> int:
        """How many env calls can pass with no change in `status`."""
        return 1

    def stack(self, seconds: float) -> str | None:
        """The stack of a hung shard, if it can be had in this time."""
        return None

    def is_stuck(self, allowed_seconds: float) -> bool:
        progress = self.answered, *self.status()
        if progress != self._progress:
            self._since_progress = Stopwatch()
            self._progress = progress  # last, so that after a Ctrl-C both are set again
        return self._since_progress.exceeds(allowed_seconds)


class RemoteTransport(Transport, Generic[LinkT]):
    """Queues requests on a link per shard, collects replies, and replaces lost shards."""

    is_remote = True

    def __init__(self, row_map: RowMap, options: RemoteOptions) -> None:
        super().__init__(row_map)
        self.links: list[LinkT] = []
        self.keeper: Keeper | None = None
        self._options = options
        self._timeout = options.timeout
        self._outbox: deque[Request] = deque()
        self._next_hang_up_check = self._next_health_check = 0.0
        self._had_failed: bool | None = None  # when it was first asked to close

    @abstractmethod
    def _make_room(self, workers: int) -> None:
        """Prepare to have this many shards in all, or raise if they would not fit."""

    @abstractmethod
    def _connect(self, shard: int) -> LinkT:
        """Start a new, empty shard."""

    @abstractmethod
    def _pause(self, link: LinkT | None, seconds: float, enough: Callable[[], bool] | None) -> None:
        """Wait this long at most for a reply from `link` or, given None, from any."""

    def _some_link_hung_up(self) -> bool:
        """A cheap hint that some shard has died."""
        return False

    def _all_are_idle_and_well(self) -> bool:
        """A cheaper way to see that than to check each shard, given that none has hung up."""
        return False

    def regroup(self, shard_slots: list[Numbers]) -> None:
        self._make_room(len(shard_slots))
        self.row_map.shard_slots = shard_slots
        for shard in range(len(self.links), len(shard_slots)):
            with HeldInterrupts():
                self.links.append(self._connect(shard))

    # Sending

    def pickling(self, *, maps_arrays: bool = False) -> Pickling:
        return CallPickling(maps_arrays=maps_arrays, inheritance=self._options.inheritance)

    def recipe_pickling(self) -> Pickling:
        """With no mapped arrays, since the recipe may be loaded much later."""
        inheritance = self._options.inheritance
        return ExactPickling(is_local=self.is_local, maps_arrays=False, inheritance=inheritance)

    def call(self, shard: int, operation: Operation, function: ShardFunction) -> Request:
        return self.call_some(operation, {shard: function})[0]

    def plain_call(self, shard: int, operation: Operation, function: ShardFunction) -> Request:
        payload = pickle.dumps(function)
        return Request(shard, protocol.CALL, protocol.WHOLE_SHARD, payload, operation)

    def call_some(self, operation: Operation, by_shard: dict[int, ShardFunction]) -> list[Request]:
        pickling = self.pickling(maps_arrays=self.is_local)
        refusal = f"the arguments of {operation.name} cannot be pickled"
        payloads = pickling.dumps_each(by_shard.values(), refusal)
        requests = []
        for shard, payload in zip(by_shard, payloads, strict=True):
            request = Request(shard, protocol.CALL, protocol.WHOLE_SHARD, payload, operation)
            request.keeps = (pickling.array_file,)
            requests.append(request)
        return requests

    def call_for_infos(self, shard: int, which: int, *, verify: bool) -> Request:
        function = partial(serving.pickled_infos, which=which, verify=verify)
        return self.call(shard, protocol.GET_INFO, function)

    def submit(self, requests: Iterable[Request]) -> None:
        self._outbox.extend(requests)  # atomic, given a list: this commits them
        self._dispatch()

    def has_taken(self, request: Request) -> bool:
        return request.number > 0 or request in self._outbox

    def submit_with_publishes(self, calls: list[Request], publishes: list[Request]) -> None:
        if self.restarter and calls:  # chain each shard's requests, to be repeated as one
            latest = {call.shard: call for call in calls}
            for publish in publishes:
                publish.follows = latest[publish.shard]
                publish.follows.is_followed = True
                latest[publish.shard] = publish
        super().submit_with_publishes(calls, publishes)

    def _dispatch(self) -> None:
        outbox = self._outbox
        while outbox:
            request = outbox[0]
            link = self.links[request.shard]
            queue = link.open
            if not queue or queue[-1] is not request:  # else a Ctrl-C came after the append
                request.number = (queue[-1].number if queue else link.answered) + 1
                queue.append(request)
            link.flush()
            outbox.popleft()

    # Receiving

    def wait(self, enough: Callable[[], bool] | None = None, deadline: float = math.inf) -> None:
        if self.failure:
            self.check()
        if self._outbox:
            self._dispatch()
        started = perf_counter()
        while True:
            if perf_counter() > self._next_hang_up_check:
                self._check_health()
            awaited = None
            for link in self.links:
                if link.open:
                    awaited = self._collect(link) or awaited
            if awaited is None or (enough and enough()):
                return
            seconds = min(HEALTH_CHECK_SECONDS, deadline - perf_counter())
            if seconds <= 0:
                return
            self._pause(None if enough else awaited, seconds, enough)
            if self.membership.outer:
                self.membership.check_other_members(started)
            if self.failure:  # closed by another thread or a signal handler
                self.check()

    @property
    def is_idle(self) -> bool:
        return not any(link.open for link in self.links)

    def _collect(self, link: LinkT) -> LinkT | None:
        """Take in the replies that have come. Return the link that owes more, if any does."""
        queue = link.open
        while queue:
            request = queue[0]
            reply = link.reply(request)
            if reply is None:
                return link
            code, payload = reply
            if code == protocol.SURVIVED:
                code, payload = self._count_restarts(request, payload)
            if code != DONE:
                if code == protocol.RETIRED:
                    self._recycle(request, payload)
                else:
                    self._take_failure(request, pickle.loads(payload))
                if link.is_down:
                    return None
                if link is not self.links[request.shard]:
                    return self.links[request.shard]
            elif request.on_reply:
                request.on_reply(payload)
            else:
                request.reply = payload
            link.answered = request.number
            queue.popleft()
            if request.code == protocol.CALL:
                size = max(len(request.payload), len(payload))
                link.has_spent_space |= request.operation.is_setup or size > _LARGEST_KEPT_CALL
                if not request.is_followed:
                    request.payload = b""
                    request.keeps = ()
            if queue:
                link.flush()
            elif link.has_spent_space:
                link.free_space()
        return None

    def result(self, request: Request) -> Any:
        if request.error:
            raise copy.copy(request.error)  # else its traceback would lead back to it
        rows = self.row_map.rows(request.shard)
        return unpickle(request.reply, rows, f"a {request.operation.name} result")

    # Failures

    def _take_failure(self, request: Request, failure: Failure) -> None:
        shard = request.shard
        request.failed_row = self.row_map.rows(shard, failure.slot)[0]
        if failure.refusal:
            request.error = failure.refusal
        elif failure.exitcode is not None:
            self._lose(shard, self._blame(shard).for_failure(request.operation, failure))
            return
        else:
            request.error = self._blame(shard).for_failure(request.operation, failure)
            if request.operation.fatal and failure.slot != IN_POLICY and not self.keeper:
                self.fail(request.error)
        if self.keeper:
            self.keeper.on_answer(request)

    def _count_restarts(self, request: Request, payload: bytes) -> tuple[int, bytes]:
        """Return the reply inside a SURVIVED, or else the first failure that is one too many."""
        failures, code, payload = pickle.loads(payload)
        link, blame = self.links[request.shard], self._blame(request.shard)
        with HeldInterrupts():
            if link.counted[0] != request.number:
                errors = (blame.for_failure(request.operation, failure) for failure in failures)
                link.counted = request.number, sum(map(self.spend_restart, errors))
        if too_many := failures[link.counted[1] :]:
            return protocol.FAILED, pickle.dumps(too_many[0])
        return code, payload

    def _recycle(self, request: Request, payload: bytes) -> None:
        shard = request.shard
        rows = self.row_map.rows(shard)
        with HeldInterrupts():
            request.workers_lost = -1  # this loss is not its fault
            error = SubprocError("could not be given a new process", rows)
            self._lose(shard, error, lambda *_: self.recycler(shard, pickle.loads(payload)))

    def _blame(self, shard: int) -> Blame:
        options = self._options
        return Blame(self, shard, options.close_timeout, is_fork=bool(options.inheritance))

    def _check_health(self) -> None:
        now = perf_counter()
        has_hung_up = self._some_link_hung_up()
        if has_hung_up or now > self._next_health_check:
            if has_hung_up or not self._all_are_idle_and_well():
                for shard in range(len(self.links)):
                    self._check_shard(shard)
            # With hundreds of busy workers, a check takes milliseconds.
            pause = _KEEPERS_CHECK_SECONDS if self.keeper else HEALTH_CHECK_SECONDS
            self._next_health_check = now + pause
        self._next_hang_up_check = now + HANG_UP_CHECK_SECONDS

    def _check_shard(self, shard: int) -> None:
        link = self.links[shard]
        if link.is_down:
            return
        death = link.death()
        self._collect(link)  # what it finished before it died still counts
        if link is not self.links[shard] or link.is_down or not (death or link.open):
            return
        slot = link.status()[0] if link.open else protocol.WHOLE_SHARD
        place = f"in {place_of(link.open[0].operation, slot)}" if link.open else "while idle"
        if death:
            blame = self._blame(shard).of_slot(slot, f"died {place}: {death.cause}")
            self._lose(shard, SubprocError(*blame, death.exitcode, death.stack))
            return
        link.flush()  # in case a Ctrl-C came before a request was sent
        allowed = self._timeout * link.calls_unseen()
        if slot == protocol.IMPORTING:
            allowed += IMPORT_SECONDS
        if link.is_stuck(allowed):
            blame = self._blame(shard).of_slot(slot, f"timed out {place} after {self._timeout:g} s")
            stack = link.stack(_SHORT_WAIT_SECONDS if self.keeper else HEALTH_CHECK_SECONDS)
            self._lose(shard, SubprocTimeoutError(*blame, None, stack))

    def _lose(self, shard: int, error: SubprocError, restarter: Restarter | None = None) -> None:
        """End a shard, and replace it or raise `error`."""
        if self.keeper:
            self.take_down(shard)
            self.keeper.on_loss(shard, error)
            return
        with HeldInterrupts():
            old = self.links[shard]
            restarter = restarter or self.restarter
            setup = restarter(shard, error) if restarter else None
            # From here until the replacement stands, any exception leaves the batch failed.
            earlier = self.failure
            self.failure = earlier or error
            if setup is None or earlier:
                old.abandon()
                self.check()
                return
            old.destroy()
            self.links[shard] = self._connect(shard)
            self.submit([*setup, *_requests_to_repeat(old, error)])
            if self.failure is error:
                self.failure = None

    # For a keeper

    def keep_by(self, keeper: Keeper) -> None:
        """From now on, use `take_replies` in place of `wait`."""
        self.keeper = keeper

    def take_replies(self, enough: Callable[[], bool], seconds: float) -> None:
        """A `wait` that may return before anything has happened."""
        self.wait(enough, perf_counter() + seconds)

    def take_down(self, shard: int) -> None:
        """Begin to end a shard, and forget its requests."""
        link = self.links[shard]
        if not link.is_down:
            link.is_down = True
            link.open.clear()
            link.begin_destroy()

    def has_ended(self, shard: int) -> bool:
        return self.links[shard].has_ended()

    def reconnect(self, shard: int) -> None:
        """Start an empty shard in the place of one that has ended."""
        self.links[shard] = self._connect(shard)

    # Closing

    def begin_close(self) -> None:
        if self._had_failed is None:
            self._had_failed = bool(self.failure) or self.membership.outermost.has_failed
        super().begin_close()

    def _patience_with(self, link: LinkT) -> float:
        """The seconds that a shard gets to finish its calls, or 0 if they have been given up on."""
        is_endless = any(call.code == protocol.CALL and call.env_calls for call in link.open)
        if self._had_failed or is_endless or is_exception_on_its_way():
            return 0
        return self._options.close_timeout

    def _last_errors(self, shard: int, last: LastWords) -> list[SubprocError]:
        return self._blame(shard).at_close(last, had_failed=bool(self._had_failed))

    def _report(self, per_shard: Iterable[list[SubprocError]], *, hurry: bool) -> None:
        errors = [error for errors in per_shard for error in errors]
        (log_all if hurry or HeldInterrupts.is_pending() else raise_first)(errors)


def _requests_to_repeat(lost: Link, error: SubprocError) -> list[Request]:
    requests = [request for request in lost.open if not request.operation.is_setup]
    for request in requests:
        if request.code == protocol.RECALL:
            request.code = protocol.STEP | protocol.WITH_INFOS
    if requests and requests[0] is lost.open[0] and requests[0].code == protocol.CALL:
        requests[0].workers_lost += 1
        if requests[0].workers_lost > 1:  # this call would kill every replacement
            requests.pop(0).error = error
    # What a call did to the rows was lost too, unless all of them have been published.
    earlier = lost.open[0].follows if lost.open else None
    while earlier and not (earlier.error or earlier.operation.is_setup):
        earlier.reply = None
        requests.insert(0, earlier)
        earlier = earlier.follows
    return requests


def unpickle(pickled: bytes, rows: Numbers, name: str) -> Any:
    """Load what the shard of these rows sent."""
    try:
        return pickle.loads(pickled)
    except Exception as error:
        pass_on_interrupt(error)
        text = f"sent {name} that cannot be unpickled: {type(error).__name__}: {error}"
        raise SubprocError(text, rows) from None
