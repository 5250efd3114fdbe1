"""Force the way in which steps reach worker processes.

Left alone, the caller chooses by how busy the machine is, so a test could pass without ever
running the code that it is about.
"""

import itertools
import math
import os
import sys
from pathlib import Path
from unittest import mock

from gym3lite._engine import limits, options
from gym3lite._process import control, fast_stepper, polling, system, transport
from gym3lite._process.system import bells


def _set_polling(patch, pattern):
    """Whether each fast step is polled for, or slept through."""
    answers = itertools.cycle(pattern)

    class Forced(polling.Poller):
        rests_until = property(lambda self: 0 if next(answers) else math.inf, lambda *_: None)

    patch.setattr(transport, "Poller", Forced)


def fast_steps(patch):
    """What users get. A step that is very slow or fails is still finished by a message."""


def only_fast_steps(patch):
    """The caller never stops polling for a step, so it would not notice a hang or a death."""
    _set_polling(patch, [True])
    patch.setattr(fast_stepper, "_SPINS", 10**12)


def recalled_steps(patch):
    """Each step starts fast, and is finished by a message."""
    patch.setattr(fast_stepper, "NEEDS_RECALL", mock.ANY)


def sleeping(patch):
    """Neither side ever polls."""
    patch.setattr(transport.ProcessTransport, "polls", False)


def messages(patch):
    """Each step is a message, as it is where actions are objects."""
    patch.setattr(transport.ProcessTransport, "allow_fast_steps", lambda *_: None)


def switching(patch):
    """Polling and sleeping take turns, as on a machine whose load comes and goes."""
    _set_polling(patch, [True, True, False, True, False, False, False])


def portable(patch):
    """As on an ARM Mac: fences, and no memfd, /proc, affinity, forks or semaphores."""
    for module in control, fast_stepper:
        patch.setattr(module, "REORDERS_STORES", True)
    patch.setattr(system, "CAN_FORK", False)
    patch.setattr(system, "address_of", lambda file: None)
    if sys.platform == "linux":
        patch.setattr(system.files_posix, "_find_memfd_create", lambda: None)
        patch.delattr(os, "sched_getaffinity")
        patch.delattr(os, "sched_setaffinity")
    patch.setattr(limits, "_OWN_CGROUPS", Path("/nowhere"))
    patch.setattr(bells, "HAS_SEMAPHORES", False)


def forked(patch):
    """Workers are forks of the caller, where there are forks."""
    if sys.platform != "win32":
        patch.setitem(options._DEFAULTS, "start_method", "fork")


ALL = [only_fast_steps, recalled_steps, sleeping, messages, switching, portable, forked]
