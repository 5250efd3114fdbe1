"""How an info tells that its episode has ended."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gym3lite._values.aliases import Bools, Info

# "own_info" keeps what the env itself had under any of these keys.
ENDING_KEYS = ("terminated", "truncated", "final_ob", "reset_info", "own_info")
FINAL_OB_REMEDY = (
    "A wrapper that changes observations must change final_ob in get_info() too, as subclasses of "
    "gym3lite.ObservationWrapper do."
)


@contextmanager
def checking_final_ob(kind: type[Exception] = ValueError) -> Iterator[None]:
    """Add the likely remedy to the error for a `final_ob` that does not fit its space."""
    try:
        yield
    except ValueError as error:
        raise kind(f"{error}. {FINAL_OB_REMEDY}") from None


def make_room_for_ending(info: Info) -> Info:
    """A copy of a last step's info, to which the keys of an ending can be added without loss."""
    room = {**info}
    if not room.keys().isdisjoint(ENDING_KEYS):
        room["own_info"] = {key: room.pop(key) for key in ENDING_KEYS if key in room}
    return room


def without_ending(info: Info) -> Info:
    """The info as the env's last step gave it."""
    own = {key: value for key, value in info.items() if key not in ENDING_KEYS}
    return {**own, **info["own_info"]} if "own_info" in info else own


def how_it_ended(info: Info) -> tuple[bool, bool]:
    """Terminated and truncated, for a last step. If an Env does not tell, it is terminated."""
    truncated = bool(info.get("truncated", False))
    return bool(info.get("terminated", not truncated)), truncated


def waiting_rows(first: Bools, infos: Sequence[Info]) -> list[int]:
    """The rows that show an episode's last step, because its reset is deferred."""
    return [
        row
        for row, info in enumerate(infos)
        # An env's own info may have one of these keys, but hardly all of them.
        if "final_ob" in info
        and not first[row]
        and (info.get("terminated") or info.get("truncated"))
    ]
