"""Handle interrupts: hold them over code that must not stop halfway, and tell them from errors.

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
_LIBRARY_PACKAGES = {"gym3lite", "numpy", "cloudpickle", *sys.stdlib_module_names}

# By signal, the handler that an env installed. These are ids, because a handler may hold its env.
_envs_handlers: dict[int, int] = {}


class HeldInterrupts:
    """Holds interrupts until the outermost such block ends.

    :param on_break_in: called if the block ends by an interrupt that broke in, or a BaseException
    """

    def __init__(self, on_break_in: Callable[[], object] | None = None) -> None:
        self._on_break_in = on_break_in
        self._hold: _Hold | None = None
        self._is_outermost = False

    @staticmethod
    def is_pending() -> bool:
        """Whether an interrupt is being held. Handlers other than Ctrl-C's get to run now."""
        hold = _Hold.current
        return hold is not None and _in_main_thread() and hold.has_interrupt()

    @staticmethod
    def let_through() -> None:
        """Run the handlers of the held signals now. Call it where long work can safely stop."""
        if (hold := _Hold.current) and _in_main_thread():
            hold.deliver()

    @staticmethod
    def disable() -> None:
        """Stop holding in this process. A worker's SIGTERM must reach a stuck env at once."""
        _Hold.is_enabled = False
        if hold := _Hold.current:  # this is a fork, which will never get to the end of the block
            _Hold.current = None
            hold.put_handlers_back()

    def __enter__(self) -> None:
        if _Hold.is_enabled and _in_main_thread():
            self._hold = _Hold.current
            if self._hold is None:
                self._hold = _Hold()
                self._is_outermost = True
                self._hold.begin()

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        hold = self._hold
        is_break_in = not isinstance(error, Exception) or (hold and hold.was_broken)
        if error is not None and is_break_in and self._on_break_in:
            self._on_break_in()
        if hold and self._is_outermost:
            hold.end()


class WholeCalls:
    """A mixin for a class that keeps a record of an env, and must change the two together.

    If an interrupt breaks into such a change, the two may disagree, and only a reset helps.

    :ivar _cut_short: the name of the call that an interrupt broke into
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


@contextmanager
def noting_envs_handlers() -> Iterator[None]:
    """Note the handlers that envs install in this block, so that holds let their signals pass."""
    before = {number: _real_handler(number) for number in signals.handled()}
    try:
        yield
    finally:
        for number in set(signals.handled()) - {SIGINT, SIGTERM}:  # those two are the user's
            handler = _real_handler(number)
            if handler is not before.get(number):
                _envs_handlers[number] = id(handler)


def _real_handler(number: int) -> Handler:
    return _StandIn(signals.handler_of(number)).handler


class _StandIn:
    """Replaces a handler. Outside a hold it just calls it, so it is safe to leave behind."""

    def __init__(self, handler: Handler) -> None:
        self.handler: Handler = handler.handler if type(handler) is _StandIn else handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        hold = _Hold.current
        if hold and hold.pid == os.getpid():  # an env's fork never gets to the end of the block
            hold.receive(number, self.handler, frame)
        else:
            self.handler(number, frame)


class _Hold:
    """Collects the signals that arrive during the outermost HeldInterrupts block."""

    current: "_Hold | None" = None
    is_enabled = True
    was_broken = False
    _error: BaseException | None = None  # from a handler that has already run
    _timers: tuple[_thread.LockType, ...] = ()

    def begin(self) -> None:
        self.pid = os.getpid()
        self._numbers = signals.handled()
        self._held: dict[int, tuple[Handler, float]] = {}  # with the time when each came
        self._overdue: set[int] = set()
        try:
            for number in self._numbers:
                signals.swap_handler(number, _StandIn(signals.handler_of(number)))
            self._callers_timers = signals.running_timers(self._numbers)
            _Hold.current = self
        except BaseException:
            self.put_handlers_back()
            raise

    def end(self) -> None:
        try:
            _Hold.current = None
            self.put_handlers_back()
        except BaseException:  # a handler has raised
            self.put_handlers_back()
            raise
        finally:
            for timer in self._timers:
                timer.release()
            if self._held or self._error:
                self.deliver()

    def put_handlers_back(self) -> None:
        for number in self._numbers:
            stand_in = signals.handler_of(number)
            if type(stand_in) is _StandIn:  # else an env has installed its own meanwhile
                signals.swap_handler(number, stand_in.handler)

    def deliver(self) -> None:
        """Run the handler of each held signal, even if one of them raises."""
        try:
            for number in list(self._held):
                if held := self._held.pop(number, None):
                    handler, _ = held
                    handler(number, inspect.currentframe())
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
            may_be_for_env = number not in self._callers_timers
        else:
            may_be_for_env = _envs_handlers.get(number) == id(handler)
        is_for_env = may_be_for_env and _is_in_users_code(frame)
        # Breaking into this module's own code could leave the hold in place for ever.
        may_break_in = frame is None or frame.f_globals is not globals()
        if may_break_in and (is_insisting or is_for_env or number in self._overdue):
            self._held.pop(number, None)
            self._overdue.discard(number)
            was_broken = self.was_broken
            self.was_broken = True  # and it stays so if the handler raises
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
        """Whether a held signal raises. Many handlers only set a flag, so we run them to see."""
        for number in list(self._held):
            if number != SIGINT and (held := self._held.pop(number, None)):
                handler, _ = held
                try:
                    handler(number, inspect.currentframe())
                except BaseException as error:
                    self._error = error
        return SIGINT in self._held or self._error is not None


def _in_main_thread() -> bool:
    return _thread.get_ident() == threading.main_thread().ident


def _is_in_users_code(frame: FrameType | None) -> bool:
    """Whether the stack holds user code that gym3lite has called."""
    has_user_frame = False
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if has_user_frame and package == "gym3lite":
            return True
        if package not in _LIBRARY_PACKAGES:
            has_user_frame = True
        frame = frame.f_back
    return False


# Telling interrupts from errors
#
# Ctrl-C's exception passes any `except Exception`. That of the user's own time-out does not, so we
# could swallow it or blame it on something else. What a library might catch needs HeldInterrupts.


def is_interrupt(error: BaseException) -> bool:
    """Whether a signal handler raised this."""
    handler_codes = [
        getattr(signals.handler_of(number), "__code__", None) for number in signals.handled()
    ]
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        inner.f_code in handler_codes or _received_frame(inner, outer)
        for outer, inner in pairwise(frames)
    )


def _received_frame(callee: FrameType, caller: FrameType) -> bool:
    """Whether `callee` got `caller` as an argument. A handler gets the frame that it interrupts."""
    names, varargs_name, _, local_values = inspect.getargvalues(callee)
    arguments = [local_values.get(name) for name in names]
    varargs = local_values.get(varargs_name or "")
    if type(varargs) is tuple:
        arguments.extend(varargs)
    return any(argument is caller for argument in arguments)


def pass_on_interrupt(error: BaseException) -> None:
    """Call this first in an `except Exception`, to re-raise what is not an error."""
    try:
        if is_interrupt(error):
            raise error
    finally:
        del error  # its traceback leads back here, and the cycle would keep shared memory mapped


@contextmanager
def ignoring(*error_types: type[Exception]) -> Iterator[None]:
    """Like `contextlib.suppress`, but it never suppresses an interrupt."""
    try:
        yield
    except error_types as error:
        if is_interrupt(error):
            raise
