"""Shards as Ray actors, for more than one machine."""

import contextlib
import math
import os
import time
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from gym3lite._engine import limits, protocol, serving
from gym3lite._engine.blame import Death, LastWords
from gym3lite._engine.buffers import Buffers, Layout, Numbers, RowMap
from gym3lite._engine.failure_reports import describe_failure
from gym3lite._engine.protocol import IMPORTING, WHOLE_SHARD, Failure, Operation, Request
from gym3lite._engine.ray_placement import Installs, NodeChooser, StartLimit, needs
from gym3lite._engine.remote import (
    HEALTH_CHECK_SECONDS,
    Link,
    RemoteOptions,
    RemoteTransport,
)
from gym3lite._engine.shard import Shard
from gym3lite._interrupts import HeldInterrupts
from gym3lite._process import script
from gym3lite._process.startup import hash_seed
from gym3lite.util import require

_PLACEMENT_SECONDS = 60
_PLACEMENT_ATTEMPTS = 3
_POOL_SLEEP_SECONDS = 0.005
_LEAST_BYTES_PER_ACTOR = 64 << 20  # an interpreter with Ray and numpy


def _private_buffers(layout: Layout) -> Buffers:
    return Buffers(layout, None, lambda leaf: True)


class ShardActor:
    """A shard, as Ray runs it."""

    def __init__(self, settings: script.ScriptSettings, variables: dict[str, str]) -> None:
        os.environ.update(variables)  # Ray has set these, but then its own CUDA_VISIBLE_DEVICES
        self._output: deque[bytes] = deque()
        settings.apply(self._output.append)
        self._shard = Shard([WHOLE_SHARD, 0], _private_buffers)

    def note_neighbours(self, envs_by_node: dict[str | None, int]) -> None:
        """:param envs_by_node: how many envs the batch's other actors have on each node"""
        self._shard.slots_nearby = envs_by_node.get(self.node(), 0)

    def serve(self, code: int, slot: int, payload: bytes) -> tuple[int, bytes, list[bytes]]:
        """The reply, and what has been logged since the last one."""
        return *serving.serve(self._shard, code, slot, payload), self._take_output()

    def _take_output(self) -> list[bytes]:
        return [self._output.popleft() for _ in range(len(self._output))]

    def node(self) -> str:
        """Answers as soon as Ray has placed the actor."""
        return str(require("ray", extra="ray").get_runtime_context().get_node_id())

    def ping(self) -> tuple[None, list[bytes]]:
        """Answers when the calls before it are done."""
        return None, []

    def close_next(self) -> tuple[Failure | None, list[bytes]]:
        failure = None
        if self._shard.slots:
            slot = self._shard.slots.pop(0)
            try:
                slot.close()
            except Exception as error:
                failure = describe_failure(error, slot.index)
        return failure, self._take_output()


