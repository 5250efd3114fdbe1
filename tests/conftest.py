import collections
import contextlib
import gc
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import zlib

import protocols
import pytest
from helpers import MARK, WINDOWS, Resources, missing
from hypothesis import HealthCheck, settings

os.environ.setdefault("MUJOCO_GL", "disable")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


collect_ignore = (
    [
        "faults/disturbed",
        "faults/test_worker_process.py",
        "script/test_fork.py",
        "script/test_template.py",
    ]
    if WINDOWS
    else ["windows"]
)


def pytest_addoption(parser):
    parser.addoption("--part", default="0/1", help="I/N runs every Nth test, from number I on")
    parser.addoption("--one-case", action="store_true", help="of each parametrised test")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("part").split("/"))
    items[:] = [one for one in items if not (WINDOWS and one.get_closest_marker("posix"))]
    if config.getoption("one_case"):
        items[:] = one_case_of_each(items)
    items[:] = items[index::count]


def one_case_of_each(items):
    """The test's name picks it, so that it is not always the first. On Windows, some keep all."""
    cases = collections.defaultdict(list)
    for item in items:
        keeps_all = WINDOWS and item.get_closest_marker("windows")
        cases[item.nodeid if keeps_all else item.nodeid.partition("[")[0]].append(item)
    return [own[zlib.crc32(name.encode()) % len(own)] for name, own in cases.items()]


_frozen_modules = 0


def freeze_new_imports():
    """Else each leak check walks all that has been imported."""
    global _frozen_modules
    if len(sys.modules) > _frozen_modules + 50:
        gc.collect()
        gc.freeze()
        _frozen_modules = len(sys.modules)


def pytest_runtest_setup(item):
    freeze_new_imports()
    for marker in item.iter_markers("needs"):
        for module in marker.args:
            if importlib.util.find_spec(module) is None:
                missing(f"{module} is not installed")


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # ViZDoom writes into the working directory


@pytest.fixture(params=protocols.ALL, ids=lambda force: force.__name__)
def protocol(request, monkeypatch):
    """Runs the test once for each way in which a step can reach a worker."""
    request.param(monkeypatch)
    return request.param


@pytest.fixture
def display():
    if not shutil.which("Xvfb") or not shutil.which("xdotool"):
        missing("Xvfb and xdotool are not installed")
    # Without -noreset, it restarts after each screenshot, and may then refuse a program.
    command = "Xvfb -displayfd 1 -noreset -nolisten tcp -screen 0 768x768x24".split()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f":{server.stdout.readline().strip()}"
        finally:
            server.terminate()


@pytest.fixture(autouse=True)
def _unhandled_sigterm():
    """pygame leaves a handler behind, and workers outlive what their caller handles."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr("gym3lite._engine.limits.usable_cores", lambda: 2)


@pytest.fixture
def no_leaks(tmp_path):
    """Fails the test if it leaves a process, a descriptor, a thread or shared memory behind."""
    gc.collect()
    resources = Resources(tmp_path)
    yield resources
    resources.assert_restored()


@pytest.fixture(scope="module")
def share(tmp_path_factory):
    """`share(make, *args)` starts a batch for a module's fixture, as a test would start it.

    It is closed after the module's last test, and must then leave nothing behind.
    """
    gc.collect()
    resources, folder = Resources(), tmp_path_factory.mktemp("shared")

    def start(make, *args, **kwargs):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            patch.setenv(MARK, resources.mark)
            return batches.enter_context(contextlib.closing(make(*args, **kwargs)))

    with contextlib.ExitStack() as batches:
        yield start
    resources.assert_restored()
