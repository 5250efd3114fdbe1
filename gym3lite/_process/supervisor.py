"""The process between the caller and its workers. It never runs env code.

    caller                              supervisor
      start it            ────────────▶ imports what the envs need (template.py), unless it is a
                                        fork of the caller (forking.py)
                          ◀──────────── "ready"
      a worker's settings
      and its files       ────────────▶ forks it or, if that is unsafe, starts a fresh interpreter
                          ◀──────────── its process id
      read the exit code  ◀──────────── when a worker ends: kills what it started, records the code

When the caller dies, the supervisor closes the workers as the caller would have. When the
supervisor dies, its workers get SIGTERM and the caller reports them as lost. When both are gone,
the lifeline kills whatever is left. The caller's half is in link.py.

A supervisor that cannot fork would only delay its workers by importing much. So every module that
needs numpy is imported where it is used.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from gym3lite._process import control, system
from gym3lite._process.ending import Ending, WorkerProcess, note_descendants
from gym3lite._process.startup import SupervisorSettings, WorkerSettings
from gym3lite._process.system import bells

_CALLER_CHECK_SECONDS = 0.5
_SPARE_DESCRIPTORS = 16  # for a worker's tie to the lifeline, and the next worker's files


def main(argument: str, script_settings: bytes) -> None:
    settings = SupervisorSettings(**json.loads(argument))
    system.use_cores(settings.cores)
    if not settings.may_fork:
        system.fill_standard_descriptors()
        Supervisor(settings).run()
    else:
        from gym3lite._process import template, worker
        from gym3lite._process.system import exiting

        worker.set_up_process(script_settings, settings.shared, settings.inherited)
        forked = Supervisor(settings, template.prepare).run()
        end = partial(exiting.exit_fork, template.LIBRARIES_THAT_NEED_NO_END)
        sys.exit(worker.run(forked, end))


class Supervisor:
    """Starts workers on request, records how they end, and ends them when the caller is gone.

    :param prepare_template: returns whether workers can be forked
    """

    def __init__(
        self,
        settings: SupervisorSettings,
        prepare_template: Callable[..., bool] = lambda *arguments: False,
    ) -> None:
        self._settings = settings
        self._parent = system.parent_pid()
        self._channel = system.Channel(settings.channel)
        self._lifeline = system.Lifeline(settings.lifeline)
        self._shared = control.SharedFiles.inherit(settings.shared)
        self._workers: dict[int, WorkerProcess] = {}  # by block
        self._started: set[int] = set()  # the ids of those, and of replaced ones that still run
        self._memory: memoryview | None = None

        self._lifeline.tie_own_group()  # an import may hang
        if self._lifeline.is_cut():
            sys.exit()
        own = settings.channel, settings.lifeline, *settings.shared, *settings.inherited
        self._forks = prepare_template(settings.modules, own, self._channel.send)
        self._lifeline.hold()
        self._children = system.Children()
        self._unswept: set[int] = set()  # ended workers that may have left orphans
        system.adopt_orphans()

    def run(self) -> WorkerSettings:
        """Exit when all workers have ended. In a fork, return the settings of its worker."""
        self._channel.send("ready")
        watcher = system.PipeWatcher([self._channel, self._children.exit_pipe])
        with contextlib.suppress(EOFError):
            # A fork of the caller may hold its end of the channel open.
            while system.parent_pid() == self._parent:
                watcher.wait(_CALLER_CHECK_SECONDS)
                self._record_exits()
                if (request := self._channel.receive(0)) and (forked := self._start(*request)):
                    return forked
        self._end_workers()
        self._show_unread_output()
        system.exit_at_once()  # the exit handlers of the template's modules have run in each worker

    def _start(self, fields: list[Any], descriptors: list[int]) -> WorkerSettings | None:
        settings = WorkerSettings(*fields)._replace(
            supervisor_pid=os.getpid(), shared=self._settings.shared, own=descriptors
        )
        block = settings.block_index
        try:
            cells = self._cells(block)
            cells[control.EXIT_CODE] = 0
            self._workers.pop(block, None)  # else a late exit would be blamed on the new worker
            system.reserve_descriptors(_SPARE_DESCRIPTORS)
            tie = self._lifeline.open_tie(block)
            pid = self._children.fork() if self._forks else self._spawn(settings, tie)
        except OSError as error:
            self._channel.send({"errno": error.errno})
        else:
            if pid == 0:
                self._channel.close()
                self._lifeline.keep_only(block)
                return settings
            self._lifeline.tie(block, pid)
            self._workers[block] = WorkerProcess(pid, cells)
            self._started.add(pid)
            self._channel.send({"pid": pid})
        for descriptor in descriptors:
            system.close_descriptor(descriptor)
        return None

    def _cells(self, block: int) -> memoryview:
        if self._memory is None or len(self._memory) < control.size_for(block + 1):
            self._memory = memoryview(system.map_file(self._shared.control))
        return control.open_cells(self._memory, block)

    def _spawn(self, settings: WorkerSettings, tie: int | None) -> int:
        others = list(self._settings.inherited)
        if tie is not None:
            others.append(tie)
        # The caller's executable may be a launcher, and the worker has to be our own child.
        python = sys.executable, *self._settings.command[1:]
        command = [*python, "gym3lite._process.worker", json.dumps([settings, others])]
        return self._children.spawn(command, [*settings.shared, *settings.own, *others])

    def _record_exits(self) -> None:
        exit_codes = {}
        for pid, code in self._children.ended():
            if pid in self._started:  # and not an orphan, whose group may still be needed
                system.kill_group(pid)
                self._started.remove(pid)
                self._unswept.add(pid)
                exit_codes[pid] = code
        if not exit_codes:
            return
        ended = {
            block: worker for block, worker in self._workers.items() if worker.pid in exit_codes
        }
        for block in ended:
            del self._workers[block]
        # A search reads every process, so while the batch closes, only the last exit makes one.
        if not self._workers or not all(
            worker.cells[control.CLOSING] for worker in self._workers.values()
        ):
            system.kill_orphans(self._unswept)
            self._unswept.clear()
        for worker in ended.values():
            worker.cells[control.EXIT_CODE] = control.EXITED + exit_codes[worker.pid]

    def _end_workers(self) -> None:
        self._record_exits()
        workers = list(self._workers.values())
        note_descendants(workers)
        for process in workers:
            process.cells[control.CLOSING] = control.BY_SUPERVISOR
            if bells.HAS_SEMAPHORES:  # else its pipe has hung up
                control.open_semaphore(process.cells).ring()
        endings = [Ending(process, self._settings.close_timeout) for process in workers]
        while endings := [ending for ending in endings if ending.advance()]:
            time.sleep(0.01)
            self._record_exits()
        for process in workers:
            process.kill()
        system.kill_orphans({*self._started, *self._unswept})

    def _show_unread_output(self) -> None:
        """Warnings and prints go where they would with no handler."""
        with contextlib.suppress(OSError):
            memory = system.map_file(self._shared.control)
            _, bytes_read = control.open_output_cells(memory)
            if system.size_of(self._shared.output) > bytes_read:
                from gym3lite._process.script.output import OutputReader, stop_forwarding

                stop_forwarding()
                OutputReader(self._shared.output, memory).deliver()
