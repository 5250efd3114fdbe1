"""The asyncio side of `EnvPool.lease`. lending.py does the work."""

from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from gym3lite._engine import lending
from gym3lite._engine.lending import Lender, Ticket
from gym3lite._engine.pool_batch import PoolBatch
from gym3lite._engine.protocol import Operation, Request
from gym3lite._engine.remote import RemoteTransport
from gym3lite._engine.transport import ShardFunction
from gym3lite._interrupts import HeldInterrupts
from gym3lite._values import arguments
from gym3lite._values.aliases import Info, Options
from gym3lite.errors import NotSupportedError

_T = TypeVar("_T")
_PLAIN_TYPES = frozenset({int, float, str, type(None)})


class LendingBatch(PoolBatch):
    """A pool that either lends its envs or steps them itself, whichever it is first asked to."""

    _LENDS_ENVS = True
    _lender: Lender | None = None
    _has_had_plain_use = False

    def note_plain_use(self) -> None:
        if self._lender:
            raise RuntimeError(
                "this pool lends its envs, so it takes no call but lease() and close()"
            )
        self._has_had_plain_use = True

    def lender(self) -> Lender:
        self.check()
        if self._has_had_plain_use:
            raise RuntimeError(
                "lease() cannot be mixed with recv(), send() or the other calls that this pool has "
                "had: make another pool"
            )
        return self._lender or self.with_priority(self._start_lender)

    def _start_lender(self) -> Lender:
        transport = self._transport
        if not isinstance(transport, RemoteTransport):
            raise NotSupportedError("lease() needs workers: it cannot go with use_subproc=False")
        if not all(env.is_adapter for env in self._tasks.descriptions):
            raise NotSupportedError("lease() takes single envs, and no game or gym3lite Env")
        with HeldInterrupts():
            self._lender = self._lender or Lender(transport, self._setup, self._layout)
        return self._lender

    def request(self, shard: int, name: str, function: ShardFunction, *, is_plain: bool) -> Request:
        call = self._transport.plain_call if is_plain else self._transport.call
        return call(shard, Operation(f"{name}()"), function)

    def close(self, *, hurry: bool = False) -> None:
        try:
            super().close(hurry=hurry)
        finally:
            if self._lender:
                self._lender.stop()


class Lease:
    """One env, for one `async with` block. It does not reset itself."""

    def __init__(self, batch: LendingBatch) -> None:
        self._batch = batch
        self._lender = batch.lender()
        self._ticket = Ticket()
        self._why_ended = ""
        self._has_been_reset = False

    async def begin(self) -> None:
        self._lender.acquire(self._ticket)
        self._slot, self._shard = await _awaitable(self._ticket.granted)

    def end(self, reason: str, *, needs_rebuild: bool = False) -> None:
        if not self._why_ended:
            self._why_ended = reason
            self._lender.release(self._ticket, needs_rebuild=needs_rebuild)

    async def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[Any, Info]:
        """Begin an episode, and return its first observation and info."""
        (seed,), (options,), _ = arguments.reset_arguments([seed], [options], None, 1)
        result: tuple[Any, Info] = await self._call("reset", (seed, options), {})
        self._has_been_reset = True
        return result

    async def step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        """Return the observation, the reward, `terminated`, `truncated` and the info."""
        if not (self._has_been_reset or self._why_ended):
            raise RuntimeError("call reset() first: the env may be in an earlier lease's episode")
        result: tuple[Any, Any, bool, bool, Info] = await self._call("step", (action,), {})
        return result

    async def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the env, or else get the attribute of that name."""
        if not isinstance(name, str) or name in ("reset", "step", "close"):
            raise ValueError(
                f"call() takes the name of any method but reset, step and close, got {name!r}"
            )
        return await self._call(name, args, kwargs)

    async def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._why_ended:
            raise RuntimeError(f"this lease has ended, since {self._why_ended}")
        function = partial(lending.call_env, index=self._slot, name=name, args=args, kwargs=kwargs)
        is_plain = not kwargs and _PLAIN_TYPES.issuperset(map(type, args))
        request = self._batch.request(self._shard, name, function, is_plain=is_plain)
        try:
            return await _awaitable(self._lender.call(self._ticket, request))
        except Exception as error:
            self.end(str(error).partition("\n")[0], needs_rebuild=True)
            raise
        except BaseException:
            self.end(f"its {name}() was cancelled", needs_rebuild=True)
            raise


async def _awaitable(future: Future[_T]) -> _T:
    import asyncio  # only here, since every worker imports this module

    return await asyncio.wrap_future(future)
