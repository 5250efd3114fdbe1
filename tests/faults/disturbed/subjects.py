"""Each front end, wrapper and adapter, over envs in this process or in workers."""

from functools import partial

import gymnasium
from envs import Mortal
from gymnasium.vector import AutoresetMode
from helpers import case

import gym3lite
from gym3lite import ConcatEnv, EpisodeStatsWrapper, vectorize_gym

from . import fronts

NUM = 4
FUNCTIONS = [partial(Mortal, row) for row in range(NUM)]
NO_STATES = "save", "restore", "method"


def batch(num=NUM, first=0, **options):
    if options.get("use_subproc", True):
        options["num_workers"] = min(num, 2)
    return vectorize_gym(num, FUNCTIONS[first : first + num], seed=0, **options)


class Unchanged(gym3lite.ObservationWrapper):
    def observation(self, ob):
        return ob


class ForGym3(gym3lite.Wrapper):
    """Its steps are read as those of any user's wrapper."""

    can_reset = can_defer_resets = True

    def observe(self):
        return self.env.observe()

    def act(self, ac):
        self.env.act(ac)


def native(**options):
    return fronts.Native(batch(**options), NUM)


def curriculum(**options):
    return fronts.Native(batch(**options), NUM, calls=(*fronts.Native.calls, "replace", "replace"))


def subproc_env(**options):
    env = gym3lite.SubprocEnv(partial(batch, use_subproc=False), **options)
    return fronts.Native(env, NUM, lacks=["mask"] if options else [])


def concat(**options):
    inner = ConcatEnv([gym3lite.FromGymEnv(Mortal(1)), batch(2, 2, **options)], pad=True)
    return fronts.Native(ConcatEnv([batch(1, **options), inner]), NUM)


def wrappers(**options):
    env = gym3lite.TrajectoryRecorderWrapper(EpisodeStatsWrapper(batch(**options)), "out")
    return fronts.Native(gym3lite.testing.AssertSpacesWrapper(Unchanged(env)), NUM, has_stats=True)


def asynchronous(**options):
    env = EpisodeStatsWrapper(gym3lite.AsynchronousWrapper(batch(**options)))
    return fronts.Native(env, NUM, has_stats=True)


def watched(**options):
    env = batch(render_mode="rgb_array", **options)
    env = gym3lite.VideoRecorderWrapper(env, "videos", info_key="rgb")
    return fronts.Native(
        gym3lite.ViewerWrapper(env, info_key="rgb", width=8, height=8, tps=1e6), NUM
    )


def next_step(**options):
    env = gym3lite.ToGymVectorEnv(EpisodeStatsWrapper(ForGym3(batch(**options))))
    return fronts.Vector(env, NUM, defers=True)


def same_step(**options):
    return fronts.Vector(gym3lite.ToGymVectorEnv(batch(**options), AutoresetMode.SAME_STEP), NUM)


def to_gym(**options):
    return fronts.Single(gym3lite.ToGymEnv(ForGym3(batch(1, **options))), 1)


def to_baselines(**options):
    return fronts.Baselines(gym3lite.ToBaselinesVecEnv(batch(**options)), NUM)


def async_vector_env(**options):
    env = gym3lite.AsyncVectorEnv(FUNCTIONS, num_workers=2, **options)
    return fronts.Vector(env, NUM, defers=True)


def subproc_vec_env(**options):
    return fronts.Baselines(gym3lite.SubprocVecEnv(FUNCTIONS, num_workers=2, **options), NUM)


def from_vector(**options):
    in_process = not options.get("use_subproc", True)
    inner = gymnasium.vector.SyncVectorEnv(FUNCTIONS) if in_process else same_step(**options).env
    return fronts.Native(gym3lite.FromGymVectorEnv(inner), NUM, lacks=NO_STATES)


def from_baselines(**options):
    env = gym3lite.FromBaselinesVecEnv(to_baselines(**options).env)
    return fronts.Native(env, NUM, lacks=["mask", *NO_STATES])


def from_gym3(**options):
    inner = batch(**options)
    front = fronts.Native(gym3lite.FromGym3Env(inner), NUM, lacks=["reset", "save"])
    front.resetting = fronts.Native(inner, NUM).resetting  # gym3 has no reset
    return front


def with_two_workers(options):
    return options if "use_subproc" in options else {"num_workers": 2, **options}


def pool(**options):
    env = gym3lite.EnvPool(NUM, FUNCTIONS, batch_size=2, **with_two_workers(options))
    return fronts.Pool(env, NUM)


def manager(**options):
    return fronts.Manager(gym3lite.EnvManager(NUM, FUNCTIONS, **with_two_workers(options)), NUM)


def collector(**options):
    env = gym3lite.Collector(NUM, FUNCTIONS, seed=0, **with_two_workers(options))
    return fronts.Collecting(env, NUM)


def simulator(**options):
    return fronts.Simulator(gym3lite.BatchSimulator(FUNCTIONS[0], **with_two_workers(options)), 1)


def cached():
    return fronts.Cached(gym3lite.CachedEnvWrapper.in_processes(FUNCTIONS[0], 2), 1)


def cases(*subjects):
    modules = {watched: ["imageio", "pygame"]}
    modules |= dict.fromkeys(
        [to_baselines, from_baselines, subproc_vec_env], ("stable_baselines3",)
    )
    return [
        case(subject, modules=modules.get(subject, ()), name=subject.__name__)
        for subject in subjects
    ]


ANYWHERE = (
    *(native, concat, wrappers, asynchronous, watched, pool, manager, simulator),
    *(curriculum, collector),
    *(next_step, same_step, to_gym, to_baselines, from_vector, from_baselines, from_gym3),
)
IN_PROCESS = cases(*ANYWHERE)
RESTARTABLE = cases(*ANYWHERE, subproc_env, async_vector_env, subproc_vec_env)
IN_WORKERS = RESTARTABLE + cases(cached)
