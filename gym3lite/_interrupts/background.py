"""Threads for work in the background.

A Future, an Event and a Thread each take a lock in one line of Python and free it in another. An
interrupt in between leaves it taken, and the other thread then hangs. So they are touched only
while interrupts are held, and `wait_for` does the waiting.
"""

import math
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeAlias, TypeVar

from gym3lite._interrupts import HeldInterrupts

_T = TypeVar("_T")
_Task: TypeAlias = Callable[[], None]
_SLICE_SECONDS = 0.05  # a signal that another thread has caught does not end a wait


class Background:
    """A thread pool that, unlike the standard one, cannot hold up an exit with a hung task."""

    def __init__(self, num_threads: int) -> None:
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=_work, args=(self._tasks,), name="gym3lite", daemon=True)
            for _ in range(num_threads)
        ]
        self._dismiss = weakref.finalize(self, self._tasks.put, None)
        with HeldInterrupts():
            for thread in self._threads:
                thread.start()

    def submit(self, function: Callable[..., _T], *args: object) -> Future[_T]:
        if not self._dismiss.alive:
            raise RuntimeError("the env is closed")
        future: Future[_T] = _InterruptibleFuture()
        self._tasks.put(partial(_run, future, partial(function, *args)))
        return future

    def owns_current_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def stop(self, patience: float) -> None:
        """End the threads once the queued tasks are done, waiting at most `patience` seconds."""
        deadline = time.perf_counter() + patience
        with HeldInterrupts():
            self._dismiss()
            threads = self._threads
            self._threads = []
            for thread in threads:
                if thread is not threading.current_thread():
                    thread.join(max(0, deadline - time.perf_counter()))


def wait_for(
    awaited: Iterable[Future[Any]],
    seconds: float | None = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    """Wait until all the futures are done or cancelled, but for at most `seconds`.

    :param meanwhile: called now and then during the wait
    """
    deadline = math.inf if seconds is None else time.perf_counter() + seconds
    for future in awaited:
        pending = threading.Lock()  # it is written in C, so an interrupt cannot split its calls
        pending.acquire()
        with HeldInterrupts():
            future.add_done_callback(lambda _, pending=pending: pending.release())  # type: ignore[misc]
        while not pending.acquire(
            timeout=min(_SLICE_SECONDS, max(0, deadline - time.perf_counter()))
        ):
            if time.perf_counter() > deadline:
                return
            with HeldInterrupts():
                if future.done():  # but an earlier callback, the user's, is still running
                    break
            meanwhile()


class _InterruptibleFuture(Future[_T]):
    """A Future whose locks are safe from an interrupt while the user waits for it."""

    def done(self) -> bool:
        with HeldInterrupts():
            return super().done()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        wait_for([self], timeout)
        with HeldInterrupts():
            return super().exception(0)

    def result(self, timeout: float | None = None) -> _T:
        wait_for([self], timeout)
        with HeldInterrupts():
            return super().result(0)


def _work(tasks: queue.SimpleQueue[_Task | None]) -> None:
    while task := tasks.get():
        task()
        del task  # it may hold the pool's owner, which could then never be dropped
    tasks.put(None)  # for the next thread


def _run(future: Future[_T], function: Callable[[], _T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