class RayLink(Link):
    """Places one actor, and keeps the reference to each of its open calls."""

    def __init__(
        self,
        ray: ModuleType,
        chooser: NodeChooser,
        installs: Installs,
        options: dict[str, Any],
        size: int,
        arguments: tuple[object, ...],
        suspect_node: str | None,
    ) -> None:
        super().__init__()
        self._arguments = arguments
        self._delivered = 0
        self._ray = ray
        self._options = options
        self.size = size
        self._death: Death | None = None
        self._chooser = chooser
        self._installs = installs
        self.is_placed = False
        self._failed_nodes: list[str | None] = []
        self.ready: set[object] = set()
        # The calls that close it: a ping that answers when it is free, and then one for each env.
        self.closing: deque[object] = deque()
        self._closing_since = self._call_timeout = 0.0
        self._close_failures: list[tuple[Operation, Failure]] = []
        self._neighbours: dict[str | None, int] | None = None
        self._place(suspect_node)

    def _place(self, suspect_node: str | None = None) -> None:
        self.is_lost = False
        self._references: dict[int, object] = {}
        self.claim = self._chooser.choose(self._failed_nodes, suspect_node)
        options = {**self._options, **self._chooser.scheduling(self.claim)}
        self._actor = self._ray.remote(ShardActor).options(**options).remote(*self._arguments)
        self.arrival = self._actor.node.remote()
        possible_nodes = partial(self._chooser.possible_nodes, self.claim)
        self._limit = StartLimit(_PLACEMENT_SECONDS, self._installs, possible_nodes)
        if self._neighbours is not None:
            self.note_neighbours(self._neighbours)

    def note_neighbours(self, envs_by_node: dict[str | None, int]) -> None:
        """Tell the actor how many other envs each node has, for its memory check."""
        self._neighbours = envs_by_node
        self._actor.note_neighbours.remote(envs_by_node)

    def _follow_placement(self) -> None:
        """Note where the actor has started, or place it again, or give up on it."""
        if self.is_placed or self._death or not self._ray.is_initialized():
            return
        with HeldInterrupts():
            if not self._ray.wait([self.arrival], timeout=0)[0]:
                if reason := self._limit.reason_to_give_up(self._options):
                    self._death = Death(reason)
                return
            try:
                self.claim.node = self._ray.get(self.arrival)
                self.is_placed = True
            except self._ray.exceptions.RayError as error:
                self._failed_nodes.append(self.claim.node)
                if len(self._failed_nodes) == _PLACEMENT_ATTEMPTS:
                    self._death = _loss(error)
                else:  # its node may have died before Ray noticed
                    self.destroy()
                    self._place()

    def flush(self) -> None:
        for request in self.open:
            if request.number not in self._references:
                with HeldInterrupts():  # Ray would run a call that is sent again twice
                    reference = self._actor.serve.remote(
                        request.code, request.slot, request.payload
                    )
                    self._references[request.number] = reference

    def awaited(self) -> object:
        self.flush()
        return self._references[self.open[0].number]

    def reply(self, request: Request) -> tuple[int, bytes] | None:
        self._follow_placement()
        self._references.pop(request.number - 1, None)
        reference = self._references.get(request.number)
        if self._death or not self.is_placed or reference not in self.ready:
            return None
        try:
            with HeldInterrupts():
                code, payload, output = self._ray.get(reference)
                if self._delivered < request.number:  # a reply may be read twice
                    self._delivered = request.number
                    for message in output:
                        script.deliver(message)
        except self._ray.exceptions.RayError as error:
            self._death = _loss(error)
            return None
        return code, payload

    def status(self) -> tuple[int, int]:
        if not self.open:
            return WHOLE_SHARD, 0
        is_starting = self.open[0].operation.is_setup and not self.answered
        return IMPORTING if is_starting else self.open[0].slot, 0

    def calls_unseen(self) -> int:
        return self.open[0].env_calls or (self.size if self.open[0].slot == WHOLE_SHARD else 1)

    def is_stuck(self, allowed_seconds: float) -> bool:
        # `timeout` is for envs. The wait for the actor has a limit of its own.
        return self.is_placed and super().is_stuck(allowed_seconds)

    def death(self) -> Death | None:
        self._follow_placement()
        return self._death

    def ask_to_close(self, call_timeout: float) -> None:
        self._call_timeout = max(call_timeout, protocol.STUCK_AFTER)
        self._closing_since = time.perf_counter()
        self.closing.append(self._actor.ping.remote())
        self.closing.extend(self._actor.close_next.remote() for _ in range(self.size))

    def is_closing(self, close_timeout: float) -> bool:
        """Whether it has envs left to close, and time for them. A lost actor has neither."""
        while self.closing and self._ray.wait([self.closing[0]], timeout=0)[0]:
            try:
                failure, output = self._ray.get(self.closing[0])
            except self._ray.exceptions.RayError as error:
                self._death = _loss(error)
                return False
            self.closing.popleft()
            if failure:
                self._close_failures.append((protocol.CLOSE, failure))
            for message in output:
                script.deliver(message)
            self._closing_since = time.perf_counter()
        allowed = self._call_timeout if len(self.closing) > self.size else close_timeout
        return bool(self.closing) and time.perf_counter() < self._closing_since + allowed

    def last_words(self, slots: Numbers) -> LastWords:
        failures = []
        has_finished_its_calls = len(self.closing) <= self.size
        for request in self.open if has_finished_its_calls else ():
            with contextlib.suppress(KeyError, self._ray.exceptions.RayError):
                code, payload, _ = self._ray.get(self._references[request.number])
                if failure := protocol.failure_in(code, payload):
                    failures.append((request.operation, failure))
        first_unclosed = None
        if self.closing:
            first_unclosed = slots[-len(self.closing)] if has_finished_its_calls else WHOLE_SHARD
        failures += self._close_failures
        return LastWords(failures, {}, first_unclosed, death=self._death)

    def destroy(self) -> None:
        self.is_lost = True
        self.claim.is_held = False
        with contextlib.suppress(Exception):  # the cluster may be gone
            self._ray.kill(self._actor)


