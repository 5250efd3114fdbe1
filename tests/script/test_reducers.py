"""Reducers from `copyreg` apply to what goes to a worker, and to what comes back."""

from pathlib import Path

import pytest
from helpers import run_script

CLASS = """
class Handle:
    def __init__(self, trips=0):
        self.trips = trips
"""
REDUCER = """
import copyreg
copyreg.pickle(Handle, lambda handle: (Handle, (handle.trips + 1,)))
"""
USE = """
import envs, gym3lite

def result(handle=Handle()):
    return {"info": {"handle": handle}}

with gym3lite.vectorize_gym(1, envs.Scripted, {"result": result}) as env:
    env.act([0])
    (returned,) = env.callmethod("run", [Handle])
    print(env.get_info()[0]["handle"].trips, returned.trips)
"""


@pytest.mark.parametrize("in_module", [0, 1, 2], ids=["nothing", "the class", "the reducer too"])
def test_a_reducer_is_used_in_both_directions(in_module):
    parts = CLASS, REDUCER
    Path("handles.py").write_text("".join(parts[:in_module]))
    script = "from handles import *\n" + "".join(parts[in_module:]) + USE
    assert run_script(script) == ("3 1\n", "")  # an info is also copied where it is made


def test_a_reducer_makes_no_worker_import_its_module():
    Path("handles.py").write_text(CLASS + REDUCER)
    code = """
        import sys, handles, helpers
        print(helpers.in_worker(lambda: "handles" in sys.modules))
    """
    assert run_script(code) == ("False\n", "")


def test_reducers_of_built_in_classes_reach_workers():
    """Python cannot find the first three by name, and has its own reducer for the last."""
    code = """
        import copyreg, re, threading, helpers

        def values():
            return [threading.Lock(), {}.keys(), (one for one in ()), re.compile("a")]

        for value in values():
            copyreg.pickle(type(value), lambda value: (int, (7,)))
        print(helpers.in_worker(values))
    """
    assert run_script(code) == ("[7, 7, 7, 7]\n", "")
