"""What the adapters to `step`/`reset` interfaces share."""

from typing import Any

import numpy as np

from gym3lite._spaces.values import Tree
from gym3lite.env import Env
from gym3lite.errors import NotSupportedError

ENDING_KEYS = ("terminated", "truncated", "final_ob", "reset_info")

Info = dict[str, Any]


class Episodes:
    """Reads an Env as episodes that a caller starts and sees the end of."""

    def __init__(self, env: Env) -> None:
        self.env = env
        self.tree = Tree(env.ob_space, "ob")
        self._final = Tree(env.ob_space, "info['final_ob']")
        self._previous: list[Any] = []
        self._observe()
        # Rows at the start of an episode that the caller has not asked for yet.
        self.freshly_reset = self.first.copy()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Stored states may hold an Episodes, whose `freshly_reset` had another name."""
        vars(self).update(state)
        if "unclaimed" in state:
            self.freshly_reset = vars(self).pop("unclaimed")

    def _observe(self) -> None:
        rew, ob, first = self.env.observe()
        self.rew, self.first = np.array(rew, np.float32), np.array(first, bool)
        self.infos = self.env.get_info()
        self.leaves = [part.copy() for part in self.tree.observations(ob, self.env.num)]

    def reset(self, seed: Any = None, options: Any = None, mask: Any = None) -> None:
        """Start an episode in the rows of `mask`. One that has just begun by itself will do."""
        chosen = np.ones(self.env.num, bool) if mask is None else mask
        demanding = seed is not None or bool(options)
        needed = chosen if demanding else chosen & ~self.freshly_reset
        if needed.any():
            try:
                self.env.reset(seed=seed, options=options, mask=needed)
            except NotSupportedError as error:
                if demanding or not self.first[needed].all():
                    wish = "with a seed or options" if demanding else "before its episode ends"
                    raise NotSupportedError(f"{error}, so it cannot be reset {wish}") from None
        self._observe()
        self.freshly_reset &= ~chosen

    def step(self, ac: Any) -> None:
        self.env.act(ac)
        self.finish_step()

    def finish_step(self) -> None:
        self._previous = self.leaves
        self._observe()
        self.freshly_reset[:] = False

    def ending(self, row: int) -> tuple[Any, bool, bool, Info]:
        """The final observation, terminated, truncated and last info of a row that just ended.

        An Env that does not tell counts as terminated, on the observation before its last.
        """
        info = self.infos[row]
        last_info = dict(info)
        for key in ENDING_KEYS:
            last_info.pop(key, None)
        if "final_ob" in info:
            final = self._final.own(info["final_ob"])
        else:
            final = self.tree.take(self._previous, row)
        truncated = bool(info.get("truncated", False))
        return final, bool(info.get("terminated", not truncated)), truncated, last_info

    def reset_info(self, row: int) -> Info:
        """The info that goes with the first observation, for a row that is showing one."""
        info = self.infos[row]
        return dict(info.get("reset_info", {}) if "final_ob" in info else info)
