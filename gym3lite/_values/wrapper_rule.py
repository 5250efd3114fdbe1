"""What passes through a wrapper that a user wrote.

A wrapper written for gym3 knows one stream: `act`, `observe` and `get_info`, with automatic resets.
It is never shown anything else. What gym3 lacks passes through it only where that must be right,
going by the methods that its class overrides, or where the class declares that it is.

    Ability           Passes without a declaration if the wrapper
    reset             has no `act` or no attributes, so it cannot track steps; or has seen none yet
    chosen rows       cannot move rows, which takes an `observe` and one more of the three methods
    states            has no attributes
    deferred resets   overrides none of the three methods
    final_ob          hands on the very observation that it got
"""

import operator
from collections.abc import Callable
from copy import deepcopy
from enum import Enum, auto
from typing import Any, TypeVar

import numpy as np

from gym3lite._values.aliases import Info, Observed
from gym3lite._values.kinds import is_overridden
from gym3lite._values.trees import map_leaves

_T = TypeVar("_T")
_STREAM = "observe", "act", "get_info"
# What every wrapper has, and what only describes one.
_NOT_STATE = frozenset(
    "_assigned_ac_mask _assigned_ob_mask _assigned_row_names _assigned_row_specs _final_ob_trees "
    "ac_mask ac_space can_defer_resets can_reset env metadata num ob_mask ob_space render_mode "
    "rew_shape row_names stateless".split()
)


class Ability(Enum):
    """Something that gym3 lacks."""

    RESET = auto()
    CHOSEN_ROWS = auto()
    STATES = auto()
    DEFERRED_RESETS = auto()
    FINAL_OB = auto()


# A class that has any of these says that the ability is right for it.
_DECLARATIONS = {
    Ability.RESET: ("reset", "can_reset", "stateless"),
    Ability.CHOSEN_ROWS: ("reset", "can_reset"),
    Ability.STATES: ("get_state", "set_state", "stateless"),
    Ability.DEFERRED_RESETS: ("can_defer_resets",),
    Ability.FINAL_OB: (),
}
_REFUSALS = {
    Ability.RESET: (
        "{} may keep track of steps, and would miss a reset. Override reset(seed, options, mask) "
        "in it or, if nothing in it depends on earlier steps, add `stateless = True` to the class"
    ),
    Ability.CHOSEN_ROWS: (
        "{} may move rows, so a call for chosen rows could reach others. Override the call in it "
        "or, if every row keeps its place, add `can_reset = True` to the class"
    ),
    Ability.STATES: (
        "{} has attributes that a state would miss. Override get_state() and set_state(states) in "
        "it or, if they never change, add `stateless = True` to the class"
    ),
    Ability.DEFERRED_RESETS: (
        "{} expects each episode's end and the next one's start in one step. If it does not act on "
        "`first` or repeat actions, add `can_defer_resets = True` to the class"
    ),
    Ability.FINAL_OB: (
        "{} changes observations, so an episode's last one is not known. Subclass "
        "gym3lite.ObservationWrapper, or replace info['final_ob'] in its get_info(). For ToGymEnv "
        "and next-step mode, it is enough to add `can_defer_resets = True` to the class"
    ),
}


def refusal(wrapper: Any, ability: Ability) -> str:
    """Why the ability cannot pass through this wrapper, with the remedy. Empty if it can."""
    methods = _undeclared_methods(wrapper, _DECLARATIONS[ability])
    if ability is Ability.RESET:
        is_refused = "act" in methods and _has_attributes(wrapper)
        is_refused = is_refused and not wrapper.awaits_first_reset
    elif ability is Ability.CHOSEN_ROWS:
        is_refused = "observe" in methods and len(methods) > 1
    elif ability is Ability.STATES:
        is_refused = bool(methods) and _has_attributes(wrapper)
    elif ability is Ability.DEFERRED_RESETS:
        is_refused = bool(methods)
    else:
        is_refused = "observe" in methods
    return _REFUSALS[ability].format(type(wrapper).__name__) if is_refused else ""


