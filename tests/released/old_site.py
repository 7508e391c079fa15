"""A project as it was before the upgrade. It may use only what 0.1.0 has."""

import os

from django.core.management import call_command
from django.db.models import F

import django_moul
from django_moul import Discard, Limit, current_job, enqueue_many, pause, periodic, worker
from django_moul.models import Job
from tests.events import happened, record, until

DAY = 86400
IS_OLD_CODE = not hasattr(django_moul, "emit")

BEFORE_UPGRADE = {
    "completed": "completed",
    "discarded": "discarded",
    "retryable": "retryable",
    "scheduled": "scheduled",
    "cancelled": "discarded",
    "stepped": "executing",
    "dependant": "waiting",
    "limited": "waiting",
    "paused-queue": "available",
    "paused-worker": "waiting",
}


@worker(name="old.repeat")
def echo(value=None):
    return value


@worker(name="old.unique", unique=True)
def unique(value):
    return value


@worker(name="old.fails_at_first", backoff=lambda attempt: DAY)
def fails_at_first(for_good: bool):
    if not happened("upgraded"):
        raise Discard("too early") if for_good else ValueError("too early")
    return "mended"


@worker(name="old.stepped", limit=Limit(running=1, rate="100/s"))
def stepped():
    first = current_job().step("first", lambda: "after" if happened("upgraded") else "before")
    record("stepped")
    until(lambda: happened("upgraded"), timeout=100)
    return first


@worker(name="old.follower")
def follower():
    return [upstream.result for upstream in current_job().upstream()]


@worker(name="old.daily")
def daily():
    return "ticked"


def named_jobs():
    """Those whose ids the test chose. Unique and scheduled jobs cannot be given one."""
    return Job.objects.filter(id__in=list(BEFORE_UPGRADE))


def states():
    return dict(named_jobs().values_list("id", "state"))


def fill():
    """Leave a job in every state, with the help of a worker that the test starts."""
    from django_moul.models import Tick  # Only the old code has it.

    call_command("migrate")
    record("migrated")
    echo.using(id="completed").enqueue("kept 😀")
    fails_at_first.using(id="discarded").enqueue(for_good=True)
    fails_at_first.using(id="retryable").enqueue(for_good=False)
    echo.using(id="scheduled", delay=DAY).enqueue("x" * 20_000)
    echo.using(id="cancelled", delay=DAY).enqueue().cancel()
    stepped.using(id="stepped").enqueue()
    follower.using(id="dependant", after=["completed", "stepped"]).enqueue()
    until(lambda: happened("stepped"))
    stepped.using(id="limited").enqueue()
    pause("closed")
    pause("ajar", worker=echo.name)
    echo.using(id="paused-queue", queue="closed").enqueue(1)
    unique.using(queue="closed").enqueue({"a": 1})
    echo.using(id="paused-worker", queue="ajar").enqueue(2)
    until(lambda: states() == BEFORE_UPGRADE)
    until(Tick.objects.exists)
    record("filled")

    until(lambda: happened("worker killed"))
    Tick.objects.update(latest=F("latest") - 3 * DAY)  # As if the upgrade took three days.


def serve_requests():
    """What views do with jobs."""
    assert IS_OLD_CODE
    first = echo.using(id="first", tags=["web"], meta={"user": 7}).enqueue("é")
    follower.using(id="dependant", after=[first]).enqueue()
    enqueue_many(echo.using(id=f"bulk-{number}").prepare(number) for number in range(2))
    for value in ("old", "old", "new"):
        unique.enqueue(value)
    assert echo.using(id="cancelled").enqueue().cancel()
    retried = echo.using(id="retried").enqueue("again")
    assert retried.cancel()
    assert retried.retry()
    deleted = echo.using(id="deleted").enqueue()
    follower.using(id="bereft", after=[deleted]).enqueue()
    deleted.delete()

    assert Job.objects.get(id="flow-retried").cancel()
    assert Job.objects.get(id="flow-retried").retry()
    Job.objects.get(id="flow-deleted").delete()


if os.environ.get("TEST_SCHEDULE"):
    periodic(every=DAY)(daily)
