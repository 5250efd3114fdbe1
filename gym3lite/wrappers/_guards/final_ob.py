"""Keep `final_ob`, and the other keys of an episode's end, true to what wrappers show."""

import warnings
from collections.abc import Sequence
from typing import Any

from gym3lite._values.aliases import Info, Mask, Observed, RowOptions, Seed
from gym3lite._values.kinds import is_overridden
from gym3lite._values.leaves import Tree, hold_same_numbers
from gym3lite._values.results import ENDING_KEYS, FINAL_OB_REMEDY, waiting_rows
from gym3lite.env import Env
from gym3lite.wrapper import Wrapper

# A comparison costs another observe(), so after this many it is made only once in this many.
# It is a prime, so that it does not keep missing the same part of each episode.
_COMPARISON_PERIOD = 17


class FinalObGuard(Wrapper):
    """Mends the infos of last steps while resets are deferred. Otherwise it can only warn.

    :param kinds: the classes of the wrappers between this guard and the Env `below`
    """

    def __init__(self, env: Env, kinds: list[type[Wrapper]], below: Env) -> None:
        super().__init__(env)
        self._below, self._tree = below, Tree(env.ob_space, "ob")
        # The wrappers that may change observations, until we have warned of them.
        self._suspects = [kind.__name__ for kind in kinds if is_overridden(kind.observe)]
        self._may_change_infos = any(is_overridden(kind.get_info) for kind in kinds)
        self._changes_ob = False
        self._observe_calls = 0
        self._latest: Observed | None = None  # until the env moves; wrappers may count observe()

    def observe(self) -> Observed:
        self._latest = shown = self.env.observe()
        if self._suspects and not self._changes_ob:
            self._observe_calls = calls = self._observe_calls + 1
            if calls < _COMPARISON_PERIOD or calls % _COMPARISON_PERIOD == 0:
                self._changes_ob = not hold_same_numbers(shown[1], self._below.observe()[1])
        return shown

    def act(self, ac: Any) -> None:
        self._latest = None
        self.env.act(ac)

    def reset(self, seed: Seed = None, options: RowOptions = None, mask: Mask = None) -> None:
        self._latest = None
        super().reset(seed, options, mask)

    def set_state(self, states: Sequence[bytes]) -> None:
        self._latest = None
        super().set_state(states)

    def get_info(self) -> list[Info]:
        infos = list(self.env.get_info())
        if self.resets_deferred:
            self._mend_last_steps(infos)
        elif self._changes_ob and self._suspects and self._has_stale_final_ob(infos):
            names, self._suspects = " or ".join(self._suspects), []
            warnings.warn(
                f"{names} changes observations but not info['final_ob'], so the last observation "
                f"of each episode is wrong. {FINAL_OB_REMEDY}",
                stacklevel=2,
            )
        return infos

    def _mend_last_steps(self, infos: list[Info]) -> None:
        inner = self._below.get_info() if self._may_change_infos else infos
        if not any("final_ob" in info for info in inner):
            return
        _, ob, first = self._latest or self.observe()
        rows, inner_rows = waiting_rows(first, infos), waiting_rows(self._below.observe()[2], inner)
        if len(rows) < len(inner_rows):  # a wrapper has dropped the keys that tell of an end
            rows = inner_rows
            for row in rows:
                ending = {key: inner[row][key] for key in ENDING_KEYS if key in inner[row]}
                infos[row] = {**ending, **infos[row]}
        leaves = self._tree.observations(ob, self.num)
        for row in rows:
            infos[row] = {**infos[row], "final_ob": self._tree.take(leaves, row)}

    def _has_stale_final_ob(self, infos: list[Info]) -> bool:
        row = next((row for row, info in enumerate(infos) if "final_ob" in info), None)
        if row is None:
            return False
        final = infos[row]["final_ob"]
        try:
            self._tree.own(final)
        except ValueError:  # whoever reads it will notice by themselves
            return False
        if not self._may_change_infos:
            return True
        # A careful wrapper may happen to leave its numbers as they are, but not the very object.
        inner, again = (self._below.get_info()[row].get("final_ob") for _ in range(2))
        return final is inner if inner is again else hold_same_numbers(final, inner)

    def __repr__(self) -> str:
        return repr(self.env)
