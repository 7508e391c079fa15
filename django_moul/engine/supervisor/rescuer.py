"""Releasing the jobs of nodes that are gone. Every supervisor does this; none is a leader.

A supervisor sees its own nodes exit. Another's node is gone when nobody holds its FIFO, or when its
lease has lapsed. Taking the jobs of a live node would run them twice, so a lapsed lease is believed
only if its owner had the chance to renew. All of this runs on the rescuer's thread.
"""

import logging
import time
from collections.abc import Container, Mapping
from functools import partial
from typing import NamedTuple

from django_moul.core import callbacks, nodes
from django_moul.core.failures import Failure
from django_moul.core.outcomes import Claim, Ending, Outcome, for_each_job
from django_moul.core.refusals import record_separately
from django_moul.core.totals import Totals
from django_moul.db import Database, notify
from django_moul.db.notify import fifo
from django_moul.engine.shared import WHOLE_BATCH, Entry, Stage
from django_moul.engine.supervisor.leases import Heartbeat, file_lease_ends, remove_files_of
from django_moul.engine.supervisor.process import ExitReport
from django_moul.exceptions import WorkerDied
from django_moul.jobs import layers, registry
from django_moul.jobs.worker import default_backoff
from django_moul.timing import for_lease, timing

logger = logging.getLogger("django_moul")
jobs_logger = logging.getLogger("django_moul.jobs")

MAX_NAMED = 20  # Jobs that the log line about a death names.


class _KnownLease(NamedTuple):
    lease: nodes.Lease
    file_ends: float
    lapses_at: float  # By time.monotonic(), so that setting the clock ends no lease.


class Rescuer:
    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._known: dict[str, _KnownLease] = {}
        self.is_in_doubt = False  # A lease seems to have lapsed, but we cannot believe it yet.

    def sweep(self, db: Database, ours: Container[str]) -> float:
        """Release the jobs of dead nodes, and return the seconds until there may be more."""
        folder = notify.folder(db.connection)
        leases = {node: lease for node, lease in nodes.leases(db).items() if node not in ours}
        # Another site's nodes may share the folder, if its tables are in another schema.
        for node in leases.keys() & fifo.dead_nodes(folder):
            release_jobs_of(db, node, ExitReport(death="its process is gone"))
            del leases[node]
        fifo.remove_abandoned(folder)
        self._note(db, leases)
        waits = [timing().renew_every]
        for node, seen in self._known.items():
            wait = max(seen.lapses_at, self._heartbeat.judge_from) - time.monotonic()
            if wait > 0:
                waits.append(wait)
            elif not self._heartbeat.is_cut_off and nodes.revoke(db, node, seen.lease):
                release_jobs_of(db, node, ExitReport(death="its lease lapsed"))
        return min(waits)

    def _note(self, db: Database, leases: dict[str, nodes.Lease]) -> None:
        """Work out when each lease lapses, the first time that we see it after a renewal."""
        clock = db.clock()
        known = {}
        for node, lease in leases.items():
            file_ends = file_lease_ends(notify.folder(db.connection), node)
            seen = self._known.get(node)
            if not seen or (seen.lease, seen.file_ends) != (lease, file_ends):
                left = max(lease.ends - clock, file_ends - time.time())
                seen = _KnownLease(lease, file_ends, time.monotonic() + _plausible(left, lease))
            known[node] = seen
        self._known = known
        self.is_in_doubt = any(lease.ends <= clock for lease in leases.values())


def _plausible(seconds_left: float, lease: nodes.Lease) -> float:
    """If the clock was set since the renewal, the time that seems to be left can be anything."""
    at_least = 1.5 * for_lease(lease.length or timing().lease).renew_every
    return min(max(seconds_left, at_least), lease.length or float("inf"))


