"""Play actions from saved states, on a shard that has one env."""

from typing import Any, NamedTuple

from gym3lite._engine.shard import Refusal, Shard
from gym3lite._engine.slots import Info
from gym3lite._spaces.values import read_rows, write_rows
from gym3lite._util.copying import detach
from gym3lite.errors import NotSupportedError


class Job(NamedTuple):
    position: int  # in the caller's batch
    state: bytes
    actions: list[Any]  # per leaf, with time in front
    repeat: int

    @property
    def env_calls(self) -> int:
        """The most that it can make: its steps, and one for restoring and saving."""
        return 1 + self.repeat * (len(self.actions[0]) if self.actions else 0)


class Outcome(NamedTuple):
    state: bytes
    ob: list[Any]  # per leaf, as a batch of one
    rewards: list[float]
    terminated: bool
    truncated: bool
    info: Info


def begin(shard: Shard, state: bytes | None, seed: int | None, options: Any) -> Outcome:
    if state:
        shard.each("set_state", [([state],)])
    shard.each("reset", [([seed], [options], [True])])
    return _outcome(shard, [])


def simulate(shard: Shard, jobs: list[Job]) -> list[Outcome]:
    return [_play(shard, job) for job in jobs]


def _play(shard: Shard, job: Job) -> Outcome:
    slot, buffers, status = shard.slots[0], shard.buffers, shard.status
    row = status[0] = slot.row
    shard.task = f"at index {job.position}"
    try:
        slot.set_state([job.state])
    except ValueError as error:
        raise Refusal(ValueError(f"state {job.position}: {error}")) from error
    except NotSupportedError as error:
        raise Refusal(error) from None
    rewards: list[float] = []
    ended = _ending(shard) is not None
    for time in range(len(job.actions[0]) if job.actions else 0):
        if ended:
            break
        write_rows(buffers.ac, row, [actions[time] for actions in job.actions])
        total = 0.0
        for _ in range(job.repeat):
            status[1] += 1
            slot.step(slot.action())
            total += buffers.rew.item(row)
            if ended := buffers.first.item(row):
                break
        rewards.append(total)
    return _outcome(shard, rewards)


def _ending(shard: Shard) -> Info | None:
    """The info of the step that ended the episode, if no new one has begun."""
    info = shard.slots[0].infos()[0]
    return info if "final_ob" in info and "reset_info" not in info else None


def _outcome(shard: Shard, rewards: list[float]) -> Outcome:
    slot, ending = shard.slots[0], _ending(shard)
    info = detach(slot.infos()[0])
    terminated = truncated = False
    if ending:
        terminated, truncated = info.pop("terminated"), info.pop("truncated")
        del info["final_ob"]
    (state,) = shard.each("get_state", [()])[0]
    return Outcome(
        state, read_rows(shard.buffers.ob, slot.rows), rewards, terminated, truncated, info
    )
