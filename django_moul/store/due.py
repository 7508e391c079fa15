"""What there is to do: queues with work, jobs that have fallen due, and rechecks."""

from collections import defaultdict
from typing import NamedTuple

from django_moul.store import batches, children, events, gates, pauses, transitions, workflows
from django_moul.store.databases import BATCH, Database

_LATER = "moul_job @index(moul_later) WHERE state = '{}'"
_STATES = ("scheduled", "retryable")
_NEVER = float("inf")
# Not MIN, for which PostgreSQL reads every row when its statistics are stale.
_SOONEST = ", ".join(
    f"(SELECT {time} FROM {source} ORDER BY {time} LIMIT 1)"
    for time, source in [
        *(("scheduled_at", _LATER.format(state)) for state in _STATES),
        ("due_at", "moul_recheck"),
    ]
)


class NextDue(NamedTuple):
    """When the next job and recheck fall due, in seconds since 1970, and what is paused."""

    job: float = _NEVER
    recheck: float = _NEVER
    paused: dict[str, set[str]] = {}

    def is_paused(self, queue: str) -> bool:
        return "" in self.paused.get(queue, ())


def queues(db: Database) -> list[str]:
    return db.distinct("queue", "moul_job @index(moul_available) WHERE state = 'available'")


def next_due(db: Database) -> NextDue:
    *row, any_paused = db.rows(f"SELECT {_SOONEST}, (SELECT COUNT(*) FROM moul_pause)")[0]
    scheduled, retryable, recheck = (db.moment(at).timestamp() if at else _NEVER for at in row)
    return NextDue(min(scheduled, retryable), recheck, pauses.paused(db) if any_paused else {})


def stage(db: Database) -> int:
    """Make a batch of due jobs available, and count them. Locked ones have to wait."""
    count = 0
    for state in _STATES:
        source = f"{_LATER.format(state)} AND scheduled_at <= ? ORDER BY scheduled_at LIMIT ?"
        rows = db.many_rows("id, queue", f"{source} @skip_locked", transitions.now(), BATCH)
        db.update([job_id for job_id, _ in rows], state="available", waits_for=None)
        db.wake_all({queue for _, queue in rows})
        count += len(rows)
    return count


def recheck(db: Database, workers: batches.Workers) -> set[str]:
    """Act on a batch of due rechecks. Returns the queues in which events may have woken jobs."""
    db.lock_scheduler()
    subjects = _take_rechecks(db)
    if subjects["upstream"] or subjects["dependant"]:
        changes = workflows.follow_upstream(db, subjects["upstream"])
        waiting = workflows.decide(db, subjects["dependant"].union(changes))
        children.report_progress(db, waiting, changes, recount=subjects["dependant"])
    woken = events.deliver(db, subjects["topic"]) if subjects["topic"] else []
    if subjects["waiter"]:
        events.check_waiters(db, subjects["waiter"])
    if subjects["gate"]:
        gates.release(db, batches.release(db, subjects["gate"], workers), workers)
    return {row.queue for row in woken}


def _take_rechecks(db: Database) -> dict[str, set[str]]:
    """Delete a batch of due rechecks, and return their subjects by kind."""
    source = "moul_recheck WHERE due_at <= ? ORDER BY due_at LIMIT ?"
    rows = db.many_rows("id, kind, subject", source, transitions.now(), BATCH)
    if rows:
        db.delete("moul_recheck", [recheck_id for recheck_id, _, _ in rows])
    subjects = defaultdict(set)
    for _, kind, subject in rows:
        subjects[kind].add(subject)
    return subjects
