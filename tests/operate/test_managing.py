from datetime import timedelta

import pytest
from django.utils import timezone

from django_moul import enqueue_many
from django_moul.exceptions import JobExecuting
from django_moul.models import Job, State
from django_moul.testing import drain
from tests.app.workers import echo, fail, hold
from tests.events import happened, until

pytestmark = pytest.mark.django_db


def one_in_each_state():
    for state in State.values:
        job = echo.using(id=state, delay=60).enqueue()
        Job.objects.filter(pk=job.pk).update(state=state, claim=1 if state == "executing" else None)


def states():
    return {job.id: job.state for job in Job.objects.all() if job.id != job.state}


def test_a_retry_starts_afresh_and_keeps_the_errors():
    job = fail.using(max_attempts=2).enqueue()
    drain(raise_errors=False)
    assert job.retry()
    assert (job.state, job.attempt, job.discarded_at) == ("available", 0, None)
    assert [(e["attempt"], e["exception"], e["message"]) for e in job.errors] == [
        (1, "builtins.ValueError", "boom"),
        (2, "builtins.ValueError", "boom"),
    ]
    assert drain(raise_errors=False) == 2


def test_a_bulk_retry_takes_only_discarded_jobs():
    one_in_each_state()
    assert Job.objects.retry() == 1
    assert states() == {"discarded": "available"}


def test_one_job_can_also_be_hurried():
    one_in_each_state()
    retried = {job.id for job in Job.objects.all() if job.retry()}
    assert retried == states().keys() == {"discarded", "retryable", "scheduled"}
    assert Job.objects.get(pk="scheduled").scheduled_at < timezone.now() + timedelta(seconds=1)


def test_a_bulk_retry_leaves_out_and_counts_cancelled_jobs():
    fail.using(max_attempts=1).enqueue()
    drain(raise_errors=False)
    echo.enqueue().cancel()
    retried = Job.objects.retry()
    assert (retried, retried.cancelled) == (1, 1)
    assert Job.objects.retry(include_cancelled=True) == 1
    assert not Job.objects.filter(cancelled_at__isnull=False).exists()


def test_cancel_discards_what_is_not_running_and_marks_what_is():
    one_in_each_state()
    assert Job.objects.cancel() == 5
    assert states() == dict.fromkeys(
        ["available", "scheduled", "waiting", "retryable"], "discarded"
    )
    assert Job.objects.get(pk="executing").cancelled_at
    assert not Job.objects.get(pk="completed").cancel()


def test_causes_ignore_particulars_but_not_status_codes():
    for message in (
        "order 17 for a@example.com: HTTP 503",
        "order 204 for b@example.com: HTTP 503",
        "404 Client Error for /orders/9",
    ):
        fail.using(max_attempts=1).enqueue(message)
    drain(raise_errors=False)
    assert set(Job.objects.values_list("cause", flat=True)) == {
        "ValueError: order … for … HTTP 503",
        "ValueError: 404 Client Error for …",
    }


def test_a_running_job_is_never_deleted(site):
    job, _ = hold.enqueue(), echo.using(delay=60).enqueue()
    site.worker()
    until(lambda: happened("holding"))
    with pytest.raises(JobExecuting):
        job.delete()
    assert Job.objects.all().delete() == (1, {"django_moul.Job": 1})
    assert list(Job.objects.all()) == [job]
    assert not hasattr(Job.objects, "delete")


def test_bulk_actions_go_in_batches_and_follow_slices(monkeypatch):
    monkeypatch.setattr("django_moul.operate.actions.WINDOW", 2000)
    enqueue_many(echo.prepare(n) for n in range(2500))
    assert Job.objects.order_by("sequence")[:3].cancel() == 3
    assert {job.args["value"] for job in Job.objects.filter(state="discarded")} == {0, 1, 2}
    batches = []
    assert Job.objects.cancel(progress=batches.append) == 2497
    assert batches == [1000, 1000, 497]
