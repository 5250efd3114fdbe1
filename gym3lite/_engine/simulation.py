"""The engine behind BatchSimulator: play actions from saved states, on whichever worker is free.

Each shard has one env, which defers its resets.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import product
from threading import current_thread, main_thread
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gym3lite._engine import renewal
from gym3lite._engine.batch import Batch
from gym3lite._engine.protocol import PROGRESS, RUNNING_SLOT, Operation, Refusal, Request
from gym3lite._engine.shard import Shard
from gym3lite._engine.slots import Slot
from gym3lite._engine.transport import ShardFunction
from gym3lite._snapshots import global_generators, records
from gym3lite._values.aliases import Array, EnvVisitor, Info, Options
from gym3lite._values.arguments import MethodArguments, ResetArguments
from gym3lite._values.copying import detach
from gym3lite._values.leaves import Tree, read_rows, write_rows
from gym3lite.errors import NotSupportedError

_T = TypeVar("_T")
STEP_PARTS = ("ob", "infos", "states")
_LARGEST_CHUNK = 16  # jobs per request, which keeps messages small enough to reuse memory
_SPARE_BYTES = 1 << 22  # of shared memory, for the observations of one request
_DEPTH = 2  # requests under way to a worker, so that it never waits for the next

# The check that restores are exact
_REPLAY_STEPS = 16
_STEPS_PER_SAVE = 3
_CALLS_FOLLOWED = 32
_COMPARED_PARTS = ("ob",)  # not infos, which may tell the time of day
_INEXACT = (
    "a restored env differs from one that played on: {}. Keep all its state, generators included, "
    "in attributes, or give it get_state() and set_state(state). To plan with it as it is, pass "
    "check_replay=False"
)


class Job(NamedTuple):
    """Restore a state, take each action `repeat` times, and save."""

    position: int  # in the user's batch
    state: bytes | None  # None goes on from wherever the env is
    actions: list[Array]  # per leaf, with time in front
    repeat: int = 1
    keep: Collection[str] = ()  # which of STEP_PARTS to return for every step
    reseed: EnvVisitor | None = None
    call: tuple[str, MethodArguments] | None = None  # a method to call before any step

    @property
    def length(self) -> int:
        return len(self.actions[0]) if self.actions else 0

    @property
    def env_calls(self) -> int:
        """The most env calls that it can make: its steps, its saves, the restore and a method."""
        calls_per_action = self.repeat + 1 if "states" in self.keep else self.repeat
        return (2 if self.call else 1) + calls_per_action * self.length


class Outcome(NamedTuple):
    """The result of one job."""

    state: bytes
    rewards: list[float]
    terminated: bool
    truncated: bool
    info: Info
    steps: dict[str, list[Any]]  # for each part in the job's `keep`
    result: object  # of the job's `call`


class JobResults(NamedTuple):
    """The results of several jobs."""

    outcomes: list[Outcome]
    ob: list[Array]  # per leaf, with a row for each job


# In the worker


def _with_restarts(shard: Shard, work: Callable[[], _T]) -> _T:
    """The work begins from a state, so after an exception a new env can simply do it again."""

    def again(new: Slot, seed: int | None, _: str) -> _T:
        new.begin(seed)
        return work()

    return renewal.surviving(shard, shard.slots[0], lambda _: work(), again)


def _begin_episode(
    shard: Shard, state: bytes | None, seed: int | None, options: Options
) -> JobResults:
    def begin() -> None:
        if state:
            shard.set_state([records.without_any(state)])
        try:
            shard.slots[0].reset(ResetArguments([seed], [options], [True]))
        except NotSupportedError as error:
            raise Refusal(error) from None

    shard.status[RUNNING_SLOT] = shard.slots[0].index
    _with_restarts(shard, begin)
    return JobResults([_outcome(shard, [], {}, None)], _ob(shard))


def _play_jobs(shard: Shard, jobs: list[Job], spare_rows: slice | None) -> JobResults:
    """:param spare_rows: rows of the shared arrays that take the observations, if any"""
    arrays = shard.buffers.ob
    row = shard.slots[0].rows.start
    if spare_rows:
        obs = [array[spare_rows] for array in arrays]
    else:
        obs = shard.buffers.layout.ob.empty(len(jobs))
    outcomes = []
    for index, job in enumerate(jobs):
        outcomes.append(_with_restarts(shard, partial(_play_job, shard, job)))
        write_rows(obs, index, [array[row] for array in arrays])
    return JobResults(outcomes, [] if spare_rows else obs)


def _try_to_play(shard: Shard, job: Job) -> Outcome | None:
    """Play a job that the user did not ask for. Its actions may be illegal, so it may fail."""
    try:
        outcome = _with_restarts(shard, partial(_play_job, shard, job))
    except Exception:
        return None
    return None if shard.survived and job.state is None else outcome


def _play_job(shard: Shard, job: Job) -> Outcome:
    slot = shard.slots[0]
    buffers = shard.buffers
    status = shard.status
    row = slot.rows.start
    status[RUNNING_SLOT] = slot.index
    shard.task = f"at index {job.position}"
    status[PROGRESS] += 1
    _restore(slot, job)
    status[PROGRESS] += 1
    result = detach(slot.callmethod(*job.call)) if job.call else None
    rewards: list[float] = []
    steps: dict[str, list[Any]] = {part: [] for part in job.keep}
    ended = slot.episode_is_over()
    for time in range(job.length):
        if ended:
            break
        write_rows(buffers.ac, row, [actions[time] for actions in job.actions])
        total = 0.0
        for _ in range(job.repeat):
            status[PROGRESS] += 1
            slot.step()
            total += buffers.rew.item(row)
            if ended := slot.episode_is_over() or buffers.first.item(row):
                break
        rewards.append(total)
        for part, values in steps.items():
            values.append(_READERS[part](shard))
    return _outcome(shard, rewards, steps, result)


def _restore(slot: Slot, job: Job) -> None:
    try:
        if job.state is not None:
            slot.set_state([records.without_any(job.state)])
            if slot.is_lost:
                raise ValueError("its episode was lost in a restart")
        if job.reseed:
            slot.call_on_envs([job.reseed])
    except ValueError as error:
        raise Refusal(ValueError(f"state {job.position}: {error}")) from error
    except NotSupportedError as error:
        raise Refusal(error) from None


def _outcome(
    shard: Shard, rewards: list[float], steps: dict[str, list[Any]], result: object
) -> Outcome:
    _, terminated, truncated, _ = shard.buffers.flags[shard.slots[0].rows.start].tolist()
    if not shard.slots[0].episode_is_over():  # a state may hold an ending and the reset after it
        terminated = truncated = False
    info = _info(shard)
    return Outcome(_state(shard), rewards, terminated, truncated, info, steps, result)


def _ob(shard: Shard) -> list[Array]:
    return read_rows(shard.buffers.ob, shard.slots[0].rows)


def _info(shard: Shard) -> Info:
    (info,), _ = shard.slots[0].infos()
    return detach(info)


def _state(shard: Shard) -> bytes:
    shard.status[PROGRESS] += 1
    ((state,),) = shard.get_state()
    return state


def _rewind_generators(_: Shard, states: dict[str, Any]) -> None:
    global_generators.restore(states)


_READERS = {"ob": _ob, "infos": _info, "states": _state}


# Checking that restores are exact


class ReplayPaths:
    """Chooses what to replay: only paths that the user takes, as other actions may be illegal.

    The first path is from the first call. If it is short, a second follows once the calls add up
    to a long one.
    """

    def __init__(self) -> None:
        self._calls_left = _CALLS_FOLLOWED
        self._path_to_state: dict[bytes | None, Job] = {}

    def choose(self, jobs: Sequence[Job], live_state: bytes | None) -> Job | None:
        """The path to replay before these jobs, if any.

        :param live_state: a state that an env is in with no restore, which makes the best start
        """
        if not self._calls_left or not any(job.length for job in jobs):
            return None
        paths = [self._extended_by(job) for job in jobs if job.length]
        best = max(paths, key=lambda path: (path.state == live_state, path.length))
        is_first = self._calls_left == _CALLS_FOLLOWED
        is_long = best.length == _REPLAY_STEPS
        self._calls_left = 0 if is_long else self._calls_left - 1
        return best if is_first or is_long else None

    def follow(self, jobs: Sequence[Job], outcomes: Sequence[Outcome]) -> None:
        """Remember the path to each state that these jobs reached."""
        pairs = zip(jobs, outcomes, strict=True) if self._calls_left else ()
        self._path_to_state = {
            outcome.state: self._extended_by(job) for job, outcome in pairs if job.length
        }

    def _extended_by(self, job: Job) -> Job:
        """One job that follows the known path to this job's state, and then plays this job."""
        start = job
        repeat = min(job.repeat, _REPLAY_STEPS)
        actions = [leaf[:_REPLAY_STEPS].repeat(repeat, axis=0) for leaf in job.actions]
        if not job.reseed and job.state in self._path_to_state:
            start = self._path_to_state[job.state]
            actions = list(map(np.concatenate, zip(start.actions, actions, strict=True)))
        actions = [leaf[:_REPLAY_STEPS] for leaf in actions]
        return Job(job.position, start.state, actions, keep=_COMPARED_PARTS, reseed=start.reseed)


