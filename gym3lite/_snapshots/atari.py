"""Atari games, under ale-py's gymnasium env."""

from typing import Any

from gym3lite._snapshots.ale import Emulator, Screen
from gym3lite._snapshots.plain import Saved, Saver, unsupported

# Restoring ALE's own states in shuffled order changes these games' memory or picture.
_INEXACT_GAMES = ("qbert", "tetris", "tic_tac_toe_3d", "yars_revenge")


class AtariSaver(Saver):
    """Adds the emulator's state, its screen, and the joystick's position."""

    skipped = frozenset(
        "_action_set _frameskip _game _game_difficulty _game_mode _obs_type ale continuous "
        "continuous_action_threshold sound_obs".split()
    )

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._emulator = layer.ale if isinstance(layer.ale, Emulator) else Emulator(layer.ale)
        self._stickiness = layer.ale.getFloat("repeat_action_probability")
        if layer._game in _INEXACT_GAMES:
            raise unsupported(layer, f"ALE's states of {layer._game} are incomplete")
        if self._stickiness and layer.continuous:
            remedy = "Pass repeat_action_probability=0"
            raise unsupported(layer, "a sticky continuous action cannot be recovered", remedy)

    def check_saveable(self) -> None:
        if self.layer.sound_obs:
            raise unsupported(self.layer, "ALE's states have no sound", "Pass sound_obs=False")
        if self._emulator.getBool("color_averaging"):
            reason = "colour averaging needs the last frame, which ALE cannot restore"
            remedy = "Turn it off, and merge frames in a wrapper such as AtariPreprocessing"
            raise unsupported(self.layer, reason, remedy)

    def attach(self, layers: list[object]) -> None:
        for layer in layers:
            own = getattr(layer, "__dict__", {})
            for name in [name for name, value in own.items() if value is self._emulator.ale]:
                own[name] = self._emulator

    def kind(self) -> str:
        env, frames = self.layer, self._emulator.getInt("max_num_frames_per_episode")
        settings = env._game_mode, env._game_difficulty, env._frameskip, frames
        return f"{super().kind()}[{env._game},sticky={self._stickiness:.4g},{settings}]"

    def shared(self) -> dict[object, object]:
        return dict(enumerate([self.layer, self._emulator, self._emulator.ale]))

    def save(self) -> Saved:
        state, joystick, screen = self._emulator.save()
        return {**super().save(), "emulator": state, "joystick": joystick, "screen": tuple(screen)}

    def restore(self, saved: Saved) -> None:
        if "screen" in saved:
            self._emulator.restore(saved["emulator"], saved["joystick"], Screen(*saved["screen"]))
        else:  # format 1
            self._emulator.restore(saved["emulator"], saved["joystick"][0], None)
        super().restore(saved)
