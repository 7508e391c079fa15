"""A job pays for no crash, stop or shortage that is not its own."""

import ctypes
import os
import resource
import signal
import time
from collections import Counter
from itertools import accumulate

import pytest
from django.core.management import call_command
from django.db import transaction

from django_moul import current_job, enqueue_many, worker
from django_moul.models import DeadNode, Job
from tests.app.models import Counter as Row
from tests.app.workers import echo, hold
from tests.engine.support import all_complete, exceptions
from tests.events import happened, reaches, record, until

leaked = []


@worker(max_attempts=3, backoff=lambda attempt: 0)
def segfault(beside: int):
    record("poisoning")
    until(lambda: len(happened("beside", attempt=1)) >= beside)
    ctypes.string_at(0)


@worker(max_attempts=2)
def neighbour():
    record("beside")
    if not happened("poisoning")[1:] and current_job().attempt == 1:
        time.sleep(60)  # The first crash ends this.


@worker
def tiny(number: int):
    return number


@worker(backoff=lambda attempt: 3600)
def exit_once():
    if current_job().attempt == 1:
        os._exit(3)


@worker(timeout=0.1, max_attempts=1)
def overrun(in_transaction: bool):
    if in_transaction:
        transaction.atomic().__enter__()
        Row.objects.count()
    time.sleep(100)


@worker(queue="heavy")
def heavy(seconds: float):
    record("edge", change=1)
    time.sleep(seconds)
    record("edge", change=-1)


@worker
def use_up_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    try:
        while True:
            leaked.append(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return


def test_a_poisonous_job_costs_its_neighbours_one_attempt_and_is_named(site):
    poison = segfault.enqueue(beside=2)
    neighbours = [neighbour.enqueue(), neighbour.enqueue()]
    enqueue_many(echo.using(max_attempts=1).prepare() for _ in range(30))
    output = site.burst("--concurrency", 3).output

    assert exceptions(reaches(poison, "discarded", 0)) == ["WorkerDied"] * 3
    assert poison.error == "WorkerDied: the worker died"
    assert "SIGSEGV" in poison.errors[-1]["message"]
    assert "likely cause" in poison.errors[-1]["message"]
    assert f"the only job that was running, {segfault.name} {poison.id}" in output
    for job in neighbours:
        assert (reaches(job, "completed", 0).attempt, job.suspect) == (2, None)
    others = Job.objects.filter(worker=echo.name)
    assert set(others.values_list("state", "attempt")) == {("completed", 1)}
    suspects = happened("poisoning")[1:] + happened("beside", attempt=2)
    assert not {event.pid for event in suspects} & {event.pid for event in happened("ran")}
    assert [len(death.running) for death in DeadNode.objects.order_by("died_at")] == [3, 1, 1]


@pytest.mark.slow
def test_a_crash_costs_nothing_to_jobs_that_had_completed_or_not_started(site):
    ids = enqueue_many(exit_once.prepare() if n == 2000 else tiny.prepare(n) for n in range(4000))
    site.burst()
    jobs = Job.objects.filter(worker=tiny.name)
    assert dict(jobs.values_list("id", "result")) == {i: n for n, i in enumerate(ids) if n != 2000}
    attempts = Counter(jobs.values_list("attempt", flat=True))
    assert attempts[1] >= 3990  # The other nine slots may have been running a job each.
    assert Job.objects.get(pk=ids[2000]).state == "completed"


@pytest.mark.parametrize("in_transaction", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_stuck_handler_lets_its_neighbours_finish_unless_it_holds_locks(site, in_transaction):
    healthy = hold.using(max_attempts=1).enqueue()
    stuck = overrun.enqueue(in_transaction)
    process = site.worker(MOUL={"SHUTDOWN_GRACE": 0})
    if in_transaction:
        assert exceptions(reaches(healthy, "discarded")) == ["JobInterrupted"]
    else:
        until(lambda: "will not stop" in process.output)
        reaches(echo.enqueue(), "completed")
        record("go")
        assert reaches(healthy, "completed").errors == []
    assert exceptions(reaches(stuck, "discarded")) == ["TimeoutError"]


@pytest.mark.on("sqlite")
def test_a_stop_names_the_jobs_that_it_waits_for_and_each_that_a_second_signal_costs(site):
    once = [hold.using(max_attempts=1).enqueue(obedient=obedient) for obedient in (True, False)]
    repeatable = hold.enqueue()
    process = site.worker(MOUL={"SHUTDOWN_GRACE": 0.5})
    until(lambda: len(happened("holding")) == 3)
    process.send_signal(signal.SIGHUP)
    reaches(repeatable, "available")
    process.send_signal(signal.SIGHUP)
    assert process.wait(30) == 0
    lines = process.output.splitlines()
    (warning,) = [line for line in lines if "cannot be repeated" in line]
    for job in once:
        assert job.id in warning
        (line,) = [line for line in lines if f"{job.id} was discarded" in line]
        assert "max_attempts" in line
    assert repeatable.id not in process.output
    assert reaches(repeatable, "available", 0).attempt == 0


def test_a_node_with_no_descriptors_left_is_replaced_before_it_fails_jobs(site):
    use_up_descriptors.enqueue()
    enqueue_many(echo.using(max_attempts=1).prepare() for _ in range(20))
    process = site.worker("--concurrency", 1)
    all_complete(20)
    assert "used up its file descriptors" in process.output


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_a_suspect_whose_worker_is_paused_does_not_keep_a_burst_running(site):
    job = echo.enqueue()
    Job.objects.update(suspect=True, watched=True)
    call_command("moul_worker", "pause", "default", "--worker", echo.name)
    assert site.worker("--burst").wait(20) == 0
    call_command("moul_worker", "resume", "default", "--worker", echo.name)
    site.burst()
    reaches(job, "completed", 0)


def most_at_once():
    return max(accumulate(event.change for event in happened("edge")))


def make_suspects(ids):
    Job.objects.filter(pk__in=ids).update(suspect=True, watched=True)


@pytest.mark.parametrize(
    ("cap", "processes"),
    [
        (1, 1),
        pytest.param(2, 1, marks=pytest.mark.slow),
        pytest.param(1, 2, marks=pytest.mark.slow),
    ],
)
def test_suspects_count_against_the_cap_of_their_queue(site, cap, processes):
    ids = enqueue_many(heavy.prepare(0.4) for _ in range(8 * cap * processes))
    make_suspects(ids[::2])
    site.burst("--queues", f"heavy:{cap}", "--processes", processes)
    assert set(Job.objects.values_list("state", "attempt")) == {("completed", 1)}
    assert most_at_once() == cap * processes


@pytest.mark.slow
def test_a_suspect_waits_for_a_slot_of_its_capped_queue_and_holds_up_no_other_queue(site):
    hold.using(queue="heavy").enqueue()
    site.worker("--queues", "heavy:1,default")
    until(lambda: happened("holding"))
    with transaction.atomic():
        capped, free = heavy.enqueue(0), echo.enqueue()
        make_suspects([capped.id, free.id])
    reaches(free, "completed")
    reaches(capped, "available", 0)
    record("go")
    reaches(capped, "completed")
    reaches(heavy.enqueue(0), "completed")
