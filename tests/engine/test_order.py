"""Which job a node takes next, and how many."""

import time
from datetime import timedelta

import psutil
import pytest
from django.db import transaction
from django.utils import timezone

from django_moul import enqueue_many, worker
from django_moul.models import Job
from tests.app.workers import aecho, echo, hold
from tests.engine.support import all_complete
from tests.events import happened, reaches, record, until


@worker
def brief():
    time.sleep(0.001)


def test_jobs_run_by_priority_then_due_time_then_enqueue_order(site):
    overdue = timezone.now() - timedelta(hours=1)
    echo.using(priority=5).enqueue("last")
    enqueue_many((aecho if n % 7 == 0 else echo).prepare(n) for n in range(200))
    echo.using(scheduled_at=overdue).enqueue("overdue")
    retry = echo.enqueue("retry")
    Job.objects.filter(pk=retry.pk).update(
        state="retryable", attempt=1, scheduled_at=overdue - timedelta(hours=1)
    )
    echo.using(priority=-1).enqueue("first")
    site.burst("--concurrency", 1)
    ran = [event.value for event in happened("ran")]
    assert ran == ["first", "retry", "overdue", *range(200), "last"]


def test_a_deep_urgent_queue_starves_no_other(site):
    enqueue_many(echo.using(queue="busy", priority=-9).prepare("busy") for _ in range(1500))
    enqueue_many(echo.using(queue="quiet", priority=9).prepare("quiet") for _ in range(5))
    site.burst("--concurrency", 2)
    ran = [event.value for event in happened("ran")]
    assert ran[:500].count("quiet") == 5


@pytest.mark.parametrize(
    "queues, options", [("busy,mail:1", {}), ("busy,mail", {"max_attempts": 1})]
)
def test_claiming_ahead_starves_no_job_that_needs_a_free_slot(site, queues, options):
    enqueue_many(brief.using(queue="busy").prepare() for _ in range(5000))
    site.worker("--queues", queues, "--concurrency", 2)
    until(lambda: Job.objects.filter(state="completed").count() > 50)
    for _ in range(5):
        reaches(echo.using(queue="mail", **options).enqueue(), "completed")
    assert Job.objects.filter(state="available").exists()


def test_a_node_keeps_to_its_queues_and_their_caps(site):
    mail = enqueue_many(hold.using(queue="mail").prepare() for _ in range(5))
    unserved = echo.using(queue="Mail").enqueue()
    site.worker("--queues", "mail:2,default")
    until(lambda: len(happened("holding")) == 2)
    reaches(echo.enqueue(), "completed")
    assert Job.objects.filter(state="executing").count() == 2
    record("go")
    until(lambda: Job.objects.filter(pk__in=mail, state="completed").count() == 5)
    assert reaches(unserved, "available").attempt == 0


def test_jobs_claimed_ahead_of_a_slow_one_go_back_with_no_attempt_used(site):
    enqueue_many(echo.prepare() for _ in range(100))
    slow = hold.enqueue()
    last_chance = echo.using(max_attempts=1, priority=1).enqueue()
    behind = Job.objects.filter(pk__in=enqueue_many(echo.prepare() for _ in range(100)))
    site.worker("--concurrency", 1)
    until(lambda: happened("holding"))
    until(lambda: list(Job.objects.filter(state="executing")) == [slow])
    assert set(behind.values_list("state", "attempt", "attempted_by")) == {("available", 0, None)}

    urgent = echo.using(priority=-1).enqueue()
    record("go")
    all_complete()
    ran = [event.job for event in happened("ran")]
    assert (ran[100], ran[-1], len(ran)) == (urgent.id, last_chance.id, 202)


@worker
def note_executing():
    record(
        "executing", ids=list(Job.objects.filter(state="executing").values_list("id", flat=True))
    )


def test_a_last_attempt_is_never_held_ahead_of_a_free_slot(site):
    enqueue_many(echo.prepare() for _ in range(100))
    watcher = note_executing.enqueue()
    enqueue_many(echo.using(max_attempts=1).prepare() for _ in range(20))
    site.burst("--concurrency", 1)
    (seen,) = happened("executing")
    assert watcher.id in seen.ids
    assert not Job.objects.filter(pk__in=seen.ids, max_attempts=1).exists()
    assert len(happened("ran")) == 120


@pytest.mark.on("postgresql", "mysql")
def test_a_due_job_that_someone_has_locked_does_not_set_the_node_spinning(site):
    process = site.worker()
    reaches(echo.enqueue(), "completed")
    job = echo.using(delay=0.3).enqueue()
    with transaction.atomic():
        Job.objects.select_for_update().get(pk=job.pk)
        until(lambda: timezone.now() > job.scheduled_at)
        (node,) = process.nodes
        before = sleeps(node)
        until(lambda: timezone.now() > job.scheduled_at + timedelta(seconds=0.5))
        assert sleeps(node) - before < 500
    reaches(job, "completed")


def sleeps(node):
    """Each statement puts the thread that sends it to sleep."""
    return sum(sum(psutil.Process(thread.id).num_ctx_switches()) for thread in node.threads())
