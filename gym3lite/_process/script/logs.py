"""Carry a worker's log records to the caller's handlers."""

import contextlib
import logging
import pickle
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gym3lite._values.copying import IMMUTABLE

_SENT = "_sent_by_gym3lite"
_LAST_RESORT = logging.lastResort


class _LoggerSettings(NamedTuple):
    """Those of one logger."""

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


def describe() -> LogSettings:
    loggers = {
        one.name: _LoggerSettings(
            int(one.level),
            bool(one.propagate),
            bool(one.disabled),
            bool(one.handlers),
            type(one) is logging.Logger,
        )
        for one in _loggers()
        if one.level or one.handlers or one.disabled or not one.propagate or one is logging.root
    }
    captures_warnings = getattr(warnings.showwarning, "__module__", None) == "logging"
    return LogSettings(loggers, logging.root.manager.disable, captures_warnings)


def forward(settings: LogSettings, send_call: Callable[..., None]) -> None:
    """A logger gets our handler only if it has one in the caller, so `basicConfig` acts alike."""
    forwarder, existing = _Forwarder(send_call), {one.name for one in _loggers()}
    for name, wanted in settings.loggers.items():
        if wanted.is_plain or name in existing:  # else its library has to make it
            logger = logging.getLogger(name)
            logger.level, logger.propagate, logger.disabled, *_ = wanted
            if wanted.has_handlers:
                logger.addHandler(forwarder)
    logging.lastResort = _Forwarder(send_call, logging.WARNING)
    logging.disable(settings.disabled_up_to)  # which also makes the levels take effect
    logging.captureWarnings(settings.captures_warnings)


def stop_forwarding() -> None:
    for logger in _loggers():
        logger.handlers = [one for one in logger.handlers if not isinstance(one, _Forwarder)]
    logging.lastResort = _LAST_RESORT


@contextlib.contextmanager
def keeping_levels() -> Iterator[None]:
    """The root always has a level. With no handler, it is for a module's `basicConfig` to set."""
    set_up = [one for one in _loggers() if (one.handlers if one is logging.root else one.level)]
    levels = [(logger, logger.level) for logger in set_up]
    try:
        yield
    finally:
        for logger, level in levels:
            if logger.level != level:
                logger.setLevel(level)


class _Forwarder(logging.Handler):
    """Stands for all of the caller's handlers."""

    def __init__(self, send_call: Callable[..., None], level: int = logging.NOTSET) -> None:
        super().__init__(level)
        self._send_call = send_call

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, _SENT):  # by a logger further down
            return
        try:
            served = {key for key, one in _handlers(record.name) if not isinstance(one, _Forwarder)}
            self._send_call(_handle, _portable_fields(record), served)
            setattr(record, _SENT, True)
        except Exception:
            self.handleError(record)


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
    """Pickles as its value or, if that cannot make the trip, as its text."""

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
    """In the caller. A handler that a module adds is in both processes, and has `served` there."""
    record = logging.makeLogRecord(fields)
    logger = logging.getLogger(record.name)
    if not served:
        logger.handle(record)
    elif logger.filter(record):
        for key, handler in _handlers(record.name):
            if key not in served and record.levelno >= handler.level:
                handler.handle(record)


def _handlers(name: str) -> Iterator[tuple[object, logging.Handler]]:
    """Those that get this logger's records, each with a key that is the same in any process."""
    logger: logging.Logger | None = logging.getLogger(name)
    while logger:
        for one in logger.handlers:
            yield (logger.name, type(one).__name__, getattr(one, "baseFilename", None)), one
        logger = logger.parent if logger.propagate else None


def _loggers() -> list[logging.Logger]:
    known = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(one for one in known if isinstance(one, logging.Logger))]
