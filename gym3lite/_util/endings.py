"""How an info tells that its episode has ended."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gym3lite._util.aliases import Bools, Info

ENDING_KEYS = ("terminated", "truncated", "final_ob", "reset_info")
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
