"""A debugger's prompt in a worker is an error with the remedy, and never a hang."""

import io
import os
import pdb

import pytest
from helpers import in_worker, posix, start_script

from gym3lite import SubprocError


def post_mortem():
    try:
        raise KeyError
    except KeyError:
        pdb.post_mortem()


@pytest.mark.parametrize("stop", [lambda: breakpoint(), lambda: pdb.set_trace(), post_mortem])
def test_a_breakpoint_raises_with_the_remedy(stop):
    with pytest.raises(SubprocError, match="use_subproc=False"):
        in_worker(stop)


def test_breakpoints_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("PYTHONBREAKPOINT", "0")
    assert in_worker(lambda: breakpoint() or "on") == "on"


def test_a_debugger_with_its_own_input_works():
    def debug():
        secret = 42
        shown = io.StringIO()
        pdb.Pdb(stdin=io.StringIO("p secret + 1\ncontinue\n"), stdout=shown).set_trace()
        return secret, shown.getvalue()

    assert "(Pdb) 43\n" in in_worker(debug)[1]


@pytest.mark.parametrize(
    ("read", "complaint"),
    [
        ("pdb.Pdb(stdin=open('/dev/tty')).set_trace()", "use_subproc=False"),
        ("setattr(sys, 'stdin', open('/dev/tty')) or breakpoint()", "use_subproc=False"),
        ("open('/dev/tty').read()", "Input/output error"),
    ],
)
@posix
def test_reading_the_terminal_raises_and_does_not_hang(read, complaint):
    code = f"""
        import fcntl, pdb, sys, termios, helpers
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        helpers.in_worker(lambda: {read}, timeout=20)
    """
    screen, terminal = os.openpty()
    with (
        open(screen, "rb", 0),
        open(terminal, "wb", 0),
        start_script(code, stdin=terminal, start_new_session=True) as caller,
    ):
        assert complaint in caller.communicate()[1]
