"""`gym3lite bench`"""

import os
import statistics
from contextlib import ExitStack

from gym3lite._cli.measure import BareLoop, Contestant, Limit, compete, lockstep, ratio
from gym3lite._cli.targets import Target
from gym3lite._engine.limits import usable_cores


def bench(target: Target, num: int, rounds: int) -> int:
    """Find the fastest number of workers for an env."""
    cores = min(num, usable_cores())
    with ExitStack() as closing:
        default = closing.enter_context(target.batch(num))
        workers = len(set(default.call_on_envs([lambda env: os.getpid()] * default.num)))
        contestants: dict[str, Contestant] = {
            "limit": closing.enter_context(Limit(workers, BareLoop, target=target)),
            f"num_workers={workers}": lockstep(default),
        }
        if workers == cores:  # else each env needs a process, and there is nothing to choose
            for count in sorted({1, max(1, cores // 2), min(num, 2 * cores)} - {workers}):
                env = closing.enter_context(target.batch(num, num_workers=count))
                contestants[f"num_workers={count}"] = lockstep(env)
            try:
                env = closing.enter_context(target.batch(num, use_subproc=False))
                contestants["use_subproc=False"] = lockstep(env)
            except RuntimeError as error:
                print(f"left out use_subproc=False: {error}")
        rates = compete(contestants, rounds)
    shares = {name: ratio(own, rates["limit"]) for name, own in rates.items()}
    print(f"{'setting':<20}{'steps/s':>12}{'of the limit':>14}")
    for name in sorted(shares, key=shares.__getitem__, reverse=True):
        print(f"{name:<20}{statistics.median(rates[name]):>12,.0f}{shares[name]:>14.2f}")
    best = max(shares.keys() - {"limit"}, key=shares.__getitem__)
    print(f"best for {num} envs: {best}, at {shares[best]:.2f} of the limit")
    return 0
