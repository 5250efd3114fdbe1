"""Import modules once, in the supervisor, for all the workers that are forked from it."""

import contextlib
import gc
import sys
from collections.abc import Callable, Collection

import numpy as np

from gym3lite._engine.process import posix


def prepare(
    modules: list[str], own_descriptors: Collection[int], report: Callable[[object], None]
) -> bool:
    """Return whether workers can be forked from this process."""
    gc.freeze()  # a collection would write to, and so copy, the pages of all these objects
    return posix.is_safe_to_fork(own_descriptors)


def renew_generators() -> None:
    """Give a new fork its own global random streams. `random` does that by itself."""
    np.random.seed()
    with contextlib.suppress(KeyError, AttributeError):
        sys.modules["torch"].default_generator.seed()
