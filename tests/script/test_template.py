"""Workers are forked from a template that has done their imports, where that cannot show."""

import gzip
import importlib
import os
import shutil
import subprocess
import sys
import textwrap
import uuid
from contextlib import ExitStack
from pathlib import Path

import gymnasium
import protocols
import psutil
import pytest
from envs import Scripted
from helpers import eventually, missing, needs, start_script

from gym3lite import SubprocError, vectorize_gym

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.fixture
def write_module(monkeypatch):
    """The module notes each time that it is imported. Its code does not run in this process."""
    monkeypatch.syspath_prepend(Path.cwd())

    def write(code=""):
        name = f"module_{uuid.uuid4().hex}"
        Path(f"{name}.py").write_text(
            "import os, random, time, numpy as np, envs\n"
            "class Env(envs.Scripted):\n"
            "    def get(self): return get()\n"
            f"with open('{name}.imports', 'a') as log: log.write('x')\n"
            "if 'IS_WORKER' in os.environ:\n" + textwrap.indent(code or "pass", "    ")
        )
        importlib.invalidate_caches()
        return name

    return write


def imports(name):
    return len(Path(f"{name}.imports").read_text())


def start(env_fn, **options):
    return vectorize_gym(2, env_fn, num_workers=2, worker_env={"IS_WORKER": 1}, **options)


def got(name):
    with start(__import__(name).Env) as env:
        return env.callmethod("get")


def test_a_module_is_imported_once_for_all_workers_and_their_replacements(write_module):
    name = write_module("import logging; logging.warning('harmless')")
    with start(__import__(name).Env, max_restarts=1) as env:
        psutil.Process(env.callmethod("run", [os.getpid] * 2)[0]).kill()
        env.callmethod("run", [int] * 2)
    assert imports(name) == 2  # here, and in the template


def test_a_module_is_imported_by_each_worker_where_there_are_no_forks(write_module, monkeypatch):
    protocols.portable(monkeypatch)
    start(__import__(name := write_module()).Env).close()
    assert imports(name) == 3


KEPT_OPEN = {
    "in a class": "Env.log = open(path, 'w'); Env.log.write('kept')",
    "in a library": "np.log_file = open(path, 'w'); np.log_file.write('kept')",
    "by garbage": "np.shared = open(path, 'w'); np.h = h = Helper(); h.ring = h",
    "beside an odd class": "np.odd = Odd('Odd', (), {})(); save(path)",
    "compressed": "np.log_file = gzip.open(path + '.gz', 'wt'); np.log_file.write('kept')",
    "by a finaliser": "diary.file = open(path, 'w')",
    "by a reference": "globals()['last'] = Env(); np.ref = weakref.ref(last, partial(save, path))",
    "by an exit handler": "atexit.register(save, path)",
    "by a thread": "threading.Timer(0.5, save, [path]).start()",
    "in C": "libc.fputs(b'kept', ctypes.c_void_p(libc.fopen(path.encode(), b'w')))",
}


@pytest.mark.parametrize("imports", ["", pytest.param("import torch", marks=needs("torch"))])
def test_what_is_never_closed_is_written_at_the_end(imports, write_module):
    code = textwrap.dedent(f"""
        import atexit, ctypes, gzip, threading, weakref
        from functools import partial
        {imports}
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        class Diary:
            def __del__(self): self.file.write('kept')
        diary = Diary()
        class Helper:
            def __del__(self): np.shared.write('kept')
        class Odd(type):
            __eq__ = type.__eq__
        def save(path, *_):
            with open(path, 'w') as file: file.write('kept')
        def get():
    """)
    for name, line in KEPT_OPEN.items():
        code += f"    path = f'{name} {{os.getpid()}}.log'; {line}\n"
    got(write_module(code))
    for name in KEPT_OPEN:
        opener = gzip.open if name == "compressed" else open
        with ExitStack() as files:
            logs = [files.enter_context(opener(path, "rt")) for path in Path().glob(f"{name} *")]
            assert [log.read() for log in logs] == ["kept"] * 2, name


