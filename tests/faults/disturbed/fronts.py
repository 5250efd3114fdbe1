"""For each interface: random calls, and what the model says of them."""

from contextlib import suppress
from functools import partial

import gymnasium
import numpy as np
from envs import Mortal
from gymnasium.error import NoAsyncCallError, ResetNeeded

from .model import Call, Ending


def plain(ob):
    return tuple(np.asarray(ob).tolist())


def ending_in(info):
    if "final_ob" not in info:
        return None
    final_ob = plain(info["final_ob"])
    return Ending(info["terminated"], info["truncated"], final_ob, "restarted" in info)


def flags(row):
    return row.ending[:2] if row.ending else (False, False)


def each(function):
    return lambda world: [function(row) for row in world.rows]


class Front:
    """`calls` names the methods that give a random Call. `restart` gives a seeded reset.

    :param lacks: the calls that this env does not have, and "mask"
    """

    calls = ()
    defers = steps_rows_apart = False
    loses_rows = True

    def __init__(self, env, num, lacks=(), **attributes):
        self.env = env
        self.num = num
        self.lacks = lacks
        self.all = range(num)
        vars(self).update(attributes)

    def choose(self, rng, world):
        self.rng = rng
        self.world = world
        return getattr(self, rng.choice([name for name in self.calls if name not in self.lacks]))()

    def recover(self):
        """What a user has to do after an interrupt. It may give a Call."""

    def actions(self, rows):
        """An action by row, and the effect of taking those."""
        actions = {at: self.rng.randrange(10) for at in rows}
        return actions, lambda world: world.change(
            actions, lambda at, row: row.step(actions[at], self.defers)
        )

    def some_rows(self, rows):
        return self.rng.sample(list(rows), self.rng.randint(1, len(rows)))

    def replace(self):
        at, task = self.rng.choice(self.all), self.rng.randrange(4, 9)
        return Call(
            "replace",
            partial(self.env.replace, at, Mortal, {"row": task}),
            lambda world: world.change([at], lambda _, row: row._replace(successor=task)),
        )

    def restart(self):
        return self.reset_with(0, self.all)

    def reset(self):
        is_masked = "mask" not in self.lacks and self.rng.randrange(2)
        rows = self.some_rows(self.all) if is_masked else self.all
        is_seeded = "plain reset" in self.lacks or self.rng.randrange(2)
        return self.reset_with(self.rng.randrange(90) if is_seeded else None, rows)

    def reset_with(self, seed, rows):
        def effect(world):
            return world.change(
                rows, lambda at, row: row.reset(None if seed is None else seed + at)
            )

        return self.resetting(seed, np.isin(self.all, rows))._replace(effect=effect)


class Native(Front):
    calls = (*["act", "observe"] * 4, "info", "info", "reset", "method", "save", "restore")
    has_stats = False
    states = None

    def act(self):
        actions, effect = self.actions(self.all)
        return Call("act", partial(self.env.act, np.array([*actions.values()])), effect)

    def observe(self):
        def read(result):
            return [(rew, plain(ob), first) for rew, ob, first in zip(*result, strict=True)]

        expect = each(lambda row: (row.rew, row.ob, row.first))
        return Call("observe", self.env.observe, read=read, expect=expect)

    def info(self):
        def read(info):
            stats = info.get("episode_return"), info.get("episode_length")
            return plain(info.get("reset_info", info)["ob"]), ending_in(info), stats

        def expect(row):
            return row.ob, row.ending, row.stats if row.ending and self.has_stats else (None, None)

        return Call(
            "get_info",
            self.env.get_info,
            read=lambda infos: [*map(read, infos)],
            expect=each(expect),
        )

    def resetting(self, seed, mask):
        return Call("reset", partial(self.env.reset, seed, mask=mask))

    def method(self):
        values = [self.rng.randbytes(self.rng.choice([1, 9000])) for _ in self.all]
        echo = partial(self.env.callmethod, "echo", values)
        return Call("callmethod", echo, read=list, expect=lambda world: values)

    def save(self):
        # The states of an interrupted call never arrive, so only one that returns has an effect.
        return Call(
            "get_state",
            self.env.get_state,
            read=partial(setattr, self, "states"),
            accept=lambda world, _: world._replace(saved=world.rows),
        )

    def restore(self):
        def effect(world):
            return world.change(
                self.all, lambda at, row: world.saved[at]._replace(deaths=row.deaths)
            )

        if not self.states:
            return self.observe()
        return Call("set_state", partial(self.env.set_state, self.states), effect)


