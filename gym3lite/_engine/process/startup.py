"""What a new interpreter is started with, so that it is like the caller's."""

import io
import json
import marshal
import os
import sys
from importlib import machinery
from types import ModuleType
from typing import NamedTuple

from gym3lite._engine.process import boot, posix

THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_MPI_PREFIXES = ("OMPI_", "PMI_", "PMIX_", "HYDRA_", "HYDI_", "MPIR_", "MPI_LOCAL", "PRTE_")
# Else glibc hands each freed frame back to the kernel, and the next one faults its pages in again.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}

_FILE_LOADERS = machinery.SourceFileLoader, machinery.ExtensionFileLoader


class WorkerSettings(NamedTuple):
    """Reaches the worker as JSON."""

    block_index: int
    caller_pid: int
    ordered_memory: bool
    polls: bool
    core: int | None
    descriptors: tuple[int, ...] = ()

    def to_json(self) -> str:
        return json.dumps(self._asdict())


def worker_environment() -> dict[str, str]:
    # With MPI's variables, a child that imports mpi4py would take itself for one of the ranks.
    inherited = {key: text for key, text in os.environ.items() if not key.startswith(_MPI_PREFIXES)}
    return {**_ALLOCATOR, **dict.fromkeys(THREAD_LIMITS, "1"), **inherited}


def write_boot_file(file: io.FileIO) -> list[str]:
    """Return the command for an interpreter that inherits this file, and runs boot.py from it."""
    code = boot.__loader__.get_code(boot.__name__)  # type: ignore[union-attr]
    path = [str(entry) for entry in sys.path if isinstance(entry, str | os.PathLike)]
    content = marshal.dumps((code, path, list(map(str, sys.argv)), _module_origins()))
    posix.write_at(file, 0, content)
    return posix.boot_command(file, len(content))


def _module_origins() -> dict[str, str]:
    origins = {}
    for name, module in list(sys.modules.items()):
        if "." not in name and type(module) is ModuleType:  # a lazy module would load itself
            spec = getattr(module, "__spec__", None)
            if spec and spec.name == name and type(spec.loader) in _FILE_LOADERS:
                origins[str(name)] = str(spec.origin)
    return origins
