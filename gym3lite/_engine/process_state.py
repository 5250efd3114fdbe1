"""What all envs in a process have in common, and whether they have changed it."""

import enum
import gc
import sys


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
