import re
import tracemalloc
from datetime import UTC, datetime, timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import connection, transaction
from django.forms import model_to_dict
from freezegun import freeze_time

from django_moul import (
    DuplicateJob,
    InvalidJob,
    NoResult,
    UnknownWorker,
    aenqueue,
    enqueue,
    enqueue_many,
    signals,
    worker,
)
from django_moul.models import Job
from django_moul.testing import drain
from tests.app.workers import aecho, echo, fail
from tests.events import happened, record

pytestmark = pytest.mark.django_db


def test_the_returned_job_is_the_stored_job():
    options = {"queue": "mail", "priority": -3, "max_attempts": 4, "timeout": 1.5, "expires": 60}
    job = echo.using(**options, tags=["a"], meta={"k": 1}, delay=timedelta(hours=1)).enqueue([1])
    assert re.fullmatch(r"job_[0-9A-HJKMNP-TV-Z]{26}", job.id)
    assert model_to_dict(job) == model_to_dict(Job.objects.get())
    assert (job.state, job.args, job.tags, job.timeout) == ("scheduled", {"value": [1]}, ["a"], 1.5)
    assert job.scheduled_at - job.inserted_at == timedelta(hours=1)
    assert job.expires_at - job.scheduled_at == timedelta(seconds=60)


def test_ids_are_ulids_that_sort_by_time():
    with freeze_time(datetime.fromtimestamp(1_469_918_176.3855, UTC)):
        earlier = enqueue_many(echo.prepare() for _ in range(50))
    assert {job_id[:14] for job_id in earlier} == {"job_01ARYZ6S41"}
    ids = [*earlier, echo.enqueue().id]
    assert ids == sorted(set(ids))


@worker(queue="own", priority=2)
def opinionated(): ...


def test_the_nearest_option_wins_and_none_is_the_default(settings):
    assert (echo.enqueue().queue, echo.enqueue().max_attempts) == ("default", 20)
    settings.MOUL = {"DEFAULTS": {"queue": "site", "max_attempts": 3}}
    job = opinionated.using(priority=5).using(priority=None, tags=["t"]).enqueue()
    assert (job.queue, job.priority, job.max_attempts, job.tags) == ("own", 5, 3, ["t"])
    assert (echo.enqueue().queue, opinionated.enqueue().priority) == ("site", 2)


def test_the_later_way_to_say_when_wins():
    at = datetime(2040, 1, 1, tzinfo=UTC)
    assert echo.using(delay=5).using(scheduled_at=at).enqueue().scheduled_at == at
    assert echo.using(scheduled_at=at).using(delay=0).enqueue().state == "available"


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"Priority": 1}, "Unknown option 'Priority'. Did you mean 'priority'"),
        ({"eta": 1}, "Did you mean 'scheduled_at'"),
        ({"priority": "1"}, "priority must be a whole number"),
        ({"priority": 2**31}, "priority must be a whole number"),
        ({"max_attempts": 0}, "max_attempts must be a whole number from 1"),
        ({"queue": "two words"}, "queue must be .* no spaces"),
        ({"queue": "mail\n"}, "queue must be"),
        ({"delay": float("nan")}, "delay must be seconds"),
        ({"delay": 1e30}, "delay must be seconds"),
        ({"timeout": 0}, "timeout must be more than zero"),
        ({"scheduled_at": datetime(2040, 1, 1)}, "must have a time zone"),
        ({"scheduled_at": datetime(2040, 1, 1, tzinfo=UTC), "delay": 1}, "not both"),
        ({"tags": "urgent"}, "tags must be a list"),
        ({"id": "-x"}, "id must be"),
        ({"id": "x" * 65}, "id must be"),
        ({"meta": {"at": datetime(2040, 1, 1)}}, "meta holds"),
        ({"meta": {"a": "x" * 2**16}}, "64 KiB"),
        ({"when": "discarded"}, "when needs after"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, why):
    with pytest.raises(InvalidJob, match=why):
        enqueue(echo, **options)
    assert not Job.objects.exists()


def test_a_worker_is_found_by_name_and_nothing_else_is():
    assert enqueue("SendEmailNotification", {"to": "a@example.com"}).queue == "mail"
    with pytest.raises(UnknownWorker, match="Did you mean 'SendEmailNotification'"):
        enqueue("sendemailnotification")
    with pytest.raises(UnknownWorker):
        enqueue("os.getcwd")


