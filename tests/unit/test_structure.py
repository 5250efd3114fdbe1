"""Rules of the layout that the linters cannot state."""

import ast
import configparser
from pathlib import Path

from helpers import TESTS

import gym3lite

PACKAGE = Path(gym3lite.__file__).parent
MODULES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in PACKAGE.rglob("*.py")
}

SYSTEM_MODULES = set(
    "_winapi ctypes faulthandler fcntl msvcrt resource select signal subprocess".split()
)
PORTABLE_OS_NAMES = set("PathLike environ fspath getcwd getpid link listdir path pathsep".split())


def uses_the_system(node):
    if isinstance(node, ast.Import):
        return any(alias.name in SYSTEM_MODULES for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        return node.module in SYSTEM_MODULES | {"os"}
    is_of_os = isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "os"
    return is_of_os and node.attr not in PORTABLE_OS_NAMES


def test_only_the_platform_files_make_system_calls():
    users = [name for name, tree in MODULES.items() if any(map(uses_the_system, ast.walk(tree)))]
    users.remove("_interrupts/signals.py")  # it is for every platform
    users.remove("wrappers/video_recorder.py")  # it only runs ffmpeg, which works on any
    assert users
    assert [name for name in users if not name.startswith("_process/system/")] == []


def test_the_root_holds_no_private_module():
    assert [path.name for path in PACKAGE.glob("_[!_]*.py")] == []


def test_every_class_says_its_job():
    classes = [
        node
        for tree in MODULES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    ]
    assert [node.name for node in classes if not ast.get_docstring(node)] == []


def test_every_requirement_of_a_users_extra_has_a_floor():
    """CI tests only the newest version of one that has none."""
    config = configparser.ConfigParser()
    config.read(TESTS.parent / "setup.cfg")
    extras = config["options.extras_require"]
    for name in extras.keys() - {"lint", "test", "test-core"}:
        for requirement in extras[name].strip().splitlines():
            assert ">=" in requirement or requirement.startswith("gymnasium["), name