def _find_difference(
    play: Callable[[int, Job], Outcome | None], shards: int, path: Job, ob: Tree, *, is_live: bool
) -> str | None:
    """Play a path with no save, and then again with a restore in another worker every few steps.

    :param play: runs a job on a shard, and gives None if the env raises
    :param is_live: whether the first shard is at the path's start already
    """
    expected = play(0, path._replace(state=None) if is_live else path)
    if not expected:
        return None
    job = path
    for turn, start in enumerate(range(0, len(expected.rewards), _STEPS_PER_SAVE), 1):
        part = slice(start, start + _STEPS_PER_SAVE)
        outcome = play(turn % shards, job._replace(actions=[leaf[part] for leaf in path.actions]))
        if not outcome:
            return f"the env raises after step {start}"
        if difference := _compare(expected, part, outcome, ob):
            return difference
        job = job._replace(state=outcome.state, reseed=None)
    return None


def _compare(expected: Outcome, part: slice, actual: Outcome, ob: Tree) -> str | None:
    rewards = expected.rewards[part]
    obs = expected.steps["ob"][part]
    for time in range(min(len(rewards), len(actual.rewards))):
        pairs = [
            (leaf.name, wanted[0], got[0])
            for leaf, wanted, got in zip(
                ob.leaves, obs[time], actual.steps["ob"][time], strict=True
            )
            if not leaf.opaque
        ]
        for name, wanted, got in *pairs, ("the reward", rewards[time], actual.rewards[time]):
            if difference := describe_difference(name, wanted, got):
                return f"at step {part.start + time + 1}, {difference}"
    if len(rewards) != len(actual.rewards):
        return f"the episode ends at another step, after step {part.start}"
    return None


