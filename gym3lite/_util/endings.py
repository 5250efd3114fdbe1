"""How an info tells that its episode has ended."""

from collections.abc import Sequence

from gym3lite._util.aliases import Bools, Info

ENDING_KEYS = ("terminated", "truncated", "final_ob", "reset_info")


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
