"""The transport whose one shard is in the caller's process."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, NoReturn

from gym3lite._engine import protocol
from gym3lite._engine.buffers import Buffers, Layout
from gym3lite._engine.protocol import CALL, STEP, WHOLE_SHARD, Operation, Request
from gym3lite._engine.row_map import RowMap
from gym3lite._engine.shard import Shard
from gym3lite._engine.slots.base import BadResultError
from gym3lite._engine.transports.base import ShardFunction, Transport
from gym3lite._interrupts import HeldInterrupts, noting_envs_handlers
from gym3lite._values.aliases import Info
from gym3lite._values.copying import detach_info


class _StoppedError(RuntimeError):
    """The batch stopped between two rows. A reset of all rows mends it."""


class InlineTransport(Transport):
    """Runs each request as it is submitted. Nothing is pickled, and errors pass as they are."""

    def __init__(self, num_slots: int) -> None:
        super().__init__(RowMap([range(num_slots)]))
        self._buffers: Buffers
        self._shard = Shard([WHOLE_SHARD, 0], lambda layout: self._buffers)

    def allocate(self, layout: Layout) -> Buffers:
        self._buffers = Buffers(layout, None, lambda leaf: False)
        return self._buffers

    def call(self, shard: int, operation: Operation, function: ShardFunction) -> Request:
        return Request(shard, CALL, WHOLE_SHARD, function, operation)

    def call_for_infos(self, shard: int, which: int, *, verify: bool) -> Request:
        def copied_infos(shard: Shard) -> list[Info]:
            return [detach_info(info) if info else {} for info in shard.infos(which)]

        return self.call(shard, protocol.GET_INFO, copied_infos)

    def result(self, request: Request) -> Any:
        return request.reply

    def submit_with_publishes(self, calls: list[Request], publishes: list[Request]) -> None:
        # Nothing runs after an exception. A PUBLISH carries no data here, so it can go first.
        self.submit([*publishes, *calls])

    def submit(self, requests: Iterable[Request]) -> None:
        requests = list(requests)
        operation = requests[-1].operation if requests else protocol.GET_INFO
        if operation is protocol.GET_INFO:
            self._run(requests)
        elif operation is protocol.ACT:
            with HeldInterrupts():  # it must not stop between two rows
                self._run(requests)
        else:
            with nullcontext() if operation.is_setup else HeldInterrupts(), noting_envs_handlers():
                self._run(requests)

    def _run(self, requests: list[Request]) -> None:
        for request in requests:
            try:
                if request.code == CALL:
                    request.reply = request.payload(self._shard)
                elif request.code & STEP:
                    self._shard.step(request.slot)
            except BaseException as error:
                self._raise(request.operation, error)
            if request.on_reply:
                request.on_reply(b"")

    def _raise(self, operation: Operation, error: BaseException) -> NoReturn:
        if isinstance(error, protocol.Refusal):
            raise error.error from error.__cause__
        slot = self._shard.status[protocol.RUNNING_SLOT]
        rows = self.row_map.rows(0, slot)[:1]
        env = self.name_envs(rows)
        if operation.fatal and slot != protocol.IN_POLICY:
            self.failure = _StoppedError(
                f"an earlier {operation.name} stopped at {env} "
                f"with {type(error).__name__}: {operation.remedy}"
            )
        if isinstance(error, BadResultError):
            raise ValueError(self.with_names(f"{env}: {error}", rows)) from None
        raise error

    def wait(self, enough: Callable[[], bool] | None = None) -> None:
        self.check()

    def recover(self) -> None:
        if isinstance(self.failure, _StoppedError):
            self.failure = None

    def close(self, *, hurry: bool = False) -> None:
        self.begin_close()  # which another thread's long call may notice
        with self.lock:
            self._shard.close()
