"""Play an env with the keyboard: the window's loop, and finding the env's own keys."""

import itertools
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from gym3lite import types_np
from gym3lite._engine.layers import layers_of
from gym3lite._values import arguments, kinds
from gym3lite.env import Env, read_step
from gym3lite.errors import NotSupportedError, SubprocError
from gym3lite.wrappers._frames import FrameSource
from gym3lite.wrappers.viewer import Window, key_name

__all__ = ["Interactive"]

_CONTROLS = "F5: save", "F9: restore", "O: hide text", "Esc: quit"
_NOTICE_SECONDS = 2.0
_FRAME_SECONDS = 1 / 60
_MOST_STEPS_BEHIND = 4  # a slow env runs slowly, and does not race to catch up
# The key for a console's button. Any other button gets one of the spare keys.
_KEY_OF_BUTTON = {
    **{direction: direction for direction in ("UP", "DOWN", "LEFT", "RIGHT")},
    **dict.fromkeys(["START", "RESET", "RUN", "PAUSE"], "ENTER"),
    **dict.fromkeys(["SELECT", "MODE"], "TAB"),
    **dict.fromkeys(["A", "BUTTON"], "Z"),
    "B": "X",
    "C": "C",
    "X": "A",
    "Y": "S",
    "Z": "D",
    "L": "Q",
    "R": "W",
}
_SPARE_KEYS = "ZXCASDQWEVFRBGTNHY123456789"
_ARROW_OF_LETTER = {"W": "UP", "A": "LEFT", "S": "DOWN", "D": "RIGHT"}
_SDL1_ARROWS = {273: "UP", 274: "DOWN", 275: "RIGHT", 276: "LEFT"}  # as MountainCar has them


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
        self._env = env
        self._synchronous = synchronous
        self._period = 1 / arguments.positive_number(tps, "tps")
        self._size = (
            arguments.whole_number(width, "width"),
            arguments.whole_number(height, "height"),
        )
        self._source = FrameSource(env, 0, ob_key if info_key is None else None, info_key)
        self._idle_action = types_np.zeros(env.ac_space, (1,))
        self._legend = [*_CONTROLS]
        self._keys_to_act = keys_to_act or self._own_keys()
        self._episode_steps = 0
        self._episode_return = np.zeros(env.rew_shape)
        self._saved: tuple[list[bytes], int, Any] | None = None
        self._notice = ""
        self._notice_ends = 0.0
        self._next_step = 0.0
        self._shows_text = True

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
            self._next_step = time.perf_counter()
            tapped = set()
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
        """Take the steps that are due, and return whether there were any."""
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
            summary = f"episode over: {self._score()}"
            print(summary, flush=True)
            self._notify(summary)
            self._next_step = self._notice_ends  # a moment to get ready for the next
            self._episode_steps = 0
            self._episode_return = np.zeros(self._env.rew_shape)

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
            self._notify("this env cannot be saved")
        else:
            self._notify("saved")

    def _restore(self) -> None:
        if self._saved:
            states, self._episode_steps, self._episode_return = self._saved
            self._env.set_state(states)
        self._notify("restored" if self._saved else "nothing is saved yet: press F5")

    def _notify(self, notice: str) -> None:
        self._notice = notice
        self._notice_ends = time.perf_counter() + _NOTICE_SECONDS

    def _score(self) -> str:
        return f"return {np.round(self._episode_return, 2)} in {self._episode_steps} steps"

    def _draw(self, window: Window) -> None:
        lines = [self._notice] if time.perf_counter() < self._notice_ends else []
        frame = self._source.frame_if_any()  # some envs have none before their first step
        if frame is None:
            frame = self._source.frame() if self._episode_steps else np.zeros((1, 1, 3), np.uint8)
        if self._shows_text:
            info = read_step(self._env).infos.get(0, {})
            numbers = [
                f"{key}: {value}" for key, value in info.items() if isinstance(value, Number)
            ]
            lines[:0] = self._score(), *numbers
        window.draw(frame, lines, self._legend if self._shows_text else [])

    def __repr__(self) -> str:
        return f"Interactive({self._env!r})"


# Finding an env's own keys


class _KeyMap(NamedTuple):
    """An env's own keys.

    :param actions: for each set of keys, its action. The empty set's, if any, is to do nothing.
    :param meanings: what each key does, for the player
    :param adds_up: the actions are arrays of buttons, and keys that are held together press all
    :param aliases: keys that stand for others
    """

    actions: dict[frozenset[str], Any]
    meanings: dict[str, str]
    adds_up: bool = False
    aliases: Mapping[str, str] = {}

    def action(self, keys: Collection[str]) -> Any:
        """The action of the largest set among these keys, or None if no set has one."""
        held = {self.aliases.get(key, key) for key in keys}
        matches = [
            combination for combination in self.actions if combination and combination <= held
        ]
        if not matches:
            return None
        if self.adds_up:
            return sum(self.actions[combination] for combination in matches)
        return self.actions[max(matches, key=len)]

    def idle_action(self) -> Any:
        return self.actions.get(frozenset())

    def legend(self) -> list[str]:
        alias_text = {key: f" or {alias.title()}" for alias, key in self.aliases.items()}
        return [
            f"{key.title()}{alias_text.get(key, '')}: {text}" for key, text in self.meanings.items()
        ]


