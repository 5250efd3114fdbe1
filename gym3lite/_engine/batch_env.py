"""What front ends share on top of a batch, and the Env over a lockstep batch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

from gym3lite._engine.batch import Batch
from gym3lite._engine.checkpoints import CheckpointBatch
from gym3lite._engine.launch import close_with
from gym3lite._engine.lockstep import LockstepBatch
from gym3lite._values import arguments
from gym3lite._values.aliases import (
    EnvFn,
    EnvVisitor,
    Info,
    Mask,
    Observed,
    Options,
    RowOptions,
    Seed,
)
from gym3lite._values.results import StepResult
from gym3lite._values.rows import RowSpec, Settable, checked_names, is_customised
from gym3lite._values.wrapper_rule import Ability
from gym3lite.env import Closing, Env, walk

_T = TypeVar("_T")


class RowsOfBatch:
    """The row specs, names and masks of an `Env`, for a class that has a `_batch`."""

    _batch: Batch

    @property
    def row_specs(self) -> list[RowSpec]:
        """What is in each row."""
        return self._batch.row_specs

    @property
    def row_names(self) -> list[str]:
        """Which task each row is: by default its env's id, or the name of its class."""
        return [spec.name for spec in self._batch.row_specs]

    @row_names.setter
    def row_names(self, names: list[str]) -> None:
        self._batch.rename_rows(checked_names(names, self._batch.num))

    @Settable
    def ob_mask(self) -> Any:
        """Bools shaped like an observation batch: true for real entries, false for padding."""
        return self._batch.mask("ob")

    @Settable
    def ac_mask(self) -> Any:
        """Like `ob_mask`, for actions. A discrete leaf has one more axis: a bool per choice."""
        return self._batch.mask("ac")


class BatchOwner(RowsOfBatch, Closing):
    """The base of a front end that is not an Env. It closes its batch when it is dropped."""

    _batch: CheckpointBatch

    def __init__(self, batch: CheckpointBatch) -> None:
        self._batch = batch
        close_with(self, batch)
        self.num = batch.num
        self.ob_space, self.ac_space = batch.ob.type, batch.ac.type

    def call_on_envs(self, functions: Sequence[EnvVisitor | None]) -> list[Any]:
        """As `Env.call_on_envs`, once the steps that are under way have ended."""
        checked = arguments.one_per_row(functions, self.num, "functions")
        return self._in_turn(partial(self._batch.call_on_envs, checked))

    def replace(
        self, row: int, env_fn: EnvFn | None, env_kwargs: Options = None, *, name: str | None = None
    ) -> None:
        """As `Env.replace`: the row gets this env when its episode ends."""
        self._in_turn(partial(self._batch.replace, row, env_fn, env_kwargs, name))

    def get_state(self) -> list[bytes]:
        """A state for each row, once the steps that are under way have ended."""
        return self._in_turn(self._batch.get_state)

    def set_state(self, states: Sequence[bytes]) -> None:
        """Go on from these states."""
        self._in_turn(partial(self._batch.set_state, arguments.row_states(states, self.num)))

    def _in_turn(self, call: Callable[[], _T]) -> _T:
        """Make a call after those that a subclass has queued."""
        return call()

    def close(self) -> None:
        self._batch.close()

    def _settings(self) -> dict[str, object]:
        """What a subclass adds to the repr."""
        return {}

    def __repr__(self) -> str:
        fields = {
            "num": self.num,
            **self._settings(),
            "num_workers": self._batch.num_workers,
            "ob_space": self.ob_space,
            "ac_space": self.ac_space,
        }
        text = ", ".join(f"{name}={value}" for name, value in fields.items())
        return f"{type(self).__name__}({text})"


class LockstepEnv(RowsOfBatch, Env):
    """Checks the arguments of each call, and passes it on to the batch."""

    _batch: LockstepBatch

    def __init__(self, batch: LockstepBatch, *, copy: bool = True) -> None:
        super().__init__(batch.ob.type, batch.ac.type, batch.num)
        self._batch = batch
        self._copy = copy
        self.rew_shape = batch.rew_shape
        self.render_mode = batch.render_mode

    def observe(self) -> Observed:
        return self._batch.observe() if self._copy else self._batch.observe_views()

    def act(self, ac: Any) -> None:
        self._batch.act(ac)

    def get_info(self) -> list[Info]:
        return self._batch.get_info()

    def callmethod(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == arguments.CALL_ON_ENVS:
            return self.call_on_envs(*args)
        spans = self._batch.slot_rows
        per_slot = arguments.split_call(arguments.MethodArguments(args, kwargs), spans)
        return [
            result
            for rows, results in zip(spans, self._batch.callmethod(method, per_slot), strict=True)
            for result in arguments.method_results(results, rows.stop - rows.start, method)
        ]

    def call_on_envs(self, functions: Sequence[EnvVisitor | None]) -> list[Any]:
        return self._batch.call_on_envs(arguments.one_per_row(functions, self.num, "functions"))

    @property
    def awaits_first_reset(self) -> bool:
        return self._batch.awaits_first_reset

    @property
    def can_reset(self) -> bool:
        return not self._batch.why_not(Ability.RESET)

    def reset(self, seed: Seed = None, options: RowOptions = None, mask: Mask = None) -> None:
        self._batch.reset(
            arguments.reset_arguments(seed, options, mask, self.num, self._batch.games)
        )

    def replace(
        self, row: int, env_fn: EnvFn | None, env_kwargs: Options = None, *, name: str | None = None
    ) -> None:
        if not self._batch.REPLACES_ENVS:
            return super().replace(row, env_fn, env_kwargs, name=name)
        self._batch.replace(row, env_fn, env_kwargs, name)

    @property
    def can_defer_resets(self) -> bool:
        return not self._batch.why_not(Ability.DEFERRED_RESETS)

    @property
    def resets_deferred(self) -> bool:
        return self._batch.resets_deferred

    def defer_resets(self, *, enabled: bool = True) -> None:
        self._batch.defer_resets(enabled=enabled)

    def get_state(self) -> list[bytes]:
        return self._batch.get_state()

    def set_state(self, states: Sequence[bytes]) -> None:
        self._batch.set_state(arguments.row_states(states, self.num))

    def begin_close(self) -> None:
        self._batch.begin_close()

    def close(self) -> None:
        self._batch.close()

    def _observe_without_copies(self) -> Observed:
        return self._batch.observe_without_copies()

    def _read_step_result(self) -> StepResult:
        return self._batch.read()

    def _refusal_of(self, ability: Ability) -> str:
        return self._batch.why_not(ability)

    def _has_masks(self) -> bool:
        return self._batch.has_masks or any(
            is_customised(self, name) for name in ("ob_mask", "ac_mask")
        )

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, num_workers={self._batch.num_workers})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a running batch cannot be pickled or copied: use get_state()")


class InProcessEnv(LockstepEnv):
    """A batch in the caller's process."""

    __repr__ = Env.__repr__  # it has no workers


def batches_in(env: Env) -> list[tuple[int, LockstepBatch]]:
    """The batches that run the envs behind an Env, each with its first row."""
    return [(row, layer._batch) for row, layer in walk(env) if isinstance(layer, LockstepEnv)]  # noqa: SLF001
