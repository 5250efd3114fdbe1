"""Run one env in a process of its own."""

from collections.abc import Mapping
from typing import Any

from typing_extensions import Unpack

from gym3lite._engine.batch_env import LockstepEnv
from gym3lite._engine.launch import close_with, launch
from gym3lite._engine.lockstep import CurriculumBatch
from gym3lite._engine.options import Placement, WorkerOptions, takes_worker_options
from gym3lite._values import arguments
from gym3lite._values.aliases import EnvFn, RowNames
from gym3lite.errors import SubprocError  # gym3 has it here

__all__ = ["SubprocEnv", "SubprocError"]


class SubprocEnv(LockstepEnv):
    """Runs `env_fn(**env_kwargs)` in a worker process. It may return an Env of any `num`.

    `act` returns without waiting, so an exception or a crash in the worker comes back as a
    SubprocError from the next call. The other arguments are as in `vectorize_gym`.
    `daemon` has no effect: the env may always start children, and always ends with the caller.
    """

    @takes_worker_options
    def __init__(
        self,
        env_fn: EnvFn | None,
        env_kwargs: Mapping[str, Any] | None = None,
        daemon: bool = True,
        *,
        copy: bool = True,
        row_names: RowNames = None,
        **options: Unpack[WorkerOptions],
    ) -> None:
        placement = Placement(options, use_subproc=True)
        batch = launch(
            CurriculumBatch, 1, env_fn, env_kwargs, placement, max_rows=None, row_names=row_names
        )
        close_with(self, batch)
        super().__init__(batch, copy=copy)
        if placement.max_restarts:
            batch.derive_restart_seed_from_first_ob()

    def callmethod(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Pass the arguments to the env's own `callmethod`, and return its result, both as is."""
        if method == arguments.CALL_ON_ENVS:
            return self.call_on_envs(*args)
        return self._batch.callmethod(method, [arguments.MethodArguments(args, kwargs)])[0]
