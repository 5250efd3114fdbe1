"""An env written against OpenAI's gym3 package as an Env."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from gym3lite._snapshots import envelope
from gym3lite._values import arguments, kinds
from gym3lite._values.aliases import EnvVisitor, Info, Observed
from gym3lite._values.copying import detach
from gym3lite._values.spaces import gym3_to_type
from gym3lite.errors import NotSupportedError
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

    def get_state(self) -> list[bytes]:
        return [envelope.seal(self._kind(), state) for state in self._call_optional("get_state")]

    def set_state(self, states: Sequence[bytes]) -> None:
        # procgen would end the process over a state that is not its own.
        bodies = envelope.unseal_rows(arguments.row_states(states, self.num), self._kind())
        self._call_optional("set_state", bodies)

    def _call_optional(self, name: str, *args: object) -> Any:
        try:
            return self.callmethod(name, *args)
        except AttributeError as error:
            raise NotSupportedError(f"{self} does not implement {name}(): {error}") from None

    def _kind(self) -> str:
        base = self.gym3_env
        while hasattr(base, "env"):
            base = base.env
        options = getattr(base, "options", None)  # procgen's
        game = options.get("env_name", "") if isinstance(options, dict) else ""
        return f"gym3 {type(base).__name__} {game}".strip()
