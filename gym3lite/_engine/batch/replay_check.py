"""Try whether an env's states are exact, since no list can know every wrapper."""

from collections.abc import Callable, Sequence

import numpy as np

from gym3lite._engine.simulation import Job, Outcome
from gym3lite._values.leaves import Tree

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
