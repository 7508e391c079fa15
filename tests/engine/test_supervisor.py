"""Starting, stopping and replacing nodes, and the chores beside them."""

import ctypes
import shutil
import signal
from collections import Counter
from datetime import timedelta
from subprocess import TimeoutExpired

import pytest
from django.db import connection, transaction
from django.utils import timezone

from django_moul import enqueue_many, worker
from django_moul.models import Job, Node
from tests.app.workers import aecho, ahold, echo, fail, hold
from tests.engine.support import SHORT_LEASE, exceptions, outlast_leases, write_lock
from tests.events import happened, reaches, record, until
from tests.internals import database, notify
from tests.processes import is_alive

hoard = []


@worker
def leak():
    record("leaked")
    hoard.append(b"x" * 150 * 2**20)


@worker
def chain(length: int):
    record("link")
    if length > 1:
        chain.enqueue(length - 1)


@worker
def keep_the_gil(seconds: int):
    record("holding")
    ctypes.PyDLL(None).sleep(seconds)


@worker
def hold_a_transaction():
    with transaction.atomic():
        Job.objects.count()
        record("holding")
        until(lambda: happened("go"))


@worker(keep=timedelta(days=30))
def kept_long():
    pass


@worker(keep=0)
def not_kept():
    record("ran")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_running_jobs_finish_and_starts_no_more(site, number):
    running = [hold.enqueue(), ahold.enqueue()]
    behind = echo.enqueue()
    process = site.worker("--concurrency", 2, MOUL={"IMPORTS": ["tests.engine.receivers"]})
    until(lambda: len(happened("holding")) == 2)
    process.send_signal(number)
    until(lambda: happened("node_stopping"))
    record("go")
    assert process.wait(30) == 0
    assert [reaches(job, "completed", 0).attempt for job in running] == [1, 1]
    assert reaches(behind, "available", 0).attempt == 0
    assert not Node.objects.exists()


def test_past_the_grace_time_jobs_go_back_with_no_attempt_used(site):
    jobs = [hold.enqueue(), ahold.enqueue(), hold.enqueue(obedient=False)]
    process = site.worker(MOUL={"SHUTDOWN_GRACE": 0.2})
    until(lambda: len(happened("holding")) == 3)
    assert process.stop() == 0
    for job in jobs:
        assert (reaches(job, "available", 0).attempt, job.errors) == (0, [])


def test_a_stop_waits_for_jobs_that_cannot_be_repeated_while_the_others_go_back(site):
    once = [handler.using(max_attempts=1).enqueue() for handler in (hold, ahold)]
    others = [hold.enqueue(), ahold.enqueue()]
    process = site.worker(MOUL={"SHUTDOWN_GRACE": 0})
    until(lambda: len(happened("holding")) == 4)
    process.terminate()
    for job in others:
        assert reaches(job, "available").attempt == 0
    record("go")
    assert process.wait(30) == 0
    for job in once:
        reaches(job, "completed", 0)


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_a_node_that_cannot_answer_a_stop_is_killed_unless_its_job_cannot_be_repeated(site):
    jobs = [keep_the_gil.using(max_attempts=attempts).enqueue(8) for attempts in (1, 2)]
    process = site.worker("--processes", 2, "--concurrency", 1, MOUL={"SHUTDOWN_GRACE": 0})
    until(lambda: len(happened("holding")) == 2)
    assert process.stop() == 0
    reaches(jobs[0], "completed", 0)
    assert reaches(jobs[1], "available", 0).attempt == 0


@pytest.mark.slow
@pytest.mark.on("postgresql")
def test_a_transaction_that_outlasts_the_grace_time_costs_no_job_that_cannot_be_repeated(site):
    once = hold.using(max_attempts=1).enqueue()
    hold_a_transaction.enqueue()
    process = site.worker(MOUL={"SHUTDOWN_GRACE": 0})
    until(lambda: len(happened("holding")) == 2)
    process.terminate()
    with pytest.raises(TimeoutExpired):
        process.wait(6)
    record("go")
    reaches(once, "completed")


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_a_stop_does_not_wait_past_the_timeout_of_a_job_that_cannot_be_repeated(site):
    job = hold.using(max_attempts=1, timeout=1).enqueue(obedient=False)
    process = site.worker(MOUL={"SHUTDOWN_GRACE": 0})
    until(lambda: happened("holding"))
    assert process.stop() == 0
    assert exceptions(reaches(job, "discarded", 0)) == ["TimeoutError"]


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_a_stop_ends_and_says_what_it_leaves_while_someone_holds_the_write_lock(site):
    hold.enqueue()
    process = site.worker(MOUL={"SHUTDOWN_GRACE": 0.1})
    until(lambda: happened("holding"))
    with write_lock():
        record("go")
        assert process.stop() == 0
    assert "could not be released" in process.output


