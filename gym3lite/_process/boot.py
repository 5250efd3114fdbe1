"""The first code that a new interpreter runs. It makes imports find what the caller's would.

It comes as bytecode, because until it has run, gym3lite may not be importable and a `json.py` in
the working directory would be. So it imports nothing at the top but `sys`.
"""

import sys

# On the command line: import only the modules that are asked for, and not all of the package.
BARE_PACKAGE = "--bare-package"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import FrameType


class _SameFileFinder:
    """Finds a module that the caller has imported in the file where the caller found it.

    A search could now give another, if the caller has since changed its directory or its path.
    Only a folder that was put before the caller's path is searched first.
    """

    def __init__(self, origins: dict[str, str], path: list[str]) -> None:
        from importlib.machinery import PathFinder
        from importlib.util import spec_from_file_location
        from os.path import isfile

        self._origins = origins
        self._spec_for = spec_from_file_location
        self._is_file = isfile
        self._search = PathFinder.find_spec
        self._path = path

    def find_spec(self, name: str, path: object, target: object = None) -> "ModuleSpec | None":
        origin = self._origins.get(name)
        if not origin or name in sys.modules or self._is_importing(name):
            return None
        callers_entries = (index for index, entry in enumerate(sys.path) if entry in self._path)
        put_first = sys.path[: next(callers_entries, None)]
        if (spec := self._search(name, put_first)) and spec.loader:
            return spec
        return self._spec_for(name, origin) if self._is_file(origin) else None

    def _is_importing(self, name: str) -> bool:
        """OpenCV's package imports another module of its own name, from another folder."""
        frame = _callers_frame()
        while frame and frame.f_globals.get("__name__") != name:
            frame = frame.f_back
        return frame is not None


def _callers_frame() -> "FrameType | None":
    """Not with `inspect`, which is slow to import, and whose import would call the finder."""
    try:
        raise RuntimeError
    except RuntimeError as error:
        return error.__traceback__.tb_frame.f_back if error.__traceback__ else None


def boot(path: list[str], callers_variable: str, origins: dict[str, str], script: bytes) -> None:
    """Set up imports, and call `main(argument, script)` in the module on the command line.

    :param callers_variable: the caller's PYTHONPATH, to which `worker_env` may have added
    :param script: the pickled ScriptSettings, for `main`
    """
    module, argument = sys.argv[-2:]
    sys.path[:] = filter(None, sys.path)  # `-c` has put the working directory first
    import gc
    import os
    from importlib import import_module
    from importlib.machinery import PathFinder
    from importlib.util import find_spec, module_from_spec

    sys.meta_path.insert(sys.meta_path.index(PathFinder), _SameFileFinder(origins, path))
    known = "", *callers_variable.split(os.pathsep)
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:] = [entry for entry in given if entry not in known] + path
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(line_buffering=True)  # also into a pipe or a file
    if BARE_PACKAGE in sys.argv and (package := find_spec("gym3lite")):
        sys.modules["gym3lite"] = module_from_spec(package)
    gc.disable()  # imports make many objects but no garbage, so collections only waste time
    main = import_module(module).main
    gc.freeze()
    gc.enable()
    main(argument, script)
