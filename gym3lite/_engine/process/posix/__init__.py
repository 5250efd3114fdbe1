"""Every call that needs Linux or macOS. On Windows this imports, but starts no workers."""

from gym3lite._engine.process.posix.files import (
    PipeWatcher,
    anonymous_file,
    inherited_file,
    map_file,
    open_pipe,
    read_at,
    write_at,
)
from gym3lite._engine.process.posix.lifetime import WorkerLifetime
from gym3lite._engine.process.posix.machine import (
    ORDERED_MEMORY,
    after_fork,
    allowed_cores,
    core_mover,
    descriptor_use,
    physical_memory,
    require_workers,
    yield_core,
)
from gym3lite._engine.process.posix.processes import WorkerProcess, boot_command, describe_exit

__all__ = [
    "ORDERED_MEMORY",
    "PipeWatcher",
    "WorkerLifetime",
    "WorkerProcess",
    "after_fork",
    "allowed_cores",
    "anonymous_file",
    "boot_command",
    "core_mover",
    "describe_exit",
    "descriptor_use",
    "inherited_file",
    "map_file",
    "open_pipe",
    "physical_memory",
    "read_at",
    "require_workers",
    "write_at",
    "yield_core",
]
