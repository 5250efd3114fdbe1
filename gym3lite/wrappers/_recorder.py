"""What the two recorders share."""

import os
import re
from pathlib import Path
from typing import Any

from gym3lite._interrupts import HeldInterrupts
from gym3lite._interrupts.closing import close_all
from gym3lite.wrappers.step_watcher import StepWatcher


class Recorder(StepWatcher):
    """A watcher that sees each step at once, and has something to finish when it closes."""

    def _finish(self) -> None:
        raise NotImplementedError

    def act(self, ac: Any) -> None:
        super().act(ac)
        self._catch_up()  # the last step counts even if the program never calls again

    def close(self) -> None:
        with HeldInterrupts():
            close_all([self._finish, super().close])


class NumberedFiles:
    """Hands out the next free name in a directory, which other recorders may share."""

    def __init__(self, directory: str | os.PathLike[str], prefix: str, digits: int, suffix: str):
        self.directory = Path(directory).expanduser().absolute()
        self.directory.mkdir(parents=True, exist_ok=True)
        self._prefix = prefix
        self._digits = digits
        self._suffix = suffix
        pattern = re.compile(rf"{re.escape(prefix)}(\d{{{digits},}}){re.escape(suffix)}")
        matches = (pattern.fullmatch(name) for name in os.listdir(self.directory))
        self._next = 1 + max((int(match[1]) for match in matches if match), default=-1)

    def claim(self, content: Path | None = None) -> Path:
        """Create the next free file, empty or at once holding all of `content`."""
        while True:
            path = self.directory / f"{self._prefix}{self._next:0{self._digits}d}{self._suffix}"
            self._next += 1
            try:
                _create(path, content)
            except FileExistsError:  # another recorder shares the directory
                continue
            return path


def _create(path: Path, content: Path | None) -> None:
    if content is None:
        path.touch(exist_ok=False)
        return
    try:
        os.link(content, path)
    except FileExistsError:
        raise
    except OSError:  # a file system with no hard links
        path.touch(exist_ok=False)
        content.replace(path)
