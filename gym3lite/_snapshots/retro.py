"""Retro's emulators."""

import json
import sys
import zlib
from pathlib import Path
from typing import Any

from gym3lite._snapshots import envelope
from gym3lite._snapshots.plain import Saved, Saver, unsupported


class RetroSaver(Saver):
    """Adds the emulator's state, and the state that episodes start from."""

    skipped = frozenset(
        "_obs_type button_combos buttons data em gamename img initial_state movie movie_id "
        "movie_path num_buttons players ram statename system use_restricted_actions viewer".split()
    )
    codec = envelope.LZ4  # zlib takes three times as long as the emulator's step

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._start: tuple[bytes | None, int] = None, 0
        self._size = 0
        self._scenario = _read_scenario(layer)
        if self._scenario.get("scripts"):
            raise unsupported(layer, "its scenario keeps variables in Lua")

    def kind(self) -> str:
        rules = zlib.crc32(json.dumps(self._scenario, sort_keys=True).encode())
        return f"{super().kind()}[{self.layer.gamename},scenario={rules:08x}]"

    def save(self) -> Saved:
        start = self.layer.statename, self._start_checksum()
        # The emulator fills only part of the block that it allocates. Freeing a block of zeros
        # first makes it likely to get that one, whose unused part compresses to nothing.
        self._size = self._size or len(self.layer.em.get_state())
        bytes(self._size)
        emulator = self.layer.em.get_state()
        return {**super().save(), "emulator": emulator, "start": start}

    def restore(self, saved: Saved) -> None:
        env, (start_name, start_checksum) = self.layer, saved["start"]
        if start_name and start_name != env.statename:  # later resets go back to it
            env.load_state(start_name)
        if start_checksum != self._start_checksum():
            raise ValueError("the state is from an env whose episodes start from another state")
        if not env.em.set_state(saved["emulator"]):
            raise ValueError("the emulator refused the state")
        # Rewards are changes in RAM, which must count from here.
        env.data.reset()
        env.data.update_ram()
        super().restore(saved)

    def _start_checksum(self) -> int:
        start = self.layer.initial_state
        if start is not self._start[0]:
            self._start = start, zlib.crc32(start or b"")
        return self._start[1]


def _read_scenario(env: Any) -> dict[str, object]:
    """The env keeps no note of its scenario but its constructor's arguments."""
    arguments: Any = getattr(env, "_ezpickle_args", ())
    name = (arguments[2] if len(arguments) > 2 else None) or "scenario"
    if not name.endswith(".json"):
        data = (sys.modules.get("stable_retro") or sys.modules["retro"]).data
        name = data.get_file_path(env.gamename, f"{name}.json", *arguments[7:8])
    return dict(json.loads(Path(name).read_text())) if name else {}
