"""Choose how workers start: as forks of the caller, or from a new interpreter."""

import multiprocessing
import sys
from typing import NamedTuple

from gym3lite._interrupts import log
from gym3lite._process import system


class Conventions(NamedTuple):
    """How the vectorizer that a front end stands for starts its workers.

    :param follows_multiprocessing: it forks wherever that is `multiprocessing`'s default
    :param dropped_variables: prefixes of the environment variables that its workers do not get.
        With MPI's, a child that imports mpi4py would take itself for one of the ranks.
    :param process_name: formatted with the worker's index, if the name is not the usual one
    :param builds_first_env_alone: constructors may rely on that, to unpack files that all use
    """

    follows_multiprocessing: bool = False
    dropped_variables: tuple[str, ...] = (
        "OMPI_",
        "PMI_",
        "PMIX_",
        "HYDI_",
        "MPIR_",
        "MPI_LOCAL",
        "PRTE_",
    )
    process_name: str = ""
    builds_first_env_alone: bool = False


OUR_OWN = Conventions()
GYMNASIUM = Conventions(
    follows_multiprocessing=True,
    dropped_variables=("OMPI_", "PMI_"),
    process_name="Worker<AsyncVectorEnv>-{}",
    builds_first_env_alone=True,
)
STABLE_BASELINES3 = Conventions(dropped_variables=())


def check(start_method: object) -> None:
    if start_method not in (None, "fork", "spawn", "forkserver"):
        raise ValueError(
            f"start_method must be 'fork', 'spawn' or 'forkserver', got {start_method!r}"
        )
    if start_method == "fork" and "fork" not in multiprocessing.get_all_start_methods():
        raise ValueError("this system cannot fork: start_method must be 'spawn'")


def forks_by_default(*, has_worker_env: bool) -> bool:
    """Whether `multiprocessing` would fork, and nothing is known to go wrong in a fork."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    if (chosen or multiprocessing.get_all_start_methods()[0]) != "fork":
        return False
    reason = "worker_env must be set before any import" if has_worker_env else _spoils_forks()
    if reason:
        log.info('workers start by "spawn" and not by "fork", because %s', reason)
    return not reason


def _spoils_forks() -> str:
    # JAX has no public way to ask this without starting it.
    if getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None):
        return "this process is running JAX"
    libraries = system.native_libraries()
    if any(path.endswith("_libretro.so") for path in libraries):
        return "this process has an open Retro emulator"
    if system.has_used_gl(libraries):
        return "this process has made a GL context"
    return ""
