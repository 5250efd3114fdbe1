"""Names for the types that many signatures share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]  # its dtype depends on the env
Bools: TypeAlias = NDArray[np.bool_]
Info: TypeAlias = dict[str, Any]
# `(rew, ob, first)`. The observation is an array, a dict or a tuple, as the env's space says.
Observed: TypeAlias = tuple[NDArray[np.float32], Any, Bools]
# `(ob, rew, terminated, truncated, info)` as an env returned them, not checked yet.
SingleStep: TypeAlias = tuple[Any, Any, Any, Any, Info | None]

# The arguments of `reset`, for all rows or for each.
Seed: TypeAlias = int | np.integer[Any] | Sequence[int | None] | Array | None
Options: TypeAlias = Mapping[str, Any] | None
RowOptions: TypeAlias = Options | Sequence[Options]
Mask: TypeAlias = Sequence[bool] | Bools | None

# How to build envs: the same way for all, or a way for each.
EnvFn: TypeAlias = Callable[..., object]
EnvFns: TypeAlias = EnvFn | Sequence[EnvFn | None] | None
EnvKwargs: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None
RowNames: TypeAlias = str | Sequence[str] | None

# Takes an env of whichever library.
EnvVisitor: TypeAlias = Callable[[Any], object]
Pad: TypeAlias = bool | tuple[Any, Any]  # the spaces of observations and actions
