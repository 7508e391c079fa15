import signal
import time
from collections import Counter
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction

from django_moul import InvalidJob, aunschedule, unschedule, worker
from django_moul.models import Job, Schedule
from django_moul.testing import drain
from tests.events import happened, record, until
from tests.internals import registry, schedule_actions, tick
from tests.rules.test_fairness import tenancy, tenant

pytestmark = pytest.mark.usefixtures("own_schedules")


@worker
def report(user: int = 0, floor: Decimal = Decimal(0)):
    record("report", user=user, floor=floor, time=time.time())


@worker(unique=True)
def sync(): ...


def test_a_schedule_is_stored_in_the_callers_transaction_and_replaced_by_name(db, clock):
    with transaction.atomic():
        report.schedule("undone", every=1)
        transaction.set_rollback(True)
    report.schedule("daily", cron="0 6 * * *", args={"user": 1})
    given = {"cron": "0 6 * * *", "timezone": "asia/tokyo", "args": {"floor": Decimal("1.50")}}
    stored = async_to_sync(report.using(queue="reports", tags=["a"]).aschedule)("daily", **given)
    assert list(Schedule.objects.all()) == [stored]
    assert stored.next_run == datetime(2030, 1, 1, 21, tzinfo=UTC)
    clock.move_to(stored.next_run)
    assert [drain(), drain()] == [1, 0]
    assert happened("report", user=0, floor="Decimal('1.50')")
    assert Job.objects.get().queue == "reports"
    assert [async_to_sync(aunschedule)("daily"), unschedule("daily")] == [True, False]


def test_an_edit_neither_loses_nor_repeats_a_tick(db, clock):
    report.schedule("r", cron="0 * * * *")
    clock.tick(3600)
    report.schedule("r", cron="0 13 * * *", timezone="UTC", args={"user": 2})
    assert drain() == 1
    assert happened("report", user=2)
    clock.tick(-10)
    report.schedule("r", cron="0 * * * *")
    clock.tick(20)
    assert drain() == 0


@pytest.mark.parametrize(("before", "after"), [(0, 3000), (3000, 0)])
def test_a_new_spread_neither_loses_nor_repeats_a_tick(db, clock, before, after):
    report.schedule("r", every=3600, spread=before)
    clock.move_to("2030-01-01 12:59:00")
    drain()
    clock.move_to("2030-01-01 13:00:01")
    count = drain()
    report.schedule("r", every=3600, spread=after)
    clock.move_to("2030-01-01 13:59:00")
    assert count + drain() == 1


def test_spread_is_a_fixed_offset_from_the_name(db, clock):
    def offsets():
        rows = [report.schedule(f"r{n}", cron="@daily", spread=600) for n in range(20)]
        return [round(row.next_tick % 3600, 3) for row in rows]

    first = offsets()
    assert len(set(first)) == 20
    assert 0 <= min(first) < 300 < max(first) < 600
    clock.tick(timedelta(days=1))
    assert drain() == 20
    assert offsets() == first


def test_resuming_does_not_backfill(db, clock):
    assert report.schedule("r", every=60, enabled=False).next_run is None
    clock.tick(600)
    assert drain() == 0
    report.schedule("r", every=60)
    assert drain() == 0
    clock.tick(60)
    assert drain() == 1


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"queue": "reprots"}, {"queue": "reports"}),
        ({"delay": 86400}, {"delay": 1}),
        ({"priority": 9}, {"priority": 0}),
    ],
)
def test_the_job_of_a_schedule_that_has_been_corrected_holds_up_no_tick(db, clock, before, after):
    counts = []
    for options in (before, before, after, after):
        report.using(**options).schedule("r", every=60)
        clock.tick(60)
        tick()
        counts.append(Job.objects.count())
    assert counts == [1, 1, 2, 2]


def test_new_arguments_are_not_held_up_by_the_old_ones(db, clock):
    for user in (1, 2):
        report.schedule("r", every=60, args={"user": user})
        clock.tick(60)
        tick()
    assert sorted(job.args["user"] for job in Job.objects.all()) == [1, 2]


