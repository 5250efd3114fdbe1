"""Put off interrupts over a stretch of code that must not stop halfway.

An interrupt is an exception from a signal handler: Ctrl-C's, or that of the user's own time-out.
Python runs handlers in the main thread, between any two lines. During a hold each handler has a
stand-in, which notes the signal, and the handler runs when the hold ends.

The held code may be hung, so a signal can break in: when it comes again a second later or, since
nobody repeats an alarm or a SIGTERM, when it has waited for five. A single Ctrl-C never does.

Two simpler ways fail. Blocking the signals only hands them to another thread, and Python still runs
the handler here. Running the handler at once and holding just its exception would let it close
the envs in the middle of their step.
"""

import _thread
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from time import perf_counter
from types import FrameType

from gym3lite._interrupts import signals
from gym3lite._interrupts.signals import SIGINT, SIGTERM, TIMERS, Handler

_INSIST_SECONDS = 1.0
_LONGEST_HOLD_SECONDS = 5.0
_NOT_THE_USERS = {"gym3lite", "numpy", "cloudpickle", *sys.stdlib_module_names}

_envs_handlers: dict[int, int] = {}  # ids, because a handler may hold its env


class HeldInterrupts:
    """Holds interrupts until the outermost such block ends.

    :param on_break_in: called if one broke in and ended this block, or if a BaseException did
    """

    def __init__(self, on_break_in: Callable[[], object] | None = None) -> None:
        self._on_break_in = on_break_in
        self._hold: _Hold | None = None
        self._is_outermost = False

    @staticmethod
    def is_pending() -> bool:
        """For a long wait: whether an interrupt is being held. Other handlers get to run now."""
        hold = _Hold.current
        return hold is not None and _in_main_thread() and hold.has_interrupt()

    @staticmethod
    def let_through() -> None:
        """At a point where long work can stop: run the handlers of the signals that have come."""
        if (hold := _Hold.current) and _in_main_thread():
            hold.deliver()

    @staticmethod
    def disable() -> None:
        """For a worker, whose SIGTERM must reach a stuck env at once."""
        _Hold.is_enabled = False

    def __enter__(self) -> None:
        if _Hold.is_enabled and _in_main_thread():
            self._hold = _Hold.current
            if self._hold is None:
                self._hold, self._is_outermost = _Hold(), True
                self._hold.begin()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        hold = self._hold
        is_break_in = not isinstance(error, Exception) or (hold and hold.was_broken)
        if error is not None and is_break_in and self._on_break_in:
            self._on_break_in()
        if hold and self._is_outermost:
            hold.end()


@contextmanager
def noting_envs_handlers() -> Iterator[None]:
    """Around calls of envs in this process. Their own signals are not held from them later."""
    before = {number: _StandIn(signals.handler_of(number)).handler for number in signals.handled()}
    try:
        yield
    finally:
        for number in set(signals.handled()) - {SIGINT, SIGTERM}:  # those two are the user's
            if (handler := _StandIn(signals.handler_of(number)).handler) is not before.get(number):
                _envs_handlers[number] = id(handler)


class _StandIn:
    """Takes a handler's place. With no hold it is that handler, so one left behind does no harm."""

    def __init__(self, handler: Handler) -> None:
        self.handler: Handler = handler.handler if type(handler) is _StandIn else handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        hold = _Hold.current
        if hold and hold.pid == os.getpid():  # an env's fork never gets to the end of the block
            hold.receive(number, self.handler, frame)
        else:
            self.handler(number, frame)


