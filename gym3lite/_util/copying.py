"""Copy what envs return, so that they cannot change it later."""

import copy
import dataclasses
import sys
from collections import deque
from collections.abc import Callable
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from gym3lite._util.aliases import Array, Info
from gym3lite._util.catching import ignoring, pass_on_interrupt

_T = TypeVar("_T")

_NUMPY_NUMBERS = {
    np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]
}
IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None), *_NUMPY_NUMBERS})


def detach(value: _T) -> _T:
    """Copy the data in `value`, which an env may reuse.

    Other objects are kept: the user may compare them with `is`, and they may hold a whole world.
    """
    return _Copier(_is_data).copy(value)


def detach_info(info: Info) -> Info:
    """As a plain dict. It runs at every step, and most infos hold only numbers and arrays."""
    copied = {**info}
    if not IMMUTABLE.issuperset(map(type, copied.values())):
        for key, value in copied.items():
            if type(value) is np.ndarray and not value.dtype.hasobject:
                copied[key] = value.copy()
            elif type(value) not in IMMUTABLE:
                copied[key] = detach(value)
    return copied


def copy_containers(value: _T) -> _T:
    """Like `detach`, but for arrays, dicts, lists, tuples and sets alone."""
    return _Copier(lambda _: False).copy(value)


def copy_kept_objects(info: Info) -> Info:
    """For `undo_changes`: a copy of each value that holds an object that `detach` keeps."""
    copies = {}
    for key, value in info.items():
        if type(value) not in IMMUTABLE and type(value) is not np.ndarray:
            copier = _Copier(lambda one: _is_data(one) or _is_plain(one))
            copied = copier.copy(value)
            if not all(_is_data(original) for original, _ in copier.objects.values()):
                copies[key] = copied
    return copies


def undo_changes(info: Info, copies: Info) -> None:
    """Put each copy in place of its original, unless that is still the same."""
    for key, copied in copies.items():
        with ignoring(Exception):
            if cloudpickle.dumps(info[key]) == cloudpickle.dumps(copied):
                continue
        info[key] = copied


class _Copier:
    """Unlike `deepcopy`, it keeps whatever is not worth a copy, or would be harmed by one.

    :param copies: whether to copy an object that is no built-in container
    :ivar objects: by id, each such object and its copy
    """

    def __init__(self, copies: Callable[[Any], bool]) -> None:
        self._copies = copies
        self.objects: dict[int, tuple[object, object]] = {}

    def copy(self, value: _T) -> _T:
        try:
            return self._copy(value)  # type: ignore[no-any-return]
        except RecursionError:  # a container holds itself
            with ignoring(Exception):
                return copy.deepcopy(value)
            return copy.copy(value)

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in IMMUTABLE:
            return value
        if kind is dict:
            return self._copy_items(value.copy())
        if kind is list or kind is tuple:
            return kind(map(self._copy, value))
        if kind is np.ndarray:
            return self._copy_array(value)
        if isinstance(value, np.ndarray | set | bytearray):
            return value.copy()
        if id(value) in self.objects:
            return self.objects[id(value)][1]
        try:
            return (
                self._copy_object(value)
                if isinstance(value, dict) or self._copies(value)
                else value
            )
        except RecursionError:
            raise
        except Exception as error:
            pass_on_interrupt(error)
            return self._copy_items(value.copy()) if isinstance(value, dict) else value

    def _copy_items(self, copied: dict[Any, Any]) -> dict[Any, Any]:
        for key, item in list(copied.items()):
            if type(item) not in IMMUTABLE:
                copied[key] = self._copy(item)
        return copied

    def _copy_array(self, array: Array) -> Array:
        copied = array.copy()
        if array.dtype.kind == "O":
            for index, item in np.ndenumerate(array):
                copied[index] = self._copy(item)
        return copied

    def _copy_object(self, value: Any) -> Any:
        if _is_tensor(value):
            return value.clone()
        if isinstance(value, tuple):
            return type(value)._make(map(self._copy, value))  # type: ignore[attr-defined]
        if not isinstance(value, dict | list | deque) and not _is_plain(value):
            return copy.deepcopy(value)
        copied = copy.copy(value)
        self.objects[id(value)] = value, copied
        if isinstance(copied, dict):
            return self._copy_items(copied)
        if isinstance(copied, list | deque):
            copied.clear()
            copied.extend(map(self._copy, value))
        for name in _attribute_names(value):
            object.__setattr__(copied, name, self._copy(object.__getattribute__(value, name)))
        return copied


def _is_data(value: object) -> bool:
    """A class that can be changed, and compares by content, has no hash."""
    kind = type(value)
    is_record = dataclasses.is_dataclass(kind) or isinstance(value, tuple)
    return _is_tensor(value) or ((is_record or kind.__hash__ is None) and not _is_resource(kind))


def _is_plain(value: object) -> bool:
    """Whether its attributes are all there is to it."""
    kind = type(value)
    if kind is SimpleNamespace or dataclasses.is_dataclass(kind):
        return not _is_resource(kind)
    hooks = "__reduce_ex__", "__reduce__", "__getstate__", "__copy__", "__deepcopy__"
    has_hooks = any(getattr(kind, name, None) is not getattr(object, name, None) for name in hooks)
    is_code = isinstance(value, type | FunctionType | ModuleType)
    return not (has_hooks or is_code or _is_resource(kind)) and bool(_attribute_names(value))


def _is_resource(kind: type) -> bool:
    """Such as an env or a file, which a copy could close."""
    return any(callable(getattr(kind, name, None)) for name in ("close", "__del__", "__exit__"))


def _is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _attribute_names(value: object) -> list[str]:
    slots = [
        name
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType) and hasattr(value, name)
    ]
    return [*getattr(value, "__dict__", ()), *slots]
