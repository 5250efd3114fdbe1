"""A worker has the caller's flags and arguments, and imports what the caller would."""

import importlib.util
import os
import signal
import sys
import time
from pathlib import Path

import pytest
from envs import Faulty, count_closed
from helpers import in_worker, needs, posix, python_environment, run_script, step

from gym3lite import vectorize_gym


def test_a_worker_has_the_callers_interpreter_flags():
    code = """
        import sys, helpers
        def flags():
            options = sys.warnoptions, sorted(sys._xoptions.items()), sys.__stdout__.write_through
            return sys.flags.optimize, sys.flags.bytes_warning, *options
        print(helpers.in_worker(flags))
    """
    flags = ["-O", "-b", "-u", "-W", "ignore::FutureWarning", "-X", "utf8", "-X", "own=1"]
    out, _ = run_script(code, flags=flags, env=python_environment(PYTHONUNBUFFERED=""))
    assert out.startswith("(1, 1, ['ignore::FutureWarning'")
    assert out.endswith("[('own', '1'), ('utf8', True)], True)\n")


def test_annotations_may_name_what_only_a_type_checker_imports():
    """From Python 3.14 they need no future import, but reading them raises NameError."""
    future = "from __future__ import annotations" if sys.version_info < (3, 14) else ""
    code = f"""
        {future}
        import dataclasses, typing, envs, gym3lite
        if typing.TYPE_CHECKING:
            from torch import Tensor

        @dataclasses.dataclass
        class Score:
            value: Tensor

        def power(base: Tensor, exponent=3, *, start=1) -> Tensor:
            return base * power(base, exponent - 1) if exponent else start

        class Annotated(envs.Counter):
            def reset(self, **kwargs: Tensor):
                return super().reset(**kwargs)

            def score(self, base: Tensor):
                return Score(power(base)).value, power.__annotations__

        with gym3lite.vectorize_gym(1, Annotated) as env:
            print(*env.callmethod("score", [2])[0])
    """
    assert run_script(code) == ("8 {'base': 'Tensor', 'return': 'Tensor'}\n", "")


def test_a_worker_sees_the_callers_command_line(monkeypatch):
    Path("levels.py").write_text(
        "import argparse\n"
        "parser = argparse.ArgumentParser()\n"
        "parser.add_argument('--level', default='easy')\n"
        "LEVEL = parser.parse_args().level\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "argv", ["train.py", "--level", "hard"])
    assert in_worker(lambda: __import__("levels").LEVEL) == "hard"


def test_a_print_into_a_pipe_comes_at_once():
    code = """
        import os, envs, gym3lite
        with gym3lite.vectorize_gym(1, envs.Scripted) as env:
            env.callmethod("run", [print], ["from the env"])
            os.write(1, b"from the script\\n")
    """
    out, _ = run_script(code, env=python_environment(PYTHONUNBUFFERED=""))
    assert out == "from the env\nfrom the script\n"


@pytest.mark.parametrize("on_the_path", [False, True])
def test_files_named_like_standard_modules_are_not_run(on_the_path, monkeypatch):
    for name in "json", "types", "enum", "random":
        Path(f"{name}.py").write_text("open('was run', 'w')")
    path = list(filter(None, sys.path))
    monkeypatch.setattr(sys, "path", ["", *path] if on_the_path else path)
    assert in_worker(lambda: 7) == 7
    assert not Path("was run").exists()


def test_a_module_that_is_no_longer_on_the_path_is_found(monkeypatch):
    Path("configs").mkdir()
    Path("configs/loaded_by_hand.py").write_text("def answer():\n    return 42")
    spec = importlib.util.spec_from_file_location("loaded_by_hand", "configs/loaded_by_hand.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    monkeypatch.chdir("configs")
    assert in_worker(module.answer) == 42


@needs("cv2")
def test_a_package_can_import_another_module_of_its_own_name():
    import cv2

    assert in_worker(lambda: __import__("cv2").getBuildInformation()) == cv2.getBuildInformation()


def test_sys_path_may_be_huge_and_hold_non_strings(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, None, Path("a"), *["/long" * 200] * 300])
    assert in_worker(lambda: sys.path[-301]) == "a"


@pytest.mark.parametrize("by_variable", [False, True])
def test_a_folder_that_is_put_first_for_the_worker_is_searched_first(by_variable, monkeypatch):
    for owner in "script", "simulator":
        Path(owner).mkdir()
        Path(owner, "utils.py").write_text(f"OWNER = {owner!r}")
    monkeypatch.syspath_prepend("script")
    assert __import__("utils").OWNER == "script"

    def owner():
        sys.path[:0] = [] if by_variable else ["simulator"]
        return __import__("utils").OWNER

    try:
        variables = {"PYTHONPATH": "simulator" if by_variable else ""}
        assert in_worker(owner, worker_env=variables) == "simulator"
    finally:
        del sys.modules["utils"]


def test_a_relative_path_entry_survives_a_change_of_directory():
    Path("lib/namespace").mkdir(parents=True)
    for name in "imported", "not_yet", "namespace/module":
        Path(f"lib/{name}.py").write_text(f"def name():\n    return {name!r}")
    code = """
        import os, sys, helpers
        sys.path.insert(0, "lib")
        import imported, namespace.module
        os.chdir("/")
        functions = imported.name, namespace.module.name, lambda: __import__("not_yet").name()
        print(*helpers.in_worker(lambda: [function() for function in functions]))
    """
    assert run_script(code) == ("imported namespace/module not_yet\n", "")


@pytest.mark.usefixtures("no_leaks")
@pytest.mark.parametrize("forks", [True, False])
@posix
def test_sys_executable_may_be_a_launcher(forks, monkeypatch):
    launcher = Path("launcher").absolute()
    launcher.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit 0\n')
    launcher.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(launcher))
    monkeypatch.setattr("gym3lite._process.system.CAN_FORK", forks)
    with vectorize_gym(1, Faulty, max_restarts=1) as env:
        (pid,) = env.callmethod("pid")
        time.sleep(0.1)  # an idle worker makes sure that it is no orphan
        assert env.callmethod("pid") == [pid]
        os.kill(pid, signal.SIGKILL)
        step(env)
        assert f"worker {pid} was killed by SIGKILL" in env.get_info()[0]["restarted"]
    assert count_closed() == 1
