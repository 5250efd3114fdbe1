"""The slot of an Env, which has any number of rows and resets itself."""

from typing import Any

from gym3lite._engine.slots.base import BadResultError, Slot
from gym3lite._values.aliases import Array, EnvVisitor, Info
from gym3lite._values.arguments import MethodArguments, ResetArguments, one_per_row
from gym3lite._values.copying import detach_info
from gym3lite._values.leaves import write_rows
from gym3lite._values.results import waiting_rows
from gym3lite._values.rows import is_idle
from gym3lite.env import Env
from gym3lite.errors import NotSupportedError


class EnvSlot(Slot):
    """Passes each call on to an Env, and then copies what that shows into the batch."""

    def __init__(self, index: int, env: Env) -> None:
        super().__init__(index, env, env.num)
        self._env, self.games = env, env._rows_of_games()  # noqa: SLF001
        if env.resets_deferred:  # the batch decides that
            env.defer_resets(enabled=False)
        # Those of the step that ended the episodes of a lost or replaced Env, until the next.
        self._ending_infos: list[Info] | None = None
        self._ending_rew: Array | None = None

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
        self._ending_infos = self._ending_rew = None
        if self._pending_reset:
            self._pending_reset()
        else:
            self._env.act(self._ac.take(self._buffers.ac, self.rows))
            self._publish()

    def step_without_reset(self) -> bool:
        self.step()
        return bool(self._buffers.first[self.rows].all()) or self.episode_is_over()

    def show_ending(self, rew: Array, infos: list[Info]) -> None:
        pairs = zip(infos, self.infos(), strict=True)
        self._ending_infos = [{**ending, "reset_info": start} for ending, start in pairs]
        self._buffers.rew[self.rows] = self._ending_rew = rew

    def _publish(self) -> None:
        if self._pending_reset:  # the rows go on showing the lost Env
            return
        if self.awaits_first_reset and self._env.awaits_first_reset:
            return
        self.awaits_first_reset = False
        rew, ob, first = self._env._observe_without_copies()  # noqa: SLF001
        rew = rew if self._ending_rew is None else self._ending_rew
        buffers, size = self._buffers, (self.num,)
        try:
            buffers.rew[self.rows] = buffers.layout.rew.convert(rew, size)
            buffers.first[self.rows] = buffers.layout.first.convert(first, size)
            write_rows(buffers.ob, self.rows, self._ob.observations(ob, self.num))
        except ValueError as error:
            raise BadResultError(error) from None

    def _report_loss(self) -> None:
        ending = {"restarted": self._loss_cause, "terminated": False, "truncated": True}
        self._ending_infos = [
            {**ending, "final_ob": self._ob.take(self._buffers.ob, row)}
            for row in range(self.rows.start, self.rows.stop)
        ]
        self._loss_cause, self._pending_reset = None, self._publish_new_env
        if not self._resets_deferred:
            for info, reset_info in zip(self._ending_infos, self._env.get_info(), strict=True):
                info["reset_info"] = reset_info
            self._publish_new_env()
        self._report_agents(self._ending_infos)
        self._buffers.rew[self.rows] = 0.0
        self._buffers.first[self.rows] = not self._resets_deferred

    def _report_agents(self, infos: list[Info]) -> None:
        """In the report of a loss: tell which are alive. An idle row has lost no episode."""
        was_idle = is_idle(self._infos_before_loss, self.games)
        for row in (row for rows in self.games for row in range(rows.start, rows.stop)):
            infos[row]["alive"] = infos[row].get("reset_info", {}).get("alive", False)
            if was_idle[row] and not self._resets_deferred:
                del infos[row]["terminated"], infos[row]["truncated"], infos[row]["final_ob"]

    def _publish_new_env(self) -> None:
        self._pending_reset = None
        self._publish()

    def episode_is_over(self) -> bool:
        return bool(waiting_rows(self._buffers.first[self.rows], self.infos()[:1]))

    def infos(self) -> list[Info]:
        if self._loss_cause:
            return self._infos_before_loss
        if self.awaits_first_reset:
            return [{} for _ in range(self.num)]
        infos = self._ending_infos or self._env.get_info()
        return [detach_info(info) for info in one_per_row(infos, self.num, "get_info()'s result")]

    def reset(self, given: ResetArguments) -> None:
        seeds, options, mask = given
        if self._pending_reset and not all(mask):
            raise NotSupportedError(
                "all its rows were lost in a restart: act(), or reset() them all"
            )
        self._env.reset(seed=seeds, options=options, mask=mask)
        if all(mask):
            self._forget_loss()
        elif self._ending_infos:
            rows = zip(self._env.get_info(), self._ending_infos, mask, strict=True)
            self._ending_infos = [new if chosen else old for new, old, chosen in rows]
        self._publish()

    def _forget_loss(self) -> None:
        self._loss_cause = self._pending_reset = self._ending_infos = self._ending_rew = None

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
        self._refuse_if_lost()
        return self._env.get_state()

    def check_saveable(self) -> None:
        if not self.awaits_first_reset:
            self._env.get_state()

    def check_state(self, states: list[bytes]) -> None:
        """Only the Env knows its format. If it refuses a state, the batch is rolled back."""

    def set_state(self, states: list[bytes]) -> None:
        self._env.set_state(states)
        self._forget_loss()
        self._publish()