class RayTransport(RemoteTransport[RayLink]):
    """Runs shards on the cluster that this program is connected to. No memory is shared."""

    def __init__(
        self, row_map: RowMap, options: RemoteOptions, ray_options: dict[str, Any] | None
    ) -> None:
        super().__init__(row_map, options)
        self._ray = _connected_ray()
        # With no CPU reserved, an env that needs a process to itself never waits for a free one.
        self._ray_options = {"num_cpus": 0, **(ray_options or {})}
        self._ray_options["max_restarts"] = 0  # Ray's own restart would lose the envs silently
        self._chooser = NodeChooser(self._ray, self._ray_options)
        self._installs: Installs
        self._closing = False
        try:
            self.regroup(row_map.shard_slots)
        except BaseException:
            for link in self.links if self._ray.is_initialized() else ():
                link.destroy()
            raise

    @staticmethod
    def capacity(options: dict[str, Any] | None) -> int:
        """How many actors the cluster has room for, with a core for each."""
        totals = _connected_ray().cluster_resources()
        per_actor = {"CPU": 1, **needs(options or {})}
        return max(1, min(int(totals.get(name, 0) / amount) for name, amount in per_actor.items()))

    def _make_room(self, workers: int) -> None:
        self._chooser.check_room(workers)
        available = self._ray.cluster_resources().get("memory", math.inf)
        if workers * _LEAST_BYTES_PER_ACTOR > available:
            raise MemoryError(
                f"{workers} Ray actors would need more than the cluster's "
                f"{available / 2**30:,.1f} GiB of memory{limits.FEWER_WORKERS}"
            )

    def regroup(self, shard_slots: list[Numbers]) -> None:
        old = set(self.links)
        super().regroup(shard_slots)
        for link, slots in zip(self.links, shard_slots, strict=True):
            link.size = len(slots)
        self._wait_for_actors()  # only then is it certain which of them share a node
        self._note_neighbours([link for link in self.links if link not in old])

    def _wait_for_actors(self) -> None:
        """Wait until all have started, or one never will. The next `wait` reports that."""
        while not any(link.death() for link in self.links):
            arrivals = [link.arrival for link in self.links if not link.is_placed]
            if not arrivals:
                return
            self._check_connected()
            with HeldInterrupts():
                self._ray.wait(arrivals, num_returns=len(arrivals), timeout=HEALTH_CHECK_SECONDS)

    def _note_neighbours(self, new: list[RayLink]) -> None:
        envs: Counter[str | None] = Counter()
        for link in {*self.links, *new}:
            if link.claim.is_held:
                envs[link.claim.node] += link.size
        for link in new:
            link.note_neighbours({**envs, link.claim.node: envs[link.claim.node] - link.size})

    def _connect(self, shard: int) -> RayLink:
        options = self._ray_options
        variables = self._options.variables(shard)
        runtime_env = dict(options.get("runtime_env") or {})
        merged = {**hash_seed(), **(runtime_env.get("env_vars") or {}), **variables}
        options = {**options, "runtime_env": {**runtime_env, "env_vars": merged}}
        size = len(self.row_map.shard_slots[shard])
        arguments = self._options.script, variables
        is_replacement = self.restarter or self.keeper
        lost_on = self.links[shard].claim.node if is_replacement else None
        if all(link.is_placed for link in self.links):  # what earlier probes found may be stale
            self._installs = Installs(self._ray, self._ray_options.get("runtime_env"))
        link = RayLink(self._ray, self._chooser, self._installs, options, size, arguments, lost_on)
        if is_replacement:
            self._note_neighbours([link])
        return link

    def _take_failure(self, request: Request, failure: Failure) -> None:
        is_full = request.operation.is_setup and isinstance(failure.refusal, MemoryError)
        if is_full and not self.keeper:
            node = self.links[request.shard].claim.node
            # A replacement's result is never asked for, so this cannot wait until then.
            self.fail(MemoryError(f"on Ray node {node}: {failure.refusal}"))
        super()._take_failure(request, failure)

    def allocate(self, layout: Layout) -> Buffers:
        return _private_buffers(layout)

    def _check_connected(self) -> None:
        """After a shutdown, a call into Ray would start a new cluster."""
        if not self._ray.is_initialized():
            self.fail(RuntimeError("Ray was shut down while this env was in use"))

    def _pause(
        self, link: RayLink | None, seconds: float, enough: Callable[[], bool] | None
    ) -> None:
        if enough:  # Ray's wait cannot be woken
            seconds = min(seconds, _POOL_SLEEP_SECONDS)
        self._check_connected()
        busy = {other.awaited(): other for other in self.links if other.open}
        with HeldInterrupts():
            ready, _ = self._ray.wait(list(busy), timeout=seconds)
            if ready and len(busy) > 1 and link is None:  # else the first in the list always wins
                ready, _ = self._ray.wait(list(busy), num_returns=len(busy), timeout=0)
        for reference in ready:
            busy[reference].ready = {reference}

    def begin_close(self) -> None:
        super().begin_close()
        with self.lock:
            if not self._closing and self._ray.is_initialized():
                self._closing = True
                for link in self.links:
                    link.ask_to_close(self._patience_with(link))

    def close(self, *, hurry: bool = False) -> None:
        self.begin_close()
        with self.lock, HeldInterrupts():
            links = self.links
            self.links = []
            if not self._ray.is_initialized():
                return
            deadline = time.perf_counter() + (protocol.STUCK_AFTER if hurry else math.inf)
            closing = links
            while closing := [
                link for link in closing if link.is_closing(self._options.close_timeout)
            ]:
                if HeldInterrupts.is_pending() or time.perf_counter() > deadline:
                    break
                self._ray.wait([link.closing[0] for link in closing], timeout=HEALTH_CHECK_SECONDS)
            try:
                errors = [
                    self._last_errors(shard, link.last_words(self.row_map.shard_slots[shard]))
                    for shard, link in enumerate(links)
                    if link.answered and not link.is_lost
                ]
            finally:
                for link in links:
                    link.destroy()
            self._report(errors, hurry=hurry)


def _connected_ray() -> ModuleType:
    ray = require("ray", extra="ray")
    if not ray.is_initialized():
        raise RuntimeError(
            "backend='ray' uses your Ray cluster, and there is none: call ray.init()"
        )
    return ray


def _loss(error: Exception) -> Death:
    return Death(f"its Ray actor was lost: {' '.join(str(error).split())}")
