"""The slot of an Env or a game, which has any number of rows."""

from typing import Any

import numpy as np

from gym3lite._engine.buffers import Buffers
from gym3lite._engine.slots import FROM_ROWS, BadResultError, RowInfos, Slot
from gym3lite._values.aliases import EnvVisitor, Info
from gym3lite._values.arguments import MethodArguments, ResetArguments, one_per_row
from gym3lite._values.copying import detach_info
from gym3lite._values.leaves import Tree, write_rows
from gym3lite._values.results import FINAL_OB_REMEDY, SAME_GAME, StepResult
from gym3lite._values.rows import games_in
from gym3lite.env import Env, observe_without_copies, read_step
from gym3lite.errors import NotSupportedError


class EnvSlot(Slot):
    """Passes each call on to an Env, which resets itself, and then copies what that shows."""

    def __init__(self, index: int, env: Env) -> None:
        super().__init__(index, env, env.num)
        self._env = env
        self._games = games_in(env.row_specs)
        if env.resets_deferred:  # the batch decides that
            env.defer_resets(enabled=False)
        self._infos: RowInfos | None = None  # None until somebody wants them
        # The last step of a lost or replaced Env, which these rows show until their next step.
        self._ending: StepResult | None = None
        self._ending_rows: list[int] = []

    def attach(self, buffers: Buffers, first_row: int) -> None:
        super().attach(buffers, first_row)
        self._final_ob = Tree(self._ob.type, "info['final_ob']")
        self._first = buffers.first[self.rows]
        self._flags: Any = buffers.flags[self.rows].reshape(-1).view(np.uint8).data
        self._no_flags = bytes(len(self._flags))

    def start(self, seed: int | None, *, after_loss: bool) -> None:
        try:
            if seed is not None:
                self._env.reset(seed=seed)
        except NotSupportedError as error:
            if not after_loss:
                raise NotSupportedError(f"{error}, so it cannot be given a seed") from None
        self.awaits_first_reset = not after_loss
        self._publish()

    def ensure_reset(self) -> None:
        self.awaits_first_reset = False
        self._publish()  # the Env resets itself when it is observed

    def step(self) -> None:
        self._ending = None
        if self._pending_reset:
            self._pending_reset()
        else:
            self._env.act(self._ac.take(self._buffers.ac, self.rows))
            self._publish()

    def step_without_reset(self, action: object = FROM_ROWS) -> bool:
        self.step()
        if not self.shows_first():
            return self.episode_is_over()
        return not (self._games and any(SAME_GAME in info for info in self.infos()[1].values()))

    def show_ending(self, ending: StepResult) -> None:
        self._ending, self._ending_rows = ending, list(range(self.num))
        self._publish()

    def _publish(self) -> None:
        if self._pending_reset:  # the rows go on showing the lost Env
            return
        if self.awaits_first_reset and self._env.awaits_first_reset:
            return
        self.awaits_first_reset = False
        if self._games or self.resets_deferred or self._ending:
            self._write(self._with_ending(read_step(self._env)))
            return
        # Infos may be costly, and only those of a row that shows `first` can tell of an ending.
        observed = observe_without_copies(self._env)
        self._write_stream(*observed)
        self._infos = None
        if 1 in self._first.tobytes():
            self._write_details(read_step(self._env, observed))

    def _with_ending(self, result: StepResult) -> StepResult:
        if ending := self._ending:
            result = result.copy()
            for row in self._ending_rows:
                result.rew[row], result.first[row] = ending.rew[row], True
                result.copy_ending(row, ending)
                result.reset_infos[row] = result.infos.get(row, {})
                result.infos[row] = ending.infos[row]
        return result

    def _write_stream(self, rew: object, ob: object, first: object) -> None:
        buffers, rows, size = self._buffers, self.rows, (self.num,)
        self._flags[:] = self._no_flags
        try:
            buffers.rew[rows] = buffers.layout.rew.convert(rew, size)
            self._first[:] = buffers.layout.first.convert(first, size)
            write_rows(buffers.ob, rows, self._ob.observations(ob, self.num))
        except ValueError as error:
            raise BadResultError(error) from None

    def _write(self, result: StepResult) -> None:
        self._write_stream(result.rew, result.ob, result.first)
        self._write_details(result)

    def _write_details(self, result: StepResult) -> None:
        buffers, rows = self._buffers, self.rows
        buffers.terminated[rows], buffers.truncated[rows] = result.terminated, result.truncated
        buffers.alive[rows] = result.alive
        for place, final_ob in result.final_obs.items():
            try:
                leaves = self._final_ob.observations(final_ob)
            except ValueError as error:
                raise BadResultError(f"{error}. {FINAL_OB_REMEDY}") from None
            write_rows(buffers.final_ob, rows.start + place, leaves)
            buffers.has_final_ob[rows.start + place] = True
        infos = [detach_info(result.infos.get(place, {})) for place in range(self.num)]
        self._infos = (
            infos,
            {place: detach_info(info) for place, info in result.reset_infos.items()},
        )

    def _report_loss(self) -> None:
        ending = self._buffers.read(self.rows, self._ob.take(self._buffers.ob, self.rows))
        ending.rew[:] = 0
        ending.first[:] = ending.terminated[:] = False
        # An agent that was idle has lost no episode, but in next-step mode it waits as all do.
        ending.truncated = ending.alive | self.resets_deferred
        leaves = self._ob.flatten(ending.ob)
        lost_rows = ending.truncated.nonzero()[0].tolist()
        ending.final_obs = {place: self._ob.take(leaves, place) for place in lost_rows}
        ending.infos = {place: {"restarted": self._loss_cause} for place in range(self.num)}
        self._loss_cause = None
        if self.resets_deferred:
            for rows in self._games:
                ending.alive[rows] = False
            self._write(ending)
            self._pending_reset = self._show_new_episode
        else:
            self._pending_reset = None
            self.show_ending(ending)

    def _show_new_episode(self) -> None:
        self._loss_cause = self._pending_reset = None
        self._publish()

    def infos(self) -> RowInfos:
        if self._infos:
            return self._infos
        if self.awaits_first_reset:
            return [{} for _ in range(self.num)], {}
        infos = one_per_row(self._env.get_info(), self.num, "get_info()'s result")
        return list(map(detach_info, infos)), {}

    def _show_infos(self, infos: RowInfos) -> None:
        self._infos = infos

    def reset(self, given: ResetArguments) -> None:
        seeds, options, mask = given
        if self._pending_reset and not all(mask):
            raise NotSupportedError(
                "all its rows were lost in a restart: act(), or reset() them all"
            )
        self._env.reset(seed=seeds, options=options, mask=mask)
        self._ending_rows = [row for row in self._ending_rows if not mask[row]]
        self._loss_cause = self._pending_reset = None
        self._publish()

    def callmethod(self, name: str, given: MethodArguments) -> Any:
        try:
            return self._env.callmethod(name, *given.args, **given.kwargs)
        finally:
            self._publish()

    def call_on_envs(self, functions: list[EnvVisitor | None]) -> list[object]:
        try:
            return self._env.call_on_envs(functions)
        finally:
            self._publish()

    def defer_resets(self, *, enabled: bool) -> None:
        self._env.defer_resets(enabled=enabled)
        super().defer_resets(enabled=enabled)

    def get_state(self) -> list[bytes]:
        return self._env.get_state()

    def save_old_envs_rows(self) -> Info | None:
        if not (self._pending_reset or self._ending):
            return None
        shown = self.read()
        shown.ob = self._ob.take(self._buffers.ob, self.rows)
        rows = None if self._pending_reset else self._ending_rows
        return {"shown": shown, "lost": self._loss_cause, "ending_rows": rows}

    def restore_old_envs_rows(self, saved: Info) -> None:
        self._write(saved["shown"])
        if saved["ending_rows"] is not None:
            self._ending, self._ending_rows = saved["shown"], saved["ending_rows"]
        elif saved["lost"]:
            self.take_over(saved["lost"], self.infos())
        else:
            self._pending_reset = self._show_new_episode

    def check_saveable(self) -> None:
        if not self.awaits_first_reset:
            self._env.get_state()

    def set_state(self, states: list[bytes]) -> None:
        """Only the Env knows its format. If it refuses a state, the batch is rolled back."""
        self._env.set_state(states)
        self._loss_cause = self._pending_reset = self._ending = None
        self._publish()
