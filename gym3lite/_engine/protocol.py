"""What the caller and a shard say to each other, and how that survives Ctrl-C.

    caller                                    shard
      CALL build(recipes)      ─────────────▶ builds an env for each of its slots
                               ◀───────────── each env's spaces, number of rows and abilities
      join the spaces, size the arrays
      CALL start(rows, seeds)  ─────────────▶ maps the arrays, resets the envs that have a seed
      PUBLISH                  ─────────────▶
                               ◀───────────── what its rows show

      act: write the actions
      STEP                     ─────────────▶ steps its envs, which write straight into their rows
      observe: copy the rows   ◀───────────── what its rows show

      CALL function(args)      ─────────────▶ function(shard, args): a reset, a method, a snapshot
      PUBLISH, if rows may change ──────────▶
                               ◀───────────── the result; then what its rows show

      close                    ─────────────▶ finishes its requests, closes its envs and exits
                               ◀───────────── whatever went wrong in that

Requests to one shard are numbered and answered in order, each by DONE or FAILED. "What its rows
show" is usually an empty message, because the arrays are shared. It holds the arrays that are not
shared (opaque leaves, and all of them on Ray) and, after a request WITH_INFOS, the infos.

Two more replies are rare. SURVIVED wraps any other, and lists the exceptions after which the shard
has rebuilt an env. RETIRED asks for a new process, which gets the request again.

In lockstep, worker processes usually replace STEP by the shortcut in _process/fast_step.py.

Ctrl-C
------
A user may catch KeyboardInterrupt and go on, and Python can raise it between any two lines. After
it, a call must have happened for all envs or for none. There are two ways to ensure that.

1. Make the operation repeatable. This is the rule wherever we wait or time matters: sending,
   receiving and fast steps. One atomic action commits the call (appending its requests to the
   outbox, or storing the step's number). Every later stage may run twice, reading a reply consumes
   nothing, and the next call first finishes whatever was cut short.

2. Hold Ctrl-C until the operation ends, with HeldInterrupts. This is for what cannot be repeated:
   running envs in this process, starting or ending a worker, and changes that span several
   objects, such as a rollback or a wrapper's record of a step. It is also for calls into code that
   takes locks or catches every Exception: Ray, threading, logging and pickle.

Holding it everywhere would be simpler. But it costs as much as a cheap env's step, and a user could
not interrupt the wait for a slow env.

All this goes for the exception of any signal handler. `_interrupts` tells those from errors.
"""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

# Request codes. PUBLISH and STEP may add WITH_INFOS. RECALL asks how the latest fast step went.
PUBLISH, STEP, WITH_INFOS, CALL, RECALL = 0, 1, 2, 4, 8
# Reply codes. A worker that is closing sends the last two unasked, after all its other replies.
DONE, FAILED, SURVIVED, RETIRED, FAST_STEP_FAILED, CLOSE_FAILED = range(6)
# In place of a list of empty infos, which is all that many envs have to say.
NO_INFOS = b"-"

# A shard's status has two cells, which the caller reads to name a hung or crashed env: the slot
# that is running now, and a count that shows progress within a long request.
RUNNING_SLOT, PROGRESS = 0, 1
# In place of a slot. In a status, WHOLE_SHARD means that no env is running.
SOME_SLOTS, IN_POLICY, IMPORTING, WHOLE_SHARD = -4, -3, -2, -1

# A worker that is asked to close gets this many seconds for a call that has been given up on.
STUCK_AFTER = 2.5


class Operation(NamedTuple):
    """What a request is for.

    :param name: what error messages call it
    :param fatal: if an env raises, its rows are in an unknown state, and the batch is unusable
    :param is_setup: it prepares a new shard, so a replacement gets its own and not this one again
    :param remedy: for a fatal failure in the caller's process
    """

    name: str
    fatal: bool = False
    is_setup: bool = False
    remedy: str = "reset() all rows"


SETUP = Operation("its constructor", fatal=True, is_setup=True)
FIRST_RESET = Operation("the first reset()", fatal=True)
RESET = Operation("reset()", fatal=True)
ACT = Operation("act()", fatal=True)
GET_INFO = Operation("get_info()")
CLOSE = Operation("close()")


class Request:
    """One message to a shard, and later its reply or its error.

    :param on_reply: takes the reply of a PUBLISH or a STEP. It may run twice after a Ctrl-C.
    """

    __slots__ = (
        "code",
        "env_calls",
        "error",
        "failed_row",
        "follows",
        "is_followed",
        "keeps",
        "number",
        "on_reply",
        "operation",
        "payload",
        "reply",
        "shard",
        "slot",
        "workers_lost",
    )

    def __init__(
        self,
        shard: int,
        code: int,
        slot: int,
        payload: Any,
        operation: Operation,
        on_reply: Callable[[bytes], None] | None = None,
    ) -> None:
        self.shard, self.code, self.slot, self.payload = shard, code, slot, payload
        self.operation, self.on_reply = operation, on_reply
        self.number = self.workers_lost = self.failed_row = 0
        self.env_calls = 0  # the most that it can make, where that is not one per slot
        self.keeps: tuple[object, ...] = ()  # what the payload refers to, until it is answered
        # A call and the PUBLISHes of its rows are repeated as one, if their worker is lost.
        self.follows: Request | None = None
        self.is_followed = False
        self.reply: Any = None
        self.error: Exception | None = None

    @property
    def finished(self) -> bool:
        return self.reply is not None or self.error is not None


# The payload of a STEP, which is empty if the whole shard is to take the actions in the shared
# arrays. Otherwise it has the slots to step, or None for all; the leaves of the actions that are
# not shared; and None, or else each env's action exactly as the user gave it.
StepOrder: TypeAlias = tuple[list[int] | None, Sequence[Any], Sequence[object] | None]


class Failure(NamedTuple):
    """The payload of a FAILED reply."""

    slot: int
    text: str = ""
    task: str = ""  # which part of a long request was running
    traceback: str | None = None
    exitcode: int | None = None  # set if the env called sys.exit()
    refusal: Exception | None = None
    pickled_type: bytes = b""


class Refusal(Exception):  # noqa: N818
    """Carries an error that the user should get as it is, because it is no failure of an env."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class Terminated(BaseException):
    """Unwinds a worker that is being terminated, so that its envs are still closed."""


def failure_in(code: int, payload: bytes) -> Failure | None:
    """The failure that a reply reports, if any."""
    if code == SURVIVED:
        _, code, payload = pickle.loads(payload)
    return None if code in (DONE, RETIRED) else pickle.loads(payload)
