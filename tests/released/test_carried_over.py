"""What earlier releases kept in tables that have since gone."""

import time
from datetime import UTC, datetime, timedelta

from django.core.management import call_command
from django.db import connection
from django.db.migrations.loader import MigrationLoader

from django_moul import periodic, worker
from django_moul.models import Job, Recheck, Schedule
from tests.events import happened, record
from tests.internals import schedules, tick

RELEASED_ID = "68a51296e056c3529acb63772e041fec"  # What 0.1.0 called the first schedule below.
DEADLINE = datetime(2040, 1, 1, tzinfo=UTC)


@worker(name="released.report")
def report(kind=""): ...


def migrate_to(name):
    """Returns a function that gives the rows of a model as it then is."""
    call_command("migrate", "django_moul", name)
    apps = MigrationLoader(connection).project_state(("django_moul", name)).apps
    return lambda model: apps.get_model("django_moul", model)._base_manager


def upgrade_through_each_release():
    schedules.clear()
    for kind in ("old", "recent", "paused"):
        periodic(cron="0 6 * * *", timezone="UTC", args={"kind": kind})(report)
    _, recent, paused = schedules
    long_ago = time.time() - timedelta(days=3).total_seconds()

    rows = migrate_to("0001_initial")
    for key, latest in [(RELEASED_ID, long_ago), (recent, time.time()), (paused, long_ago)]:
        rows("Tick").create(schedule=key, latest=latest, job_id="last")

    rows = migrate_to("0002_release_0_2")
    rows("EventRecheck").create(kind="waiter", subject="flow", due_at=DEADLINE)
    columns = {"origin": "declared", "worker": report.name, "changed_at": DEADLINE, "spread": 0}
    rows("Schedule").create(id=paused, enabled=False, planned_at=long_ago, **columns)

    call_command("migrate", "django_moul")
    tick()
    tick()
    record(
        "upgraded",
        fired=[job.args["kind"] for job in Job.objects.all()],
        last_job=Schedule.with_declared.get(pk=recent).job_id,
        rechecks=[[row.subject, row.due_at == DEADLINE] for row in Recheck.objects.all()],
    )


def test_last_ticks_and_waits_deadlines_carry_over(site, empty_database):
    process = site.call(upgrade_through_each_release, DATABASES=empty_database)
    assert process.wait(90) == 0, process.output
    assert happened("upgraded", fired=["old"], last_job="last", rechecks=[["flow", True]])
