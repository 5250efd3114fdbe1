"""Play actions from saved states, on a shard that has one env and defers its resets."""

import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import product
from threading import current_thread, main_thread
from typing import Any, NamedTuple

import numpy as np

from gym3lite._engine import generators, simulation
from gym3lite._engine.batch import Batch
from gym3lite._engine.protocol import PROGRESS, RUNNING_SLOT, Operation, Refusal, Request
from gym3lite._engine.shard import Shard
from gym3lite._engine.slots import Slot
from gym3lite._engine.transport import ShardFunction
from gym3lite._interrupts.log import warn
from gym3lite._values.aliases import Array, EnvVisitor, Info, Options
from gym3lite._values.arguments import MethodArguments, ResetArguments
from gym3lite._values.copying import detach
from gym3lite._values.leaves import Tree, read_rows, write_rows
from gym3lite.errors import NotSupportedError

STEP_PARTS = ("ob", "infos", "states")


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
        """The most that it can make: its steps and saves, and one for restoring and saving."""
        return 1 + (self.repeat + ("states" in self.keep)) * self.length


class Outcome(NamedTuple):
    """Where a job led."""

    state: bytes
    rewards: list[float]
    terminated: bool
    truncated: bool
    info: Info
    steps: dict[str, list[Any]]  # for each part in the job's `keep`
    result: object  # of the job's `call`


class Played(NamedTuple):
    """Where some jobs led."""

    outcomes: list[Outcome]
    ob: list[Array]  # per leaf, with a row for each job


def begin_episode(shard: Shard, state: bytes | None, seed: int | None, options: Options) -> Played:
    if state:
        shard.set_state([state])
    shard.reset(ResetArguments([seed], [options], [True]))
    return Played([_outcome(shard, [], {}, None)], _ob(shard))


def play(shard: Shard, jobs: list[Job], spare_rows: slice | None) -> Played:
    """:param spare_rows: of the shared arrays, to take the observations in place of the result"""
    arrays, row = shard.buffers.ob, shard.slots[0].rows.start
    if spare_rows:
        obs = [array[spare_rows] for array in arrays]
    else:
        obs = shard.buffers.layout.ob.empty(len(jobs))
    outcomes = []
    for index, job in enumerate(jobs):
        outcomes.append(_play_one(shard, job))
        write_rows(obs, index, [array[row] for array in arrays])
    return Played(outcomes, [] if spare_rows else obs)


def try_to_play(shard: Shard, job: Job) -> Outcome | None:
    """For a job that the user did not ask for, and whose actions may be illegal here."""
    try:
        return _play_one(shard, job)
    except Exception:
        return None


def _play_one(shard: Shard, job: Job) -> Outcome:
    slot, buffers, status = shard.slots[0], shard.buffers, shard.status
    row, status[RUNNING_SLOT] = slot.rows.start, slot.index
    shard.task = f"at index {job.position}"
    _restore(slot, job)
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
            slot.set_state([job.state])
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
    if not shard.slots[0].episode_is_over():  # a state may show an ending and the reset after it
        terminated = truncated = False
    info = _info(shard)
    return Outcome(_state(shard), rewards, terminated, truncated, info, steps, result)


def _ob(shard: Shard) -> list[Array]:
    return read_rows(shard.buffers.ob, shard.slots[0].rows)


def _info(shard: Shard) -> Info:
    (info,), _ = shard.slots[0].infos()
    return detach(info)


def _state(shard: Shard) -> bytes:
    ((state,),) = shard.get_state()
    return state


_READERS = {"ob": _ob, "infos": _info, "states": _state}


_STEPS, _STEPS_PER_SAVE = 16, 3
_CALLS_FOLLOWED = 32
_KEEP = ("ob",)  # not infos, which may tell the time of day


