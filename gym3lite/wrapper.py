"""The base class for changing an Env from outside."""

from collections.abc import Sequence
from typing import Any

from gym3lite.env import Env
from gym3lite.types import ValType

__all__ = ["Wrapper", "unwrap"]


class Wrapper(Env):
    """Forwards every call to `env`. The spaces default to those of `env`."""

    def __init__(
        self, env: Env, ob_space: ValType | None = None, ac_space: ValType | None = None
    ) -> None:
        super().__init__(
            env.ob_space if ob_space is None else ob_space,
            env.ac_space if ac_space is None else ac_space,
            env.num,
        )
        self.env = env

    def observe(self) -> tuple[Any, Any, Any]:
        return self.env.observe()

    def act(self, ac: Any) -> None:
        self.env.act(ac)

    def get_info(self) -> list[dict[str, Any]]:
        return self.env.get_info()

    def callmethod(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.env.callmethod(method, *args, **kwargs)

    def reset(self, seed: Any = None, options: Any = None, mask: Any = None) -> None:
        self.env.reset(seed=seed, options=options, mask=mask)

    def get_state(self) -> list[bytes]:
        return self.env.get_state()

    def set_state(self, states: Sequence[bytes]) -> None:
        self.env.set_state(states)

    def close(self) -> None:
        self.env.close()

    def _set_autoreset(self, enabled: bool) -> None:
        self.env._set_autoreset(enabled)

    def _begin_close(self) -> None:
        if type(self).close is Wrapper.close:  # another close() may still need the env
            self.env._begin_close()


def unwrap(env: Env) -> Env:
    """Return the env under all of its wrappers."""
    while isinstance(env, Wrapper):
        env = env.env
    return env