def test_a_daemon_thread_sees_nothing_of_the_exit(write_module, capfd):
    code = textwrap.dedent("""
        import threading
        LEVEL = 7
        class Slow:
            def __del__(self, sleep=time.sleep): sleep(0.1)
        def beat():
            np.first, np.log, np.last = Slow(), open(f'{os.getpid()}.log', 'w', 1), Slow()
            while True:
                np.log.write(f'{LEVEL}\\n')
                time.sleep(0.001)
        def get():
            threading.Thread(target=beat, daemon=True).start()
            time.sleep(0.2)
    """)
    got(write_module(code))
    assert [set(path.read_text().split()) for path in Path().glob("*.log")] == [{"7"}] * 2
    assert capfd.readouterr().err == ""


@needs("torch")
@pytest.mark.parametrize("order", ["{load}; import torch", "import torch; {load}"])
def test_a_native_librarys_exit_handler_runs_beside_torch(order, write_module):
    Path("sim.c").write_text("""
        #include <stdio.h>
        #include <stdlib.h>
        static int has_stepped;
        static void save(void) { if (has_stepped) fputs("kept ", fopen("sim.log", "a")); }
        __attribute__((constructor)) static void start(void) { atexit(save); }
        int step(void) { return has_stepped = 1; }
    """)
    if not shutil.which("cc"):
        missing("no C compiler is installed")
    subprocess.run("cc -shared -fPIC sim.c -o libsim.so".split(), check=True)
    load = "import ctypes; sim = ctypes.CDLL('./libsim.so')"
    got(write_module(f"{order.format(load=load)}\ndef get(): return sim.step()"))
    assert Path("sim.log").read_text() == "kept kept "


@needs("torch")
def test_a_native_exit_keeps_its_code_after_torch(write_module):
    with pytest.raises(SubprocError, match="exit code 3"):
        got(write_module("import ctypes, torch\ndef get(): ctypes.CDLL(None).exit(3)"))


def test_the_template_builds_no_env():
    class Building:
        def __reduce__(self):
            return os.getpid, ()

    with start(lambda pid=Building(): Scripted(result=pid)) as env:  # noqa: B008
        assert env.call_on_envs([lambda env: env.result == os.getpid()] * 2) == [True, True]


@pytest.mark.parametrize(
    "value",
    [
        "np.random.default_rng().random()",
        "np.random.random()",
        "random.random()",
        "random.Random().random()",
        "(rng := np.random.default_rng(time.time_ns())).random()",
        "__import__('uuid').uuid4()",
        "__import__('tempfile').TemporaryDirectory().name",
        "os.getpid()",
        "time.time_ns()",
        "(A := type('A', (), {'rng': np.random.default_rng(time.monotonic_ns())})).rng.random()",
    ],
)
def test_what_a_module_makes_for_its_process_is_not_shared(value, write_module):
    assert len(set(got(write_module(f"VALUE = {value}\nget = lambda: VALUE")))) == 2


@pytest.mark.parametrize("generator", ["random", "np.random"])
def test_a_module_that_seeds_is_shared_but_not_its_stream(generator, write_module):
    name = write_module(f"{generator}.seed(3)\nget = {generator}.random")
    assert (len(set(got(name))), imports(name)) == (2, 2)


def test_a_module_that_picks_a_free_port_is_imported_by_each(write_module):
    code = "import socket\nwith socket.socket() as one: one.bind(('127.0.0.1', 0))\nget = int"
    got(name := write_module(code))
    assert imports(name) == 4  # here, in a template that gives up, and in both


def test_a_module_keeps_the_real_functions_that_it_imports(write_module):
    name = write_module("from time import time as now\nget = lambda: now is time.time")
    assert (got(name), imports(name)) == ([True, True], 2)


def test_a_modules_replacement_of_the_clock_is_kept(write_module):
    assert got(write_module("time.time = lambda: 7.0\nget = lambda: time.time()")) == [7, 7]


OWN_RESOURCES = {
    "thread": "import threading\n"
    "(thread := threading.Thread(target=time.sleep, args=[99], daemon=True)).start()\n"
    "get = thread.is_alive",
    "file": "file = open(__file__, 'rb', 0)\nget = lambda: file.read(6) == b'import'",
    "memory": "import mmap\nmemory = mmap.mmap(-1, 1)\n"
    "def get():\n    memory[0] += 1\n    time.sleep(0.1)\n    return memory[0] == 1",
    "child": "import subprocess\nchild = subprocess.Popen(['sleep', '99'])\n"
    "get = lambda: child.poll() is None",
}


