"""The one convention for policies: `policy(ob, first)`, and whatever else it names."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

Policy: TypeAlias = Callable[..., object]

_ON_REQUEST = frozenset({"ac_mask", "extras", "memory", "names", "rng", "rows"})


def parameters_of(policy: Policy) -> frozenset[str]:
    """Which of our arguments it asks for. A default other than None is a value of its own."""
    if not callable(policy):
        raise TypeError(f"policy must be a function of (ob, first), got {policy!r}")
    try:
        parameters = inspect.signature(policy).parameters
        if list(parameters) == ["args", "kwargs"]:  # a torch module passes them on
            parameters = inspect.signature(getattr(policy, "forward", policy)).parameters
    except (TypeError, ValueError):  # it has no signature
        return frozenset()
    bound = policy.keywords if isinstance(policy, partial) else {}
    return frozenset(
        name
        for place, (name, parameter) in enumerate(parameters.items())
        if name in _ON_REQUEST - bound.keys()
        and (place >= 2 or parameter.kind is parameter.KEYWORD_ONLY)
        and (parameter.default is parameter.empty or parameter.default is None)
    )
