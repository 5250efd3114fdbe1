"""The least that lockstep can cost in Python: forked workers and two semaphores each.

It checks nothing, survives nothing, and takes only observations that are one array or number. Of
the infos it batches the numbers, and only carries those of an episode's end across.
"""

import gc
import math
import mmap
import multiprocessing
import os
import pickle

import numpy as np

_FORK = multiprocessing.get_context("fork")
_MAILBOX_BYTES = 1 << 20


def _shared(dtype, *shape):
    memory = mmap.mmap(-1, 1 + math.prod(shape) * np.dtype(dtype).itemsize)
    return np.ndarray(shape, dtype, memory)


class Yardstick:
    """Steps `num` envs in same-step mode, and returns what gymnasium's vector envs do."""

    def __init__(self, env_fn, num, workers, actions):
        """:param actions: an example of a batch of them"""
        env = env_fn()
        ob = np.asarray(env.reset()[0])
        info = env.step(actions[0])[4]
        env.close()
        del env  # a fork cannot open a second Retro emulator
        self.num_envs = num
        self._keys = [key for key in info if np.isscalar(info[key])]
        self._actions = _shared(actions.dtype, *actions.shape)
        self._obs = _shared(ob.dtype, num, *ob.shape)
        self._final_obs = _shared(ob.dtype, num, *ob.shape)
        self._rewards = _shared(float, num)
        self._terminated = _shared(bool, num)
        self._truncated = _shared(bool, num)
        self._numbers = _shared(float, len(self._keys), num)
        self._mail = _shared(np.uint8, workers, _MAILBOX_BYTES)
        self._mail_sizes = _shared(np.int64, workers)
        self._every_row = np.ones(num, bool)
        self._cores = sorted(os.sched_getaffinity(0))
        self._has_core_each = workers <= len(self._cores)
        self._polls = range(1000 if self._has_core_each else 0)
        starts = [_FORK.Semaphore(0) for _ in range(workers)]
        ends = [_FORK.Semaphore(0) for _ in range(workers)]
        self._starts = [start.release for start in starts]
        self._ends = [end.acquire for end in ends]
        self._processes = []
        gc.freeze()
        for index in range(workers):
            rows = slice(num * index // workers, num * (index + 1) // workers)
            arguments = env_fn, index, rows, starts[index].acquire, ends[index].release
            self._processes.append(_FORK.Process(target=self._work, args=arguments, daemon=True))
            self._processes[-1].start()
        gc.unfreeze()

    def _wait(self, acquire):
        for _ in self._polls:
            if acquire(False):
                return
            os.sched_yield()
        acquire()

    def _work(self, env_fn, index, rows, acquire, release):
        if self._has_core_each:
            os.sched_setaffinity(0, [self._cores[index]])
        obs = self._obs[rows]
        final_obs = self._final_obs[rows]
        rewards = self._rewards[rows]
        terminated = self._terminated[rows]
        truncated = self._truncated[rows]
        numbers = self._numbers.T[rows]
        actions = self._actions[rows]
        read_actions = actions.copy if actions.ndim > 1 else actions.tolist
        keys = self._keys
        mail = self._mail[index].data
        mail_sizes = self._mail_sizes
        wait = self._wait
        envs = [env_fn() for _ in obs]
        for env in envs:
            env.reset()
        while True:
            wait(acquire)
            steps = [env.step(action) for env, action in zip(envs, read_actions())]  # noqa: B905
            obs[:], rewards[:], ends, cuts, infos = zip(*steps)  # noqa: B905
            terminated[:] = ends
            truncated[:] = cuts
            if keys:
                numbers[:] = [[info[key] for key in keys] for info in infos]
            letter = b""
            if any(ends) or any(cuts):
                endings = []
                for row, env in enumerate(envs):
                    if ends[row] or cuts[row]:
                        final_obs[row] = obs[row]
                        obs[row], reset_info = env.reset()
                        if infos[row] or reset_info:
                            endings.append((row, infos[row], reset_info))
                if endings:
                    letter = pickle.dumps(endings)
                    mail[: len(letter)] = letter
            mail_sizes[index] = len(letter)
            release()

    def step_async(self, actions):
        self._actions[...] = actions
        for release in self._starts:
            release()

    def wait(self):
        for acquire in self._ends:
            self._wait(acquire)

    def results(self):
        infos = {}
        for key, column in zip(self._keys, self._numbers):  # noqa: B905
            infos[key] = column.copy()
            infos[f"_{key}"] = self._every_row.copy()
        for index, size in enumerate(self._mail_sizes.tolist()):
            if size:
                pickle.loads(self._mail[index, :size])
        ended = self._terminated | self._truncated
        if ended.any():
            infos["final_obs"] = final_obs = np.full(self.num_envs, None, object)
            infos["_final_obs"] = ended
            for row in ended.nonzero()[0]:
                final_obs[row] = self._final_obs[row].copy()
        flags = self._terminated.copy(), self._truncated.copy()
        return self._obs.copy(), self._rewards.copy(), *flags, infos

    def step(self, actions):
        self.step_async(actions)
        self.wait()
        return self.results()

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
