from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, transaction
from django.db.models import F

from django_moul import InvalidJob, current_job, enqueue_many, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests import by_hand
from tests.app.models import Counter
from tests.by_hand import states
from tests.events import happened, reaches, record, until
from tests.internals import Ending, ExitReport, database, release_jobs_of

overlapping = pytest.mark.on("postgresql", "mysql")  # SQLite has one writer at a time.


@worker(unique=True)
def reindex(doc, deep=False):
    record("indexed", doc=doc, seen=list(Counter.objects.values_list("name", "value")))
    return current_job().id


def elsewhere(function):
    """Call a function on another connection, and fail if it has to wait for this one."""

    def call():
        try:
            return function()
        finally:
            connection.close()

    return ThreadPoolExecutor(1).submit(call).result(20)


def test_equal_calls_give_one_job(db):
    job = reindex.enqueue({"a": 1, "b": 2})
    assert reindex.enqueue(deep=False, doc={"b": 2, "a": 1}) == job
    assert reindex.enqueue({"a": 1, "b": 2}, deep=True) != job
    assert reindex.using(queue="other").enqueue({"a": 1, "b": 2}) != job
    assert drain() == 3


def test_the_earlier_time_and_the_more_urgent_priority_win(db, clock):
    first = reindex.using(delay=10, priority=1).enqueue(1)
    job = reindex.using(delay=60, priority=-1).enqueue(1)
    assert (job.id, job.scheduled_at, job.priority) == (first.id, first.scheduled_at, -1)
    job = reindex.using(priority=5).enqueue(1)
    assert (job.id, job.state, job.priority) == (first.id, "available", -1)


def test_the_later_expiry_wins(db, clock):
    reindex.using(expires=5).enqueue(1)
    reindex.using(expires=50).enqueue(1)
    clock.tick(10)
    assert drain() == 1


def test_a_job_that_started_was_cancelled_or_expired_does_not_count(db, clock):
    running = reindex.enqueue(1)
    by_hand.claim()
    cancelled = reindex.enqueue(1)
    cancelled.cancel()
    expired = reindex.using(expires=1).enqueue(1)
    clock.tick(2)
    drain()
    assert len({running, cancelled, expired, reindex.enqueue(1)}) == 4


def test_bulk_gives_the_same_as_one_by_one(db, clock):
    calls = [(n % 7, {"delay": n * 5 % 11, "priority": n * 3 % 13}) for n in range(40)]

    def outcome(enqueue_all):
        reindex.using(delay=3).enqueue(2)
        ids = enqueue_all()
        jobs = Job.objects.in_bulk()
        Job.objects.all().delete()
        found = [jobs[job_id] for job_id in ids]
        return len(jobs), [(j.args, j.state, j.priority, j.scheduled_at) for j in found]

    singly = outcome(lambda: [reindex.using(**given).enqueue(doc).id for doc, given in calls])
    assert singly[0] == 7
    assert singly == outcome(
        lambda: enqueue_many(reindex.using(**given).prepare(doc) for doc, given in calls)
    )


def test_bulk_merges_across_its_batches(db):
    ids = enqueue_many(reindex.prepare(n % 3) for n in range(1500))
    assert ids == ids[:3] * 500
    assert Job.objects.count() == 3


@pytest.mark.parametrize("option", [{"id": "mine"}, {"after": ["other"]}])
def test_id_and_after_are_refused(option):
    with pytest.raises(InvalidJob, match="is unique"):
        reindex.using(**option)


@pytest.mark.parametrize("way_back", ["failure", "rescue", "retry"])
def test_a_job_may_come_back_while_its_duplicate_waits(db, way_back):
    first = reindex.enqueue(1)
    (claim,) = by_hand.claim(node="gone")
    duplicate = reindex.enqueue(1)
    if way_back == "rescue":
        release_jobs_of(database(), "gone", ExitReport(death="the test says so"))
    else:
        by_hand.end(claim, Ending.FAILED if way_back == "failure" else Ending.DISCARDED)
        first.retry()
    drain()
    assert states(first, duplicate) == ["completed", "completed"]


@overlapping
def test_a_rollback_does_not_take_another_callers_job_with_it(transactional_db):
    with transaction.atomic():
        reindex.enqueue(1)
        kept = elsewhere(lambda: reindex.enqueue(1))
        transaction.set_rollback(True)
    assert drain() == 1
    assert states(kept) == ["completed"]


@overlapping
def test_a_returned_job_waits_for_its_callers_commit(transactional_db):
    job = reindex.enqueue(1)
    with transaction.atomic():
        assert reindex.enqueue(1) == job
        assert elsewhere(by_hand.claim) == []
    assert drain() == 1


@overlapping
def test_callers_in_opposite_order_never_wait_and_their_duplicates_merge(transactional_db):
    def backwards():
        with transaction.atomic():
            return [reindex.enqueue(2), reindex.enqueue(1)]

    first, second = reindex.enqueue(1), reindex.enqueue(2)
    with transaction.atomic():
        reindex.enqueue(1)
        merged, duplicate = elsewhere(backwards)
        reindex.enqueue(2)
    assert merged == second and duplicate != first
    assert drain() == 2
    assert duplicate.get_result(0) == first.get_result(0) == first.id


@overlapping
def test_a_duplicate_runs_if_the_job_that_it_merged_with_is_discarded(transactional_db):
    with transaction.atomic():
        reindex.enqueue(1)
        elsewhere(lambda: reindex.enqueue(1))
    (claim,) = by_hand.claim(5)
    by_hand.end(claim, Ending.DISCARDED)
    assert drain() == 1


def race(name):
    def edit(racer):
        counter = Counter.objects.create(name=f"{name}{racer}")
        for value in range(1, 6):
            with transaction.atomic():
                Counter.objects.filter(pk=counter.pk).update(value=F("value") + 1)
                jobs = [reindex.enqueue(doc) for doc in ([1, 2] if racer % 2 else [2, 1])]
            record("edited", change=[counter.name, value], jobs=[job.id for job in jobs])

    record("ready")
    until(lambda: len(happened("ready")) == 2)
    with ThreadPoolExecutor(10) as threads:
        list(threads.map(edit, range(10)))


@pytest.mark.slow
def test_twenty_racers_each_get_a_job_that_sees_their_change(site):
    site.ready_worker("--processes", 2)
    for racer in [site.call(race, name) for name in "ab"]:
        assert racer.wait(100) == 0, racer.output
    assert len(happened("edited")) == 100
    runs = {job.id: reaches(job, "completed").result for job in Job.objects.all()}
    seen = {run.job: dict(run.seen) for run in happened("indexed")}
    for edit in happened("edited"):
        name, value = edit.change
        assert all(seen[runs[job]][name] >= value for job in edit.jobs)
