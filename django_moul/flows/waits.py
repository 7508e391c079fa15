"""What sleeps and waits for events or children have in common, and sleeps themselves.

A wait that can be answered at once is stored like a step. Any other costs the handler no write. It
ends the attempt with a `Wait`, and the node records that together with other jobs' outcomes.

A handler that is woken with no answer only waits again, so waking a job for nothing is harmless.
Only a missed wake-up would be a fault.
"""

from datetime import datetime
from typing import ClassVar, Self

from django_moul.core.outcomes import Suspension
from django_moul.core.transitions import Change, Row
from django_moul.db import Database
from django_moul.flows import journal
from django_moul.flows.journal import Entry, Kind


class Wait(Suspension):
    kind: ClassVar[Kind]
    entry: Entry
    # The entries to store: this wait's if it is new, after the failures and patches that led to it.
    unstored: list[Entry]

    @property
    def is_new(self) -> bool:
        return bool(self.unstored) and self.unstored[-1] is self.entry

    def put_aside(self, now: datetime) -> Change:
        return {
            "state": "waiting",
            "scheduled_at": now,
            "waits_for": self.kind,
            "wait_step": self.step,
            "attempt": 0,  # A long flow must not die of scattered failures.
            "expires_at": None,
            "run_when": None,
            "gate": None,  # With one, it would be taken for a job that a limit holds back.
        }

    @classmethod
    def record(cls, db: Database, by_job: dict[str, Self]) -> None:
        journal.insert(db, [entry for wait in by_job.values() for entry in wait.unstored])


class Sleep(Wait):
    """It wakes as a delayed job does."""

    kind = "sleep"

    def put_aside(self, now: datetime) -> Change:
        return super().put_aside(now) | {"state": "scheduled", "scheduled_at": self.entry.deadline}


def end_sleeps(db: Database, rows: list[Row], now: datetime) -> None:
    """Bring forward the deadlines of the locked jobs that are asleep."""
    for row in rows:
        if row.state == "scheduled" and row.waits_for == "sleep":
            sql = (
                "UPDATE moul_step SET deadline = ? WHERE job_id = ? AND name = ? AND kind = 'sleep'"
            )
            db.execute(sql, now, row.id, row.wait_step)
