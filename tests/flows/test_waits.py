"""Sleeps, Retry, the rules that all waits share, and letting time pass in a test."""

import asyncio
import threading
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta

import pytest
from asgiref.sync import sync_to_async
from django.db import transaction
from django.utils import timezone

from django_moul import InvalidJob, Limit, Retry, current_job, emit, worker
from django_moul.models import Job, Step
from django_moul.testing import drain
from tests import by_hand
from tests.app.workers import echo
from tests.by_hand import states
from tests.events import happened, record
from tests.flows.scripts import ascripted, fresh, scripted, start
from tests.internals import Ending, current_wait, timeline

DAY = timedelta(days=1)

pytestmark = pytest.mark.django_db


def nap(job):
    job.step("before", record, "before")
    job.sleep("nap", DAY)
    job.step("after", record, "after")


@worker(max_attempts=2, backoff=lambda attempt: 0)
def flaky(failures_a_day: int):
    for day in range(3):
        current_job().sleep(f"day {day}", DAY)
        if len(happened("failed", day=day)) < failures_a_day:
            record("failed", day=day)
            raise ValueError


@worker(limit=Limit(running=1))
def limited():
    current_job().wait_for("signal", "go")


@worker(atomic=True, max_attempts=1)
def atomic_sleeper():
    current_job().sleep("nap", 1)


@worker(max_attempts=2, retry_on=KeyError, backoff=lambda attempt: 1)
def throttled(after: float = 600, has_cause: bool = True):
    if not has_cause:
        raise Retry(after=after)
    try:
        raise ConnectionError("slow down")
    except ConnectionError as error:
        raise Retry(after=after) from error


@worker(limit=Limit(rate="1/h"))
def hourly(): ...


@contextmanager
def in_a_transaction(job):
    with transaction.atomic():
        yield


def test_a_sleep_keeps_the_deadline_that_it_first_stored():
    job = start(nap)
    assert (job.state, job.waits_for, job.attempt, job.errors) == ("scheduled", "sleep", 0, [])
    assert drain() == drain(advance=DAY * 0.6) == 0
    Job.objects.update(state="available")  # Woken for nothing.
    assert drain() == 1
    assert drain(advance=DAY * 0.4) == 1
    assert (fresh(job).state, job.waits_for, job.attempt) == ("completed", None, 1)
    assert len(happened("before")) == len(happened("after")) == 1


@pytest.mark.parametrize(("days", "state"), [(1, "scheduled"), (-1, "completed")])
def test_a_sleep_may_end_at_a_given_time(days, state):
    until = timezone.now() + days * DAY
    job = start(lambda job: job.sleep("nap", until))
    assert job.state == state
    assert job.steps.get().deadline == until


def test_retry_ends_one_sleep():
    job = start(lambda job: [job.sleep(name, DAY) for name in "ab"])
    assert job.retry()
    assert drain() == 1
    assert current_wait(fresh(job)).name == "b"


def test_a_sleeper_that_is_cancelled_and_revived_sleeps_on():
    job = start(nap)
    assert job.cancel() and job.retry()
    drain()
    assert states(job) == ["scheduled"]


@pytest.mark.parametrize(("failures_a_day", "state"), [(1, "completed"), (2, "discarded")])
def test_attempts_count_afresh_once_after_each_wait(failures_a_day, state):
    job = flaky.enqueue(failures_a_day)
    drain(advance=4 * DAY, raise_errors=False)
    assert states(job) == [state]


def test_a_flow_that_has_started_does_not_expire():
    job = start(nap, expires=60)
    drain(advance=DAY)
    assert states(job) == ["completed"]


def test_a_woken_flow_that_is_handed_back_still_shows_that_it_started():
    job = start(nap)
    job.retry()
    by_hand.end(*by_hand.claim(), Ending.UNSTARTED)
    assert fresh(job).attempted_at


def test_a_waiting_job_holds_no_place_under_a_limit():
    jobs = [limited.enqueue() for _ in range(3)]
    assert drain() == 3
    emit("go")
    assert drain() == 3
    assert states(*jobs) == ["completed"] * 3


