"""The script's warning filters and numpy settings hold in its envs."""

import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from envs import Scripted
from gymnasium.spaces import Box
from helpers import in_worker, run_script, step

from gym3lite import SubprocError, vectorize_gym


def test_an_error_filter_applies_in_workers():
    class OwnWarning(UserWarning):
        pass

    class NarrowerWarning(OwnWarning):
        pass

    warnings.simplefilter("error", OwnWarning)
    in_worker(lambda: warnings.warn("harmless", stacklevel=1))
    with pytest.raises(SubprocError, match="NarrowerWarning: careful"):
        in_worker(lambda: warnings.warn("careful", NarrowerWarning, stacklevel=1))


def test_a_context_aware_filter_applies_in_workers():
    """From Python 3.14 this flag, a free-threaded build's default, keeps it out of `filters`."""
    code = """
        import warnings, gym3lite, helpers
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            try:
                helpers.in_worker(lambda: warnings.warn("careful"))
            except gym3lite.SubprocError as error:
                print(error.remote_type.__name__)
    """
    assert run_script(code, flags=["-X", "context_aware_warnings=1"]) == ("UserWarning\n", "")


def test_an_ignore_filter_applies_in_workers(capfd):
    warnings.filterwarnings("ignore", "quiet")
    in_worker(lambda: [warnings.warn(text, stacklevel=1) for text in ("quiet", "loud")])
    err = capfd.readouterr().err
    assert ("Warning: quiet" in err, "Warning: loud" in err) == (False, True)


def test_a_filter_does_not_import_the_module_of_its_category(monkeypatch):
    Path("heavy.py").write_text("class HeavyWarning(Warning): pass")
    monkeypatch.syspath_prepend(Path.cwd())
    warnings.simplefilter("ignore", __import__("heavy").HeavyWarning)
    assert not in_worker(lambda: "heavy" in sys.modules)


def test_a_constructors_warning_shows_once_for_each_worker():
    Path("wary.py").write_text(
        "import warnings, envs\ndef make(): warnings.warn('only once'); return envs.Counter()"
    )
    code = "import gym3lite, wary; gym3lite.vectorize_gym(5, wary.make, num_workers=1).close()"
    assert run_script(code)[1].count("UserWarning: only once") == 1


def test_numpys_error_settings_apply_in_workers():
    with np.errstate(divide="raise"), pytest.raises(SubprocError, match="FloatingPointError"):
        in_worker(lambda: np.ones(1) / 0)
    with np.errstate(divide="call", call=lambda *_: Path("called").touch()):
        in_worker(lambda: np.ones(1) / 0)
    assert Path("called").exists()


@pytest.mark.parametrize("tiny", [1e-60, np.float64(1e-60), np.array([1e-60])])
def test_our_own_casts_raise_no_numpy_errors(tiny):
    kwargs = {"space": Box(-1, 1, (1,)), "result": lambda: {"ob": np.array([1e-60]), "rew": tiny}}
    with np.errstate(all="raise"), vectorize_gym(1, Scripted, kwargs) as env:
        assert [array.sum() for array in step(env)] == [0, 0, 0]


def test_print_options_and_the_recursion_limit_reach_workers():
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(12345)
    try:
        with np.printoptions(precision=1):
            found = in_worker(lambda: (str(np.array([0.123])), sys.getrecursionlimit()))
    finally:
        sys.setrecursionlimit(before)
    assert found == ("[0.1]", 12345)


@pytest.mark.parametrize("num", [1, 2])
def test_an_import_neither_trips_nor_undoes_the_scripts_later_settings(num):
    Path("sloppy.py").write_text(
        "import warnings, numpy, envs\n"
        "warnings.warn('old', DeprecationWarning)\n"
        "warnings.simplefilter('ignore', RuntimeWarning)\n"
        "INFINITY = numpy.ones(1) / 0\n"
        "class Env(envs.Scripted): pass\n"
    )
    code = f"""
        import warnings, numpy, gym3lite, sloppy
        warnings.simplefilter("error")
        numpy.seterr(all="raise")
        with gym3lite.vectorize_gym({num}, sloppy.Env) as env:
            for fail in lambda: warnings.warn("new", RuntimeWarning), lambda: numpy.ones(1) / 0:
                try:
                    env.callmethod("run", [fail] * {num})
                except gym3lite.SubprocError as error:
                    print(error.remote_type.__name__)
    """
    assert run_script(code) == ("RuntimeWarning\nFloatingPointError\n", "")
