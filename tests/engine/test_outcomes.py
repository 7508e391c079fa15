"""What becomes of a job, for each way that its handler can end."""

import asyncio
import math
from dataclasses import dataclass
from datetime import timedelta

import pytest
from django.utils import timezone

from django_moul import Discard, Retry, Snooze, current_job, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests.app.workers import echo, fail
from tests.engine.support import exceptions
from tests.events import happened, reaches, record


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no words")


class Float(float):
    """As numpy's is."""


ERRORS = {
    "CancelledError": asyncio.CancelledError,
    "SystemExit": SystemExit,
    "KeyboardInterrupt": KeyboardInterrupt,
    "StopIteration": StopIteration,
    "GeneratorExit": GeneratorExit,
}
AWKWARD = {
    "nul": lambda: ValueError("a\0b"),
    "surrogate": lambda: ValueError("a\ud800b 🙂"),
    "huge": lambda: ValueError("x" * 10**7),
    "unprintable": Unprintable,
}
RESULTS = {
    "object": object,
    "nan": lambda: math.nan,
    "surrogate": lambda: "\ud800",
    "nul": lambda: "\0",
    "huge": lambda: "x" * 2**21,
}


@worker
def throw(kind: str):
    raise (ERRORS | AWKWARD)[kind]()


@worker
async def athrow(kind: str):
    await asyncio.sleep(0)
    raise ERRORS[kind]()


@worker
def give(kind: str):
    record("gave")
    return RESULTS[kind]()


@worker
def report_oddly():
    current_job().progress(Float(1.5), 3)


@worker
def snooze(times: int, seconds: float = 0):
    record("woke")
    if len(happened("woke", job=current_job().id)) <= times:
        raise Snooze(seconds)
    raise ValueError("awake")


@worker
def give_up():
    raise Discard("no such customer")


@worker(retry_on=OSError)
def picky(transient: bool):
    raise ConnectionError if transient else KeyError


@worker(backoff=lambda attempt: {1: math.inf, 2: math.nan, 3: "soon"}[attempt])
def bad_backoff():
    raise ValueError


@dataclass
class Parcel:
    grams: int

    def __post_init__(self):
        if happened("deployed"):
            raise KeyError("grams")


@worker
def post(parcel: Parcel):
    pass


def wait_of(job):
    job.refresh_from_db()
    return (job.scheduled_at - job.attempted_at).total_seconds()


def test_each_ending_is_recorded_by_a_real_node(site):
    done, dead = echo.enqueue({"b": 1, "a": [2.0]}), fail.using(max_attempts=3).enqueue()
    delayed, future = echo.using(delay=1.5).enqueue(), echo.using(delay=3600).enqueue()
    snoozed, discarded = snooze.enqueue(1, 3600), give_up.enqueue()
    transient, permanent = picky.enqueue(True), picky.enqueue(False)
    expired = echo.using(expires=0.001).enqueue()
    site.worker()

    assert done.get_result(30) == {"b": 1, "a": [2.0]}
    assert [(e["attempt"], e["message"]) for e in reaches(dead, "discarded").errors] == [
        (n, "boom") for n in (1, 2, 3)
    ]
    assert dead.errors[0]["node"] == dead.attempted_by
    assert "raise ValueError(message)" in dead.errors[0]["traceback"]
    assert reaches(delayed, "completed").attempted_at >= delayed.scheduled_at
    assert (reaches(snoozed, "scheduled").attempt, snoozed.errors) == (0, [])
    assert 3600 <= wait_of(snoozed) < 3630
    assert reaches(discarded, "discarded").error == "Discard: no such customer"
    assert 20 <= wait_of(reaches(transient, "retryable")) < 60
    assert reaches(permanent, "discarded").attempt == 1
    assert exceptions(reaches(expired, "discarded")) == ["JobExpired"]
    assert reaches(future, "scheduled").attempt == 0

    assert future.retry() and dead.retry()
    reaches(future, "completed")
    assert len(reaches(dead, "discarded").errors) == 6


def test_no_exception_of_a_handlers_ends_its_node(site):
    jobs = [
        (kind, handler.using(timeout=timeout).enqueue(kind))
        for kind in ERRORS
        for handler, timeout in [(throw, None), (athrow, None), (athrow, 60)]
    ]
    last = echo.using(priority=1).enqueue()
    site.burst("--concurrency", 1)
    node = reaches(last, "completed").attempted_by
    for kind, job in jobs:
        job.refresh_from_db()
        assert (job.state, job.attempt, job.attempted_by) == ("retryable", 1, node)
        assert kind in job.errors[0]["traceback"]


