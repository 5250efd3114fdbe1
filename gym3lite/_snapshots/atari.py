"""Save and restore ale-py's Atari envs.

ALE's own states lack the screen, and the joystick's position, which a sticky action repeats.
`Emulator` keeps track of both. Wrappers may hold the env's `ale` anywhere, so it cannot take the
place of that object. The methods of ALE's class pass their calls to it instead.
"""

import atexit
import itertools
import re
import struct
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from gym3lite._snapshots.plain import Saved, Saver, unsupported
from gym3lite._values.aliases import Array

_NOOP = 0
_KEY_WORDS = 624  # of a Mersenne Twister
_GENERATOR_START = re.compile(rb"\0\0(?=(?:\d+ ){9})")  # C++ writes it as text, after its length
_LENGTH = struct.Struct("<I")
_BODY_LENGTH_AT = 24
_PROBE_FRAMES = 30
_WATCHED = "act", "reset_game", "getScreen", "getScreenRGB", "getScreenGrayscale"
# After one of these we know neither the screen nor the joystick.
_JUMPS = ("loadROM", "restoreState", "restoreSystemState")
# Restoring ALE's own states in shuffled order changes these games' memory or picture.
_INEXACT_GAMES = ("qbert", "tetris", "tic_tac_toe_3d", "yars_revenge")


class Screen(NamedTuple):
    """A picture in all the forms that ALE offers."""

    indices: Array
    rgb_of_index: Array
    gray_of_index: Array


_emulators: "WeakValueDictionary[int, Emulator]" = WeakValueDictionary()  # by their `ale`'s id


def emulator_of(ale: object) -> "Emulator | None":
    return _emulators.get(id(ale))


@cache
def _divert_calls(cls: type) -> dict[str, Any]:
    """Return the original methods."""
    originals = {name: vars(cls)[name] for name in (*_WATCHED, *_JUMPS)}
    for name, original in originals.items():
        setattr(cls, name, _diverted(name, original))
        atexit.register(setattr, cls, name, original)  # else ALE reports a leak
    return originals


def _diverted(name: str, original: Any) -> Callable[..., object]:
    def method(ale: object, /, *args: object, **kwargs: object) -> object:
        emulator = _emulators.get(id(ale))
        if emulator and name in _WATCHED:
            return getattr(emulator, name)(*args, **kwargs)
        if emulator:
            emulator.forget()
        return original(ale, *args, **kwargs)

    return method


class _Undiverted:
    """An `ale` with its original methods."""

    def __init__(self, ale: Any) -> None:
        self._ale = ale
        vars(self).update(
            {name: partial(method, ale) for name, method in _divert_calls(ale.__class__).items()}
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ale, name)


