"""Rows that are the agents of one game. They reset together, and may be idle for a while."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gym3lite._util.aliases import Bools, Info


def is_idle(infos: Sequence[Info], games: Sequence[slice]) -> Bools:
    """Which rows show no live agent. Any other env's "alive" is its own business."""
    idle = np.zeros(len(infos), bool)
    for rows in games:
        idle[rows] = [not info.get("alive", True) for info in infos[rows]]
    return idle


def idle_rows(env: Any) -> Bools:
    """Those of an Env. They change only at a step that shows `first`, or ends an episode."""
    games = env._rows_of_games()  # noqa: SLF001
    return is_idle(env.get_info(), games) if games else np.zeros(env.num, bool)


def whole_games(rows: Bools, games: Sequence[slice]) -> Bools:
    """These rows, and all that share a game with one."""
    widened = rows.copy()
    for own in games:
        widened[own] = rows[own].any()
    return widened


def shifted_games(games: Sequence[slice], offset: int) -> list[slice]:
    return [slice(rows.start + offset, rows.stop + offset) for rows in games]
