"""What a handler sees of its own job."""

import math
import time
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from asgiref.sync import sync_to_async
from django.utils.functional import cached_property

from django_moul import serialization
from django_moul.core.failures import storable
from django_moul.core.outcomes import Claim, members
from django_moul.db import database
from django_moul.exceptions import InvalidJob
from django_moul.masking import Masker
from django_moul.rules import after

if TYPE_CHECKING:
    from django_moul.flows.running_job import RunningJob

MAX_PROGRESS_MESSAGE = 500  # Characters.

CURRENT: ContextVar["RunningJob"] = ContextVar("django_moul.job")
_STEP = ContextVar["RunningStep | None"]("django_moul.step", default=None)


class RunningStep:
    """Entered around the call of a step's function."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.outer = _STEP.get()
        self.was_told_to_stop = False  # So whatever it returns may be half done.

    def __enter__(self) -> None:
        _STEP.set(self)

    def __exit__(self, *error: object) -> None:
        _STEP.set(self.outer)


def running_step() -> RunningStep | None:
    """The step whose function is calling this, if any."""
    return _STEP.get()


def current_job() -> "RunningJob":
    """The job that this code is running for. Raises RuntimeError outside a job."""
    try:
        return CURRENT.get()
    except LookupError:
        raise RuntimeError("current_job() works only while a worker runs a job.") from None


class PlainJob:
    """What every handler can ask of its attempt. `RunningJob` adds steps and waits."""

    has_ended = False
    deadline = float("inf")  # This and the next are by time.monotonic().
    interrupted_at = float("inf")
    saw_cancel = False  # Storing a step can show a cancel before the node has noticed it.
    a_thread_was_told_to_stop = False  # One without our context, so it may belong to any step.
    reported: tuple[float, float | None, str] | None = None
    stored_progress: object = None  # The last value of `reported` that was written.

    def __init__(self, claim: Claim) -> None:
        self.claim = claim

    @property
    def id(self) -> str:
        """The job's id, which is the same in every attempt."""
        return self.claim.id

    @property
    def worker(self) -> str:
        """The worker's name, as the job stores it."""
        return self.claim.worker

    @property
    def queue(self) -> str:
        """The name of the job's queue."""
        return self.claim.queue

    @property
    def attempt(self) -> int:
        """The number of this attempt, from 1."""
        return self.claim.attempt

    @property
    def max_attempts(self) -> int:
        """How many attempts the job may use."""
        return self.claim.max_attempts

    @cached_property
    def meta(self) -> dict[str, Any]:
        """The `meta` that the job was enqueued with, and what middleware added to it."""
        return dict(serialization.loads(self.claim.meta))

    @property
    def masker(self) -> Masker:
        """Knows the secrets in the job's arguments."""
        return self._masker

    @cached_property
    def _masker(self) -> Masker:
        first, *others = [
            (job.worker, serialization.loads(job.args), serialization.loads(job.meta))
            for job in members([self.claim])
        ]
        masker = Masker(*first)
        for job in others:
            masker.add_job(*job)
        return masker

    @property
    def cancelled(self) -> bool:
        """True once the handler should stop: for a cancel, a timeout or a node that is leaving."""
        if not self.is_stopping:
            return False
        self.a_thread_was_told_to_stop |= CURRENT.get(None) is None
        step = running_step()
        while step:
            step.was_told_to_stop = True
            step = step.outer
        return True

    @property
    def is_stopping(self) -> bool:
        """As `cancelled`, for the engine. To ask this does not keep a step from being stored."""
        now = time.monotonic()
        return self.saw_cancel or now >= self.deadline or now >= self.interrupted_at

    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        """Say how far the job is. This makes no query; the node stores the latest."""
        text = str(message)
        text = text and storable(text, MAX_PROGRESS_MESSAGE, self.masker)
        self.reported = (_number(done), None if total is None else _number(total), text)

    @property
    def progress_json(self) -> str | None:
        if not self.reported:
            return None
        done, total, message = self.reported
        return serialization.dumps({"done": done, "total": total, "message": message})

    def forbid_repeat(self) -> bool:
        """From here on, treat the job as if its `max_attempts` were 1.

        False if the job has been cancelled or lost, in which case the handler should return.
        It is refused in a transaction, and in a batch handler.
        """
        only = "AND claim = ? AND cancelled_at IS NULL"
        if self.cancelled:
            return False
        if not database().update([self.id], only, self.claim.token, attempt=1, max_attempts=1):
            return False
        self.claim.attempt = self.claim.max_attempts = 1
        return True

    def upstream(self) -> list[after.Upstream]:
        """The id, state and result of each job in `after`, in that order."""
        return after.upstream(database(), self.claim)

    async def aupstream(self) -> list[after.Upstream]:
        """As `upstream`, for async code."""
        return await sync_to_async(self.upstream)()


def _number(value: float) -> float:
    """A plain int or float, since the node that stores it could not tell the handler of a fault."""
    try:
        if math.isfinite(value):
            return value if type(value) is int else float(value)
    except (TypeError, OverflowError):
        pass
    raise InvalidJob(f"progress takes finite numbers, not {value!r:.50}.")
