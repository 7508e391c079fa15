from datetime import date, datetime, timedelta

import pytest
from django.test import override_settings
from django.utils import timezone, translation
from freezegun import freeze_time

from django_moul import InvalidJob, current_job, enqueue_many, worker
from django_moul.models import Job
from django_moul.testing import assert_enqueued, drain
from tests.app.models import Counter
from tests.app.workers import echo, fail

pytestmark = pytest.mark.django_db


@worker
def count_down(n: int):
    translation.activate("de")
    Counter.objects.create(name=str(n))
    if n:
        count_down.enqueue(n - 1)


@worker
async def count_rows():
    return await Counter.objects.acount(), current_job().attempt


@worker
def remind(on: date, to: str): ...


@worker
def days_until(on: date, since: "datetime"):
    return (on - since.date()).days


def test_drain_runs_jobs_and_theirs_in_the_tests_transaction():
    count_down.enqueue(2)
    job = count_rows.using(priority=1).enqueue()
    assert drain() == 4
    assert job.get_result() == [3, 1]
    assert translation.get_language() == "en-us"


def test_drain_follows_a_frozen_clock():
    with freeze_time("2030-01-01") as clock:
        echo.using(delay=timedelta(hours=1)).enqueue()
        count_rows.using(delay=timedelta(hours=1), timeout=5).enqueue()
        assert drain() == 0
        clock.tick(timedelta(hours=1))
        assert drain() == 2


def test_a_frozen_clocks_dates_arrive_as_dates():
    with freeze_time("2030-01-01"):
        job = days_until.enqueue(date.today() + timedelta(days=2), timezone.now())
        drain()
        with pytest.raises(InvalidJob, match="annotate"):
            echo.enqueue(timezone.now())
    assert job.get_result() == 2
    job = days_until.enqueue(date(2030, 1, 4), datetime(2030, 1, 1))
    drain()
    assert job.get_result() == 3


def test_drain_records_a_failure_and_raises_it():
    job = fail.using(max_attempts=1).enqueue("no")
    with pytest.raises(ValueError, match="no"):
        drain()
    assert Job.objects.get(pk=job.pk).state == "discarded"


def test_drain_can_keep_to_some_queues():
    echo.enqueue(), echo.using(queue="mail").enqueue()
    assert drain(queues=["mail"]) == 1
    assert Job.objects.get(state="available").queue == "default"


def test_assert_enqueued_matches_arguments_as_they_are_stored():
    job = remind.using(queue="mail").enqueue(date(2030, 1, 1), "a")
    assert assert_enqueued(remind, {"on": date(2030, 1, 1)}, queue="mail", count=1) == [job]
    assert assert_enqueued(echo, count=0) == []
    with pytest.raises(AssertionError, match=r"(?s)found 0.*mail: .*2030-01-01"):
        assert_enqueued(remind, {"to": "b"})
    drain()
    with pytest.raises(AssertionError, match="none"):
        assert_enqueued(remind.name)


def test_eager_runs_each_job_as_it_is_enqueued():
    with override_settings(MOUL={"EAGER": True}):
        assert count_down.enqueue(2).state == "completed"
        assert Counter.objects.count() == 3
        enqueue_many([echo.prepare()])
        assert echo.using(delay=60).enqueue().state == "scheduled"
    assert Job.objects.filter(state="completed").count() == 4
    assert echo.enqueue().state == "available"
