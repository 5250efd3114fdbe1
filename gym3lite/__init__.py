"""Run many reinforcement-learning environments as one batch."""

# With `import gym3lite as gym3`, gym3's submodules are attributes too.
from gym3lite import asynchronous as asynchronous
from gym3lite import extract_dict_ob as extract_dict_ob
from gym3lite import testing, types, types_np, types_th, wrappers
from gym3lite import trajectory_recorder as trajectory_recorder
from gym3lite import video_recorder as video_recorder
from gym3lite import viewer as viewer
from gym3lite._snapshots import register_snapshot
from gym3lite.cached import CachedEnvWrapper
from gym3lite.collector import Collector, Experience
from gym3lite.concat import ConcatEnv
from gym3lite.env import Env, RowSpec
from gym3lite.errors import NotSupportedError, SubprocError, SubprocTimeoutError
from gym3lite.evaluation import Evaluation, evaluate
from gym3lite.interactive import Interactive
from gym3lite.interop import (
    AsyncVectorEnv,
    FromBaselinesVecEnv,
    FromDmEnv,
    FromGym3Env,
    FromGymEnv,
    FromGymVectorEnv,
    FromPettingZooEnv,
    SubprocVecEnv,
    ToBaselinesVecEnv,
    ToGymEnv,
    ToGymVectorEnv,
    make_vec,
    patch,
    space_to_type,
    type_to_space,
)
from gym3lite.manager import EnvManager, Timestep
from gym3lite.pool import EnvPool
from gym3lite.simulator import BatchSimulator, BatchStep, Rollout
from gym3lite.subproc import SubprocEnv
from gym3lite.util import call_func
from gym3lite.vectorize import vectorize_gym
from gym3lite.wrapper import ObservationWrapper, Wrapper, unwrap
from gym3lite.wrappers.asynchronous import AsynchronousWrapper
from gym3lite.wrappers.episode_stats import EpisodeStatsWrapper
from gym3lite.wrappers.observation import ChannelsFirstWrapper, ExtractDictObWrapper
from gym3lite.wrappers.step_watcher import Step, StepWatcher
from gym3lite.wrappers.trajectory_recorder import TrajectoryRecorderWrapper
from gym3lite.wrappers.video_recorder import VideoRecorderWrapper
from gym3lite.wrappers.viewer import ViewerWrapper

__version__ = "0.3.0"

__all__ = [
    "AsyncVectorEnv",
    "AsynchronousWrapper",
    "BatchSimulator",
    "BatchStep",
    "CachedEnvWrapper",
    "ChannelsFirstWrapper",
    "Collector",
    "ConcatEnv",
    "Env",
    "EnvManager",
    "EnvPool",
    "EpisodeStatsWrapper",
    "Evaluation",
    "Experience",
    "ExtractDictObWrapper",
    "FromBaselinesVecEnv",
    "FromDmEnv",
    "FromGym3Env",
    "FromGymEnv",
    "FromGymVectorEnv",
    "FromPettingZooEnv",
    "Interactive",
    "NotSupportedError",
    "ObservationWrapper",
    "Rollout",
    "RowSpec",
    "Step",
    "StepWatcher",
    "SubprocEnv",
    "SubprocError",
    "SubprocTimeoutError",
    "SubprocVecEnv",
    "Timestep",
    "ToBaselinesVecEnv",
    "ToGymEnv",
    "ToGymVectorEnv",
    "TrajectoryRecorderWrapper",
    "VideoRecorderWrapper",
    "ViewerWrapper",
    "Wrapper",
    "call_func",
    "evaluate",
    "make_vec",
    "patch",
    "register_snapshot",
    "space_to_type",
    "testing",
    "type_to_space",
    "types",
    "types_np",
    "types_th",
    "unwrap",
    "vectorize_gym",
    "wrappers",
]
