"""Force the way in which steps reach worker processes.

Left alone, the caller chooses by how busy the machine is, so a test could pass without ever
running the code that it is about.
"""

import itertools
import os
import sys
from pathlib import Path
from unittest import mock

from gym3lite._engine import limits
from gym3lite._process import polling, system, transport


def _set_resting(patch, pattern):
    """The caller takes fast steps only while its poller is not resting."""
    answers = itertools.cycle(pattern)

    class Forced(polling.Poller):
        resting = property(lambda self: next(answers), lambda self, value: None)

    patch.setattr(transport, "Poller", Forced)


def fast_steps(patch):
    """Each step starts fast. One that is slow or fails is still finished by a message."""
    _set_resting(patch, [False])


def only_fast_steps(patch):
    """The caller never gives up on a fast step, so it would not notice a hang or a death."""
    fast_steps(patch)
    patch.setattr(transport, "_SPINS", 10**12)


def recalled_steps(patch):
    """Each step starts fast, and is finished by a message."""
    fast_steps(patch)
    patch.setattr(transport, "NEEDS_RECALL", mock.ANY)


def messages(patch):
    """Each step is a message, and both sides sleep while they wait."""
    _set_resting(patch, [True])
    patch.setattr(transport.ProcessTransport, "polls", False)


def switching(patch):
    """Fast steps and messages take turns, as on a machine whose load comes and goes."""
    _set_resting(patch, [False, False, True, False, True, True, True])


def portable(patch):
    """As on an ARM Mac: no memfd, no /proc, no affinity, no forks, and no order among stores."""
    patch.setattr(system, "CAN_FORK", False)
    patch.setattr(system, "address_of", lambda file: None)
    if sys.platform == "linux":
        patch.setattr(system.files_posix, "_find_memfd_create", lambda: None)
        patch.delattr(os, "sched_getaffinity")
    patch.setattr(limits, "_OWN_CGROUPS", Path("/nowhere"))
    patch.setattr(system, "ORDERED_MEMORY", False)


ALL = [only_fast_steps, recalled_steps, messages, switching, portable]
