"""Help wrappers that learn of new episodes only in `act`, and so would miss a `reset()`."""

import warnings
from typing import Any

import numpy as np

from gym3lite._interrupts import HeldInterrupts, ignoring
from gym3lite._values import arguments
from gym3lite._values.aliases import Mask, Observed, RowOptions, Seed
from gym3lite._values.kinds import is_overridden
from gym3lite._values.leaves import hold_same_numbers
from gym3lite._values.results import waiting_rows
from gym3lite._values.trees import map_leaves
from gym3lite.env import Env
from gym3lite.wrapper import Wrapper


class ResetGuard(Wrapper):
    """Starts a deferred episode through `act`, as next-step mode would. Otherwise it can only warn.

    :param kinds: the classes of the wrappers between this guard and the Env `below`
    """

    def __init__(self, env: Env, kinds: list[type[Wrapper]], below: Env) -> None:
        super().__init__(env)
        self._below = below
        self._some_wrapper_resets = any(is_overridden(kind.reset) for kind in kinds)
        # These may work out their observations step by step, as a frame stack does.
        self._suspects = [
            kind.__name__
            for kind in kinds
            if is_overridden(kind.act) and is_overridden(kind.observe)
            if not is_overridden(kind.reset)
        ]
        self._observes_in_act: bool | None = None  # known after the first act
        self._latest_ac: object = None
        self._has_warned = False

    def act(self, ac: Any) -> None:
        self._latest_ac = ac
        if self._observes_in_act is None and self.resets_deferred:
            with HeldInterrupts():
                self._observes_in_act = self._act_and_watch(ac)
        else:
            self.env.act(ac)

    def _act_and_watch(self, ac: object) -> bool:
        """Act, and return whether a wrapper observed meanwhile. One that did not misses nothing."""
        attributes, observe = vars(self._below), self._below.observe
        calls: list[None] = []
        had_own = "observe" in attributes

        def noting_observe() -> Observed:
            calls.append(None)
            return observe()

        try:
            attributes["observe"] = noting_observe
            self.env.act(ac)
        finally:
            attributes["observe"] = observe
            if not had_own:
                del attributes["observe"]
        return bool(calls)

    def reset(self, seed: Seed = None, options: RowOptions = None, mask: Mask = None) -> None:
        given = arguments.reset_arguments(seed, options, mask, self.num)
        if self._act_would_do(given):
            self.env.act(self._latest_ac)
            if self._below.observe()[2].all():  # else it was a restart, or a wrapper acted twice
                return
        before = self._chosen_obs(given.mask)
        super().reset(seed, options, mask)
        if before and (after := self._chosen_obs(given.mask)):
            shown_is_same, below_is_same = map(hold_same_numbers, before, after)
            if shown_is_same and not below_is_same:
                names, self._has_warned = " or ".join(self._suspects), True
                warnings.warn(
                    f"{names} still shows its old observation after reset(). Override reset() in "
                    "it, or subclass gym3lite.StepWatcher",
                    stacklevel=2,
                )

    def _act_would_do(self, given: arguments.ResetArguments) -> bool:
        """Whether a wrapper needs to see this reset in `act`, and the next `act` is just that."""
        is_needed = self._observes_in_act or self._suspects
        is_plain = all(given.mask) and not any(given.options) and given.seeds == [None] * self.num
        if is_needed and is_plain and self._latest_ac is not None and not self._some_wrapper_resets:
            with ignoring(Exception):  # an env that has failed shows nothing until it is reset
                first, infos = self._below.observe()[2], self._below.get_info()
                return len(waiting_rows(first, infos)) == self.num
        return False

    def _chosen_obs(self, mask: list[bool]) -> list[object]:
        """Copies of what these rows show, through the wrappers and below them, if we need those."""
        if self._suspects and not self._has_warned and not self.awaits_first_reset:
            with ignoring(Exception):  # a failed env, or such things as tensors on a GPU
                batches = self.env.observe()[1], self._below.observe()[1]
                return [map_leaves(lambda leaf: np.asarray(leaf)[mask], [ob]) for ob in batches]
        return []

    def __repr__(self) -> str:
        return repr(self.env)
