"""Let an env use `multiprocessing` as it could in a child that `multiprocessing` had started."""

import contextvars
import gc
import multiprocessing
import os
import pickle
import sys
import uuid
import weakref
from collections.abc import Callable, Sequence
from functools import partial, wraps
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from gym3lite._engine import pickling
from gym3lite._engine.import_hooks import when_imported
from gym3lite._process import system

_TRACKER = "multiprocessing.resource_tracker"


class MultiprocessingSettings(NamedTuple):
    """What a child of `multiprocessing` would inherit.

    :param tracker: the pipe to the process that removes the caller's shared memory at its end
    """

    authkey: bytes
    tracker: int | None
    forks: bool


def describe(*, is_local: bool) -> MultiprocessingSettings:
    tracker = _running_tracker() if is_local else None
    forks = is_local and multiprocessing.get_start_method(allow_none=True) == "fork"
    return MultiprocessingSettings(bytes(multiprocessing.current_process().authkey), tracker, forks)


def _running_tracker() -> int | None:
    """Without one, a worker starts its own when it needs it."""
    # Private names, because the module's `getfd` would start a tracker that nobody needs.
    tracker = getattr(sys.modules.get(_TRACKER), "_resource_tracker", None)
    return getattr(tracker, "_fd", None)


def _use_tracker(descriptor: int, module: ModuleType) -> None:
    module._resource_tracker._fd = descriptor  # noqa: SLF001 (nothing public sets it)


def _make_fork_the_default() -> None:
    """It was Linux's default until Python 3.14."""
    if multiprocessing.get_all_start_methods()[0] != "fork":  # the first is the default
        # Private names, because after `set_start_method` an env could not set another method.
        context: Any = multiprocessing.context
        context._default_context._default_context = multiprocessing.get_context("fork")  # noqa: SLF001


def apply(settings: MultiprocessingSettings) -> None:
    multiprocessing.current_process().authkey = settings.authkey
    if settings.tracker is not None:  # an env's own children then use it too
        when_imported(_TRACKER, partial(_use_tracker, settings.tracker))
    if settings.forks:
        _make_fork_the_default()
    multiprocessing.current_process().name = "Template"  # a script may ask if it is MainProcess
    protect_shared_memory()
    _install_reducer()
    system.before_fork(_give_tokens_to_all)


def protect_shared_memory() -> None:
    if sys.platform != "win32":  # which removes a block with its last user
        when_imported("multiprocessing.shared_memory", _leave_attached_blocks_alone)


class Identity(NamedTuple):
    """What `multiprocessing` tells a worker about itself and its parent."""

    name: str
    numbers: Sequence[int]
    parent_name: str
    parent_pid: int


def new_identity(name: str, *, forks: bool) -> Identity:
    """In the caller. With no name, it is that of the next child that `multiprocessing` starts."""
    process: Any = multiprocessing.get_context("fork" if forks else "spawn").Process(name=name)  # type: ignore[attr-defined]
    parent = multiprocessing.current_process()
    return Identity(process.name, process._identity, parent.name, os.getpid())  # noqa: SLF001


def run_as_child(main: Callable[[], None], identity: Identity) -> int:
    """Run `main` as `multiprocessing` runs a child's, and return the exit code.

    That also readies inherited queues, locks and proxies. Its own way to start a process would
    wait for the child, and refuses a daemon's, so this does what its launchers do after the fork.
    """

    def target() -> None:
        vars(sys)["__stdin__"] = sys.stdin  # it has closed the first
        main()

    process: Any = BaseProcess(target=target, name=identity.name, daemon=False)
    vars(process).update(
        _start_method=None,
        _identity=tuple(identity.numbers),
        _parent_name=identity.parent_name,
        _parent_pid=identity.parent_pid,
    )
    return int(process._bootstrap())  # noqa: SLF001


def _leave_attached_blocks_alone(shared_memory: ModuleType) -> None:
    """Else a block is removed when a process ends that has only attached to it."""
    block = shared_memory.SharedMemory
    tracker = shared_memory.resource_tracker
    initialize = block.__init__
    register = tracker.register
    unregister = tracker.unregister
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
    tracker.register = register_unless_attached
    tracker.unregister = unregister_unless_attached


# Let an env pass the script's functions and classes to processes of its own.
#
# `multiprocessing` would send their names, but a worker has only copies of them, and no script to
# look them up in. Running the script again, as a spawned process does, needs a `__main__` guard.

_NAMESPACE = "__gym3lite_namespace__"

# A token names an object in all the processes that have it: its forks, and those that got a copy.
_tokens: "weakref.WeakKeyDictionary[object, str]" = weakref.WeakKeyDictionary()
_objects: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_copies: list[object] = []  # keeps them alive
_namespaces: dict[str, dict[str, Any]] = {}


def _install_reducer() -> None:
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign]


def _give_tokens_to_all() -> None:
    """A fork then recognises its own objects, and uses them with the globals that it has set."""
    for value in gc.get_objects():
        if _is_top_level(value):
            _token(value)


def _is_from_script(value: object) -> bool:
    return issubclass(type(value), type | FunctionType) and value.__module__ == "__main__"


def _is_top_level(value: Any) -> bool:
    return _is_from_script(value) and "<" not in value.__qualname__


def _in_own_script(name: str) -> Any:
    return getattr(sys.modules["__main__"], name, None)


def _token(value: object) -> str:
    if value not in _tokens:
        _remember(value, uuid.uuid4().hex)
    return _tokens[value]


def _remember(value: object, token: str) -> None:
    _tokens[value] = token
    _objects[token] = value


def _reduce(pickler: object, value: Any) -> Any:
    if not _is_from_script(value) or _in_own_script(value.__qualname__) is value:
        return NotImplemented
    if not _is_top_level(value):  # a lambda or a closure, whose cells may have changed
        return pickle.loads, (pickling.dumps(value),)
    namespace = getattr(value, "__globals__", {}).setdefault(_NAMESPACE, uuid.uuid4().hex)
    return _load, (_token(value), value.__qualname__, namespace, pickling.dumps(value))


def _load(token: str, name: str, namespace: str, pickled: bytes) -> Any:
    known = _objects.get(token, _in_own_script(name))
    if _is_from_script(known):
        return known
    _install_reducer()  # a result may be of the script's classes
    value = pickle.loads(pickled)
    _copies.append(value)
    _remember(value, token)
    if isinstance(value, FunctionType):  # a Pool's task needs the globals that its initializer set
        first_globals = _namespaces.setdefault(namespace, value.__globals__)
        value.__globals__.update(first_globals)
    return value
