"""Every call that depends on the operating system.

The files come in pairs, and the POSIX file of each says what a call is for. mypy runs for both
platforms, so a name that is used outside this package must be in both files.
"""

import sys

from gym3lite._process.system.common import *

if sys.platform == "win32":
    from gym3lite._process.system.files_windows import *
    from gym3lite._process.system.forking_windows import *
    from gym3lite._process.system.lifetime_windows import *
    from gym3lite._process.system.processes_windows import *
else:
    from gym3lite._process.system.files_posix import *
    from gym3lite._process.system.forking_posix import *
    from gym3lite._process.system.lifetime_posix import *
    from gym3lite._process.system.processes_posix import *