@pytest.mark.parametrize("kind", OWN_RESOURCES)
def test_threads_files_memory_and_children_from_an_import_are_not_shared(kind, write_module):
    assert got(write_module(OWN_RESOURCES[kind])) == [True, True]


def test_a_thread_from_before_any_import_means_fresh_interpreters(monkeypatch):
    Path("sitecustomize.py").write_text(f"import time\n{OWN_RESOURCES['thread']}")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    with start(Scripted) as env:
        assert env.callmethod("run", [lambda: sys.modules["sitecustomize"].get()] * 2) == [True] * 2


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("1 / 0", "raised .*ZeroDivisionError"),
        ("envs.FAULTS['segfault']()", r"worker \d+ .*SIGSEGV"),
    ],
)
def test_an_import_that_fails_is_the_envs_failure(code, complaint, write_module):
    with pytest.raises(SubprocError, match=f"^env . .*{complaint}"):
        got(write_module(code))


@pytest.mark.slow
@pytest.mark.parametrize("number", [2, 9], ids=["interrupted", "killed"])
def test_a_template_that_hangs_in_an_import_ends_with_its_caller(number, write_module, no_leaks):
    name = write_module("open('hanging', 'w').close(); envs.FAULTS['gil']()")
    code = f"""
        import gym3lite, {name}
        gym3lite.vectorize_gym(2, {name}.Env, worker_env=dict(IS_WORKER=1))
    """
    with start_script(code) as caller:
        assert eventually(Path("hanging").exists, 30)
        caller.send_signal(number)
        assert caller.wait(30) == -number
        assert eventually(lambda: not no_leaks.processes())


@pytest.mark.slow
def test_an_import_that_hangs_times_out(write_module, monkeypatch):
    for module in "_process.link", "_engine.remote":
        monkeypatch.setattr(f"gym3lite.{module}.IMPORT_SECONDS", 3)
    with pytest.raises(TimeoutError, match="timed out in its constructor"):
        start(__import__(write_module("time.sleep(1000)")).Env, timeout=0.1)


def test_an_import_inside_one_env_fn_does_not_reach_the_others(write_module):
    names = {"Scripted": Scripted, "__name__": "__main__"}
    exec(f"def make():\n    import {(name := write_module())}\n    return Scripted()", names)
    with start([names["make"], Scripted]) as env:
        assert env.callmethod("run", [lambda: name in sys.modules] * 2) == [True, False]


def test_worker_init_comes_before_the_envs_module(write_module):
    name = write_module("PORT = os.environ.get('PORT')\nget = lambda: PORT")
    with start(__import__(name).Env, worker_init=lambda i: os.environ.update(PORT=str(i))) as env:
        assert env.callmethod("get") == ["0", "1"]


def test_the_module_of_an_id_is_imported_ahead(write_module):
    spec = gymnasium.envs.registration.EnvSpec("Own-v0", f"{(name := write_module())}:Env")
    vectorize_gym(2, env_kwargs={"id": spec}, num_workers=2).close()
    assert imports(name) == 1


@needs("torch")
@pytest.mark.parametrize(
    ("line", "is_shared"), [("", True), ("torch.manual_seed(3)", True), ("torch.rand(1)", False)]
)
def test_torch_is_shared_but_not_its_stream(line, is_shared, write_module):
    name = write_module(
        "WAS_THERE = 'torch' in __import__('sys').modules\n"
        f"import torch\n{line}\n"
        "get = lambda: (WAS_THERE, torch.rand(1).item())"
    )
    (was_there, draw), (_, other) = got(name)
    assert draw != other
    assert (was_there, imports(name)) == ((False, 2) if is_shared else (True, 4))


@needs("stable_baselines3", "tensorboard")
def test_stable_baselines3_is_shared_beside_tensorboard(write_module):
    got(name := write_module("import stable_baselines3.common.monitor\nget = int"))
    assert imports(name) == 2


@needs("torch")
def test_torch_is_not_imported_ahead_of_the_variables_that_a_module_sets(write_module):
    code = "os.environ.update(OMP_NUM_THREADS='2', MKL_NUM_THREADS='2'); random.random()\n"
    assert got(write_module(f"{code}import torch\nget = torch.get_num_threads")) == [2, 2]
