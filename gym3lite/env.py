"""The interface that every batch of environments offers."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from typing_extensions import Self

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
from gym3lite._values.arguments import CALL_ON_ENVS, is_list, one_per_row
from gym3lite._values.kinds import is_overridden
from gym3lite._values.results import StepResult, decode
from gym3lite._values.rows import RowSpec, Settable, games_in, is_customised, mask_for, renamed
from gym3lite._values.wrapper_rule import Ability
from gym3lite.errors import NotSupportedError
from gym3lite.types import ValType

__all__ = ["Env", "RowSpec"]


class Closing:
    """Closes itself at the end of a `with` block."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class Env(Closing):
    """A batch of `num` environments, called rows, that step together and reset themselves.

    `ob_space` and `ac_space` describe one row. Observations and actions have `num` in front.
    This is one row whose episodes take two steps, and observe 0, 1 and finally 2:

        call      rew   ob   first   info
                  0     0    True
        act(a)    r1    1    False
        act(a)    r2    0    True    terminated, truncated, final_ob=2, reset_info

    gymnasium's next-step mode needs the last step and the reset apart. After `defer_resets()`:

        act(a)    r1    1    False
        act(a)    r2    2    False   terminated, truncated, final_ob=2
        act(_)    0     0    True    the reset's info; the action is ignored

    Either way, `first` is true once per episode. A subclass implements `observe` and `act`, and
    the rest is optional. docs/writing-envs.md has examples.
    """

    rew_shape: tuple[int, ...] = ()  # of one row's reward: `(k,)` for k objectives
    _resets_deferred = _is_forwarding = False

    def __init__(self, ob_space: ValType, ac_space: ValType, num: int) -> None:
        self.ob_space = ob_space
        self.ac_space = ac_space
        self.num = num

    def observe(self) -> Observed:
        """Return `(rew, ob, first)` for the latest step. Calling it again changes nothing.

        `rew` is float32 of shape `(num, *rew_shape)`, and `first` has a bool per row. Where it is
        true, `ob` opens a new episode and `rew` is the last reward of the old one (0 at the start).
        """
        raise NotImplementedError

    def act(self, ac: Any) -> None:
        """Apply one action per row. It need not wait; calls in a row are all applied, in order."""
        raise NotImplementedError

    def get_info(self) -> list[Info]:
        """Return one dict per row for the latest step.

        A row whose episode just ended has the last step's info plus `terminated`, `truncated`,
        `final_ob` and, if it has been reset, `reset_info`.
        """
        return [{} for _ in range(self.num)]

    def callmethod(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the underlying envs. Each argument and the result is a list of `num`."""
        return getattr(self, method)(*args, **kwargs)

    def call_on_envs(self, functions: Sequence[EnvVisitor | None]) -> list[Any]:
        """Call `functions[i]` on the env behind row `i`, wherever that runs. None skips a row.

        If a subclass overrides `callmethod`, that is taken to be the way to the envs that it holds.
        """
        if is_overridden(type(self).callmethod) and not self._is_forwarding:
            self._is_forwarding = True  # its callmethod may lead straight back here
            try:
                return list(self.callmethod(CALL_ON_ENVS, functions))
            except (AttributeError, NotImplementedError):
                pass
            finally:
                self._is_forwarding = False
        return [function(self) if function else None for function in functions]

    @Settable
    def row_specs(self) -> list[RowSpec]:
        """What is in each row. Names and masks follow from this, unless they are set themselves."""
        specs = self._describe_rows()
        names = self.row_names if is_customised(self, "row_names") else None
        if is_list(names) and len(names) == self.num:
            return renamed(specs, map(str, names))
        return specs

    @Settable
    def row_names(self) -> list[str]:
        """Which task each row is. This and the two masks may be assigned to, or overridden."""
        specs = self.row_specs if is_customised(self, "row_specs") else self._describe_rows()
        return [spec.name for spec in specs]

    @Settable
    def ob_mask(self) -> Any:
        """Bools shaped like an observation batch: true for real entries, false for padding."""
        return mask_for(self.row_specs, self.ob_space, "ob")

    @Settable
    def ac_mask(self) -> Any:
        """Like `ob_mask`, for actions. A discrete leaf has one more axis: a bool per choice."""
        return mask_for(self.row_specs, self.ac_space, "ac")

    @property
    def awaits_first_reset(self) -> bool:
        """Whether `observe`, `act`, `get_info` or `callmethod` would first have to reset some row.

        A wrapper's constructor should then make none of those calls, so that the user's own
        `reset` can be the first.
        """
        return False

    @property
    def can_reset(self) -> bool:
        """Whether `reset` is implemented."""
        return type(self).reset is not Env.reset

    def reset(self, seed: Seed = None, options: RowOptions = None, mask: Mask = None) -> None:
        """Optional. Restart the rows where `mask` is true (default all), and no others.

        An int `seed` gives row `i` the seed `seed + i`, where a multi-agent game counts once.
        `seed` and `options` may be lists of `num`.
        """
        raise NotSupportedError(f"{type(self).__name__} does not implement reset()")

    def replace(
        self, row: int, env_fn: EnvFn | None, env_kwargs: Options = None, *, name: str | None = None
    ) -> None:
        """Optional. When this row's episode ends, close its env and go on with a new one.

        The arguments are as in `vectorize_gym`, and `name` is for `row_names`. The batch's spaces
        stay fixed: an env that does not fit them is refused now, and the row goes on as it was.
        """
        raise NotSupportedError(
            f"{type(self).__name__} does not implement replace(): build the envs with vectorize_gym"
        )

    @property
    def can_defer_resets(self) -> bool:
        """A subclass whose `act` honours `resets_deferred` sets this class attribute to True."""
        return False

    @property
    def resets_deferred(self) -> bool:
        """Whether a row whose episode ends waits for the next `act` or `reset` to start another."""
        return self._resets_deferred

    def defer_resets(self, *, enabled: bool = True) -> None:
        """Set `resets_deferred`. The adapters to gymnasium call this."""
        if enabled and (reason := why_not(self, Ability.DEFERRED_RESETS)):
            raise NotSupportedError(reason)
        self._resets_deferred = enabled

    def get_state(self) -> list[bytes]:
        """Optional. Return an exact snapshot of each row."""
        raise NotSupportedError(f"{type(self).__name__} does not implement get_state()")

    def set_state(self, states: Sequence[bytes]) -> None:
        """Optional. Restore one snapshot into each row."""
        raise NotSupportedError(f"{type(self).__name__} does not implement set_state()")

    def begin_close(self) -> None:
        """Optional. Start to close without waiting, so that several envs share one time limit."""

    def close(self) -> None:
        """Close every underlying env. Calling it again changes nothing."""

    # The rest is private, and a subclass needs none of it. The functions below this class use it.

    def _inner_envs_by_row(self) -> "list[tuple[int, Env]]":
        """The Envs that this one passes its calls to, each with its first row."""
        return []

    def _describe_rows(self) -> list[RowSpec]:
        name = type(self).__name__
        return [RowSpec(name, self.ob_space, self.ac_space, row) for row in range(self.num)]

    def _observe_without_copies(self) -> Observed:
        return self.observe()

    def _read_step_result(self) -> StepResult:
        """What gym3lite's own `observe` and `get_info` of this class would show."""
        return decode_step(self, self.observe())

    def _decode_step_result(self, observed: Observed | None) -> StepResult:
        """The same, for a class whose `observe` or `get_info` a user wrote."""
        return decode_step(self, observed or self.observe())

    def _refusal_of(self, ability: Ability) -> str:
        """Why this layer holds back something that its parts have. Empty if it does not."""
        return ""

    def _has_masks(self) -> bool:
        """Whether the masks can ever leave something out. If not, nobody need ask for them."""
        is_own = any(is_customised(self, name) for name in ("ob_mask", "ac_mask", "row_specs"))
        return is_own or any(part._has_masks() for _, part in self._inner_envs_by_row())

    def __repr__(self) -> str:
        spaces = f"ob_space={self.ob_space}, ac_space={self.ac_space}"
        return f"{type(self).__name__}(num={self.num}, {spaces})"


def observe_without_copies(env: Env) -> Observed:
    """For a reader that copies the arrays at once, and does not change them."""
    return env.observe() if is_overridden(env.observe) else env._observe_without_copies()


def read_step(env: Env, observed: Observed | None = None) -> StepResult:
    """All that an Env shows. Of a user's class, only its `observe` and `get_info` can tell that.

    :param observed: what `observe` has just returned, which may save calling it again
    """
    if is_overridden(env.observe) or is_overridden(env.get_info):
        return env._decode_step_result(observed)
    return env._read_step_result()


def decode_step(env: Env, observed: Observed, own_keys: Collection[int] = ()) -> StepResult:
    infos = one_per_row(env.get_info(), env.num, "get_info()'s result")
    games = games_in(env.row_specs) if any("alive" in info for info in infos) else []
    return decode(observed, infos, games, resets_deferred=env.resets_deferred, own_keys=own_keys)


def walk(env: Env, first_row: int = 0) -> Iterator[tuple[int, Env]]:
    """`env` and every Env inside it, from the outside in, each with its first row."""
    yield first_row, env
    for offset, part in env._inner_envs_by_row():
        yield from walk(part, first_row + offset)


def why_not(env: Env, ability: Ability) -> str:
    """Why deferred resets or final observations are missing, from the layer that is the cause."""
    for _, layer in reversed(list(walk(env))):
        if reason := layer._refusal_of(ability):
            return reason
        if ability is Ability.DEFERRED_RESETS and _declines_to_defer(layer):
            return f"{layer} cannot defer its resets"
    return ""


def _declines_to_defer(layer: Env) -> bool:
    """Our own wrappers' `can_defer_resets` is not asked, since it would only walk inward again."""
    getter = getattr(type(layer).can_defer_resets, "fget", None)
    is_derived = layer._inner_envs_by_row() and not is_overridden(getter)
    return not is_derived and not layer.can_defer_resets


def lacks_reset(env: Env) -> bool:
    """Whether an Env has none at all, as opposed to one that a wrapper refuses to pass on."""
    innermost = [layer for _, layer in walk(env) if not layer._inner_envs_by_row()]
    return not all(layer.can_reset for layer in innermost)


def has_masks(env: Env) -> bool:
    return env._has_masks()


def render_mode_of(env: Env) -> str | None:
    """That of the outermost layer which declares one."""
    modes = (getattr(layer, "render_mode", None) for _, layer in walk(env))
    return next(filter(None, modes), None)
