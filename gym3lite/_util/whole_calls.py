"""For a class that keeps a record of another env's steps, which must match that env."""

from functools import partial

from gym3lite._util.interrupts import HeldInterrupts


class WholeCalls:
    """Holds interrupts while the env and the record change. If one breaks in, only a reset helps.

    :ivar _cut_short: the call that one broke into
    """

    _cut_short: str | None = None

    def _whole(self, call: str) -> HeldInterrupts:
        return HeldInterrupts(on_break_in=partial(setattr, self, "_cut_short", call))

    def _refuse_if_cut_short(self) -> None:
        if self._cut_short:
            raise RuntimeError(
                f"an interrupt broke into an earlier {self._cut_short} of {type(self).__name__}: "
                "reset() all rows"
            )
