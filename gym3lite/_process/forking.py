"""A supervisor that is a fork of the caller. Its workers have all that the script had then."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from functools import partial

from gym3lite._engine.inheritance import Inheritance
from gym3lite._interrupts import HeldInterrupts
from gym3lite._process import control, script, system, worker
from gym3lite._process.script import output
from gym3lite._process.startup import SupervisorSettings
from gym3lite._process.supervisor import Supervisor
from gym3lite._process.system import exiting


def fork_supervisor(
    settings: SupervisorSettings,
    environment: Mapping[str, str],
    inheritance: Inheritance,
    close_callers_ends: Callable[[], None],
) -> system.ChildProcess:
    with contextlib.ExitStack() as afterwards:
        shared = []  # any fork closes the files of every batch, and so of this one
        for descriptor in settings.shared:
            shared.append(system.duplicate(descriptor))
            afterwards.callback(system.close_descriptor, shared[-1])
        main = partial(_main, settings._replace(shared=shared), inheritance, close_callers_ends)
        return system.ForkedChild(main, environment)


def _main(
    settings: SupervisorSettings, inheritance: Inheritance, close_callers_ends: Callable[[], None]
) -> int:
    close_callers_ends()
    HeldInterrupts.disable()
    Inheritance.from_caller = inheritance
    system.use_cores(settings.cores)
    script.adapt_fork(partial(output.send, control.SharedFiles.inherit(settings.shared)))
    callers_packages = {name.partition(".")[0] for name in list(sys.modules)}
    forked = Supervisor(settings, prepare_template=lambda *arguments: True).run()
    return worker.run(forked, partial(exiting.exit_callers_fork, callers_packages))
