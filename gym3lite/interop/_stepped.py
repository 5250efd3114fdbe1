"""The base of adapters from batches whose `step` returns its results."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gym3lite._interrupts import WholeCalls
from gym3lite._values import arguments
from gym3lite._values.aliases import Info, Observed
from gym3lite._values.leaves import Tree
from gym3lite._values.masks import Side, full_mask, mask_of, space_of
from gym3lite._values.rows import Settable, names_of
from gym3lite.env import Env
from gym3lite.interop._rows import RowsOfEnv
from gym3lite.types import ValType
from gym3lite.wrapper import Wrapper


class SteppedEnv(Env, WholeCalls):
    """Keeps its own copy of the latest step, and hands out copies of that."""

    _awaits_first_reset = False

    def __init__(self, source: object, ob_space: ValType, ac_space: ValType, num: int) -> None:
        super().__init__(ob_space, ac_space, num)
        self._source = source
        self._ob, self._ac = Tree(ob_space, "ob"), Tree(ac_space, "ac")
        self._closed = False

    def _step(self, ac: object) -> None:
        raise NotImplementedError

    def _publish(self, rew: ArrayLike, ob: object, first: ArrayLike, infos: list[Info]) -> None:
        self._leaves = [part.copy() for part in self._ob.observations(ob, self.num)]
        self._rew, self._first = np.array(rew, np.float32), np.array(first, bool)
        self._infos, self._awaits_first_reset, self._cut_short = infos, False, None

    @property
    def awaits_first_reset(self) -> bool:
        return self._awaits_first_reset

    @Settable
    def row_names(self) -> list[str]:
        envs = getattr(self._base, "envs", None)  # of a vectorizer in this process
        if isinstance(envs, list) and len(envs) == self.num:
            return [name for env in envs for name in names_of(env, 1)]
        return names_of(self._source, self.num)

    @Settable
    def ob_mask(self) -> Any:
        return self._carry_mask("ob")

    @Settable
    def ac_mask(self) -> Any:
        return self._carry_mask("ac")

    @property
    def _base(self) -> object:
        return getattr(self._source, "unwrapped", self._source)

    def _has_masks(self) -> bool:
        if isinstance(base := self._base, RowsOfEnv) and base.env._has_masks():  # noqa: SLF001
            return True
        return super()._has_masks()

    def _own_ac_spaces(self) -> list[ValType]:
        if isinstance(self._source, RowsOfEnv):  # with no wrapper that may change the actions
            return self._source.env._own_ac_spaces()  # noqa: SLF001
        return super()._own_ac_spaces()

    def _carry_mask(self, side: Side) -> Any:
        """The source may be one of our own adapters, under its library's wrappers."""
        if isinstance(base := self._base, RowsOfEnv):
            return mask_of(Wrapper(base.env, self.ob_space, self.ac_space), side)
        return full_mask(space_of(self, side), self.num, side)

    def _ensure_reset(self) -> None:
        self._check_open()
        self._refuse_if_cut_short()
        if self._awaits_first_reset:
            self.reset()

    def observe(self) -> Observed:
        self._ensure_reset()
        return self._rew.copy(), self._ob.take(self._leaves, ...), self._first.copy()

    def act(self, ac: Any) -> None:
        self._ensure_reset()
        actions = self._ac.take(self._ac.actions(ac, self.num), ...)
        with self._whole("act()"):
            self._step(actions)

    def get_info(self) -> list[Info]:
        self._ensure_reset()
        return [dict(info) for info in self._infos]

    def callmethod(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the adapted batch itself, with the arguments as they are."""
        self._check_open()
        if method == arguments.CALL_ON_ENVS:
            return self.call_on_envs(*args)
        if not isinstance(method, arguments.AdapterCall):
            self._ensure_reset()
        return self._find_method(method)(*args, **kwargs)

    def _find_method(self, name: str) -> Any:
        return getattr(self._source, name)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            getattr(self._source, "close", bool)()  # most gym3 envs have none

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type(self._source).__name__}, num={self.num})"

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the env is closed")
