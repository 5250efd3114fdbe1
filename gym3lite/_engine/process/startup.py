"""What a worker is started with."""

import json
import os
from typing import NamedTuple

# The caller's `sys.path` comes first, because gym3lite itself may be found only there.
BOOT_CODE = (
    "import json, sys; settings = json.loads(sys.argv.pop()); sys.path[:] = settings['path']; "
    "from gym3lite._engine.process.worker import main; main(settings)"
)

THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_MPI_PREFIXES = ("OMPI_", "PMI_", "PMIX_", "HYDRA_", "HYDI_", "MPIR_", "MPI_LOCAL", "PRTE_")
# Else glibc hands each freed frame back to the kernel, and the next one faults its pages in again.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}


class WorkerSettings(NamedTuple):
    """Reaches the worker as JSON on its command line."""

    block_index: int
    caller_pid: int
    path: list[str]
    ordered_memory: bool
    polls: bool
    core: int | None
    descriptors: tuple[int, ...] = ()

    def to_json(self) -> str:
        return json.dumps(self._asdict())


def worker_environment() -> dict[str, str]:
    # With MPI's variables, a child that imports mpi4py would take itself for one of the ranks.
    inherited = {key: text for key, text in os.environ.items() if not key.startswith(_MPI_PREFIXES)}
    one_thread = {} if inherited.keys() & THREAD_LIMITS else dict.fromkeys(THREAD_LIMITS, "1")
    return {**_ALLOCATOR, **one_thread, **inherited}
