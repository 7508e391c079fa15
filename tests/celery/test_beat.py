"""`beat_schedule` sends each task when Celery's own beat would."""

import os
import random
from datetime import UTC, datetime, timedelta

import pytest
from celery.schedules import crontab, schedule
from django.core.exceptions import ImproperlyConfigured
from freezegun import freeze_time

from django_moul.celery import beat as celery_beat
from django_moul.models import Job
from django_moul.testing import drain
from tests.celery.project import app, echo
from tests.internals import schedules

CASES = int(os.environ.get("ORACLE_CASES", 4))
START = datetime(2030, 1, 1, tzinfo=UTC)


@pytest.fixture
def declare(own_schedules, monkeypatch):
    def declare(when):
        entry = {"task": echo.name, "schedule": when, "options": {"queue": "ticks"}}
        monkeypatch.setitem(app.conf.changes, "beat_schedule", {"entry": entry})
        monkeypatch.setattr(app.loader, "worker_initialized", True)
        celery_beat.scheduler.cache_clear()
        celery_beat.declare()
        (declared,) = schedules.values()
        return declared

    return declare


@pytest.mark.oracle
@pytest.mark.parametrize("seed", range(CASES))
def test_a_crontab_fires_when_celery_says(seed, declare, db):
    choose = random.Random(seed).choice
    days = "1-7" if seed == 0 else choose(["*", "1-7", "*/10", "13", "2,28"])
    weekdays = "mon" if seed == 0 else choose(["*", "sun", "mon-fri", "*/2"])
    when = crontab(choose("05"), choose(["0", "6", "23"]), weekdays, days, app=app)
    declared = declare(when)

    sent = []
    tick = START.timestamp()
    while len(sent) < 3:
        tick = declared.timetable.next_tick(tick)
        with freeze_time(datetime.fromtimestamp(tick, UTC), ignore=["_pytest.timing"]) as clock:
            declared.worker.enqueue("entry")
            clock.tick(timedelta(hours=20))  # The job is held up, often until the next day.
            drain(queues="ticks")
        if Job.objects.filter(worker=echo.name).count() > len(sent):
            sent.append(datetime.fromtimestamp(tick, UTC))

    for last, following in zip([START, *sent], sent, strict=False):
        with freeze_time(last, ignore=["_pytest.timing"]):
            assert last + when.remaining_estimate(last) == following


def test_another_kind_of_schedule_is_refused_by_name(declare):
    class Sunrise(schedule):
        pass

    with pytest.raises(ImproperlyConfigured, match="'entry'] is a Sunrise"):
        declare(Sunrise(60))
