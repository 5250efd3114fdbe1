"""Text, where files and pipes have a code page that lacks most characters."""

import contextlib
import io
import logging
import subprocess
import sys
from pathlib import Path

import pytest
from envs import Scripted
from helpers import python_environment

from gym3lite import SubprocError, vectorize_gym

pytestmark = pytest.mark.usefixtures("no_leaks")

TEXT = "é → 環境"


def test_prints_logs_and_errors_arrive_as_they_were(caplog):
    def speak():
        print(TEXT)
        logging.warning(TEXT)
        raise ValueError(TEXT)

    with contextlib.redirect_stdout(io.StringIO()) as out, vectorize_gym(1, Scripted) as env:
        with pytest.raises(SubprocError, match=TEXT):
            env.callmethod("run", [speak])
    assert (out.getvalue(), caplog.messages) == (TEXT + "\n", [TEXT])


def test_a_command_that_writes_to_a_pipe():
    source = (
        f"import envs\nclass Env(envs.Counter):\n def step(self, ac): raise ValueError({TEXT!r})"
    )
    Path("mine.py").write_text(source, "utf-8")
    command = [sys.executable, "-m", "gym3lite", "check", "mine:Env"]
    result = subprocess.run(command, env=python_environment(), capture_output=True, check=False)
    assert (result.returncode, result.stderr) == (1, b"")
    assert rb"\u2192 \u74b0\u5883" in result.stdout
