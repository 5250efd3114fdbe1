"""Threads for work in the background."""

import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeAlias, TypeVar

_T = TypeVar("_T")
_Task: TypeAlias = Callable[[], None]


class Background:
    """A thread pool that, unlike the standard one, cannot hold up an exit with a hung task."""

    def __init__(self, num_threads: int) -> None:
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=_work, args=(self._tasks,), name="gym3lite", daemon=True)
            for _ in range(num_threads)
        ]
        self._dismiss = weakref.finalize(self, self._tasks.put, None)
        for thread in self._threads:
            thread.start()

    def submit(self, function: Callable[..., _T], *args: object) -> Future[_T]:
        if not self._dismiss.alive:
            raise RuntimeError("the env is closed")
        future: Future[_T] = Future()
        self._tasks.put(partial(_run, future, partial(function, *args)))
        return future

    def stop(self, patience: float) -> None:
        """End the threads after the tasks that they have, waiting at most `patience` seconds."""
        self._dismiss()
        threads, self._threads = self._threads, []
        deadline = time.monotonic() + patience
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))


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
