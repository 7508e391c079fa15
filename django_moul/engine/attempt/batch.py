"""One call of a batch handler, which the rest of the engine treats as a single attempt.

Its claim is that of the batch's first job, and its outcome stands for every job: either all end
alike, or the outcome has `parts`. `core.outcomes.for_each_job` takes them apart for recording.
"""

from functools import partial
from typing import Any, NoReturn

from msgspec.structs import replace

from django_moul.core.outcomes import Claim, Ending, Outcome, members
from django_moul.engine.attempt.attempt import Attempt, Call, Surroundings
from django_moul.engine.attempt.rows import loading_first
from django_moul.exceptions import CannotRun, Discard, InvalidJob, Requeue
from django_moul.jobs.arguments import POSITIONAL
from django_moul.jobs.batching import BatchItem
from django_moul.jobs.model_arguments import Rows
from django_moul.jobs.worker import Worker
from django_moul.masking import Masker


def attempt_at(
    claim: Claim, handler: Worker[..., Any] | None, surroundings: Surroundings
) -> Attempt:
    kind = Attempt if claim.batched_with is None else BatchAttempt
    return kind(claim, handler, surroundings)


class BatchAttempt(Attempt):
    def __init__(
        self, claim: Claim, handler: Worker[..., Any] | None, surroundings: Surroundings
    ) -> None:
        super().__init__(claim, handler, surroundings)
        assert handler and handler.batching
        self._worker = handler
        self._batching = handler.batching
        self.is_async = handler.batching.is_async
        self._given: list[Claim] = []  # The jobs that the handler is given.
        self._unfit: list[Outcome] = []  # The outcomes of those that it cannot be given.
        self._failures: list[tuple[Attempt, Outcome]] = []  # Of single jobs, to be reported.

    def bind(self) -> Call:
        if self.is_async and self._worker.atomic:
            raise CannotRun(f"{self.worker} is atomic, which needs a sync batch handler.")
        arguments = self._worker.arguments
        items = []
        for job in members([self.claim]):
            try:
                named = arguments.defaults | arguments.decode(job.args)
            except Exception as error:  # A dataclass's own checks may raise anything.
                single = _Member(job, self)
                self._unfit.append(self._note(single, single.unfit(CannotRun(str(error)))))
            else:
                named.pop(POSITIONAL, None)
                items.append(BatchItem(job.id, named, job.attempt))
                self._given.append(job)
        if not arguments.models:
            return self._with_items(items)
        return loading_first(
            self._worker,
            [item.args for item in items],
            lambda rows: self._with_items(self._loaded(items, rows))(),
            attempt=self.attempt,
            is_async=self.is_async,
        )

    def _loaded(self, items: list[BatchItem], rows: Rows) -> list[BatchItem]:
        """The items with their rows. A job whose row is missing is discarded, and no other."""
        loaded = []
        for job, item in zip(list(self._given), items, strict=True):
            try:
                loaded.append(replace(item, args=rows.put_into(item.args)))
            except Discard as missing:
                single = _Member(job, self)
                self._unfit.append(self._note(single, single.failed(missing)))
                self._given.remove(job)
        return loaded

    def _with_items(self, items: list[BatchItem]) -> Call:
        if not items:
            return _do_nothing_async if self.is_async else lambda: None
        # A tuple, since results are matched by position and the handler must not reorder them.
        return partial(self._batching.function, tuple(items))

    def upstream(self) -> NoReturn:
        self._refuse("upstream()")

    def stream(self, chunk: object) -> NoReturn:
        self._refuse("stream()")

    def forbid_repeat(self) -> NoReturn:
        self._refuse("forbid_repeat()")

    def _requeued(self, requeue: Requeue) -> NoReturn:
        self._refuse("Requeue")

    @property
    def replay(self) -> NoReturn:
        self._refuse("A step or a wait")

    def _refuse(self, what: str) -> NoReturn:
        message = f"{what} belongs to one job, so the batch handler of {self.worker} cannot use it."
        raise InvalidJob(message, "step")

    # Endings

    def returned(self, value: object) -> Outcome:
        if self.cancelled or (value is None and not self._unfit):
            return super().returned(None)
        values = [None] * len(self._given) if value is None else value
        if not isinstance(values, list | tuple) or len(values) != len(self._given):
            return self.failed(self._bad_return(values))
        parts = [self._part(*pair) for pair in zip(self._given, values, strict=True)]
        setbacks = [part for part in parts if part.ending is not Ending.COMPLETED]
        if setbacks and self._worker.atomic:
            # Everything is rolled back, so the other jobs must run again, at no cost to them.
            completed = [part for part in parts if part.ending is Ending.COMPLETED]
            parts = setbacks + [Outcome(part.claim, Ending.INTERRUPTED) for part in completed]
        whole = self._outcome(setbacks[0].ending if setbacks else Ending.COMPLETED)
        whole.parts = parts + self._unfit
        if self._failures:  # The executor has `report` called only for an outcome with a failure.
            retried = [each for each in self._failures if each[1].ending is Ending.FAILED]
            single, first = (retried or self._failures)[0]  # It is what drain() raises.
            self.error = single.error
            whole.failure = first.failure
        return whole

    def failed(self, error: BaseException, trace: str | None = None) -> Outcome:
        """Nobody knows which job was at fault, so none is discarded: each will be tried alone."""
        self._failures.clear()
        return replace(super().failed(error, trace), ending=Ending.FAILED)

    def _part(self, job: Claim, value: object) -> Outcome:
        single = _Member(job, self)
        if isinstance(value, type) and issubclass(value, BaseException):
            value = value()  # As `raise` would. As a result, it would complete the job.
        if isinstance(value, BaseException):
            return self._note(single, single.raised(value))
        return self._note(single, single.returned(value))

    def _note(self, single: Attempt, outcome: Outcome) -> Outcome:
        if outcome.failure:
            self._failures.append((single, outcome))
        return outcome

    def _bad_return(self, value: object) -> InvalidJob:
        got = f"a value of type {type(value).__name__}"
        if isinstance(value, list | tuple):
            got = f"{len(value)} values"
        return InvalidJob(
            f"The batch handler of {self.worker} returned {got} for {len(self._given)} jobs. "
            "Return None, or a list with a result or an exception for each job."
        )

    # These run the project's code.

    def announce(self) -> None:
        for job in self._given:
            _Member(job, self).announce()

    def report(self, outcome: Outcome) -> Outcome:
        if outcome.parts is None:
            return super().report(outcome)
        for single, part in self._failures:
            single.report(part)
        return outcome

    def failed_jobs(self) -> list[Attempt]:
        singles = [single for single, _ in self._failures]
        is_in_parts = any(single.error is self.error for single in singles)
        return singles if is_in_parts else super().failed_jobs()

    def close(self, outcome: Outcome) -> Outcome:
        self._failures.clear()
        return super().close(outcome)


class _Member(Attempt):
    """An attempt of one job of a batch, so that its ending follows the same rules as any other."""

    def __init__(self, job: Claim, batch: BatchAttempt) -> None:
        super().__init__(replace(job, batched_with=None), batch.handler, batch.surroundings)
        self._batch = batch
        self.started = batch.started
        self.waited = batch.waited

    @property
    def masker(self) -> Masker:
        """The handler saw every job of the batch, so this one's error may quote any of them."""
        return self._batch.masker


async def _do_nothing_async() -> None:
    pass
