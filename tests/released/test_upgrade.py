"""The upgrade from 0.1.0, with that release's own code, which git supplies."""

import signal

import pytest
from django.core.management import call_command
from django.db import connection
from django.db.migrations.loader import MigrationLoader

from django_moul import current_job, emit, resume, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests.events import happened, record, until
from tests.released import flows, old_site


def succeeds(process):
    assert process.wait(60) == 0, process.output


def outcomes(jobs):
    """Each job's result, or its state if it has not completed."""
    return {job.id: job.result if job.state == "completed" else job.state for job in jobs}


def results(worker):
    return [job.result for job in Job.objects.filter(worker=worker.name).order_by("sequence")]


def test_each_release_has_one_migration(db):
    names = [name for app, name in MigrationLoader(connection).graph.nodes if app == "django_moul"]
    assert sorted(names) == ["0001_initial", "0002_release_0_2", "0003_release_0_3"]


def upgrade():
    call_command("migrate")
    record("opened", states=old_site.states())
    record("upgraded")

    until(Job.objects.filter(id="dependant", state="completed").exists)
    until(Job.objects.filter(worker=old_site.daily.name, state="completed").exists)
    record("still held", jobs=outcomes(Job.objects.exclude(queue="default")))
    old_site.unique.using(queue="closed").enqueue({"a": 1})  # It should merge with the old one.

    resume("closed")
    resume("ajar", worker=old_site.echo.name)
    Job.objects.retry()
    Job.objects.get(id="scheduled").retry()
    Job.objects.get(id="retryable").retry()
    until(lambda: not Job.objects.exclude(state__in=["completed", "discarded"]).exists())
    record(
        "finished",
        jobs=outcomes(old_site.named_jobs()),
        ticks=results(old_site.daily),
        unique=results(old_site.unique),
    )


@pytest.mark.slow
def test_an_old_site_migrates_and_finishes_its_jobs(
    site, empty_database, old_code, new_code, monkeypatch
):
    monkeypatch.setenv("TEST_SCHEDULE", "1")
    filling = site.call(old_site.fill, DATABASES=empty_database, **old_code)
    until(lambda: happened("migrated"))
    old_worker = site.worker(DATABASES=empty_database, **old_code)
    until(lambda: happened("filled"))
    old_worker.signal_all(signal.SIGKILL)
    old_worker.wait()
    record("worker killed")
    succeeds(filling)

    upgrading = site.call(upgrade, DATABASES=empty_database, **new_code)
    until(lambda: happened("upgraded"))
    site.worker(DATABASES=empty_database, **new_code)
    succeeds(upgrading)

    assert happened("opened")[0].states == old_site.BEFORE_UPGRADE
    assert set(happened("still held")[0].jobs.values()) <= {"available", "waiting"}
    (finished,) = happened("finished")
    assert finished.ticks == ["ticked"]
    assert finished.unique == [{"a": 1}]
    assert finished.jobs == {
        "completed": "kept 😀",
        "discarded": "mended",
        "retryable": "mended",
        "scheduled": "x" * 20_000,
        "cancelled": "discarded",
        "stepped": "before",
        "dependant": ["kept 😀", "before"],
        "limited": "after",
        "paused-queue": 1,
        "paused-worker": 2,
    }


def test_an_old_web_process_works_on_the_new_schema(site, old_code):
    flows.listener.using(id="flow-retried").enqueue("paid")
    flows.listener.using(id="flow-deleted").enqueue("paid")
    drain()
    old_site.unique.enqueue("new")

    succeeds(site.call(old_site.serve_requests, **old_code))
    emit("paid", 5)
    drain()

    assert results(old_site.unique) == ["new", "old"]
    assert outcomes(Job.objects.exclude(worker=old_site.unique.name)) == {
        "first": "é",
        "dependant": ["é"],
        "bulk-0": 0,
        "bulk-1": 1,
        "cancelled": "discarded",
        "retried": "again",
        "bereft": "discarded",
        "flow-retried": 5,
    }
    first = Job.objects.tagged("web").get()
    assert (first.meta, first.fair) == ({"user": 7}, None)


def share_a_child_across_the_migration():
    @worker(unique=True, queue="unserved")
    def child(number): ...

    @worker
    def parent():
        current_job().run_many("both", map(child.prepare, [1, 2]))

    call_command("migrate")
    child.enqueue(1)
    job = parent.enqueue()
    drain(queues=["default"])
    call_command("migrate", "django_moul", "0002")
    call_command("migrate")
    job.cancel()
    record("spared", args=[job.args for job in Job.objects.exclude(state="discarded")])


@pytest.mark.slow
def test_a_child_that_0_2_marked_as_shared_is_still_spared(site, empty_database, new_code):
    succeeds(site.call(share_a_child_across_the_migration, DATABASES=empty_database, **new_code))
    assert happened("spared")[0].args == [{"number": 1}]
