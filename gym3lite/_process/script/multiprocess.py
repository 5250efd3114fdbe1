"""Let an env use `multiprocessing` as it could in a child that `multiprocessing` had started."""

import contextvars
import multiprocessing
import sys
from functools import wraps
from types import ModuleType
from typing import Any, NamedTuple

from gym3lite._engine.import_hooks import when_imported
from gym3lite._process.script import script_objects

_TRACKER = "multiprocessing.resource_tracker"


class MultiprocessingSettings(NamedTuple):
    """:param tracker: the pipe to the process that removes the caller's shared memory at its end"""

    authkey: bytes
    tracker: int | None
    forks: bool


def describe(*, is_local: bool) -> MultiprocessingSettings:
    module = sys.modules.get(_TRACKER) if is_local else None
    tracker = module._resource_tracker._fd if module else None
    forks = is_local and multiprocessing.get_start_method(allow_none=True) == "fork"
    return MultiprocessingSettings(bytes(multiprocessing.current_process().authkey), tracker, forks)


def apply(settings: MultiprocessingSettings) -> None:
    multiprocessing.current_process().authkey = settings.authkey
    if settings.tracker is not None:  # an env's own children then use it too
        when_imported(_TRACKER, lambda it: setattr(it._resource_tracker, "_fd", settings.tracker))
    if settings.forks:  # Linux's default until Python 3.14. An env may still set another method.
        context: Any = multiprocessing.context
        context._default_context._default_context = multiprocessing.get_context("fork")
    if sys.platform != "win32":  # which removes a block with its last user
        when_imported("multiprocessing.shared_memory", _leave_attached_blocks_alone)
    script_objects.teach_multiprocessing()
    script_objects.name_objects_before_forks()


def _leave_attached_blocks_alone(shared_memory: ModuleType) -> None:
    """Else a block is removed when a process ends that has only attached to it."""
    block, tracker = shared_memory.SharedMemory, shared_memory.resource_tracker
    initialize, register, unregister = block.__init__, tracker.register, tracker.unregister
    is_attaching = contextvars.ContextVar("is_attaching", default=False)
    created: set[str] = set()
    attached: set[str] = set()

    @wraps(initialize)
    def noting_initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        creates = args[1] if len(args) > 1 else kwargs.get("create")
        token = is_attaching.set(not creates)
        try:
            initialize(self, *args, **kwargs)
        finally:
            is_attaching.reset(token)

    def register_unless_attached(name: str, rtype: str) -> None:
        if not is_attaching.get():
            attached.discard(name)
            created.add(name)
            register(name, rtype)
        elif name not in created:
            attached.add(name)

    def unregister_unless_attached(name: str, rtype: str) -> None:
        if name not in attached:
            created.discard(name)
            unregister(name, rtype)

    block.__init__ = noting_initialize
    tracker.register, tracker.unregister = register_unless_attached, unregister_unless_attached
