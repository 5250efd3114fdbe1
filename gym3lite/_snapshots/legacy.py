"""Open the states of format versions 1 and 2.

They hold our objects with whatever attributes those had then, and they mark an episode's end by
the keys of an info.
"""

import sys
from collections.abc import Iterable
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from gym3lite._snapshots import own_objects
from gym3lite._values.aliases import Info
from gym3lite._values.leaves import Tree
from gym3lite._values.results import decode
from gym3lite._values.wrapper_rule import Ability
from gym3lite.env import Env, why_not

_RETIRED_CLASSES = "Episodes", "FinalObGuard", "Leaf", "Padded", "Rendering", "ResetGuard"
_RETIRED_ATTRIBUTES = "_ended_as_of", "_env_and_guard", "_has_games", "_last_masks", "_rendering"
_RAW_VALUES = "gym3lite.given"  # where a drop-in's info holds what the arrays could not


class _OldTree(Tree):
    """Version 1 holds all the attributes that a Tree had then."""

    def __setstate__(self, attributes: Info) -> None:
        super().__init__(attributes["type"], attributes["name"])


@cache
def find_class(name: str) -> type | None:
    """The stand-in for one of our classes, or None if today's class of that name will do."""
    if name in _RETIRED_CLASSES:
        return type(name, (), {})
    if name in ("Experience", "Rollout"):
        return _with_one_field_fewer(own_objects.find_class(name))
    return _OldTree if name == "Tree" else None


def _with_one_field_fewer(cls_today: Any) -> type:
    """A named tuple as it was when its last field was an attribute, set by pickle."""
    is_rollout = cls_today.__name__ == "Rollout"

    class Old(cls_today):  # type: ignore[misc]
        """The class as it was."""

        def __new__(cls, *fields: Any) -> "Old":
            last: object = (
                {}
                if is_rollout
                else np.ones(fields[cls_today._fields.index("terminated")].shape, bool)
            )
            return tuple.__new__(cls, (*fields, last))

        def __setstate__(self, attributes: Info) -> None:
            if is_rollout:
                self.steps.update(attributes["steps"])
            else:
                self.alive[...] = attributes["alive"]

        def __reduce__(self) -> tuple[object, ...]:
            return cls_today, tuple(self)

    return Old


def upgrade_objects(loaded: Iterable[object]) -> None:
    """Give our own objects among these the attributes that they have today."""
    ours = [value for value in loaded if _has_our_base(value)]
    for value in sorted(ours, key=lambda value: not isinstance(value, Env)):  # adapters come last
        upgrade_attributes(value, vars(value))


def _has_our_base(value: object) -> bool:
    is_ours = any(map(own_objects.is_ours, type(value).__mro__))
    return is_ours and (isinstance(value, Env) or "_episodes" in getattr(value, "__dict__", ()))


def upgrade_attributes(owner: object, attributes: Info) -> None:
    bases = {base.__name__ for base in type(owner).__mro__ if own_objects.is_ours(base)}
    rendering = attributes.get("_rendering")
    for name in _RETIRED_ATTRIBUTES:
        attributes.pop(name, None)
    if "ConcatEnv" in bases:
        attributes["_pads"] = type(attributes.pop("_members")[0]).__name__ == "Padded"
    if "SteppedEnv" in bases and "_infos" in attributes:
        ob = attributes["_ob"].unflatten(attributes["_leaves"])
        observed = attributes.pop("_rew"), ob, attributes.pop("_first")
        attributes["_latest"] = decode(observed, attributes.pop("_infos"), resets_deferred=False)
    if "Adapter" in bases:
        _upgrade_adapter(attributes)
    if rendering:
        attributes.setdefault(
            "render_mode", vars(rendering).get("mode") or vars(rendering).get("_own_mode")
        )
        attributes.pop("_ended", None)
        attributes.pop("_games", None)


def _upgrade_adapter(attributes: Info) -> None:
    env = attributes["env"]
    episodes = vars(attributes.pop("_episodes"))
    driver = attributes["_driver"] = own_objects.find_class("EnvDriver")(env)
    driver.fresh = episodes.get("freshly_reset", episodes.get("unclaimed"))
    driver.has_observed = bool(episodes["leaves"])
    if env.resets_deferred and why_not(env, Ability.DEFERRED_RESETS):  # under a gym3 wrapper
        env.defer_resets(enabled=False)


def upgrade_result(result: Info) -> Info:
    """Convert the saved step result of a single env or a game to today's keys."""
    return _upgrade_game(result) if "arrays" in result else _upgrade_row(result)


def _upgrade_row(old: Info) -> Info:
    first = bool(old["first"] and not old["ended"])  # version 1 has both
    info = {**(old["info"] or {})}
    has_ended = (first or old["ended"]) and info.keys() >= {"terminated", "truncated", "final_ob"}
    observed = np.zeros(1, np.float32), None, np.array([first])
    result = decode(observed, [info], resets_deferred=True, own_keys=() if has_ended else [0])
    upgraded = {
        "ob": old["ob"],
        "rew": old["rew"],
        "first": first,
        "terminated": result.terminated.item(0),
        "truncated": result.truncated.item(0),
        "info": result.infos.get(0, {}),
        "reset_info": result.reset_infos.get(0, {}),
    }
    if first and result.final_obs:
        upgraded["final_ob"] = result.final_obs[0]
    for row_info in upgraded["info"], upgraded["reset_info"]:
        if raw := row_info.pop(_RAW_VALUES, None):
            row_info.update(raw.pop("info", {}))
            if "ending" in raw:
                upgraded["terminated"], upgraded["truncated"] = map(bool, raw.pop("ending"))
            if raw:
                row_info[_RAW_VALUES] = raw
    return upgraded


def _upgrade_game(old: Info) -> Info:
    *leaves, rew, first = map(np.array, old["arrays"])
    games = [slice(0, len(first))]
    result = decode((rew, None, first), old["info"], games, resets_deferred=bool(old["waiting"]))
    names = "rew", "first", "terminated", "truncated", "alive", "final_obs", "reset_infos"
    return {"ob": leaves, "info": result.infos, **{name: getattr(result, name) for name in names}}


# A user's own get_state() may have pickled the attributes of one of our classes by itself. Those
# hold a Tree, which pickle looks for where it was then.
for _module in "gym3lite._values", "gym3lite._spaces.values":
    vars(sys.modules.setdefault(_module, ModuleType(_module)))["Tree"] = _OldTree