def test_a_second_signal_ends_the_process_though_a_handler_is_blocked(site):
    job = hold.enqueue(obedient=False)
    process = site.worker(MOUL={"IMPORTS": ["tests.engine.receivers"]})
    until(lambda: happened("holding"))
    process.send_signal(signal.SIGINT)
    until(lambda: happened("node_stopping"))
    process.send_signal(signal.SIGINT)
    assert process.wait(8) == 0
    assert reaches(job, "available", 0).attempt == 0


def test_a_burst_runs_what_its_jobs_enqueue_and_leaves_what_is_not_due(site):
    chain.enqueue(5)
    retried, later = fail.using(max_attempts=3).enqueue(), echo.using(delay=3600).enqueue()
    site.burst("--processes", 2)
    assert len(happened("link")) == 5
    assert reaches(retried, "discarded", 0).attempt == 3
    reaches(later, "scheduled", 0)


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_max_jobs_replaces_a_process_and_loses_nothing(site):
    enqueue_many((aecho if n % 2 else echo).prepare(n) for n in range(98))
    chain.using(priority=1).enqueue(4)
    site.burst("--max-jobs", 25)
    assert sorted(event.value for event in happened("ran")) == list(range(98))
    assert max(Counter(Job.objects.values_list("attempted_by", flat=True)).values()) <= 25
    assert list(Job.objects.values_list("state", "attempt")) == [("completed", 1)] * 102


@pytest.mark.slow
def test_max_memory_replaces_a_process_even_after_its_folder_was_cleaned_away(site):
    neighbour = hold.enqueue()
    process = site.worker("--max-memory", 140)
    (first,) = until(lambda: happened("holding"))
    shutil.rmtree(notify.folder(database().connection))
    leak.enqueue()
    until(lambda: len(process.nodes) == 2)
    reaches(echo.enqueue(), "completed")
    assert happened("ran")[0].pid != first.pid
    record("go")
    assert reaches(neighbour, "completed").attempt == 1
    until(lambda: len(process.nodes) == 1)


def completed(handler, days_ago):
    job = handler.enqueue()
    ended = timezone.now() - timedelta(days=days_ago)
    Job.objects.filter(pk=job.pk).update(state="completed", completed_at=ended)
    return job


def test_completed_jobs_are_pruned_when_their_time_is_up_and_dead_ones_never(site):
    kept = {completed(echo, 6), completed(kept_long, 29), dead := echo.enqueue()}
    Job.objects.filter(pk=dead.pk).update(
        state="discarded", discarded_at=timezone.now() - timedelta(days=400)
    )
    completed(echo, 8), completed(kept_long, 31), not_kept.enqueue()
    site.worker(MOUL={"IMPORTS": [__name__]})
    until(lambda: set(Job.objects.all()) == kept)
    assert happened("ran")


def test_one_failing_chore_stops_no_other_and_recovers(site):
    old = completed(echo, 8)
    with connection.cursor() as cursor:
        cursor.execute("ALTER TABLE moul_rate_use RENAME TO moul_mislaid")
        try:
            job = hold.enqueue()
            process = site.worker(MOUL=SHORT_LEASE)
            until(lambda: happened("holding") and "moul_rate_use" in process.output)
            outlast_leases()
            record("go")
            assert reaches(job, "completed").attempt == 1
            reaches(old, "completed", 0)
        finally:
            cursor.execute("ALTER TABLE moul_mislaid RENAME TO moul_rate_use")
    until(lambda: not Job.objects.filter(pk=old.pk).exists())


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_a_worker_stops_gracefully_when_its_reloader_is_killed(site):
    job = hold.enqueue()
    reloader = site.worker("--reload")
    until(lambda: happened("holding"))
    [supervisor] = reloader.nodes
    reloader.kill()
    try:
        until(lambda: "Stopping" in reloader.output, 10)
        record("go")
        until(lambda: not is_alive(supervisor))
    finally:
        if is_alive(supervisor):
            supervisor.kill()
    assert reaches(job, "completed", 0).attempt == 1
