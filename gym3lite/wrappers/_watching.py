"""The base of wrappers that must see every step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gym3lite._util import arguments
from gym3lite._util.aliases import EnvVisitor
from gym3lite.env import Env
from gym3lite.wrapper import Wrapper


class StepWatcher(Wrapper):
    """Tells a subclass about each step once, and about rows that leave an episode unfinished.

    It looks at a step only on the next call, so that `act` still does not wait for workers.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._unseen = False
        # With autoreset off, the rows whose next `act` is their reset rather than a step.
        self._waiting = np.zeros(env.num, bool)

    def _on_step(self, stepped: Any, ended: Any) -> None:
        """`env` shows a new step. Both arguments hold a bool per row."""
        raise NotImplementedError

    def _on_jump(self, rows: Any) -> None:
        """These rows were reset or restored."""
        raise NotImplementedError

    def _catch_up(self) -> None:
        if self._unseen:
            stepped = ~self._waiting
            ended = np.asarray(self.env.observe()[2], bool) & stepped
            self._unseen, self._waiting = False, ended & self.resets_deferred
            self._on_step(stepped, ended)

    def act(self, ac: Any) -> None:
        self._catch_up()
        self.env.act(ac)
        self._unseen = True

    def observe(self) -> tuple[Any, Any, Any]:
        self._catch_up()
        return self.env.observe()

    def get_info(self) -> list[dict[str, Any]]:
        self._catch_up()
        return self.env.get_info()

    def callmethod(self, method: str, *args: Any, **kwargs: Any) -> Any:
        self._catch_up()
        return self.env.callmethod(method, *args, **kwargs)

    def reset(self, seed: Any = None, options: Any = None, mask: Any = None) -> None:
        self._catch_up()
        super().reset(seed, options, mask)
        rows = np.array(arguments.row_mask(mask, self.num))
        self._waiting &= ~rows
        self._on_jump(rows)

    def set_state(self, states: Sequence[bytes]) -> None:
        self._catch_up()
        self.env.set_state(states)
        infos = self.env.get_info()
        self._waiting = np.array(["final_ob" in one and "reset_info" not in one for one in infos])
        self._on_jump(np.ones(self.num, bool))

    def call_on_envs(self, functions: Sequence[EnvVisitor | None]) -> list[Any]:
        self._catch_up()
        return super().call_on_envs(functions)

    def defer_resets(self, *, enabled: bool = True) -> None:
        self._catch_up()
        super().defer_resets(enabled=enabled)


class Recorder(StepWatcher):
    """A watcher with something to finish when it closes."""

    def _finish(self) -> None:
        raise NotImplementedError

    def act(self, ac: Any) -> None:
        super().act(ac)
        self._catch_up()  # the last step counts even if the program never calls again

    def close(self) -> None:
        try:
            self._finish()
        finally:
            super().close()
