"""Enqueueing prepared jobs, in the caller's transaction."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext

from django.db import DEFAULT_DB_ALIAS, connections

from django_moul import conf, signals
from django_moul.exceptions import DuplicateJob, InvalidJob
from django_moul.models import Job
from django_moul.store import workflows
from django_moul.store.databases import BATCH, Database, database
from django_moul.store.insert import Batch, Prepared

BATCH_BYTES = 2**23


def one(prepared: Prepared) -> Job:
    db, batch = database(), Batch([prepared])
    if _must_wait_for_default(db):
        _Deferred([batch]).register(db)
        return batch.instance(0, db.connection.alias)
    with nullcontext() if batch.is_plain else db.transaction():
        batch.store(db, Counter())
        job = batch.instance(0, db.connection.alias)
    if signals.job_enqueued.receivers and not batch.merged:
        signals.job_enqueued.send_robust(Job, job=job)
    if _drain_if_eager():
        job.refresh_from_db()
    return job


def enqueue_many(jobs: Iterable[Prepared]) -> list[str]:
    """Enqueue all of these jobs or none, and return their ids in order."""
    db = database()
    if not _must_wait_for_default(db):
        return _store(db, _batches(jobs))
    deferred = _Deferred(list(_batches(jobs)))
    deferred.register(db)
    return deferred.ids


def _store(db: Database, batches: Iterable[Batch], *, merge: bool = True) -> list[str]:
    ids: list[str] = []
    new: list[str] = []
    ahead = Counter[object]()
    with db.transaction():
        for batch in batches:
            batch.store(db, ahead, merge=merge)
            ids += batch.ids
            if signals.job_enqueued.receivers:
                new += [
                    job_id for place, job_id in enumerate(batch.ids) if place not in batch.merged
                ]
    for start in range(0, len(new), BATCH):
        for job in Job.objects.filter(pk__in=new[start : start + BATCH]).order_by("sequence"):
            signals.job_enqueued.send_robust(Job, job=job)
    _drain_if_eager()
    return ids


def _batches(jobs: Iterable[Prepared]) -> Iterator[Batch]:
    batch: list[Prepared] = []
    size = 0
    for job in jobs:
        if type(job) is not Prepared:
            raise InvalidJob(f"enqueue_many takes what prepare() returns, not {job!r:.100}.")
        batch.append(job)
        size += len(job.args)
        if len(batch) == BATCH or size > BATCH_BYTES:
            yield Batch(batch)
            batch, size = [], 0
    if batch:
        yield Batch(batch)


def _must_wait_for_default(db: Database) -> bool:
    """Whether jobs have a database of their own, and the project's has a transaction open."""
    if db.connection.alias == DEFAULT_DB_ALIAS:
        return False
    blocks = connections[DEFAULT_DB_ALIAS].atomic_blocks
    return any(not getattr(block, "_from_testcase", False) for block in blocks)


class _Deferred:
    """Jobs to store once the default database commits. What can be refused is refused now."""

    def __init__(self, batches: list[Batch]) -> None:
        self.batches = batches
        self.ids = [job_id for batch in batches for job_id in batch.ids]

    def register(self, db: Database) -> None:
        default = connections[DEFAULT_DB_ALIAS]
        if any(t.id or t.after for batch in self.batches for t in batch.templates):
            earlier = (hook for _, hook, _ in default.run_on_commit if isinstance(hook, _Deferred))
            known = {job_id for deferred in earlier for job_id in deferred.ids}
            for batch in self.batches:
                workflows.check_upstream(db, batch.dependencies, known)
                if taken := batch.taken_id() or min(known.intersection(batch.ids), default=None):
                    raise DuplicateJob(f"A job with the id {taken!r} exists.")
                known.update(batch.ids)
        # Ahead of the project's own hooks, since one of those that raises stops the rest.
        place = sum(isinstance(hook, _Deferred) for _, hook, _ in default.run_on_commit)
        default.on_commit(self)
        default.run_on_commit.insert(place, default.run_on_commit.pop())

    def __call__(self) -> None:
        # The caller holds these ids already, so unique jobs merge only when they start.
        _store(database(), self.batches, merge=False)


def _drain_if_eager() -> bool:
    if eager := conf.settings().eager:
        from django_moul.engine.drain import drain

        drain()
    return eager
