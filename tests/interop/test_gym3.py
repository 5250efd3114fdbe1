"""Code that imports from gym3 needs only the package's name changed."""

import importlib
import inspect
import pkgutil

from helpers import needs

import gym3lite

NOT_INCLUDED = {"internal", "libenv", "scripts"}


@needs("gym3", "torch")
def test_gym3s_import_paths():
    import gym3

    checked = set()
    for _, name, _ in pkgutil.iter_modules(gym3.__path__):
        if name in NOT_INCLUDED or name.endswith("_test"):
            continue
        theirs, ours = (importlib.import_module(f"{one}.{name}") for one in ("gym3", "gym3lite"))
        for key, value in vars(theirs).items():
            is_own = callable(value) and getattr(value, "__module__", "") == theirs.__name__
            if is_own and not key.startswith("_") and key not in ("main", "pod_equals"):
                assert inspect.isclass(getattr(ours, key)) == inspect.isclass(value)
                if key in gym3.__all__:
                    assert getattr(gym3lite, key) is getattr(ours, key)
                checked.add(f"{name}.{key}")
    assert {"interop.ToGymEnv", "subproc.SubprocError", "viewer.ViewerWrapper"} <= checked
