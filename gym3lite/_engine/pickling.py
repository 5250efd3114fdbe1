"""Pickle what the caller sends to its workers."""

import io
import linecache
import marshal
from types import CodeType
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the script's own functions and classes by value, with their places in the source."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:
            return _load_code, (marshal.dumps(value), _lines_without_file(value.co_filename))
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _lines_without_file(filename: str) -> list[str]:
    """A notebook keeps the source of its cells in `linecache`, with no time of change."""
    entry: tuple[Any, ...] = linecache.cache.get(filename, ())
    return list(entry[2]) if len(entry) == 4 and entry[1] is None else []


def _load_code(marshalled: bytes, lines: list[str]) -> CodeType:
    """cloudpickle's own copy of a code object would not name its file."""
    code: CodeType = marshal.loads(marshalled)
    if lines:
        linecache.cache[code.co_filename] = sum(map(len, lines)), None, lines, code.co_filename
    return code
