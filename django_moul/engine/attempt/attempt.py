"""One run of a job, from its claim to its outcome.

The methods that turn an ending into an outcome are safe on an event loop. `announce` and `report`
run the project's receivers, log handlers and backoff function, so they need a thread.
"""

import asyncio
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from asgiref.sync import sync_to_async
from msgspec.structs import replace

from django_moul import runtime, serialization, signals, validation
from django_moul.core import callbacks
from django_moul.core.failures import Failure, from_the_handler
from django_moul.core.outcomes import Claim, Ending, Outcome, is_final
from django_moul.engine.attempt.job_logging import LogBuffer, log_failure
from django_moul.engine.attempt.rows import loading_first
from django_moul.engine.shared import Ledger
from django_moul.exceptions import CannotRun, Discard, InvalidJob, Requeue, Retry, Snooze
from django_moul.flows.failures import leaves
from django_moul.flows.running_job import RunningJob
from django_moul.flows.step_writer import StepWriter
from django_moul.flows.storing import transaction_depths
from django_moul.jobs import layers
from django_moul.jobs.insert import Prepared
from django_moul.jobs.worker import Worker, default_backoff
from django_moul.models import Job, alias

Call = Callable[[], Any]  # A handler with its arguments bound.

CLEANUP = 2  # Seconds that a cancelled async handler has before every await is cancelled.
STUCK_AFTER = 3  # Seconds that any handler has to stop before its process is replaced.


class Surroundings(NamedTuple):
    """What a node gives to each of its attempts."""

    # What goes between the project's middleware, if there is any, and the handler.
    innermost: Sequence[Callable[[Any], Any]] = ()
    step_writer: StepWriter | None = None
    ledger: Ledger | None = None


