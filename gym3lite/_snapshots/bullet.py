"""Recognise pybullet, whose world lives in a server that no attribute holds."""

import sys
from types import BuiltinFunctionType, FunctionType, ModuleType

REASON = "pybullet keeps its world outside the env"


def is_handle(value: object) -> bool:
    """A copy of a client would also disconnect the real one, once it is dropped."""
    if isinstance(value, ModuleType):
        return value.__name__ == "pybullet"
    if isinstance(value, BuiltinFunctionType):
        return value.__module__ == "pybullet"
    return any(kind.__name__ == "BulletClient" for kind in type(value).__mro__)


def is_called_by(env: object) -> bool:
    """Whether the env's own methods call pybullet's functions, with no client object."""
    pybullet = sys.modules.get("pybullet")
    if pybullet is None:
        return False
    methods = (one for kind in type(env).__mro__ for one in vars(kind).values())
    return any(
        name == "pybullet" or method.__globals__.get(name) is pybullet
        for method in methods
        if isinstance(method, FunctionType)
        for name in method.__code__.co_names
    )
