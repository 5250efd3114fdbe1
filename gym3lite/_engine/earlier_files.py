"""Keep an env that is built again from overwriting what its wrappers have written so far."""

import json
from collections.abc import Callable
from functools import cache, wraps
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

from gym3lite._engine.import_hooks import when_imported
from gym3lite._engine.layers import layers_of

_is_rebuilding = False


def build_beside(make: Callable[[], object]) -> object:
    global _is_rebuilding
    _prepare_monitors()
    _is_rebuilding = True
    try:
        env = make()
    finally:
        _is_rebuilding = False
    for layer in layers_of(env):
        names = {f"{base.__module__}.{base.__name__}" for base in type(layer).__mro__}
        if "stable_baselines3.common.monitor.Monitor" in names:
            _count_time_from_header(layer)
        if "gymnasium.wrappers.rendering.RecordVideo" in names:
            _take_unused_prefix(layer)
    return env


@cache
def _prepare_monitors() -> None:
    when_imported("stable_baselines3.common.monitor", _append_while_rebuilding)


def _append_while_rebuilding(monitor: ModuleType) -> None:
    """Its constructor empties the file, so nothing that comes after it could save that."""
    construct = monitor.ResultsWriter.__init__

    @wraps(construct)
    def appending(writer: Any, *args: Any, **kwargs: Any) -> None:
        if _is_rebuilding:
            construct(writer, *args[:3], **{**kwargs, "override_existing": False})
            if writer.file_handler.tell():
                return
            writer.close()  # a new file needs its header
        construct(writer, *args, **kwargs)

    monitor.ResultsWriter.__init__ = appending


def _count_time_from_header(monitor: Any) -> None:
    if monitor.results_writer:
        with Path(monitor.results_writer.file_handler.name).open() as file:
            header = file.readline()
        if header.startswith("#"):
            monitor.t_start = json.loads(header[1:])["t_start"]


def _take_unused_prefix(recorder: Any) -> None:
    files = [path.name for path in Path(recorder.video_folder).iterdir()]
    first = prefix = recorder.name_prefix
    numbers = count(2)
    while any(name.startswith((f"{prefix}-episode-", f"{prefix}-step-")) for name in files):
        prefix = f"{first}-{next(numbers)}"
    recorder.name_prefix = prefix
