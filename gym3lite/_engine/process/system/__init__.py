"""Every call that depends on the operating system."""

from gym3lite._engine.process.system.posix import *  # noqa: F403
