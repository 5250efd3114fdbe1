import sys

import pytest
from envs import Counter
from helpers import TESTS, missing, needs, python_environment
from isolated_ray import can_isolate, run_isolated

import gym3lite

pytestmark = needs("ray")


def test_says_so_when_there_is_no_cluster():
    with pytest.raises(RuntimeError, match=r"ray\.init\(\)"):
        gym3lite.vectorize_gym(2, Counter, backend="ray")


@pytest.mark.timeout(500)
def test_on_a_two_node_cluster():
    if not can_isolate():
        missing("a loopback-only network namespace cannot be made here")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        str(TESTS / "interop/ray_cases.py"),
    ]
    assert run_isolated(command, 480, python_environment()) == 0
