"""One thread that stores the steps of all of a node's jobs, so that they share each commit.

A handler's thread hands its entries over and blocks until the commit, which is as durable as one of
its own. Nothing waits for a chunk to fill: whatever arrives during one commit goes in the next.

The writer never waits for a row and never reports an error. If anything is unusual it declines the
chunk, and each handler's thread stores its entries alone, meeting the wait or the error itself.
"""

import os
import threading
from contextlib import suppress
from queue import SimpleQueue

from django.db import Error, IntegrityError

from django_moul import serialization
from django_moul.core import transitions
from django_moul.core.outcomes import Claim
from django_moul.db import Database, database, dedicated
from django_moul.flows.journal import Entry

IDLE_SECONDS = 1  # After this long without a step, the connection is closed.
MAX_CHUNK = 200
LONGEST_VALUE = 2**16  # Characters. A longer one would hold up the others.

# One statement stores the steps of many jobs, and so needs no transaction around it. Its parameters
# are the time, and a JSON array with an array for each step. A job that is lost, cancelled or
# locked gives a null id, which fails the whole statement. MySQL has none: outside its strict mode
# it would store such a row, and it shares commits by itself.
_INSERT = "INSERT INTO moul_step (finished_at, job_id, position, name, kind, value, types)"
_INSERT_TOGETHER = {
    "sqlite": f"""{_INSERT} SELECT ?,
        (SELECT id FROM @by_id(moul_job) WHERE id = json_extract(step.value, '$[0]')
            AND claim = json_extract(step.value, '$[1]') AND cancelled_at IS NULL),
        {", ".join(f"json_extract(step.value, '$[{index}]')" for index in range(2, 7))}
        FROM json_each(?) AS step""",
    "postgresql": f"""{_INSERT} SELECT CAST(? AS timestamptz),
        (SELECT id FROM moul_job WHERE id = step->>0
            AND claim = CAST(step->>1 AS bigint) AND cancelled_at IS NULL @skip_locked),
        CAST(step->>2 AS bigint), step->>3, step->>4, step->>5, step->>6
        FROM jsonb_array_elements(CAST(? AS jsonb)) AS step""",
}


class _Request:
    __slots__ = ("done", "is_stored", "steps")

    def __init__(self, steps: list[tuple[Claim, Entry]]) -> None:
        self.steps = steps
        self.is_stored = False
        self.done = threading.Lock()  # Held until it has been dealt with. An Event is far slower.
        self.done.acquire()


class StepWriter:
    def __init__(self) -> None:
        self._requests: SimpleQueue[_Request] = SimpleQueue()
        self._pid = os.getpid()
        self._is_possible = True
        threading.Thread(target=self._serve, name="moul-steps", daemon=True).start()

    def store(self, job: Claim, entries: list[Entry]) -> bool:
        """Call this from any thread. False means that the entries are declined."""
        # A handler's forked child has no copy of our thread.
        if not (self._is_possible and os.getpid() == self._pid and all(map(_is_usual, entries))):
            return False
        request = _Request([(job, entry) for entry in entries])
        self._requests.put(request)
        request.done.acquire()
        return request.is_stored

    def _serve(self) -> None:
        while True:
            chunk = [self._requests.get()]
            with suppress(Exception):  # It has fallen idle, or the database has failed.
                self._serve_on_one_connection(chunk)
            _release(chunk)

    def _serve_on_one_connection(self, chunk: list[_Request]) -> None:
        db = _connect()
        try:
            self._is_possible = _can_store_together(db)
            while self._is_possible:
                more = min(self._requests.qsize(), MAX_CHUNK)
                chunk += [self._requests.get() for _ in range(more)]
                with suppress(IntegrityError):
                    store_together(db, [step for request in chunk for step in request.steps])
                    for request in chunk:
                        request.is_stored = True
                _release(chunk)
                chunk.append(self._requests.get(timeout=IDLE_SECONDS))
        finally:
            with suppress(Error):
                db.connection.close()


def store_together(db: Database, steps: list[tuple[Claim, Entry]]) -> None:
    """Store all of these, or raise IntegrityError if a job is lost, cancelled or locked."""
    rows = [
        (job.id, job.token, entry.position, entry.name, entry.kind, entry.value, entry.types)
        for job, entry in steps
    ]
    db.execute(_INSERT_TOGETHER[db.connection.vendor], transitions.now(), serialization.dumps(rows))


def _is_usual(entry: Entry) -> bool:
    return entry.kind in ("step", "patch") and len(entry.value) <= LONGEST_VALUE


def _can_store_together(db: Database) -> bool:
    if db.connection.vendor == "sqlite":
        # In any other mode, a handler that is looping over a query would block the commit.
        return db.column("PRAGMA journal_mode") == ["wal"]
    return db.connection.vendor in _INSERT_TOGETHER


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
