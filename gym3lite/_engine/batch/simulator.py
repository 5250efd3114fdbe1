"""Wait for jobs that any worker can do."""

import math
from collections import deque
from functools import partial
from itertools import product
from threading import current_thread, main_thread
from typing import Any, NamedTuple

from gym3lite._engine import generators, simulation
from gym3lite._engine.batch.base import Batch
from gym3lite._engine.batch.replay_check import Trails, find_difference
from gym3lite._engine.protocol import Operation, Request
from gym3lite._engine.shard import Shard
from gym3lite._engine.simulation import Job, Played
from gym3lite._engine.transports.base import ShardFunction
from gym3lite._interrupts.log import warn
from gym3lite._values.aliases import Options
from gym3lite._values.leaves import write_rows

_LARGEST_SHARE = 16  # jobs per request, which keeps messages small enough to reuse memory
_SPARE_BYTES = 1 << 22  # of shared memory, for the observations of one request
_DEPTH = 2  # requests under way to a worker, so that it never waits for the next
_INEXACT = (
    "a restored env differs from one that played on: {}. Plans may not come true. Keep all its "
    "state, generators included, in attributes, or give it get_state() and set_state(state)"
)


class _Share(NamedTuple):
    """Some jobs that are under way."""

    request: Request
    part: slice  # of all the jobs
    turn: int  # which of its worker's sets of spare rows it uses
    spare_rows: slice | None


class SimulatorBatch(Batch):
    """A batch with one env per shard, any of which can go on from any saved state.

    :ivar trails: set it to be warned if restores are not exact
    """

    _REW_DTYPE = "float64"
    trails: Trails | None = None
    _live_state: bytes | None = None  # the first shard's, if it has just begun an episode

    def _spare_rows(self) -> int:
        """Observations come back through these, and not in messages, if a few fit."""
        layout = self._layout
        is_shared = self._transport.is_local and not any(one.opaque for one in layout.ob.leaves)
        fitting = _SPARE_BYTES * self.num // layout.unpadded_size if is_shared else 0
        self._rows_per_request = min(fitting, _LARGEST_SHARE)
        return self.num * _DEPTH * self._rows_per_request

    def check_saveable(self) -> None:
        with self._transport.lock:
            self._call_shards(Operation("get_state()"), lambda *_: Shard.check_saveable)

    def begin_episode(self, state: bytes | None, seed: int | None, options: Options) -> Played:
        begin = partial(simulation.begin_episode, state=state, seed=seed, options=options)
        with self._transport.lock:
            self._transport.wait()
            self._live_state = None
            # Each worker's env needs a reset before it can take a state, and perhaps these options.
            shards = self._shards if self.awaits_first_reset else [0]
            calls = [self._transport.call(shard, Operation("reset()"), begin) for shard in shards]
            played: Played = self._results(self._submit(calls))[0]
            self._ensure_reset()
            self._live_state = played.outcomes[0].state
            return played

    def play(self, name: str, jobs: list[Job]) -> Played:
        """Error messages call this request `name`."""
        with self._transport.lock:
            self._transport.wait()
            live_state, self._live_state = self._live_state, None
            if self.trails and (trail := self.trails.choose(jobs, live_state)):
                self._check_replay(Operation(name), trail, is_live=trail.state == live_state)
            played = self._deal_out(Operation(name), jobs)
            if self.trails:
                self.trails.follow(jobs, played.outcomes)
            return played

    def _check_replay(self, operation: Operation, trail: Job, *, is_live: bool) -> None:
        def run(shard: int, function: ShardFunction) -> Any:
            request = self._transport.call(shard, operation, function)
            request.env_calls = trail.env_calls
            return self._results(self._submit([request]))[0]

        def play(shard: int, job: Job) -> Any:
            return run(shard, partial(simulation.try_to_play, job=job))

        # The extra steps must not move the global generators. But in the caller's process, the
        # main thread may be drawing from them while another thread is here.
        shards = self._shards[:2]
        can_rewind = self._transport.is_remote or current_thread() is main_thread()
        before = [run(shard, lambda _: generators.states()) for shard in shards if can_rewind]
        difference = find_difference(play, len(shards), trail, self.ob, is_live=is_live)
        for shard, states in enumerate(before):
            run(shard, partial(_rewind_generators, states=states))
        if difference:
            self.trails = None
            warn(_INEXACT.format(difference))

    def _deal_out(self, operation: Operation, jobs: list[Job]) -> Played:
        """Deal the jobs out in shrinking shares, so that no worker idles."""
        outcomes: list[Any] = [None] * len(jobs)
        played, dealt = Played(outcomes, self.ob.empty(len(jobs))), 0
        queues: list[deque[_Share]] = [deque() for _ in self._shards]

        def some_finished() -> bool:
            return any(queue and queue[0].request.finished for queue in queues)

        while dealt < len(jobs) or any(queues):
            for depth, (shard, queue) in product(range(_DEPTH), enumerate(queues)):
                # The last jobs wait for whichever worker is free first.
                if len(queue) == depth and dealt + depth * len(queues) < len(jobs):
                    size = math.ceil((len(jobs) - dealt) / (3 * len(queues)))
                    part = slice(dealt, dealt + min(size, self._rows_per_request or _LARGEST_SHARE))
                    turn = (queue[-1].turn + 1) % _DEPTH if queue else 0
                    queue.append(self._send(shard, turn, operation, jobs, part))
                    dealt = part.stop
            self._transport.wait(some_finished)
            for queue in queues:
                while queue and queue[0].request.finished:
                    self._receive(queue.popleft(), played)
        return played

    def _send(
        self, shard: int, turn: int, operation: Operation, jobs: list[Job], part: slice
    ) -> _Share:
        start = self.num + (shard * _DEPTH + turn) * self._rows_per_request
        rows = slice(start, start + len(jobs[part])) if self._rows_per_request else None
        function = partial(simulation.play, jobs=jobs[part], spare_rows=rows)
        request = self._transport.call(shard, operation, function)
        request.env_calls = sum(job.env_calls for job in jobs[part])
        self._transport.submit([request])
        return _Share(request, part, turn, rows)

    def _receive(self, share: _Share, played: Played) -> None:
        played.outcomes[share.part], ob = self._transport.result(share.request)
        if share.spare_rows:
            ob = [array[share.spare_rows] for array in self._buffers.ob]
        write_rows(played.ob, share.part, ob)


def _rewind_generators(_: Shard, states: dict[str, Any]) -> None:
    generators.restore(states)