def test_async_code_can_enqueue_and_wait():
    first = async_to_sync(aecho.aenqueue)("a")
    second = async_to_sync(aenqueue)(echo, {"value": "b"}, priority=1)
    drain()
    assert [async_to_sync(job.aget_result)() for job in (first, second)] == ["a", "b"]


def test_a_repeated_id_is_refused_and_the_transaction_goes_on():
    with transaction.atomic():
        echo.using(id="order:1").enqueue(1)
        with pytest.raises(DuplicateJob, match="order:1"):
            echo.using(id="order:1").enqueue(2)
        echo.using(id="ORDER:1").enqueue(3)
    assert sorted(job.args["value"] for job in Job.objects.all()) == [1, 3]


@freeze_time("2030-01-01")
def test_jobs_run_by_priority_then_due_time_then_enqueue_order():
    echo.using(id="z").enqueue(2)
    enqueue_many(echo.using(id=name).prepare(n) for n, name in [(3, "y"), (4, "x")])
    echo.using(priority=1, scheduled_at=datetime(2020, 1, 1, tzinfo=UTC)).enqueue(5)
    echo.using(scheduled_at=datetime(2029, 1, 1, tzinfo=UTC)).enqueue(1)
    echo.using(priority=-1).enqueue(0)
    drain()
    assert [event.value for event in happened("ran")] == [0, 1, 2, 3, 4, 5]


def test_many_jobs_get_their_ids_in_order():
    variants = [echo, aecho.using(timeout=5, tags=["t"]), echo.using(delay=60, queue="later")]
    ids = enqueue_many(variants[n % 3].prepare(f"{n}\t\\\n") for n in range(2500))
    jobs = list(Job.objects.order_by("sequence"))
    assert [job.id for job in jobs] == ids
    assert [job.args["value"] for job in jobs] == [f"{n}\t\\\n" for n in range(2500)]
    assert {(job.queue, job.state, job.timeout) for job in jobs} == {
        ("default", "available", None),
        ("default", "available", 5),
        ("later", "scheduled", None),
    }
    assert enqueue_many([]) == []


@pytest.mark.parametrize(
    ("last", "error"),
    [
        (lambda: echo.prepare(object()), InvalidJob),
        (lambda: echo.using(id="first").prepare(), DuplicateJob),
        (lambda: "not a prepared job", InvalidJob),
    ],
)
def test_many_jobs_are_all_or_nothing(last, error):
    def jobs():
        yield echo.using(id="first").prepare()
        yield from (echo.prepare(n) for n in range(1500))
        yield last()

    with pytest.raises(error):
        enqueue_many(jobs())
    assert not Job.objects.exists()


def test_many_jobs_are_not_held_in_memory():
    tracemalloc.start()
    enqueue_many(echo.prepare("x" * 200_000) for _ in range(300))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 300 * 200_000 / 2


def test_receivers_hear_of_each_new_job():
    heard = []

    def receiver(job, **kwargs):
        heard.append(job.id)

    signals.job_enqueued.connect(receiver)
    assert [echo.enqueue().id, *enqueue_many([echo.prepare(), echo.prepare()])] == heard


def count_jobs():
    record("counted", jobs=Job.objects.count())


def test_a_job_is_invisible_until_commit_and_gone_on_rollback(site):
    with transaction.atomic():
        kept = echo.enqueue("kept")
        with transaction.atomic():
            echo.enqueue("dropped")
            transaction.set_rollback(True)
        assert site.call(count_jobs).wait(30) == 0
        with pytest.raises(NoResult, match="inside a transaction"):
            kept.get_result()
    assert happened("counted", jobs=0)
    with pytest.raises(TimeoutError):
        kept.get_result(timeout=0.01)
    site.worker()
    assert kept.get_result(timeout=30) == "kept"
    assert list(Job.objects.all()) == [kept]
    with pytest.raises(NoResult, match="ValueError: boom"):
        fail.using(max_attempts=1).enqueue().get_result(timeout=30)


def test_a_job_can_be_enqueued_under_manual_transactions(transactional_db):
    connection.set_autocommit(False)
    try:
        echo.enqueue()
        enqueue_many([echo.prepare(), echo.prepare()])
        connection.rollback()
    finally:
        connection.set_autocommit(True)
    assert not Job.objects.exists()


def test_tags_match_whole_and_by_case():
    job = echo.using(tags=["vip", "eu west"]).enqueue()
    echo.using(tags=["VIP", "vip2"]).enqueue()
    assert list(Job.objects.tagged("vip")) == list(Job.objects.tagged("eu west")) == [job]
