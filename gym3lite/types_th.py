"""The torch twin of `types_np`."""

from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from gym3lite import types_np
from gym3lite._values.trees import map_leaves
from gym3lite.types import TensorType, ValType
from gym3lite.types_np import split
from gym3lite.util import require

if TYPE_CHECKING:
    import torch

__all__ = ["concat", "dtype", "sample", "split", "stack", "zeros"]


def concat(xs: Sequence[Any], dim: int = 0) -> Any:
    """Concatenate the matching leaves of the trees `xs`."""
    return map_leaves(lambda *leaves: _torch().cat(leaves, dim), xs)


def stack(xs: Sequence[Any], dim: int = 0) -> Any:
    """Stack the matching leaves of the trees `xs` on a new dimension."""
    return map_leaves(lambda *leaves: _torch().stack(leaves, dim), xs)


def dtype(tt: ValType) -> "torch.dtype":
    """The torch dtype of a tensor type."""
    if not isinstance(tt, TensorType):
        raise TypeError(f"torch can hold only a TensorType, got {tt!r}")
    torch_dtype: torch.dtype = getattr(_torch(), tt.eltype.dtype_name)
    return torch_dtype


def zeros(vt: ValType, bshape: tuple[int, ...]) -> Any:
    """A tree of zero tensors with `bshape` before each leaf's shape."""
    return map_leaves(lambda leaf: _torch().zeros((*bshape, *leaf.shape), dtype=dtype(leaf)), [vt])


def sample(
    vt: ValType, bshape: tuple[int, ...], rng: "torch.Generator | None" = None, *, mask: Any = None
) -> Any:
    """A tree of random tensors inside the bounds. `rng` is a `torch.Generator`.

    `mask` is as in `types_np.sample`, and may hold tensors.
    """
    torch = _torch()
    source = np.random.default_rng(int(torch.randint(2**62, (), generator=rng)))
    if mask is not None:
        mask = map_leaves(lambda leaf: leaf.cpu() if torch.is_tensor(leaf) else leaf, [mask])
    values = types_np.sample(vt, bshape, source, mask=mask)
    return map_leaves(lambda leaf, array: torch.as_tensor(array, dtype=dtype(leaf)), [vt, values])


def _torch() -> ModuleType:
    return require("torch", extra="torch")
