"""Choose each env's worker. A step waits for the slowest, so all should get the same mix."""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import islice, pairwise


def deal(kinds: Sequence[Hashable], workers: int) -> list[Sequence[int]]:
    """Each worker's envs: a block of neighbours, unless that would share some kind out unevenly.

    Envs that have no twin count as one kind. They usually differ only in a seed.
    """
    edges = (len(kinds) * worker // workers for worker in range(workers + 1))
    blocks: list[Sequence[int]] = [range(*pair) for pair in pairwise(edges)]
    totals = Counter(kinds)
    kinds = [kind if totals[kind] > 1 else None for kind in kinds]
    mixes = [Counter(kinds[env] for env in block) for block in blocks]
    members: dict[Hashable, list[int]] = {}
    for env, kind in enumerate(kinds):
        members.setdefault(kind, []).append(env)
    if all(_is_even([mix[kind] for mix in mixes]) for kind in members):
        return blocks
    hands: list[list[int]] = [[] for _ in range(workers)]
    dealt = 0
    for envs in members.values():
        # Count as if going round the table, but hand out neighbours, which share cache lines.
        counts = Counter(turn % workers for turn in range(dealt, dealt + len(envs)))
        remaining = iter(envs)
        for worker in sorted(counts):
            hands[worker] += islice(remaining, counts[worker])
        dealt += len(envs)
    return [*sorted(map(sorted, hands))]


def _is_even(counts: list[int]) -> bool:
    return max(counts) - min(counts) <= 1
