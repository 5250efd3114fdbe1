"""Turn an exception in a shard into what the caller is told of it."""

import contextlib
import traceback

from gym3lite._engine import pickling
from gym3lite._engine.protocol import Failure, Refusal


def describe_failure(error: BaseException, slot: int, task: str = "") -> Failure:
    if isinstance(error, Refusal):
        return Failure(slot, refusal=error.error)
    try:
        text = f"{type(error).__name__}: {error}"
    except Exception:
        text = type(error).__name__
    exitcode = None
    if isinstance(error, SystemExit):
        exitcode = int(error.code or 0) if isinstance(error.code, int | None) else 1
    lines = traceback.format_exception(error)
    failure = Failure(slot, text, task, "".join(lines), exitcode)
    with contextlib.suppress(Exception):
        return failure._replace(pickled_type=pickling.dumps_class(type(error)))
    return failure
