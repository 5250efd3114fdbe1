"""What the adapters to `step`/`reset` interfaces share."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from gym3lite._values.aliases import Array, Bools, Info, RowOptions, Seed
from gym3lite._values.leaves import Tree
from gym3lite._values.results import FINAL_OB_REMEDY, how_it_ended, waiting_rows, without_ending
from gym3lite._values.rows import whole_games
from gym3lite.env import Env
from gym3lite.errors import NotSupportedError
from gym3lite.wrapper import unwrap
from gym3lite.wrappers._guards import guarded


class Episodes:
    """Reads an Env as episodes that a caller starts and sees the end of. It observes once a step.

    :ivar leaves: those of the latest observation, as copies
    :ivar freshly_reset: the rows that may be at the start of an episode which the caller has not
        asked for yet. A plain reset just returns that start.
    """

    _has_warned = False
    _is_behind = False  # the env may have moved since it was observed, as after a Ctrl-C

    def __init__(self, env: Env) -> None:
        self.env = guarded(env)
        self.tree = Tree(env.ob_space, "ob")
        self._final = Tree(env.ob_space, "info['final_ob']")
        self._previous: list[Array] = []
        self.leaves: list[Array] = []
        self.freshly_reset, self.first = np.ones((2, env.num), bool)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """Older stored states have another name for `freshly_reset`."""
        vars(self).update(attributes)
        if "unclaimed" in attributes:
            self.freshly_reset = vars(self).pop("unclaimed")

    def _observe(self) -> None:
        self._copy_arrays()
        self.infos = self.env.get_info()
        self._is_behind = False

    def _copy_arrays(self) -> None:
        """Apart, or the traceback of a later error would keep the batch's memory."""
        rew, ob, first = self.env._observe_without_copies()  # noqa: SLF001
        self.rew, self.first = np.array(rew, np.float32), np.array(first, bool)
        self.leaves = [part.copy() for part in self.tree.observations(ob, self.env.num)]

    def reset(
        self, seed: Seed = None, options: RowOptions = None, mask: Bools | None = None
    ) -> None:
        """Start an episode in the rows of `mask`."""
        chosen = np.ones(self.env.num, bool) if mask is None else mask
        if seed is not None or options:
            self._reset_rows(chosen, seed, options)
            self._observe()
        else:
            self._reset_plainly(chosen)
        self.freshly_reset &= self.first & ~chosen

    def _reset_plainly(self, chosen: Bools) -> None:
        if replaced := self.env._rows_to_be_replaced():  # noqa: SLF001
            self.freshly_reset[replaced] = False
        if not self.leaves and self.freshly_reset.any():
            self._observe()  # which causes the first reset, of the rows that await it
            if self.first[chosen].all() and not replaced:
                return
        games = self.env._rows_of_games()  # noqa: SLF001
        self._reset_rows(
            chosen & whole_games(~(self.freshly_reset & self.first), games), None, None
        )
        self._observe()

    def _reset_rows(self, rows: Bools, seed: Seed, options: RowOptions) -> None:
        try:
            if rows.any():
                self._is_behind = True
                self.env.reset(seed=seed, options=options, mask=rows)
        except NotSupportedError as error:
            first = np.asarray(self.env.observe()[2], bool)
            if seed is not None or options:
                wish = "with a seed or options"
            elif first[rows].all():  # they have just reset themselves
                return
            else:
                wish = "before its episode ends"
            text = f"{error}, so it cannot be reset {wish}"
            # Trainers reset whether or not an env can, so one that never can goes on, as in gym3.
            if unwrap(self.env).can_reset or waiting_rows(first, self.env.get_info()):
                raise NotSupportedError(text) from None
            warnings.warn(f"{text}. It goes on from where it is.", stacklevel=4)

    def set_state(self, states: Sequence[bytes]) -> None:
        self._before_moving()
        self.env.set_state(states)
        self._observe()

    def catch_up(self) -> None:
        if self._is_behind or not self.leaves:
            self._observe()

    def start_step(self, ac: object) -> None:
        self.catch_up()
        self._before_moving()
        self.env.act(ac)

    def _before_moving(self) -> None:
        self.freshly_reset[:] = False
        self._is_behind = True

    def finish_step(self) -> None:
        self._previous = self.leaves
        self._observe()

    def ending(self, row: int) -> tuple[bool, bool, Info]:
        """Terminated, truncated and the last info."""
        return *how_it_ended(self.infos[row]), without_ending(self.infos[row])

    def final_ob(self, row: int) -> object:
        """For a row that has already reset. If its Env does not tell, the observation before."""
        if "final_ob" in self.infos[row]:
            try:
                return self._final.own(self.infos[row]["final_ob"])
            except ValueError as error:
                self._warn_once(
                    f"{error}, unlike the observations of {self.env}, so each episode ends on "
                    f"the observation before. {FINAL_OB_REMEDY}"
                )
        return self.tree.take(self._previous, row)

    def warn_of_moved_episodes(self, remedy: str) -> None:
        """While resets are deferred, `first` came with no ending before it, or did not come."""
        self._warn_once(
            f"a wrapper in {self.env} changes where episodes begin, or acts more than once per "
            f"step, so steps around an episode's end are wrong: {remedy}"
        )

    def _warn_once(self, text: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(text, stacklevel=4)

    def reset_info(self, row: int) -> Info:
        """The info that goes with the first observation, for a row that is showing one."""
        info = self.infos[row]
        if "final_ob" in info and (info.get("terminated") or info.get("truncated")):
            return dict(info.get("reset_info", {}))
        return dict(info.get("reset_info", info))
