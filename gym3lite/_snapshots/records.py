"""What a batch adds to the state of an env, after its end. docs/checkpoints.md specifies it."""

import io
import pickle
import pkgutil
import struct
import sys
import uuid
import zlib
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from gym3lite._interrupts import HeldInterrupts, pass_on_interrupt
from gym3lite._snapshots.pickling import NativeMemory, Pickler, Unpickler
from gym3lite._values.aliases import Info

_MAGIC = b"G3LR"
_END = struct.Struct("<II4s")  # the record's length, its checksum, and the magic
_PYTHON = sys.implementation.cache_tag


def append(state: bytes, record: Info) -> bytes:
    content = pickle.dumps(record, 4)
    return state + content + _END.pack(len(content), zlib.crc32(content), _MAGIC)


def _start_of_last(state: bytes) -> int:
    """Where the last record begins, or else the length of the state."""
    if state.endswith(_MAGIC) and (end := len(state) - _END.size) >= 0:
        length, checksum, _ = _END.unpack_from(state, end)
        if length <= end and zlib.crc32(state[end - length : end]) == checksum:
            return end - int(length)
    return len(state)


def split(state: bytes) -> tuple[bytes, Info]:
    """The state without its last record, and that record. It is empty if there is none."""
    start = _start_of_last(state)
    return state[:start], pickle.loads(state[start:]) if start < len(state) else {}


def has_any(state: bytes) -> bool:
    return _start_of_last(state) < len(state)


def without_any(state: bytes) -> bytes:
    while (start := _start_of_last(state)) < len(state):
        state = state[:start]
    return state


def pack(value: object) -> bytes:
    """For a value in a record that is more than Python's own types."""
    file = io.BytesIO()
    Pickler(file, {}, NativeMemory([])).dump(value)
    return file.getvalue()


def unpack(packed: bytes) -> Any:
    return Unpickler(io.BytesIO(packed), {}).load()


class _RecipePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Names what the script defines at its top, since the script that resumes has that too."""

    holds_code = False

    def reducer_override(self, value: object) -> object:
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            name = value.__qualname__
            if vars(sys.modules["__main__"]).get(name) is value:
                return pkgutil.resolve_name, (f"__main__:{name}",)
        self.holds_code = self.holds_code or type(value) is CodeType
        return super().reducer_override(value)


def pack_recipe(env_fn: object, env_kwargs: object) -> Info:
    file = io.BytesIO()
    pickler = _RecipePickler(file)
    try:
        with HeldInterrupts():  # pickle and cloudpickle catch any Exception in places
            pickler.dump((env_fn, env_kwargs))
    except Exception as error:
        pass_on_interrupt(error)
        return {"problem": f"it does not pickle ({error})", "id": uuid.uuid4().hex}
    return {"pickle": file.getvalue(), "python": _PYTHON if pickler.holds_code else None}


def unpack_recipe(packed: Info) -> tuple[Any, Any]:
    if "problem" in packed:
        raise ValueError(packed["problem"])
    if packed["python"] not in (None, _PYTHON):
        raise ValueError(f"it holds functions compiled for {packed['python']}, not {_PYTHON}")
    env_fn, env_kwargs = unpack(packed["pickle"])
    return env_fn, env_kwargs
