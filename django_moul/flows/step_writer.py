"""One thread that sends the statements of all of a node's flows, so that they can be shared.

A handler's thread hands its work over, and blocks until that is done. A shared commit is as durable
as one of its own, and most flows then need no connection. Nothing waits for a chunk to fill:
whatever arrives during one statement goes in the next.

The writer never waits for a row and never reports an error. If anything is unusual it declines the
chunk, and each handler's thread does its work alone, meeting the wait or the error itself.
"""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import attrgetter
from queue import SimpleQueue
from typing import Any, TypeVar

from django.db import Error, IntegrityError

from django_moul.core import transitions
from django_moul.core.outcomes import Claim
from django_moul.db import Database, database, dedicated
from django_moul.flows import journal
from django_moul.flows.journal import Entry

T = TypeVar("T")
R = TypeVar("R")

IDLE_SECONDS = 1  # After this long without a step, the connection is closed.
MAX_CHUNK = 200
LONGEST_VALUE = 2**16  # Characters. A longer one would hold up the others.

# All that a step, or a wait that is answered at once, may have.
_COLUMNS = {
    **dict.fromkeys(["job_id", "name", "kind", "value", "types", "scope", "event_names"], "text"),
    **dict.fromkeys(["position", "event_id"], "bigint"),
    **dict.fromkeys(["started_at", "deadline"], "timestamptz"),
}
_GIVEN = {"claim": "bigint"} | _COLUMNS
_columns_of = attrgetter(*_COLUMNS)
_OTHERS = ", ".join(name for name in _COLUMNS if name != "job_id")
# A job that is lost, cancelled or locked gives a null id, which fails the whole statement.
_INSERT = f"""INSERT INTO moul_step (finished_at, job_id, {_OTHERS}) SELECT ?, (
    SELECT id FROM @by_id(moul_job)
    WHERE id = given.job_id AND claim = given.claim AND cancelled_at IS NULL @skip_locked
), {_OTHERS} FROM"""

# Does one kind of work for many handlers, and returns a result for each.
Together = Callable[[Database, list[T]], list[R]]
Steps = list[tuple[Claim, list[Entry]]]


class _Request:
    __slots__ = ("do", "done", "result", "work")

    def __init__(self, do: Together[Any, Any], work: object) -> None:
        self.do = do
        self.work = work
        self.result: Any = None
        self.done = threading.Lock()  # Held until it has been dealt with. An Event is far slower.
        self.done.acquire()


class StepWriter:
    def __init__(self) -> None:
        self._requests: SimpleQueue[_Request] = SimpleQueue()
        self._pid = os.getpid()
        self._is_possible = True
        threading.Thread(target=self._serve, name="moul-steps", daemon=True).start()

    def store(self, job: Claim, entries: list[Entry]) -> bool:
        """False means that the entries are declined."""
        return all(map(_is_usual, entries)) and bool(self.share(store_together, (job, entries)))

    def share(self, do: Together[T, R], work: T) -> R | None:
        """Call this from any thread. None means that the work is declined."""
        # A handler's forked child has no copy of our thread.
        if not (self._is_possible and os.getpid() == self._pid):
            return None
        request = _Request(do, work)
        self._requests.put(request)
        request.done.acquire()
        return request.result  # type: ignore[no-any-return]

    def _serve(self) -> None:
        while True:
            chunk = [self._requests.get()]
            with suppress(Exception):  # It has fallen idle, or the database has failed.
                self._serve_on_one_connection(chunk)
            _release(chunk)

    def _serve_on_one_connection(self, chunk: list[_Request]) -> None:
        db = _connect()
        try:
            self._is_possible = _can_share(db)
            db.tune_session()
            while self._is_possible:
                more = min(self._requests.qsize(), MAX_CHUNK)
                chunk += [self._requests.get() for _ in range(more)]
                while chunk:
                    _do_next_kind(db, chunk)
                chunk.append(self._requests.get(timeout=IDLE_SECONDS))
        finally:
            with suppress(Error):
                db.connection.close()


def _do_next_kind(db: Database, chunk: list[_Request]) -> None:
    """Deal with the oldest request and all of its kind, and take them out of the chunk."""
    do = chunk[0].do
    alike = [request for request in chunk if request.do is do]
    results = do(db, [request.work for request in alike])
    for request, result in zip(alike, results, strict=True):
        request.result = result
    chunk[:] = [request for request in chunk if request.do is not do]
    _release(alike)


def store_together(db: Database, steps: Steps) -> list[bool]:
    """Store each job's entries unless it is lost, cancelled or locked, and say which were stored.

    One statement does this where it can. It then stores nothing if any job is unfit.
    """
    if db.connection.vendor == "mysql":  # Outside its strict mode, it would store a null id.
        return _store_in_transaction(db, steps)
    rows = [(job.token, *_row(db, entry)) for job, entries in steps for entry in entries]
    given, params = db.as_table(_GIVEN, rows)
    try:
        db.execute(f"{_INSERT} {given} AS given", transitions.now(), *params)
    except IntegrityError:
        return [False] * len(steps)
    return [True] * len(steps)


def _row(db: Database, entry: Entry) -> Iterable[object]:
    columns = _columns_of(entry)
    return map(db.adapt, columns) if entry.started_at else columns  # Only a wait has times.


def _store_in_transaction(db: Database, steps: Steps) -> list[bool]:
    sql = """SELECT id, claim FROM @by_id(moul_job)
        WHERE id @in_list AND cancelled_at IS NULL @skip_locked"""
    with db.transaction():
        claims = dict(db.rows(sql, [job.id for job, _ in steps]))
        ours = [entries for job, entries in steps if claims.get(job.id) == job.token]
        journal.insert(db, [entry for entries in ours for entry in entries])
    return [claims.get(job.id) == job.token for job, _ in steps]


def _is_usual(entry: Entry) -> bool:
    return entry.kind in ("step", "patch", "sleep", "event") and len(entry.value) <= LONGEST_VALUE


def _can_share(db: Database) -> bool:
    # In SQLite's other modes, a handler that is looping over a query would block the commit.
    return not db.has_one_writer or db.column("PRAGMA journal_mode") == ["wal"]


def _connect() -> Database:
    """On SQLite the engine's own connections do not sync each commit, so use one of the project's.

    On a server those may come from a pool, which the handlers that wait for us could have emptied.
    """
    db = database()
    if not db.has_one_writer:
        db = dedicated()
    db.connection.set_autocommit(True)
    return db


def _release(chunk: list[_Request]) -> None:
    for request in chunk:
        request.done.release()
    chunk.clear()
