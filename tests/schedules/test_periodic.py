import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from django_moul import InvalidJob, periodic, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests.by_hand import prune_all
from tests.events import happened, record, until
from tests.internals import schedule_actions, schedules, tick

pytestmark = pytest.mark.usefixtures("own_schedules")

BERLIN = ZoneInfo("Europe/Berlin")


@worker
def report(kind: str = "", floor: Decimal = Decimal(0)):
    record("report", kind=kind, time=time.time())


@worker(unique=True)
def sync(): ...


def fired(clock, start, hours, zone=BERLIN, minutes=30):
    """Tick as a node would, and return the local times at which a job ran."""
    clock.move_to(start)
    for _ in range(hours * 60 // minutes):
        tick()
        drain()
        clock.tick(minutes * 60)
    return [f"{datetime.fromtimestamp(e.time, zone):%d %H:%M}" for e in happened("report")]


@pytest.mark.parametrize(
    ("cron", "start", "expected"),
    [
        ("0 6 * * *", "2030-03-30", ["30 06:00", "31 06:00"]),
        ("0 6 * * *", "2030-10-26", ["26 06:00", "27 06:00"]),
        ("30 2 * * *", "2030-03-30", ["30 02:30", "31 03:00"]),
        ("30 2 * * *", "2030-10-26", ["26 02:30", "27 02:30"]),
    ],
)
def test_a_daily_job_fires_once_a_day_across_clock_changes(db, clock, cron, start, expected):
    periodic(cron=cron, timezone="Europe/Berlin")(report)
    assert fired(clock, start, 36) == expected


@pytest.mark.parametrize(
    ("cron", "after", "expected"),
    [
        ("@hourly", "27T02:00+02:00", "27T02:00+01:00"),
        ("@hourly", "27T02:00+01:00", "27T03:00+01:00"),
        ("30 2 * * *", "27T02:30+02:00", "28T02:30+01:00"),
        ("30 2 * * *", "27T02:15+01:00", "28T02:30+01:00"),
    ],
)
def test_the_next_tick_from_inside_a_repeated_hour(cron, after, expected):
    """Without freezegun, whose datetimes cannot tell the two hours apart."""
    periodic(cron=cron, timezone=BERLIN)(report)
    (schedule,) = schedules.values()
    after, expected = (datetime.fromisoformat(f"2030-10-{time}") for time in (after, expected))
    assert schedule.timetable.next_tick(after.timestamp()) == expected.timestamp()


@pytest.mark.parametrize("zone", ["America/Los_Angeles", "Asia/Tokyo"])
def test_cron_follows_the_projects_zone_without_use_tz(db, settings, zone, clock):
    settings.USE_TZ, settings.TIME_ZONE = False, zone
    periodic(cron="0 6 * * *")(report)
    start = datetime(2030, 6, 2, tzinfo=ZoneInfo(zone)).astimezone(UTC)
    assert fired(clock, start, 24, ZoneInfo(zone), minutes=60) == ["02 06:00"]


@pytest.mark.parametrize("when", [{"cron": "* * * * *"}, {"every": timedelta(minutes=1)}])
def test_a_clock_that_steps_back_repeats_no_tick(db, clock, when):
    periodic(**when)(report)
    counts = []
    for seconds in (0, 60, 60, -90, 30, 60, 60):
        clock.tick(seconds)
        tick()
        counts.append(drain())
    assert counts == [0, 1, 1, 0, 0, 0, 1]


@pytest.mark.parametrize("when", [{"cron": "@hourly"}, {"cron": "0 0 3 * *"}, {"every": 1}])
def test_two_weeks_down_make_one_job(db, clock, when):
    periodic(**when)(report)
    tick()
    clock.tick(timedelta(weeks=2))
    for expected in (1, 0):
        tick()
        assert drain() == expected
    assert tick() > time.time()


def test_a_tick_is_skipped_while_the_last_job_has_not_started(db, clock):
    periodic(every=10)(report)
    for _ in range(4):
        tick()
        clock.tick(10)
    assert drain() == 1
    tick()
    assert drain() == 1


def test_run_now_does_not_swallow_the_next_tick(db, clock):
    periodic(every=10)(report)
    schedule_actions.run_now(*schedule_actions.declared())
    clock.tick(10)
    tick()
    assert drain() == 2


@pytest.mark.parametrize(
    ("days", "expected"),
    [
        ("sun-sun", "Sun"),
        ("0-SUN", "Sun"),
        ("7-sun", "Sun"),
        ("sun-sun/2", "Sun"),
        ("wed,Sun-Sun", "Wed Sun"),
        ("mon-mon", "Mon"),
        ("fri-sun", "Fri Sat Sun"),
        ("wed-sun/2", "Wed Fri Sun"),
        ("0-7", "Mon Tue Wed Thu Fri Sat Sun"),
    ],
)
def test_a_range_of_weekdays_may_end_on_sunday(days, expected):
    periodic(cron=f"0 12 * * {days}", timezone="UTC")(report)
    (schedule,) = schedules.values()
    moment = datetime(2030, 1, 7, tzinfo=UTC).timestamp()  # A Monday.
    end = moment + 7 * 86400
    found = []
    while (moment := schedule.timetable.next_tick(moment)) < end:
        found.append(f"{datetime.fromtimestamp(moment, UTC):%a}")
    assert found == expected.split()


def test_pruning_a_monthly_job_does_not_fire_it_again(db, clock):
    periodic(cron="@monthly", timezone="utc")(report)
    tick()
    clock.move_to("2030-02-01")
    tick()
    assert drain() == 1
    clock.move_to("2030-02-20")
    assert prune_all() == 1
    tick()
    assert not Job.objects.exists()


def test_schedules_stack_and_can_be_switched_off(db, clock):
    periodic(every=5, args={"kind": "a", "floor": Decimal("1.5")})(report)
    periodic(every=5, args={"floor": Decimal("1.5"), "kind": "a"})(report)
    periodic(every=5, args={"kind": "b"})(report)
    periodic(every=5, args={"kind": "b"})(report.using(queue="other"))
    periodic(every=5, args={"kind": "off"}, enabled=False)(report)
    tick()
    clock.tick(5)
    tick()
    jobs = sorted((job.args["kind"], job.queue) for job in Job.objects.all())
    assert jobs == [("a", "default"), ("b", "default"), ("b", "other")]


def test_a_tick_that_meets_its_duplicate_makes_no_second_job(db, clock):
    periodic(every=5)(sync)
    tick()
    sync.using(delay=100).enqueue()
    clock.tick(5)
    tick()
    assert (drain(), Job.objects.count()) == (1, 1)


def test_a_schedule_that_cannot_enqueue_does_not_stop_the_others(db, clock, caplog):
    report.using(id="taken").enqueue()
    for kind in "abc":
        periodic(every=5, args={"kind": kind})(report.using(id="taken"))
    periodic(every=5)(sync)
    tick()
    clock.tick(5)
    tick()
    assert Job.objects.filter(worker=sync.name).exists()
    assert caplog.text.count("Cannot enqueue") == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either cron or every"),
        ({"cron": "@daily", "every": 5}, "either cron or every"),
        ({"cron": "61 * * * *"}, "cron must be a cron expression"),
        ({"cron": "0 0 31 2 *"}, "cron must be a cron expression"),
        ({"cron": ""}, "cron must be a cron expression"),
        ({"cron": "@reboot"}, "cron must be a cron expression"),
        ({"cron": "*/0 * * * *"}, "cron must be a cron expression"),
        ({"every": 0}, "every must be more than zero"),
        ({"every": "5m"}, "every must be seconds"),
        ({"every": 5, "timezone": "UTC"}, "timezone needs cron"),
        ({"cron": "@daily", "timezone": "Europe/Berln"}, "Did you mean 'Europe/Berlin'"),
        ({"cron": "@daily", "timezone": "../etc"}, "Unknown time zone"),
        ({"cron": "@daily", "args": {"knid": "a"}}, "no parameter 'knid'"),
        ({"cron": "@daily", "args": ["a"]}, "args must be a dict"),
        ({"cron": "@daily", "enabled": "no"}, "enabled must be True or False"),
    ],
)
def test_a_bad_schedule_is_refused_when_declared(options, message):
    with pytest.raises(InvalidJob, match=message):
        periodic(**options)(report)
    assert not schedules


