"""Play actions from saved states, on a shard that has one env and defers its resets."""

from typing import NamedTuple

from gym3lite._engine.protocol import PROGRESS, RUNNING_SLOT, Refusal
from gym3lite._engine.shard import Shard
from gym3lite._spaces.values import read_rows, write_rows
from gym3lite._util.aliases import Array, Info, Options
from gym3lite._util.arguments import ResetArguments
from gym3lite._util.copying import detach
from gym3lite._util.endings import without_ending
from gym3lite.errors import NotSupportedError


class Job(NamedTuple):
    """Restore a state, take each action `repeat` times, and save."""

    position: int  # in the user's batch
    state: bytes
    actions: list[Array]  # per leaf, with time in front
    repeat: int

    @property
    def length(self) -> int:
        return len(self.actions[0]) if self.actions else 0

    @property
    def env_calls(self) -> int:
        """The most that it can make: its steps, and one for restoring and saving."""
        return 1 + self.repeat * self.length


class Outcome(NamedTuple):
    """Where a job led."""

    state: bytes
    ob: list[Array]  # per leaf, as a batch of one
    rewards: list[float]
    terminated: bool
    truncated: bool
    info: Info


def begin_episode(shard: Shard, state: bytes | None, seed: int | None, options: Options) -> Outcome:
    if state:
        shard.set_state([state])
    shard.reset(ResetArguments([seed], [options], [True]))
    return _outcome(shard, [])


def play(shard: Shard, jobs: list[Job]) -> list[Outcome]:
    return [_play_one(shard, job) for job in jobs]


def _play_one(shard: Shard, job: Job) -> Outcome:
    slot, buffers, status = shard.slots[0], shard.buffers, shard.status
    row, status[RUNNING_SLOT] = slot.rows.start, slot.index
    shard.task = f"at index {job.position}"
    try:
        slot.set_state([job.state])
    except ValueError as error:
        raise Refusal(ValueError(f"state {job.position}: {error}")) from error
    except NotSupportedError as error:
        raise Refusal(error) from None
    rewards: list[float] = []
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
    return _outcome(shard, rewards)


def _outcome(shard: Shard, rewards: list[float]) -> Outcome:
    slot = shard.slots[0]
    info = detach(slot.infos()[0])
    terminated = truncated = False
    if slot.episode_is_over():
        terminated, truncated = info["terminated"], info["truncated"]
        info = without_ending(info)
    ((state,),) = shard.get_state()
    ob = read_rows(shard.buffers.ob, slot.rows)
    return Outcome(state, ob, rewards, terminated, truncated, info)
