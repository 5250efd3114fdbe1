"""The global generators of numpy, `random` and torch. They are part of a lone env's state."""

import importlib
import random
import sys
from contextlib import suppress
from typing import Any

import numpy as np

belong_to_env = False  # whether this process is a worker whose only env may be drawing from them


def save() -> dict[str, Any]:
    """The keys are part of the state format."""
    saved: dict[str, Any] = {
        "numpy": np.random.get_state(legacy=False),
        "random": random.getstate(),
    }
    with suppress(KeyError, AttributeError):  # torch is absent, or still importing
        saved["torch"] = sys.modules["torch"].get_rng_state().numpy().tobytes()
    return saved


def restore(saved: dict[str, Any], *, imports_torch: bool = False) -> None:
    if imports_torch and "torch" in saved:
        importlib.import_module("torch")
    np.random.set_state(saved["numpy"])
    random.setstate(saved["random"])
    if "torch" in saved and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.frombuffer(bytearray(saved["torch"]), dtype=torch.uint8))


def reseed(seed: int) -> None:
    numpy_seed, random_seed, torch_seed = np.random.SeedSequence(seed).generate_state(3).tolist()
    np.random.seed(numpy_seed)
    random.seed(random_seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(torch_seed)
