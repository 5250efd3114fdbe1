"""Exit a forked worker as a program does, but without unloading what it shares with its template.

Python's own exit takes every module apart. That writes to all of their memory, so each fork would
first get a copy of it: with torch, over 100 MB and 0.2 s. Only what the envs made needs an end.
Only Linux has forked workers.
"""

import atexit
import contextlib
import ctypes
import gc
import site
import sys
import sysconfig
import threading
import weakref
from collections.abc import Iterator
from types import FunctionType, ModuleType

from gym3lite._process.system.common import flush_streams

_CODE = type, FunctionType, ModuleType


def exit_fork() -> None:
    """The template's objects must be frozen, which is how the worker's own are told from them."""
    # Python has no public names for its first two steps. multiprocessing uses these too.
    with contextlib.suppress(BaseException):  # the wait for a thread has been cut off
        threading._shutdown()  # type: ignore[attr-defined]  # noqa: SLF001
    atexit._run_exitfuncs()  # noqa: SLF001
    try:
        variables = list(_variables_of_the_user())
        values = [vars(owner)[name] for owner, name in variables]
        for finalisable in _holders_first([*gc.get_objects(), *values]):
            ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(finalisable))
        del values
        for owner, name in reversed(variables):  # native objects end only with their last reference
            with contextlib.suppress(AttributeError, TypeError):
                setattr(owner, name, None)
        gc.collect()
        flush_streams()
    finally:
        ctypes.PyDLL(None).exit(0)  # runs native libraries' exit handlers, and flushes their files


def skip_native_handlers_so_far() -> None:
    """Handlers run last to first, so this adds one that flushes C's files and one that exits."""
    libc = ctypes.CDLL(None)
    libc.on_exit(libc["_exit"], None)
    libc["__cxa_atexit"](libc.fflush, None, None)


def skip_finalizers_for(module: str) -> None:
    """Do not run the `weakref.finalize` callbacks of this module's present objects at exit."""
    for finalizer in gc.get_referrers(weakref.finalize):
        if type(finalizer) is weakref.finalize and (entry := finalizer.peek()):
            owner = entry[0]
            if type(owner).__module__ == module:
                finalizer.atexit = False


def _variables_of_the_user() -> Iterator[tuple[object, str]]:
    """The data in the modules that are not installed, and in their classes."""
    installed = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    for module_name, module in list(sys.modules.items()):
        path = vars(module).get("__file__") if type(module) is ModuleType else None
        if not path or path.startswith(installed) or module_name.startswith("gym3lite."):
            continue
        classes = [value for value in vars(module).values() if issubclass(type(value), type)]
        for owner in module, *(cls for cls in classes if cls.__module__ == module_name):
            for name, value in vars(owner).items():
                if not (str(name).startswith("__") or issubclass(type(value), _CODE)):
                    yield owner, name


def _holders_first(objects: list[object]) -> list[object]:
    """Those that have a `__del__`, each before any that it holds, as a buffer before its file."""
    types = {cls for cls in set(map(type, objects)) if hasattr(cls, "__del__")}
    finalisable = {id(value): value for value in objects if type(value) in types}
    candidates = set(map(id, objects))
    ordered = []
    stack = [(value, False) for value in finalisable.values()]
    while stack:
        value, has_been_searched = stack.pop()
        if has_been_searched:
            ordered.append(value)
        elif id(value) in candidates and not issubclass(type(value), _CODE):
            candidates.remove(id(value))
            if id(value) in finalisable:
                stack.append((value, True))
            stack += [(held, False) for held in gc.get_referents(value)]
    return ordered[::-1]
