"""Save and restore Retro's envs."""

import json
import sys
import weakref
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from gym3lite._snapshots import envelope
from gym3lite._snapshots.plain import Saved, Saver, unsupported
from gym3lite._snapshots.retro_movies import inputs_so_far, rewind_movie
from gym3lite._values.aliases import Array

_ZEROS = bytes(1 << 14)


# The emulator's own states lack the screen. So its class shows a restored one until the next frame.
_restored_screens: "weakref.WeakKeyDictionary[object, Array]" = weakref.WeakKeyDictionary()


@cache
def _show_restored_screens(cls: Any) -> None:
    original_step, original_get_screen = cls.step, cls.get_screen

    def step(emulator: object) -> None:
        _restored_screens.pop(emulator, None)
        original_step(emulator)

    def get_screen(emulator: object) -> Any:
        screen = _restored_screens.get(emulator)
        return original_get_screen(emulator) if screen is None else screen.copy()

    cls.step, cls.get_screen = step, get_screen


def _observed_screen(env: Any) -> Array | None:
    """The latest observation, if it is the whole screen: not RAM, and not cropped or turned."""
    picture = env.img
    is_whole = picture is not None and picture.shape[1::-1] == env.em.get_resolution()
    return picture if is_whole and picture.flags.c_contiguous else None


class RetroSaver(Saver):
    """Adds the emulator's state, and the state that episodes start from."""

    skipped = frozenset(
        "_obs_type button_combos buttons data em gamename initial_state movie movie_id "
        "movie_path num_buttons players ram record_movie statename system use_restricted_actions "
        "viewer".split()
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
        # first makes it likely to get that one, whose unused part can be cut off.
        self._size = self._size or len(self.layer.em.get_state())
        bytes(self._size)
        emulator = self.layer.em.get_state()
        return {
            **super().save(),
            "emulator": _without_unused_end(emulator),
            "emulator_size": len(emulator),
            "start": start,
            "movie": inputs_so_far(self.layer),
            "screen": self.layer.em.get_screen() if _observed_screen(self.layer) is None else None,
        }

    def restore(self, saved: Saved) -> None:
        env = self.layer
        self._restore_start(*saved["start"])
        size = saved.get("emulator_size", 0)  # format 1 has the whole block
        if not env.em.set_state(saved["emulator"].ljust(size, b"\0")):
            raise ValueError("the emulator refused the state")
        # Rewards are changes in RAM, which must count from here.
        env.data.reset()
        env.data.update_ram()
        rewind_movie(env, saved.get("movie"))
        super().restore(saved)
        screen = _observed_screen(env) if saved.get("screen") is None else saved["screen"]
        if screen is not None:  # an older state may lack it
            _show_restored_screens(env.em.__class__)
            _restored_screens[env.em] = screen

    def _restore_start(self, name: str | None, checksum: int) -> None:
        """Load the state that later resets go back to. Any of the integrations may hold it."""
        env = self.layer
        if name and (name, checksum) != (env.statename, self._start_checksum()):
            before = env.statename, env.initial_state
            integrations = _data_module().Integrations
            for integration in (
                *getattr(env, "_ezpickle_args", ())[7:8],
                integrations.ALL,
                integrations.DEFAULT,
            ):
                with suppress(TypeError, OSError):  # Retro's errors for a file that is not there
                    env.load_state(name, integration)
                if checksum == self._start_checksum():
                    env.statename = name
                    return
            env.statename, env.initial_state = before
        if checksum != self._start_checksum():
            raise ValueError(
                f"the state is from an env whose episodes start from another state ({name}), "
                "which no integration here has"
            )

    def _start_checksum(self) -> int:
        start = self.layer.initial_state
        if start is not self._start[0]:
            self._start = start, zlib.crc32(start or b"")
        return self._start[1]


def _without_unused_end(block: bytes) -> bytes:
    """Cut off trailing zeros in pieces, which is many times quicker than `rstrip`."""
    end = len(block)
    while block.endswith(_ZEROS, 0, end):
        end -= len(_ZEROS)
    return block[:end]


def _data_module() -> Any:
    return (sys.modules.get("stable_retro") or sys.modules["retro"]).data


def _read_scenario(env: Any) -> dict[str, object]:
    """The env keeps no note of its scenario but its constructor's arguments."""
    arguments: Any = getattr(env, "_ezpickle_args", ())
    name = (arguments[2] if len(arguments) > 2 else None) or "scenario"
    if not name.endswith(".json"):
        name = _data_module().get_file_path(env.gamename, f"{name}.json", *arguments[7:8])
    return dict(json.loads(Path(name).read_bytes())) if name else {}