class Emulator:
    """Gets the calls that step one `ale` or read its screen, for as long as it lives."""

    def __init__(self, ale: Any) -> None:
        self.ale = _Undiverted(ale)
        self._stickiness = ale.getFloat("repeat_action_probability")
        self._screen: Screen | None = None
        # A state whose joystick we know, and the actions since then.
        self._known: tuple[bytes, int] | None = None
        self._actions: list[int] = []
        _emulators[id(ale)] = self

    def forget(self) -> None:
        self._screen = self._known = None

    def act(self, action: Any, *args: Any, **kwargs: Any) -> Any:
        self._screen = None
        if self._known:
            self._actions.append(getattr(action, "value", action))
        return self.ale.act(action, *args, **kwargs)

    def reset_game(self) -> None:
        self.ale.reset_game()
        self._stickiness = self.ale.getFloat("repeat_action_probability")
        self._screen = None
        self._note_joystick(self._serialize(), _NOOP)

    def getScreen(self, *out: Array) -> Any:  # noqa: N802
        if not self._screen:
            return self.ale.getScreen(*out)
        return _return_or_fill(self._screen.indices.copy(), *out)

    def getScreenRGB(self, *out: Array) -> Any:  # noqa: N802
        if not self._screen:
            return self.ale.getScreenRGB(*out)
        return _return_or_fill(self._screen.rgb_of_index[self._screen.indices], *out)

    def getScreenGrayscale(self, *out: Array) -> Any:  # noqa: N802
        if not self._screen:
            return self.ale.getScreenGrayscale(*out)
        return _return_or_fill(self._screen.gray_of_index[self._screen.indices], *out)

    def save(self) -> tuple[bytes, int, Screen]:
        state = self._serialize()
        screen = self._screen or self._read_screen()
        joystick = self._tracked_joystick(state)
        if joystick is None:
            joystick = self._probe_joystick(state)
            self._screen = screen
        self._note_joystick(state, joystick)
        return state, joystick, screen

    def restore(self, state: bytes, joystick: int, screen: Screen | None) -> None:
        if self._stickiness and self._sticks(_generator_in(state), 1)[0]:
            self._set_joystick(state, joystick)
        self._load(state)
        self._screen = screen
        self._note_joystick(state, joystick)

    def reseed(self, seeds: np.random.SeedSequence) -> None:
        if self._stickiness:
            state, joystick, screen = self.save()
            self.restore(_with_key(state, seeds.generate_state(_KEY_WORDS)), joystick, screen)

    def _serialize(self) -> bytes:
        return bytes(self.ale.cloneState(include_rng=True).serialize())

    def _load(self, state: bytes) -> None:
        from ale_py import ALEState

        native: Any = ALEState.__new__(ALEState)
        native.__setstate__(state)
        self.ale.restoreState(native)

    def _read_screen(self) -> Screen:
        indices = self.ale.getScreen()
        example = np.zeros(256, np.intp)  # for each colour, a pixel that has it
        example[indices.ravel()] = np.arange(indices.size)
        rgb = self.ale.getScreenRGB()
        gray = self.ale.getScreenGrayscale()
        return Screen(indices, rgb.reshape(-1, 3)[example], gray.ravel()[example])

    def _note_joystick(self, state: bytes, joystick: int) -> None:
        self._known = (state, joystick) if self._stickiness else None
        self._actions = []

    def _sticks(self, generator: np.random.MT19937, frames: int) -> Array:
        """Whether each coming frame repeats the last action. A frame draws for two players."""
        return np.asarray(generator.random_raw(2 * frames)[::2] / 2**32 < self._stickiness)

    def _tracked_joystick(self, state: bytes) -> int | None:
        if not self._stickiness or not self.ale.getEpisodeFrameNumber():
            return _NOOP
        if not self._known:
            return None
        before, joystick = self._known
        actions = np.repeat(self._actions, max(1, self.ale.getInt("frame_skip")))
        generator = _generator_in(before)
        taken = actions[~self._sticks(generator, len(actions))]
        if not np.array_equal(generator.random_raw(4), _generator_in(state).random_raw(4)):
            return None  # something has stepped the emulator without us
        return int(taken[-1]) if len(taken) else joystick

    def _probe_joystick(self, state: bytes) -> int:
        """Play frames that all stick, and find the position that plays them most alike.

        Some games have bytes in their states that no restore gets right, so none may be equal.
        """
        stuck = _with_key(state, np.zeros(_KEY_WORDS, np.uint32))

        def outcome() -> bytes:
            self._load(stuck)
            frames = []
            for _ in range(_PROBE_FRAMES):
                self.ale.act(_NOOP)
                frames.append(self.ale.getRAM().tobytes())
            return b"".join([*frames, self.ale.cloneState().serialize()])

        expected = outcome()
        differences = {}
        for action in self.ale.getLegalActionSet():
            self._set_joystick(state, action.value)
            differences[action.value] = sum(map(int.__ne__, expected, outcome()))
            if not differences[action.value]:
                break
        joystick: int = min(differences, key=differences.__getitem__)
        self._set_joystick(state, joystick)
        self._load(state)
        return joystick

    def _set_joystick(self, state: bytes, joystick: int) -> None:
        """Play one frame under a generator that lets its action through."""
        if self._stickiness < 1:
            keys = (np.random.SeedSequence(n).generate_state(_KEY_WORDS) for n in itertools.count())
            key = next(key for key in keys if not self._sticks(_generator(key), 1)[0])
            self._load(_with_key(state, key))
            self.ale.act(joystick)