def test_a_queue_that_a_deploy_corrects_holds_up_no_tick(db, clock, monkeypatch):
    report.schedule("r", every=60)
    clock.tick(60)
    with monkeypatch.context() as old_code:
        old_code.setitem(registry.workers, report.name, report.using(queue="reprots"))
        tick()
    clock.tick(60)
    tick()
    assert sorted(job.queue for job in Job.objects.all()) == ["default", "reprots"]


def test_a_skipped_tick_says_why_until_one_goes_through(db, clock, caplog):
    report.schedule("r", every=60)
    for _ in range(3):
        clock.tick(60)
        tick()
    assert f"{Job.objects.get().id} has not started" in Schedule.objects.get().error
    assert caplog.text.count("has not started") == 1
    drain()
    clock.tick(60)
    tick()
    assert Schedule.objects.get().error is None


def test_run_now_neither_swallows_a_tick_nor_lets_ticks_pile_up(db, clock):
    row = report.schedule("r", every=60)
    counts = []
    for _ in range(2):
        schedule_actions.run_now(row)
        clock.tick(60)
        tick()
        counts.append(Job.objects.count())
    assert counts == [2, 3]


def test_drain_can_advance_through_ticks(db, clock):
    report.schedule("r", cron="0 6 * * *")
    assert drain(advance=timedelta(days=3)) == 3


def test_each_tenant_has_its_own_names_and_its_meta_is_kept(db, clock, settings):
    settings.MOUL = {"MIDDLEWARE": [f"{tenancy.__module__}.tenancy"]}
    for name in "abc":
        with tenant(name):
            sync.schedule("nightly", every=60)
    with tenant("c"):
        assert unschedule("nightly")
    assert not unschedule("nightly")
    clock.tick(60)
    tick()
    assert sorted(job.meta["tenant"] for job in Job.objects.all()) == ["a", "b"]


def test_a_schedule_that_cannot_enqueue_says_why_blocks_none_and_recovers(db, clock, monkeypatch):
    sync.schedule("broken", cron="@daily")
    report.schedule("sound", cron="@daily")
    clock.tick(timedelta(days=1))
    with monkeypatch.context() as deploy:
        deploy.delitem(registry.workers, sync.name)
        assert drain() == 1
    assert "Unknown worker" in Schedule.objects.get(name="broken").error
    clock.tick(5)
    assert drain() == 1
    assert Schedule.objects.get(name="broken").error is None


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("", {"every": 5}, "name must be"),
        ("a\0", {"every": 5}, "name must be"),
        ("r", {}, "either cron or every"),
        ("r", {"cron": "61 * * * *"}, "cron must be a cron expression"),
        ("r", {"every": 1e-9}, "a millisecond or more"),
        ("r", {"cron": "@daily", "timezone": "Europe/Berln"}, "Did you mean 'Europe/Berlin'"),
        ("r", {"cron": "@daily", "timezone": timezone(timedelta(hours=2))}, "must have a name"),
        ("r", {"every": 5, "args": {"usr": 1}}, "no parameter 'usr'"),
        ("r", {"every": 5, "spred": 1}, "Did you mean 'spread'"),
        ("r", {"every": 5, "spread": -1}, "spread must be seconds"),
    ],
)
def test_a_bad_schedule_is_refused_at_once(name, options, message):
    with pytest.raises(InvalidJob, match=message):
        report.schedule(name, **options)


def test_options_for_one_job_are_refused():
    with pytest.raises(InvalidJob, match="this id cannot apply"):
        report.using(id="one").schedule("r", every=5)


@pytest.mark.slow
def test_three_nodes_make_one_job_a_tick_through_a_kill(site):
    process = site.ready_worker("--processes", 3)
    with transaction.atomic():
        for user in range(400):
            report.schedule(f"r{user}", cron="@yearly", args={"user": user})
        Schedule.objects.update(next_tick=time.time())
    until(Job.objects.exists)
    process.nodes[0].send_signal(signal.SIGKILL)
    until(lambda: Job.objects.filter(state="completed").count() >= 400, 60)
    assert Counter(job.args["user"] for job in Job.objects.all()) == Counter(range(400))