def release_jobs_of(db: Database, node: str, report: ExitReport) -> bool:
    """Record an outcome for each job that the node held. False if some must be tried again."""
    reporters = layers.hooks("report_lost")
    claims = nodes.claims(db, node)
    running = [job for job in claims if _was_running(job, report)]
    # This may import a worker and call its backoff, so it is done with no lock held.
    outcomes = _outcomes(claims, report, running)
    with db.transaction():
        is_news = report.death and nodes.note_death(
            db, node, report.death, len(claims), running, is_witnessed=report.ledger is not None
        )
        nodes.remove(db, node)
    if is_news:
        workers = {job.worker for job in running}
        suspect = workers.pop() if len(workers) == 1 else None
        callbacks.about(suspect, partial(_log_death, node, report, running))
    left = record_separately(db, outcomes)
    totals = Totals()
    totals.add([outcome for outcome in outcomes if outcome not in left])
    with db.transaction():
        totals.save(db)
    remove_files_of(notify.folder(db.connection), node)
    for outcome in outcomes:
        if outcome.failure and outcome.ending is Ending.CRASHED and outcome not in left:
            error = WorkerDied(outcome.failure.message)
            for reporter in reporters:
                callbacks.signal_thread.call_soon(partial(reporter, outcome.claim, error))
    return not left


def _entry(job: Claim, ledger: Mapping[tuple[str, int], Entry]) -> Entry | None:
    return ledger.get((job.id, job.token)) or ledger.get((WHOLE_BATCH, job.token))


def _was_running(job: Claim, report: ExitReport) -> bool:
    """Without a ledger, any job may have been."""
    if report.ledger is None:
        return True
    entry = _entry(job, report.ledger)
    return entry is not None and entry.stage is Stage.RUNNING


def _outcomes(claims: list[Claim], report: ExitReport, running: list[Claim]) -> list[Outcome]:
    left_behind = for_each_job(list(report.outcomes))
    saved = {(outcome.claim.id, outcome.claim.token): outcome for outcome in left_behind}
    is_one_running = len(running) == 1
    return [
        saved.get((job.id, job.token)) or _deduce(job, report, is_one_running) for job in claims
    ]


def _deduce(job: Claim, report: ExitReport, is_one_running: bool) -> Outcome:
    """The outcome of a job that the node said nothing about."""
    if report.ledger is None:
        return _crashed(job, f"{report.death}")
    entry = _entry(job, report.ledger)
    if entry is None:
        return Outcome(job, Ending.UNSTARTED)
    if entry.stage is Stage.COMPLETED:
        return Outcome(job, Ending.COMPLETED, result=entry.result)
    if report.death is None:
        return Outcome(job, Ending.INTERRUPTED)
    if entry.stage is Stage.ENDED:
        return _crashed(job, f"{report.death}, before this job's outcome was recorded")
    if is_one_running:
        detail = "This job was the only one running, so it is the likely cause."
    else:
        detail = "Other jobs were running too. Each will next run alone, to find the cause."
    return _crashed(job, f"{report.death}. {detail}", is_suspect=True)


def _crashed(job: Claim, detail: str, *, is_suspect: bool = False) -> Outcome:
    worker = registry.find(job.worker)
    delay = worker.backoff(job.attempt) if worker else default_backoff(job.attempt)
    failure = Failure.of(WorkerDied(f"the worker died\n{detail}"))
    return Outcome(job, Ending.CRASHED, failure=failure, delay=delay, is_suspect=is_suspect)


def _log_death(node: str, report: ExitReport, running: list[Claim]) -> None:
    names = ", ".join(f"{job.worker} {job.id}" for job in running[:MAX_NAMED])
    if len(running) > MAX_NAMED:
        names += f" and {len(running) - MAX_NAMED} more"
    if not running:
        detail = "No job was running."
    elif report.ledger is None:
        detail = f"It held {names}."
    elif len(running) == 1:
        detail = f"The likely cause is the only job that was running, {names}."
    else:
        detail = f"These jobs were running, and will each next run alone: {names}."
    # Middleware reports each job that was running, and so it ignores the jobs' logger.
    log = jobs_logger if running else logger
    log.error("Node %s died (%s). %s", node, report.death, detail, extra={"never_merge": True})
