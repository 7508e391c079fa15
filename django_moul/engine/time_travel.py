"""Letting time pass in a test, for `drain(advance=…)`.

No clock is changed. Instead every stored deadline is brought nearer, which lasts from one call to
the next and is rolled back with the test's other rows.
"""

import time
from datetime import timedelta
from typing import Any

from django.db.models import F, QuerySet

from django_moul.core import due, transitions
from django_moul.db import Database
from django_moul.models import Event, Job, RateUse, Recheck, Schedule, Subscription, Wait

_SHORTEST = timedelta(microseconds=1)  # Times are stored to this precision.


def skip_to_next_deadline(db: Database, at_most: timedelta) -> timedelta:
    """Let time pass until something falls due, and return how much did."""
    next_due = due.next_due(db)
    seconds = min(next_due.job, next_due.recheck, time.time() + at_most.total_seconds() + 1)
    gap = min(at_most, max(_SHORTEST, timedelta(seconds=seconds - time.time())))
    bring_deadlines_nearer(db, gap)
    return gap


def bring_deadlines_nearer(db: Database, gap: timedelta) -> None:
    with db.transaction():
        unfinished = Job.objects.exclude(state__in=transitions.FINISHED)
        _bring_nearer(unfinished, gap, "scheduled_at", "expires_at", "debounce_until")
        _bring_nearer(Wait.objects.all(), gap, "started_at", "deadline")
        _bring_nearer(Subscription.objects.all(), gap, "since", "deadline")
        _bring_nearer(Event.objects.all(), gap, "emitted_at")
        _bring_nearer(Recheck.objects.all(), gap, "due_at")
        _bring_nearer(RateUse.objects.all(), gap.total_seconds(), "ends")


def bring_schedules_nearer(seconds: float) -> None:
    """This is done once, at the end: until then cron must see the time of day move on."""
    _bring_nearer(Schedule.objects.all(), seconds, "next_tick", "planned_at")


def _bring_nearer(rows: QuerySet[Any], by: timedelta | float, *columns: str) -> None:
    rows.update(**{column: F(column) - by for column in columns})
