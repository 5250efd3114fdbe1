"""Give a worker what the user's script has set up, as a fork of the script would have it."""

import contextlib
import importlib
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import ModuleType

import numpy as np

from gym3lite._engine import pickling
from gym3lite._interrupts import ignoring
from gym3lite._process import system
from gym3lite._process.script import interpreter, main, multiprocess, output
from gym3lite._process.script.data import ModuleData
from gym3lite._process.script.output import deliver as deliver


class ScriptSettings:
    """Made in the caller, and applied in each process that will import the user's modules.

    :param is_local: whether those processes are the caller's descendants
    :param modules: those that the envs are known to need
    :param sets_variables: whether a worker may have environment variables of its own
    :ivar descriptors: those that they must inherit
    :ivar imports_first: what a template must import before those modules
    """

    def __init__(self, modules: Iterable[str], *, is_local: bool, sets_variables: bool) -> None:
        self._script = main.find_script() if is_local else None
        self.imports_first = [main.NAME] if self._script else []
        self._data = ModuleData(
            self._script, modules, is_local=is_local, sets_variables=sets_variables
        )
        self._torch_dtype = interpreter.describe_torch_dtype()
        self._argv = list(map(str, sys.argv))
        self._filters = interpreter.describe_warning_filters()
        self._reducers = interpreter.describe_reducers()
        self._loggers = output.describe_logging()
        self._redirected_streams = output.redirected_streams() if is_local else []
        self._multiprocessing = multiprocess.describe(is_local=is_local)
        tracker = self._multiprocessing.tracker
        self.descriptors = [] if tracker is None else [tracker]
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
        global _applied
        _applied = self
        send_call = partial(_send_call, send)
        sys.argv[:] = self._argv
        for call in self._calls:
            with ignoring(Exception):
                pickle.loads(call)()
        interpreter.apply_warning_filters(self._filters)
        output.forward_prints(self._redirected_streams, send_call)
        output.forward_logs(self._loggers, send_call)
        multiprocess.apply(self._multiprocessing)
        interpreter.refuse_prompts()
        with importing():
            interpreter.apply_reducers(self._reducers)

    def import_module(self, name: str) -> ModuleType:
        """In a template, for which `__mp_main__` is the script."""
        if name == main.NAME and self._script:
            self._script.run()
        return importlib.import_module(name)

    def finish_template(self) -> None:
        self._data.compare()

    def start_worker(self, index: int) -> None:
        """Before `worker_init`."""
        interpreter.apply_torch_dtype(self._torch_dtype)
        with importing():
            self._data.install(index)

    def import_script(self) -> None:
        """After `worker_init`, unless the template has done it."""
        if self._script and not main.is_imported():
            with importing(), system.keeping_job_handlers():
                self._script.run()
                interpreter.apply_torch_dtype(self._torch_dtype)
                self._data.update()


_applied: ScriptSettings


def applied() -> ScriptSettings:
    """Those of this process, which is a template or a worker but no fork of the caller."""
    return _applied


def adapt_fork(send: Callable[[bytes], object]) -> None:
    """In a fork of the caller, which has all of its settings. `send` is as for `apply`."""
    send_call = partial(_send_call, send)
    loggers = output.describe_logging()
    output.leave_handlers_and_streams()
    output.forward_prints(output.redirected_streams(), send_call)
    output.forward_logs(loggers, send_call)
    multiprocess.protect_shared_memory()
    interpreter.refuse_prompts()


def _send_call(
    send: Callable[[bytes], object], function: Callable[..., None], *args: object
) -> None:
    send(pickle.dumps(partial(function, *args)))


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Import modules that the script may have imported before it changed its settings.

    So warnings and numpy errors do not raise, and the script's filters and log levels are kept.
    """
    raising = [kind for kind, mode in np.geterr().items() if mode == "raise"]
    np.seterr(**dict.fromkeys(raising, "ignore"))  # type: ignore[arg-type]
    try:
        with interpreter.without_warning_errors(), output.keeping_levels():
            yield
    finally:
        np.seterr(**dict.fromkeys(raising, "raise"))  # type: ignore[arg-type]
