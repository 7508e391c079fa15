"""`beat_schedule`, as our own schedules. Each tick enqueues a job that sends the entry's task."""

import logging
from datetime import timedelta
from functools import cache
from typing import Any

from celery.beat import Scheduler
from celery.schedules import crontab, schedule
from cronsim import CronSim
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured

from django_moul import current_job, periodic, worker
from django_moul.celery import app
from django_moul.models import Job

logger = logging.getLogger("django_moul")

KEEP_SECONDS = 3600
USUAL_SCHEDULER = "celery.beat:PersistentScheduler"


@cache
def scheduler() -> Scheduler:
    app.load_tasks()
    app.get().finalize()  # Entries may be added as it is finalized.
    return Scheduler(app.get())


@worker(name="celery.beat", atomic=True, keep=KEEP_SECONDS)
def send(entry: str) -> None:
    found = scheduler().schedule.get(entry)  # A deploy may have removed it.
    if found and _is_on_its_weekday(found.schedule):
        scheduler().apply_async(found, advance=False)


def declare() -> None:
    celery_app = app.get()
    if apps.is_installed("django_celery_beat") or celery_app.conf.beat_scheduler != USUAL_SCHEDULER:
        logger.warning("Celery has a scheduler of its own here, so keep `celery beat` running.")
        return
    for name, entry in scheduler().schedule.items():
        route = celery_app.amqp.router.route(
            dict(entry.options), entry.task, entry.args, entry.kwargs
        )
        # Whoever serves the task's queue may serve no other.
        queue = route["queue"].name if "queue" in route else celery_app.conf.task_default_queue
        periodic(args={"entry": name}, **_timing(name, entry.schedule))(send.using(queue=queue))


def _timing(name: str, when: Any) -> dict[str, Any]:
    if type(when) is crontab:
        return {"cron": _cron(when), "timezone": when.tz}
    if type(when) is schedule:
        return {"every": when.run_every}
    raise ImproperlyConfigured(
        f"beat_schedule[{name!r}] is a {type(when).__name__}, and moul_worker runs only intervals "
        "and crontabs. Use django-celery-beat and its own process for it."
    )


def _cron(when: crontab) -> str:
    """Celery needs both day fields to match, and cron either. So with both, only one goes here."""
    days = _field(when.day_of_month, 31)
    weekdays = _field(when.day_of_week, 7) if days == "*" else "*"
    times = f"{_field(when.minute, 60)} {_field(when.hour, 24)}"
    return f"{times} {days} {_field(when.month_of_year, 12)} {weekdays}"


def _field(values: set[int], possible: int) -> str:
    return "*" if len(values) == possible else ",".join(map(str, sorted(values)))


def _is_on_its_weekday(when: Any) -> bool:
    """Check the weekdays that `_cron` left out, against the tick: its job may run a day late."""
    if type(when) is not crontab:
        return True
    enqueued = Job.objects.get(pk=current_job().id).inserted_at.astimezone(when.tz)
    tick = next(CronSim(_cron(when), enqueued + timedelta(seconds=1), reverse=True))
    return tick.isoweekday() % 7 in when.day_of_week
