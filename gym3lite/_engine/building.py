"""Build a shard's envs, and describe them to the caller."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from gym3lite._engine.buffers import Layout
from gym3lite._engine.sharing import Obstacle
from gym3lite._engine.slots import EnvSlot, PaddedSingleEnv, SingleEnv, SingleEnvSlot, Slot
from gym3lite._values.padding import Padded, needs_padding
from gym3lite._values.rows import names_of
from gym3lite._values.spaces import identical
from gym3lite.env import Env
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

    :param names: one for each of its rows
    :param has_masks: it is an Env with masks of its own, which only it can tell
    :param cannot_reset, cannot_defer_resets: if it cannot, what messages call the env
    :param obstacle: what keeps it from sharing a process
    :param games: which of its rows are those of each multi-agent game
    """

    ob_space: ValType
    ac_space: ValType
    rew_shape: tuple[int, ...]
    names: list[str]
    obstacle: Obstacle | None
    has_masks: bool = False
    cannot_reset: str = ""
    cannot_defer_resets: str = ""
    games: Sequence[slice] = ()

    def has_spaces_of(self, other: "Description") -> bool:
        return identical(self.ob_space, other.ob_space) and identical(self.ac_space, other.ac_space)


def describe(
    env: SingleEnv | Env, factory: Factory, previous: Description | None = None
) -> Description:
    """:param previous: its spaces are reused if they are equal, so that they are pickled once"""
    obstacle = factory.obstacle_to_sharing(env)
    if isinstance(env, Env):
        found = Description(
            env.ob_space,
            env.ac_space,
            env.rew_shape,
            names_of(env, env.num),
            obstacle,
            env._has_masks(),  # noqa: SLF001
            "" if env.can_reset else str(env),
            "" if env.can_defer_resets else str(env),
            env._rows_of_games(),  # noqa: SLF001
        )
    else:
        found = Description(
            env.ob_space, env.ac_space, env.rew_shape, names_of(env.env, 1), obstacle
        )
    if previous and found.has_spaces_of(previous):
        return found._replace(ob_space=previous.ob_space, ac_space=previous.ac_space)
    return found


def make_slot(index: int, env: SingleEnv | Env, pad_to: Layout | None = None) -> Slot:
    shown = env
    if pad_to:
        spaces = pad_to.ob.type, pad_to.ac.type
        if any(map(needs_padding, (env.ob_space, env.ac_space), spaces)):
            shown = Padded(env, *spaces) if isinstance(env, Env) else PaddedSingleEnv(env, *spaces)
    slot = EnvSlot(index, shown) if isinstance(shown, Env) else SingleEnvSlot(index, shown)
    slot.env = env
    return slot
