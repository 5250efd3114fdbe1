"""Every call that depends on the operating system. Both halves offer the same names."""

import sys

from gym3lite._process.system.common import ORDERED_MEMORY as ORDERED_MEMORY
from gym3lite._process.system.common import reserve_last_act as reserve_last_act

if sys.platform == "win32":
    from gym3lite._process.system.windows import *  # noqa: F403
else:
    from gym3lite._process.system.posix import *  # noqa: F403
