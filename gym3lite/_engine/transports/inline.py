"""A shard in the caller's own process."""

from collections.abc import Callable, Iterable

from gym3lite._engine import wire
from gym3lite._engine.buffers import Buffers, Layout
from gym3lite._engine.shard import WHOLE, Refusal, Shard
from gym3lite._engine.slots import BadResultError
from gym3lite._engine.transports.base import Request, StoppedError, Transport


class InlineTransport(Transport):
    """One shard in the caller's process. Nothing is pickled, and errors propagate as they are."""

    remote = False

    def __init__(self, num: int) -> None:
        super().__init__([range(num)])
        self._buffers: Buffers
        self.shard = Shard([WHOLE, 0], lambda layout: self._buffers)

    def allocate(self, layout: Layout) -> Buffers:
        self._buffers = Buffers(layout, None, lambda leaf: False)
        return self._buffers

    def submit(self, requests: Iterable[Request]) -> None:
        for request in requests:
            try:
                if request.code == wire.CALL:
                    function, args = request.payload
                    request.reply = function(self.shard, *args)
                elif request.code & wire.STEP:
                    self.shard.step(request.row)
            except Refusal as refusal:
                raise refusal.args[0] from refusal.__cause__
            except BaseException as error:
                if request.fatal:
                    self.failure = StoppedError(
                        f"an earlier {request.call} stopped at env {self.shard.status[0]} "
                        f"with {type(error).__name__}: reset() all rows"
                    )
                if isinstance(error, BadResultError):
                    raise ValueError(f"env {self.shard.status[0]}: {error}") from None
                raise
            if request.on_reply:
                request.on_reply(b"")

    def wait(self, enough: Callable[[], bool] | None = None) -> None:
        self.check()

    def close(self, *, hurry: bool = False) -> None:
        with self.lock:
            self.begin_close()
            self.shard.close()
