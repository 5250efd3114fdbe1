"""Score a policy on exactly one episode for each seed."""

from collections.abc import Iterable
from contextlib import closing
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from gym3lite._build.evaluating import launch_evaluation
from gym3lite._build.launch import check_room
from gym3lite._build.options import Placement, WorkerOptions, takes_worker_options
from gym3lite._engine.batch import Policy
from gym3lite._values import arguments
from gym3lite._values.aliases import Array, EnvFns, EnvKwargs, Info, RowNames
from gym3lite._values.rows import checked_names

__all__ = ["Evaluation", "evaluate"]

_ROWS_PER_WORKER = 16


class Evaluation(NamedTuple):
    """Each field has an entry for each seed, in their order. It prints as a table of the tasks."""

    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]
    infos: list[Info]
    names: list[str]

    def __repr__(self) -> str:
        table = [["Task", "Episodes", "Mean return", "Standard error", "Mean length"]]
        names = np.array(self.names)
        for name in dict.fromkeys(self.names):
            returns, lengths = self.returns[names == name], self.lengths[names == name]
            count = len(returns)
            error = _rounded(returns.std(0, ddof=1) / count**0.5) if count > 1 else "-"
            table.append(
                [name, str(count), _rounded(returns.mean(0)), error, f"{lengths.mean():.1f}"]
            )
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table
        )


def _rounded(values: Array) -> str:
    return ", ".join(f"{one:.3g}" if abs(one) < 1 else f"{one:.2f}" for one in np.ravel(values))


@takes_worker_options
def evaluate(
    policy: Policy,
    env_fn: EnvFns = None,
    env_kwargs: EnvKwargs = None,
    *,
    seeds: Iterable[int],
    num: int | None = None,
    pad: bool = False,
    row_names: RowNames = None,
    use_subproc: bool = True,
    render_mode: str | None = None,
    **options: Unpack[WorkerOptions],
) -> Evaluation:
    """Play one episode from `reset(seed=seed)` for each of `seeds`, `num` at a time.

    `policy(ob, first)` runs in this process, and always gets `num` rows. A row that has nothing
    left to play keeps its last observation, and its action is ignored. If the policy has a
    parameter `ac_mask` too, that gets the rows' masks.

    `env_fn`, `env_kwargs` and `row_names` may be lists with an entry for each seed. The other
    arguments are as in `vectorize_gym`.

    :param num: defaults to 16 for each worker, or to fewer if there are fewer seeds
    """
    from tqdm import tqdm  # only here, since every worker imports this module

    if not callable(policy):
        raise TypeError(f"policy must be a function of (ob, first), got {policy!r}")
    checked = _checked_seeds(seeds)
    names = None if row_names is None else checked_names(row_names, len(checked))
    placement = Placement(options, use_subproc=use_subproc)
    if num is None:
        workers = placement.num_workers or placement.default_workers()
        num = min(len(checked), _ROWS_PER_WORKER * workers)
        placement.num_workers = placement.num_workers and min(workers, num)
    check_room(num := arguments.whole_number(num, "num"))
    batch, plan = launch_evaluation(
        checked, num, env_fn, env_kwargs, placement, names=names, render_mode=render_mode, pad=pad
    )
    # With disable=None the bar shows only on a terminal.
    with closing(batch), tqdm(total=len(checked), unit="episode", leave=False, disable=None) as bar:
        played = batch.play(policy, plan, bar.update)
    return Evaluation(
        np.array([score.total for _, score in played], np.float64),
        np.array([score.length for _, score in played], np.int64),
        [score.info for _, score in played],
        [name for name, _ in played],
    )


def _checked_seeds(seeds: Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable) or isinstance(seeds, str):
        raise TypeError(
            f"seeds must hold one int for each episode, as range(100) does, got {seeds!r}"
        )
    if not (checked := [arguments.whole_number(seed, "a seed", least=0) for seed in seeds]):
        raise ValueError("seeds is empty")
    return checked
