"""Let a program catch a worker's error by the type that another vectorizer would raise."""

from gym3lite.errors import SubprocError


def also_original_type(error: SubprocError) -> SubprocError:
    """The same error, but also of the env's exception class, or an EOFError for a dead worker."""
    kind = error.remote_type or (None if error.exitcode is None else EOFError)
    if kind is None or not issubclass(kind, Exception) or isinstance(error, kind):
        return error
    try:
        both_class = _both(type(error), kind)
        both = both_class.__new__(both_class)  # its own constructor may take other arguments
    except TypeError:
        return error
    both.args = error.args
    vars(both).update(vars(error))
    return both


def _both(ours: type[SubprocError], theirs: type) -> type[SubprocError]:
    def reduce(error: SubprocError) -> tuple[object, ...]:
        return ours, *ours.__reduce__(error)[1:]

    members = {"__module__": ours.__module__, "__reduce__": reduce}
    return type(ours.__name__, (ours, theirs), members)
