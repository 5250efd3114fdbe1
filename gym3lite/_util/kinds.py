"""Tell what kind of object, or whose method, we were given."""


def is_overridden(method: object) -> bool:
    """Whether this method of an Env or a Wrapper was written outside gym3lite."""
    return not (getattr(method, "__module__", None) or "").startswith("gym3lite.")
