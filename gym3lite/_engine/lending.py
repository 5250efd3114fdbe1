"""Lend a pool's envs, one caller at a time, and rebuild those that fail.

One thread does all of it, and is the only one to wait on the workers. The others post commands to
it and get futures back. So nothing here needs a lock, and no event loop is ever blocked.
"""

import contextlib
import copy
import math
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

from gym3lite._engine import renewal
from gym3lite._engine.buffers import Layout
from gym3lite._engine.protocol import RUNNING_SLOT, Operation, Request
from gym3lite._engine.remote import RemoteTransport
from gym3lite._engine.setup import ShardSetup
from gym3lite._engine.shard import Shard
from gym3lite._engine.single_slot import SingleEnvSlot
from gym3lite._engine.slots import Successor
from gym3lite._interrupts.background import Background
from gym3lite.errors import SubprocError

_Command: TypeAlias = Callable[[], None]
_REBUILD = Operation("its constructor")
_ENDING_CHECK_SECONDS = 0.005
# An env that could not be rebuilt rests this long, or it would fail every waiter in a moment.
_REST_SECONDS = 1.0


# In the worker


def call_env(shard: Shard, index: int, name: str, args: tuple[Any, ...], kwargs: Any) -> object:
    shard.status[RUNNING_SLOT] = index
    slot = shard.slot(index)
    assert isinstance(slot, SingleEnvSlot)
    if name in ("reset", "step"):
        *result, info = getattr(slot.adapter, name)(*args)
        return ((*result, info or {}),)
    attribute: Any = slot.adapter.method(name)
    return (attribute(*args, **kwargs) if callable(attribute) else attribute,)


def _rebuild(shard: Shard, index: int, recipe: object, seed: int | None) -> None:
    shard.status[RUNNING_SLOT] = index
    slot = shard.slot(index)
    renewal.close_and_log(slot)
    shard.hand_over(slot, Successor(0, recipe, seed, None)).start(seed, after_loss=False)


# In the caller


@dataclass(eq=False)
class _Env:
    """One of the pool's envs.

    :param calls: those under way, each with its future
    :param rests_until: a `perf_counter` time, if its last rebuild failed
    """

    slot: int
    shard: int
    holder: "Ticket | None" = None
    calls: dict[Request, Future[Any]] = field(default_factory=dict)
    needs_rebuild: bool = False
    rests_until: float = 0
    resets: int = 0


@dataclass(eq=False)
class Ticket:
    """One lease. `error` is why it has lost its env."""

    granted: Future[tuple[int, int]] = field(default_factory=Future)  # its slot and its shard
    env: _Env | None = None
    error: BaseException | None = None


