"""gym3lite's own objects inside a state, as when an Env is saved under ToGymEnv.

A state names our classes by the keys of CLASSES, and never by where they are. So files may move.
"""

import importlib

# Each class that may be in a state, with the module that has it now. Keys never change.
CLASSES = {
    "AssertSpacesWrapper": "gym3lite.testing.conformance",
    "BatchStep": "gym3lite.simulator",
    "ChannelsFirstWrapper": "gym3lite.wrappers.observation",
    "ConcatEnv": "gym3lite.concat",
    "DictType": "gym3lite.types",
    "Discrete": "gym3lite.types",
    "Env": "gym3lite.env",
    "EpisodeStatsWrapper": "gym3lite.wrappers.episode_stats",
    "Episodes": "gym3lite.interop._episodes",
    "Evaluation": "gym3lite.evaluation",
    "Experience": "gym3lite.collector",
    "ExtractDictObWrapper": "gym3lite.wrappers.observation",
    "FinalObGuard": "gym3lite.wrappers._guards.final_ob",
    "FixedSequenceEnv": "gym3lite.testing.envs",
    "FrameSource": "gym3lite.wrappers._frames",
    "FromBaselinesVecEnv": "gym3lite.interop.baselines",
    "FromGym3Env": "gym3lite.interop.from_gym3",
    "FromGymVectorEnv": "gym3lite.interop.from_gym_vector",
    "IdentityEnv": "gym3lite.testing.envs",
    "Leaf": "gym3lite._values.leaves",
    "NotSupportedError": "gym3lite.errors",
    "NumberedFiles": "gym3lite.wrappers._recorder",
    "ObservationWrapper": "gym3lite.wrappers.observation",
    "OpaqueType": "gym3lite.types",
    "Padded": "gym3lite._values.padding",
    "Real": "gym3lite.types",
    "Rendering": "gym3lite.interop._rendering",
    "ResetGuard": "gym3lite.wrappers._guards.resets",
    "Rollout": "gym3lite.simulator",
    "Step": "gym3lite.wrappers.step_watcher",
    "StepWatcher": "gym3lite.wrappers.step_watcher",
    "SubprocError": "gym3lite.errors",
    "SubprocTimeoutError": "gym3lite.errors",
    "TensorType": "gym3lite.types",
    "Timestep": "gym3lite.manager",
    "TimingEnv": "gym3lite.testing.envs",
    "ToBaselinesVecEnv": "gym3lite.interop.baselines",
    "ToGymEnv": "gym3lite.interop.to_gym",
    "ToGymVectorEnv": "gym3lite.interop.to_gym_vector",
    "TrajectoryRecorderWrapper": "gym3lite.wrappers.trajectory_recorder",
    "Tree": "gym3lite._values.leaves",
    "TupleType": "gym3lite.types",
    "VideoRecorderWrapper": "gym3lite.wrappers.video_recorder",
    "Wrapper": "gym3lite.wrapper",
}


def find_class(name: str) -> type:
    found: type = getattr(importlib.import_module(CLASSES[name]), name)
    return found
