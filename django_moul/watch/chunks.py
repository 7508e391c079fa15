"""Storing what a handler streams, and withdrawing it when the work runs again.

A job's chunks are numbered in order, under the lock of its row, so a reader's cursor is a number.
A withdrawal deletes some chunks, and moves the rest above every number used so far, behind a marker
that has no value. So a reader whose cursor is below the first row's number must start again.
"""

import asyncio
import sys
from collections import deque
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from asgiref.sync import sync_to_async

from django_moul import serialization
from django_moul.core import transitions
from django_moul.core.outcomes import Claim
from django_moul.core.rules import Request, Rule
from django_moul.db import Database, database
from django_moul.exceptions import ClaimLost, InvalidJob
from django_moul.jobs.layers import is_on_event_loop

T = TypeVar("T")

MAX_CHUNK_BYTES = 2**16

# A step's chunk stands once the step's value is stored. One from `each` commits with its page, and
# so stands from the first. Any other stands once anything later is in the journal. A restart, or a
# retry from a step, shortens the journal, and so needs no rule of its own.
_WILL_BE_SENT_AGAIN = """value IS NOT NULL AND CASE WHEN step IS NULL
    THEN position >= (SELECT COALESCE(MAX(position), 0) FROM moul_step WHERE job_id = ?)
    ELSE step NOT IN (
        SELECT name FROM moul_step WHERE job_id = ? AND kind IN ('step', 'cursor', 'each')
    )
END"""


class Chunk(NamedTuple):
    value: str  # JSON.
    step: str | None  # The step that sent it, if one did.
    position: int  # That of the journal's newest entry when it was sent.


def encode(value: object) -> str:
    try:
        text = serialization.lenient(value)
    except ValueError as error:
        raise InvalidJob(f"The chunk {error}.", "chunk") from None
    size = len(text.encode())
    if size > MAX_CHUNK_BYTES:
        raise InvalidJob(
            f"A chunk may be {MAX_CHUNK_BYTES:,} bytes of JSON, and this one is {size:,}. "
            "Send it in parts, or store it and send its address.",
            "chunk",
        )
    return text


class _Retraction(NamedTuple):
    step: str  # It failed, and the handler has gone on.


class Stream:
    """One attempt's chunks, on their way to the database.

    An event loop must not wait for the database, so chunks sent there are stored in the background.
    They queue for the job's one thread at once, or the handler's next sync call would hold them up.
    The attempt must flush them before it adds to the journal, and before it ends.
    """

    def __init__(self, job: Claim) -> None:
        self._job = job
        self._unstored: deque[Chunk | _Retraction] = deque()
        self._failed_steps: deque[str] = deque()
        self.has_sent = False
        self._background: asyncio.Task[None] | None = None
        self._is_flush_queued = False
        self._error: Exception | None = None

    def send(self, chunk: Chunk) -> None:
        self._check_whole()
        self.has_sent = True
        self._unstored.append(chunk)
        if not is_on_event_loop():
            self.flush()
        elif not self._is_flush_queued:
            self._is_flush_queued = True
            self._background = _start_at_once(self._flush_in_background())

    def note_failed(self, step: str) -> None:
        if self.has_sent:
            self._failed_steps.append(step)

    def go_on(self) -> None:
        """The handler is starting new work, so what its failed steps sent no longer stands."""
        if self._failed_steps:
            self._unstored.extend(map(_Retraction, _take_all(self._failed_steps)))

    def flush(self) -> None:
        self._is_flush_queued = False  # A chunk that is sent from now on may miss this one.
        self._check_whole()
        if self._unstored:
            try:
                self._store(database())
            except Exception as error:
                self._error = error
                raise

    async def aflush(self) -> None:
        if self._background and self._background.get_loop() is asyncio.get_running_loop():
            await asyncio.wait([self._background])
        if self._unstored:
            await sync_to_async(self.flush)()
        self._check_whole()

    def _store(self, db: Database) -> None:
        with db.transaction():
            # This lock also keeps the handler's other threads from storing chunks out of order.
            if [row.claim for row in transitions.lock(db, [self._job.id])] != [self._job.token]:
                raise ClaimLost(f"A chunk was not stored: {self._job.id} is no longer ours.")
            for kind, items in groupby(_take_all(self._unstored), type):
                if kind is Chunk:
                    _append(db, self._job.id, items)
                else:
                    steps = [item.step for item in items]
                    _withdraw(db, self._job.id, "AND step @in_list", steps)

    async def _flush_in_background(self) -> None:
        try:
            with suppress(Exception):  # The handler meets it at its next chunk or step, or its end.
                await sync_to_async(self.flush)()
        finally:
            self._is_flush_queued = False  # It may have been cancelled while it was in the queue.

    def _check_whole(self) -> None:
        """An attempt whose stream has a hole must fail, so that the next sends it all again."""
        if self._error:
            raise self._error


class Withdrawal(Rule):
    """Takes back the chunks that a job will send again, as it is claimed for another run."""

    def start(self, request: Request, jobs: list[Claim]) -> list[Claim]:
        again = [job.id for job in jobs if not job.is_new]
        if again:
            sql = """SELECT id FROM @by_id(moul_job) WHERE id @in_list
                AND (SELECT MAX(number) FROM moul_chunk WHERE job_id = moul_job.id) > 0"""
            for job_id in request.db.column(sql, again):
                _withdraw(request.db, job_id)
        return jobs


def _start_at_once(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Python 3.11 has no eager tasks, so there it starts when the caller next awaits."""
    if sys.version_info >= (3, 12):
        return asyncio.Task(coroutine, loop=asyncio.get_running_loop(), eager_start=True)
    return asyncio.create_task(coroutine)


def _take_all(items: deque[T]) -> list[T]:
    """Other threads may be adding to it, or taking from it."""
    taken = []
    with suppress(IndexError):
        for _ in range(len(items)):
            taken.append(items.popleft())
    return taken


def _append(db: Database, job_id: str, chunks: Iterable[tuple[object, ...]]) -> None:
    rows = [(job_id, number, *chunk) for number, chunk in enumerate(chunks, _last(db, job_id) + 1)]
    db.insert("moul_chunk", ("job_id", "number", *Chunk._fields), rows)


def _withdraw(db: Database, job_id: str, only: str = "", *params: object) -> None:
    """The job must be locked. `only` is a further condition, and `params` are its parameters."""
    marker = _last(db, job_id) + 1
    sql = f"DELETE FROM moul_chunk WHERE job_id = ? AND {_WILL_BE_SENT_AGAIN} {only}"
    if not db.execute(sql, job_id, job_id, job_id, *params).rowcount:
        return
    db.execute("DELETE FROM moul_chunk WHERE job_id = ? AND value IS NULL", job_id)
    (first,) = db.column("SELECT MIN(number) FROM moul_chunk WHERE job_id = ?", job_id)
    if first:
        shift = marker + 1 - first
        db.execute("UPDATE moul_chunk SET number = number + ? WHERE job_id = ?", shift, job_id)
    db.insert("moul_chunk", ("job_id", "number", "position"), [(job_id, marker, 0)])


def _last(db: Database, job_id: str) -> int:
    (number,) = db.column("SELECT MAX(number) FROM moul_chunk WHERE job_id = ?", job_id)
    return number or 0
