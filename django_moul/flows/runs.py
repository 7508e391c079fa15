"""A flow's runs: giving each its journal, and beginning a new one with less of it or none."""

import uuid
from datetime import datetime
from typing import Self

from django_moul.core.outcomes import Claim, Suspension
from django_moul.core.rules import Request, Rule
from django_moul.core.transitions import Change
from django_moul.db import Database, chunks
from django_moul.flows import children, events, inbox, journal, retention
from django_moul.flows.journal import WAITS


class Journals(Rule):
    """Reads the journals of the jobs that are claimed, which spares each handler a query."""

    def start(self, request: Request, jobs: list[Claim]) -> list[Claim]:
        if ids := [job.id for job in jobs if not job.is_new]:
            journals = journal.read(request.db, ids)
            for job in jobs:
                job.journal = journals.get(job.id)
            # The wait need not be the newest entry, since its generator of jobs may take steps.
            waits = {
                entry.job_id: entry
                for entries in journals.values()
                for entry in entries
                if entry.kind == "children" and entry.is_open
            }
            if waits:
                children.answer(request.db, waits)
        return jobs


def new_run(job_id: str, now: datetime) -> Change:
    """What changes in a job that starts a new run now."""
    return {
        "state": "available",
        "scheduled_at": now,
        "run_id": f"{job_id[:31]}:{uuid.uuid4().hex}",
        "attempt": 0,
        **dict.fromkeys(["expires_at", "gate", "run_when", "waits_for", "progress"]),
    }


class Restart(Suspension):
    job_id: str
    args: str

    def put_aside(self, now: datetime) -> Change:
        # A job with a `wait_step` is known for a flow, which no batch handler is given.
        return new_run(self.job_id, now) | {"args": self.args, "wait_step": self.step}

    @classmethod
    def record(cls, db: Database, by_job: dict[str, Self]) -> None:
        ids = list(by_job)
        inbox.carry_over(db, ids)
        retention.carry_over(db, ids)
        _delete(db, "moul_step", "WHERE job_id @in_list", ids)
        _delete(
            db,
            "moul_dependency",
            "@index(moul_children_of) WHERE job_id @in_list AND step IS NOT NULL",
            ids,
        )


class Tail:
    """The part of a locked job's journal from the first entry of a name onwards."""

    def __init__(self, db: Database, job_id: str, from_step: str) -> None:
        self._db = db
        self._job_id = job_id
        sql = "SELECT id, name, kind FROM moul_step WHERE job_id = ? AND kind != 'patch'"
        entries = sorted(db.rows(sql, job_id))
        names = [name for _, name, _ in entries]
        self.from_step = from_step
        self.is_whole = names[:1] == [from_step]
        self._entries = entries[names.index(from_step) :] if from_step in names else []
        self.waits = [name for _, name, kind in self._entries if kind in WAITS]

    def __bool__(self) -> bool:
        return bool(self._entries)

    def forget(self) -> None:
        db = self._db
        retention.carry_over(db, [self._job_id])
        journal.forget(db, self._job_id, self._entries[0][0])
        events.unsubscribe(db, [self._job_id])
        for steps in chunks(self.waits):
            source = (
                "@index(moul_children_of) WHERE job_id = ? AND step IS NOT NULL AND step @in_list"
            )
            _delete(db, "moul_dependency", source, self._job_id, steps)


def _delete(db: Database, table: str, source: str, *params: object) -> None:
    """Delete by id, since on MySQL any other way may wait for rows that are not ours."""
    for rows in chunks(db.many_rows("id", f"{table} {source}", *params)):
        db.delete(table, [row for (row,) in rows])
