"""One state of a multi-agent game, as a state for each of its rows."""

import hashlib
from collections.abc import Sequence

from gym3lite._snapshots import envelope
from gym3lite._snapshots.stack import Snapshotter
from gym3lite._values.aliases import Info
from gym3lite.types import ValType

_DIGEST_SIZE = 16


class GameSnapshotter:
    """The first row's state holds the game. All hold its digest, so that a mix can be refused."""

    def __init__(
        self, game: object, agents: list[str], ob_space: ValType, ac_space: ValType
    ) -> None:
        self._whole = Snapshotter(game, ob_space, ac_space)
        name = (getattr(game, "metadata", None) or {}).get("name", "a game")
        self._kinds = [f"{agent} of {name}" for agent in agents]

    def save(self, shown: Info) -> list[bytes]:
        whole = self._whole.save(shown)
        digest = hashlib.blake2b(whole, digest_size=_DIGEST_SIZE).digest()
        return [
            envelope.seal(kind, digest if row else digest + whole, envelope.RAW)
            for row, kind in enumerate(self._kinds)
        ]

    def load(self, states: Sequence[bytes]) -> Info:
        first, *others = map(envelope.unseal, states, self._kinds)
        if any(other != first[:_DIGEST_SIZE] for other in others):
            raise ValueError(
                "a game is restored as a whole, so all its rows need their states from the same "
                "game and the same get_state()"
            )
        return self._whole.load(first[_DIGEST_SIZE:])