class Attempt(RunningJob):
    claimed_at = 0.0  # This and the next are by time.monotonic().
    started = 0.0  # It is 0 until the handler starts.
    waited = 0.0  # Seconds from when the job was due until it started.
    outcome: Outcome | None = None
    task: runtime.Task[None] | None = None
    thread = 0
    cell = 0  # Where the node's ledger has it.
    subprocesses: tuple[asyncio.SubprocessTransport, ...] = ()
    log: LogBuffer | None = None  # Made when there is a first line to keep.
    is_committing = False
    has_chosen_delay = False  # It failed by raising Retry.
    is_forked = False  # True only in a child process that the handler made.
    exception: BaseException | None = None  # What the handler raised, even if it is no failure.
    error: BaseException | None = None  # What the attempt failed with, even if nothing raised it.
    stack = ""  # Where the handler was when it timed out.

    def __init__(
        self, claim: Claim, handler: Worker[..., Any] | None, surroundings: Surroundings
    ) -> None:
        self.claim = claim
        self.surroundings = surroundings
        self.step_writer = surroundings.step_writer
        self.handler = handler
        self.is_async = handler is not None and handler.is_async

    def layers(self) -> list[Callable[[Any], Any]]:
        """The middleware to run the handler in, outermost first."""
        wrappers = layers.in_force()
        return [*wrappers, *self.surroundings.innermost] if wrappers else wrappers

    def bind(self) -> Call:
        """The handler with the job's arguments. Raises if they no longer fit it."""
        assert self.handler
        arguments = self.handler.arguments
        named = arguments.decode(self.claim.args)
        if not arguments.models:
            return self._with_arguments(named)
        self.takes_models = not arguments.models.keys().isdisjoint(named)
        return loading_first(
            self.handler,
            [named],
            lambda rows: self._with_arguments(rows.put_into(named))(),
            attempt=self.attempt,
            is_async=self.is_async,
        )

    def _with_arguments(self, named: dict[str, Any]) -> Call:
        assert self.handler
        arguments = self.handler.arguments
        if arguments.by_name:
            return partial(self.handler.function, **named)
        return partial(self.handler.function, *arguments.take_positional(named), **named)

    def begin(self) -> None:
        self.started = time.monotonic()
        self.waited = time.time() - self.claim.due
        self.thread = threading.get_ident()
        if self.claim.timeout:
            self.deadline = self.started + self.claim.timeout

    def forbid_repeat(self) -> bool:
        if transaction_depths().get(alias(), 0) > self.outer_depths.get(alias(), 0):
            raise InvalidJob("forbid_repeat() is refused in a transaction, which could undo it.")
        is_ours = super().forbid_repeat()
        if self.surroundings.ledger:  # It tells the supervisor which jobs a stop must wait for.
            self.surroundings.ledger.note_start(self.cell, self.claim)
        return is_ours

    @property
    def is_stuck(self) -> bool:
        return time.monotonic() > min(self.deadline, self.interrupted_at) + STUCK_AFTER

    # Each way to end gives the outcome, which the dispatcher will record.

    def returned(self, value: object) -> Outcome:
        if self.cancelled or self.suspension:
            return self.stopped()
        if value is None:
            return self._outcome(Ending.COMPLETED)
        try:
            return self._outcome(Ending.COMPLETED, result=serialization.lenient(value))
        except Exception as error:
            self.error = InvalidJob(f"The job completed, but its result {error}.")
            return self._outcome(Ending.COMPLETED, failure=self._failure(self.error))

    def raised(self, error: BaseException) -> Outcome:
        self.exception = error
        if self.suspension:
            return self.stopped()
        if self.cancelled:
            return self.stopped(self._failure(error.__context__ or error).traceback)
        # Among the exceptions of a group, such as a TaskGroup's, the gravest decides.
        parts = leaves(error)
        retries = [part for part in parts if isinstance(part, Retry)]
        snoozes = [part for part in parts if isinstance(part, Snooze)]
        has_real_error = len(retries) + len(snoozes) < len(parts)
        if discard := next((part for part in parts if isinstance(part, Discard)), None):
            return self._discarded(discard, error)
        if not self._may_retry(error) or (has_real_error and not retries):
            return self.failed(error)
        try:
            if requeue := next((part for part in parts if isinstance(part, Requeue)), None):
                return self._requeued(requeue)
            if not retries:
                return self._outcome(Ending.SNOOZED, delay=max(map(_delay_of, snoozes)))
            retry = max(retries, key=_delay_of)
        except InvalidJob as refusal:
            return self.failed(refusal.with_traceback(error.__traceback__))
        # The handler has asked for this retry, so `backoff` has no say.
        self.error = error if has_real_error else _cause_of(retry)
        self.has_chosen_delay = True
        return self._outcome(
            Ending.FAILED, failure=self._failure(self.error), delay=_delay_of(retry)
        )

    def _requeued(self, requeue: Requeue) -> Outcome:
        assert self.handler
        job = requeue.prepared
        if type(job) is not Prepared or job.template.worker != self.handler.name:
            raise InvalidJob(f"Requeue takes what prepare() of {self.worker} returns.")
        if self.is_flow and self.replay.position and job.args != self.claim.args:
            raise InvalidJob(
                "Requeue would keep this job's steps under new arguments; use restart()."
            )
        outcome = self._outcome(Ending.SNOOZED)
        outcome.changes = job.as_requeued()
        if requeue.__cause__:
            outcome.changes |= {"state": "retryable", "failure": self._failure(requeue.__cause__)}
        return outcome

    def _discarded(self, discard: Discard, raised: BaseException) -> Outcome:
        outcome = self.failed(discard)
        if raised is not discard:  # The group's traceback also shows its other errors.
            outcome.failure = replace(
                self._failure(discard), traceback=self._failure(raised).traceback
            )
        return outcome

    def _may_retry(self, error: BaseException) -> bool:
        """Whether a retry could help, and `retry_on` covers this error or all in this group."""
        assert self.handler
        if self.is_beyond_retry(error):
            return False
        retry_on = self.handler.option("retry_on")
        if retry_on is None or isinstance(error, (*retry_on, Retry, Snooze)):
            return True
        return isinstance(error, BaseExceptionGroup) and all(map(self._may_retry, error.exceptions))

    def stopped(self, trace: str = "") -> Outcome:
        """The handler was suspended or told to stop, so whatever it did next counts for nothing."""
        if self.suspension:
            outcome = self._outcome(Ending.SUSPENDED)
            outcome.suspension = self.suspension
            return outcome
        if self.deadline < self.interrupted_at and not self.saw_cancel:
            return self.failed(TimeoutError(f"Timed out after {self.claim.timeout:g} s."), trace)
        return self._outcome(Ending.INTERRUPTED)

    def failed(self, error: BaseException, trace: str | None = None) -> Outcome:
        """`trace` is given for a timeout, which is retried whatever `retry_on` says."""
        self.error = error
        self.stack = trace or ""
        self.has_chosen_delay = False
        is_excluded = trace is None and not self._may_retry(error)
        ending = Ending.DISCARDED if is_excluded or isinstance(error, Discard) else Ending.FAILED
        return self._outcome(ending, failure=self._failure(error, trace))

    def unfit(self, error: CannotRun) -> Outcome:
        """This node cannot run the job, perhaps because a deploy is under way."""
        self.error = error
        signature = self.handler.arguments.checksum if self.handler else None
        return Outcome(
            self.claim, Ending.UNFIT, failure=self._failure(error, ""), signature=signature
        )

    def abandoned(self) -> Outcome:
        """The process is about to end, whatever the handler is doing. This needs a thread."""
        if not self.started:
            return Outcome(self.claim, Ending.UNSTARTED)
        if self.outcome:
            return self.outcome
        frame = None if self.is_async else sys._current_frames().get(self.thread)
        lines = from_the_handler(traceback.extract_stack(frame)).format() if frame else []
        return self.report_late(self.stopped("".join(lines)))

    def final_failure(self, error: BaseException) -> Failure | None:
        """What the job will be discarded with if its handler raises this, or None if it won't."""
        if self.cancelled:
            return None
        outcome = self.raised(error)
        self.forget_errors()
        if is_final(outcome.ending, self.attempt, self.max_attempts):
            return outcome.failure
        return None

    def failed_jobs(self) -> "list[Attempt]":
        """An attempt, with its `error`, for each job that has failed by itself or for them all."""
        return [] if self.error is None else [self]

    def close(self, outcome: Outcome) -> Outcome:
        """The last step, once the handler and the middleware have ended."""
        if self.log:
            outcome.log = self.log.unsaved()
        self.forget_errors()
        return outcome

    def forget_errors(self) -> None:
        """Let go of the handler's frames, which the exceptions' tracebacks keep alive."""
        self.exception = None
        self.error = None

    def _failure(self, error: BaseException, trace: str | None = None) -> Failure:
        return Failure.of(error, trace, self.masker)

    def _outcome(
        self,
        ending: Ending,
        result: str | None = None,
        failure: Failure | None = None,
        delay: float = 0,
    ) -> Outcome:
        progress = self.progress_json if self.reported else None
        ran = time.monotonic() - self.started
        return Outcome(self.claim, ending, result, failure, delay, progress, self.waited, ran)

    # These run the project's code. Nothing that it raises may change how the job ends.

    def announce(self) -> None:
        with self.contained("sending job_started"):
            signals.job_started.send_robust(Job, job=self)

    def report(self, outcome: Outcome) -> Outcome:
        """Log the outcome's failure, if it has one, and choose the delay before a retry."""
        if not outcome.failure:
            return outcome
        log = partial(log_failure, self, outcome.ending, outcome.failure)
        with self.contained("logging", outcome.failure.line):
            callbacks.about(self.worker, log)
        if outcome.ending is Ending.FAILED and not self.has_chosen_delay:
            assert self.handler
            outcome.delay = default_backoff(self.attempt)
            with self.contained("choosing its backoff"):
                outcome.delay = self.handler.backoff(self.attempt)
        return outcome

    def report_late(self, outcome: Outcome) -> Outcome:
        """Report and close an outcome that was decided outside the executor."""
        self.report(outcome)
        if self.error is not None:
            with self.contained("telling middleware of its failure"):
                for report in layers.hooks("report_lost"):
                    report(self.claim, self.error, self.stack)
        return self.close(outcome)

    async def areport(self, outcome: Outcome) -> Outcome:
        if not outcome.failure:
            return outcome
        # A job that has timed out is being cancelled, and its failure must still be reported.
        return await runtime.protect_from_cancel(partial(sync_to_async(self.report), outcome))

    @contextmanager
    def contained(self, activity: str, subject: str = "") -> Iterator[None]:
        """Print an error in place of raising it. It is not logged, as logging may be its cause."""
        try:
            yield
        except BaseException:
            doing = f"{activity} {subject!r}" if subject else activity
            with suppress(Exception):
                heading = f"{self.worker} {self.id} met an error while {doing}:"
                print(heading, traceback.format_exc(), sep="\n", file=sys.stderr)


def _delay_of(request: Retry | Snooze) -> float:
    try:
        return validation.duration(request.after if isinstance(request, Retry) else request.seconds)
    except ValueError as why:
        name = "Retry's after" if isinstance(request, Retry) else "Snooze"
        raise InvalidJob(f"{name} {why}.") from None


def _cause_of(retry: Retry) -> BaseException:
    context = None if retry.__suppress_context__ else retry.__context__
    return retry.__cause__ or context or retry
