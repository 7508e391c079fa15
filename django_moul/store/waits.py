"""What sleeps and waits for events or children have in common.

A wait is a step whose value, its *answer*, may not be known yet. The handler has it decided,
with the job locked. If there is no answer, the attempt ends with a `Suspension`, and recording that
puts the job aside until something wakes it. The handler then runs again and decides again, so
waking a job for nothing is harmless. Only a missed wake-up would be a fault.
"""

from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from django_moul import serialization
from django_moul.exceptions import InvalidJob, JobCancelled
from django_moul.store import steps, transitions
from django_moul.store.databases import Database
from django_moul.store.outcomes import Claim, Suspension, WaitKind
from django_moul.store.transitions import Change, Row

Answer = str  # JSON, as a step's value is stored.
Decider = Callable[[Database], Answer | Suspension]  # Decides one job's wait.


class Reached(NamedTuple):
    """What was stored when the job first reached a wait."""

    started_at: datetime
    deadline: datetime | None
    children: int | None = None


def find(db: Database, job: Claim, name: str, kind: WaitKind) -> Reached | None:
    """Lock the job, and return this wait if an earlier attempt reached it."""
    if steps.lock_own(db, job, name).cancelled:
        raise JobCancelled("Cancelled.")
    sql = "SELECT kind, started_at, deadline, children FROM moul_wait WHERE job_id = ? AND name = ?"
    rows = db.rows(sql, job.id, name)
    if not rows:
        return None
    stored_kind, started_at, deadline, children = rows[0]
    if stored_kind != kind:
        raise InvalidJob(
            f"This job has reached another kind of wait ({stored_kind}) under the name {name!r}; "
            "give the new one its own name.",
            "step",
        )
    return Reached(db.moment(started_at), deadline and db.moment(deadline), children)


def begin(
    db: Database, job: Claim, name: str, kind: WaitKind, reached: Reached, **more: Any
) -> Reached:
    row = {"job_id": job.id, "name": name, "kind": kind, "event_names": "[]"}
    row |= reached._asdict() | more
    db.insert("moul_wait", tuple(row), [[db.adapt(value) for value in row.values()]])
    return reached


def answer(db: Database, job: Claim, name: str, value: Answer) -> Answer:
    """Store the answer. The job's attempts count afresh from here, with this one as the first."""
    steps.insert(db, steps.NewStep(job, name, value))
    if job.attempt != 1 or job.expires:
        # A job on its first attempt could expire, which is meant only for one that never started.
        db.update([job.id], attempt=1, expires_at=None)
        db.afterwards(lambda: setattr(job, "attempt", 1))
    return value


def sleep(db: Database, job: Claim, name: str, until: datetime) -> Answer | Suspension:
    """`until` counts only when the sleep is first reached."""
    with db.transaction():
        now = transitions.now()
        reached = find(db, job, name, "sleep") or begin(db, job, name, "sleep", Reached(now, until))
        assert reached.deadline
        if reached.deadline <= transitions.now():
            return answer(db, job, name, serialization.dumps(None))
        return Suspension("sleep", name, reached.deadline)


def end_sleeps(db: Database, rows: list[Row], now: datetime) -> None:
    """Bring forward the deadlines of the locked jobs that are asleep."""
    for row in rows:
        if row.state == "scheduled" and row.waits_for == "sleep":
            sql = "UPDATE moul_wait SET deadline = ? WHERE job_id = ? AND name = ?"
            db.execute(sql, now, row.id, row.wait_step)


def put_aside(suspension: Suspension, now: datetime) -> Change:
    """The change that records a suspension.

    A sleep and a wait for children use the columns of a delay and of `after`, and wake as those do.
    The gate is cleared because a waiting job that has one is in line for a limit.
    """
    change: Change = {
        "waits_for": suspension.kind,
        "wait_step": suspension.step,
        "gate": None,
        "expires_at": None,
    }
    if suspension.kind == "sleep":
        return change | {"state": "scheduled", "scheduled_at": suspension.deadline}
    return change | {"state": "waiting", "scheduled_at": now, "run_when": suspension.when}
