"""Who owns a job, when processes die, freeze or are merely slow."""

import ctypes
import os
import signal
import time

import psutil
import pytest
from django.db import transaction

from django_moul import Limit, current_job, worker
from django_moul.models import Job, Node
from tests.app.workers import ahold, echo, hold
from tests.engine.support import SHORT_LEASE, exceptions, outlast_leases, write_lock
from tests.events import happened, reaches, record, until
from tests.internals import Cycle, Ending, Failure, Outcome, database, record_outcomes
from tests.processes import is_alive


@worker
async def block_the_loop(seconds: int):
    record("blocking")
    time.sleep(seconds)


@worker
def hold_the_gil(seconds: int):
    record("blocking")
    time.sleep(0.2)  # For the claim's transaction to be over.
    ctypes.PyDLL(None).sleep(seconds)


@worker(limit=Limit(running=1))
def exclusive():
    record("holding")
    until(lambda: happened(f"go {current_job().attempt}"))
    return current_job().attempt


def test_after_a_node_is_killed_its_job_runs_again_at_once_and_then_with_backoff(site):
    job, cancelled = hold.enqueue(), hold.enqueue(obedient=False)
    process = site.worker(MOUL={"LEASE": 600})  # So a rescue that waits for the lease never comes.
    until(lambda: len(happened("holding")) == 2)
    cancelled.cancel()
    process.nodes[0].kill()
    (again,) = until(lambda: happened("holding", job=job.id, attempt=2))
    assert reaches(job, "executing").scheduled_at == job.inserted_at
    assert exceptions(reaches(cancelled, "discarded", 0)) == ["JobCancelled"]

    os.kill(again.pid, signal.SIGKILL)
    assert exceptions(reaches(job, "retryable")) == ["WorkerDied"] * 2
    assert (job.scheduled_at - job.attempted_at).total_seconds() >= 50


def test_nodes_die_with_their_supervisor_and_a_new_one_need_not_wait_for_their_leases(site):
    jobs = [hold.enqueue(obedient=False), ahold.enqueue()]
    process = site.worker("--processes", 2, "--concurrency", 1)
    until(lambda: len(happened("holding")) == 2)
    nodes = process.nodes
    assert until(lambda: {n.pid for n in Node.objects.all()} == {n.pid for n in nodes}, 3)
    process.kill()
    until(lambda: not any(map(is_alive, nodes)), 5)

    record("go")
    site.burst()
    assert [reaches(job, "completed", 0).attempt for job in jobs] == [2, 2]
    assert not Node.objects.exists()


@pytest.mark.slow
def test_a_slow_job_on_a_healthy_node_runs_once(site):
    jobs = [block_the_loop.using(queue="a").enqueue(5), hold_the_gil.using(queue="b").enqueue(5)]
    for queue in "ab":
        site.worker("--queues", queue, MOUL={"LEASE": 1})
    for job in jobs:
        assert (reaches(job, "completed").attempt, job.errors) == (1, [])
    assert len(happened("blocking")) == 2


def freeze(process):
    with write_lock():  # On SQLite, a process frozen with the lock would stop everyone.
        process.signal_all(signal.SIGSTOP)
        everyone = [psutil.Process(process.pid), *process.nodes]
        until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in everyone))


def test_a_frozen_node_loses_its_job_when_its_own_lease_ends_and_then_changes_nothing(site):
    job, behind = exclusive.enqueue(), exclusive.enqueue()
    frozen = site.worker(MOUL={"LEASE": 3})
    (first,) = until(lambda: happened("holding"))
    freeze(frozen)
    lease_ends = Node.objects.get().lease_ends
    site.worker(MOUL={"LEASE": 1.5})
    until(lambda: happened("holding", job=job.id, attempt=2))
    assert reaches(job, "executing").attempted_at.timestamp() >= lease_ends

    record("go 1")
    frozen.signal_all(signal.SIGCONT)
    until(lambda: not psutil.pid_exists(first.pid))
    reaches(echo.enqueue(), "completed")
    assert (reaches(job, "executing", 0).attempt, job.result) == (2, None)
    assert not happened("holding", job=behind.id)
    record("go 2")
    assert (job.get_result(30), behind.get_result(30)) == (2, 1)


@pytest.mark.parametrize("ending", Ending)
def test_a_late_outcome_changes_nothing(db, ending):
    echo.enqueue()
    store, failure = database(), Failure("Error", "late")
    with store.transaction():
        (stale,) = Cycle("a", {echo.name: echo}).claim(store, "default", 1).jobs
        record_outcomes(store, [Outcome(stale, Ending.INTERRUPTED)])
        Cycle("a", {echo.name: echo}).claim(store, "default", 1)
        before = Job.objects.values().get()
        record_outcomes(
            store, [Outcome(stale, ending, failure=failure if ending.value > 1 else None)]
        )
    assert Job.objects.values().get() == before
    assert (before["state"], before["attempt"]) == ("executing", stale.attempt)


@pytest.mark.on("postgresql", "mysql")
def test_a_rescue_that_has_to_wait_for_a_lock_costs_no_other_job_its_lease(site):
    orphan = echo.using(delay=3600).enqueue()
    running = hold.enqueue()
    site.worker(MOUL={"LEASE": 3})
    until(lambda: happened("holding"))
    Job.objects.filter(pk=orphan.pk).update(state="executing", claim=1, attempted_by="gone")
    with transaction.atomic():
        Job.objects.select_for_update().get(pk=orphan.pk)
        outlast_leases()
        outlast_leases()
    assert not happened("released")
    record("go")
    assert reaches(running, "completed").attempt == 1
    assert exceptions(reaches(orphan, "completed")) == ["WorkerDied"]


@pytest.mark.on("sqlite")
def test_a_write_lock_held_for_longer_than_the_lease_costs_no_job(site):
    jobs = [hold.enqueue(), hold.enqueue()]
    processes = [site.worker("--concurrency", 1, MOUL=SHORT_LEASE) for _ in jobs]
    until(lambda: len(happened("holding")) == 2)
    nodes = [process.nodes for process in processes]
    with write_lock():
        lease_ends = max(Node.objects.values_list("lease_ends", flat=True))
        until(lambda: time.time() > lease_ends + 0.5)
    until(lambda: Node.objects.filter(lease_ends__gt=lease_ends + 3).count() == 2)
    assert not happened("released")
    record("go")
    assert [reaches(job, "completed").attempt for job in jobs] == [1, 1]
    assert [process.nodes for process in processes] == nodes


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_a_supervisor_that_freezes_while_kept_from_renewing_causes_no_overlap(site):
    job = hold.enqueue()
    frozen = site.worker(MOUL={"LEASE": 3})
    until(lambda: happened("holding"))
    site.ready_worker(MOUL={"LEASE": 12})
    owner = Node.objects.filter(pk=reaches(job, "executing").attempted_by)
    with write_lock():
        lease_ends = owner.get().lease_ends
        until(lambda: time.time() > lease_ends - 0.5)
        frozen.send_signal(signal.SIGSTOP)
        until(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
    (second,) = until(lambda: happened("holding")[1:])
    (stopped,) = happened("released")
    assert stopped.at < second.at
    assert reaches(job, "executing").attempted_at.timestamp() > lease_ends + 1.5