@pytest.mark.parametrize("caught", [Exception, BaseException])
@pytest.mark.parametrize("then", [lambda job: 1, lambda job: 1 / 0, lambda job: job.step("x", int)])
def test_a_suspension_cannot_be_swallowed(caught, then):
    def body(job):
        with suppress(caught):
            job.sleep("nap", DAY)
        return then(job)

    job = start(body)
    assert (job.state, job.result, job.errors, job.steps.count()) == ("scheduled", None, [], 1)


def test_an_async_flow_waits_in_every_way():
    async def body(job):
        async with asyncio.TaskGroup() as group:
            group.create_task(job.asleep("nap", DAY))
        event = await job.await_for("signal", "go")
        child = await job.arun("one", echo.prepare(event.value))
        entries = await job.arun_many("two", [echo.prepare(child)] * 2)
        return [each.result for each in entries] + [each.result async for each in entries]

    job = start(body, ascripted, timeout=100)
    emit("go", 7)
    drain(advance=DAY)
    assert job.get_result() == [7] * 4


def test_a_wait_beside_a_step_is_refused_however_busy_the_event_loop_is():
    async def body(job):
        has_decided = threading.Event()
        step = asyncio.create_task(job.astep("charge", asyncio.sleep, 0))
        wait = asyncio.create_task(job.asleep("nap", DAY))
        marker = asyncio.create_task(sync_to_async(has_decided.set)())
        await asyncio.sleep(0)  # Each task hands its work to the job's thread.
        has_decided.wait(10)  # This blocks the loop, so the step's function cannot start yet.
        await asyncio.gather(step, wait, marker)

    with pytest.raises(InvalidJob, match="while step 'charge' is running"):
        start(body, ascripted)


def in_own_transaction(job):
    with transaction.atomic():
        job.sleep("nap", 1)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (in_own_transaction, "cannot wait inside a transaction"),
        (lambda job: job.step("a", job.sleep, "nap", 1), "while step 'a' is running"),
        (lambda job: [job.step("a", int), job.sleep("a", 1)], "Two steps are named 'a'"),
        (lambda job: job.sleep("nap", datetime(2040, 1, 1)), "must have a time zone"),
        (lambda job: job.sleep("nap", None), "duration must be seconds or a timedelta"),
        (lambda job: job.sleep(" nap", 1), "step must be a name"),
        (lambda job: job.wait_for("a", []), "names must be one name, or a list"),
        (lambda job: job.wait_for("a", ["go", 5]), "names must be a name"),
        (lambda job: job.wait_for("a", "go", timeout="1"), "timeout must be seconds"),
        (lambda job: job.run("a", echo), r"what a worker's prepare\(\) returns"),
        (
            lambda job: job.run("a", echo.using(after=job.id).prepare()),
            "come after its parent",
        ),
        (lambda job: job.run_many("a", echo.prepare()), "takes a list or generator"),
        (lambda job: job.run_many("a", [echo.prepare()] * 1001 + [1]), r"prepare\(\) returns"),
        (lambda job: job.run_many("a", [], when="discarded"), "completed or finished"),
    ],
)
def test_a_wait_that_is_refused_stores_nothing(body, message):
    with pytest.raises(InvalidJob, match=message):
        start(body)
    assert (Job.objects.count(), Step.objects.exclude(kind="step").count()) == (1, 0)


@worker(max_attempts=1)
def run_after(other: str):
    current_job().run("last", echo.using(after=other).prepare())


@worker
def grandparent():
    current_job().run("middle", run_after.prepare(current_job().id))


def test_a_child_cannot_come_after_a_job_that_waits_for_its_parent():
    parent = run_after.using(id="parent").enqueue("third")
    second = echo.using(after=parent).enqueue()
    echo.using(id="third", after=second).enqueue()
    with pytest.raises(InvalidJob, match="cannot come after 'third', which waits for its"):
        drain()
    grandparent.using(id="top").enqueue()
    with pytest.raises(InvalidJob, match="cannot come after 'top'"):
        drain()
    echo.using(id="alarm", after=run_after.enqueue("alarm"), when="discarded").enqueue()
    with pytest.raises(InvalidJob, match="cannot come after 'alarm'"):
        drain()
    assert not Step.objects.filter(name="last").exists()


