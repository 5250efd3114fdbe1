"""Give a worker what the user's script has set up, as a fork of the script would have it."""

import contextlib
import pickle
import sys
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gym3lite._engine import pickling
from gym3lite._interrupts import ignoring
from gym3lite._process.script import debugger, logs, multiprocess, prints, reducers, warning_filters


class ScriptSettings:
    """Made in the caller, and applied in each process that will import the user's modules.

    :param is_local: whether those processes are the caller's descendants
    :ivar descriptors: those that they must inherit
    """

    def __init__(self, *, is_local: bool) -> None:
        self._argv = list(map(str, sys.argv))
        self._filters = warning_filters.describe()
        self._reducers = reducers.describe()
        self._loggers = logs.describe()
        self._redirected_streams = prints.redirected_streams() if is_local else []
        self._multiprocessing = multiprocess.describe(is_local=is_local)
        self.descriptors = [one for one in [self._multiprocessing.tracker] if one is not None]
        self._calls: list[bytes] = []
        for call in (
            partial(sys.setrecursionlimit, sys.getrecursionlimit()),
            partial(np.seterr, **np.geterr()),
            partial(np.seterrcall, np.geterrcall()),
            partial(np.set_printoptions, **np.get_printoptions()),
        ):
            with ignoring(Exception):  # some hold a function of the user's
                self._calls.append(pickling.dumps(call))

    def apply(self, send: Callable[[bytes], object]) -> None:
        """`send` takes the messages that the caller is to pass to `deliver`."""

        def send_call(function: Callable[..., None], *args: object) -> None:
            send(pickle.dumps(partial(function, *args)))

        sys.argv[:] = self._argv
        for call in self._calls:
            with ignoring(Exception):
                pickle.loads(call)()
        warning_filters.apply(self._filters)
        prints.forward(self._redirected_streams, send_call)
        logs.forward(self._loggers, send_call)
        multiprocess.apply(self._multiprocessing)
        debugger.refuse_prompts()
        with importing():
            reducers.apply(self._reducers)


def stop_forwarding() -> None:
    prints.stop_forwarding()
    logs.stop_forwarding()


def deliver(message: bytes) -> None:
    """In the caller: show a worker's log record or its text."""
    try:
        show = pickle.loads(message)
    except Exception:  # its worker was killed as it wrote
        return
    show()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """The script may have done these imports before its set-up. They must not trip or undo that."""
    raising = [kind for kind, mode in np.geterr().items() if mode == "raise"]
    np.seterr(**dict.fromkeys(raising, "ignore"))  # type: ignore[arg-type]
    try:
        with warning_filters.without_errors(), logs.keeping_levels():
            yield
    finally:
        np.seterr(**dict.fromkeys(raising, "raise"))  # type: ignore[arg-type]
