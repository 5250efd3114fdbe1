"""The one result of a step, and the only two places that know the info keys of an episode's end.

Inside gym3lite, how an episode ended is in arrays, and infos hold only what the env put there. But
gym3's `observe` has no room for that, so `get_info()` shows it as keys. `info_dicts` adds those
keys, and `decode` takes them out of the infos of an Env that a user wrote.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from gym3lite._values.aliases import Array, Bools, Info, Observed
from gym3lite._values.leaves import as_float32
from gym3lite.errors import NotSupportedError

# "own_info" keeps what the env itself had under any of these keys.
_ENDING_KEYS = ("terminated", "truncated", "final_ob", "reset_info", "own_info")
# In a `reset_info`: every row of a game shows `first`, but only since agents have left or joined.
SAME_GAME = "same_game"
FINAL_OB_REMEDY = (
    "A wrapper that changes observations must change final_ob in get_info() too, as subclasses of "
    "gym3lite.ObservationWrapper do."
)
_TRUNCATED_WITHOUT_OB = (
    "an episode was truncated, but the env gives no info['final_ob'] to bootstrap from. Add that "
    "to its info or, for a gym env inside gym3, run that env with vectorize_gym"
)


@dataclass(slots=True)
class StepResult:
    """What some rows show after a step or a reset.

        first   terminated or truncated   The row
        False   False                     is in mid-episode
        True    True                      has ended an episode, and been reset
        False   True                      has ended an episode, and its reset is deferred
        True    False                     has been reset, or its Env does not tell how it ended

    The dicts are by row, since few rows end in any step and many envs give no infos.

    :param alive: false where a game's row has no agent
    :param final_obs: the last observation of each episode that has ended, if it is known
    :param infos: from each row's latest step or, if a reset came by itself, from that
    :param reset_infos: from the resets that came in the same call as a step
    :param is_borrowed: `rew`, `ob` and `first` are an env's own, and may change at its next call
    """

    rew: Array
    ob: Any
    first: Bools
    terminated: Bools
    truncated: Bools
    alive: Bools
    final_obs: dict[int, Any]
    infos: dict[int, Info]
    reset_infos: dict[int, Info]
    is_borrowed: bool = False

    @classmethod
    def without_endings(cls, observed: Observed, infos: Iterable[Info] = ()) -> "StepResult":
        rew, ob, first = observed
        first = np.asarray(first, bool)
        terminated, truncated = np.zeros(first.shape, bool), np.zeros(first.shape, bool)
        by_row = {row: info for row, info in enumerate(infos) if info}
        alive = np.ones(first.shape, bool)
        return cls(np.asarray(rew), ob, first, terminated, truncated, alive, {}, by_row, {})

    @property
    def ended(self) -> Bools:
        return self.terminated | self.truncated

    @property
    def waiting(self) -> Bools:
        """The rows that show an episode's last step, because their reset is deferred."""
        return self.ended & ~self.first

    def current_info(self, row: int) -> Info:
        """The info that belongs to the row's observation."""
        has_been_reset = self.first[row] and (self.terminated[row] or self.truncated[row])
        if has_been_reset or row in self.reset_infos:
            return self.reset_infos.get(row, {})
        return self.infos.get(row, {})

    def __reduce__(self) -> tuple[object, ...]:
        """A saved state may hold one, so new fields must come last, and have a default."""
        return StepResult, tuple(getattr(self, field.name) for field in fields(self))

    def copy(self) -> "StepResult":
        """One that may be changed, but for its observations and the values in its infos."""
        infos, reset_infos = (
            {row: {**info} for row, info in by_row.items()}
            for by_row in (self.infos, self.reset_infos)
        )
        flags = self.first.copy(), self.terminated.copy(), self.truncated.copy(), self.alive.copy()
        return StepResult(
            self.rew.copy(),
            self.ob,
            *flags,
            {**self.final_obs},
            infos,
            reset_infos,
            is_borrowed=True,
        )

    def start_episode(self, row: int, info: Info) -> None:
        """Show that the row has been reset. Its observation is the caller's to set."""
        self.rew[row], self.first[row] = 0, True
        self.terminated[row] = self.truncated[row] = False
        self.final_obs.pop(row, None)
        self.reset_infos.pop(row, None)
        self.infos[row] = info

    def copy_ending(self, row: int, source: "StepResult") -> None:
        self.terminated[row], self.truncated[row] = source.terminated[row], source.truncated[row]
        if row in source.final_obs:
            self.final_obs[row] = source.final_obs[row]

    def fill_in_endings(
        self,
        rows: Iterable[int],
        earlier_ob: Callable[[int], object] | None,
        refusal: Callable[[], str],
    ) -> None:
        """For a caller that needs to know how these rows' episodes ended.

        gym3 tells nothing, so its episodes count as terminated.

        :param earlier_ob: for a caller that must show a final observation. Nobody bootstraps from
            that of a terminated episode, so the one before can stand in for it.
        :param refusal: names the wrapper that holds final observations back, if there is one
        """
        for row in rows:
            is_told = self.terminated[row] or self.truncated[row]
            if not is_told:
                self.terminated[row] = True
            if row in self.final_obs:
                continue
            if is_told and (reason := refusal()):
                raise NotSupportedError(reason)
            if earlier_ob and not self.terminated[row]:
                raise NotSupportedError(_TRUNCATED_WITHOUT_OB)
            if earlier_ob:
                self.final_obs[row] = earlier_ob(row)


