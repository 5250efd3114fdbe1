"""A script is imported for its spawned workers if its `__main__` guard makes that safe."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from envs import WINDOWS
from helpers import needs, python_environment, run_script

TOP = """
import multiprocessing, os, threading, gymnasium, envs, gym3lite
with open("runs", "a") as file: file.write("x")
gymnasium.patched = True

def ask(question, num=2, **options):
    with gym3lite.vectorize_gym(num, envs.Scripted, num_workers=num, **options) as env:
        return env.callmethod("run", [question] * num)

def main():
    print(*ask(lambda: hasattr(gymnasium, "patched")))
"""
IMPORTS = 2 if WINDOWS else 1  # for two workers


def runs():
    return len(Path("runs").read_text())


@pytest.mark.parametrize(
    "ending",
    [
        "if __name__ == '__main__':\n    main()",
        "if '__main__' == __name__ and True: main()",
        "if __name__ in ['__main__']:\n    try: main()\n    finally: pass",
        "if __name__ == '__main__':\n    (t := threading.Thread(target=main)).start(); t.join()",
        "if __name__ == '__main__':\n    main()\nassert __name__ == '__main__'",
    ],
)
def test_a_guarded_script_is_imported_once(ending):
    assert (run_script(TOP + ending), runs()) == (("True True\n", ""), 1 + IMPORTS)


@pytest.mark.parametrize(
    "ending",
    [
        "main()",
        "if __name__ == '__main__': pass\nmain()",
        "if __name__ != '__main__': pass\nelse: main()",
        "if __name__ in ('__main__', '__mp_main__'): main()",
        "ask(int)\nif __name__ == '__main__': main()",
    ],
)
def test_a_script_that_would_build_its_batch_again_is_not_imported(ending):
    assert (run_script(TOP + ending), runs()) == (("False False\n", ""), 1)


def test_a_module_that_is_run_by_name_can_import_its_neighbours():
    Path("project").mkdir()
    Path("project/neighbour.py").touch()
    Path("project/train.py").write_text(
        f"from . import neighbour\n{TOP}if __name__ == '__main__': main()"
    )
    command = [sys.executable, "-m", "project.train"]
    assert subprocess.check_output(command, env=python_environment(), text=True) == "True True\n"


def test_a_spawned_child_and_a_worker_can_build_batches():
    ending = """
        def nested():
            return ask(lambda: gymnasium.patched, 1)

        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=main)
            child.start()
            child.join()
            print(ask(nested, 1))
    """
    assert run_script(TOP + textwrap.dedent(ending)) == ("True True\n[[True]]\n", "")


def test_a_script_that_is_not_safe_to_share_is_imported_by_each_worker():
    ending = """
        PID = os.getpid()
        gymnasium.is_own_pid = lambda: PID == os.getpid()
        if __name__ == "__main__":
            print(*ask(lambda: gymnasium.is_own_pid()))
    """
    assert run_script(TOP + textwrap.dedent(ending)) == ("True True\n", "")


def test_what_the_guard_has_set_outlasts_the_import():
    Path("config").write_text("read at the top")
    Path("outputs").mkdir()
    ending = """
        open("config").close()
        os.environ.update(LEVEL="top", DEVICE="top")
        SCALE = 1
        gymnasium.scale = lambda: SCALE
        def look():
            return os.environ["LEVEL"], os.environ["DEVICE"], os.getcwd()[-7:], gymnasium.scale()

        if __name__ == "__main__":
            os.environ["LEVEL"] = "guard"
            SCALE = 5
            os.chdir("outputs")
            print(*ask(look, 1, worker_env={"DEVICE": "worker"}), *set(ask(look)))
    """
    expected = "('guard', 'worker', 'outputs', 5) ('guard', 'top', 'outputs', 5)\n"
    assert run_script(TOP + textwrap.dedent(ending)) == (expected, "")


def test_a_class_of_the_script_is_one_class_in_a_worker_and_in_a_state():
    code = """
        import enum, gymnasium, envs, gym3lite

        class Phase(enum.Enum):
            EARLY = 1

        class Game(envs.Counter):
            def __init__(self):
                super().__init__()
                self.phase = Phase.EARLY

            def is_consistent(self):
                return self.phase is Phase.EARLY is gymnasium.known[0].EARLY and args

        gymnasium.known = Phase, Game

        if __name__ == "__main__":
            args = "set under the guard"
            with gym3lite.vectorize_gym(1, Game, use_subproc=False, seed=0) as env:
                state = env.get_state()
            for make in Game, lambda: gymnasium.known[1]():
                with gym3lite.vectorize_gym(1, make) as env:
                    env.set_state(state)
                    state = env.get_state()
                    print(env.call_on_envs([lambda env: type(env) is Game and env.is_consistent()]))
    """
    assert run_script(code) == ("['set under the guard']\n" * 2, "")


@pytest.mark.parametrize("variable", ["", "random", "7"])
def test_all_batches_have_one_hash_seed(variable):
    code = """
        import helpers
        for _ in range(2):
            print(helpers.in_worker(lambda: hash("word")))
        print(hash("word"))
    """
    out, _ = run_script(code, env=python_environment(PYTHONHASHSEED=variable))
    assert len(set(out.split())) == (1 if variable == "7" else 2)


@needs("torch")
def test_torchs_default_dtype_arrives():
    code = """
        import torch, helpers
        torch.set_default_dtype(torch.float16)
        if __name__ == "__main__":
            torch.set_default_dtype(torch.float64)
            print(helpers.in_worker(lambda: torch.ones(1).dtype))
    """
    assert run_script(code) == ("torch.float64\n", "")
