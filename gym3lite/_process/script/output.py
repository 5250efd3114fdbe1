"""Carry what workers log and print to the caller.

A log record goes to the caller's handlers. A print goes to the caller's `sys.stdout` or
`sys.stderr` if that is not the file that the worker inherits, as in a notebook.
"""

import base64
import binascii
import contextlib
import io
import logging
import mmap
import pickle
import struct
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gym3lite._interrupts import HeldInterrupts
from gym3lite._process import control, system
from gym3lite._values.copying import IMMUTABLE

_SENT = "_sent_by_gym3lite"
_callers_own: list[object] = []  # kept in a fork, where closing them would write to their files
_LAST_RESORT = logging.lastResort
# Undocumented, but nothing else lists the loggers or tells what `logging.disable` was given.
# Without it, workers get only the root logger's settings.
_MANAGER = getattr(logging.root, "manager", None)


def deliver(message: bytes) -> None:
    """In the caller: show a worker's log record or its text."""
    try:
        show = pickle.loads(message)
    except Exception:  # its worker was killed as it wrote
        return
    show()


def stop_forwarding() -> None:
    sys.stdout = sys.__stdout__
    sys.stderr = sys.__stderr__
    for logger in _loggers():
        logger.handlers = list(filter(_is_local, logger.handlers))
    logging.lastResort = _LAST_RESORT


# Logs


class _LoggerSettings(NamedTuple):
    """The settings of one logger."""

    level: int
    propagate: bool
    disabled: bool
    has_handlers: bool
    is_plain: bool


class LogSettings(NamedTuple):
    """All that decides whether a record is made, and whether a handler would get it."""

    loggers: dict[str, _LoggerSettings]
    disabled_up_to: int
    captures_warnings: bool


def describe_logging() -> LogSettings:
    loggers = {
        logger.name: _LoggerSettings(
            level=int(logger.level),
            propagate=bool(logger.propagate),
            disabled=bool(logger.disabled),
            has_handlers=bool(logger.handlers),
            is_plain=type(logger) is logging.Logger,
        )
        for logger in _loggers()
        if logger is logging.root or _is_configured(logger)
    }
    captures_warnings = getattr(warnings.showwarning, "__module__", None) == "logging"
    return LogSettings(loggers, getattr(_MANAGER, "disable", logging.NOTSET), captures_warnings)


def _is_configured(logger: logging.Logger) -> bool:
    return bool(logger.level or logger.handlers or logger.disabled or not logger.propagate)


def leave_handlers_and_streams() -> None:
    """In a fork of the caller, whose own are to get the output."""
    _callers_own.extend([sys.stdout, sys.stderr])
    for logger in _loggers():
        _callers_own.extend(logger.handlers)
        logger.handlers = []
    if reconfigure := getattr(sys.__stdout__, "reconfigure", None):
        with contextlib.suppress(OSError, ValueError):
            reconfigure(line_buffering=True)


def forward_logs(settings: LogSettings, send_call: Callable[..., None]) -> None:
    """A logger gets our handler only if it has one in the caller, so `basicConfig` acts alike."""
    forwarder = _LogForwarder(send_call)
    existing = {logger.name for logger in _loggers()}
    for name, wanted in settings.loggers.items():
        if wanted.is_plain or name in existing:  # else its library has to make it
            logger = logging.getLogger(name)
            logger.level = wanted.level
            logger.propagate = wanted.propagate
            logger.disabled = wanted.disabled
            if wanted.has_handlers:
                logger.addHandler(forwarder)
    logging.lastResort = _LogForwarder(send_call, logging.WARNING)
    logging.disable(settings.disabled_up_to)  # which also makes the levels take effect
    logging.captureWarnings(settings.captures_warnings)


@contextlib.contextmanager
def keeping_levels() -> Iterator[None]:
    """Restore the levels that the script has set, in case an import changes them."""
    levels = [(logger, logger.level) for logger in _loggers() if _has_chosen_level(logger)]
    try:
        yield
    finally:
        for logger, level in levels:
            if logger.level != level:
                logger.setLevel(level)


def _has_chosen_level(logger: logging.Logger) -> bool:
    """The root always has a level. Until it has a handler, a module's `basicConfig` may set it."""
    return bool(logger.handlers if logger is logging.root else logger.level)


class _LogForwarder(logging.Handler):
    """Stands for all of the caller's handlers."""

    def __init__(self, send_call: Callable[..., None], level: int = logging.NOTSET) -> None:
        super().__init__(level)
        self._send_call = send_call

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, _SENT):  # by a logger further down
            return
        try:
            served = {key for key, handler in _handlers(record.name) if _is_local(handler)}
            self._send_call(_handle, _portable_fields(record), served)
            setattr(record, _SENT, True)
        except Exception:
            self.handleError(record)


def _is_local(handler: logging.Handler) -> bool:
    return not isinstance(handler, _LogForwarder)


