"""Wait for jobs that any worker can do."""

import math
from collections import deque
from functools import partial

from gym3lite._engine import simulation
from gym3lite._engine.batch.base import Batch
from gym3lite._engine.batch.replay_check import find_difference
from gym3lite._engine.protocol import Operation, Request
from gym3lite._engine.shard import Shard
from gym3lite._engine.simulation import Job, Outcome
from gym3lite._util.aliases import Options

_LARGEST_SHARE = 16  # jobs per request, which keeps messages of frames small enough to reuse memory


class SimulatorBatch(Batch):
    """A batch with one env per shard, any of which can go on from any saved state."""

    _REW_DTYPE = "float64"

    def check_saveable(self) -> None:
        with self._transport.lock:
            self._call_shards(Operation("get_state()"), lambda *_: Shard.check_saveable)

    def begin_episode(self, state: bytes | None, seed: int | None, options: Options) -> Outcome:
        begin = partial(simulation.begin_episode, state=state, seed=seed, options=options)
        with self._transport.lock:
            self._transport.wait()
            # Each worker's env needs a reset before it can take a state, and perhaps these options.
            shards = self._shards if self.awaits_first_reset else [0]
            calls = [self._transport.call(shard, Operation("reset()"), begin) for shard in shards]
            outcomes: list[Outcome] = self._results(self._submit(calls))
            self._ensure_reset()
            return outcomes[0]

    def play(self, name: str, jobs: list[Job]) -> list[Outcome]:
        """The outcome of each job. Error messages call this request `name`."""
        with self._transport.lock:
            self._transport.wait()
            return self._deal_out(Operation(name), jobs)

    def find_inexact_replay(self, name: str, jobs: list[Job]) -> str | None:
        """The first difference between a run that is saved and restored, and one that is not."""

        def play(shard: int, job: Job) -> Outcome | None:
            function = partial(simulation.try_to_play, job=job)
            request = self._transport.call(shard, Operation(name), function)
            request.env_calls = job.env_calls
            outcomes: list[Outcome | None] = self._results(self._submit([request]))
            return outcomes[0]

        with self._transport.lock:
            self._transport.wait()
            return find_difference(play, len(self._shards), jobs, self.ob)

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
