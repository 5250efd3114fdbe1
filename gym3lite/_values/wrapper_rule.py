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

from enum import Enum, auto
from typing import Any

from gym3lite._values.kinds import is_overridden

_STREAM = "observe", "act", "get_info"
# What every wrapper has, and what only describes one.
_NOT_STATE = frozenset(
    "_assigned_ac_mask _assigned_ob_mask _assigned_row_names _assigned_row_specs _final_ob_trees "
    "ac_mask ac_space can_defer_resets can_reset env metadata num ob_mask ob_space render_mode "
    "rew_shape row_names stateless keeps_final_ob _is_forwarding _resets_deferred".split()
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
    Ability.FINAL_OB: ("keeps_final_ob",),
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
        "{} changes observations or copies them, so an episode's last one is not known. Subclass "
        "gym3lite.ObservationWrapper, or replace info['final_ob'] in its get_info(). If its values "
        "stay as they are, add `keeps_final_ob = True` to the class. With "
        "`can_defer_resets = True`, ToGymEnv and next-step mode need no final_ob"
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


def is_stateless(wrapper: Any) -> bool:
    return not (_undeclared_methods(wrapper, ("stateless",)) and _has_attributes(wrapper))


def _has_attributes(wrapper: object) -> bool:
    """Of its own, on the instance or on its class."""
    names = set(vars(wrapper))
    for kind in _users_classes(wrapper):
        names.update(kind.__dict__.get("__slots__", ()))
        names.update(name for name, value in vars(kind).items() if not hasattr(value, "__get__"))
    return any(name not in _NOT_STATE and not name.startswith(("__", "_abc_")) for name in names)
