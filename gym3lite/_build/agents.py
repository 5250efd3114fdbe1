"""The agents of a PettingZoo game as rows: their spaces, and their values in a batch's."""

from collections.abc import Callable, Hashable
from typing import Any

from gym3lite import types_np
from gym3lite._values.aliases import Array
from gym3lite._values.joining import join_types
from gym3lite._values.leaves import Tree
from gym3lite._values.masks import Side, full_mask, pad_mask
from gym3lite._values.padding import RowPadding, needs_padding
from gym3lite._values.spaces import space_to_type
from gym3lite.types import ValType


class Agents:
    """:ivar ids: the game's `possible_agents`"""

    def __init__(self, game: Any, *, pad: bool) -> None:
        self.ids: list[Hashable] = list(getattr(game, "possible_agents", None) or ())
        if not self.ids:
            raise TypeError(f"{game} needs a list of possible_agents, since each has a fixed row")
        self._rows = {agent: row for row, agent in enumerate(self.ids)}
        self.own_spaces: dict[Side, list[ValType]] = {
            "ob": [space_to_type(game.observation_space(agent)) for agent in self.ids],
            "ac": [space_to_type(game.action_space(agent)) for agent in self.ids],
        }
        labels = [f"agent {agent!r}" for agent in self.ids]
        self.ob, self.ac = (
            Tree(join_types(dict(zip(labels, spaces, strict=True)), side, pad=pad), side)
            for side, spaces in self.own_spaces.items()
        )
        self._padders: dict[int, Callable[[object], object]] = {
            row: RowPadding(own, self.ob.type, "ob").padder()
            for row, own in enumerate(self.own_spaces["ob"])
            if needs_padding(own, self.ob.type)
        }
        self._cutters = {
            row: RowPadding(own, self.ac.type, "ac").cut
            for row, own in enumerate(self.own_spaces["ac"])
            if needs_padding(own, self.ac.type)
        }
        self.are_padded = bool(self._padders or self._cutters)

    def row_of(self, agent: Hashable) -> int:
        if agent not in self._rows:
            raise ValueError(f"{agent!r} is in the game's agents, but not in its possible_agents")
        return self._rows[agent]

    def write_ob(self, arrays: list[Array], row: int, ob: object) -> None:
        try:
            parts = self.ob.observations(self._padders[row](ob) if row in self._padders else ob)
        except ValueError as error:
            raise ValueError(f"agent {self.ids[row]!r}: {error}") from None
        for array, part in zip(arrays, parts):  # noqa: B905
            array[row] = part

    def clear_ob(self, arrays: list[Array], row: int) -> None:
        for array in arrays:
            array[row] = None if array.dtype == object else 0

    def action(self, arrays: list[Array], row: int) -> object:
        action = self.ac.take(arrays, row)
        return self._cutters[row](action) if row in self._cutters else action

    def mask(self, side: Side) -> Any:
        joined = (self.ob if side == "ob" else self.ac).type
        spaces = self.own_spaces[side]
        return types_np.concat(
            [pad_mask(full_mask(own, 1, side), own, joined, 1, side) for own in spaces]
        )