def join_results(parts: Sequence[StepResult], ob: object) -> StepResult:
    """:param ob: the joined observations"""

    def joined(name: str) -> Array:
        return np.concatenate([getattr(part, name) for part in parts], dtype=bool)

    flags = map(joined, ("first", "terminated", "truncated", "alive"))
    first, terminated, truncated, alive = flags
    rew = as_float32(np.concatenate([part.rew for part in parts]))
    result = StepResult(rew, ob, first, terminated, truncated, alive, {}, {}, {})
    start = 0
    for part in parts:
        for name in "final_obs", "infos", "reset_infos":
            for row, value in getattr(part, name).items():
                getattr(result, name)[start + row] = value
        start += len(part.first)
    return result


def info_dicts(result: StepResult, games: Sequence[slice]) -> list[Info]:
    """What `get_info()` returns."""
    infos: list[Info] = [{} for _ in range(len(result.first))]
    for row, info in result.infos.items():
        infos[row].update(info)
    for row in result.ended.nonzero()[0].tolist():
        info = infos[row]
        if not info.keys().isdisjoint(_ENDING_KEYS):
            own = {key: info.pop(key) for key in _ENDING_KEYS if key in info}
            info["own_info"] = own
        info["terminated"] = result.terminated.item(row)
        info["truncated"] = result.truncated.item(row)
        if row in result.final_obs:
            info["final_ob"] = result.final_obs[row]
        if result.first[row]:
            info["reset_info"] = {}
    for row, reset_info in result.reset_infos.items():
        infos[row]["reset_info"] = {**reset_info}
    for row in _agent_rows(games):
        _add_alive(infos[row], result, row)
        if result.first[row] and "reset_info" in infos[row]:
            _add_alive(infos[row]["reset_info"], result, row)
    return infos


def show_alive(result: StepResult, games: Sequence[slice]) -> None:
    """For a trainer's interface, which has no other place than the infos for `alive`."""
    for row in _agent_rows(games):
        if row in result.reset_infos or (result.first[row] and result.ended[row]):
            result.reset_infos[row] = _add_alive({**result.current_info(row)}, result, row)
        result.infos[row] = _add_alive({**result.infos.get(row, {})}, result, row)


def _add_alive(info: Info, result: StepResult, row: int) -> Info:
    if "alive" in info:  # the game's own
        info["own_info"] = {**info.get("own_info", {}), "alive": info["alive"]}
    info["alive"] = result.alive.item(row)
    return info


def _agent_rows(games: Sequence[slice]) -> list[int]:
    return [row for rows in games for row in range(rows.start, rows.stop)]


def decode(
    observed: Observed,
    infos: Sequence[Info],
    games: Sequence[slice] = (),
    *,
    resets_deferred: bool,
    own_keys: Collection[int] = (),
) -> StepResult:
    """The result that an Env's `observe()` and `get_info()` stand for.

    :param own_keys: rows whose keys are known to be the env's own, whatever they look like
    """
    result = StepResult.without_endings(observed, map(dict, infos))
    result.is_borrowed = True
    for row in _agent_rows(games):
        info = result.infos.get(row, {})
        result.alive[row] = _take_alive(info)
        if "reset_info" in info:
            info["reset_info"] = {**info["reset_info"]}
            _take_alive(info["reset_info"])
    for row in list(result.infos) if resets_deferred else result.first.nonzero()[0].tolist():
        if row in result.infos and row not in own_keys:
            _take_ending(result, row)
    return result


def tells_of_an_ending(info: Info, *, first: bool) -> bool:
    """An env's own info may have some of these keys, so in mid-episode it takes them all."""
    has_cause = bool(info.get("terminated") or info.get("truncated"))
    return (has_cause or "final_ob" in info) if first else (has_cause and "final_ob" in info)


def _take_ending(result: StepResult, row: int) -> None:
    info, first = result.infos[row], bool(result.first[row])
    if first and "reset_info" in info:
        result.reset_infos[row] = {**info.pop("reset_info")}
    if tells_of_an_ending(info, first=first):
        result.truncated[row] = truncated = bool(info.pop("truncated", False))
        result.terminated[row] = bool(info.pop("terminated", False)) or not truncated
        if "final_ob" in info:
            result.final_obs[row] = info.pop("final_ob")
        info.update(info.pop("own_info", {}))
    elif first and info.get("TimeLimit.truncated"):  # as a gym env tells it through gym3
        result.truncated[row] = True


def _take_alive(info: Info) -> bool:
    alive = bool(info.pop("alive", True))
    if "alive" in info.get("own_info", {}):
        own = {**info.pop("own_info")}
        info["alive"] = own.pop("alive")
        if own:
            info["own_info"] = own
    return alive
