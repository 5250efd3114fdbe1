"""Copy the classes that another process cannot import, such as the script's.

Such a class has a key, which its copies share. So a process never has two copies of one class, and
when a copy comes back, the process that defined the class finds the original and leaves it alone.

A class that came with an env is in use, and may have state of its own by now. So if it comes again
with a call's arguments, it takes only the attributes that the caller has changed meanwhile.
"""

import os
import sys
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

from gym3lite._engine.fingerprints import fingerprint

Purpose: TypeAlias = Literal["env", "call", "other"]


@dataclass
class _Record:
    """What this process knows of a class that has been copied.

    :param defined_in: the id of this process, unless the class is a copy
    :param lasts: the original is at the top of the script, and so it will always be found
    :param data: if it came with an env, the fingerprints of the data that it last came with
    """

    key: str
    defined_in: int | None
    lasts: bool
    data: dict[str, bytes] | None = None


_records: dict[int, _Record] = {}  # by the id of the class, whose metaclass may allow no hash
_by_key: "weakref.WeakValueDictionary[str, type]" = weakref.WeakValueDictionary()
_lasting: dict[str, type] = {}  # keeps them, since a notebook may define them again


def is_copy(cls: type) -> bool:
    record = _records.get(id(cls))
    return record is not None and record.defined_in != os.getpid()


def reduce_to_original(cls: type) -> tuple[Any, ...] | None:
    """For a reply: how the caller can find the original of this class, if it surely can."""
    record = _records.get(id(cls))
    if record and record.lasts and record.defined_in != os.getpid():
        return _find, (record.key,)
    return None


def reduce_to_copy(cls: type, by_cloudpickle: tuple[Any, ...], purpose: Purpose) -> tuple[Any, ...]:
    make, arguments, *rest = by_cloudpickle
    if not rest:  # a class that is built in, but has no name
        return by_cloudpickle
    state, _, _, fill = rest
    if id(cls) not in _records:
        lasts = vars(sys.modules["__main__"]).get(cls.__qualname__) is cls
        _remember(cls, _Record(uuid.uuid4().hex, os.getpid(), lasts))
    record = _records[id(cls)]
    if record.lasts:
        _lasting[record.key] = cls
    ancestry = _ancestry(cls) if record.lasts else []
    new = _find_or_make, (record.key, ancestry, partial(make, *arguments))
    return *new, state, None, None, partial(_fill_if_copy, fill, purpose)


def _remember(cls: type, record: _Record) -> None:
    _records[id(cls)] = record
    _by_key[record.key] = cls
    weakref.finalize(cls, _records.pop, id(cls), None).atexit = False


def _find(key: str) -> type:
    return _by_key[key]


def _find_or_make(key: str, ancestry: list[str], make: Callable[[], type]) -> type:
    """Even to make a class and drop it would call the `__init_subclass__` of its bases."""
    cls = _by_key.get(key)
    if cls is None:
        cls = _in_imported_script(ancestry)
        if cls is None:
            cls = make()
        if id(cls) not in _records:  # cloudpickle may have found one that it knows
            _remember(cls, _Record(key, None, lasts=bool(ancestry)))
    return cls


def _ancestry(cls: type) -> list[str]:
    return [base.__qualname__ for base in cls.__mro__]


def _in_imported_script(ancestry: list[str]) -> type | None:
    """A worker that has imported the script fills the class there, which others may refer to."""
    script = vars(sys.modules["__main__"])
    cls = script.get(ancestry[0]) if ancestry and script["__name__"] == "__mp_main__" else None
    if isinstance(cls, type) and cls.__module__ == "__mp_main__" and id(cls) not in _records:
        return cls if _ancestry(cls) == ancestry else None
    return None


def _fill_if_copy(
    fill: Callable[[type, Any], object],
    purpose: Purpose,
    cls: type,
    state: tuple[dict[str, Any], Any],
) -> None:
    record = _records[id(cls)]
    if record.defined_in == os.getpid():
        return
    attributes, slots = state
    earlier = record.data
    if purpose == "env" or earlier is not None:
        record.data = {
            name: fingerprint(value)
            for name, value in attributes.items()
            if not hasattr(type(value), "__get__")
        }
        if purpose == "call" and earlier is not None:
            changed = [name for name, data in record.data.items() if data != earlier.get(name)]
            attributes = {name: attributes[name] for name in changed}
    fill(cls, (attributes, slots))
