"""Nothing that one job or receiver does stops the queue, and a node that has stopped says so."""

import logging
import os
import threading
import time
from io import StringIO
from pathlib import Path

import pytest
from django.core.management import CommandError, call_command
from django.db import connection
from django.db.models import F
from django.dispatch import receiver

from django_moul import enqueue_many, periodic, signals, worker
from django_moul.models import Job, Node
from tests.app.workers import echo, hold
from tests.engine.support import SHORT_LEASE, all_complete, exceptions, outlast_leases
from tests.events import happened, reaches, record, until
from tests.internals import notify

HERE = {"IMPORTS": [__name__]}

if os.environ.get("BLOCK") == "job_completed":

    @receiver(signals.job_completed)
    def block(**kwargs):
        record("blocked")
        threading.Event().wait()


if os.environ.get("BLOCK") == "job_enqueued":
    periodic(every=0.2)(echo)

    @receiver(signals.job_enqueued)
    def block_a_tick(**kwargs):
        record("blocked")
        threading.Event().wait()


def is_healthy():
    try:
        call_command("moul_worker", "health", stdout=StringIO())
    except CommandError:
        return False
    return True


def test_a_receiver_that_blocks_holds_up_no_job_and_no_stop(site):
    process = site.worker(MOUL=HERE | {"SHUTDOWN_GRACE": 0.1}, env={"BLOCK": "job_completed"})
    echo.enqueue()
    until(lambda: happened("blocked"))
    enqueue_many(echo.prepare() for _ in range(1500))
    all_complete(20)
    assert process.stop() == 0


def test_a_receiver_that_blocks_a_schedule_costs_no_lease(site):
    job = hold.using(max_attempts=1).enqueue()
    site.worker(MOUL=HERE | SHORT_LEASE, env={"BLOCK": "job_enqueued"})
    until(lambda: happened("blocked") and happened("holding"))
    outlast_leases()
    record("go")
    assert reaches(job, "completed").errors == []


@pytest.mark.on("mysql", "postgresql")
def test_text_that_the_connection_cannot_carry_is_recorded_escaped(site):
    narrow = {"mysql": {"charset": "utf8mb3"}, "postgresql": {}}[connection.vendor]
    jobs = [emoji.enqueue(fails=True), emoji.enqueue(fails=False), echo.enqueue()]
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":  # As a database in a one-byte encoding would.
            check = "concat(errors, result) NOT LIKE '%😀%'"
            cursor.execute(f"ALTER TABLE moul_job ADD CONSTRAINT narrow CHECK ({check})")
            cursor.execute(
                "ALTER TABLE moul_log_line ADD CONSTRAINT narrow CHECK (message !~ '😀')"
            )
        try:
            site.burst(DATABASES={"default": site.database | {"OPTIONS": narrow}})
        finally:
            if connection.vendor == "postgresql":
                cursor.execute("ALTER TABLE moul_job DROP CONSTRAINT narrow")
                cursor.execute("ALTER TABLE moul_log_line DROP CONSTRAINT narrow")
    assert reaches(jobs[0], "discarded", 0).error == "ValueError: bad \\U0001f600"
    assert (reaches(jobs[1], "completed", 0).result, jobs[1].errors) == ("good 😀", [])
    reaches(jobs[2], "completed", 0)


@worker(max_attempts=1, log="INFO")
def emoji(fails: bool):
    logging.getLogger(__name__).info("at work \N{GRINNING FACE}")
    if fails:
        raise ValueError("bad \N{GRINNING FACE}")
    return "good \N{GRINNING FACE}"


@pytest.mark.on("sqlite")
def test_an_outcome_that_the_database_refuses_holds_up_no_other(site):
    barred, stuck = echo.enqueue("barred"), echo.enqueue()
    with connection.cursor() as cursor:
        cursor.execute(
            f"""CREATE TRIGGER refuse BEFORE UPDATE ON moul_job
            WHEN NEW.result LIKE '%barred%' OR (NEW.id = '{stuck.id}' AND NEW.state = 'completed')
            BEGIN SELECT RAISE(ABORT, 'refused'); END"""
        )
        try:
            site.worker()
            assert "refused its result" in reaches(barred, "completed").error
            reaches(echo.enqueue(), "completed")
            reaches(stuck, "executing", 0)
        finally:
            cursor.execute("DROP TRIGGER refuse")
    assert reaches(stuck, "completed").attempt == 1


