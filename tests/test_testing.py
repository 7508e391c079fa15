from contextlib import suppress
from datetime import date, datetime, timedelta

import pytest
from asgiref.sync import sync_to_async
from django.db import IntegrityError, transaction
from django.test import override_settings
from django.utils import timezone, translation
from freezegun import freeze_time

from django_moul import InvalidJob, current_job, emit, enqueue_many, worker
from django_moul.models import Job
from django_moul.testing import assert_enqueued, drain
from tests.app.models import Counter
from tests.app.workers import echo, fail
from tests.internals import base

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


@worker(backoff=lambda attempt: 0, max_attempts=2)
def insert_twice(catch: bool):
    first = current_job().step("insert", lambda: Counter.objects.create(name=str(catch)).pk)
    with suppress(IntegrityError if catch else ()):
        Counter.objects.create(pk=first, name="again")
    return Counter.objects.filter(pk=first).count()


def note(name):
    transaction.on_commit(lambda: echo.enqueue(name))


@worker
def add_hooks():
    note("outside")
    with transaction.atomic():
        note("committed")
    with suppress(ValueError), transaction.atomic():
        note("rolled back")
        raise ValueError


@worker
async def aadd_hooks():
    await sync_to_async(add_hooks)()


@worker(atomic=True)
def fail_in_hook():
    transaction.on_commit(lambda: 1 / 0)


def greet(context, name, *, loudly=False): ...


def test_a_database_error_costs_a_handler_only_its_statement():
    caught, uncaught = insert_twice.enqueue(True), insert_twice.enqueue(False)
    assert drain(raise_errors=False) == 3
    assert caught.get_result() == 1
    assert Job.objects.get(pk=uncaught.pk).error.startswith("IntegrityError")
    assert Counter.objects.count() == 2  # The step was kept, so the retry skipped it.


@pytest.mark.parametrize("handler", [add_hooks, aadd_hooks], ids=["sync", "async"])
def test_a_handlers_commit_hooks_run_once_and_the_tests_do_not(
    handler, django_capture_on_commit_callbacks
):
    note("the test's own")
    with django_capture_on_commit_callbacks(execute=True):
        handler.enqueue()
        drain()
    echoed = Job.objects.filter(worker=echo.name).order_by("sequence")
    assert [job.get_result() for job in echoed] == ["outside", "committed"]


def test_drain_raises_the_error_of_a_commit_hook():
    fail_in_hook.enqueue()
    with pytest.raises(ZeroDivisionError):
        drain()


def test_assert_enqueued_takes_a_task_and_its_arguments_by_name(settings):
    settings.TASKS = {"default": {"BACKEND": "django_moul.backend.MoulBackend"}}
    task = base.task(greet, takes_context=True)
    task.enqueue("Ann", loudly=True)
    task.enqueue(name="Bo")
    assert_enqueued(task, count=2)
    assert_enqueued(task, {"name": "Ann", "loudly": True}, count=1)
    assert_enqueued(task, {"name": "Bo"}, count=1)
    assert_enqueued(task, {"name": "Cy"}, count=0)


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


def test_an_eager_call_does_not_raise_the_error_of_an_unrelated_job(settings):
    @worker
    def meddle():
        fail.using(max_attempts=1).enqueue("nested")

    for call in (echo.enqueue, lambda: enqueue_many([echo.prepare()]), lambda: emit("news")):
        settings.MOUL = {}
        fail.using(max_attempts=1).enqueue("earlier")
        meddle.enqueue()
        settings.MOUL = {"EAGER": True}
        call()
    assert Job.objects.filter(state="discarded").count() == 6
    assert Job.objects.filter(worker=echo.name, state="completed").count() == 2


@pytest.mark.parametrize("how", ["itself", "enqueue", "child", "event"])
def test_an_eager_call_raises_the_errors_of_the_jobs_that_it_sets_going(settings, how):
    @worker
    def cause():
        if how == "enqueue":
            return fail.enqueue("mine").id
        if how == "child":
            return current_job().run("child", fail.prepare("mine"))
        if how == "event":
            current_job().wait_for("go", "go")
        raise ValueError("mine")

    settings.MOUL = {"EAGER": True}
    with pytest.raises(ValueError, match="mine"):
        cause.enqueue()
        assert how == "event"
        emit("go")
