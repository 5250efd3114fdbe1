"""An env written against OpenAI's gym3 package as an Env."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from gym3lite._spaces.conversion import gym3_to_type
from gym3lite._util import kinds
from gym3lite._util.aliases import EnvVisitor, Info, Observed
from gym3lite._util.copying import detach
from gym3lite.interop._stepped import SteppedEnv

__all__ = ["FromGym3Env"]


class FromGym3Env(SteppedEnv):
    """An original gym3 env, such as procgen. gym3 keeps no final observation, so there is none."""

    def __init__(self, gym3_env: Any) -> None:
        kinds.require_attributes(
            gym3_env, ["ob_space", "observe"], type(self).__name__, "a gym3 env"
        )
        spaces = gym3_to_type(gym3_env.ob_space), gym3_to_type(gym3_env.ac_space)
        super().__init__(gym3_env, *spaces, gym3_env.num)
        self.gym3_env = gym3_env

    def _step(self, ac: object) -> None:
        self.gym3_env.act(ac)

    def observe(self) -> Observed:
        self._check_open()
        rew, ob, first = self.gym3_env.observe()
        self._publish(rew, ob, first, [])
        return self._rew, self._ob.unflatten(self._leaves), self._first

    def get_info(self) -> list[Info]:
        self._check_open()
        return [detach(info) for info in self.gym3_env.get_info()]

    def _find_method(self, name: str) -> Any:
        return partial(self.gym3_env.callmethod, name)

    def call_on_envs(self, functions: Sequence[EnvVisitor | None]) -> list[Any]:
        self._check_open()
        return [function(self.gym3_env) if function else None for function in functions]
