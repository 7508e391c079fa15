"""What follows from a cancel or a delete: signals, steps and the rest of a workflow."""

from contextlib import suppress

import pytest
from django.db import transaction

from django_moul import NoResult, current_job, worker
from django_moul.models import Job
from django_moul.signals import job_discarded
from django_moul.testing import drain
from tests import by_hand
from tests.app.workers import echo
from tests.by_hand import in_another_thread, states
from tests.events import happened, record, until


@pytest.fixture
def discarded():
    ids = []

    def receive(job, **kwargs):
        ids.append(job.id)

    job_discarded.connect(receive)
    yield ids
    job_discarded.disconnect(receive)


def cancel_own_job():
    Job.objects.get(pk=current_job().id).cancel()


@worker(timeout=100)
def cancelled_in_a_step():
    current_job().step("reserve", cancel_own_job)
    current_job().step("capture", record, "captured")


@worker(timeout=100)
async def acancelled_in_a_step():
    await current_job().astep("reserve", cancel_own_job)
    await current_job().astep("capture", record, "captured")


@worker(timeout=0.01, max_attempts=1)
def late():
    until(lambda: current_job().cancelled)
    current_job().step("capture", record, "captured")


def chain(length):
    jobs = [echo.using(delay=100).enqueue()]
    while len(jobs) < length:
        jobs.append(echo.using(after=jobs[-1]).enqueue())
    return jobs


def test_a_signal_waits_for_the_callers_commit(transactional_db, discarded):
    kept, cancelled = echo.enqueue(), echo.enqueue()
    with transaction.atomic():
        with suppress(KeyError), transaction.atomic():
            kept.cancel()
            raise KeyError
        cancelled.cancel()
        assert discarded == []
    assert discarded == [cancelled.id]


def test_a_signal_is_sent_in_a_test_case_which_never_commits(db, discarded):
    job = echo.enqueue()
    job.cancel()
    assert discarded == [job.id]


@pytest.mark.parametrize("handler", [cancelled_in_a_step, acancelled_in_a_step])
def test_no_step_begins_after_a_cancel(db, handler):
    job = handler.enqueue()
    drain()
    assert states(job) == ["discarded"]
    assert [step.name for step in job.steps.all()] == ["reserve"]
    assert not happened("captured")


def test_no_step_begins_after_a_timeout(db):
    late.enqueue()
    with pytest.raises(TimeoutError):
        drain()
    assert not happened("captured")


@pytest.mark.parametrize("second_was_cancelled", [False, True])
def test_deleting_a_job_ends_the_whole_workflow(db, second_was_cancelled):
    first, *rest = chain(4)
    clean_up = echo.using(after=rest[-1], when="discarded").enqueue()
    if second_was_cancelled:
        rest[0].cancel()
        drain()
    first.delete()
    drain()
    assert states(*rest, clean_up) == ["discarded"] * 3 + ["completed"]


@pytest.mark.on("postgresql", "mysql")
def test_a_node_does_not_wait_for_a_dependant_that_is_being_deleted(transactional_db):
    first = echo.enqueue()
    doomed, other = (echo.using(after=first).enqueue() for _ in range(2))
    by_hand.catch_up()
    by_hand.end(*by_hand.claim())
    with transaction.atomic():
        doomed.delete()
        node = in_another_thread(by_hand.catch_up)
        node.join(10)
        was_stalled = node.is_alive()
        transaction.set_rollback(True)
    node.join()
    assert not was_stalled
    assert states(other) == ["available"]
    until(lambda: by_hand.catch_up() or states(doomed) == ["available"])


@pytest.fixture
def deleted_before_its_refresh(db, monkeypatch):
    refresh = Job.refresh_from_db

    def lose_the_race(job, *args, **kwargs):
        Job.objects.filter(pk=job.id).delete()
        refresh(job, *args, **kwargs)

    monkeypatch.setattr(Job, "refresh_from_db", lose_the_race)


def test_a_job_may_be_deleted_just_after_a_cancel(deleted_before_its_refresh):
    assert echo.enqueue().cancel()


def test_a_job_may_be_deleted_while_its_result_is_read(deleted_before_its_refresh):
    job = echo.enqueue()
    drain()
    with pytest.raises(NoResult, match="is not stored"):
        job.get_result()
