"""Running due jobs in the caller's own thread and transaction, for tests."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import Context, ContextVar
from datetime import timedelta
from typing import Any

from asgiref.sync import async_to_sync

from django_moul import validation
from django_moul.core import due, transitions
from django_moul.core.outcomes import Ending, Outcome, for_each_job, members
from django_moul.core.record import record_outcomes
from django_moul.db import Database, database
from django_moul.engine import simulation
from django_moul.engine.attempt import job_logging, subprocesses
from django_moul.engine.attempt.attempt import Attempt, Surroundings
from django_moul.engine.attempt.batch import BatchAttempt
from django_moul.engine.attempt.executor import aexecute, execute
from django_moul.engine.cycle import Cycle
from django_moul.engine.node.known_workers import NotLookedFor
from django_moul.exceptions import Discard
from django_moul.flows import holding
from django_moul.flows.storing import transaction_depths
from django_moul.jobs import registry
from django_moul.jobs.worker import Worker
from django_moul.models import Dependency
from django_moul.options import Duration
from django_moul.rules import batches
from django_moul.schedules import ticks

NODE = "drain"

_running = ContextVar["_Attempt | None"]("django_moul.drained_attempt", default=None)


class _Workers(dict[str, Worker[..., Any] | None]):
    def __missing__(self, name: str) -> Worker[..., Any]:
        if name not in registry.workers:
            raise NotLookedFor(name)
        return registry.workers[name]


class _Attempt(Attempt):
    """Remembers its error, for `drain` to raise."""

    last_error: BaseException | None = None
    set_going: list[str]  # The jobs that its handler has enqueued or woken, in eager mode.

    def layers(self) -> list[Callable[[Any], Any]]:
        return [*super().layers(), simulation.outside_transaction]

    def report(self, outcome: Outcome) -> Outcome:
        self.last_error = self.error
        return super().report(outcome)


class _BatchAttempt(_Attempt, BatchAttempt):
    pass


def drain(*, queues: Collection[str] = (), raise_errors: bool = True, advance: Duration = 0) -> int:
    """Run due jobs, and those they enqueue, and count the attempts.

    A failure is recorded as a node would record it, and then raised. `advance` lets that much time
    pass, from one deadline to the next.
    """
    if _running.get():  # A handler has called this, and the outer call will reach its jobs.
        return 0
    db = _database()
    served = [queues] if isinstance(queues, str) else queues
    given = validation.clean({"advance": advance}, {"advance": validation.duration}, "option")
    total = timedelta(seconds=given.get("advance", 0))
    passed = timedelta()
    count = 0
    holding.look_again(db, transitions.now())  # A test may have changed their code.
    try:
        while True:
            until_tick = _tick(db, passed)
            for attempt, outcome in _run_due(db, served):
                count += len(members([attempt.claim]))
                if raise_errors:
                    _raise_error(attempt, outcome)
            if passed >= total:
                return count
            passed += simulation.skip_to_next_deadline(db, min(total - passed, until_tick))
    finally:
        if passed:
            simulation.bring_schedules_nearer(passed.total_seconds())


def run_eagerly(ids: Iterable[str]) -> None:
    """Run due jobs, but raise only the errors of these, and of those that they set going."""
    if outer := _running.get():
        outer.set_going += ids
        return
    own = set(ids)
    db = _database()
    _tick(db, timedelta())
    for attempt, outcome in _run_due(db, ()):
        for part in for_each_job([outcome]):
            if part.claim.id in own:
                _raise_error(attempt, part)
                own.update(attempt.set_going, _children_and_dependants(part.claim.id))


def _children_and_dependants(job_id: str) -> list[str]:
    children = Dependency.objects.filter(job_id=job_id, step__isnull=False)
    dependants = Dependency.objects.filter(upstream_id=job_id)
    return [
        *children.values_list("upstream_id", flat=True),
        *dependants.values_list("job_id", flat=True),
    ]


def _database() -> Database:
    db = database()
    db.clock = time.time  # type: ignore[method-assign]  # Rates follow a frozen clock too.
    return db


def _tick(db: Database, passed: timedelta) -> timedelta:
    """Fire the stored schedules that are due, and say how long it is until the next.

    Declared ones do not fire: they would add jobs to every test that lets time pass.
    """
    due.bring_back_rechecks(db)
    now = time.time() + passed.total_seconds()
    reading = ticks.Reading(now, horizon=now + due.CLOCK_TOLERANCE_SECONDS)
    seconds = 0.0
    while not seconds:
        seconds = ticks.advance(db, reading, {}, {})
    return timedelta(seconds=min(seconds, validation.LONGEST), microseconds=1)


def _run_due(db: Database, served: Collection[str]) -> Iterator[tuple[_Attempt, Outcome]]:
    """Yield each attempt once its outcome is recorded."""
    workers = _Workers()
    cycle = Cycle(NODE, workers, served)
    ending_waits = batches.end_waits(db, served)
    while attempt := _claim_next(db, cycle, workers) or _claim_partial_batch(
        db, cycle, workers, ending_waits
    ):
        with job_logging.marking():
            outcome = Context().run(_run, attempt)
        with db.transaction():
            record_outcomes(db, [outcome])
            if outcome.claim.reports_start:
                cycle.note_started(db, [outcome.claim], by=db.clock())
        yield attempt, outcome


def _raise_error(attempt: _Attempt, outcome: Outcome) -> None:
    error = attempt.last_error
    has_failed = outcome.failure and outcome.ending is not Ending.COMPLETED
    if has_failed and error is not None and not isinstance(error, Discard):
        raise error


def _run(attempt: _Attempt) -> Outcome:
    _running.set(attempt)
    attempt.set_going = []
    attempt.outer_depths = transaction_depths()
    return async_to_sync(_arun)(attempt) if attempt.is_async else execute(attempt)


async def _arun(attempt: Attempt) -> Outcome:
    subprocesses.track(asyncio.get_running_loop())
    return await aexecute(attempt)


def _claim_partial_batch(
    db: Database, cycle: Cycle, workers: _Workers, ending_waits: Iterator[None]
) -> _Attempt | None:
    """Nothing else is left to run, so no more jobs could join a batch that is filling."""
    for _ in ending_waits:
        if attempt := _claim_next(db, cycle, workers, flush=True):
            return attempt
    return None


def _claim_next(
    db: Database, cycle: Cycle, workers: _Workers, flush: bool = False
) -> _Attempt | None:
    """Go round until one job is claimed, or there is nothing to do."""
    while True:
        cycle.ready.clear()  # So that the order of jobs depends on nothing but what is stored.
        cycle.poll(db)
        if not (cycle.is_due or cycle.ready):
            return None
        cycle.prepare()
        try:
            with cycle.transaction(db):
                if cycle.is_due:
                    cycle.release_due(db)
                    continue  # What has just been released may release more, of a higher priority.
                for queue in list(cycle.ready):
                    for job in cycle.claim(db, queue, 1, flush=flush).jobs:
                        kind = _Attempt if job.batched_with is None else _BatchAttempt
                        return kind(job, workers[job.worker], Surroundings())
        except NotLookedFor as missing:
            (name,) = missing.args
            workers[name] = registry.find(name)
        else:
            if not (cycle.is_due or cycle.ready or cycle.was_put_off):
                return None
