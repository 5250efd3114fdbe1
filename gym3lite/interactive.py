"""Play an env with the keyboard."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from numbers import Number
from typing import Any

import numpy as np

from gym3lite import types_np
from gym3lite._build.key_maps import find_key_map
from gym3lite._values import arguments, kinds
from gym3lite._values.results import without_ending
from gym3lite.env import Env
from gym3lite.errors import NotSupportedError, SubprocError
from gym3lite.wrappers._frames import FrameSource
from gym3lite.wrappers._window import Window

__all__ = ["Interactive"]

_CONTROLS = "F5: save", "F9: restore", "O: hide text", "Esc: quit"
_NOTICE_SECONDS = 2.0
_FRAME_SECONDS = 1 / 60
_MOST_STEPS_BEHIND = 4  # a slow env runs slowly, and does not race to catch up


class Interactive:
    """Shows a batch of one in a window, and steps it with the keys that you hold.

    F5 saves the env's state, F9 restores it, O hides the text, and Escape ends `run`.

    :param keys_to_act: takes the names of the keys, such as "LEFT", "A" or "SPACE", and returns an
        action or None. By default the env's own keys apply: its `keys_to_act`, its
        `get_keys_to_action` or, for Retro, the console's buttons.
    :param synchronous: `keys_to_act` gets only new key presses, and None from it means to wait
    :param ob_key: the picture is this field of the observation, and by default the observation
    :param info_key: the picture is this entry of the info, such as "rgb"
    """

    def __init__(
        self,
        env: Env,
        keys_to_act: Callable[[Sequence[str]], Any] | None = None,
        synchronous: bool = False,
        ob_key: str | None = None,
        info_key: str | None = None,
        width: int = 768,
        height: int = 768,
        tps: float = 15,
    ) -> None:
        kinds.require_instance(env, Env, "Interactive")
        if env.num != 1:
            raise ValueError(f"Interactive plays a batch of one env, but {env} has {env.num}")
        self._env, self._synchronous = env, synchronous
        self._period = 1 / arguments.positive_number(tps, "tps")
        self._size = (
            arguments.whole_number(width, "width"),
            arguments.whole_number(height, "height"),
        )
        self._source = FrameSource(env, 0, ob_key if info_key is None else None, info_key)
        self._idle_action, self._legend = types_np.zeros(env.ac_space, (1,)), [*_CONTROLS]
        self._keys_to_act = keys_to_act or self._own_keys()
        self._episode_steps, self._episode_return = 0, np.zeros(env.rew_shape)
        self._saved: tuple[list[bytes], int, Any] | None = None
        self._notice, self._notice_ends = "", 0.0
        self._next_step, self._shows_text = 0.0, True

    def _own_keys(self) -> Callable[[Sequence[str]], Any]:
        if key_map := find_key_map(self._env):
            self._legend[:0] = key_map.legend()
            if (idle_action := key_map.idle_action()) is not None:
                self._idle_action = idle_action
            return key_map.action
        return self._ask_env

    def _ask_env(self, keys: Sequence[str]) -> Any:
        try:
            return self._env.callmethod("keys_to_act", [keys])[0]
        except (AttributeError, SubprocError) as error:
            is_missing = getattr(error, "remote_type", AttributeError) is AttributeError
            if is_missing and "attribute 'keys_to_act'" in str(error):
                raise ValueError(
                    f"{self._env.row_names[0]} declares no keys for its actions: give it a "
                    "get_keys_to_action() method, or in a program pass keys_to_act to Interactive"
                ) from None
            raise

    def run(self) -> None:
        """Play until the window is closed. The env stays open."""
        with closing(Window(*self._size)) as window:
            self._next_step, tapped = time.perf_counter(), set()
            while True:
                self._draw(window)
                wait = self._next_step - time.perf_counter()
                time.sleep(
                    _FRAME_SECONDS if self._synchronous else np.clip(wait, 0, _FRAME_SECONDS)
                )
                new_keys = window.new_keys()
                self._obey_controls(new_keys)
                tapped.update(new_keys)  # a key may be up again before the next step
                if not window.is_open:
                    return
                if self._synchronous:
                    if (action := self._keys_to_act(new_keys)) is not None:
                        self._step(action)
                elif self._step_if_due(tapped | window.held_keys):
                    tapped.clear()

    def _step_if_due(self, keys: set[str]) -> bool:
        """Return whether it was."""
        now = time.perf_counter()
        is_due = now >= self._next_step
        self._next_step = max(self._next_step, now - _MOST_STEPS_BEHIND * self._period)
        while self._next_step <= now:
            self._next_step += self._period
            action = self._keys_to_act(sorted(keys))
            self._step(self._idle_action if action is None else action)
        return is_due

    def _step(self, action: object) -> None:
        self._env.act(action)
        rew, _, first = self._env.observe()
        self._episode_steps += 1
        self._episode_return = self._episode_return + rew[0]
        if first[0]:
            print(summary := f"episode over: {self._score()}", flush=True)
            self._tell(summary)
            self._next_step = self._notice_ends  # a moment to get ready for the next
            self._episode_steps, self._episode_return = 0, np.zeros(self._env.rew_shape)

    def _obey_controls(self, keys: list[str]) -> None:
        for key in keys:
            if key == "O":
                self._shows_text = not self._shows_text
            elif key == "F5":
                self._save()
            elif key == "F9":
                self._restore()

    def _save(self) -> None:
        try:
            self._saved = self._env.get_state(), self._episode_steps, self._episode_return
        except NotSupportedError as error:
            print(error, flush=True)
            self._tell("this env cannot be saved")
        else:
            self._tell("saved")

    def _restore(self) -> None:
        if self._saved:
            states, self._episode_steps, self._episode_return = self._saved
            self._env.set_state(states)
        self._tell("restored" if self._saved else "nothing is saved yet: press F5")

    def _tell(self, notice: str) -> None:
        self._notice, self._notice_ends = notice, time.perf_counter() + _NOTICE_SECONDS

    def _score(self) -> str:
        return f"return {np.round(self._episode_return, 2)} in {self._episode_steps} steps"

    def _draw(self, window: Window) -> None:
        lines = [self._notice] if time.perf_counter() < self._notice_ends else []
        frame = self._source.frame_if_any()  # some envs have none before their first step
        if frame is None:
            frame = self._source.frame() if self._episode_steps else np.zeros((1, 1, 3), np.uint8)
        if self._shows_text:
            info = without_ending(self._env.get_info()[0])
            numbers = [
                f"{key}: {value}" for key, value in info.items() if isinstance(value, Number)
            ]
            lines[:0] = self._score(), *numbers
        window.draw(frame, lines, self._legend if self._shows_text else [])

    def __repr__(self) -> str:
        return f"Interactive({self._env!r})"
