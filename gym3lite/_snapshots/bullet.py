"""Recognise pybullet, whose world lives in a server that no attribute holds."""

import sys
from types import BuiltinFunctionType, ModuleType

REASON = "pybullet keeps its world outside the env"
_MOST_CLIENTS = 1024


def is_handle(value: object) -> bool:
    """Whether this is a way to the server. A copy of a client would disconnect the real one."""
    if isinstance(value, ModuleType):
        return value.__name__ == "pybullet"
    if isinstance(value, BuiltinFunctionType):
        return value.__module__ == "pybullet"
    return any(base.__name__ == "BulletClient" for base in type(value).__mro__)


def has_a_world() -> bool:
    """Whether this process is connected to a server. Nothing tells which env it belongs to."""
    pybullet = sys.modules.get("pybullet")
    return pybullet is not None and any(map(pybullet.isConnected, range(_MOST_CLIENTS)))
