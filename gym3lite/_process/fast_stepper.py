"""The caller's half of a fast step. fast_step.py has the diagram."""

from collections.abc import Callable, Sequence
from time import perf_counter

from gym3lite._engine.transport import Receiver
from gym3lite._process import system
from gym3lite._process.control import READER_ASLEEP
from gym3lite._process.fast_step import LENGTH, NANOSECONDS, NEEDS_RECALL, NUMBER, POLLS, STRIDE
from gym3lite._process.link import ProcessLink
from gym3lite._process.polling import POLL_SECONDS, Poller
from gym3lite._process.system import REORDERS_STORES, fence, yield_core
from gym3lite._process.system.bells import Bell

# How long to spin for a step: about POLL_SECONDS, on a core of our own. It is a count and not a
# time, because one yield may last a whole step of the worker that shares our core.
_SPINS = 600
# How long to sleep for one worker's report, before we ask all by message and watch their health.
_REPORT_SECONDS = 0.05


class FastStepper:
    """Starts a step in all workers, and takes in their reports. Ctrl-C may cut either short.

    :ivar finished: the number of the last step that has been taken in, or recalled
    """

    def __init__(
        self,
        step_cell: memoryview,
        links: Sequence[ProcessLink],
        receivers: Sequence[Receiver],
        poller: Poller,
        num_cores: int,
    ) -> None:
        self._step_cell = step_cell
        self._receivers = receivers
        self._poller = poller
        self._num_cores = num_cores
        self.finished = 0
        self._next_number = STRIDE  # less its request code
        self.connect(links)

    def connect(self, links: Sequence[ProcessLink]) -> None:
        """List what each step reads, since the way there would cost a cache miss a worker."""
        self._links = list(links)
        self._request_cells = [link.requests.cells for link in links]
        self._reports = [
            (link.block.report, link.block.report_payload, receiver)
            for link, receiver in zip(links, self._receivers, strict=True)
        ]
        self._wake_orders: dict[int | None, list[tuple[memoryview, Bell]]] = {}  # by our core

    def start(self, code: int) -> None:
        if REORDERS_STORES:
            fence()
        self._step_cell[0] = self._next_number + code
        fence()
        for cells in self._request_cells:
            if cells[READER_ASLEEP]:
                self._wake_sleepers()
                break

    def _wake_sleepers(self) -> None:
        """A worker on our own core may take it at once, so those come last."""
        here = system.current_core()
        if here not in self._wake_orders:
            links = sorted(self._links, key=lambda link: link.core == here)
            self._wake_orders[here] = [(link.requests.cells, link.requests.bell) for link in links]
        for cells, bell in self._wake_orders[here]:
            if cells[READER_ASLEEP]:
                bell.ring()

    def finish(
        self,
        enough: Callable[[], bool] | None,
        recall: Callable[[Receiver], None],
        was_recalled: Callable[[int], bool] | None,
    ) -> float:
        """Take in each report, or else recall it. Return the time if all workers reported, or 0.

        :param was_recalled: is needed if an earlier try, which Ctrl-C cut short, may have done that
        """
        number = self._step_cell[0]
        started = perf_counter()
        spins = _SPINS if number & POLLS else 0
        all_reported = True
        for report, _, _ in self._reports:
            while report[NUMBER] != number and spins and not (enough and enough()):
                yield_core()
                spins -= 1
            if report[NUMBER] != number:
                all_reported = not enough and self._sleep_for_reports(number)
                break
        for report, payload, receiver in self._reports:
            if was_recalled and was_recalled(receiver.shard):
                continue
            has_reported = report[NUMBER] == number
            if REORDERS_STORES:
                fence()
            if not has_reported or (length := report[LENGTH]) == NEEDS_RECALL:
                recall(receiver)
            else:
                receiver.accept(payload[:length].tobytes() if length else b"")
        now = perf_counter()
        if number & POLLS:
            is_slow = now - started > POLL_SECONDS
            self._poller.count_step(now - started - self._seconds_of_work() if is_slow else 0)
        polls = POLLS if now > self._poller.rests_until else 0
        self._next_number = number - number % STRIDE + STRIDE + polls
        self.finished = number
        return now if all_reported else 0

    def _sleep_for_reports(self, number: int) -> bool:
        """Return whether all came in time. The last worker to be woken is likely to end last."""
        for link in reversed(self._links):
            report = link.block.report
            if report[NUMBER] == number:
                continue
            link.replies.begin_sleep()
            deadline = perf_counter() + _REPORT_SECONDS
            while report[NUMBER] != number and (seconds := deadline - perf_counter()) > 0:
                if not link.replies.bell.wait(seconds):
                    break
            link.replies.end_sleep()
            if report[NUMBER] != number:
                return False
        return True

    def _seconds_of_work(self) -> float:
        """How long the last step would have taken with nothing but the workers' own work."""
        busy = [report[NANOSECONDS] / 1e9 for report, _, _ in self._reports]
        return max(*busy, sum(busy) / self._num_cores)