@pytest.mark.slow
def test_a_node_that_cannot_claim_is_unhealthy_and_is_replaced(site, tmp_path):
    (tmp_path / "hanging.py").write_text("import time; time.sleep(100)")
    path = os.pathsep.join([str(tmp_path), os.getcwd()])
    process = site.ready_worker(MOUL=SHORT_LEASE, env={"PYTHONPATH": path})
    assert is_healthy()
    unknown = echo.using(delay=3600).enqueue()
    Job.objects.filter(pk=unknown.pk).update(worker="hanging.task", state="available")
    until(lambda: not is_healthy())
    assert Node.objects.get().trouble == "stalled"
    unknown.delete()
    reaches(echo.enqueue(), "completed")
    assert "can neither claim jobs nor record them" in process.output


def test_a_node_lists_the_workers_that_it_imports_later_and_tries_a_failed_import_again(
    site, tmp_path
):
    (tmp_path / "late.py").write_text(
        "from django_moul import worker\n"
        "from tests.events import happened\n"
        "assert happened('mended')\n"
        "task = worker(name='late.task')(lambda: None)\n"
    )
    job = echo.enqueue()
    Job.objects.update(worker="late.task", args={})
    path = os.pathsep.join([str(tmp_path), os.getcwd()])
    site.worker(MOUL=SHORT_LEASE, env={"PYTHONPATH": path})
    assert exceptions(reaches(job, "scheduled")) == ["CannotRun"]
    record("mended")
    reaches(job, "completed")
    until(lambda: "late.task" in Node.objects.get().workers)


@pytest.mark.slow
def test_a_step_of_the_clock_ends_no_lease(site):
    """A step forward makes the last renewal look old, which is what this test writes."""
    job = hold.using(max_attempts=1).enqueue()
    site.worker(MOUL={"LEASE": 6})
    until(lambda: happened("holding"))
    owner = Node.objects.filter(pk=reaches(job, "executing").attempted_by)
    site.worker(MOUL={"LEASE": 1})
    until(lambda: Node.objects.filter(trouble=None).count() == 2)
    for _ in range(2):
        owner.update(lease_ends=F("lease_ends") - 120)
        for file in Path(notify.folder(connection)).glob(f".{job.attempted_by}.lease"):
            os.utime(file, (0, 0))
        until(lambda: owner.get().lease_ends > time.time())
    record("go")
    assert reaches(job, "completed").errors == []


@pytest.mark.slow
def test_a_worker_that_was_killed_on_this_host_is_unhealthy_before_its_lease_ends(site):
    process = site.ready_worker(MOUL={"LEASE": 600})
    assert is_healthy()
    process.kill()
    until(lambda: not is_healthy(), 10)


def test_a_worker_whose_signature_cannot_be_read_holds_up_only_its_own_jobs(site, tmp_path):
    (tmp_path / "builtin.py").write_text(
        "from django_moul import worker\nworker(name='unreadable')(dict)\n"
    )
    unreadable = echo.enqueue()
    Job.objects.update(worker="unreadable", args={})
    other = echo.enqueue()
    path = os.pathsep.join([str(tmp_path), os.getcwd()])
    process = site.worker(MOUL={"IMPORTS": ["builtin"]}, env={"PYTHONPATH": path})
    reaches(other, "completed")
    assert exceptions(reaches(unreadable, "scheduled")) == ["CannotRun"]
    until(lambda: "options of unreadable cannot be read" in process.output)


@pytest.mark.on("sqlite")
def test_settings_that_do_not_fit_a_late_import_hold_up_only_its_own_jobs(site, tmp_path):
    (tmp_path / "late.py").write_text("from django_moul import worker\n@worker\ndef job(): ...\n")
    unfit = echo.enqueue()
    Job.objects.update(worker="late.job", args={})
    other = echo.enqueue()
    path = os.pathsep.join([str(tmp_path), os.getcwd()])
    site.worker(MOUL={"WORKERS": {"late.*": {"secret": ["password"]}}}, env={"PYTHONPATH": path})
    reaches(other, "completed")
    assert exceptions(reaches(unfit, "scheduled")) == ["CannotRun"]
