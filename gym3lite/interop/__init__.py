"""Adapters between Env and other libraries. All of them are in `gym3lite` as well."""

from gym3lite._values.spaces import space_to_type, type_to_space
from gym3lite.interop.from_batches import FromBaselinesVecEnv, FromGym3Env
from gym3lite.interop.from_gym_vector import FromGymVectorEnv
from gym3lite.interop.gymnasium_vector import AsyncVectorEnv, ToGymVectorEnv
from gym3lite.interop.making import make_vec
from gym3lite.interop.patching import patch
from gym3lite.interop.sb3 import SubprocVecEnv, ToBaselinesVecEnv
from gym3lite.interop.single_env import FromDmEnv, FromGymEnv, FromPettingZooEnv, ToGymEnv
from gym3lite.vectorize import vectorize_gym  # gym3 has it here

__all__ = [
    "AsyncVectorEnv",
    "FromBaselinesVecEnv",
    "FromDmEnv",
    "FromGym3Env",
    "FromGymEnv",
    "FromGymVectorEnv",
    "FromPettingZooEnv",
    "SubprocVecEnv",
    "ToBaselinesVecEnv",
    "ToGymEnv",
    "ToGymVectorEnv",
    "make_vec",
    "patch",
    "space_to_type",
    "type_to_space",
    "vectorize_gym",
]