def test_awkward_errors_and_results_are_recorded_and_harm_no_other_job(site):
    failing = {kind: throw.enqueue(kind) for kind in AWKWARD}
    giving = [give.enqueue(kind) for kind in RESULTS]
    plain, odd = echo.enqueue("fine"), report_oddly.enqueue()
    site.burst()
    messages = {k: reaches(job, "retryable", 0).errors[0]["message"] for k, job in failing.items()}
    assert (messages["nul"], messages["surrogate"]) == ("a\\x00b", "a\\ud800b 🙂")
    assert "characters cut" in messages["huge"] and len(str(failing["huge"].errors)) < 20_000
    assert exceptions(failing["unprintable"]) == ["Unprintable"]
    for job in giving:
        assert reaches(job, "completed", 0).result is None
        assert "its result" in job.errors[0]["message"]
    assert len(happened("gave")) == len(giving)
    assert plain.get_result(0) == "fine"
    assert reaches(odd, "completed", 0).progress == {"done": 1.5, "total": 3, "message": ""}


@pytest.mark.parametrize(
    "handler, attempt, least, most",
    [
        (picky, 1, 20, 50),
        (picky, 5, 260, 290),
        (picky, 40_000, 10**7, 10**10),
        (bad_backoff, 1, 20, 50),
        (bad_backoff, 2, 50, 80),
        (bad_backoff, 3, 100, 130),
        (bad_backoff, 4, 170, 200),
    ],
)
def test_backoff_is_finite_whatever_its_function_does(db, handler, attempt, least, most):
    job = handler.using(max_attempts=10**5).enqueue(*[True] * (handler is picky))
    Job.objects.update(attempt=attempt - 1)
    drain(raise_errors=False)
    assert least <= wait_of(job) <= most + 5
    assert job.state == "retryable"


@pytest.mark.parametrize(
    ("errors", "state", "attempt", "wait", "line"),
    [
        ([Discard("gone")], "discarded", 1, 0, "Discard: gone"),
        ([OSError(), Retry(9), Discard("gone")], "discarded", 1, 0, "Discard: gone"),
        ([OSError(), KeyError()], "discarded", 1, 0, "ExceptionGroup"),
        ([Retry(900), KeyError()], "discarded", 1, 0, "ExceptionGroup"),
        ([OSError(), Snooze(900)], "retryable", 1, 300, "ExceptionGroup"),
        ([OSError(), Retry(900)], "retryable", 1, 900, "ExceptionGroup"),
        ([Retry(9), Snooze(5000), Retry(timedelta(minutes=15))], "retryable", 1, 900, "Retry"),
        ([Snooze(9), Snooze(900)], "scheduled", 0, 900, ""),
        ([Snooze(9), Snooze("soon")], "discarded", 1, 0, "InvalidJob: Snooze must be"),
    ],
)
@pytest.mark.parametrize("order", [list, reversed])
def test_the_gravest_exception_in_a_group_decides(db, errors, state, attempt, wait, line, order):
    async def throw(error):
        raise error

    @worker(retry_on=OSError, backoff=lambda attempt: 300)
    async def several():
        async with asyncio.TaskGroup(), asyncio.TaskGroup() as inner:
            for error in order(errors):
                inner.create_task(throw(error))

    job = several.enqueue()
    drain(raise_errors=False)
    assert wait <= wait_of(job) + 1 < wait + 10
    assert (job.state, job.attempt) == (state, attempt)
    assert (job.error or "").startswith(line)
    if any(isinstance(error, OSError) for error in errors):
        assert "OSError" in job.errors[0]["traceback"]


def test_snoozes_use_no_attempt_and_do_not_lengthen_the_backoff(db):
    job = snooze.using(max_attempts=2).enqueue(50)
    assert drain(raise_errors=False) == 51
    assert 20 <= wait_of(job) <= 55
    assert (job.state, job.attempt, len(job.errors)) == ("retryable", 1, 1)


def test_a_job_that_this_code_cannot_run_waits_an_hour_for_code_that_can(site):
    unknown, renamed, unfit, good = (echo.enqueue() for _ in range(4))
    refused = post.enqueue(Parcel(5))
    record("deployed")
    Job.objects.filter(pk=unknown.pk).update(worker="shop.gone")
    Job.objects.filter(pk=renamed.pk).update(worker="NewName")
    Job.objects.filter(pk=unfit.pk).update(args={"colour": "red"})
    site.burst("--concurrency", 1)
    reaches(good, "completed", 0)
    for job in unknown, renamed, unfit, refused:
        job.refresh_from_db()
        assert (job.attempt, exceptions(job)) == (0, ["CannotRun"])
        job.errors[0]["at"] = (timezone.now() - timedelta(minutes=61)).isoformat()
        job.save(update_fields=["errors"])

    site.worker("--queues", "default", MOUL={"IMPORTS": ["tests.engine.new_code"]})
    reaches(renamed, "completed")
    assert "No worker named 'shop.gone'" in reaches(unknown, "discarded").error
    assert "colour" in reaches(unfit, "discarded").error