class Vector(Front):
    calls = ("step",) * 6 + ("reset",)

    def step(self):
        def read(result):
            *columns, infos = result
            finals = infos.get("final_obs", [None] * self.num)
            return [
                (plain(ob), rew, terminated, truncated, None if final is None else plain(final))
                for ob, rew, terminated, truncated, final in zip(*columns, finals, strict=True)
            ]

        def expect(row):
            final = row.ending.final_ob if row.ending and not self.defers else None
            return row.ob, row.rew, *flags(row), final

        actions, effect = self.actions(self.all)
        step = partial(self.env.step, np.array(list(actions.values())))
        return Call("step", step, effect, read, each(expect))

    def resetting(self, seed, mask):
        return Call(
            "reset",
            partial(self.env.reset, seed=seed, options={"reset_mask": mask}),
            read=lambda result: [*map(plain, result[0])],
            expect=each(lambda row: row.ob),
        )

    def recover(self):
        """As with gymnasium's, a call that is pending has to be waited for."""
        if isinstance(self.env, gymnasium.vector.AsyncVectorEnv):
            for wait in self.env.step_wait, self.env.reset_wait:
                with suppress(NoAsyncCallError):
                    wait()


class Baselines(Vector):
    def __init__(self, env, num):
        super().__init__(env, num, lacks=["mask", "plain reset"])

    def step(self):
        def read(result):
            return [
                (
                    plain(ob),
                    rew,
                    done and (info["TimeLimit.truncated"], plain(info["terminal_observation"])),
                )
                for ob, rew, done, info in zip(*result, strict=True)
            ]

        expect = each(lambda row: (row.ob, row.rew, bool(row.ending) and row.ending[1:3]))
        return super().step()._replace(read=read, expect=expect)

    def resetting(self, seed, mask):
        self.env.seed(seed)
        expect = each(lambda row: row.ob)
        return Call("reset", self.env.reset, read=lambda obs: [*map(plain, obs)], expect=expect)


class Single(Front):
    calls = ("step",) * 3 + ("reset",)
    defers = True

    def step(self):
        actions, effect = self.actions([0])
        return Call(
            "step",
            partial(self.env.step, actions[0]),
            effect,
            read=lambda result: [(plain(result[0]), *result[1:4])],
            expect=each(lambda row: (row.ob, row.rew, *flags(row))),
            refusal=lambda world: world.rows[0].waits and ResetNeeded,
        )

    def resetting(self, seed, mask):
        reset = partial(self.env.reset, seed=seed)
        expect = each(lambda row: row.ob)
        return Call("reset", reset, read=lambda result: [plain(result[0])], expect=expect)


class Cached(Single):
    """Only a seeded reset has the episode of a lone instance."""

    def __init__(self, env, num):
        super().__init__(env, num, lacks=["plain reset"])

    def recover(self):
        return self.restart()


class Pool(Front):
    calls = (*["send", "recv"] * 5, "info", "reset")
    steps_rows_apart = True

    def ours(self):
        return self.some_rows([at for at in self.all if self.world.rows[at].received] or self.all)

    def refusal(self, ids):
        return lambda world: not all(world.rows[at].received for at in ids) and ValueError

    def send(self):
        actions, effect = self.actions(self.ours())
        send = partial(self.env.send, list(actions.values()), list(actions))
        return Call("send", send, effect, refusal=self.refusal(actions))

    def recv(self):
        def read(result):
            return {at: (rew, plain(ob), first) for at, rew, ob, first in zip(*result, strict=True)}

        def accept(world, seen):
            rows = enumerate(world.rows)
            outstanding = {at: (row.rew, row.ob, row.first) for at, row in rows if not row.received}
            is_complete = len(seen) == min(self.env.batch_size, len(outstanding))
            if is_complete and seen.items() <= outstanding.items():
                return world.change(seen, lambda _, row: row._replace(received=True))
            return None

        def refusal(world):
            return all(row.received for row in world.rows) and RuntimeError

        return Call("recv", self.env.recv, read=read, refusal=refusal, accept=accept)

    def info(self):
        ids = self.ours()
        return Call(
            "get_info",
            partial(self.env.get_info, ids),
            read=lambda infos: [*map(ending_in, infos)],
            expect=lambda world: [world.rows[at].ending for at in ids],
            refusal=self.refusal(ids),
        )

    def resetting(self, seed, mask):
        return Call("reset", partial(self.env.reset, seed, mask=mask))


