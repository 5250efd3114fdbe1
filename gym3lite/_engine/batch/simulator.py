"""Wait for jobs that any worker can do."""

import math
from collections import deque
from functools import partial
from threading import current_thread, main_thread
from typing import Any

from gym3lite._engine import generators, simulation
from gym3lite._engine.batch.base import Batch
from gym3lite._engine.batch.replay_check import Trails, find_difference
from gym3lite._engine.protocol import Operation, Request
from gym3lite._engine.shard import Shard
from gym3lite._engine.simulation import Job, Outcome
from gym3lite._engine.transports.base import ShardFunction
from gym3lite._util.aliases import Options
from gym3lite._util.warning import warn

_LARGEST_SHARE = 16  # jobs per request, which keeps messages of frames small enough to reuse memory
_INEXACT = (
    "a restored env differs from one that played on: {}. Plans may not come true. Keep all its "
    "state, generators included, in attributes, or give it get_state() and set_state(state)"
)


class SimulatorBatch(Batch):
    """A batch with one env per shard, any of which can go on from any saved state.

    :ivar trails: set it to be warned if restores are not exact
    """

    _REW_DTYPE = "float64"
    trails: Trails | None = None
    _live_state: bytes | None = None  # the first shard's, if it has just begun an episode

    def check_saveable(self) -> None:
        with self._transport.lock:
            self._call_shards(Operation("get_state()"), lambda *_: Shard.check_saveable)

    def begin_episode(self, state: bytes | None, seed: int | None, options: Options) -> Outcome:
        begin = partial(simulation.begin_episode, state=state, seed=seed, options=options)
        with self._transport.lock:
            self._transport.wait()
            self._live_state = None
            # Each worker's env needs a reset before it can take a state, and perhaps these options.
            shards = self._shards if self.awaits_first_reset else [0]
            calls = [self._transport.call(shard, Operation("reset()"), begin) for shard in shards]
            outcomes: list[Outcome] = self._results(self._submit(calls))
            self._ensure_reset()
            self._live_state = outcomes[0].state
            return outcomes[0]

    def play(self, name: str, jobs: list[Job]) -> list[Outcome]:
        """The outcome of each job. Error messages call this request `name`."""
        with self._transport.lock:
            self._transport.wait()
            live_state, self._live_state = self._live_state, None
            if self.trails and (trail := self.trails.choose(jobs, live_state)):
                self._check_replay(Operation(name), trail, is_live=trail.state == live_state)
            outcomes = self._deal_out(Operation(name), jobs)
            if self.trails:
                self.trails.follow(jobs, outcomes)
            return outcomes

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

    def _deal_out(self, operation: Operation, jobs: list[Job]) -> list[Outcome]:
        """Deal the jobs out in shrinking shares, two per worker at a time, so that none idles."""
        transport, outcomes, dealt = self._transport, {}, 0
        queues: list[deque[tuple[int, Request]]] = [deque() for _ in self._shards]

        def some_finished() -> bool:
            return any(queue and queue[0][1].finished for queue in queues)

        while dealt < len(jobs) or any(queues):
            for depth in 0, 1:
                for shard, queue in enumerate(queues):
                    # The last jobs wait for whichever worker is free first.
                    if len(queue) == depth and dealt + depth * len(queues) < len(jobs):
                        size = math.ceil((len(jobs) - dealt) / (3 * len(queues)))
                        share = jobs[dealt : dealt + min(size, _LARGEST_SHARE)]
                        queue.append((dealt, self._submit_jobs(shard, operation, share)))
                        dealt += len(share)
            transport.wait(some_finished)
            for queue in queues:
                while queue and queue[0][1].finished:
                    start, request = queue.popleft()
                    outcomes[start] = transport.result(request)
        return [outcome for start in sorted(outcomes) for outcome in outcomes[start]]

    def _submit_jobs(self, shard: int, operation: Operation, jobs: list[Job]) -> Request:
        request = self._transport.call(shard, operation, partial(simulation.play, jobs=jobs))
        request.env_calls = sum(job.env_calls for job in jobs)
        self._transport.submit([request])
        return request


def _rewind_generators(_: Shard, states: dict[str, Any]) -> None:
    generators.restore(states)
