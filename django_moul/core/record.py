"""Recording how attempts ended.

A claim writes a random token to its jobs, and an outcome applies only where that token is still
there. So an attempt that has lost its job, as to a lapsed lease, can change nothing.
"""

import logging
from collections import defaultdict
from datetime import datetime, timedelta
from functools import partial

from django_moul import signals
from django_moul.core import callbacks, logs, transitions
from django_moul.core.failures import Failure
from django_moul.core.outcomes import (
    FAILURES,
    Claim,
    Ending,
    Outcome,
    Suspension,
    for_each_job,
    is_final,
    members,
)
from django_moul.core.transitions import Change, Row
from django_moul.db import Database, Sql
from django_moul.exceptions import JobCancelled, JobInterrupted
from django_moul.models import Node

logger = logging.getLogger("django_moul.jobs")

DEPLOY_SECONDS = 3600

_INTERRUPTED = (
    "Interrupted because its node was made to stop at once, or lost its lease. Not retried, "
    "because max_attempts is 1. Give the job more attempts if it is safe to repeat."
)
_NO_ATTEMPT = {"attempt": Sql("attempt - 1")}
# An unfinished job counts as failing while it has a cause. Its errors stay.
_NOT_FAILING = {"cause": None, "raised_in": None}


def record_outcomes(db: Database, outcomes: list[Outcome]) -> None:
    """Record all of these, waiting for any job that is locked. A late outcome changes nothing."""
    outcomes = for_each_job(outcomes)
    if busy := record_unlocked(db, outcomes):
        transitions.lock(db, busy)
        record_unlocked(db, [outcome for outcome in outcomes if outcome.claim.id in busy])


def record_unlocked(db: Database, outcomes: list[Outcome]) -> set[str]:
    """Record the outcomes of the jobs that nobody else has locked, and name the other jobs.

    A node must not wait for one job while it holds another, since an operator may want both.
    """
    outcomes = for_each_job(outcomes)
    now = transitions.now()
    plain: list[Outcome] = []
    others: list[Outcome] = []
    for outcome in outcomes:
        if not outcome.is_recorded:
            (plain if _is_plain(outcome) else others).append(outcome)
    # Most jobs end in one statement. Listeners need to know which rows it changed.
    has_listeners = bool(signals.job_completed.receivers)
    if has_listeners or _complete_plain(db, _lock_unwatched(db, plain), now) < len(plain):
        others += plain
    rows, busy = transitions.lock_free(db, {outcome.claim.id for outcome in others})
    _record_each(db, rows, others, now)
    lines = [(each.claim, each.log) for each in outcomes if each.log and each.claim.id not in busy]
    if lines:
        logs.save(db, lines)
    return busy


def record_progress(db: Database, reports: list[tuple[Claim, str | None]]) -> None:
    locked = transitions.lock(db, [job.id for job, _ in reports], "@skip_locked")
    ours = {(row.id, row.claim) for row in locked}
    progress = {job.id: report for job, report in reports if (job.id, job.token) in ours}
    db.update(progress, progress=progress)


def complete(db: Database, outcome: Outcome) -> bool:
    """Record a completion in the handler's own transaction, unless it is lost or cancelled."""
    if outcome.claim.batched_with is not None:
        is_ours = is_still_ours(db, outcome.claim)
        if is_ours:
            record_outcomes(db, [outcome])
        return is_ours
    now = transitions.now()
    may_be_plain = _is_plain(outcome) and not signals.job_completed.receivers
    if may_be_plain and _complete_plain(db, [outcome], now):
        return True
    rows = _lock_ours(db, outcome.claim)
    _record_each(db, rows, [outcome], now)
    return bool(rows)


def is_still_ours(db: Database, claim: Claim) -> bool:
    """Whether no job of the claim is lost or cancelled. That holds until the transaction ends."""
    return len(_lock_ours(db, claim)) == len(members([claim]))


def _lock_ours(db: Database, claim: Claim) -> list[Row]:
    rows = transitions.lock(db, [job.id for job in members([claim])])
    return [row for row in rows if row.claim == claim.token and not row.cancelled]


def _is_plain(outcome: Outcome) -> bool:
    claim = outcome.claim
    needs_more = outcome.failure or transitions.SIGN_OF_SECRETS in claim.meta
    return outcome.ending is Ending.COMPLETED and not needs_more


def _lock_unwatched(db: Database, outcomes: list[Outcome]) -> list[Outcome]:
    """Narrow these to what `_complete_plain` can take without waiting or mistaking a token."""
    tokens = {outcome.claim.token for outcome in outcomes}
    if not tokens or (db.has_one_writer and len(tokens) == 1):
        return outcomes
    source = "@by_id(moul_job) WHERE id @in_list AND NOT watched @skip_locked"
    held = dict(db.many_rows("id, claim", source, [outcome.claim.id for outcome in outcomes]))
    return [outcome for outcome in outcomes if held.get(outcome.claim.id) == outcome.claim.token]


