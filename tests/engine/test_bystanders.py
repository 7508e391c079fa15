"""One job's trouble is no other job's."""

import multiprocessing
import signal
import time
from contextlib import nullcontext
from itertools import count

import pytest
from django.db import transaction
from django.utils import translation

from django_moul import enqueue_many, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests.app.models import Receipt
from tests.app.workers import echo, hold
from tests.events import happened, reaches, record, until


def cancel_slowly(job_id):
    with transaction.atomic():
        Job.objects.get(pk=job_id).cancel()
        record("cancelling")
        until(lambda: happened("commit"), 100)


@pytest.mark.on("postgresql", "mysql")
def test_a_node_works_on_while_someone_keeps_a_finished_job_locked(site):
    locked = hold.enqueue()
    process = site.worker()
    until(lambda: happened("holding"))
    site.call(cancel_slowly, locked.id)
    until(lambda: happened("cancelling"))
    record("go")
    until(lambda: happened("released"))
    assert [echo.enqueue(n).get_result(30) for n in range(3)] == [0, 1, 2]
    record("commit")
    assert reaches(locked, "discarded").attempt == 1
    assert "OperationalError" not in process.output  # It has not waited for the lock.


def test_a_job_that_the_project_protects_does_not_stop_pruning(site):
    ids = enqueue_many(echo.prepare(n) for n in range(9))
    drain()
    Receipt.objects.create(job_id=ids[0])
    site.worker(MOUL={"KEEP_COMPLETED": 0})
    until(lambda: [job.id for job in Job.objects.all()] == ids[:1])


@worker(atomic=True, timeout=1, max_attempts=1)
def slow_write():
    time.sleep(0.2)


@pytest.mark.on("sqlite")
def test_an_atomic_job_is_not_timed_while_it_waits_for_the_write_lock(site):
    enqueue_many(slow_write.prepare() for _ in range(7))
    site.burst()
    assert Job.objects.filter(state="completed").count() == 7


@worker
def terminate_a_fork():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    child.start()
    child.terminate()
    child.join(20)
    return child.exitcode


def test_terminating_a_handlers_fork_ends_it_and_not_the_node(site):
    bystander = hold.enqueue()
    site.worker(MOUL={"SHUTDOWN_GRACE": 0})
    until(lambda: happened("holding"))
    assert [terminate_a_fork.enqueue().get_result(30) for _ in range(3)] == [-signal.SIGTERM] * 3
    record("go")
    reaches(bystander, "completed")
    assert len({event.pid for event in happened("holding")}) == 1


def tenant(job):
    return nullcontext()


traces = count()
tenant.meta = lambda: {"tenant": translation.get_language(), "_trace": next(traces)}


@worker(unique=True)
def reindex(): ...


def test_one_tenants_unique_job_does_not_stand_for_anothers(db, settings):
    settings.MOUL = {"MIDDLEWARE": [f"{__name__}.tenant"]}
    ids = []
    for language in ("de", "fr", "de"):
        with translation.override(language):
            ids.append(reindex.enqueue().id)
    assert ids[0] == ids[2] != ids[1]


def enqueue_beside_a_rival():
    with transaction.atomic():
        enqueue_many([echo.using(id="same").prepare("late"), echo.prepare("batch")])
        echo.enqueue("next")
        record("checked")
        until(lambda: happened("taken"))


def test_with_a_separate_database_losing_a_race_for_an_id_loses_no_other_job(site, tmp_path):
    own = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "site")}
    databases = {"default": own, "jobs": site.database}
    caller = site.call(enqueue_beside_a_rival, DATABASES=databases, MOUL={"DATABASE": "jobs"})
    until(lambda: happened("checked"))
    echo.using(id="same").enqueue("first")
    record("taken")
    assert caller.wait(30) == 0
    assert sorted(job.args["value"] for job in Job.objects.all()) == ["batch", "first", "next"]
