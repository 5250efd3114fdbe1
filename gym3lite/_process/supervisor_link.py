"""The caller's end of a supervisor. supervisor.py has the diagram."""

import contextlib
import errno
import json
from collections.abc import Mapping
from typing import Any

from gym3lite._engine.remote import HEALTH_CHECK_SECONDS, IMPORT_SECONDS, RemoteOptions
from gym3lite._interrupts import HeldInterrupts, log
from gym3lite._process import boot, system
from gym3lite._process.control import SharedFiles, WorkerFiles
from gym3lite._process.ending import EXIT_SECONDS
from gym3lite._process.startup import (
    SupervisorSettings,
    WorkerSettings,
    worker_environment,
    write_boot_file,
)


class SupervisorLink:
    """Starts a supervisor, has it start workers, and ends it."""

    def __init__(self, settings: SupervisorSettings, environment: Mapping[str, str]) -> None:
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
            self._settings = settings._replace(channel=channel.fileno(), lifeline=lifeline.fileno())
            argument = json.dumps(self._settings._asdict())
            flags = [] if settings.may_fork else [boot.BARE_PACKAGE]
            self.process = system.ChildProcess(
                [*settings.command, *flags, "gym3lite._process.supervisor", argument],
                self._environment,
                [channel.fileno(), lifeline.fileno(), *settings.shared, *settings.inherited],
            )
            on_error.pop_all()

    def wait_until_ready(self, timeout: float) -> None:
        """If an import spoils the template, fails or hangs, start again without it.

        The workers then import that module themselves, and show what is wrong with it.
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
                fewer, harmless = [] if is_second_try else harmless, []
                is_second_try = True
                left_out = [name for name in self._settings.modules if name not in fewer]
                log.info("each worker imports these for itself: %s", ", ".join(left_out))
                with HeldInterrupts():
                    self.end()
                    self._start(self._settings._replace(modules=fewer))

    def start_worker(self, settings: WorkerSettings, files: WorkerFiles) -> int:
        """Return its process id, or 0 if the supervisor is gone."""
        if not self._is_ready:
            return 0
        self._channel.send(settings, [file.fileno() for file in files])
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
            while seconds > 0:  # counted, so that the time passes only while we run
                was_running = self.process.is_running()
                if received := self._channel.receive(HEALTH_CHECK_SECONDS):
                    return received[0]
                seconds = seconds - HEALTH_CHECK_SECONDS if was_running else 0
        return None

    def begin_end(self) -> None:
        self._channel.close()

    def end(self) -> None:
        """Its workers must have ended, or are killed."""
        self.begin_end()
        self.process.end(EXIT_SECONDS)
        self._lifeline.close()

    def disown(self) -> None:
        """In a fork of the caller."""
        self._channel.close()
        self._lifeline.close()


class Supervisors:
    """A batch's supervisors: one for each set of environment variables that its workers have."""

    def __init__(self, shared: SharedFiles, options: RemoteOptions) -> None:
        self._options, self._environment = options, worker_environment()
        self._settings = SupervisorSettings(
            command=write_boot_file(shared.boot, options.script),
            modules=list(options.modules) if system.CAN_FORK else [],
            may_fork=system.CAN_FORK,
            close_timeout=options.close_timeout,
            shared=[file.fileno() for file in shared],
            inherited=options.script.descriptors,
        )
        self._all: list[SupervisorLink] = []  # also the lost ones, whose workers may be closing
        self._latest: dict[frozenset[tuple[str, str]], SupervisorLink] = {}
        self._of_worker: dict[int, SupervisorLink] = {}

    def prepare(self, workers: int) -> None:
        """The wait for the imports can be interrupted here, which in `running` it cannot."""
        for variables in map(self._variables, range(workers)):
            if variables not in self._latest:
                self._start(variables, self._settings)
        for supervisor in self._all:
            supervisor.wait_until_ready(self._options.timeout)

    def running(self, worker: int) -> SupervisorLink:
        """A restart gets a new one if need be. If one cannot start, its workers are lost."""
        variables, before = self._variables(worker), self._of_worker.get(worker)
        if before and not self._latest[variables].process.is_running():
            self._start(variables, self._settings._replace(modules=[]))
            self._latest[variables].wait_until_ready(0)
        self._of_worker[worker] = self._latest[variables]
        if before and before not in self._of_worker.values():  # all its workers are replaced
            self._all.remove(before)
            before.end()
        return self._of_worker[worker]

    def _variables(self, worker: int) -> frozenset[tuple[str, str]]:
        return frozenset(self._options.variables(worker).items())

    def _start(self, variables: frozenset[tuple[str, str]], settings: SupervisorSettings) -> None:
        with HeldInterrupts():
            self._all.append(SupervisorLink(settings, self._environment | dict(variables)))
            self._latest[variables] = self._all[-1]

    def end(self) -> None:
        for supervisor in self._all:
            supervisor.begin_end()
        while self._all:
            self._all.pop().end()

    def disown(self) -> None:
        while self._all:
            self._all.pop().disown()