class Manager(Front):
    calls = ("step",) * 6 + ("ready_obs", "reset")
    steps_rows_apart = True

    def __init__(self, env, num):
        super().__init__(env, num, lacks=["mask", "plain reset"])

    def step(self):
        def read(step):
            return plain(step.obs), step.reward, step.done, step.info.get("eval_episode_return")

        def expect(row):
            if row.ending:
                return row.ending.final_ob, row.rew, True, row.stats[0]
            return row.ob, row.rew, False, None

        actions, effect = self.actions(self.some_rows(self.all))
        return Call(
            "step",
            partial(self.env.step, actions),
            effect,
            read=lambda steps: {at: read(step) for at, step in steps.items()},
            expect=lambda world: {at: expect(world.rows[at]) for at in actions},
        )

    def ready_obs(self):
        return Call(
            "ready_obs",
            partial(getattr, self.env, "ready_obs"),
            read=lambda obs: [*map(plain, obs.values())],
            expect=each(lambda row: row.ob),
        )

    def resetting(self, seed, mask):
        self.env.seed(seed)
        return Call("reset", self.env.reset)


def policy(ob, first):
    return (ob[:, 1] + ob[:, 2]).astype(int) % 10


def step_by_policy(row):
    return row.step(int(row.ob[1] + row.ob[2]) % 10)


class Collecting(Native):
    """Each call takes one step, so that a death is before it or after it."""

    calls = ("collect",) * 6 + ("save", "restore", "replace")

    def collect(self):
        def read(experience):
            ended = (experience.terminated | experience.truncated)[0]
            endings = zip(map(plain, experience.final_ob), experience.episode_returns, strict=True)
            return [
                (rew, plain(ob), next(endings) if has_ended else None)
                for rew, ob, has_ended in zip(
                    experience.rew[0], experience.next_ob, ended, strict=True
                )
            ]

        return Call(
            "collect",
            partial(self.env.collect, policy, 1),
            lambda world: world.change(self.all, lambda _, row: step_by_policy(row)),
            read,
            each(lambda row: (row.rew, row.ob, row.ending and (row.ending.final_ob, row.stats[0]))),
        )

    def restart(self):
        def effect(world):
            return world.change(self.all, lambda at, row: row.reset(at))

        return Call("ask", partial(self.env.call_on_envs, [None] * self.num), effect)

    def observe(self):
        return self.collect()


class Simulator(Single):
    """Its one row is its current state, which no worker keeps."""

    calls = ("step", "step", "step_batch", "reset")
    loses_rows = False

    @staticmethod
    def after(row, action):
        return row._replace(rew=0) if row.waits else row.step(action, defers=True)

    def step(self):
        action = self.rng.randrange(10)
        return Call(
            "step",
            partial(self.env.step, action),
            lambda world: world.change([0], lambda _, row: self.after(row, action)),
            read=lambda result: [(plain(result[1]), *result[2:5])],
            expect=each(lambda row: (row.ob, row.rew, *flags(row))),
        )

    def step_batch(self):
        actions = [self.rng.randrange(10) for _ in range(5)]
        return Call(
            "step_batch",
            partial(self.env.step_batch, actions),
            read=lambda result: [*map(plain, result.ob)],
            expect=lambda world: [self.after(world.rows[0], action).ob for action in actions],
        )

    def resetting(self, seed, mask):
        call = super().resetting(seed, mask)
        return call._replace(read=lambda result: [plain(result[1])])
