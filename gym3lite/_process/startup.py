"""The settings, environment and command that a supervisor or a worker starts with."""

import functools
import marshal
import os
import pickle
import sys
from collections.abc import Sequence
from importlib import machinery
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from gym3lite._process import boot, system

if TYPE_CHECKING:
    from gym3lite._process.script import ScriptSettings

THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
# Else glibc hands each freed frame back to the kernel, and the next one faults its pages in again.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}

_FILE_LOADERS = machinery.SourceFileLoader, machinery.ExtensionFileLoader


class SupervisorSettings(NamedTuple):
    """Reaches the supervisor as JSON on its command line.

    :param command: starts an interpreter, given the module to run and its argument
    :param modules: to import before the workers are forked
    :param shared: the descriptors of the `SharedFiles`
    :param inherited: other descriptors that each worker gets
    """

    command: list[str]
    modules: list[str]
    may_fork: bool
    close_timeout: float
    shared: list[int]
    inherited: list[int]
    cores: Sequence[int] = ()
    channel: int = -1
    lifeline: int = -1


class WorkerSettings(NamedTuple):
    """The supervisor fills in the last three: its id, and the descriptors of the worker's files."""

    block_index: int
    polls: bool
    core: int | None
    identity: Sequence[Any]
    outlived_signals: Sequence[int]
    supervisor_pid: int = 0
    shared: Sequence[int] = ()
    own: Sequence[int] = ()


def worker_environment(dropped: tuple[str, ...]) -> dict[str, str]:
    """:param dropped: the prefixes of variables to leave out"""
    inherited = {key: text for key, text in os.environ.items() if not key.startswith(dropped)}
    for name in system.OPENMP_PINNING:  # every worker would pin itself to the first core
        if inherited.get(name, "none").lower() not in ("false", "disabled", "none"):
            del inherited[name]
    return {**_ALLOCATOR, **dict.fromkeys(THREAD_LIMITS, "1"), **inherited}


@functools.cache
def hash_seed() -> dict[str, str]:
    """The variable that gives sets one order in all our workers, and the same in the next run."""
    chosen = os.environ.get("PYTHONHASHSEED", "")
    return {"PYTHONHASHSEED": chosen if chosen.isdecimal() else "1"}


def write_boot_file(file: system.File, script: "ScriptSettings") -> list[str]:
    """Return the command for an interpreter that inherits this file, and runs boot.py from it."""
    code = boot.__loader__.get_code(boot.__name__)  # type: ignore[union-attr]
    path = [_as_searched(str(entry)) for entry in sys.path if isinstance(entry, str | os.PathLike)]
    variable = os.environ.get("PYTHONPATH", "")
    content = marshal.dumps((code, path, variable, _module_origins(), pickle.dumps(script)))
    system.write_at(file, 0, content)
    return system.boot_command(file, len(content))


def _as_searched(entry: str) -> str:
    """Once Python has searched a relative folder, it keeps to that one even after a `chdir`."""
    finder = sys.path_importer_cache.get(entry)
    return finder.path if entry and isinstance(finder, machinery.FileFinder) else entry


def _module_origins() -> dict[str, str]:
    origins = {}
    for name, module in list(sys.modules.items()):
        if "." not in name and type(module) is ModuleType:  # a lazy module would load itself
            spec = getattr(module, "__spec__", None)
            if spec and spec.name == name and type(spec.loader) in _FILE_LOADERS:
                origins[str(name)] = str(spec.origin)
    return origins
