"""The general way to change jobs: lock them, then move them, with all that follows from a move."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from msgspec import Struct

from django_moul import masking, serialization, signals
from django_moul.core.callbacks import announce
from django_moul.core.failures import Failure
from django_moul.db import Database, notify
from django_moul.exceptions import Discard

MAX_ERRORS = 50
SOON = 0.05  # Seconds until another look at a job that was locked.
UNSTARTED = ("available", "scheduled", "waiting")
FINISHED = ("completed", "discarded")

# What the text of a job's meta holds if its worker has the option `secret`.
SIGN_OF_SECRETS = f'"{masking.PATHS_META_KEY}":'
_HAS_SECRETS = f"REPLACE(meta, '{SIGN_OF_SECRETS}', '') != meta"
# Under this key of its meta, a job names the worker of its `on_discard` option.
ON_DISCARD_META_KEY = "_on_discard"
_HAS_ON_DISCARD = f"""REPLACE(meta, '"{ON_DISCARD_META_KEY}":', '') != meta"""
_BY_ITS_HANDLER = f"{Discard.__module__}.{Discard.__qualname__}"

Change = dict[str, Any]  # New values by column; `failure` stands for the columns that record one.
# What a recheck is about.
Kind = Literal["discarded", "gate", "upstream", "dependant", "topic", "waiter"]


class Row(Struct):
    """What `lock` reads of a job. All but the last four fields are columns."""

    id: str
    state: str
    queue: str
    worker: str
    attempt: int
    max_attempts: int
    attempted_by: str | None
    claim: int | None
    watched: bool
    gate: str | None
    run_when: str | None
    waits_for: str | None
    wait_step: str | None
    cause: str | None
    cancelled: bool
    due: float  # `scheduled_at`, in seconds since 1970.
    has_secrets: bool  # Some of its arguments are erased when it completes.
    has_on_discard: bool


def now() -> datetime:
    return datetime.now(UTC)


def lock(db: Database, ids: Collection[str], how: str = "@for_update") -> list[Row]:
    """Lock by id alone, and leave conditions to the caller: they would tempt a planner to scan."""
    if not ids:
        return []
    columns = ", ".join(Row.__struct_fields__[:-4])
    derived = f"cancelled_at IS NOT NULL, @epoch(scheduled_at), {_HAS_SECRETS}, {_HAS_ON_DISCARD}"
    rows = db.many_rows(
        f"{columns}, {derived}",
        f"@by_id(moul_job) WHERE id @in_list ORDER BY id {how}",
        list(ids),
    )
    return [Row(*row) for row in rows]


def lock_free(db: Database, ids: set[str]) -> tuple[list[Row], set[str]]:
    """Lock the jobs that nobody else has locked, and name those that somebody has."""
    rows = lock(db, ids, "@skip_locked")
    busy = ids - {row.id for row in rows}
    if busy:  # Some of them may not exist.
        busy = set(db.column("SELECT id FROM @by_id(moul_job) WHERE id @in_list", list(busy)))
    return rows, busy


def lock_or_come_back(db: Database, kind: Kind, ids: set[str]) -> tuple[list[Row], set[str]]:
    """As `lock_free`, for a node that acts on rechecks and so must never wait for a row."""
    rows, busy = lock_free(db, ids)
    recheck_soon(db, kind, busy)
    return rows, busy


def discard(error: BaseException | Failure, at: datetime) -> Change:
    failure = error if isinstance(error, Failure) else Failure.of(error)
    return {"state": "discarded", "discarded_at": at, "failure": failure}


def move(db: Database, moves: Iterable[tuple[Row, Change]], failed: Collection[str] = ()) -> None:
    """Apply changes to locked jobs, and tell whatever waits on them. `failed` used an attempt."""
    moves = list(moves)
    if not moves:
        return
    recheck(db, "discarded", [row.id for row, change in moves if _runs_on_discard(row, change)])
    _record_failures(db, moves)
    _erase_secrets(db, moves)
    _write_moves(db, moves)
    moved = [(row, change["state"]) for row, change in moves if "state" in change]
    _tell_nodes(db, moved)
    announce(db, signals.job_failed, list(failed))
    announce(db, signals.job_completed, [row.id for row, state in moved if state == "completed"])
    announce(db, signals.job_discarded, [row.id for row, state in moved if state == "discarded"])


def _runs_on_discard(row: Row, change: Change) -> bool:
    is_discarded = row.has_on_discard and change.get("state") == "discarded"
    return is_discarded and change["failure"].exception != _BY_ITS_HANDLER


def _write_moves(db: Database, moves: list[tuple[Row, Change]]) -> None:
    """Jobs that go to the same state, and change the same columns, share a statement."""
    alike: dict[object, dict[str, Change]] = defaultdict(dict)
    for row, change in moves:
        if row.waits_for and change.get("state") == "available":
            change = change | {"waits_for": None}
        alike[change.get("state"), *change][row.id] = change
    for changes in alike.values():
        write(db, "moul_job", changes)


def write(db: Database, table: str, changes: dict[str, Change]) -> None:
    """Give locked rows their new values, by id. A value that they all share is sent only once."""
    columns: Change = {}
    for column in sorted(set().union(*changes.values())):
        by_id = {key: change[column] for key, change in changes.items() if column in change}
        first, *others = by_id.values()
        is_shared = len(by_id) == len(changes) and all(value == first for value in others)
        columns[column] = first if is_shared else by_id
    db.update(changes, table=table, **columns)


def _tell_nodes(db: Database, moved: list[tuple[Row, str]]) -> None:
    """Each job comes as it was, with its new state."""
    recheck(db, "gate", {row.gate for row, _ in moved if row.gate})
    # Dependants care when a job finishes, and when a retry takes that back.
    watched = [(row, state) for row, state in moved if row.watched]
    changed = [row.id for row, state in watched if state in FINISHED or row.state in FINISHED]
    recheck(db, "upstream", changed)
    db.wake_all({row.queue for row, state in moved if state == "available"})
    if any(state in ("scheduled", "retryable") for _, state in moved):
        db.wake()  # The next due time may have come nearer.


def errors_of(db: Database, ids: list[str]) -> dict[str, list[dict[str, Any]]]:
    rows = db.rows("SELECT id, errors FROM @by_id(moul_job) WHERE id @in_list", ids) if ids else []
    return {job_id: serialization.loads(errors) for job_id, errors in rows}


def _record_failures(db: Database, moves: list[tuple[Row, Change]]) -> None:
    failed = [(row, change) for row, change in moves if "failure" in change]
    history = errors_of(db, [row.id for row, _ in failed])
    at = now()
    for row, change in failed:
        failure: Failure = change.pop("failure")
        errors = history[row.id]
        errors.append(
            {
                "at": at.isoformat(),
                "attempt": row.attempt,
                "node": row.attempted_by if row.state == "executing" else None,
                "exception": failure.exception,
                "message": failure.message,
                "traceback": failure.traceback,
            }
        )
        del errors[1 : 1 - MAX_ERRORS]  # The first is often the one that explains the others.
        change |= {
            "errors": serialization.dumps(errors),
            "failed_at": at,
            "error": failure.line,
            "cause": failure.cause,
            "raised_in": failure.raised_in,
        }


def _erase_secrets(db: Database, moves: list[tuple[Row, Change]]) -> None:
    """A job that has completed never runs again, so it has no more use for its secrets."""
    changes = {
        row.id: change
        for row, change in moves
        if row.has_secrets and change.get("state") == "completed"
    }
    if not changes:
        return
    sql = "SELECT id, @args, meta FROM @by_id(moul_job) WHERE id @in_list"
    for job_id, stored, meta in db.rows(sql, list(changes)):
        args = serialization.loads(stored)
        masking.erase(args, serialization.loads(meta))
        changes[job_id]["args"] = serialization.dumps(args)


def recheck(
    db: Database, kind: Kind, subjects: Collection[str], at: datetime | None = None
) -> None:
    """Have a node look at what waits on these subjects, after this transaction commits."""
    store_rechecks(db, [(kind, subject, at) for subject in subjects])


def store_rechecks(db: Database, rechecks: Collection[tuple[str, str, datetime | None]]) -> None:
    """Each has a kind, a subject and a time, which is None if it is due at once."""
    if db.outbox:
        db.outbox.rechecks.update(rechecks)
    else:
        insert_rechecks(db, rechecks)
        db.wake_all({notify.ANYTHING if at else notify.RECHECK for _, _, at in rechecks})


def insert_rechecks(db: Database, rechecks: Collection[tuple[str, str, datetime | None]]) -> None:
    if rechecks:
        at_once = db.adapt(now())
        rows = [(kind, subject, db.adapt(at) or at_once) for kind, subject, at in rechecks]
        db.insert("moul_recheck", ("kind", "subject", "due_at"), rows)


def recheck_soon(db: Database, kind: Kind, subjects: Collection[str]) -> None:
    """Have a node come back to subjects that someone's open transaction has locked."""
    recheck(db, kind, subjects, now() + timedelta(seconds=SOON))
