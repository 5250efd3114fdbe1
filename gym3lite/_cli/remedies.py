"""Put an error in one line, and say what to do about it."""

import re
from pathlib import Path

from gym3lite.errors import SubprocError, SubprocTimeoutError

_PACKAGE = Path(__file__).parent.parent
_FRAME = re.compile(r'File "(.+)", line (\d+),? in (\S+)')


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def remedy_for(error: SubprocError) -> str:
    frames, text = _FRAME.findall(error.remote_traceback or ""), first_line(error)
    if "most recent call first" in (error.remote_traceback or ""):
        frames.reverse()
    path, line, function = frames[-1] if frames else ("", "", "")
    place = f" at {path}:{line}, in {function}" if frames else ""
    is_our_check = Path(path).is_relative_to(_PACKAGE)
    if isinstance(error, SubprocTimeoutError):
        return f"find what it waits for{place}, or raise --timeout if it is only slow"
    if error.exitcode is not None and error.remote_type is None:
        return f"find what ends its process{place}; until then, train with max_restarts"
    if "pickled" in text and is_our_check:
        return "keep that value out of the info, or make it picklable"
    if "in its constructor" in text and (is_our_check or error.remote_type is TypeError):
        return "check the env's -k arguments, and that it is a gymnasium env"
    if is_our_check:
        return "return what the space declares, or change the space"
    return f"mend the error{place}"
