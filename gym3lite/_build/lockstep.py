"""The Env over a batch whose rows all step together."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gym3lite._util import arguments
from gym3lite._engine.batch import Batch
from gym3lite._engine.transports.base import StoppedError
from gym3lite._util.interrupts import HeldInterrupts
from gym3lite._spaces.values import write_rows
from gym3lite.env import Env
from gym3lite.errors import SubprocError


class LockstepEnv(Env):
    def __init__(self, batch: Batch, copy: bool = True) -> None:
        super().__init__(batch.layout.ob.type, batch.layout.ac.type, batch.num)
        self._batch, self._transport = batch, batch.transport
        self._ob, self._ac = batch.layout.ob, batch.layout.ac
        self._copy = copy
        self._copies_plainly = copy and not any(leaf.opaque for leaf in self._ob.leaves)

    def observe(self) -> tuple[Any, Any, Any]:
        with self._transport.lock:
            self._transport.wait()
            buffers = self._batch.buffers
            rew = buffers.rew.copy()
            if self._copies_plainly and self._ob.is_leaf:
                return rew, buffers.ob[0].copy(), buffers.first.copy()
            if self._copy:
                return rew, self._ob.take(buffers.ob, ...), buffers.first.copy()
            ob = self._ob.unflatten([_read_only(array) for array in buffers.ob])
            return _read_only(rew), ob, _read_only(buffers.first)

    def act(self, ac: Any) -> None:
        with self._transport.lock:
            self._transport.wait()
            batch = self._batch
            if self._ac.is_leaf:
                batch.buffers.ac[0][...] = self._ac.leaves[0].convert_actions(ac, (self.num,))
            else:
                write_rows(batch.buffers.ac, ..., self._ac.actions(ac, self.num))
            batch.step(batch.groups)

    def get_info(self) -> list[dict[str, Any]]:
        with self._transport.lock:
            self._transport.wait()
            return self._batch.infos(self._batch.groups)

    def callmethod(self, method: str, *args: Any, **kwargs: Any) -> Any:
        rows = [slice(row, row + 1) for row in range(self.num)]
        calls = arguments.split_call(args, kwargs, rows)
        results = self._call_slots(method, calls)
        return [arguments.method_results(result, 1, method)[0] for result in results]

    def _call_slots(self, method: str, calls: Sequence[tuple[Any, Any]]) -> list[Any]:
        if not isinstance(method, str):
            raise TypeError(f"method must be a name, got {method!r}")
        name = f"callmethod({method!r})"
        return self._each(name, "callmethod", lambda rows: (method, *calls[rows.start]), True)

    def reset(self, seed: Any = None, options: Any = None, mask: Any = None) -> None:
        seeds, row_options, chosen = arguments.reset_arguments(seed, options, mask, self.num)
        with self._transport.lock:
            if isinstance(self._transport.failure, StoppedError) and not any(chosen):
                return  # ConcatEnv is asking whether we can reset
            self._transport.recover(chosen)
            self._transport.wait()
            self._batch.reset(seeds, row_options, chosen)

    def get_state(self) -> list[bytes]:
        parts = self._each("get_state()", "get_state", lambda rows: ())
        return [state for states in parts for state in states]

    def set_state(self, states: Sequence[bytes]) -> None:
        states = arguments.row_states(states, self.num)
        with self._transport.lock:
            self._each("set_state()", "check_state", lambda rows: (states[rows],))
            before = None
            with suppress(SubprocError):  # a row that was just restarted has no state to keep
                before = self.get_state()
            with HeldInterrupts():
                try:
                    self._each("set_state()", "set_state", lambda rows: (states[rows],), True)
                except Exception as error:
                    if before is None:
                        self._transport.fail(error)
                    self._each("set_state()", "set_state", lambda rows: (before[rows],), True)  # type: ignore[index]
                    raise

    def close(self) -> None:
        self._batch.close()

    def _begin_close(self) -> None:
        self._transport.begin_close()

    def _set_autoreset(self, enabled: bool) -> None:
        with self._transport.lock:
            self._transport.wait()
            self._batch.set_autoreset(enabled)

    def _each(
        self, call: str, method: str, arguments: Any, changes_rows: bool = False
    ) -> list[Any]:
        with self._transport.lock:
            self._transport.wait()
            return self._batch.each(
                call, method, arguments, self._batch.groups if changes_rows else ()
            )

    def __reduce__(self) -> Any:
        raise TypeError("a running batch cannot be pickled or copied: use get_state()")


class InProcessEnv(LockstepEnv):
    def act(self, ac: Any) -> None:
        with HeldInterrupts():  # so that Ctrl-C does not land between two rows
            super().act(ac)


def _read_only(array: Any) -> Any:
    view = array.view()
    view.flags.writeable = False
    return view
