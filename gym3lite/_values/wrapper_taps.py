"""Watch what a user's wrapper takes from its `env` in one call, to learn what it hands on."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np

from gym3lite._interrupts import pass_on_interrupt
from gym3lite._values.aliases import Array, Info, Observed
from gym3lite._values.trees import map_leaves


class _Tap:
    """Stands for an Env, but for some of its methods."""

    def __init__(self, env: object, methods: dict[str, Callable[[], object]]) -> None:
        vars(self).update(methods, _tapped=env)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tapped, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._tapped, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._tapped.__class__  # for isinstance, and so for unwrap


@contextmanager
def tapped(wrapper: Any, **methods: Callable[[], object]) -> Iterator[None]:
    """Meanwhile the wrapper calls these in place of the methods of its `env`."""
    env = wrapper.env
    try:
        wrapper.env = _Tap(env, methods)
        yield
    finally:
        wrapper.env = env


def observe_and_compare(wrapper: Any) -> tuple[Observed, bool]:
    """What the wrapper shows, and whether its observation is just the one that it got.

    That is read-only meanwhile, so the wrapper cannot change it and hand it on.
    """
    env = wrapper.env
    given: list[tuple[object, object]] = []  # each observation, with its fingerprint
    locked: list[Array] = []

    def read_only(leaf: object) -> object:
        if not isinstance(leaf, np.ndarray) or not leaf.flags.writeable:
            return leaf
        view = leaf.view()
        view.flags.writeable = False
        locked.append(view)
        return view

    def observe() -> Observed:
        rew, ob, first = env.observe()
        ob = map_leaves(read_only, [ob])
        given.append((ob, _fingerprint(ob)))  # native code may ignore the lock
        return rew, map_leaves(lambda leaf: leaf, [ob]), first  # it may change a dict in place

    try:
        with tapped(wrapper, observe=observe):
            observed: Observed = wrapper.observe()
    except Exception as error:  # each library has its own for a read-only array
        pass_on_interrupt(error)
        if not locked:
            raise
        return wrapper.observe(), False
    finally:
        for view in locked:  # the wrapper may have kept one
            view.flags.writeable = True
    return observed, any(
        _has_same_leaves(ob, observed[1]) and _fingerprint(ob) == fingerprint
        for ob, fingerprint in given
    )


class _EndingInfo(dict[str, Any]):
    """An info with a `final_ob`, which notes each deep copy of that."""

    def __init__(self, info: Info, final_obs: list[object]) -> None:
        super().__init__(info)
        self._final_obs = final_obs

    def __deepcopy__(self, memo: dict[int, Any]) -> Info:
        copied = deepcopy(dict(self), memo)
        self._final_obs.append(copied.get("final_ob"))
        return copied

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)  # the wrapper may have kept one


def infos_and_handed_on(
    wrapper: Any, get_info: Callable[[], list[Info]]
) -> tuple[list[Info], list[int]]:
    """The wrapper's infos, and the rows whose `final_ob` it has neither changed nor replaced."""
    env = wrapper.env
    given: list[object] = []
    fingerprints: set[object] = set()

    def get_inner_info() -> list[Info]:
        infos: list[Info] = env.get_info()
        final_obs = [info["final_ob"] for info in infos if "final_ob" in info]
        given.extend(final_obs)
        fingerprints.update(map(_fingerprint, final_obs))
        return [_EndingInfo(info, given) if "final_ob" in info else info for info in infos]

    with tapped(wrapper, get_info=get_inner_info):
        infos = [dict(info) if isinstance(info, _EndingInfo) else info for info in get_info()]
    rows = [row for row, info in enumerate(infos) if "final_ob" in info]
    if given:  # a new object counts as replaced even if it is equal, as a clipped one may be
        identities = set(map(id, given))
        rows = [row for row in rows if id(infos[row]["final_ob"]) in identities]
    elif rows:  # it kept these infos from an earlier call, so only their values can tell
        get_inner_info()
    return infos, [row for row in rows if _fingerprint(infos[row]["final_ob"]) in fingerprints]


def _fingerprint(ob: object) -> object:
    parts: list[object] = []
    map_leaves(lambda leaf: parts.append(_leaf_fingerprint(leaf)), [ob])
    return tuple(parts)


def _leaf_fingerprint(leaf: object) -> object:
    if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
        return leaf.shape, leaf.dtype, hash(leaf.tobytes())
    return repr(leaf)


def _has_same_leaves(given: object, returned: object) -> bool:
    matches: list[bool] = []
    try:
        map_leaves(lambda *leaves: matches.append(operator.is_(*leaves)), [given, returned])
    except ValueError:  # it has another structure
        return False
    return all(matches)
