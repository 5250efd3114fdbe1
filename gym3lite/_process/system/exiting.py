"""Exit a forked worker as a program does, but without unloading the libraries of its template.

Python's own exit takes every module apart. That writes to all of their memory, so each fork would
first get a copy of it: with torch, over 100 MB and 0.2 s. Only Linux has templates.
"""

import atexit
import contextlib
import ctypes
import gc
import io
import os
import sys
import threading
import weakref
from collections.abc import Collection, Iterator
from types import FunctionType, ModuleType
from typing import NoReturn

from gym3lite._process.system.common import flush_streams

_CODE = type, FunctionType, ModuleType


def exit_fork(libraries: Collection[str]) -> None:
    """Exit or, where that is not safe, return so that Python's own exit can follow.

    The template's objects must be frozen, which is how the worker's own are told from them.

    :param libraries: packages whose variables hold nothing that needs an end
    """
    _run_exit_handlers()
    with contextlib.suppress(Exception):
        if not _has_daemon_threads():  # only Python can stop one
            _finalise(libraries)
            ctypes.PyDLL(None).exit(0)  # runs native libraries' handlers, and flushes their files
    gc.unfreeze()  # else what the template's classes hold, such as a file, is never finalised


def exit_callers_fork(callers_packages: Collection[str]) -> NoReturn:
    """End only what is the worker's own. The caller's objects and native libraries live on."""
    try:
        _run_exit_handlers()
        if _has_daemon_threads():
            _flush_files()
        else:
            _finalise(callers_packages)
        if sys.platform == "linux":
            libc = ctypes.CDLL(None)
            libc.fflush(ctypes.c_void_p.in_dll(libc, "stdout"))
    finally:
        os._exit(0)


def wait_for_threads() -> None:
    # Python has no public names for the first two steps of its exit. multiprocessing uses them too.
    with contextlib.suppress(BaseException):  # the wait has been cut off
        threading._shutdown()  # type: ignore[attr-defined]  # noqa: SLF001


def _run_exit_handlers() -> None:
    wait_for_threads()
    atexit._run_exitfuncs()  # noqa: SLF001


def _has_daemon_threads() -> bool:
    return len(sys._current_frames()) > 1  # noqa: SLF001


def _flush_files() -> None:
    for value in _holders_first(gc.get_objects()):
        with contextlib.suppress(Exception):
            if isinstance(value, io.IOBase) and value.writable():
                value.flush()


def _finalise(libraries: Collection[str]) -> None:
    """Garbage goes first, and files last, since the others may write to them."""
    gc.collect()
    variables = list(_variables_outside(libraries))
    objects = _holders_first([*gc.get_objects(), *(vars(owner)[name] for owner, name in variables)])
    for finalisable in sorted(objects, key=lambda value: isinstance(value, io.IOBase)):
        ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(finalisable))
    del objects
    flush_streams()
    for owner, name in reversed(variables):  # a native object ends only with its last reference
        with contextlib.suppress(AttributeError, TypeError):
            setattr(owner, name, None)
    gc.collect()
    flush_streams()


def _variables_outside(libraries: Collection[str]) -> Iterator[tuple[object, str]]:
    """The data in the other packages' modules, and in their classes."""
    for module_name, module in list(sys.modules.items()):
        if type(module) is not ModuleType or module_name.partition(".")[0] in libraries:
            continue
        classes = [value for value in vars(module).values() if issubclass(type(value), type)]
        for owner in module, *(cls for cls in classes if cls.__module__ == module_name):
            for name, value in vars(owner).items():
                is_code = issubclass(type(value), _CODE) or hasattr(type(value), "__get__")
                if not (is_code or str(name).startswith("__")):
                    yield owner, name


def _holders_first(objects: list[object]) -> list[object]:
    """Those that have a `__del__`, each before any that it holds, as a buffer before its file."""
    types = {id(cls): cls for cls in map(type, objects)}
    with_del = {key for key, cls in types.items() if hasattr(cls, "__del__")}
    finalisable = {id(value): value for value in objects if id(type(value)) in with_del}
    unvisited = set(map(id, objects))
    ordered = []
    stack = [(value, False) for value in finalisable.values()]
    while stack:
        value, has_been_searched = stack.pop()
        if has_been_searched:
            ordered.append(value)
        elif id(value) in unvisited and not issubclass(type(value), _CODE):
            unvisited.remove(id(value))
            if id(value) in finalisable:
                stack.append((value, True))
            stack += [(held, False) for held in gc.get_referents(value)]
    return ordered[::-1]


# For a template to call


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
