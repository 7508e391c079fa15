"""Releasing the jobs of a node that is gone, on the rescuer's thread."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from django_moul import notify, reporting
from django_moul.engine import callbacks
from django_moul.engine.ledger import WHOLE_BATCH, Entry, Stage
from django_moul.engine.supervisor import lease_files
from django_moul.exceptions import WorkerDied
from django_moul.jobs import layers, registry
from django_moul.jobs.worker import default_backoff
from django_moul.store import nodes
from django_moul.store.databases import Database
from django_moul.store.failures import Failure
from django_moul.store.outcomes import Claim, Ending, Outcome, for_each_job
from django_moul.store.refusals import record_separately
from django_moul.store.totals import Totals

logger = logging.getLogger("django_moul")
jobs_logger = logging.getLogger("django_moul.jobs")

MAX_NAMED = 20  # Jobs that the log line about a death names.


@dataclass(frozen=True, kw_only=True)
class Remains:
    """What is known of a node that is gone."""

    death: str | None  # How it died. None means that it was stopped, through no fault of its jobs.
    ledger: Mapping[tuple[str, int], Entry] | None = None  # None unless we were its supervisor.
    outcomes: Sequence[Outcome] = ()  # Those that it saved because it could not record them.


def release_jobs_of(db: Database, node: str, remains: Remains) -> bool:
    """Record an outcome for each job that the node held. False if some must be tried again."""
    reporters = layers.hooks("report_lost")
    claims = nodes.claims(db, node)
    running = [job for job in claims if _was_running(job, remains)]
    # This may import a worker and call its backoff, so it is done with no lock held.
    outcomes = _outcomes(claims, remains, running)
    with db.transaction():
        is_news = remains.death and nodes.note_death(db, node, remains.death, len(claims), running)
        nodes.remove(db, node)
    if is_news:
        workers = {job.worker for job in running}
        suspect = workers.pop() if len(workers) == 1 else None
        reporting.about(suspect, partial(_log_death, node, remains, running))
    left = record_separately(db, outcomes)
    totals = Totals()
    totals.add([outcome for outcome in outcomes if outcome not in left])
    with db.transaction():
        totals.save(db)
    lease_files.remove_files_of(notify.folder(db.connection), node)
    for outcome in outcomes:
        if outcome.failure and outcome.ending is Ending.CRASHED and outcome not in left:
            error = WorkerDied(outcome.failure.message)
            for report in reporters:
                callbacks.signal_thread.call_soon(partial(report, outcome.claim, error))
    return not left


def _entry(job: Claim, ledger: Mapping[tuple[str, int], Entry]) -> Entry | None:
    return ledger.get((job.id, job.token)) or ledger.get((WHOLE_BATCH, job.token))


def _was_running(job: Claim, remains: Remains) -> bool:
    """Without a ledger, any job may have been."""
    if remains.ledger is None:
        return True
    entry = _entry(job, remains.ledger)
    return entry is not None and entry.stage is Stage.RUNNING


def _outcomes(claims: list[Claim], remains: Remains, running: list[Claim]) -> list[Outcome]:
    left_behind = for_each_job(list(remains.outcomes))
    saved = {(outcome.claim.id, outcome.claim.token): outcome for outcome in left_behind}
    is_one_running = len(running) == 1
    return [
        saved.get((job.id, job.token)) or _deduce(job, remains, is_one_running) for job in claims
    ]


def _deduce(job: Claim, remains: Remains, is_one_running: bool) -> Outcome:
    """The outcome of a job that the node said nothing about."""
    if remains.ledger is None:
        return _crashed(job, f"{remains.death}")
    entry = _entry(job, remains.ledger)
    if entry is None:
        return Outcome(job, Ending.UNSTARTED)
    if entry.stage is Stage.COMPLETED:
        return Outcome(job, Ending.COMPLETED, result=entry.result)
    if remains.death is None:
        return Outcome(job, Ending.INTERRUPTED)
    if entry.stage is Stage.ENDED:
        return _crashed(job, f"{remains.death}, before this job's outcome was recorded")
    if is_one_running:
        detail = "This job was the only one running, so it is the likely cause."
    else:
        detail = "Other jobs were running too. Each will next run alone, to find the cause."
    return _crashed(job, f"{remains.death}. {detail}", is_suspect=True)


def _crashed(job: Claim, detail: str, *, is_suspect: bool = False) -> Outcome:
    worker = registry.find(job.worker)
    delay = worker.backoff(job.attempt) if worker else default_backoff(job.attempt)
    failure = Failure.of(WorkerDied(f"the worker died\n{detail}"))
    return Outcome(job, Ending.CRASHED, failure=failure, delay=delay, is_suspect=is_suspect)


def _log_death(node: str, remains: Remains, running: list[Claim]) -> None:
    names = ", ".join(f"{job.worker} {job.id}" for job in running[:MAX_NAMED])
    if len(running) > MAX_NAMED:
        names += f" and {len(running) - MAX_NAMED} more"
    if not running:
        detail = "No job was running."
    elif remains.ledger is None:
        detail = f"It held {names}."
    elif len(running) == 1:
        detail = f"The likely cause is the only job that was running, {names}."
    else:
        detail = f"These jobs were running, and will each next run alone: {names}."
    # Middleware reports each job that was running, and so it ignores the jobs' logger.
    log = jobs_logger if running else logger
    log.error("Node %s died (%s). %s", node, remains.death, detail, extra={"never_merge": True})
