"""The contestants that several sections use."""

import statistics
from contextlib import closing
from pathlib import Path

from gym3lite import space_to_type
from gym3lite._cli.measure import BareLoop, Limit, ratio, sample_actions, timed
from gym3lite._cli.targets import Target
from gym3lite._engine.limits import usable_cores

ROOT = Path(__file__).parent.parent
CORES = usable_cores()
SAME_STEP = {"autoreset_mode": "SameStep"}


def actions_for(env_fn, num):
    with closing(env_fn()) as env:
        return sample_actions(space_to_type(env.action_space), (num,))


def limit(stack, env_fn, processes=CORES, count=1):
    return stack.enter_context(Limit(processes, BareLoop, target=Target(env_fn, {}), count=count))


def stepping(stack, vector_env):
    """A contestant for a gymnasium vector env or a stable-baselines3 one."""
    stack.enter_context(closing(vector_env))
    vector_env.reset()
    space = getattr(vector_env, "single_action_space", vector_env.action_space)
    num = vector_env.num_envs
    return timed(vector_env.step, sample_actions(space_to_type(space), (num,)), num)


def shares(rates, base="limit"):
    return {name: ratio(own, rates[base]) for name, own in rates.items() if name != base}


def per_second(rates):
    return f"{statistics.median(rates):,.0f}"


def print_ratios(rates, pairs):
    """`pairs` maps each row's name to the two contestants that it compares."""
    print_table(
        [{"Pair": name, "Ratio": ratio(rates[a], rates[b])} for name, (a, b) in pairs.items()]
    )


def print_table(rows):
    """Rows are dicts. They print as Markdown, ready for the docs."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for row in rows:
        cells = (row.get(name, "n/a") for name in columns)
        print(
            "| " + " | ".join(f"{c:.2f}" if isinstance(c, float) else str(c) for c in cells) + " |"
        )
    print(flush=True)