def describe_difference(name: str, wanted: object, got: object) -> str | None:
    """The first number that differs between two arrays of one shape. NaN equals NaN."""
    expected = np.asarray(wanted)
    actual = np.asarray(got)
    differs = (expected != actual) & ~(np.isnan(expected) & np.isnan(actual))
    if not differs.any():
        return None
    index = tuple(np.argwhere(differs)[0].tolist())
    return f"{name}{list(index) or ''} is {actual[index]} and not {expected[index]}"


# In the caller


class _Chunk(NamedTuple):
    """Some jobs that have been sent to a worker as one request."""

    request: Request
    part: slice  # of all the jobs
    turn: int  # which of its worker's sets of spare rows it uses
    spare_rows: slice | None


class SimulatorBatch(Batch):
    """A batch with one env per shard, any of which can go on from any saved state.

    :ivar replay_paths: set it to refuse an env whose restores are not exact
    """

    _REW_DTYPE = "float64"
    replay_paths: ReplayPaths | None = None
    _live_state: bytes | None = None  # the first shard's, if it has just begun an episode
    _difference: str | None = None  # that the replay check has found

    def _spare_rows(self) -> int:
        """Observations come back through spare rows, and not in messages, if a few fit."""
        layout = self._layout
        is_shared = self._transport.is_local and not any(leaf.opaque for leaf in layout.ob.leaves)
        fitting = _SPARE_BYTES * self.num // layout.step_size if is_shared else 0
        self._rows_per_request = min(fitting, _LARGEST_CHUNK)
        return self.num * _DEPTH * self._rows_per_request

    def check_saveable(self) -> None:
        with self._transport.lock:
            self._call_shards(Operation("get_state()"), lambda *_: Shard.check_saveable)

    def begin_episode(self, state: bytes | None, seed: int | None, options: Options) -> JobResults:
        begin = partial(_begin_episode, state=state, seed=seed, options=options)
        with self._transport.lock:
            self._transport.wait()
            self._live_state = None
            # Each worker's env needs a reset before it can take a state, and perhaps these options.
            shards = self._shards if self.awaits_first_reset else [0]
            calls = [self._transport.call(shard, Operation("reset()"), begin) for shard in shards]
            results: JobResults = self._results(self._submit(calls))[0]
            self._ensure_reset()
            self._live_state = results.outcomes[0].state
            return results

    def play(self, name: str, jobs: list[Job]) -> JobResults:
        """Play the jobs. Error messages call this request `name`."""
        with self._transport.lock:
            self._transport.wait()
            live_state = self._live_state
            self._live_state = None
            if self.replay_paths and (path := self.replay_paths.choose(jobs, live_state)):
                self._check_replay(Operation(name), path, is_live=path.state == live_state)
            if self._difference:
                raise NotSupportedError(_INEXACT.format(self._difference))
            results = self._distribute(Operation(name), jobs)
            if self.replay_paths:
                self.replay_paths.follow(jobs, results.outcomes)
            return results

    def _check_replay(self, operation: Operation, path: Job, *, is_live: bool) -> None:
        def run(shard: int, function: ShardFunction) -> Any:
            request = self._transport.call(shard, operation, function)
            request.env_calls = path.env_calls
            return self._results(self._submit([request]))[0]

        def play_on(shard: int, job: Job) -> Any:
            return run(shard, partial(_try_to_play, job=job))

        # The extra steps must not move the global generators. But in the caller's process, the
        # main thread may be drawing from them while another thread is here.
        shards = self._shards[:2]
        can_rewind = self._transport.is_remote or current_thread() is main_thread()
        before = [run(shard, lambda _: global_generators.save()) for shard in shards if can_rewind]
        self._difference = _find_difference(play_on, len(shards), path, self.ob, is_live=is_live)
        for shard, states in enumerate(before):
            run(shard, partial(_rewind_generators, states=states))
        if self._difference:
            self.replay_paths = None

    def _distribute(self, operation: Operation, jobs: list[Job]) -> JobResults:
        """Send the jobs to the workers in shrinking chunks, so that none of them idles."""
        outcomes: list[Any] = [None] * len(jobs)
        results = JobResults(outcomes, self.ob.empty(len(jobs)))
        sent = 0
        queues: list[deque[_Chunk]] = [deque() for _ in self._shards]

        def some_finished() -> bool:
            return any(queue and queue[0].request.finished for queue in queues)

        while sent < len(jobs) or any(queues):
            for depth, (shard, queue) in product(range(_DEPTH), enumerate(queues)):
                # The last jobs wait for whichever worker is free first.
                if len(queue) == depth and sent + depth * len(queues) < len(jobs):
                    size = math.ceil((len(jobs) - sent) / (3 * len(queues)))
                    part = slice(sent, sent + min(size, self._rows_per_request or _LARGEST_CHUNK))
                    turn = (queue[-1].turn + 1) % _DEPTH if queue else 0
                    queue.append(self._send(shard, turn, operation, jobs, part))
                    sent = part.stop
            self._transport.wait(some_finished)
            for queue in queues:
                while queue and queue[0].request.finished:
                    self._receive(queue.popleft(), results)
        return results

    def _send(
        self, shard: int, turn: int, operation: Operation, jobs: list[Job], part: slice
    ) -> _Chunk:
        start = self.num + (shard * _DEPTH + turn) * self._rows_per_request
        rows = slice(start, start + len(jobs[part])) if self._rows_per_request else None
        function = partial(_play_jobs, jobs=jobs[part], spare_rows=rows)
        request = self._transport.call(shard, operation, function)
        request.env_calls = sum(job.env_calls for job in jobs[part])
        self._transport.submit([request])
        return _Chunk(request, part, turn, rows)

    def _receive(self, chunk: _Chunk, results: JobResults) -> None:
        results.outcomes[chunk.part], ob = self._transport.result(chunk.request)
        if chunk.spare_rows:
            ob = [array[chunk.spare_rows] for array in self._buffers.ob]
        write_rows(results.ob, chunk.part, ob)
