"""The caller's ends of its supervisors and its workers. supervisor.py has the diagram."""

import contextlib
import errno
import json
import mmap
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from gym3lite._engine.blame import Death, LastWords
from gym3lite._engine.inheritance import Inheritance
from gym3lite._engine.protocol import (
    ACT,
    CLOSE,
    CLOSE_FAILED,
    FAST_STEP_FAILED,
    IMPORTING,
    PROGRESS,
    RUNNING_SLOT,
    WHOLE_SHARD,
    Request,
    failure_in,
)
from gym3lite._engine.remote import (
    HEALTH_CHECK_SECONDS,
    IMPORT_SECONDS,
    Link,
    RemoteOptions,
)
from gym3lite._interrupts import HeldInterrupts, log
from gym3lite._process import boot, control, system
from gym3lite._process.control import SharedFiles, WorkerFiles
from gym3lite._process.ending import EXIT_SECONDS, Ending, WorkerProcess, note_descendants
from gym3lite._process.forking import fork_supervisor
from gym3lite._process.startup import (
    SupervisorSettings,
    WorkerSettings,
    hash_seed,
    worker_environment,
    write_boot_file,
)
from gym3lite._process.system import bells

_UNASKED = {FAST_STEP_FAILED: ACT, CLOSE_FAILED: CLOSE}


class SupervisorLink:
    """Starts a supervisor, has it start workers, and ends it.

    :param inheritance: if there is one, the supervisor is a fork of this process
    """

    def __init__(
        self,
        settings: SupervisorSettings,
        environment: Mapping[str, str],
        inheritance: Inheritance | None,
    ) -> None:
        self._inheritance = inheritance
        self._environment = environment
        self._is_ready = False
        self._start(settings)

    def _start(self, settings: SupervisorSettings) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as on_error:
            self._channel, channel = system.Channel.pair()
            theirs.callback(channel.close)
            on_error.callback(self._channel.close)
            lifeline, self._lifeline = system.open_lifeline()
            theirs.callback(lifeline.close)
            on_error.callback(self._lifeline.close)
            self._settings = settings._replace(
                channel=channel.fileno(), lifeline=lifeline.fileno(), cores=system.allowed_cores()
            )
            self.process = self._new_process(self._settings)
            on_error.pop_all()

    def _new_process(self, settings: SupervisorSettings) -> system.ChildProcess:
        if self._inheritance:
            return fork_supervisor(settings, self._environment, self._inheritance, self.disown)
        argument = json.dumps(settings._asdict())
        flags = [] if settings.may_fork else [boot.BARE_PACKAGE]
        return system.ChildProcess(
            [*settings.command, *flags, "gym3lite._process.supervisor", argument],
            self._environment,
            [settings.channel, settings.lifeline, *settings.shared, *settings.inherited],
        )

    def wait_until_ready(self, timeout: float) -> None:
        """If an import makes forking unsafe, fails or hangs, start again without that module.

        The workers then import that module themselves, and report any error in it.
        """
        harmless: list[str] = []
        is_second_try = False
        while not self._is_ready:
            message = self._receive(timeout + IMPORT_SECONDS)
            if message == "ready":
                self._is_ready = True
            elif message is not None:
                harmless += message
            elif not self._settings.modules:
                self.end()
                return
            else:
                kept = [] if is_second_try else harmless
                harmless = []
                is_second_try = True
                left_out = [name for name in self._settings.modules if name not in kept]
                log.info("each worker imports these for itself: %s", ", ".join(left_out))
                with HeldInterrupts():
                    self.end()
                    self._start(self._settings._replace(modules=kept))

    def start_worker(self, settings: WorkerSettings, files: WorkerFiles) -> int:
        """Return its process id, or 0 if the supervisor is gone."""
        if not self._is_ready:
            return 0
        self._channel.send(settings, [file.fileno() for file in files if file])
        reply = self._receive(IMPORT_SECONDS)
        if reply is None:
            self.process.end(EXIT_SECONDS)
            return 0
        if "errno" in reply:
            raise OSError(
                reply["errno"], f"cannot start a worker: {errno.errorcode[reply['errno']]}"
            )
        return int(reply["pid"])

    def _receive(self, seconds: float) -> Any:
        """The next message, or None if the supervisor is gone or takes longer than this."""
        with contextlib.suppress(EOFError):
            while seconds > 0:  # not by the clock, which also runs while the job is paused
                was_running = self.process.is_running()
                if received := self._channel.receive(HEALTH_CHECK_SECONDS):
                    return received[0]
                seconds = seconds - HEALTH_CHECK_SECONDS if was_running else 0
        return None

    def begin_end(self) -> None:
        self._channel.close()

    def end(self) -> None:
        """This kills any of its workers that are still running."""
        self.begin_end()
        self.process.end(EXIT_SECONDS)
        self._lifeline.close()

    def disown(self) -> None:
        """In a fork of the caller: close our ends, and leave the supervisor running."""
        self._channel.close()
        self._lifeline.close()


