"""Batches of action sequences, which may differ in length."""

from typing import Any

from gym3lite._spaces.values import Tree
from gym3lite._util.aliases import Array
from gym3lite._util.arguments import is_list


def batch_size(ac: Tree, actions: object) -> int:
    return _length(ac.flatten(actions)[0], "a batch axis")


def split_sequences(ac: Tree, sequences: object) -> tuple[list[list[Array]], int]:
    """Each sequence's checked leaves, and the longest length."""
    parts = ac.flatten(sequences)
    size = _length(parts[0], "batch and time axes")
    lengths = [_length(one, "batch and time axes") for one in parts[0]]
    shape: Any = getattr(parts[0], "shape", ())  # only this tells an empty batch's horizon
    horizon: int = max(lengths, default=shape[1] if len(shape) > 1 else 0)
    if (horizon or not size) and all(length == horizon for length in lengths):
        leaves = ac.actions(sequences, size, horizon)
        return [[leaf[index] for leaf in leaves] for index in range(size)], horizon
    for leaf, part in zip(ac.leaves, parts, strict=True):
        if _length(part, "batch and time axes") != size:
            raise ValueError(f"{leaf.name} has {len(part)} sequences, not {size}")
    return [
        _one_sequence(ac, parts, index, length) for index, length in enumerate(lengths)
    ], horizon


def _one_sequence(ac: Tree, parts: list[Any], index: int, length: int) -> list[Array]:
    if not length and not any(_length(part[index], "batch and time axes") for part in parts):
        return ac.stack([])
    try:
        return ac.actions(ac.unflatten([part[index] for part in parts]), length)
    except ValueError as error:
        raise ValueError(f"sequence {index}: {error}") from None


def _length(part: Any, needed: str) -> int:
    if not is_list(part) and not getattr(part, "ndim", 0):
        raise ValueError(f"actions need {needed}")
    return len(part)