def test_a_child_can_come_after_a_job_that_no_longer_waits_for_its_parent():
    parent = run_after.enqueue("cancelled")
    echo.using(id="cancelled", after=parent).enqueue().cancel()
    drain()
    assert states(parent) == ["waiting"]


def test_a_child_can_come_after_a_job_that_another_failure_may_release():
    parent = run_after.using(id="parent").enqueue("alarm")
    other = echo.using(delay=60).enqueue()
    echo.using(id="alarm", after=[parent, other], when="discarded").enqueue()
    drain()
    other.cancel()
    drain()
    assert states(parent, "alarm") == ["completed", "completed"]


def test_an_atomic_job_cannot_wait():
    atomic_sleeper.enqueue()
    with pytest.raises(InvalidJob, match="atomic=True"):
        drain()


def test_a_job_cannot_wait_in_its_middlewares_transaction(settings):
    settings.MOUL = settings.MOUL | {"MIDDLEWARE": [f"{__name__}.in_a_transaction"]}
    with pytest.raises(InvalidJob, match="inside a transaction"):
        start(nap)


def test_a_job_may_wait_once_a_failed_step_has_succeeded():
    def body(job):
        with suppress(ValueError):
            job.step("parse", int, "x")
        job.step("parse", int, "1")
        job.sleep("nap", 1)

    assert start(body).state == "scheduled"


@pytest.mark.parametrize(
    ("has_cause", "error"),
    [(True, "ConnectionError: slow down"), (False, "Retry: The handler asked for a retry")],
)
def test_retry_is_a_failure_with_a_chosen_delay(has_cause, error):
    job = throttled.enqueue(has_cause=has_cause)
    assert drain(advance=590, raise_errors=False) == 1
    assert (fresh(job).state, job.attempt) == ("retryable", 1)
    assert job.error.startswith(error)
    assert drain(advance=10, raise_errors=False) == 1
    assert states(job) == ["discarded"]


def test_retry_with_a_bad_delay_is_a_clear_error():
    throttled.enqueue(-1)
    with pytest.raises(InvalidJob, match="Retry's after must be seconds"):
        drain()


def test_advance_goes_through_delays_expiries_and_rates_in_order():
    for hours in (3, 1, 2):
        echo.using(delay=hours * 3600, priority=-hours).enqueue(hours)
    rated = [hourly.enqueue() for _ in range(3)]
    expiring = echo.using(queue="unserved", expires=60).enqueue()
    drain(queues=["default"], advance=timedelta(minutes=70))
    assert states(*rated) == ["completed", "completed", "waiting"]
    drain(advance=timedelta(hours=2))
    assert [event.value for event in happened("ran")] == [1, 2, 3]
    assert states(expiring) == ["discarded"]


def test_advance_is_exact_under_a_frozen_clock(clock):
    job = start(lambda job: [job.sleep(name, DAY) for name in "abc"])
    drain(advance=3 * DAY)
    assert states(job) == ["completed"]


def test_advance_must_be_a_duration():
    with pytest.raises(InvalidJob, match="advance must be seconds or a timedelta"):
        drain(advance=-1)


def test_a_timeline_has_each_step_and_the_present_wait():
    def body(job):
        job.step("long", str, "x" * 20_000)
        job.sleep("nap", 0)
        job.run_many("parts", [echo.prepare()] * 2)
        job.wait_for("review", ["yes", "no"], timeout=DAY)

    job = start(body, scripted)
    long, slept, parts, review = timeline(job)
    assert (long.kind, long.value, long.is_too_long) == ("step", None, True)
    assert (slept.kind, parts.kind, parts.children) == ("sleep", "children", 2)
    assert (review.event_names, review.finished_at) == (["yes", "no"], None)
    assert review.deadline == review.started_at + DAY
