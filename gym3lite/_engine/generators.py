"""Save, restore and seed a process's global random generators."""

import pickle
import random
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from gym3lite._engine.import_hooks import when_imported

_NUMPY = "numpy's global generator"
_RANDOM = "the global generator of `random`"
_TORCH = "torch's global generator"


def states() -> dict[str, object]:
    """The state of each global generator, under a name that a message can use."""
    by_name: dict[str, object] = {
        _NUMPY: pickle.dumps(np.random.get_state(legacy=False)),
        _RANDOM: random.getstate(),
    }
    with suppress(KeyError, AttributeError):  # torch is absent, or still importing
        by_name[_TORCH] = sys.modules["torch"].get_rng_state().tolist()
    return by_name


def restore(saved: dict[str, Any]) -> None:
    """Go back to what `states` gave."""
    np.random.set_state(pickle.loads(saved[_NUMPY]))
    random.setstate(saved[_RANDOM])
    if _TORCH in saved:
        torch = sys.modules["torch"]
        torch.set_rng_state(torch.tensor(saved[_TORCH], dtype=torch.uint8))


class Seeder:
    """Seeds all the global generators, with streams that differ from other workers'."""

    def __init__(self, seeds: np.random.SeedSequence) -> None:
        self._seeds = seeds
        self.seed_all()

    def seed_all(self) -> None:
        self._seed({_NUMPY, _RANDOM, _TORCH})

    def _seed(self, names: Collection[str]) -> None:
        numpy_seed, random_seed, torch_seed = self._seeds.spawn(1)[0].generate_state(3).tolist()
        if _NUMPY in names:
            np.random.seed(numpy_seed)
        if _RANDOM in names:
            random.seed(random_seed)
        if _TORCH in names:
            self._torch_seed = torch_seed  # the hooks of earlier calls may still be waiting
            when_imported("torch", lambda torch: torch.manual_seed(self._torch_seed))

    @contextmanager
    def overriding_imports(self) -> Iterator[None]:
        """Seed again whichever generators an import in this block has changed.

        A module that seeds at its top level would give every worker the same stream.
        """
        before = states()
        module_count = len(sys.modules)
        yield
        if len(sys.modules) > module_count:
            self._seed({name for name, state in states().items() if state != before.get(name)})
