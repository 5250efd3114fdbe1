import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import uuid
from pathlib import Path

import numpy as np
import psutil
import pytest
from envs import WINDOWS, Scripted

from gym3lite import types, types_np, vectorize_gym

TESTS = Path(__file__).parent
CARTPOLE = {"id": "CartPole-v1"}
# Added to a promised time limit, so that a busy machine fails no test. Hangs last far longer.
SLACK = 4
# What an error says of a worker that ended in these ways, and its exit code.
KILLED = "exited with exit code 9" if WINDOWS else "was killed by SIGKILL"
CRASHED = "access violation" if WINDOWS else "SIGSEGV"
KILLED_CODE, TERMINATED_CODE, CRASHED_CODE = (9, 15, 0xC0000005) if WINDOWS else (-9, -15, -11)

START_METHODS = ["spawn"] if WINDOWS else ["spawn", "fork"]
SPARE_SIGNAL = signal.SIGBREAK if WINDOWS else signal.SIGUSR1

posix, windows = pytest.mark.posix, pytest.mark.windows


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def needs(*modules):
    return pytest.mark.needs(*modules)


def case(*values, modules=(), name=None):
    return pytest.param(
        *values, marks=[needs(*modules)] if modules else [], id=name or str(values[0])
    )


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_same(found, expected, where="value"):
    """Equal in structure, dtype and every bit."""
    if isinstance(expected, dict):
        assert set(found) == set(expected), where
        for key in expected:
            assert_same(found[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, tuple | list) or getattr(expected, "dtype", 0) == np.dtype(object):
        assert len(found) == len(expected), where
        for index, (one, other) in enumerate(zip(found, expected, strict=True)):
            assert_same(one, other, f"{where}[{index}]")
    elif isinstance(expected, np.ndarray | np.generic):
        found = np.asarray(found)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), where
        assert np.array_equal(found, expected, equal_nan=expected.dtype.kind == "f"), where
    else:
        assert found == expected, where


def row(tree, index):
    return types.multimap(lambda leaf: leaf[index], tree)


def actions(env, steps, seed=0):
    rng = np.random.default_rng(seed)
    return [types_np.sample(env.ac_space, (env.num,), rng) for _ in range(steps)]


def step(env):
    env.act(np.ones(env.num, int))
    return env.observe()


def in_worker(function, **options):
    with vectorize_gym(1, Scripted, **options) as env:
        return env.callmethod("run", [function])[0]


def play(env, plan):
    """All that the env shows now and after each action."""
    shown = [(*env.observe(), env.get_info())]
    for ac in plan:
        env.act(ac)
        shown.append((*env.observe(), env.get_info()))
    return shown


def eventually(condition, seconds=5 + SLACK):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def within(seconds):
    started = time.monotonic()
    yield
    assert time.monotonic() - started < seconds + SLACK


def before_call(patch, owner, name, action, skip=0):
    """Run `action` once, just before a call of this method. `skip` calls pass first."""
    method, calls = getattr(owner, name), itertools.count()

    def preceded(*args, **kwargs):
        if next(calls) == skip:
            action()
        return method(*args, **kwargs)

    patch.setattr(owner, name, preceded)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def signal_own_process(number):
    """From any thread."""
    if WINDOWS:  # where `os.kill` would end it
        signal.raise_signal(number)
    else:
        os.kill(os.getpid(), number)


def count_descriptors():
    if not WINDOWS:
        return psutil.Process().num_fds()
    count = 0  # Wine does not tell, so try each handle
    for handle in range(4, 4096, 4):
        with contextlib.suppress(OSError):
            os.get_handle_inheritable(handle)
            count += 1
    return count


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def end_own_resource_tracker():
    """It removes shared memory when a worker ends, unless it is killed first, which is a race."""
    from multiprocessing.resource_tracker import _resource_tracker

    if _resource_tracker._pid:
        _resource_tracker._stop()


def python_environment(**more):
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS.parent)]), **more}


def without_display():
    hidden = "DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"
    return {key: text for key, text in python_environment().items() if key not in hidden}


def start_script(code, prefix=(), flags=(), **options):
    Path("script.py").write_text(textwrap.dedent(code), "utf-8")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*prefix, sys.executable, *flags, "script.py"]
    return subprocess.Popen(command, **{**pipes, "env": python_environment(), **options})


def run_script(code, returncode=0, **options):
    with start_script(code, **options) as process:
        try:
            out, err = process.communicate(timeout=100)
        finally:
            process.kill()
    assert process.returncode == returncode, out + err
    return out, err


MARK = "GYM3LITE_TEST_MARK"


def _may_have_in_environment(text):
    """The ids of such processes. psutil takes ten times as long, because it parses every one."""
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if WINDOWS or text.encode() in _read(f"/proc/{pid}/environ"):
                yield pid


def _read(path):
    with open(path, "rb", 0) as file:
        return file.read()


def _count_children():
    with contextlib.suppress(ChildProcessError):  # there is none, so nothing needs to be searched
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return len(psutil.Process().children())
    return 0


class Resources:
    """Marks the environment, so that even orphaned descendants can be told from strangers.

    :param folder: tells forks of this process, whose marks cannot be seen, by their directory
    """

    def __init__(self, folder=None):
        self._folder = folder
        self.mark = os.environ[MARK] = uuid.uuid4().hex
        self._before = self.held()

    def processes(self, but_script=False):
        found = []
        for pid in _may_have_in_environment(self.mark):
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                ours = process.environ().get(MARK) == self.mark
                ours = ours and process.pid != os.getpid()  # Windows shows our present variables
                if ours and not (but_script and process.cmdline()[-1:] == ["script.py"]):
                    found.append(process)
        return [*found, *self._forks()]

    def _forks(self):
        command = self._folder and not WINDOWS and _read("/proc/self/cmdline")
        for pid in set(psutil.pids()) - {os.getpid()} if command else ():
            with contextlib.suppress(OSError, psutil.Error):
                is_here = os.readlink(f"/proc/{pid}/cwd") == str(self._folder)
                if is_here and _read(f"/proc/{pid}/cmdline") == command:
                    yield psutil.Process(pid)

    def held(self):
        threads = sum(thread.name == "gym3lite" for thread in threading.enumerate())
        if WINDOWS:  # windows/test_processes.py counts the handles
            files = list(Path(tempfile.gettempdir()).glob("gym3lite-*"))
            return {"threads": threads, "files": len(files)}
        mappings = Path("/proc/self/maps").read_text().splitlines()  # far quicker than psutil
        return {
            "descriptors": count_descriptors(),
            "children": _count_children(),
            "threads": threads,
            "mappings": sum("(deleted)" in line and "/sem." not in line for line in mappings),
        }

    def assert_restored(self):
        left = [] if eventually(lambda: not self.processes()) else self.processes()
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        assert not left
        grown = {name: count for name, count in self.held().items() if count > self._before[name]}
        assert not grown, grown
