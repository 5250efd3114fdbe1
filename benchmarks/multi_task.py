"""A padded batch and `evaluate`, against the limit."""

import statistics
import time
from contextlib import ExitStack
from functools import partial

import gymnasium
import numpy as np

import gym3lite
from benchmarks.common import CORES, limit, print_table
from gym3lite._cli.measure import SLICE_SECONDS, compete, lockstep, ratio
from gym3lite.testing import TimingEnv

BODIES = [partial(gymnasium.make, f"{body}-v5") for body in ("Hopper", "Walker2d", "Ant")]
EPISODES = 200


def padded_bodies(options):
    with ExitStack() as stack:
        env_fns = [body for body in BODIES for _ in range(6)]
        env = stack.enter_context(gym3lite.vectorize_gym(18, env_fns, pad=True))
        limits = {body: limit(stack, body) for body in BODIES}
        rates = compete({"ours": lockstep(env), **limits}, options.rounds)
    # The rate of bare loops that take as many steps of each body.
    mixed = [statistics.harmonic_mean(own) for own in zip(*map(rates.get, BODIES), strict=True)]
    return ratio(rates["ours"], mixed)


class BareEpisodes(TimingEnv):
    """Plays Hopper's episodes in a plain loop, in a process that is already running."""

    def __init__(self, **kwargs):
        super().__init__(gym3lite.types.discrete_scalar(1))
        self.hopper = gymnasium.make("Hopper-v5", **kwargs)
        self.hopper.reset(seed=0)

    def play(self, seconds):
        action, steps, started = np.zeros(3, np.float32), 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds[0]:
            steps += 1
            if any(self.hopper.step(action)[2:4]):
                self.hopper.reset(seed=steps)
        return [steps / elapsed]


class Alternating:
    """The policy. After each slice of playing, it lets the bare loops run for about as long."""

    def __init__(self, bare):
        self.bare, self.rates, self.paused = bare, [], 0.0
        self.first_call = self.slice_start = None

    def __call__(self, ob, first):
        self.last_call = now = time.perf_counter()
        if self.first_call is None:
            self.first_call = self.slice_start = now
        if now > self.slice_start + SLICE_SECONDS:
            self.rates.append(sum(self.bare.callmethod("play", [SLICE_SECONDS] * CORES)))
            self.last_call = self.slice_start = time.perf_counter()
            self.paused += self.slice_start - now
        return np.zeros((len(ob), 3), np.float32)


def evaluation(options, **kwargs):
    """Over the whole call, and from the policy's first call to its last."""
    whole, playing, hopper = [], [], {"id": "Hopper-v5", **kwargs}
    with gym3lite.vectorize_gym(CORES, BareEpisodes, kwargs, num_workers=CORES) as bare:
        for _ in range(max(1, options.rounds // 10)):
            policy, started = Alternating(bare), time.perf_counter()
            found = gym3lite.evaluate(policy, None, hopper, seeds=range(EPISODES))
            seconds = time.perf_counter() - started
            least = found.lengths.sum() / statistics.mean(policy.rates)
            whole.append(least / (seconds - policy.paused))
            playing.append(least / (policy.last_call - policy.first_call - policy.paused))
    return {
        "Mean length": f"{found.lengths.mean():.0f}",
        "Whole call / the limit": statistics.median(whole),
        "Without start and close": statistics.median(playing),
    }


def multi_task(options):
    name = "Hopper, Walker2d and Ant x 6, padded / the limit"
    print_table([{"Pair": name, "Ratio": padded_bodies(options)}])
    print_table(
        [
            {"evaluate, 200 episodes": "A Hopper that falls", **evaluation(options)},
            {
                "evaluate, 200 episodes": "One that lasts",
                **evaluation(options, terminate_when_unhealthy=False, max_episode_steps=500),
            },
        ]
    )
