"""Play actions from saved states, on a shard that has one env and defers its resets."""

from collections.abc import Collection
from typing import Any, NamedTuple

from gym3lite._engine.protocol import PROGRESS, RUNNING_SLOT, Refusal
from gym3lite._engine.shard import Shard
from gym3lite._engine.slots.base import Slot
from gym3lite._values.aliases import Array, EnvVisitor, Info, Options
from gym3lite._values.arguments import MethodArguments, ResetArguments
from gym3lite._values.copying import detach
from gym3lite._values.leaves import read_rows, write_rows
from gym3lite._values.results import without_ending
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
    slot = shard.slots[0]
    terminated = truncated = False
    if slot.episode_is_over():
        (ending,) = slot.infos()
        terminated, truncated = ending["terminated"], ending["truncated"]
    info = _info(shard)
    return Outcome(_state(shard), rewards, terminated, truncated, info, steps, result)


def _ob(shard: Shard) -> list[Array]:
    return read_rows(shard.buffers.ob, shard.slots[0].rows)


def _info(shard: Shard) -> Info:
    (info,) = shard.slots[0].infos()
    return detach(without_ending(info) if shard.slots[0].episode_is_over() else info)


def _state(shard: Shard) -> bytes:
    ((state,),) = shard.get_state()
    return state


_READERS = {"ob": _ob, "infos": _info, "states": _state}
