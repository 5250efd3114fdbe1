"""PettingZoo games against the limit, and beside SuperSuit."""

import os
from contextlib import ExitStack, closing
from functools import partial

import gym3lite
from benchmarks.common import CORES, limit, per_second, print_table, shares
from gym3lite._cli.measure import compete, lockstep, sample_actions, timed
from gym3lite._cli.targets import find_target

WORKLOADS = {"mpe/simple_spread-v4": 16, "sisl/pursuit-v6": 4}


def supersuit(stack, env_fn, num, ac_space, num_cpus):
    import supersuit

    one = supersuit.pettingzoo_env_to_vec_env_v1(env_fn())
    env = stack.enter_context(closing(supersuit.concat_vec_envs_v1(one, num, num_cpus=num_cpus)))
    env.reset()
    return timed(env.step, sample_actions(ac_space, (env.num_envs,)), env.num_envs)


def multi_agent(options):
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    table = []
    for name, num in WORKLOADS.items():
        target = find_target(f"pettingzoo:{name}", {})
        env_fn = partial(target.env_fn, **target.env_kwargs)
        with ExitStack() as stack:
            ac_space = gym3lite.space_to_type(
                (game := env_fn()).action_space(game.possible_agents[0])
            )
            theirs = {
                count: supersuit(stack, env_fn, num, ac_space, count)
                for count in sorted({0, CORES, min(num, 2 * CORES), num})
            }
            ours = lockstep(stack.enter_context(gym3lite.vectorize_gym(num, env_fn)))
            rates = compete({**theirs, "ours": ours, "limit": limit(stack, env_fn)}, options.rounds)
        found = shares(rates)
        best = max(theirs, key=found.get)
        table.append(
            {
                "Game": f"{name} x {num}",
                "Limit (agent steps/s)": per_second(rates["limit"]),
                "gym3lite": found["ours"],
                "SuperSuit": found[best],
                "Its best num_cpus": best,
            }
        )
    print_table(table)
