"""Clocks that change for the summer, or that were wrong and have been put right."""

import logging
import time
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from django_moul import Limit, enqueue_many, periodic, worker
from django_moul.models import Job, Recheck
from django_moul.testing import drain
from tests.internals import Database, schedules, tick


@worker
def report(kind=""): ...


@worker(limit=Limit(rate="1/m"))
def fetch(): ...


@worker(limit=Limit(rate="10/d"))
def scarce(): ...


def ticks(cron, zone, start, hours):
    periodic(cron=cron, timezone=zone)(report)
    (schedule,) = schedules.values()
    moment = datetime.fromisoformat(start).replace(tzinfo=ZoneInfo(zone)).timestamp()
    end = moment + hours * 3600
    found = []
    while (moment := schedule.timetable.next_tick(moment)) <= end:
        found.append(f"{datetime.fromtimestamp(moment, ZoneInfo(zone)):%d %H:%M%z}")
    return found


@pytest.mark.parametrize("seconds", ["", "0 "])
@pytest.mark.parametrize(
    ("cron", "zone", "start", "hours", "expected"),
    [
        ("30 2 * * *", "Europe/Berlin", "2027-03-28", 12, ["28 03:00+0200"]),
        ("30 2 * * *", "Europe/Berlin", "2027-10-31", 12, ["31 02:30+0200"]),
        ("0,30 2,3 * * *", "Europe/Berlin", "2027-03-28", 12, ["28 03:00+0200", "28 03:30+0200"]),
        ("30 * * * *", "Europe/Berlin", "2027-10-31T02:00", 2, ["31 02:30+0200", "31 02:30+0100"]),
        ("30 * * * *", "Europe/Berlin", "2027-03-28T01:00", 2, ["28 01:30+0100", "28 03:30+0200"]),
        # Midnight is skipped here, and the clocks move by half an hour there.
        ("0 0 * * *", "America/Santiago", "2027-09-04T12:00", 24, ["05 01:00-0300"]),
        ("15 2 * * *", "Australia/Lord_Howe", "2027-10-03", 12, ["03 02:30+1100"]),
        ("*/60 6 * * *", "Australia/Lord_Howe", "2027-10-03", 12, ["03 06:00+1100"]),
    ],
)
def test_clock_changes_are_the_same_for_five_fields_and_six(
    own_schedules, seconds, cron, zone, start, hours, expected
):
    assert ticks(seconds + cron, zone, start, hours) == expected


def runs_through_a_wrong_day(clock):
    """Jobs run while the clock is a day ahead, when it is put right, and in the next minutes."""
    counts = []
    for seconds in (86400, -86400, 60, 60):
        clock.tick(seconds)
        tick()
        counts.append(drain())
    return counts


def test_schedules_go_on_after_a_clock_that_was_a_day_ahead(db, own_schedules, clock, caplog):
    periodic(every=60)(report)
    tick()
    assert runs_through_a_wrong_day(clock) == [1, 0, 1, 1]
    assert "clock has gone back" in caplog.text


def test_rates_go_on_after_a_clock_that_was_a_day_ahead(db, own_schedules, clock, caplog):
    enqueue_many(fetch.prepare() for _ in range(4))
    assert runs_through_a_wrong_day(clock) == [1, 0, 1, 1]
    assert "clock has gone back" in caplog.text


@pytest.mark.on("postgresql", "mysql")
def test_a_host_whose_clock_is_wrong_goes_by_the_databases(
    db, own_schedules, clock, monkeypatch, caplog
):
    periodic(every=3600)(report)
    tick()
    right = time.time()
    monkeypatch.setattr(Database, "clock", lambda self: right)
    clock.tick(timedelta(days=1))
    with caplog.at_level(logging.WARNING):
        assert tick() > time.time()
    assert not Job.objects.exists()
    assert "1440 minutes ahead" in caplog.text


def test_a_closed_gate_keeps_one_recheck_however_many_jobs_meet_it(db, clock):
    for _ in range(40):
        scarce.enqueue()
        drain()
        clock.tick(0.5)
    assert Recheck.objects.count() == 1
    clock.tick(timedelta(days=1))
    assert drain() == 10


def test_catching_up_is_done_a_batch_at_a_time(db, own_schedules, clock):
    for number in range(150):
        periodic(cron="* * * * *", args={"kind": number})(report)
    tick()
    clock.tick(timedelta(days=1))
    assert tick() <= time.time()
    assert 0 < Job.objects.count() < 150
    tick()
    assert tick() > time.time()
    assert Job.objects.count() == 150
