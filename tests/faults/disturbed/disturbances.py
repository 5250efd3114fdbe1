"""Real signals, at random moments."""

import ctypes
import gc
import os
import signal
import struct
import threading
import time
import traceback
from contextlib import ExitStack, suppress

from interrupting import AlarmError

from gym3lite._process import transport

INTERRUPTS = {signal.SIGINT: KeyboardInterrupt, signal.SIGUSR1: AlarmError}
_librt = ctypes.CDLL("librt.so.1")


class Interrupter(ExitStack):
    """Has the kernel send a signal after some microseconds. Its handler raises only in a call."""

    def __init__(self):
        super().__init__()
        self._timers = {}
        self._is_calling = False
        self.has_raised = False
        for number in INTERRUPTS:
            self.callback(signal.signal, number, signal.signal(number, self._handle))
            event = struct.pack("Pii48x", 0, number, 0)
            timer = ctypes.c_void_p()
            assert _librt.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
            self.callback(_librt.timer_delete, timer)
            self._timers[number] = timer

    def call(self, function, number, delay):
        self.has_raised = False
        self.set_timer(number, delay)
        try:
            self._is_calling = True
            return function()
        finally:
            self._is_calling = False
            self.set_timer(number, 0)

    def set_timer(self, number, seconds):
        times = struct.pack("4l", 0, 0, *divmod(int(seconds * 1e9), 10**9))
        _librt.timer_settime(self._timers[number], 0, times, None)

    def _handle(self, number, frame):
        # In our own frame, it could lose the result of a call that has returned.
        # And Python ignores an exception in the callback that hypothesis gives the collector.
        is_ignored = frame.f_code is self.call.__code__ or _is_in_gc_callback(frame)
        if self._is_calling and not is_ignored:
            self._is_calling = False
            self.has_raised = True
            self.place = "".join(traceback.format_stack(frame, 8))
            raise INTERRUPTS[number]


def _is_in_gc_callback(frame):
    codes = [getattr(callback, "__code__", None) for callback in gc.callbacks]
    return any(outer.f_code in codes for outer, _ in traceback.walk_stack(frame))


class Worker:
    def __init__(self, owner, shard):
        self._owner = owner
        self._shard = shard
        self.deaths = 0
        self.rows = owner.membership.shift(owner.row_map.rows(shard))

    @classmethod
    def all(cls):
        found = [cls(live, shard) for live in transport._live for shard in range(len(live.links))]
        return sorted(found, key=lambda worker: worker.rows[0])

    @property
    def pid(self):
        return self._owner.local_pid(self._shard)

    def wait(self):
        with self._owner.lock:
            self._owner.wait()

    def send(self, *delays_and_signals):
        """Return the thread that does it."""

        def send_each(pid):
            for delay, number in delays_and_signals:
                time.sleep(delay)
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

        (thread := threading.Thread(target=send_each, args=(self.pid,))).start()
        return thread
