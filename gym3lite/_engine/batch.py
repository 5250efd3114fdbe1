"""The caller's side of a batch, on any transport: its arrays, its infos and its restarts."""

import logging
import pickle
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from gym3lite._engine import wire
from gym3lite._engine.buffers import Buffers, Layout
from gym3lite._engine.shard import WHOLE, Factory, Shard
from gym3lite._engine.slots import Info
from gym3lite._engine.transports.base import Request, Transport
from gym3lite._engine.transports.remote import SETUP
from gym3lite._spaces.joining import join_types
from gym3lite._spaces.values import read_rows, write_rows
from gym3lite._util.copying import detach
from gym3lite.errors import SubprocError

_logger = logging.getLogger("gym3lite")

# After a get_info(), this many steps bring their infos along, which saves a round trip.
_INFO_CREDIT = 3


class RowGroup:
    """Rows that step together: a whole shard in lockstep, or one env in a pool."""

    def __init__(self, batch: "Batch", shard: int, row: int, span: range) -> None:
        self.shard, self.row, self.rows = shard, row, slice(span.start, span.stop)
        self.infos: Any = b""  # empty until fetched, and pickled until asked for
        self.no_infos: list[Info] = [{}] * len(span)
        self.last_good: list[Any] = []
        self._batch = batch

    def accept(self, update: bytes) -> None:
        batch = self._batch
        if batch.buffers.pickled_results:
            results, update = batch.unpickle(update, self.rows, "an observation")
            write_rows(batch.buffers.pickled_results, self.rows, results)
        self.infos = update
        if batch.restarts_left:  # a worker that dies leaves its rows half written
            self.last_good = read_rows(batch.buffers.results, self.rows)
        if self.row != WHOLE:
            batch.arrived[self.row] = None


