"""What all envs in a process have in common, and whether they have changed it."""

import enum
import gc
import os
import sys
from contextlib import suppress

from gym3lite._engine import generators

_SIMULATOR = "a simulator that runs once per process"


class Sharing(enum.Enum):
    """Whether an env can share a process with others."""

    SAFE = enum.auto()
    UNKNOWN = enum.auto()
    NEVER = enum.auto()


def uses_default_pybullet_world() -> bool:
    """Calls that name no client all go to the first, so such envs would step each other."""
    pybullet = sys.modules.get("pybullet")
    if pybullet is None or not pybullet.isConnected(0):
        return False
    client = getattr(sys.modules.get("pybullet_utils.bullet_client"), "BulletClient", None)
    return client is None or not any(type(one) is client for one in gc.get_objects())


class ProcessWatch:
    """Notices envs that change what they share. It looks only when asked, so steps pay nothing."""

    def __init__(self) -> None:
        self._changed: dict[str, None] = {}  # in the order found
        self._settings: tuple[dict[str, str], str, int] | None = None
        self._generators: dict[str, object] = {}

    def env_was_built(self, sharing: Sharing) -> None:
        """The first env may set the process up, and seeding a generator alone does no harm."""
        if sharing is Sharing.NEVER:
            self._changed[_SIMULATOR] = None
        self._compare_settings()

    def note_generators(self) -> None:
        """Draws before now were not those of stepping envs."""
        self._generators = generators.states()

    def changes(self) -> list[str]:
        self._compare_settings()
        before, self._generators = self._generators, generators.states()
        for name, state in before.items():
            if state != self._generators.get(name):
                self._changed[name] = None
        if uses_default_pybullet_world():
            self._changed[_SIMULATOR] = None
        return list(self._changed)

    def _compare_settings(self) -> None:
        variables, folder, modules = dict(os.environ), "", len(sys.modules)
        with suppress(OSError):  # it has been removed
            folder = os.getcwd()
        if self._settings:
            old_variables, old_folder, old_modules = self._settings
            # Libraries add variables as they are imported.
            ignored = variables.keys() - old_variables.keys() if modules > old_modules else set()
            if {name for name, _ in variables.items() ^ old_variables.items()} - ignored:
                self._changed["os.environ"] = None
            if folder != old_folder:
                self._changed["the working directory"] = None
        self._settings = variables, folder, modules