def test_periodic_goes_above_worker():
    with pytest.raises(InvalidJob, match="above @worker"):
        periodic(every=5)(lambda: None)


@pytest.mark.parametrize("cron", [" @Daily ", "0  0 * * *\n", "0 0 * JAN-dec mon-SUN"])
def test_case_and_spaces_do_not_matter(cron):
    periodic(cron=cron, timezone=" europe/berlin")(report)
    (schedule,) = schedules.values()
    assert schedule.timetable.next_tick(0) == datetime(1970, 1, 2, tzinfo=BERLIN).timestamp()


def serve(kind):
    from django.core.management import call_command

    periodic(every=0.25, args={"kind": "shared"})(report)
    periodic(every=0.25, args={"kind": kind})(report)
    call_command("moul_worker")


@pytest.mark.slow
def test_nodes_that_come_and_go_make_one_job_a_tick_for_every_schedule(site):
    started = time.time()
    first, *_ = [site.call(serve, kind) for kind in "abc"]
    until(lambda: all(len(happened("report", kind=kind)) > 2 for kind in "abc"))
    first.stop()
    site.call(serve, "d")
    until(lambda: len(happened("report", kind="d")) > 3)
    jobs = list(Job.objects.filter(args__kind="shared").order_by("inserted_at"))
    assert jobs[0].inserted_at.timestamp() > started
    # A job is stored a little after its tick, so one may slip into the next tick's interval.
    ticks = [job.inserted_at.timestamp() // 0.25 for job in jobs]
    assert len(ticks) > 3
    assert all(later > earlier for earlier, later in zip(ticks, ticks[2:], strict=False))
    assert len(ticks) <= ticks[-1] - ticks[0] + 2
