"""ALE's Atari emulator.

With sticky actions a frame may repeat the joystick's last position, which ALE neither saves nor
tells. But the saved generator decides how many of the coming frames will stick. So we play those
frames, find a position that plays them the same way, and set the joystick to it on restore.
"""

import re
from typing import Any

import numpy as np

from gym3lite._snapshots.plain import Saved, Saver, unsupported

_GENERATOR = re.compile(rb"(?<!\d)(?:\d+ ){623,624}\d+")  # a C++ mt19937, written as text
_LONGEST_STICK = 2000
# Restoring ALE's own states in shuffled order changes these games' memory or picture.
_INEXACT_GAMES = ("qbert", "tetris", "tic_tac_toe_3d", "yars_revenge")


class AtariSaver(Saver):
    """Adds the emulator's state, and the joystick's position."""

    skipped = frozenset(
        "_action_set _frameskip _game _game_difficulty _game_mode _obs_type ale continuous "
        "continuous_action_threshold sound_obs".split()
    )

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._ale = layer.ale
        self._stickiness = layer.ale.getFloat("repeat_action_probability")
        if layer._game in _INEXACT_GAMES:
            raise unsupported(layer, f"ALE's states of {layer._game} are incomplete")
        if self._stickiness and layer.continuous:
            raise unsupported(layer, "a sticky continuous action cannot be recovered")

    def kind(self) -> str:
        env, frames = self.layer, self._ale.getInt("max_num_frames_per_episode")
        settings = env._game_mode, env._game_difficulty, env._frameskip, frames
        return f"{super().kind()}[{env._game},sticky={self._stickiness:.4g},{settings}]"

    def shared(self) -> list[object]:
        return [self.layer, self._ale]

    def save(self) -> Saved:
        state = self._ale.cloneState(include_rng=True)
        serialized = state.serialize()
        frames = self._sticky_frames(serialized)
        joystick = self._find_joystick(state, frames) if frames else 0
        return {**super().save(), "emulator": state.__getstate__(), "joystick": (joystick, frames)}

    def restore(self, saved: Saved) -> None:
        from ale_py import ALEState

        state = ALEState.__new__(ALEState)
        state.__setstate__(saved["emulator"])
        self._restore(state, *saved["joystick"])
        super().restore(saved)

    def _sticky_frames(self, serialized: bytes) -> int:
        if not self._stickiness:
            return 0
        # The last generator is the one for stickiness. It draws for two players per frame.
        words = [int(word) for word in _GENERATOR.findall(serialized)[-1].split()]
        generator = np.random.MT19937(0)
        position = words[624] if len(words) > 624 else 624
        key = np.array(words[:624], np.uint32)
        generator.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": position}}
        fresh = generator.random_raw(2 * _LONGEST_STICK)[::2] / 2**32 >= self._stickiness
        if not fresh.any():
            raise unsupported(self.layer, "its actions always stick")
        return int(fresh.argmax())

    def _find_joystick(self, state: object, frames: int) -> int:
        truth = self._play(frames)
        for joystick in [0, *(action.value for action in self.layer._action_set if action.value)]:
            self._restore(state, joystick, frames)
            if self._play(frames) == truth:
                self._ale.restoreState(state)  # sticky frames have left the joystick as it was
                return joystick
        self._ale.restoreState(state)
        raise unsupported(self.layer, "no action explains its next frames")

    def _play(self, frames: int) -> list[bytes]:
        states = []
        for _ in range(frames):
            self._ale.act(0)
            states.append(self._ale.cloneState().serialize())
        return states

    def _restore(self, state: object, joystick: int, frames: int) -> None:
        self._ale.restoreState(state)
        if frames:
            for _ in range(frames + 1):  # the frame after the sticky ones takes the action
                self._ale.act(joystick)
            self._ale.restoreState(state)
