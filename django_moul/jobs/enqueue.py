"""Enqueueing prepared jobs, in the caller's transaction."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain, islice

from django.db import DatabaseError

from django_moul import conf, models, signals
from django_moul.db import BATCH, Database, database, schema
from django_moul.exceptions import DuplicateJob, InvalidJob
from django_moul.jobs import after_default
from django_moul.jobs.insert import Batch, Prepared
from django_moul.jobs.layers import Unfinished, finished, traced, tracers
from django_moul.rules import after

BATCH_BYTES = 8 * 2**20  # Arguments held in memory before they are written.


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
        batches = _in_batches(db, jobs)
        # Making jobs runs the project's code, so the first batch is made before any lock is taken.
        batches = chain(list(islice(batches, 1)), batches)
        sending.ids = _submit(db, batches, now=not after_default.must_wait(db))
    return sending.ids


def enqueue_within(db: Database, jobs: Iterable[Prepared]) -> list[str]:
    """Enqueue in a `db.transaction()` of our own. Receivers run once it has let go of its locks."""
    ids, to_announce = _write(_in_batches(db, jobs))
    db.afterwards(partial(_announce, to_announce))
    return ids


def _enqueue_one(prepared: Prepared) -> "models.Job":
    db = database()
    batch = Batch(db, [prepared], {})
    is_stored = not after_default.must_wait(db)
    _submit(db, [batch], now=is_stored, is_one_statement=batch.is_one_statement)
    job = batch.first()
    if is_stored and conf.settings().eager:
        job.refresh_from_db()
    return job


def _submit(
    db: Database, batches: Iterable[Batch], *, now: bool, is_one_statement: bool = False
) -> list[str]:
    if now:
        return _store(db, batches, is_one_statement=is_one_statement)
    later = _Deferred(db, list(batches))
    later.register()
    return later.ids


def _store(
    db: Database, batches: Iterable[Batch], *, is_one_statement: bool = False, is_late: bool = False
) -> list[str]:
    # One statement is atomic by itself, and a transaction would add two round trips to it.
    with nullcontext() if is_one_statement else db.transaction():
        ids, to_announce = _write(batches, is_late=is_late)
    _announce(to_announce)
    drain_if_eager(ids)
    return ids


def _write(
    batches: Iterable[Batch], *, is_late: bool = False
) -> tuple[list[str], list[Iterable["models.Job"]]]:
    """Returns the ids, and the new jobs if any receiver is to hear of them."""
    ids: list[str] = []
    to_announce = []
    for batch in batches:
        try:
            batch.store(is_late=is_late)
        except DatabaseError as error:
            if schema.is_out_of_date(error):
                raise schema.explain(error) from error
            raise
        ids += batch.ids
        if signals.job_enqueued.receivers:
            to_announce.append(batch.new_jobs())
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


def _in_batches(db: Database, jobs: Iterable[Prepared]) -> Iterator[Batch]:
    """Consume the jobs a batch at a time, so that memory does not grow with their number."""
    ahead: dict[object, int] = {}
    batch: list[Prepared] = []
    size = 0
    for job in jobs:
        batch.append(job)
        size += len(job.args)
        if len(batch) == BATCH or size > BATCH_BYTES:
            yield Batch(db, batch, ahead)
            batch = []
            size = 0
    if batch:
        yield Batch(db, batch, ahead)


class _Deferred:
    """Jobs to store once the default database commits. What can be refused is refused now."""

    def __init__(self, db: Database, batches: list[Batch]) -> None:
        self.db = db
        self.batches = batches
        self.ids = [job_id for batch in batches for job_id in batch.ids]

    def register(self) -> None:
        if any(batch.given_ids or batch.dependencies for batch in self.batches):
            earlier = after_default.pending(_Deferred)
            self._check_ids({job_id for each in earlier for job_id in each.ids})
        after_default.defer(self)

    def _check_ids(self, pending: set[str]) -> None:
        """`pending` holds the ids of the jobs that this transaction has already enqueued."""
        for batch in self.batches:
            after.check_upstream(self.db, batch.ids, batch.dependencies, pending)
            taken = batch.taken_id() or min(pending.intersection(batch.ids), default=None)
            if taken:
                raise DuplicateJob(f"A job with the id {taken!r} exists.")
            pending.update(batch.ids)

    def __call__(self) -> None:
        while True:
            try:
                _store(self.db, self.batches, is_late=True)
                return
            except DuplicateJob:
                # Another caller has taken an id since our check. Its job will run in place of
                # ours, so store the others without it.
                dropped = [batch.drop_taken() for batch in self.batches]
                if not any(dropped):
                    raise
