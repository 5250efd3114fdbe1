"""gym3lite's own objects inside a state, as when an Env is saved under ToGymEnv.

A state names our classes and their private attributes only as OWN_CLASSES does. So files may move
and attributes may be renamed: change the values there, and never a key. Public attributes keep
their names anyway, and those of a user's subclass are the user's business.
"""

import importlib
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

# The attributes that OWN_CLASSES lists, by their stable names, and all others by their own names.
Fields: TypeAlias = tuple[dict[str, Any], dict[str, Any]]


class _Own(NamedTuple):
    """Where a class is now, and for each stable name, the attribute that it stands for now."""

    module: str
    attributes: dict[str, str] = {}  # noqa: RUF012


def _private(*names: str) -> dict[str, str]:
    return {name: f"_{name}" for name in names}


_ROW_SETTINGS = _private(
    "assigned_row_specs", "assigned_row_names", "assigned_ob_mask", "assigned_ac_mask"
)
OWN_CLASSES = {
    # Values
    "BatchStep": _Own("simulator"),
    "DictType": _Own("types", _private("fields", "depth")),
    "Discrete": _Own("types"),
    "Evaluation": _Own("evaluation"),
    "Experience": _Own("collector"),
    "NotSupportedError": _Own("errors"),
    "OpaqueType": _Own("types"),
    "Real": _Own("types", _private("has_bounds")),
    "Rollout": _Own("simulator"),
    "RowSpec": _Own("env"),
    "Step": _Own("wrappers.step_watcher"),
    "SubprocError": _Own("errors"),
    "SubprocTimeoutError": _Own("errors"),
    "TensorType": _Own("types"),
    "Timestep": _Own("manager"),
    "TupleType": _Own("types", _private("fields", "depth")),
    # Envs
    "ConcatEnv": _Own("concat", _private("spans", "pads", "ob", "ac", "out_of_step", "closed")),
    "Env": _Own("env", _ROW_SETTINGS | _private("resets_deferred", "is_forwarding")),
    "FixedSequenceEnv": _Own("testing.envs", _private("tree")),
    "IdentityEnv": _Own(
        "testing.envs",
        _private(
            "episode_len", "delay_steps", "rng", "tree", "reward", "time", "targets", "final_ob"
        ),
    ),
    "TimingEnv": _Own("testing.envs", _private("episode_len", "delay_seconds", "ob", "time")),
    # Wrappers
    "AssertSpacesWrapper": _Own("testing.conformance"),
    "ChannelsFirstWrapper": _Own("wrappers.observation"),
    "EpisodeStatsWrapper": _Own("wrappers.episode_stats", _private("returns", "lengths", "ended")),
    "ExtractDictObWrapper": _Own("wrappers.observation", _private("key")),
    "ObservationWrapper": _Own("wrapper"),
    "StepWatcher": _Own(
        "wrappers.step_watcher", _private("unseen", "waiting", "idle", "cut_short")
    ),
    "TrajectoryRecorderWrapper": _Own(
        "wrappers.trajectory_recorder",
        _private("files", "ob", "ac", "steps", "before", "after", "tasks"),
    ),
    "VideoRecorderWrapper": _Own(
        "wrappers.video_recorder",
        _private("fps", "writer_kwargs", "source", "files", "window", "video", "opening_frame"),
    ),
    "Wrapper": _Own("wrapper"),
    # Adapters
    "FromBaselinesVecEnv": _Own("interop.from_batches"),
    "FromGym3Env": _Own("interop.from_batches", _private("build", "later_seeds")),
    "FromGymVectorEnv": _Own(
        "interop.from_gym_vector",
        _private("mode", "is_envpool", "is_ale", "is_cartpole", "resets_rows"),
    ),
    "SteppedEnv": _Own(
        "interop.from_batches",
        _private(
            "source", "ob", "ac", "closed", "latest", "leaves", "awaits_first_reset", "cut_short"
        ),
    ),
    "ToBaselinesVecEnv": _Own("interop.sb3", _ROW_SETTINGS | _private("driver", "ac")),
    "ToGymEnv": _Own(
        "interop.single_env", _ROW_SETTINGS | _private("driver", "ac", "over", "was_first")
    ),
    "ToGymVectorEnv": _Own("interop.gymnasium_vector", _ROW_SETTINGS | _private("driver")),
    # Their helpers
    "EnvDriver": _Own(
        "interop._adapter",
        {name: name for name in ("env", "num", "ob", "games", "fresh", "has_observed")}
        | _private("final_ob"),
    ),
    "FrameSource": _Own(
        "wrappers._frames", {"rows": "rows"} | _private("env", "ob_key", "info_key", "labels")
    ),
    "NumberedFiles": _Own(
        "wrappers._recorder",
        {"directory": "directory"} | _private("prefix", "digits", "suffix", "next"),
    ),
    "StepResult": _Own("_values.results"),
    "Tree": _Own("_values.leaves"),
}


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("gym3lite.")


def find_class(name: str) -> type:
    cls: type = getattr(importlib.import_module(f"gym3lite.{OWN_CLASSES[name].module}"), name)
    return cls


def _listed_attributes(cls: type) -> dict[str, str]:
    listed: dict[str, str] = {}
    for base in filter(is_ours, cls.__mro__):
        listed |= OWN_CLASSES.get(base.__name__, _Own("")).attributes
    return listed


def to_fields(cls: type, attributes: dict[str, Any]) -> Fields:
    """Split attributes into Fields. Cached properties are left out, to be computed again."""
    others = {**attributes}
    for base in filter(is_ours, cls.__mro__):
        for name, member in vars(base).items():
            if isinstance(member, cached_property):
                others.pop(name, None)
    listed = _listed_attributes(cls).items()
    named = {name: others.pop(attribute) for name, attribute in listed if attribute in others}
    return named, others


def from_fields(cls: type, fields: Fields) -> dict[str, Any]:
    named, others = fields
    listed = _listed_attributes(cls)
    return {**others, **{listed[name]: value for name, value in named.items()}}