class _Hold:
    """The signals that have come during the outermost block."""

    current: "_Hold | None" = None
    is_enabled = True
    was_broken = False
    _error: BaseException | None = None  # from a handler that has already run
    _timers: tuple[_thread.LockType, ...] = ()

    def begin(self) -> None:
        self.pid, self._numbers = os.getpid(), signals.handled()
        self._held: dict[int, tuple[Handler, float]] = {}  # with the time when each came
        self._overdue: set[int] = set()
        try:
            for number in self._numbers:
                signals.swap_handler(number, _StandIn(signals.handler_of(number)))
            self._callers_timers = signals.running_timers(self._numbers)
            _Hold.current = self
        except BaseException:
            self._put_handlers_back()
            raise

    def end(self) -> None:
        try:
            _Hold.current = None
            self._put_handlers_back()
        except BaseException:  # a handler has raised
            self._put_handlers_back()
            raise
        finally:
            for timer in self._timers:
                timer.release()
            if self._held or self._error:
                self.deliver()

    def _put_handlers_back(self) -> None:
        for number in self._numbers:
            stand_in = signals.handler_of(number)
            if type(stand_in) is _StandIn:  # else an env has installed its own meanwhile
                signals.swap_handler(number, stand_in.handler)

    def deliver(self) -> None:
        """Run each handler, even if one raises."""
        try:
            for number in list(self._held):
                if held := self._held.pop(number, None):
                    held[0](number, inspect.currentframe())
            if self._error:
                raise self._error
        finally:
            self._error = None  # its traceback leads back here
            if self._held:
                self.deliver()

    def receive(self, number: int, handler: Handler, frame: FrameType | None) -> None:
        held = self._held.get(number)
        is_insisting = held is not None and perf_counter() - held[1] > _INSIST_SECONDS
        # An env in this process may limit its own work with an alarm, or wait for a signal.
        if number in TIMERS:
            may_be_envs = number not in self._callers_timers
        else:
            may_be_envs = _envs_handlers.get(number) == id(handler)
        is_envs_own = may_be_envs and _is_in_users_code(frame)
        may_break_in = frame is None or frame.f_globals is not globals()  # or we might never end
        if may_break_in and (is_insisting or is_envs_own or number in self._overdue):
            self._held.pop(number, None)
            self._overdue.discard(number)
            was_broken, self.was_broken = self.was_broken, True
            handler(number, frame)
            self.was_broken = was_broken
        elif held is None:
            self._held[number] = handler, perf_counter()
            if number != SIGINT:
                self._start_timer(number)

    def _start_timer(self, number: int) -> None:
        timer = _thread.allocate_lock()
        timer.acquire()
        self._timers += (timer,)
        # Not a `threading.Thread`: starting one takes locks, which the interrupted code may hold.
        with suppress(RuntimeError):  # the interpreter is exiting
            _thread.start_new_thread(self._send_again_if_overdue, (number, timer))

    def _send_again_if_overdue(self, number: int, timer: _thread.LockType) -> None:
        # Whoever pops the signal delivers it, so its handler runs once.
        has_ended = timer.acquire(timeout=_LONGEST_HOLD_SECONDS)
        if not has_ended and self._held.pop(number, None) is not None:
            self._overdue.add(number)
            signals.send_to_main_thread(number)

    def has_interrupt(self) -> bool:
        """Only running a handler shows whether it raises. Many just take a note."""
        for number in list(self._held):
            if number != SIGINT and (held := self._held.pop(number, None)):
                try:
                    held[0](number, inspect.currentframe())
                except BaseException as error:
                    self._error = error
        return SIGINT in self._held or self._error is not None


def _in_main_thread() -> bool:
    return _thread.get_ident() == threading.main_thread().ident


def _is_in_users_code(frame: FrameType | None) -> bool:
    """Whether we have called code of the user's, which has not returned yet."""
    is_users = False
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if is_users and package == "gym3lite":
            return True
        is_users, frame = is_users or package not in _NOT_THE_USERS, frame.f_back
    return False


# Ctrl-C's exception passes any `except Exception`. That of the user's own time-out does not, so we
# could swallow it or blame it on something else. What a library might catch needs HeldInterrupts.


def is_interrupt(error: BaseException) -> bool:
    """Whether a signal handler raised this."""
    handlers = [getattr(signals.handler_of(one), "__code__", None) for one in signals.handled()]
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        inner.f_code in handlers or _was_given(inner, outer) for outer, inner in pairwise(frames)
    )


def _was_given(callee: FrameType, caller: FrameType) -> bool:
    """A handler of any kind gets the frame that it has interrupted."""
    names, more, _, values = inspect.getargvalues(callee)
    rest = values.get(more or "")
    given = [*map(values.get, names), *(rest if type(rest) is tuple else ())]
    return any(one is caller for one in given)


def pass_on_interrupt(error: BaseException) -> None:
    if is_interrupt(error):
        raise error


@contextmanager
def ignoring(*kinds: type[Exception]) -> Iterator[None]:
    """`contextlib.suppress`, but for interrupts."""
    try:
        yield
    except kinds as error:
        if is_interrupt(error):
            raise


class WholeCalls:
    """Holds interrupts while the env and the record change. If one breaks in, only a reset helps.

    :ivar _cut_short: the call that one broke into
    """

    _cut_short: str | None = None

    def _whole(self, call: str) -> HeldInterrupts:
        return HeldInterrupts(on_break_in=partial(setattr, self, "_cut_short", call))

    def _refuse_if_cut_short(self) -> None:
        if self._cut_short:
            raise RuntimeError(
                f"an interrupt broke into an earlier {self._cut_short} of {type(self).__name__}: "
                "reset() all rows"
            )