class Batch:
    """Builds and starts the envs, or closes the transport. Hold `transport.lock` around any use."""

    def __init__(
        self,
        transport: Transport,
        factory: Factory,
        recipes: list[Any],
        seeds: list[int | None],
        max_restarts: int = 0,
        *,
        per_env: bool = False,
        any_size: bool = False,
        rew_dtype: str = "float32",
    ) -> None:
        self.transport = transport
        self.seeds = seeds
        self.restarts_left = self._max_restarts = max_restarts
        self.autoreset = True
        self.arrived: dict[int, None] = {}  # a pool's ready rows, oldest first
        self._factory, self._recipes = factory, recipes
        self._recipe_spans = list(transport.spans)
        self._total = None if any_size else len(recipes)
        self._info_credit = 0
        # In a pool a fetch would queue behind other envs' steps, so the credit never runs out.
        self._full_info_credit = sys.maxsize if per_env else _INFO_CREDIT
        try:
            self._start(per_env, rew_dtype)
        except BaseException:
            self.close(hurry=True)
            raise

    def _start(self, per_env: bool, rew_dtype: str) -> None:
        transport = self.transport
        shards = range(len(transport.spans))
        found = [one for part in self.run([self._build(shard) for shard in shards]) for one in part]
        self.num: int = self._total or found[0][3]
        if self.num > len(self._recipes):
            transport.spans, transport.one_row_each = [range(self.num)], False
        ob_space = join_types({f"env {row}": ob for row, ob, _, _ in found}, "ob")
        ac_space = join_types({f"env {row}": ac for row, _, ac, _ in found}, "ac")
        self.layout = Layout(ob_space, ac_space, self.num, rew_dtype)
        self.buffers: Buffers = transport.allocate(self.layout)
        self.groups = [
            RowGroup(self, shard, row, span if row == WHOLE else range(row, row + 1))
            for shard, span in enumerate(transport.spans)
            for row in (span if per_env else [WHOLE])
        ]
        starts = [
            self.request(shard, SETUP, Shard.start, self.layout, self.seeds[span.start : span.stop])
            for shard, span in enumerate(self._recipe_spans)
        ]
        self.run(starts, publish=self.groups)
        if self._total is None and self.restarts_left:
            # An Env seeds itself, so its first observation is the one thing to derive seeds from.
            plain = [array for array in self.buffers.ob if array.dtype != object]
            self.seeds = [zlib.crc32(b"".join(array.tobytes() for array in plain))]
        transport.replacer = self._replace
        is_pickled = self.buffers.pickled_results or self.buffers.pickled_actions
        if not (per_env or is_pickled or self.restarts_left):
            transport.allow_fast_steps(self.groups)

    def _build(self, shard: int) -> Request:
        span = self._recipe_spans[shard]
        recipes = self._recipes[span.start : span.stop]
        return self.request(
            shard, SETUP, Shard.build, self._factory, recipes, span.start, self._total
        )

    def request(
        self, shard: int, call: str, function: Callable[..., Any], *args: Any, fatal: bool = False
    ) -> Request:
        """A request to run `function(shard, *args)` where the shard is."""
        payload: Any = function, args
        if self.transport.remote:
            try:
                payload = cloudpickle.dumps(payload)
            except Exception as error:
                raise TypeError(f"the arguments of {call} cannot be pickled: {error}") from error
        return Request(shard, wire.CALL, WHOLE, payload, call, fatal or call == SETUP)

    def run(self, requests: list[Request], publish: Sequence[RowGroup] = ()) -> list[Any]:
        """Return each request's result. `show` names the units whose rows they may change."""
        code = wire.PUBLISH | (wire.WITH_INFOS if self.restarts_left else 0)
        call = requests[0].call if requests and requests[0].call != SETUP else "its first reset"
        publishes = [
            Request(one.shard, code, one.row, b"", call, True, one.accept) for one in publish
        ]
        if (
            not self.transport.remote
        ):  # nothing runs after an exception, and a PUBLISH sends nothing
            self.transport.submit([*publishes, *requests])
        else:
            self.transport.submit([*requests, *publishes])
        self.transport.wait()
        return [self.result(request) for request in requests]

    def result(self, request: Request) -> Any:
        if request.error:
            raise request.error
        if not self.transport.remote:
            return request.reply
        span = self.transport.spans[request.shard]
        return self.unpickle(
            request.reply, slice(span.start, span.stop), f"a {request.call} result"
        )

    def unpickle(self, pickled: bytes, rows: slice, name: str) -> Any:
        try:
            return pickle.loads(pickled)
        except Exception as error:
            text = f"sent {name} that cannot be unpickled: {type(error).__name__}: {error}"
            raise SubprocError(text, range(rows.start, rows.stop)) from None

    def each(
        self,
        call: str,
        method: str,
        arguments: Callable[[slice], Any],
        publish: Sequence[RowGroup] = (),
        fatal: bool = False,
    ) -> list[Any]:
        """Call a method of every member with `arguments(its rows)`, and list the results."""
        requests = []
        for shard, span in enumerate(self.transport.spans):
            size = 1 if self.transport.one_row_each else len(span)
            own = [arguments(slice(row, row + size)) for row in span[::size]]
            requests.append(self.request(shard, call, Shard.each, method, own, fatal=fatal))
        return [result for results in self.run(requests, publish) for result in results]

    def reset(self, seeds: list[Any], options: list[Any], mask: list[bool]) -> None:
        def reset_slots(chosen: list[bool], publish: list[RowGroup]) -> None:
            self.each(
                "reset()",
                "reset",
                lambda rows: (seeds[rows], options[rows], chosen[rows]),
                publish,
                fatal=True,
            )

        reset_slots([False] * self.num, [])  # a member that lacks reset says so before any moves
        reset_slots(mask, [group for group in self.groups if any(mask[group.rows])])
        for row in range(len(self.seeds)):
            if mask[row] and seeds[row] is not None:
                self.seeds[row] = seeds[row]

    def set_autoreset(self, enabled: bool) -> None:
        # A member that cannot do this says so before any of them changes.
        self.each("its set-up", "set_autoreset", lambda rows: (True,))
        self.each("its set-up", "set_autoreset", lambda rows: (enabled,))
        self.autoreset = enabled

    def step(self, groups: Sequence[RowGroup]) -> None:
        """Step these units, which must be idle, with the actions that are in the buffers."""
        code = wire.STEP
        if self._info_credit or self.restarts_left:  # a dead worker cannot be asked for its infos
            self._info_credit -= self._info_credit > 0
            code |= wire.WITH_INFOS
        if self.transport.start_fast_step(code):
            return
        requests = [
            Request(one.shard, code, one.row, b"", "act()", True, one.accept) for one in groups
        ]
        if self.buffers.pickled_actions:
            for group, request in zip(groups, requests, strict=True):
                actions = read_rows(self.buffers.pickled_actions, group.rows)
                request.payload = cloudpickle.dumps(actions)
        self.transport.submit(requests)

    def infos(self, groups: Sequence[RowGroup]) -> list[Info]:
        """The infos of these units, which must be idle. Each dict is the caller's to change."""
        self._info_credit = self._full_info_credit
        infos: list[Info] = []
        for group in groups:
            if not group.infos:
                self._fetch_infos([one for one in groups if not one.infos], verify=False)
            if group.infos == wire.NO_INFOS:
                infos += map(dict.copy, group.no_infos)
                continue
            if type(group.infos) is bytes:
                try:
                    group.infos = self.unpickle(group.infos, group.rows, "an info")
                except SubprocError:
                    self._fetch_infos(
                        [group], verify=True
                    )  # the worker may be able to name the key
                    raise
            infos += map(dict.copy, group.infos)
        return infos

    def _fetch_infos(self, groups: list[RowGroup], verify: bool) -> None:
        function = wire.pickled_infos if self.transport.remote else _copied_infos
        requests = [
            self.request(one.shard, "get_info()", function, one.row, verify) for one in groups
        ]
        self.transport.submit(requests)
        self.transport.wait(lambda: all(one.finished for one in requests))
        for group, request in zip(groups, requests, strict=True):
            group.infos = self.result(request)

    def _replace(self, shard: int, error: SubprocError) -> list[Request] | None:
        if not self.restarts_left:
            return None
        count = self._max_restarts - self.restarts_left + 1
        cause = str(error).partition("\n")[0]
        _logger.warning("restart %d of %d: %s", count, self._max_restarts, cause)
        groups = [group for group in self.groups if group.shard == shard]
        results = list(
            map(np.concatenate, zip(*(group.last_good for group in groups), strict=True))
        )
        infos = [info for group in groups for info in _last_infos(group)]
        seeds = [_fresh_seed(self.seeds[row], count) for row in self._recipe_spans[shard]]
        setup = [
            self._build(shard),
            self.request(
                shard, SETUP, _take_over, self.layout, seeds, self.autoreset, cause, results, infos
            ),
        ]
        self.restarts_left -= 1
        return setup

    def close(self, *, hurry: bool = False) -> None:
        try:
            self.transport.close(hurry=hurry)
        finally:  # the memory goes with its last view, which may be the user's
            for name in "buffers", "_factory":
                vars(self).pop(name, None)
            self.groups, self._recipes = [], []


def _copied_infos(shard: Shard, row: int, verify: bool) -> Any:
    return [detach({**info}) if info else {} for info in shard.infos(row)]


def _last_infos(group: RowGroup) -> Any:
    if group.infos in (b"", wire.NO_INFOS):
        return group.no_infos
    return pickle.loads(group.infos) if isinstance(group.infos, bytes) else group.infos


def _fresh_seed(seed: int | None, restart: int) -> int | None:
    if seed is None:
        return None
    return int(np.random.SeedSequence([seed, restart]).generate_state(1)[0] >> 1)


def _take_over(shard: Shard, layout: Layout, seeds: list[Any], autoreset: bool, *lost: Any) -> None:
    shard.start(layout, seeds, replacing=True)
    if not autoreset:
        shard.each("set_autoreset", [(False,)] * len(shard.slots))
    shard.take_over(*lost)