def _complete_plain(db: Database, outcomes: list[Outcome], now: datetime) -> int:
    """Count the jobs that it completes, which are the unwatched ones with any of these tokens."""
    tokens = {outcome.claim.token for outcome in outcomes}
    transitions.recheck(db, "gate", {each.claim.gate for each in outcomes if each.claim.gate})
    return db.update(
        [outcome.claim.id for outcome in outcomes],
        "AND claim @in_list AND NOT watched",
        list(tokens),
        state="completed",
        completed_at=now,
        claim=None,
        result={outcome.claim.id: outcome.result for outcome in outcomes if outcome.result},
        progress={outcome.claim.id: outcome.progress for outcome in outcomes if outcome.progress},
    )


def _record_each(db: Database, rows: list[Row], outcomes: list[Outcome], now: datetime) -> None:
    by_claim = {(outcome.claim.id, outcome.claim.token): outcome for outcome in outcomes}
    moves = []
    failed = []
    suspensions: dict[type[Suspension], dict[str, Suspension]] = defaultdict(dict)
    for row in rows:
        outcome = None if row.claim is None else by_claim.get((row.id, row.claim))
        if not outcome:
            continue
        change = _next_state(db, row, outcome, now) | {"claim": None}
        if outcome.progress:
            change.setdefault("progress", outcome.progress)  # A wait or a restart may set its own.
        change |= _suspicion(row, outcome)
        moves.append((row, change))
        if outcome.ending in FAILURES and not row.cancelled:
            failed.append(row.id)
        if outcome.suspension and not row.cancelled:
            suspensions[type(outcome.suspension)][row.id] = outcome.suspension
    transitions.move(db, moves, failed)
    for kind, by_job in suspensions.items():
        kind.record(db, by_job)


def _suspicion(row: Row, outcome: Outcome) -> Change:
    """Make a job a suspect in its node's crash, or clear it.

    A suspect is marked as watched too, or the quick way of completing jobs would leave it one.
    """
    if outcome.is_suspect:
        return {"suspect": True, "watched": True}
    if row.watched and outcome.ending in (Ending.COMPLETED, Ending.SNOOZED, Ending.SUSPENDED):
        return {"suspect": None}
    return {}


def _next_state(db: Database, row: Row, outcome: Outcome, now: datetime) -> Change:
    ending = outcome.ending
    failure = outcome.failure
    if row.cancelled:
        return transitions.discard(JobCancelled("Cancelled."), now)
    if ending is Ending.COMPLETED:
        noted = {"failure": failure} if failure else {}
        return {"state": "completed", "completed_at": now, "result": outcome.result} | noted
    if ending is Ending.UNSTARTED:
        unmarked = {"attempted_at": None, "attempted_by": None} if outcome.claim.is_new else {}
        return {"state": "available"} | _NO_ATTEMPT | unmarked
    if outcome.suspension:
        return _NO_ATTEMPT | _NOT_FAILING | outcome.suspension.put_aside(now)
    if ending is Ending.SNOOZED:
        snoozed = _later("scheduled", outcome.delay, now) | {"expires_at": None}
        return snoozed | _NO_ATTEMPT | _NOT_FAILING | (outcome.changes or {})
    if ending is Ending.INTERRUPTED:
        if row.max_attempts == 1:
            return _discard_unseen(db, row, Failure.of(JobInterrupted(_INTERRUPTED)), now)
        return {"state": "available", "expires_at": None} | _NO_ATTEMPT
    assert failure
    if ending is Ending.UNFIT:
        return _put_back(db, row, outcome, now) | _NO_ATTEMPT
    if is_final(ending, row.attempt, row.max_attempts):
        if ending is Ending.CRASHED:
            return _discard_unseen(db, row, failure, now)
        return transitions.discard(failure, now)
    if ending is Ending.CRASHED and row.cause != failure.cause:
        # A first crash is seldom the job's fault, so only a second in a row gets a backoff.
        return {"state": "available", "failure": failure}
    return _later("retryable", outcome.delay, now) | {"failure": failure}


def _discard_unseen(db: Database, row: Row, failure: Failure, now: datetime) -> Change:
    """Discard a job whose handler raised nothing, so that nothing has been logged about it."""
    why = failure.message.replace("\n", ": ")
    extra = {"job_id": row.id, "worker": row.worker, "never_merge": True}
    log = partial(logger.error, "%s %s was discarded: %s", row.worker, row.id, why, extra=extra)
    db.afterwards(partial(callbacks.about, row.worker, log))
    return transitions.discard(failure, now)


def _later(state: str, delay: float, now: datetime) -> Change:
    return {"state": state, "scheduled_at": now + timedelta(seconds=delay)}


def _put_back(db: Database, row: Row, outcome: Outcome, now: datetime) -> Change:
    """A deploy may be under way, so offer the job again, less and less often."""
    assert outcome.failure
    last = transitions.errors_of(db, [row.id])[row.id][-1:]
    if not last or last[0]["exception"] != outcome.failure.exception:
        return _later("scheduled", 1, now) | {"failure": outcome.failure}
    age = (now - datetime.fromisoformat(last[0]["at"])).total_seconds()
    if age < DEPLOY_SECONDS or any(
        node.serves(row.queue) and node.workers.get(row.worker) not in (None, outcome.signature)
        for node in Node.objects.filter(lease_ends__gt=db.clock())
    ):
        return _later("scheduled", min(max(1, age / 4), 60), now)
    return transitions.discard(outcome.failure, now)
