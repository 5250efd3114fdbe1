"""Save, restore and seed a process's global random generators."""

import hashlib
import itertools
import json
import pickle
import random
import sys
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from gym3lite._engine.import_hooks import when_imported
from gym3lite._snapshots import global_generators

_NUMPY = "numpy's global generator"
_RANDOM = "the global generator of `random`"
_TORCH = "torch's global generator"

_FOURTH_WORD_BEFORE_SEEDING = 719805879
_unseeded_uses = itertools.count()
_open_streams: "weakref.WeakSet[CallersStreams]" = weakref.WeakSet()


def states() -> dict[str, object]:
    """The state of each global generator, to compare, under a name that a message can use."""
    saved = global_generators.save()
    saved["numpy"] = pickle.dumps(saved["numpy"])
    names = {"numpy": _NUMPY, "random": _RANDOM, "torch": _TORCH}
    return {names[library]: state for library, state in saved.items()}


class Seeds(NamedTuple):
    """What one worker's streams follow from.

    :param entropies: for numpy, `random` and torch
    :param spawn_key: tells the worker from the others of its batch
    """

    entropies: Sequence[int]
    spawn_key: tuple[int, ...]


class CallersStreams:
    """Entropy for one batch, from the caller's generators. Nothing is drawn from them.

    So two batches may find a generator in the same state. If the script has seeded it, the later
    batch repeats the earlier, if that has dropped its streams. Otherwise the two differ.
    """

    def __init__(self) -> None:
        random_state = random.getstate()
        numpy_is_seeded = is_numpy_seeded()
        # Once `random` has drawn, nothing tells. But a script that seeds one usually seeds both.
        random_is_seeded = numpy_is_seeded or is_just_seeded(random_state)
        self.entropies = [
            _unused_entropy(numpy_state(), is_seeded=numpy_is_seeded),
            _unused_entropy(repr(random_state).encode(), is_seeded=random_is_seeded),
        ]
        try:
            torch = sys.modules["torch"]
            torch_state = bytes(torch.get_rng_state().tolist())
            self.entropies.append(_unused_entropy(torch_state, is_seeded=is_torch_seeded(torch)))
        except (KeyError, AttributeError):  # torch is absent, or still importing
            self.entropies.append(self.entropies[0])
        _open_streams.add(self)


def numpy_state() -> bytes:
    return json.dumps(np.random.get_state(legacy=False), default=np.ndarray.tolist).encode()


def is_numpy_seeded() -> bool:
    return not _is_self_seeded(np.random.get_bit_generator())  # type: ignore[attr-defined]


def _is_self_seeded(bits: np.random.BitGenerator) -> bool:
    """Whether it was given no seed. numpy then picks one of 128 bits."""
    entropy = getattr(bits.seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy >= 2**64


def has_no_seed(value: object) -> bool:
    """Whether this is a generator of numpy's that was given none."""
    bits = _bits_of(value)
    return bits is not None and _is_self_seeded(bits)


def reduce_to_new(generator: object) -> tuple[Any, ...]:
    """For pickle: a generator of the same kind, with a stream of its own."""
    return _new_generator, (type(generator), type(_bits_of(generator)))


def _new_generator(cls: type, bits_class: type) -> object:
    return cls() if cls is bits_class else cls(bits_class())


def _bits_of(value: Any) -> np.random.BitGenerator | None:
    if type(value) is np.random.Generator:
        return value.bit_generator
    bits = value._bit_generator if type(value) is np.random.RandomState else value  # noqa: SLF001
    return bits if issubclass(type(bits), np.random.BitGenerator) else None


def is_just_seeded(state: tuple[Any, ...]) -> bool:
    """Whether a seed of up to 32 bits gives `random` this state.

    The seed would follow from a few words, by undoing the Mersenne Twister's two mixing rounds.
    """

    def mixed(word: int, factor: int) -> int:
        return (word ^ (word >> 30)) * factor

    words = state[1]
    third, fourth = (
        ((words[place] + place) ^ mixed(words[place - 1], 1566083941)) % 2**32 for place in (3, 4)
    )
    seed = (fourth - (_FOURTH_WORD_BEFORE_SEEDING ^ mixed(third, 1664525))) % 2**32
    return random.Random(seed).getstate() == state


def is_torch_seeded(torch: ModuleType) -> bool:
    return bool(torch.initial_seed() < 2**32)  # the seed that torch picks has 64 bits


def _unused_entropy(state: bytes, *, is_seeded: bool) -> int:
    entropy = int.from_bytes(hashlib.sha256(state).digest()[:16], "big")
    if not is_seeded:
        return entropy + next(_unseeded_uses)
    taken = {used for streams in list(_open_streams) for used in streams.entropies}
    return next(free for free in itertools.count(entropy) if free not in taken)


class Seeder:
    """Seeds all the global generators, with streams that differ from other workers'."""

    def __init__(self, seeds: Seeds) -> None:
        entropies, spawn_key = seeds
        self._sequences = [
            np.random.SeedSequence(entropy, spawn_key=spawn_key) for entropy in entropies
        ]
        self.seed_all()

    def seed_all(self) -> None:
        self._seed({_NUMPY, _RANDOM, _TORCH})

    def _seed(self, names: Collection[str]) -> None:
        numpy_seed, random_seed, torch_seed = (
            int(sequence.spawn(1)[0].generate_state(3)[place])
            for place, sequence in enumerate(self._sequences)
        )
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