class Supervisors:
    """A batch's supervisors: one for each set of environment variables that its workers have."""

    def __init__(self, shared: SharedFiles, options: RemoteOptions) -> None:
        self._options = options
        self._environment = worker_environment(options.conventions.dropped_variables)
        script = options.script
        if script:
            self._environment |= hash_seed()
        self._settings = SupervisorSettings(
            command=write_boot_file(shared.boot, script) if script else [],
            modules=list(options.modules) if system.CAN_FORK else [],
            may_fork=system.CAN_FORK,
            close_timeout=options.close_timeout,
            shared=[file.fileno() for file in shared],
            inherited=script.descriptors if script else [],
        )
        self._all: list[SupervisorLink] = []  # also the lost ones, whose workers may be closing
        self._latest: dict[frozenset[tuple[str, str]], SupervisorLink] = {}
        self._of_worker: dict[int, SupervisorLink] = {}

    def prepare(self, workers: int) -> None:
        """Start the supervisors and wait for their imports. Unlike `running`, Ctrl-C ends this."""
        for variables in map(self._variables, range(workers)):
            if variables not in self._latest:
                self._start(variables, self._settings)
        for supervisor in self._all:
            supervisor.wait_until_ready(self._options.timeout)

    def running(self, worker: int) -> SupervisorLink:
        """The worker's supervisor. A restart replaces a dead one, or else the worker is lost."""
        variables = self._variables(worker)
        previous = self._of_worker.get(worker)
        if previous and not self._latest[variables].process.is_running():
            self._start(variables, self._settings._replace(modules=[]))
            self._latest[variables].wait_until_ready(0)
        self._of_worker[worker] = self._latest[variables]
        if previous and previous not in self._of_worker.values():  # all its workers are replaced
            self._all.remove(previous)
            previous.end()
        return self._of_worker[worker]

    def all_run(self) -> bool:
        return all(supervisor.process.is_running() for supervisor in self._all)

    def _variables(self, worker: int) -> frozenset[tuple[str, str]]:
        return frozenset(self._options.variables(worker).items())

    def _start(self, variables: frozenset[tuple[str, str]], settings: SupervisorSettings) -> None:
        with HeldInterrupts():
            environment = self._environment | dict(variables)
            self._all.append(SupervisorLink(settings, environment, self._options.inheritance))
            self._latest[variables] = self._all[-1]

    def end(self) -> None:
        for supervisor in self._all:
            supervisor.begin_end()
        while self._all:
            self._all.pop().end()

    def disown(self) -> None:
        while self._all:
            self._all.pop().disown()

    def release(self) -> None:
        """Drop what only a new supervisor would need."""
        self._options = self._options._replace(script=None, inheritance=None)
        self._latest.clear()
        self._of_worker.clear()


