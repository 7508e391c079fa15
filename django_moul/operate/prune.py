"""Deleting the jobs that have been kept long enough."""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from django.db import IntegrityError

from django_moul import conf
from django_moul.core import transitions
from django_moul.db import CHUNK, Database, database, in_halves
from django_moul.operate import actions, references
from django_moul.operate.references import Column

_EPOCH = datetime.fromtimestamp(0, UTC)
_COMPLETED = "moul_job @index(moul_completed) WHERE state = 'completed'"

# The dependants for whose sake a finished job is kept. Any that has not completed may yet run, or
# be retried, and read a completed job's result. One that waits for a discarded job to complete
# does not keep it: that workflow ends when the job is deleted, or it would wait for ever.
_NEEDS = {
    "completed": "state != 'completed'",
    "discarded": """state NOT IN ('completed', 'discarded')
        AND NOT (state = 'waiting' AND COALESCE(run_when, '') = 'completed')""",
}


# Deletes what it can of the jobs that ended between two times, and yields each chunk's count.
Walk = Callable[[datetime, datetime], Iterator[int]]


class Sweep:
    """The repeated pruning of one kind of job.

    A project may keep millions of old jobs, and reading them all at each pass would never let the
    database rest. So a pass reads the jobs that have grown old since the last, and goes on with a
    slow round of the others, in case they are no longer needed.
    """

    def __init__(self) -> None:
        self._reached = _EPOCH
        self._round: Iterator[int] | None = None

    def advance(self, walk: Walk, until: datetime) -> Iterator[int]:
        reached = min(self._reached, until)
        if reached > _EPOCH:
            self._round = self._round or walk(_EPOCH, reached)
            for deleted in self._round:
                yield deleted
                if not deleted:
                    break
            else:
                self._round = None
        yield from walk(reached, until)
        self._reached = until


def prune_jobs(keep: Callable[[str], float], sweeps: dict[str, Sweep]) -> Iterator[int]:
    """Works a chunk at each step, and yields how many jobs that deleted.

    `keep` gives the seconds for which a worker's completed jobs stay. A caller that prunes again
    and again passes the same `sweeps` each time, at first empty.
    """
    now = transitions.now()
    with database().reading():
        workers = database().distinct("worker", _COMPLETED)
    for worker in workers:
        sweep = sweeps.setdefault(f"completed {worker}", Sweep())
        until = now - timedelta(seconds=keep(worker))
        yield from sweep.advance(partial(_prune_completed, worker), until)
    keep_discarded = conf.settings().keep_discarded
    if keep_discarded < conf.FOR_EVER:
        sweep = sweeps.setdefault("discarded", Sweep())
        yield from sweep.advance(_prune_discarded, now - timedelta(seconds=keep_discarded))


def _prune_completed(worker: str, since: datetime, until: datetime) -> Iterator[int]:
    skipped = 0  # Jobs that completed just at `since` and have to stay.
    while True:
        db = database()  # The connection may have been replaced since the last step.
        rows = _oldest(db, worker, since, until, skipped)
        if not rows:
            return
        ids = [job_id for job_id, _ in rows]
        deleted = _delete(db, ids, "completed", references.keeping_columns(db))
        last = rows[-1][1]
        skipped = skipped if db.moment(last) == since else 0
        skipped += sum(at == last and job_id not in deleted for job_id, at in rows)
        since = db.moment(last)
        yield len(deleted)


def _prune_discarded(since: datetime, until: datetime) -> Iterator[int]:
    skipped = 0  # Jobs that have to stay. They come first in each later read of the index.
    while True:
        db = database()
        with db.reading():
            ids = db.column(
                """SELECT id FROM moul_job @index(moul_failed)
                WHERE state = 'discarded' AND discarded_at BETWEEN ? AND ? LIMIT ? OFFSET ?""",
                *(since, until, CHUNK, skipped),
            )
        if not ids:
            return
        deleted = _delete(db, ids, "discarded", references.keeping_columns(db))
        skipped += len(ids) - len(deleted)
        yield len(deleted)


def _oldest(
    db: Database, worker: str, since: datetime, until: datetime, skipped: int
) -> Sequence[Any]:
    with db.reading():
        return db.rows(
            f"""SELECT id, completed_at FROM {_COMPLETED} AND worker = ?
            AND completed_at BETWEEN ? AND ? ORDER BY completed_at LIMIT ? OFFSET ?""",
            *(worker, since, until, CHUNK, skipped),
        )


def _delete(db: Database, ids: list[str], state: str, keeping: set[Column]) -> set[str]:
    """A job that stays for a foreign key which only the database knows holds up no other."""
    delete = partial(_delete_unneeded, db, state=state, keeping=keeping)
    return set(in_halves(ids, delete, IntegrityError, when_refused=lambda job_id, error: []))


def _delete_unneeded(db: Database, ids: list[str], state: str, keeping: set[Column]) -> list[str]:
    db.yield_write_lock()
    with db.transaction():
        rows = transitions.lock(db, ids, "@for_delete")
        needed = set(
            db.column(
                f"""SELECT DISTINCT upstream_id FROM moul_dependency @index(moul_dependants_of)
                WHERE upstream_id @in_list
                AND (SELECT {_NEEDS[state]} FROM moul_job WHERE id = job_id)""",
                ids,
            )
        )
        needed |= references.kept_by(keeping, ids)
        rows = [row for row in rows if row.id not in needed and row.state == state]
        unneeded = [row.id for row in rows]
        if unneeded:
            actions.detach(db, rows)
            # Django's delete would follow the project's keys, and call receivers under our lock.
            db.execute("DELETE FROM moul_job WHERE id @in_list", unneeded)
    return unneeded
