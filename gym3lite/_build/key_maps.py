"""Find which keys an env is played with, and turn them into its actions."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from gym3lite._build.layers import layers_of
from gym3lite.env import Env
from gym3lite.wrappers._window import key_name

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


class KeyMap(NamedTuple):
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
        """That of the largest set among these keys, or None if none has one."""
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
        also = {key: f" or {alias.title()}" for alias, key in self.aliases.items()}
        return [f"{key.title()}{also.get(key, '')}: {text}" for key, text in self.meanings.items()]


class _Declared(NamedTuple):
    """What `get_keys_to_action` and `get_action_meanings` gave. Naming the keys needs pygame."""

    actions: dict[Any, Any]
    meanings: list[str]


def find_key_map(env: Env) -> KeyMap | None:
    """None if the env has a `keys_to_act`, or no keys for the actions that it takes."""
    (found,) = env.call_on_envs([_ask_layers])
    return _name_keys(found) if isinstance(found, _Declared) else found


def _ask_layers(env: Any) -> KeyMap | _Declared | None:
    """Runs where the env is."""
    layers: list[Any] = layers_of(env)
    for layer in layers:
        is_alike = getattr(layer, "action_space", None) == getattr(env, "action_space", None)
        if hasattr(type(layer), "keys_to_act") or not is_alike:
            return None
        if hasattr(type(layer), "get_keys_to_action"):
            meanings: list[str] = getattr(layer, "get_action_meanings", list)()
            return _Declared(dict(layer.get_keys_to_action()), meanings)
    return _retro_keys(layers[-1]) if hasattr(layers[-1], "button_combos") else None


def _name_keys(declared: _Declared) -> KeyMap:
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
    return KeyMap(actions, meanings, aliases=aliases)


def _name_key(key: int | str) -> str:
    if isinstance(key, str) and len(key) > 1:  # a name already, such as "left"
        return key.upper()
    code = ord(key.lower()) if isinstance(key, str) else key
    return _SDL1_ARROWS.get(code) or key_name(code)


def _meaning(action: object, meanings: list[str]) -> str:
    if isinstance(action, int | np.integer) and 0 <= action < len(meanings):
        return meanings[action].lower()
    return f"action {action}"


def _retro_keys(env: Any) -> KeyMap:
    """For the first player, and only the buttons that the action space can press."""
    pressing = [(_buttons_pressed(env, action), action) for action in _first_players_actions(env)]
    usable = {button for buttons, _ in pressing for button in buttons}
    adds_up = isinstance(env.action_space, spaces.MultiBinary)
    keys = _assign_keys([button for button in env.buttons if button in usable])
    # Reversed, so that of the actions that press the same buttons, the first counts.
    actions = {frozenset(map(keys.__getitem__, buttons)): one for buttons, one in pressing[::-1]}
    if adds_up:
        actions.pop(frozenset(), None)  # a button that the game's filter drops
    meanings = {
        key: button.lower() if button in _ARROW_OF_LETTER.values() else f"button {button}"
        for button, key in keys.items()
    }
    return KeyMap(actions, meanings, adds_up)


def _first_players_actions(env: Any) -> Iterator[Any]:
    space, counts = env.action_space, [len(group) for group in env.button_combos]
    if isinstance(space, spaces.MultiBinary):
        yield from np.eye(env.num_buttons, space.shape[0], dtype=np.int8)
    elif isinstance(space, spaces.Discrete):
        yield from range(int(np.prod(counts)))
    else:
        others = [0] * (space.shape[0] - len(counts))
        yield from ([*own, *others] for own in itertools.product(*map(range, counts)))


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