class ProcessLink(Link):
    """Starts a worker, exchanges messages with it, and ends it with all that it started.

    :param watched_with: the reply pipe of another worker of the batch
    """

    def __init__(
        self,
        memory: mmap.mmap,
        supervisor: SupervisorLink,
        settings: WorkerSettings,
        close_timeout: float,
        watched_with: system.Pipe | None,
    ) -> None:
        super().__init__()
        self._close_timeout = close_timeout
        self.core = settings.core
        self._supervisor = supervisor.process
        self.released = False
        self.ending: Ending | None = None
        self.last_words: LastWords | None = None  # once it is released, if it was asked to close
        with contextlib.ExitStack() as on_error:
            keep = on_error.enter_context
            request_spill = keep(system.anonymous_file())
            reply_spill = keep(system.anonymous_file())
            reply_reader, reply_writer = map(keep, system.open_pipe(watched_with))
            self._stack_file = keep(system.stack_file(reply_spill))
            request_reader = request_writer = None
            if not bells.HAS_SEMAPHORES:
                request_reader, request_writer = map(keep, system.open_pipe())
            ours = WorkerFiles(
                request_spill, reply_spill, reply_reader, self._stack_file, request_writer
            )
            theirs = ours._replace(reply_pipe=reply_writer, request_pipe=request_reader)
            # With a reader open, no write gets SIGPIPE.
            self._files = [file for file in (*ours, request_reader) if file]
            self.block = control.ControlBlock(memory, settings.block_index, ours)
            on_error.callback(self.block.release)
            self.requests = self.block.requests
            self.replies = self.block.replies
            self.requests.clear()
            self.replies.clear()
            cells = self.block.cells
            cells[RUNNING_SLOT] = IMPORTING
            cells[control.CLOSING] = 0
            cells[control.EXIT_CODE] = 0
            cells[control.STAGE] = control.SERVING
            cells[control.CUT_OFF] = control.NO_STAGE
            if bells.HAS_SEMAPHORES:
                control.open_semaphore(cells).clear()
            pid = supervisor.start_worker(settings, theirs)
            has_vanished = partial(_has_vanished, pid, self.replies.bell, supervisor.process)
            self.process = WorkerProcess(pid, cells, has_vanished)
            reply_writer.close()
            on_error.pop_all()

    def flush(self) -> None:
        requests = self.requests
        answered = self.answered
        for request in self.open:
            if request.number > requests.cells[control.LATEST]:
                if request.number > answered + control.WINDOW:
                    return
                requests.put(request.number, request.code, request.slot, request.payload, answered)

    def reply(self, request: Request) -> tuple[int, bytes] | None:
        if self.replies.latest() < request.number:
            return None
        code, _, payload, _ = self.replies.get(request.number)
        return code, payload

    def free_space(self) -> None:
        self.requests.free_spill()
        self.replies.free_spill()
        super().free_space()

    def status(self) -> tuple[int, int]:
        return self.block.cells[RUNNING_SLOT], self.block.cells[PROGRESS]

    def _is_serving(self) -> bool:
        return self.block.cells[control.STAGE] == control.SERVING

    def is_idle_and_well(self) -> bool:
        """As far as shared memory tells."""
        if self.is_down:
            return True
        return not self.open and self._is_serving() and self.process.exit_code() is None

    def death(self) -> Death | None:
        has_stopped = not self._is_serving()
        if has_stopped or self.replies.bell.has_hung_up():
            self.process.wait(EXIT_SECONDS)  # it is usually gone a moment later
        if death := self._recorded_death():
            return death
        if not self._supervisor.is_running():
            pid = self._supervisor.pid
            code = self._supervisor.exit_code
            return Death(f"the workers' supervisor {pid} {system.describe_exit(code)}", code)
        if has_stopped:  # it may take long to close, or have a thread that keeps it from exiting
            return Death(f"worker {self.process.pid} was sent SIGTERM", system.TERMINATED)
        if self.open:
            self.requests.wake()  # in case a Ctrl-C came between a request and its wake-up
        return None

    def _recorded_death(self) -> Death | None:
        if (code := self.process.exit_code()) is None:
            return None
        cause = f"worker {self.process.pid} {system.describe_exit(code)}"
        return Death(cause, code, self._written_stack())

    def stack(self, seconds: float) -> str | None:
        if self.process.is_running():
            system.ask_for_stack(self.process.pid)
        time.sleep(seconds)
        return self._written_stack()

    def _written_stack(self) -> str | None:
        text = system.read_at(self._stack_file, 0, control.SPILL_START).rstrip(b"\0")
        return text.decode(errors="replace").partition("\nExtension modules:")[0] or None

    def ask_to_close(self, call_timeout: float = 0, *, is_lost: bool = False) -> Ending:
        """Call `note_descendants` first."""
        self.ending = Ending(self.process, self._close_timeout, call_timeout, is_lost=is_lost)
        self.block.cells[control.CLOSING] = control.BY_CALLER
        self.requests.wake()
        return self.ending

    def begin_destroy(self) -> None:
        if not self.released and self.process.is_running():
            note_descendants([self.process])
            ending = self.ask_to_close(is_lost=True)
            is_in_env = self.status()[0] != WHOLE_SHARD
            if self._is_serving() and is_in_env:  # so it cannot see the request
                ending.interrupt()

    def has_ended(self) -> bool:
        if not self.released and self.ending and self.ending.advance():
            return False
        self.kill()
        return True

    def abandon(self) -> None:
        """A worker that has begun to close its envs goes on with that."""
        if self.released:
            return
        self.begin_destroy()
        self.process.wait(EXIT_SECONDS)
        if self._is_serving() or not self.process.is_running():
            self.kill()

    def destroy(self) -> None:
        self.abandon()
        while not (self.has_ended() or HeldInterrupts.is_pending()):
            time.sleep(0.002)
        self.kill()

    def kill(self) -> None:
        """End the worker and all that it started, and free what it held."""
        if not self.released:
            note_descendants([self.process])
            self.process.kill()
            self.process.wait(1.0)
            try:
                if self.ending and self.answered:  # else it had died before, or had built no env
                    self.last_words = self._read_last_words(self.ending)
            finally:
                self.release()

    def _read_last_words(self, ending: Ending) -> LastWords:
        operations = {request.number: request.operation for request in self.open}
        failures = []
        latest = self.replies.latest()
        for number in range(max(self.answered, latest - control.WINDOW) + 1, latest + 1):
            code, _, payload, _ = self.replies.get(number)
            if failure := failure_in(code, payload):
                operation = _UNASKED.get(code) or operations.get(number, ACT)
                failures.append((operation, failure))
        stage = self.block.cells[control.STAGE]
        has_closed = stage in (control.ENVS_CLOSED, control.EXITING)
        return LastWords(
            failures,
            ending.cut_off,
            first_unclosed=None if has_closed else stage,
            running_slot=self.status()[0],
            death=None if self.process.was_killed else self._recorded_death(),
            is_lost=ending.is_lost,
        )

    def release(self) -> None:
        self.released = True
        for file in self._files:
            file.close()
        self.block.release()


def _has_vanished(pid: int, replies: bells.PipeBell, supervisor: system.ChildProcess) -> bool:
    """Neither sign is enough: a fork may hold its pipe, and its id may have been reused."""
    return not supervisor.is_running() and (replies.has_hung_up() or system.has_ended(pid))
