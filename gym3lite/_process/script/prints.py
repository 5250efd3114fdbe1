"""Carry what a worker prints to the caller's `sys.stdout` or `sys.stderr`, if that is not the file
that the worker inherits: in a notebook, for one."""

import contextlib
import io
import sys
from collections.abc import Callable
from typing import Any

_DESCRIPTORS = {"stdout": 1, "stderr": 2}


def redirected_streams() -> list[str]:
    return [name for name in _DESCRIPTORS if getattr(sys, name) is not getattr(sys, f"__{name}__")]


def forward(names: list[str], send_call: Callable[..., None]) -> None:
    for name in names:
        raw: Any = _Forwarder(name, send_call)
        # The caller's stream chooses how lines end.
        stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", "\n", line_buffering=True)
        setattr(sys, name, stream)


def stop_forwarding() -> None:
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__


class _Forwarder(io.RawIOBase):
    """Whatever asks for its descriptor writes to the inherited file."""

    def __init__(self, name: str, send_call: Callable[..., None]) -> None:
        self.name, self._stream, self._send_call = f"<{name}>", name, send_call

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return _DESCRIPTORS[self._stream]

    def write(self, content: Any) -> int:
        content = bytes(content)
        self._send_call(_show, self._stream, content.decode(errors="replace"))
        return len(content)


def _show(name: str, text: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # it is None, or closed
        stream = getattr(sys, name)
        stream.write(text)
        if isinstance(stream, io.TextIOWrapper):  # a notebook's flushes itself, and slowly
            stream.flush()
