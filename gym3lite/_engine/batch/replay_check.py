"""Try whether an env's states are exact, since no list can know every wrapper."""

from collections.abc import Callable, Sequence

import numpy as np

from gym3lite._engine.simulation import Job, Outcome
from gym3lite._spaces.values import Tree

_STEPS, _STEPS_PER_SAVE = 16, 3
_KEEP = ("ob",)  # not infos, which may tell the time of day


def find_difference(
    play: Callable[[int, Job], Outcome | None], shards: int, jobs: Sequence[Job], ob: Tree
) -> str | None:
    """Play on without saving, and then again with a restore in another worker every few steps.

    :param play: runs a job on a shard, and gives None if the env raises
    :param jobs: the user's. Only their actions are known to be safe to take.
    """
    chosen = [job for job in jobs if job.length][:_STEPS]
    leaves = [np.concatenate(parts) for parts in zip(*(job.actions for job in chosen), strict=True)]
    actions = [leaf[np.arange(_STEPS) % len(leaf)] for leaf in leaves]
    position, last = chosen[0].position, shards - 1  # the last is the least likely to be used yet
    found = play(last, Job(position, None, []))
    expected = play(last, Job(position, None, actions, keep=_KEEP))
    if not found or not expected:
        return None
    for turn, start in enumerate(range(0, len(expected.rewards), _STEPS_PER_SAVE)):
        part = slice(start, start + _STEPS_PER_SAVE)
        job = Job(position, found.state, [leaf[part] for leaf in actions], keep=_KEEP)
        found = play(turn % shards, job)
        if not found:
            return f"the env raises after step {start}"
        if difference := _compare(expected, part, found, ob):
            return difference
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