def _undeclared_methods(wrapper: object, declarations: tuple[str, ...]) -> set[str]:
    """A declaration speaks for its own class and the bases of that, but not for a subclass."""
    methods: set[str] = set()
    for owner in wrapper, *_users_classes(wrapper):
        members = vars(owner)
        if any(members.get(name) for name in declarations):
            break
        methods.update(name for name in _STREAM if name in members and is_overridden(members[name]))
    return methods


def _users_classes(wrapper: object) -> list[type]:
    return [kind for kind in type(wrapper).__mro__[:-1] if is_overridden(kind)]


def _has_attributes(wrapper: object) -> bool:
    """Of its own, on the instance or on its class."""
    names = set(vars(wrapper))
    for kind in _users_classes(wrapper):
        names.update(kind.__dict__.get("__slots__", ()))
        names.update(name for name, value in vars(kind).items() if not hasattr(value, "__get__"))
    return any(name not in _NOT_STATE and not name.startswith(("__", "_abc_")) for name in names)


class _EndingInfo(dict[str, Any]):
    """An info with a `final_ob`, which notes each deep copy of that, beside the original."""

    def __init__(self, info: Info, copies: list[tuple[object, object]]) -> None:
        super().__init__(info)
        self._copies = copies

    def __deepcopy__(self, memo: dict[int, Any]) -> Info:
        copied = deepcopy(dict(self), memo)
        self._copies.append((copied.get("final_ob"), self.get("final_ob")))
        return copied

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)  # the wrapper may have kept one


class _Tap:
    """Stands for a wrapper's `env` during one call, and notes what the wrapper gets from it.

    Observations are read-only meanwhile, so a wrapper cannot change one and hand it on.
    """

    def __init__(self, env: Any) -> None:
        vars(self).update(_tapped=env, obs_given=[], final_obs_given=[], copies=[], _locked=[])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tapped, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._tapped, name, value)

    def observe(self) -> Observed:
        rew, ob, first = self._tapped.observe()
        given = map_leaves(self._read_only, [ob])
        self.obs_given.append(given)
        return rew, map_leaves(lambda leaf: leaf, [given]), first  # it may change a dict in place

    def get_info(self) -> list[Info]:
        infos: list[Info] = self._tapped.get_info()
        self.final_obs_given.extend(info["final_ob"] for info in infos if "final_ob" in info)
        return [_EndingInfo(info, self.copies) if "final_ob" in info else info for info in infos]

    def _read_only(self, leaf: object) -> object:
        if not isinstance(leaf, np.ndarray) or not leaf.flags.writeable:
            return leaf
        view = leaf.view()
        view.flags.writeable = False
        self._locked.append(view)
        return view

    def during(self, wrapper: Any, call: Callable[[], _T]) -> _T:
        try:
            wrapper.env = self
            return call()
        finally:
            wrapper.env = self._tapped
            for view in self._locked:  # the wrapper may have kept one
                view.flags.writeable = True


def observe_and_compare(wrapper: Any) -> tuple[Observed, bool]:
    """What the wrapper shows, and whether its observation is just the one that it got."""
    tap = _Tap(wrapper.env)
    try:
        observed: Observed = tap.during(wrapper, wrapper.observe)
    except ValueError as error:
        if "read-only" not in str(error):
            raise
        return wrapper.observe(), False
    return observed, any(_leaves_match(operator.is_, given, observed[1]) for given in tap.obs_given)


def _leaves_match(match: Callable[[Any, Any], bool], given: object, returned: object) -> bool:
    matches: list[bool] = []
    try:
        map_leaves(lambda *leaves: matches.append(match(*leaves)), [given, returned])
    except ValueError:  # it has another structure
        return False
    return all(matches)


def infos_and_handed_on(
    wrapper: Any, get_info: Callable[[], list[Info]]
) -> tuple[list[Info], list[int]]:
    """The wrapper's infos, and the rows whose `final_ob` is one that it got, or a mere copy."""
    tap = _Tap(wrapper.env)
    infos = [
        dict(info) if isinstance(info, _EndingInfo) else info
        for info in tap.during(wrapper, get_info)
    ]
    unchanged = [copy for copy, source in tap.copies if _leaves_match(np.array_equal, source, copy)]
    given = set(map(id, tap.final_obs_given + unchanged))
    rows = [
        row
        for row, info in enumerate(infos)
        if "final_ob" in info and id(info["final_ob"]) in given
    ]
    return infos, rows
