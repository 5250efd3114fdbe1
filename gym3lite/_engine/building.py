"""Build a shard's envs, and describe them to the caller."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from gym3lite._engine.buffers import Layout
from gym3lite._engine.padded import Padded, PaddedSingleEnv
from gym3lite._engine.sharing import Obstacle
from gym3lite._engine.slots import EnvSlot, SingleEnv, SingleEnvSlot, Slot
from gym3lite._values.padding import needs_padding
from gym3lite._values.rows import RowSpec, names_of, renamed
from gym3lite._values.spaces import identical
from gym3lite._values.wrapper_rule import Ability
from gym3lite.env import Env, has_masks, lacks_reset, render_mode_of, why_not
from gym3lite.types import ValType


class Factory(Protocol):
    """Builds envs. What a recipe is, is its own business."""

    def set_up_worker(self, index: int) -> None: ...

    def prepare(self, recipe: Any) -> Callable[[], SingleEnv | Env]:
        """Do the imports that a recipe needs, and return the function that builds its env."""

    def obstacle_to_sharing(self, env: Any) -> Obstacle | None: ...

    def remembers_episodes(self, env: Any) -> bool:
        """Whether it is known that earlier episodes still matter after a seeded reset."""


class Description(NamedTuple):
    """What the caller learns about one env.

    :param rows: a spec for each of its rows
    :param obstacle: what keeps it from sharing a process
    :param has_masks: it is an Env whose masks do not follow from `rows`, so only it can tell them
    :param lacking: why it cannot do each of these things
    :param render_mode: that which an Env declares
    """

    ob_space: ValType
    ac_space: ValType
    rew_shape: tuple[int, ...]
    rows: list[RowSpec]
    obstacle: Obstacle | None
    has_masks: bool = False
    lacking: Mapping[Ability, str] = {}
    render_mode: str | None = None

    @property
    def name(self) -> str:
        return self.rows[0].name

    @property
    def is_single_row(self) -> bool:
        return len(self.rows) == 1 and self.rows[0].agent is None

    def named(self, names: Iterable[str]) -> "Description":
        return self._replace(rows=renamed(self.rows, names))


def describe(env: SingleEnv | Env, factory: Factory, previous: Description | None) -> Description:
    """:param previous: its spaces are reused if they are equal, so that they are pickled once"""
    spaces = env.ob_space, env.ac_space
    if previous and all(map(identical, spaces, (previous.ob_space, previous.ac_space))):
        spaces = previous.ob_space, previous.ac_space
    obstacle = factory.obstacle_to_sharing(env)
    if not isinstance(env, Env):
        (name,) = names_of(env.env, 1)
        return Description(*spaces, env.rew_shape, [RowSpec(name, *spaces, 0)], obstacle)
    reasons = {
        Ability.RESET: f"{env} does not implement reset()"
        if lacks_reset(env) and not env.can_reset
        else "",
        Ability.DEFERRED_RESETS: why_not(env, Ability.DEFERRED_RESETS),
        Ability.FINAL_OB: why_not(env, Ability.FINAL_OB),
    }
    lacking = {ability: reason for ability, reason in reasons.items() if reason}
    return Description(
        *spaces,
        env.rew_shape,
        env.row_specs,
        obstacle,
        has_masks(env),
        lacking,
        render_mode_of(env),
    )


def make_slot(index: int, env: SingleEnv | Env, pad_to: Layout | None = None) -> Slot:
    shown = env
    if pad_to:
        spaces = pad_to.ob.type, pad_to.ac.type
        if any(map(needs_padding, (env.ob_space, env.ac_space), spaces)):
            shown = Padded(env, *spaces) if isinstance(env, Env) else PaddedSingleEnv(env, *spaces)
    slot = EnvSlot(index, shown) if isinstance(shown, Env) else SingleEnvSlot(index, shown)
    slot.env = env
    return slot
