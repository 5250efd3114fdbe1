"""The first code that a new interpreter runs. It makes imports find what the caller's would.

It comes as bytecode, because until it has run, gym3lite may not be importable and a `json.py` in
the working directory would be. So it imports nothing at the top but `sys`.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class _SameFileFinder:
    """Finds a module that the caller has imported in the file where the caller found it.

    A search could now give another, if the caller has since changed its directory or its path.
    """

    def __init__(self, origins: dict[str, str]) -> None:
        from importlib.util import spec_from_file_location
        from os.path import isfile

        self._origins, self._spec_for, self._is_file = origins, spec_from_file_location, isfile

    def find_spec(self, name: str, path: object, target: object = None) -> "ModuleSpec | None":
        if name in self._origins and name not in sys.modules and not self._is_importing(name):
            origin = self._origins[name]
            return self._spec_for(name, origin) if self._is_file(origin) else None
        return None

    def _is_importing(self, name: str) -> bool:
        """OpenCV's package imports another module of its own name, from another folder."""
        frame = sys._getframe().f_back
        while frame and frame.f_globals.get("__name__") != name:
            frame = frame.f_back
        return frame is not None


def boot(path: list[str], argv: list[str], origins: dict[str, str], script: bytes) -> None:
    """Then call `main` in the module that the command line names, with the argument after it.

    :param script: the pickled ScriptSettings, for `main`
    """
    module, argument = sys.argv[-2:]
    sys.path[:] = filter(None, sys.path)  # `-c` has put the working directory first
    from importlib import import_module
    from importlib.machinery import PathFinder

    sys.meta_path.insert(sys.meta_path.index(PathFinder), _SameFileFinder(origins))
    sys.path[:], sys.argv[:] = path, argv
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(line_buffering=True)  # also into a pipe or a file
    import_module(module).main(argument, script)
