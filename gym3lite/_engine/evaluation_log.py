"""The file that lets an evaluation resume. docs/policies.md specifies it."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gym3lite._engine.episodes import Score

_VERSION = 1
_START = b'{"gym3lite_evaluation": '
_ARRAY = "__array__"


class EvaluationLog:
    """Reads the episodes that are finished, and appends the others.

    :param key: stands for the policy, the envs and their options
    :ivar scores: by episode, those that the file held
    """

    def __init__(
        self, path: str | os.PathLike[str], key: str, seeds: Sequence[int], chunk: int | None
    ) -> None:
        self._path = Path(path).expanduser()
        self._seeds = seeds
        self._same = {"key": key, "episodes": len(seeds), "chunk": chunk}
        self.scores: dict[int, Score] = {}
        self._file = self._path.open("a+b")
        try:
            self._read()
        except BaseException:
            self.close()
            raise

    def _read(self) -> None:
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            text = line.removeprefix(b"\xef\xbb\xbf").strip()
            is_last = not line.endswith(b"\n")
            try:
                entry = json.loads(text, object_hook=_decode) if text else None
            except ValueError:
                if not (is_last and _START.startswith(text[: len(_START)])):
                    raise self._refusal(f"line {number} is not JSON") from None
                self._file.truncate(self._file.tell() - len(line))  # a kill cut it short
                return
            if text:
                self._take(entry, number)
            if is_last:
                self._file.write(b"\n")

    def _take(self, entry: Any, number: int) -> None:
        if not isinstance(entry, dict) or "gym3lite_evaluation" not in entry:
            raise self._refusal(f"line {number} is not from evaluate()")
        if entry["gym3lite_evaluation"] != _VERSION:
            raise self._refusal("it is from a later release of gym3lite")
        try:
            for name in "episodes", "chunk":
                if entry[name] != self._same[name]:
                    raise self._refusal(f"it has {name}={entry[name]}, not {self._same[name]}")
            episode = entry["episode"]
            if entry["seed"] != self._seeds[episode]:
                raise self._refusal(f"its episode {episode} has the seed {entry['seed']}")
            if entry["key"] != self._same["key"]:
                raise self._refusal(
                    "its policy, envs or options were others",
                    f". If you know that they were the same, pass log_key={entry['key']!r}",
                )
            score = Score(entry["name"], entry["return"], entry["length"], entry["info"])
        except (KeyError, IndexError, TypeError) as error:
            raise self._refusal(f"line {number} is damaged: {error!r}") from None
        self.scores.setdefault(episode, score)

    def _refusal(self, reason: str, remedy: str = "") -> ValueError:
        text = f"{self._path} is not the log of this evaluation, since {reason}"
        return ValueError(f"{text}. Choose another path{remedy}")

    def append(self, episode: int, score: Score) -> None:
        entry = {
            "gym3lite_evaluation": _VERSION,
            **self._same,
            "episode": episode,
            "seed": self._seeds[episode],
            "name": score.name,
            "return": np.asarray(score.total).tolist(),
            "length": score.length,
            "info": _encode(score.info),
        }
        self._file.write(json.dumps(entry).encode() + b"\n")
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def _encode(value: object) -> object:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {_ARRAY: value.tolist(), "dtype": value.dtype.name, "shape": value.shape}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _encode(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_encode, value))
    return value if isinstance(value, str | int | float | None) else repr(value)


def _decode(entry: dict[str, Any]) -> object:
    if entry.keys() == {_ARRAY, "dtype", "shape"}:
        return np.array(entry[_ARRAY], entry["dtype"]).reshape(entry["shape"])
    return entry