class _Declared(NamedTuple):
    """What `get_keys_to_action` and `get_action_meanings` gave. Naming the keys needs pygame."""

    actions: dict[Any, Any]
    meanings: list[str]


def find_key_map(env: Env) -> _KeyMap | None:
    """The env's keys. None if it has a `keys_to_act`, or no keys for its actions."""
    (declared,) = env.call_on_envs([_ask_layers])
    return _name_keys(declared) if isinstance(declared, _Declared) else declared


def _ask_layers(env: Any) -> _KeyMap | _Declared | None:
    """Look for keys in the env and its wrappers. This runs where the env is."""
    layers: list[Any] = layers_of(env)
    for layer in layers:
        is_alike = getattr(layer, "action_space", None) == getattr(env, "action_space", None)
        if hasattr(type(layer), "keys_to_act") or not is_alike:
            return None
        if hasattr(type(layer), "get_keys_to_action"):
            meanings: list[str] = getattr(layer, "get_action_meanings", list)()
            return _Declared(dict(layer.get_keys_to_action()), meanings)
    return _retro_keys(layers[-1]) if hasattr(layers[-1], "button_combos") else None


def _name_keys(declared: _Declared) -> _KeyMap:
    actions = {
        frozenset(map(_name_key, [keys] if isinstance(keys, int) else keys)): action
        for keys, action in declared.actions.items()
    }
    known = {key for keys in actions for key in keys}
    meanings = {
        " + ".join(sorted(keys)): _meaning(action, declared.meanings)
        for keys, action in actions.items()
        if not all(frozenset([key]) in actions for key in keys) or len(keys) == 1
    }
    has_arrows = not known.isdisjoint(_ARROW_OF_LETTER.values())
    aliases = {
        arrow: letter
        for letter, arrow in _ARROW_OF_LETTER.items()
        if letter in known and not has_arrows
    }
    return _KeyMap(actions, meanings, aliases=aliases)


def _name_key(key: int | str) -> str:
    if isinstance(key, str) and len(key) > 1:  # a name already, such as "left"
        return key.upper()
    code = ord(key.lower()) if isinstance(key, str) else key
    return _SDL1_ARROWS.get(code) or key_name(code)


def _meaning(action: object, meanings: list[str]) -> str:
    if isinstance(action, int | np.integer) and 0 <= action < len(meanings):
        return meanings[action].lower()
    return f"action {action}"


def _retro_keys(env: Any) -> _KeyMap:
    """Keys for the first player, and only for the buttons that the action space can press."""
    pressing = [(_buttons_pressed(env, action), action) for action in _first_players_actions(env)]
    usable = {button for buttons, _ in pressing for button in buttons}
    adds_up = isinstance(env.action_space, spaces.MultiBinary)
    keys = _assign_keys([button for button in env.buttons if button in usable])
    # Reversed, so that of the actions that press the same buttons, the first counts.
    actions = {
        frozenset(map(keys.__getitem__, buttons)): action for buttons, action in pressing[::-1]
    }
    if adds_up:
        actions.pop(frozenset(), None)  # a button that the game's filter drops
    meanings = {
        key: button.lower() if button in _ARROW_OF_LETTER.values() else f"button {button}"
        for button, key in keys.items()
    }
    return _KeyMap(actions, meanings, adds_up)


def _first_players_actions(env: Any) -> Iterator[Any]:
    space = env.action_space
    counts = [len(group) for group in env.button_combos]
    if isinstance(space, spaces.MultiBinary):
        yield from np.eye(env.num_buttons, space.shape[0], dtype=np.int8)
    elif isinstance(space, spaces.Discrete):
        yield from range(int(np.prod(counts)))
    else:
        others = [0] * (space.shape[0] - len(counts))
        yield from ([*choices, *others] for choices in itertools.product(*map(range, counts)))


def _buttons_pressed(env: Any, action: Any) -> list[str]:
    pressed = env.action_to_array(action)[0]
    return [
        button for button, is_down in zip(env.buttons, pressed, strict=True) if is_down and button
    ]


def _assign_keys(buttons: list[str]) -> dict[str, str]:
    keys: dict[str, str] = {}
    usual = [button for button in _KEY_OF_BUTTON if button in buttons]
    for button in dict.fromkeys([*usual, *buttons]):
        choices = _KEY_OF_BUTTON.get(button), *_SPARE_KEYS
        keys[button] = next(key for key in choices if key and key not in keys.values())
    return keys
