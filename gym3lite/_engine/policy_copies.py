"""Give a worker a copy of the policy that acts as the original would in the caller.

Code in the user's modules goes by name, so the data that it names travels beside it, if the caller
has changed that since the workers started. The worker's modules hold that data only while the
policy runs, since an env may use the same variables.
"""

import importlib
import pickle
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gym3lite._engine.fingerprints import fingerprint
from gym3lite._engine.pickling import Pickling
from gym3lite._engine.policy_contents import Contents, ContentsOfCopy
from gym3lite._engine.protocol import Refusal
from gym3lite._interrupts import HeldInterrupts, pass_on_interrupt
from gym3lite._process.script import settings
from gym3lite._process.script.data import Missing, fingerprint_if_small
from gym3lite._process.script.settings import Place
from gym3lite._snapshots.reseeding import reseed_generator
from gym3lite._values.policies import Policy

_CHANGES_ITSELF = (
    "the policy changes itself, as a recurrent one does, but each collect() starts from a new copy "
    "of it. Give it a parameter `memory`, and keep in that dict whatever must last. If it "
    "only fills a cache, naming `memory` is enough"
)


class _Unsendable(NamedTuple):
    """Stands for a value that has no pickle. A worker whose own value is equal uses that."""

    fingerprint: bytes
    problem: str


def fingerprint_modules() -> dict[Place, bytes | None]:
    """What the user's modules hold as the workers start. A large value counts as changed."""
    with HeldInterrupts():
        found = settings.find(settings.own_modules(None), None)
        return {place: fingerprint_if_small(value) for place, value in found}


def dumps(policy: Policy, pickling: Pickling, at_start: dict[Place, bytes | None] | None) -> bytes:
    """:param at_start: from `fingerprint_modules`, or None if the copy stays in this process"""
    places = {}
    if at_start is not None:
        with HeldInterrupts():
            for place, value in Contents(policy).places.items():
                earlier = at_start.get(place)
                is_unchanged = earlier and earlier == fingerprint_if_small(value)
                if not is_unchanged or Contents(value).generators:
                    places[place] = value
    refusal = "the policy must be picklable"
    try:
        return pickling.dumps((policy, places), refusal)
    except TypeError:  # perhaps only for a value that it never uses
        sendable = {place: _sendable(value) for place, value in places.items()}
    return pickling.dumps((policy, sendable), refusal)


def _sendable(value: object) -> object:
    try:
        Pickling().dumps(value)
    except Exception as error:
        pass_on_interrupt(error)
        return _Unsendable(fingerprint(value), str(error))
    return value


class PolicyCopy:
    """A policy in a worker, for one `collect`.

    :param may_change: it has a `memory`, so the user knows that nothing else lasts
    """

    def __init__(self, pickled: bytes, *, may_change: bool) -> None:
        self._policy, places = pickle.loads(pickled)
        self._may_change = may_change
        self._places: list[Place] = []
        self._values: list[object] = []
        for place, value in places.items():
            with suppress(ImportError):  # then the policy cannot be using it
                importlib.import_module(place.module)
            self._take(place, value)
        self._variables = [(place.owner(), place.path[-1]) for place in self._places]
        self._as_loaded = self._contents()

    def _take(self, place: Place, value: object) -> None:
        if not place.has_owner():
            return
        if isinstance(value, _Unsendable):
            if fingerprint(place.get(None)) == value.fingerprint:
                return
            value = Missing(f"{place} cannot be sent to a worker: {value.problem}")
        self._places.append(place)
        self._values.append(value)

    def _contents(self) -> Contents:
        return ContentsOfCopy((self._policy, self._values))

    def reseed(self, rng: np.random.Generator) -> None:
        """Else each copy of a generator would repeat the same draws."""
        for generator in self._as_loaded.generators:
            seed = int(rng.integers(2**63))
            if hasattr(generator, "manual_seed"):
                generator.manual_seed(seed)
            elif hasattr(generator, "contains"):  # a space
                generator.seed(seed)
            else:
                reseed_generator(generator, np.random.SeedSequence(seed))

    def caller(self) -> Policy:
        return self._call_with_values if self._places else self._policy

    def _call_with_values(self, *args: Any, **kwargs: Any) -> object:
        self._swap_values()
        try:
            return self._policy(*args, **kwargs)
        finally:
            self._swap_values()

    def _swap_values(self) -> None:
        for index, (owner, name) in enumerate(self._variables):
            held = getattr(owner, name, None)
            setattr(owner, name, self._values[index])
            self._values[index] = held

    def refuse_if_changed(self) -> None:
        if not self._may_change and self._contents().digest != self._as_loaded.digest:
            raise Refusal(ValueError(_CHANGES_ITSELF))

    def dumps(self) -> bytes:
        """As it is now."""
        return Pickling().dumps((self._policy, dict(zip(self._places, self._values, strict=True))))
