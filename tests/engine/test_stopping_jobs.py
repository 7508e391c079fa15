"""Cancels and timeouts: a job stays executing until all that it started has ended."""

import asyncio
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
from asgiref.sync import sync_to_async

from django_moul import current_job, runtime, worker
from tests.app.workers import ahold, echo, hold
from tests.engine.support import exceptions
from tests.events import happened, reaches, record, until
from tests.processes import is_alive


@worker(backoff=lambda attempt: 0)
def linger():
    """Notices that it should stop, but takes its time."""
    record("began")
    if not happened("ended", job=current_job().id):
        until(lambda: current_job().cancelled)
        time.sleep(0.5)
    record("ended")


@worker(backoff=lambda attempt: 0)
async def alinger(sensitive: bool):
    await sync_to_async(linger, thread_sensitive=sensitive)()


@worker(backoff=lambda attempt: 0, timeout=0.2)
def never_stop():
    if current_job().attempt == 1:
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
        record("stuck", child=child.pid)
        time.sleep(100)
    (first,) = happened("stuck")
    return psutil.pid_exists(first.pid)


@worker(max_attempts=1)
async def fan_out():
    async def quote(number):
        record("asked")
        try:
            await asyncio.sleep(100)
        finally:
            await asyncio.sleep(0.05)  # As closing a connection would.
            record("hung up")

    await runtime.all([partial(quote, number) for number in range(9)], max_concurrent=3)


def began_and_ended(job):
    events = happened("began", job=job.id) + happened("ended", job=job.id)
    return [event.name for event in sorted(events, key=lambda event: event.at)]


def test_cancelling_stops_running_handlers_and_discards_their_jobs(site):
    jobs = [hold.enqueue(), ahold.enqueue(), ahold.using(timeout=60).enqueue()]
    bystander = ahold.enqueue()
    site.worker()
    until(lambda: len(happened("holding")) == 4)
    for job in jobs:
        assert job.cancel()
    for job in jobs:
        assert exceptions(reaches(job, "discarded", 5)) == ["JobCancelled"]
        assert happened("released", job=job.id) and job.cancelled_at
    record("go")
    assert reaches(bystander, "completed").attempt == 1


def test_a_cancel_or_a_timeout_stops_every_child_of_a_fan_out(site):
    cancelled, late = fan_out.using(timeout=60).enqueue(), fan_out.using(timeout=0.5).enqueue()
    site.worker()
    until(lambda: len(happened("asked", job=cancelled.id)) == 3)
    cancelled.cancel()
    for job, cause in (cancelled, "JobCancelled"), (late, "TimeoutError"):
        assert exceptions(reaches(job, "discarded", 10)) == [cause]
        assert len(happened("asked", job=job.id)) == len(happened("hung up", job=job.id)) == 3


def test_two_copies_of_a_job_never_overlap(site):
    retried = linger.enqueue()
    late = [linger.using(timeout=0.3).enqueue()]
    late += [alinger.using(timeout=0.3).enqueue(sensitive) for sensitive in (True, False)]
    site.worker("--processes", 2)
    until(lambda: happened("began", job=retried.id))
    retried.cancel()
    until(retried.retry)
    for job in retried, *late:
        reaches(job, "completed")
        assert began_and_ended(job) == ["began", "ended"] * 2
    for job in late:
        assert job.errors[0]["message"] == "Timed out after 0.3 s."


@pytest.mark.on("sqlite")
def test_a_thread_that_will_not_stop_costs_its_process_and_subprocesses(site):
    stuck, neighbour = never_stop.enqueue(), hold.enqueue()
    cancelled = hold.enqueue(until="never", obedient=False)
    process = site.worker()
    (first,) = until(lambda: happened("stuck"))
    child = psutil.Process(first.child)
    until(lambda: happened("holding", job=cancelled.id))
    cancelled.cancel()

    until(lambda: len(process.nodes) == 2)
    served = reaches(echo.enqueue(), "completed")
    assert happened("ran", job=served.id)[0].pid != first.pid
    assert reaches(stuck, "executing", 0).attempt == 1

    record("go")
    assert reaches(neighbour, "completed").attempt == 1
    assert stuck.get_result(30) is False
    assert exceptions(reaches(stuck, "completed")) == ["TimeoutError"]
    assert "time.sleep(100)" in stuck.errors[0]["traceback"]
    assert exceptions(reaches(cancelled, "discarded")) == ["JobCancelled"]
    until(lambda: not is_alive(child))
