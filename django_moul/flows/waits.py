"""What sleeps and waits for events or children have in common.

A wait is a step whose value, its *answer*, may not be known yet. The handler has it decided,
with the job locked. If there is no answer, the attempt ends with a `Suspension`, and recording that
puts the job aside until something wakes it. The handler then runs again and decides again, so
waking a job for nothing is harmless. Only a missed wake-up would be a fault.
"""

from collections.abc import Callable
from datetime import datetime
from typing import Any, Literal, NamedTuple

from django_moul import serialization
from django_moul.core import transitions
from django_moul.core.outcomes import Claim, Suspension
from django_moul.core.transitions import Change, Row
from django_moul.db import Database
from django_moul.exceptions import InvalidJob, JobCancelled
from django_moul.flows import steps

WaitKind = Literal["sleep", "event", "children"]
Answer = str  # JSON, as a step's value is stored.
Decider = Callable[[Database], Answer | Suspension]  # Decides one job's wait.


class Reached(NamedTuple):
    """What was stored when the job first reached a wait."""

    started_at: datetime
    deadline: datetime | None
    children: int | None = None


def is_reached(db: Database, job: Claim, name: str) -> bool:
    """Whether an earlier attempt reached this wait. Nothing is locked."""
    return bool(db.rows("SELECT 1 FROM moul_wait WHERE job_id = ? AND name = ?", job.id, name))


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
        return Sleep(name, reached.deadline)


def end_sleeps(db: Database, rows: list[Row], now: datetime) -> None:
    """Bring forward the deadlines of the locked jobs that are asleep."""
    for row in rows:
        if row.state == "scheduled" and row.waits_for == "sleep":
            sql = "UPDATE moul_wait SET deadline = ? WHERE job_id = ? AND name = ?"
            db.execute(sql, now, row.id, row.wait_step)


def waiting_in(kind: WaitKind, step: str) -> Change:
    """What every kind of wait changes as it puts its job aside."""
    # A waiting job that kept its gate would be taken for one that a limit holds back.
    return {"waits_for": kind, "wait_step": step, "gate": None, "expires_at": None}


class Sleep(Suspension):
    """It wakes as a delayed job does."""

    deadline: datetime

    def put_aside(self, now: datetime) -> Change:
        until = {"state": "scheduled", "scheduled_at": self.deadline}
        return waiting_in("sleep", self.step) | until