def _portable_fields(record: logging.LogRecord) -> dict[str, Any]:
    fields = {**vars(record), "args": (), "exc_info": None}
    if record.args or not isinstance(record.msg, dict):  # a JSON formatter takes a dict
        fields["msg"] = record.getMessage()
    if record.exc_info and not record.exc_text:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    return {
        name: value if type(value) in IMMUTABLE else _ValueOrText(value)
        for name, value in fields.items()
    }


class _ValueOrText:
    """Pickles as its value or, if that cannot be pickled or loaded, as its text."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[object, ...]:
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(self._value)
        return _load_or, (pickled, str(self._value))


def _load_or(pickled: bytes, text: str) -> object:
    try:
        return pickle.loads(pickled)
    except Exception:
        return text


def _handle(fields: dict[str, Any], served: set[object]) -> None:
    """In the caller: give a worker's record to the handlers.

    :param served: the keys of handlers that are in the worker too, and have handled it there
    """
    record = logging.makeLogRecord(fields)
    logger = logging.getLogger(record.name)
    if not served:
        logger.handle(record)
    elif logger.filter(record):
        for key, handler in _handlers(record.name):
            if key not in served and record.levelno >= handler.level:
                handler.handle(record)


def _handlers(name: str) -> Iterator[tuple[object, logging.Handler]]:
    """The handlers of this logger's records, each with a key that is the same in any process."""
    logger: logging.Logger | None = logging.getLogger(name)
    while logger:
        for handler in logger.handlers:
            key = logger.name, type(handler).__name__, getattr(handler, "baseFilename", None)
            yield key, handler
        logger = logger.parent if logger.propagate else None


def _loggers() -> list[logging.Logger]:
    known = list(getattr(_MANAGER, "loggerDict", {}).values())
    return [logging.root, *(logger for logger in known if isinstance(logger, logging.Logger))]


# Prints

_DESCRIPTORS = {"stdout": 1, "stderr": 2}


def redirected_streams() -> list[str]:
    return [name for name in _DESCRIPTORS if getattr(sys, name) is not getattr(sys, f"__{name}__")]


def forward_prints(names: list[str], send_call: Callable[..., None]) -> None:
    for name in names:
        raw: Any = _PrintForwarder(name, send_call)
        # The caller's stream chooses how lines end.
        stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", "\n", line_buffering=True)
        setattr(sys, name, stream)


class _PrintForwarder(io.RawIOBase):
    """Sends text to the caller. Code that uses its descriptor writes to the inherited file."""

    def __init__(self, name: str, send_call: Callable[..., None]) -> None:
        self.name = f"<{name}>"
        self._stream = name
        self._send_call = send_call

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return _DESCRIPTORS[self._stream]

    def write(self, content: Any) -> int:
        content = bytes(content)
        self._send_call(_show_print, self._stream, content.decode(errors="replace"))
        return len(content)


def _show_print(name: str, text: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # it is None, or closed
        stream = getattr(sys, name)
        stream.write(text)
        if isinstance(stream, io.TextIOWrapper):  # a notebook's flushes itself, and slowly
            stream.flush()


# The output file, on this machine
#
# All workers append to one unnamed file. So they never wait for the caller, the messages keep their
# order, and a crash loses none. Each is a line of its own, so a half-written one damages no other.

STAMP, _READ = 0, 1
_KEPT_BYTES = 1 << 20


def send(shared: control.SharedFiles, message: bytes) -> None:
    shared.output.write(b"\n%b\n" % base64.b64encode(message))
    stamp = struct.pack("q", time.perf_counter_ns())
    system.write_mapped(shared.control, control.OUTPUT_STAMP_AT, stamp)


class OutputReader:
    """Reads the output file in the caller or, if the caller is gone, in the supervisor.

    There is something to `deliver` while `cells[STAMP]` differs from `seen`.
    """

    def __init__(self, file: system.File, memory: mmap.mmap) -> None:
        system.only_append(file)
        self._file = file
        self.cells = control.open_output_cells(memory)
        self.seen = 0
        self._freed = 0
        self._lines: deque[bytes] = deque()  # a handler may use the batch, and so call us again

    def deliver(self) -> None:
        if self._file.closed:
            return
        with HeldInterrupts():
            stamp, start = self.cells
            content = system.read_at(self._file, start, system.size_of(self._file) - start)
            *lines, unfinished = content.split(b"\n")
            self._lines.extend(filter(None, lines))
            stop = start + len(content) - len(unfinished)
            self.cells[_READ] = stop
            if stop > self._freed + _KEPT_BYTES:
                system.free_start(self._file, stop)
                self._freed = stop
            while self._lines:
                with contextlib.suppress(binascii.Error):
                    deliver(base64.b64decode(self._lines.popleft()))
            if not self._file.closed:  # a handler may have closed the batch
                self.seen = stamp

    def release(self) -> None:
        """Afterwards `cells[STAMP]` can still be read, and equals `seen`."""
        cells = self.cells
        self.cells = memoryview(struct.pack("q", self.seen)).cast("q")
        cells.release()
