"""Enqueueing prepared jobs, in the caller's transaction."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain, islice

from django.db import DatabaseError

from django_moul import conf, models, signals
from django_moul.db import CHUNK, Database, database, schema
from django_moul.exceptions import DuplicateJob, InvalidJob
from django_moul.jobs import after_default
from django_moul.jobs.insert import Chunk, Prepared
from django_moul.jobs.layers import Unfinished, finished, traced, tracers
from django_moul.rules import after

CHUNK_BYTES = 8 * 2**20  # Arguments held in memory before they are written.


def enqueue_one(prepared: Prepared) -> "models.Job":
    prepared = finished(prepared)
    if not tracers():
        return _enqueue_one(prepared)
    with traced(prepared.template.worker, prepared.template.queue) as sending:
        job = _enqueue_one(sending.with_trace(prepared))
        sending.ids = [job.id]
    return job


def enqueue_many(jobs: Iterable[Prepared]) -> list[str]:
    """Enqueue all of these jobs or none, and return their ids in order."""
    db = database()
    with traced() as sending:
        jobs = _checked(jobs)
        if sending.meta:
            jobs = map(sending.with_trace, jobs)
        chunks = _in_chunks(db, jobs)
        # Making jobs runs the project's code, so the first chunk is made before any lock is taken.
        chunks = chain(list(islice(chunks, 1)), chunks)
        sending.ids = _defer(db, chunks) if after_default.must_wait(db) else _store(db, chunks)
    return sending.ids


def enqueue_within(db: Database, jobs: Iterable[Prepared]) -> list[str]:
    """Enqueue in a `db.transaction()` of our own. Receivers run once it has let go of its locks."""
    ids, to_announce = _write(_in_chunks(db, jobs))
    db.afterwards(partial(_announce, to_announce))
    return ids


def _enqueue_one(prepared: Prepared) -> "models.Job":
    db = database()
    chunk = Chunk(db, [prepared], {})
    if after_default.must_wait(db):
        _defer(db, [chunk])
        return chunk.first()
    _store(db, [chunk], is_one_statement=chunk.is_one_statement)
    job = chunk.first()
    if conf.settings().eager:
        job.refresh_from_db()
    return job


def _store(
    db: Database, chunks: Iterable[Chunk], *, is_one_statement: bool = False, is_late: bool = False
) -> list[str]:
    # One statement is atomic by itself, and a transaction would add two round trips to it.
    with nullcontext() if is_one_statement else db.transaction():
        ids, to_announce = _write(chunks, is_late=is_late)
    _announce(to_announce)
    drain_if_eager(ids)
    return ids


def _write(
    chunks: Iterable[Chunk], *, is_late: bool = False
) -> tuple[list[str], list[Iterable["models.Job"]]]:
    """Returns the ids, and the new jobs if any receiver is to hear of them."""
    ids: list[str] = []
    to_announce = []
    for chunk in chunks:
        try:
            chunk.store(is_late=is_late)
        except DatabaseError as error:
            if schema.is_out_of_date(error):
                raise schema.explain(error) from error
            raise
        ids += chunk.ids
        if signals.job_enqueued.receivers:
            to_announce.append(chunk.new_jobs())
    return ids, to_announce


def _announce(to_announce: list[Iterable["models.Job"]]) -> None:
    for jobs in to_announce:
        for job in jobs:
            signals.job_enqueued.send_robust(models.Job, job=job)


def drain_if_eager(own: Iterable[str]) -> None:
    """`own` names the jobs that the caller has set going, whose errors are raised to it."""
    if conf.settings().eager:
        # Imported only now, so that a site which only enqueues never loads the engine.
        from django_moul.engine.drain import run_eagerly

        run_eagerly(own)


def _checked(jobs: Iterable[Prepared]) -> Iterator[Prepared]:
    for job in jobs:
        if type(job) is Prepared:
            yield job
        elif isinstance(job, Unfinished):
            yield finished(job)
        else:
            raise InvalidJob(f"enqueue_many takes what prepare() returns, not {job!r:.100}.")


def _in_chunks(db: Database, jobs: Iterable[Prepared]) -> Iterator[Chunk]:
    """Consume the jobs a chunk at a time, so that memory does not grow with their number."""
    ahead: dict[object, int] = {}
    chunk: list[Prepared] = []
    size = 0
    for job in jobs:
        chunk.append(job)
        size += len(job.args)
        if len(chunk) == CHUNK or size > CHUNK_BYTES:
            yield Chunk(db, chunk, ahead)
            chunk = []
            size = 0
    if chunk:
        yield Chunk(db, chunk, ahead)


def _defer(db: Database, chunks: Iterable[Chunk]) -> list[str]:
    """Store jobs once the default database commits. What can be refused is refused now."""
    later = _Deferred(db, list(chunks))
    if any(chunk.given_ids or chunk.dependencies for chunk in later.chunks):
        earlier = after_default.pending(_Deferred)
        later.check_ids({job_id for each in earlier for job_id in each.ids})
    after_default.defer(later)
    return later.ids


class _Deferred:
    def __init__(self, db: Database, chunks: list[Chunk]) -> None:
        self.db = db
        self.chunks = chunks
        self.ids = [job_id for chunk in chunks for job_id in chunk.ids]

    def check_ids(self, pending: set[str]) -> None:
        """`pending` holds the ids of the jobs that this transaction has already enqueued."""
        for chunk in self.chunks:
            after.check_upstream(self.db, chunk.ids, chunk.dependencies, pending)
            taken = chunk.taken_id() or min(pending.intersection(chunk.ids), default=None)
            if taken:
                raise DuplicateJob(f"A job with the id {taken!r} exists.")
            pending.update(chunk.ids)

    def __call__(self) -> None:
        while True:
            try:
                _store(self.db, self.chunks, is_late=True)
                return
            except DuplicateJob:
                # Another caller has taken an id since our check. Its job will run in place of
                # ours, so store the others without it.
                dropped = [chunk.drop_taken() for chunk in self.chunks]
                if not any(dropped):
                    raise