def _return_or_fill(picture: Array, out: Array | None = None) -> Array | None:
    if out is None:
        return picture
    out[...] = picture.reshape(out.shape)
    return None


def _generator_text(state: bytes) -> slice:
    """Where a state has the generator for sticky actions, which is its last."""
    *_, match = _GENERATOR_START.finditer(state)
    (length,) = _LENGTH.unpack_from(state, match.end() - _LENGTH.size)
    return slice(match.end(), match.end() + length)


def _generator(key: Array, position: int = _KEY_WORDS) -> np.random.MT19937:
    generator = np.random.MT19937(0)
    generator.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": position}}
    return generator


def _generator_in(state: bytes) -> np.random.MT19937:
    words = np.fromstring(state[_generator_text(state)], np.uint32, sep=" ")
    return _generator(words[:_KEY_WORDS], *map(int, words[_KEY_WORDS:]))


def _with_key(state: bytes, key: Array) -> bytes:
    """The state with another generator for sticky actions."""
    old = _generator_text(state)
    words = key.tolist()
    if state[old].count(b" ") == _KEY_WORDS:  # some C++ libraries add the generator's position
        words.append(_KEY_WORDS)
    text = " ".join(map(str, words)).encode()
    changed = bytearray(state)
    changed[old.start - _LENGTH.size : old.stop] = _LENGTH.pack(len(text)) + text
    (body_length,) = _LENGTH.unpack_from(state, _BODY_LENGTH_AT)
    _LENGTH.pack_into(changed, _BODY_LENGTH_AT, body_length + len(changed) - len(state))
    return bytes(changed)


class AtariSaver(Saver):
    """Adds the emulator's state, its screen, and the joystick's position."""

    skipped = frozenset(
        "_action_set _frameskip _game _game_difficulty _game_mode _gym3lite_emulator _obs_type ale "
        "continuous continuous_action_threshold sound_obs".split()
    )

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._emulator = layer._gym3lite_emulator = emulator_of(layer.ale) or Emulator(layer.ale)
        self._stickiness = layer.ale.getFloat("repeat_action_probability")
        if layer._game in _INEXACT_GAMES:
            raise unsupported(layer, f"ALE's states of {layer._game} are incomplete")
        if self._stickiness and layer.continuous:
            remedy = "Pass repeat_action_probability=0"
            raise unsupported(layer, "a sticky continuous action cannot be recovered", remedy)

    def check_saveable(self) -> None:
        if self.layer.sound_obs:
            raise unsupported(self.layer, "ALE's states have no sound", "Pass sound_obs=False")
        if self.layer.ale.getBool("color_averaging"):
            reason = "colour averaging needs the last frame, which ALE cannot restore"
            remedy = "Turn it off, and merge frames in a wrapper such as AtariPreprocessing"
            raise unsupported(self.layer, reason, remedy)

    def kind(self) -> str:
        env = self.layer
        frames = env.ale.getInt("max_num_frames_per_episode")
        settings = env._game_mode, env._game_difficulty, env._frameskip, frames
        return f"{super().kind()}[{env._game},sticky={self._stickiness:.4g},{settings}]"

    def shared(self) -> dict[object, object]:
        return dict(enumerate([self.layer, self.layer.ale, self.layer.ale]))

    def save(self) -> Saved:
        state, joystick, screen = self._emulator.save()
        return {**super().save(), "emulator": state, "joystick": joystick, "screen": tuple(screen)}

    def restore(self, saved: Saved) -> None:
        if "screen" in saved:
            self._emulator.restore(saved["emulator"], saved["joystick"], Screen(*saved["screen"]))
        else:  # format 1
            self._emulator.restore(saved["emulator"], saved["joystick"][0], None)
        super().restore(saved)
