"""Halves the time that a worker needs to start under Wine, where looking at a file is slow.

tests/wine installs this as `sitecustomize`. Imports search as usual, but what they ask about the
files of the installation, which do not change during a run, is answered from one file.
"""

import _frozen_importlib_external as importing
import marshal
import os
import sys

_CACHE = os.path.join(sys.base_prefix, "imports.cache")
_stat = importing._path_stat
_read = importing.FileLoader.get_data
_stats = {}
_contents = {}
if os.path.exists(_CACHE):
    with open(_CACHE, "rb") as _file:
        _stats, _contents = marshal.loads(_file.read())


class _Stat:
    def __init__(self, *fields):
        self.st_mode, self.st_mtime, self.st_size = fields


def _cached_stat(path):
    if not path.startswith(sys.base_prefix):
        return _stat(path)
    if path not in _stats:
        found = _stat(path)
        _stats[path] = found.st_mode, found.st_mtime, found.st_size
    return _Stat(*_stats[path])


def _cached_read(loader, path):
    if not (path.startswith(sys.base_prefix) and path.endswith(".pyc")):
        return _read(loader, path)
    if path not in _contents:
        _contents[path] = _read(loader, path)
    return _contents[path]


importing._path_stat = _cached_stat
importing.FileLoader.get_data = _cached_read


def fill():
    """Note what a worker imports. A first interpreter writes the bytecode files."""
    import subprocess

    imports = "import gymnasium.envs.classic_control, gym3lite._process.supervisor, "
    imports += "gym3lite._process.worker"
    subprocess.run([sys.executable, "-I", "-c", imports], check=True)
    exec(imports, {})
    with open(_CACHE, "wb") as file:
        marshal.dump((_stats, _contents), file)
