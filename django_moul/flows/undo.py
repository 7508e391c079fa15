"""The jobs that undo a flow's work if it is discarded.

Until then each is only an entry in the flow's journal, so nothing that cancels jobs can reach it.
The flow is watched, so however it ends there is a recheck, which enqueues its undos or drops them.
They are enqueued together, each to come after the one before. The entry then holds the job's id.
"""

from collections import defaultdict

import msgspec
from msgspec.structs import replace

from django_moul import serialization, signals
from django_moul.core import transitions
from django_moul.core.callbacks import announce
from django_moul.core.due import Subjects
from django_moul.core.rules import Workers
from django_moul.core.transitions import Row
from django_moul.db import Database
from django_moul.exceptions import InvalidJob
from django_moul.flows import children
from django_moul.jobs.insert import Chunk, Prepared

_UNDOS = "moul_step WHERE job_id @in_list AND kind = 'undo' AND prepared IS NOT NULL"
_JOB = "COALESCE(value, 'null')"  # Its id as JSON, or null if it has not been enqueued.

_decode = msgspec.json.Decoder(Prepared).decode


def encode(job: Prepared) -> str:
    if job.template.id or job.template.after is not None:
        raise InvalidJob("An undo takes no id or after, since it follows the other undos.", "step")
    # It must wait for the other undos, so it may neither expire nor merge into another job.
    template = replace(job.template, expires=None, at_most=None)
    return serialization.dumps(replace(job, unique_key=None, template=template))


def recheck(db: Database, subjects: Subjects, workers: Workers) -> None:
    if found := db.many_rows("job_id", _UNDOS, list(subjects["upstream"])):
        rows, _ = transitions.lock_or_come_back(db, "upstream", {job_id for (job_id,) in found})
        settle(db, rows)


def settle(db: Database, rows: list[Row]) -> None:
    """Enqueue the undos of the locked jobs that are discarded, and drop those of the completed."""
    states = {
        row.id: row.state for row in rows if row.watched and row.state in transitions.FINISHED
    }
    if not states:
        return
    sql = f"SELECT id, job_id, prepared FROM {_UNDOS} AND {_JOB} = 'null'"
    undos = defaultdict[str, dict[int, str]](dict)
    for entry, job_id, prepared in sorted(db.rows(sql, list(states)), reverse=True):
        undos[job_id][entry] = prepared
    dropped = [
        entry for id, entries in undos.items() if states[id] == "completed" for entry in entries
    ]
    db.update(dropped, table="moul_step", prepared=None)
    for job_id, entries in undos.items():
        if states[job_id] == "discarded":
            _enqueue(db, job_id, entries)


def _enqueue(db: Database, flow: str, newest_first: dict[int, str]) -> None:
    after, when = tuple(children.unfinished_descendants(db, flow)), "finished"
    ids = {}
    for entry, stored in newest_first.items():
        job = _decode(stored)
        template = replace(job.template, after=after or None, when=when)
        chunk = Chunk(db, [replace(job, template=template)], {})
        chunk.store(is_late=True)  # A child that has just been deleted has stopped too.
        after, when = tuple(chunk.ids), "completed"
        ids[entry] = chunk.ids[0]
    db.update(
        ids, table="moul_step", value={entry: serialization.dumps(id) for entry, id in ids.items()}
    )
    announce(db, signals.job_enqueued, list(ids.values()))


def _enqueued(db: Database, flows: list[str]) -> list[tuple[int, str, str]]:
    """The entry, the flow and the job of each undo that has been enqueued.

    This is a locking read, since a caller's snapshot may be older than the enqueueing.
    """
    entries = db.column(f"SELECT id FROM {_UNDOS}", flows)
    source = "@by_id(moul_step) WHERE id @in_list @for_update"
    rows = db.many_rows(f"id, job_id, {_JOB}", source, entries) if entries else []
    return [(entry, flow, serialization.loads(job)) for entry, flow, job in rows if job != "null"]


class Undoing:
    """The undos that were enqueued for some locked jobs, which are locked too."""

    def __init__(self, db: Database, rows: list[Row]) -> None:
        self._db = db
        flows = [row.id for row in rows if row.watched and row.state == "discarded"]
        self._entries = _enqueued(db, flows) if flows else []
        self._rows = {row.id: row for row in transitions.lock(db, [id for *_, id in self._entries])}
        sql = (
            "SELECT id FROM @by_id(moul_job) WHERE id @in_list AND attempted_at IS NULL @for_update"
        )
        unstarted = set(db.column(sql, list(self._rows))) if self._rows else set()
        # One that is gone may have run, and been pruned.
        self.begun = {flow for _, flow, id in self._entries if id not in unstarted}
        self.unfinished = {
            flow
            for _, flow, id in self._entries
            if id in self._rows and self._rows[id].state not in transitions.FINISHED
        }

    def call_off(self) -> list[Row]:
        """For the flows of which no undo has begun, to run again. Returns the jobs to delete."""
        entries = [(entry, id) for entry, flow, id in self._entries if flow not in self.begun]
        self._db.update([entry for entry, _ in entries], table="moul_step", value="null")
        return [self._rows[id] for _, id in entries]