class Lender:
    """Its public methods are for any thread, and return at once."""

    def __init__(self, transport: RemoteTransport[Any], setup: ShardSetup, layout: Layout) -> None:
        self._transport = transport
        self._setup = setup
        self._layout = layout
        self._by_shard = [
            [_Env(slot, shard) for slot in slots]
            for shard, slots in enumerate(transport.row_map.shard_slots)
        ]
        self._free = dict.fromkeys(transport.row_map.by_slot(self._by_shard))  # oldest first
        self._waiting: dict[Ticket, None] = {}
        self._owners: dict[Request, _Env] = {}
        self._ending: set[int] = set()  # shards whose workers are on their way out
        self._starting: set[int] = set()
        self._commands: queue.SimpleQueue[tuple[_Command, Future[Any] | None]] = queue.SimpleQueue()
        self._doorbell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._failure: BaseException | None = None
        transport.keep_by(self)
        self._background = Background(1)
        self._background.submit(self._serve)

    def acquire(self, ticket: Ticket) -> None:
        self._post(partial(self._waiting.__setitem__, ticket, None), ticket.granted)

    def release(self, ticket: Ticket, *, needs_rebuild: bool = False) -> None:
        self._post(partial(self._release, ticket, needs_rebuild=needs_rebuild))

    def call(self, ticket: Ticket, request: Request) -> Future[Any]:
        future: Future[Any] = Future()
        self._post(partial(self._call, ticket, request, future), future)
        return future

    def stop(self) -> None:
        """Call this once the transport has begun to close."""
        self._post(lambda: None)
        self._background.stop(patience=5.0)

    def _post(self, command: _Command, future: Future[Any] | None = None) -> None:
        self._commands.put((command, future))
        self._doorbell.put(None)
        self._transport.wake()
        if self._failure:  # the thread may be gone
            self._fail_commands(self._failure)

    def _fail_commands(self, error: BaseException) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                _fail(self._commands.get_nowait()[1], error)

    # The rest runs in our thread.

    def _serve(self) -> None:
        transport = self._transport
        try:
            while True:
                if not self._owners and self._commands.empty():
                    with contextlib.suppress(queue.Empty):
                        self._doorbell.get(timeout=self._seconds_to_sleep())
                with transport.lock:
                    self._work()
        except BaseException as error:
            self._failure = error = copy.copy(error)  # with no traceback to hold the batch
            self._fail_commands(error)
            for ticket in self._waiting:
                _fail(ticket.granted, error)
            for env in self._owners.values():
                for future in env.calls.values():
                    _fail(future, error)

    def _seconds_to_sleep(self) -> float | None:
        if self._ending:
            return _ENDING_CHECK_SECONDS
        return _REST_SECONDS if self._waiting and self._free else None

    def _work(self) -> None:
        transport = self._transport
        while not self._doorbell.empty():
            self._doorbell.get()
        if not self._owners:  # find the workers that have died while we slept
            transport.take_replies(lambda: True, 0)
        while not self._commands.empty():
            self._commands.get()[0]()
        self._ending = {shard for shard in self._ending if not transport.has_ended(shard)}
        while self._waiting and (env := self._choose_env()):
            self._grant(next(iter(self._waiting)), env)
        if self._owners:
            seconds = self._seconds_to_sleep() or math.inf
            transport.take_replies(lambda: not self._commands.empty(), seconds)

    def _choose_env(self) -> _Env | None:
        unbuilt = []
        for env in self._free:
            is_busy = env.calls or env.shard in self._ending or env.shard in self._starting
            if not (is_busy or self._has_abandoned_call(env.shard)):
                if not env.needs_rebuild:
                    return env
                unbuilt.append(env)
        if not unbuilt:
            return None
        env = min(unbuilt, key=lambda env: env.rests_until)
        has_other_hope = any(not other.rests_until for envs in self._by_shard for other in envs)
        return None if has_other_hope and time.perf_counter() < env.rests_until else env

    def _has_abandoned_call(self, shard: int) -> bool:
        """A rebuild is none: if it ended with its waiter, impatient ones would never get an env."""
        unheld = (env for env in self._by_shard[shard] if not env.holder)
        return not all(_is_rebuild(request) for env in unheld for request in env.calls)

    def _grant(self, ticket: Ticket, env: _Env) -> None:
        del self._free[env]
        env.holder = ticket
        ticket.env = env
        if not env.needs_rebuild:
            _succeed(ticket.granted, (env.slot, env.shard))
        elif self._transport.links[env.shard].is_down:
            self._start_worker(env, ticket)
        else:
            recipe = self._setup.blueprint.recipes[env.slot]
            seed = self._setup.next_seed(env.slot)
            rebuild = partial(_rebuild, index=env.slot, recipe=recipe, seed=seed)
            self._send(env, self._transport.call(env.shard, _REBUILD, rebuild), ticket.granted)
        del self._waiting[ticket]

    def _start_worker(self, env: _Env, ticket: Ticket) -> None:
        try:
            self._transport.reconnect(env.shard)
        except OSError as error:
            env.rests_until = time.perf_counter() + _REST_SECONDS
            self._take_back(env, error)
            return
        self._starting.add(env.shard)
        for request in self._setup.start_afresh(env.shard, self._layout):
            self._send(env, request, ticket.granted)

    def _call(self, ticket: Ticket, request: Request, future: Future[Any]) -> None:
        if ticket.env:
            if request.operation.name == "reset()":
                ticket.env.resets += 1
            self._send(ticket.env, request, future)
        else:
            _fail(future, ticket.error or RuntimeError("the lease has ended"))

    def _send(self, env: _Env, request: Request, future: Future[Any]) -> None:
        env.calls[request] = future
        self._owners[request] = env
        request.env_calls = len(self._by_shard[env.shard])  # so `close` does not wait for it
        request.on_reply = partial(self._note_reply, request)
        if not self._transport.links[env.shard].is_down:  # else the news of that is next in line
            self._transport.submit([request])

    def _note_reply(self, request: Request, reply: bytes) -> None:
        request.reply = reply
        self.on_answer(request)

    def on_answer(self, request: Request) -> None:
        request.on_reply = None
        self._commands.put((partial(self._finish, request), None))

    def on_loss(self, shard: int, error: SubprocError) -> None:
        self._commands.put((partial(self._lose, shard, error), None))

    def _finish(self, request: Request) -> None:
        env = self._owners.pop(request, None)
        if env is None:  # its worker has been taken down since
            return
        future = env.calls.pop(request)
        is_rebuild = _is_rebuild(request)
        try:
            result = self._transport.result(request)
        except Exception as error:
            if is_rebuild:
                env.rests_until = time.perf_counter() + _REST_SECONDS
            _fail(future, error)
            self._take_back(env, error)
            if request.operation.is_setup:
                self._take_down(env.shard, error)
            self._end_if_abandoned(env.shard)
            return
        if not is_rebuild:
            _succeed(future, result[0])
        elif not env.calls:
            self._starting.discard(env.shard)
            for built in self._by_shard[env.shard] if request.operation.is_setup else [env]:
                built.needs_rebuild = False
                built.rests_until = 0
            _succeed(future, (env.slot, env.shard))

    def _release(self, ticket: Ticket, *, needs_rebuild: bool) -> None:
        self._waiting.pop(ticket, None)
        if not (env := ticket.env):
            return
        ended = RuntimeError("the lease ended during this call")
        self._take_back(env, ended if needs_rebuild or env.calls else None)
        most = self._setup.blueprint.placement.recycle_after
        if most and env.resets >= most:
            self._take_down(env.shard, ended)
        else:
            self._end_if_abandoned(env.shard)

    def _take_back(self, env: _Env, error: BaseException | None) -> None:
        """:param error: why it must be rebuilt, if it must"""
        if ticket := env.holder:
            ticket.env = env.holder = None
            ticket.error = error
            self._free[env] = None
        if error:
            env.needs_rebuild = True
            for future in (*env.calls.values(), ticket.granted if ticket else None):
                _fail(future, error)

    def _end_if_abandoned(self, shard: int) -> None:
        """A call that nobody wants may never return. Other leases in its worker come first."""
        is_held = any(env.holder for env in self._by_shard[shard])
        if not is_held and self._has_abandoned_call(shard):
            self._take_down(shard, RuntimeError("a call was abandoned"))

    def _take_down(self, shard: int, error: BaseException) -> None:
        self._transport.take_down(shard)
        self._lose(shard, error)

    def _lose(self, shard: int, error: BaseException) -> None:
        self._ending.add(shard)
        self._starting.discard(shard)
        for env in self._by_shard[shard]:
            if any(map(_is_rebuild, env.calls)):
                env.rests_until = time.perf_counter() + _REST_SECONDS
            self._take_back(env, error)
            env.resets = 0
            while env.calls:
                del self._owners[env.calls.popitem()[0]]


def _is_rebuild(request: Request) -> bool:
    return request.operation.is_setup or request.operation is _REBUILD


def _succeed(future: Future[Any], result: object) -> None:
    with contextlib.suppress(InvalidStateError):  # it has been cancelled, or has failed
        future.set_result(result)


def _fail(future: Future[Any] | None, error: BaseException) -> None:
    if future:
        with contextlib.suppress(InvalidStateError):
            future.set_exception(copy.copy(error))