class Trails:
    """Chooses what to replay: only paths that the user takes, since other actions may be illegal.

    One is from the first call. If that is short, another follows once calls add up to a long one.
    """

    def __init__(self) -> None:
        self._calls_left = _CALLS_FOLLOWED
        self._to_state: dict[bytes | None, Job] = {}

    def choose(self, jobs: Sequence[Job], live_state: bytes | None) -> Job | None:
        """:param live_state: one that an env is in with no restore, which makes the best start"""
        if not self._calls_left or not any(job.length for job in jobs):
            return None
        trails = [self._extended_by(job) for job in jobs if job.length]
        best = max(trails, key=lambda trail: (trail.state == live_state, trail.length))
        is_first, is_long = self._calls_left == _CALLS_FOLLOWED, best.length == _STEPS
        self._calls_left = 0 if is_long else self._calls_left - 1
        return best if is_first or is_long else None

    def follow(self, jobs: Sequence[Job], outcomes: Sequence[Outcome]) -> None:
        pairs = zip(jobs, outcomes, strict=True) if self._calls_left else ()
        self._to_state = {one.state: self._extended_by(job) for job, one in pairs if job.length}

    def _extended_by(self, job: Job) -> Job:
        """One job that gets as far as the trail to this job's state, and then this job."""
        start, repeat = job, min(job.repeat, _STEPS)
        actions = [leaf[:_STEPS].repeat(repeat, axis=0) for leaf in job.actions]
        if not job.reseed and job.state in self._to_state:
            start = self._to_state[job.state]
            actions = list(map(np.concatenate, zip(start.actions, actions, strict=True)))
        actions = [leaf[:_STEPS] for leaf in actions]
        return Job(job.position, start.state, actions, keep=_KEEP, reseed=start.reseed)


def find_difference(
    play: Callable[[int, Job], Outcome | None], shards: int, trail: Job, ob: Tree, *, is_live: bool
) -> str | None:
    """Play a trail with no save, and then again with a restore in another worker every few steps.

    :param play: runs a job on a shard, and gives None if the env raises
    :param is_live: whether the first shard is at the trail's start already
    """
    expected = play(0, trail._replace(state=None) if is_live else trail)
    if not expected:
        return None
    job = trail
    for turn, start in enumerate(range(0, len(expected.rewards), _STEPS_PER_SAVE), 1):
        part = slice(start, start + _STEPS_PER_SAVE)
        found = play(turn % shards, job._replace(actions=[leaf[part] for leaf in trail.actions]))
        if not found:
            return f"the env raises after step {start}"
        if difference := _compare(expected, part, found, ob):
            return difference
        job = job._replace(state=found.state, reseed=None)
    return None


def _compare(expected: Outcome, part: slice, found: Outcome, ob: Tree) -> str | None:
    rewards, obs = expected.rewards[part], expected.steps["ob"][part]
    for time in range(min(len(rewards), len(found.rewards))):
        pairs = [
            (leaf.name, wanted[0], got[0])
            for leaf, wanted, got in zip(ob.leaves, obs[time], found.steps["ob"][time], strict=True)
            if not leaf.opaque
        ]
        for name, wanted, got in *pairs, ("the reward", rewards[time], found.rewards[time]):
            if difference := describe_difference(name, wanted, got):
                return f"at step {part.start + time + 1}, {difference}"
    if len(rewards) != len(found.rewards):
        return f"the episode ends at another step, after step {part.start}"
    return None


def describe_difference(name: str, wanted: object, got: object) -> str | None:
    """The first number that differs between two arrays of one shape. NaN equals NaN."""
    one, other = np.asarray(wanted), np.asarray(got)
    differs = (one != other) & ~(np.isnan(one) & np.isnan(other))
    if not differs.any():
        return None
    index = tuple(np.argwhere(differs)[0].tolist())
    return f"{name}{list(index) or ''} is {other[index]} and not {one[index]}"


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
        fitting = _SPARE_BYTES * self.num // layout.step_size if is_shared else 0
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

        def play_on(shard: int, job: Job) -> Any:
            return run(shard, partial(simulation.try_to_play, job=job))

        # The extra steps must not move the global generators. But in the caller's process, the
        # main thread may be drawing from them while another thread is here.
        shards = self._shards[:2]
        can_rewind = self._transport.is_remote or current_thread() is main_thread()
        before = [run(shard, lambda _: generators.states()) for shard in shards if can_rewind]
        difference = find_difference(play_on, len(shards), trail, self.ob, is_live=is_live)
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
