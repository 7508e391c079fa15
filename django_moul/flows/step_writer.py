"""One thread that stores the steps of all of a node's jobs, so that they share each commit.

A handler's thread hands its step over and blocks until the commit, which is as durable as one of
its own. Nothing waits for a chunk to fill: whatever arrives during one commit goes in the next.
On SQLite it decides sleeps and waits for events too, since one event may wake thousands of jobs.

The writer never waits for a row and never reports an error. If anything is unusual it declines the
chunk, and each handler's thread stores its step alone, meeting the wait or the error itself.
"""

import os
import threading
from contextlib import suppress
from queue import SimpleQueue

from django.db import Error, IntegrityError

from django_moul.core.outcomes import Suspension
from django_moul.db import Database, database, dedicated
from django_moul.exceptions import ClaimLost, InvalidJob, JobCancelled
from django_moul.flows import steps, waits

IDLE_SECONDS = 1  # After this long without a step, the connection is closed.
MAX_CHUNK = 200
LONGEST_VALUE = 2**16  # Characters. A longer one would hold up the others.


class _Request:
    __slots__ = ("decision", "done", "is_stored", "work")

    def __init__(self, work: steps.NewStep | waits.Decider) -> None:
        self.work = work
        self.is_stored = False  # For a step.
        self.decision: waits.Answer | Suspension | None = None  # For a wait.
        self.done = threading.Lock()  # Held until it has been dealt with. An Event is far slower.
        self.done.acquire()


class StepWriter:
    def __init__(self) -> None:
        self._requests: SimpleQueue[_Request] = SimpleQueue()
        self._pid = os.getpid()
        self._is_possible = True
        threading.Thread(target=self._serve, name="moul-steps", daemon=True).start()

    def store(self, step: steps.NewStep) -> bool:
        """Call this from any thread. False means that the step is declined."""
        return len(step.value) <= LONGEST_VALUE and self._hand_over(step).is_stored

    def decide(self, wait: waits.Decider) -> waits.Answer | Suspension | None:
        """Call this from any thread. None means that the wait is declined."""
        return self._hand_over(wait).decision

    def _hand_over(self, work: steps.NewStep | waits.Decider) -> _Request:
        request = _Request(work)
        # A handler's forked child has no copy of our thread.
        if self._is_possible and os.getpid() == self._pid:
            self._requests.put(request)
            request.done.acquire()
        return request

    def _serve(self) -> None:
        while True:
            chunk = [self._requests.get()]
            with suppress(Exception):  # It has fallen idle, or the database has failed.
                self._serve_on_one_connection(chunk)
            _release(chunk)

    def _serve_on_one_connection(self, chunk: list[_Request]) -> None:
        db = _connect()
        try:
            self._is_possible = steps.can_record_together(db)
            while self._is_possible:
                more = min(self._requests.qsize(), MAX_CHUNK)
                chunk += [self._requests.get() for _ in range(more)]
                with suppress(IntegrityError):
                    _store_steps(db, chunk)
                with suppress(ClaimLost, InvalidJob, JobCancelled):
                    _decide_waits(db, chunk)
                _release(chunk)
                chunk.append(self._requests.get(timeout=IDLE_SECONDS))
        finally:
            with suppress(Error):
                db.connection.close()


def _store_steps(db: Database, chunk: list[_Request]) -> None:
    new = {request: request.work for request in chunk if isinstance(request.work, steps.NewStep)}
    if new:
        steps.record_together(db, list(new.values()))
    for request in new:
        request.is_stored = True


def _decide_waits(db: Database, chunk: list[_Request]) -> None:
    deciders = {request: request.work for request in chunk if callable(request.work)}
    if not deciders:
        return
    with db.transaction():
        decisions = {request: decide(db) for request, decide in deciders.items()}
    # No handler may act on a decision that was rolled back.
    for request, decision in decisions.items():
        request.decision = decision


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
