"""Every call that needs Linux or macOS. On Windows this imports, but starts no workers."""

from gym3lite._engine.process.posix.channel import Channel
from gym3lite._engine.process.posix.files import (
    PipeWatcher,
    anonymous_file,
    free_start,
    inherited_file,
    is_callers_terminal,
    map_file,
    only_append,
    open_pipe,
    read_at,
    size_of,
    write_at,
)
from gym3lite._engine.process.posix.forking import CAN_FORK, is_safe_to_fork
from gym3lite._engine.process.posix.lifeline import Lifeline
from gym3lite._engine.process.posix.lifetime import WorkerLifetime, reserve_last_act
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
from gym3lite._engine.process.posix.private_maps import FileAddress, address_of, map_privately
from gym3lite._engine.process.posix.processes import (
    ChildProcess,
    Children,
    ask_for_stack,
    boot_command,
    describe_exit,
    exit_at_once,
    kill,
    kill_group,
    parent_pid,
    terminate,
)

__all__ = [
    "CAN_FORK",
    "ORDERED_MEMORY",
    "Channel",
    "ChildProcess",
    "Children",
    "FileAddress",
    "Lifeline",
    "PipeWatcher",
    "WorkerLifetime",
    "address_of",
    "after_fork",
    "allowed_cores",
    "anonymous_file",
    "ask_for_stack",
    "boot_command",
    "core_mover",
    "describe_exit",
    "descriptor_use",
    "exit_at_once",
    "free_start",
    "inherited_file",
    "is_callers_terminal",
    "is_safe_to_fork",
    "kill",
    "kill_group",
    "map_file",
    "map_privately",
    "only_append",
    "open_pipe",
    "parent_pid",
    "physical_memory",
    "read_at",
    "require_workers",
    "reserve_last_act",
    "size_of",
    "terminate",
    "write_at",
    "yield_core",
]
