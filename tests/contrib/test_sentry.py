import asyncio
import json
import os
from contextlib import contextmanager

import pytest
from django.core.mail import EmailMessage
from django.core.mail.backends.base import BaseEmailBackend
from django.db import transaction

from django_moul import Snooze, enqueue_many, worker
from django_moul.mail import EmailBackend
from django_moul.models import Job
from django_moul.testing import drain
from tests import sentry
from tests.app.workers import echo, hold
from tests.events import happened, reaches, record, until
from tests.internals import base

# Built here, so that the source lines which Sentry sends do not hold them.
PASSWORD = "hunter" + "22222"
ADDRESS = "ann" + "@example.com"


@contextmanager
def snooze_when_busy(job):
    try:
        yield
    except BlockingIOError:
        raise Snooze(60) from None


@worker(max_attempts=2, backoff=lambda attempt: 0)
def log_in(email: str, password: str):
    import sentry_sdk

    sentry_sdk.set_user({"id": "7"})
    sentry_sdk.set_tag("plan", "pro")
    sentry_sdk.add_breadcrumb(message="logging in")
    header = f"Basic {password}"
    raise ValueError(f"Refused {header}")


@worker(max_attempts=1)
async def misbehave(how: str):
    if how == "hang":
        await asyncio.Event().wait()
    raise {"busy": BlockingIOError(), "fail": KeyError("k")}[how]


@worker(max_attempts=1)
def end_badly(how: str):
    if how == "crash":
        os._exit(1)
    elif how == "leave open":
        transaction.atomic().__enter__()
    else:
        until(lambda: False)


@base.task
def end_task_badly(how):
    if how == "raise":
        raise KeyError("k")
    if how == "crash":
        os._exit(1)
    hold()


if os.environ.get("START_SENTRY"):  # In a worker that a test below starts.
    sentry.start(auto_enabling_integrations=False)


def run_jobs(options):
    import sentry_sdk

    sentry.start(auto_enabling_integrations=False, **options)
    sentry_sdk.Scope.get_global_scope().set_tag("region", "eu")
    is_streaming = sentry_sdk.VERSION >= "3" or "stream" in str(options)
    start = sentry_sdk.traces.start_span if is_streaming else sentry_sdk.start_transaction
    with start(name="view"):
        jobs = {"personal": log_in.enqueue(ADDRESS, PASSWORD).id}
        jobs["bulk"], _ = enqueue_many([echo.prepare(), echo.prepare()])
    later = misbehave.using(priority=1)
    jobs |= {"later": later.enqueue("fail").id, "snoozed": later.enqueue("busy").id}
    jobs["late"] = later.using(timeout=0.05).enqueue("hang").id
    drain(raise_errors=False)
    sentry_sdk.flush()
    record("jobs", **jobs)


def case(name, major, options, sends_arguments, slow=True, **moul):
    marks = [pytest.mark.slow, pytest.mark.on("sqlite")] if slow else []
    return pytest.param(major, options, moul, sends_arguments, id=name, marks=marks)


@pytest.mark.parametrize(
    ("major", "options", "moul", "sends_arguments"),
    [
        case("2", 2, {}, False, slow=False),
        case("3", 3, {}, False, slow=False),
        case("2-experimental-streaming", 2, {"_experiments": {"trace_lifecycle": "stream"}}, False),
        case("3-opted-in", 3, {}, True, SENTRY_ARGUMENTS=True),
        case("2-streaming-pii", 2, {"trace_lifecycle": "stream", "send_default_pii": True}, True),
        case(
            "3-no-queue-data",
            3,
            {"data_collection": {"queues": False}},
            False,
            SENTRY_ARGUMENTS=True,
        ),
    ],
)
def test_each_attempt_has_its_own_scope_event_and_span(site, major, options, moul, sends_arguments):
    moul = moul | {"MIDDLEWARE": [f"{__name__}.snooze_when_busy"]}
    process = site.call(run_jobs, options, env=sentry.environment(major), MOUL=moul)
    assert process.wait(60) == 0, process.output
    (jobs,) = happened("jobs")

    # One event for each failed attempt, and nothing of one job's in another's.
    assert len(sentry.events()) == 4
    first, second = sentry.events(jobs.personal)
    assert [first["tags"]["moul.attempt"], second["tags"]["moul.attempt"]] == ["1", "2"]
    assert (first["user"], first["tags"]["moul.worker"]) == ({"id": "7"}, log_in.name)
    assert json.dumps(second["breadcrumbs"]).count("logging in") == 1
    (later,) = sentry.events(jobs.later)
    assert later["tags"]["region"] == "eu"
    assert not later.get("user") and "plan" not in later["tags"]
    assert "logging in" not in json.dumps(later.get("breadcrumbs"))
    (late,) = sentry.events(jobs.late)
    assert late["fingerprint"] == ["TimeoutError", misbehave.name]

    assert PASSWORD not in json.dumps(first)
    assert (ADDRESS in json.dumps(first)) == sends_arguments
    assert ("args" in first["contexts"]["job"]) == sends_arguments

    # The view's trace goes on, and a job that was enqueued outside any has its own.
    (published,) = sentry.spans("queue.publish", jobs.personal)
    attempts = sentry.spans("queue.process", jobs.personal)
    assert [(span.trace, span.parent) for span in attempts] == [(published.trace, published.id)] * 2
    assert [span.data["messaging.message.retry.count"] for span in attempts] == [0, 1]
    assert attempts[0].data["messaging.destination.name"] == "default"
    assert first["contexts"]["trace"]["trace_id"] == published.trace
    bulk, failed, snoozed = (
        sentry.spans("queue.process", job_id)[0] for job_id in (jobs.bulk, jobs.later, jobs.snoozed)
    )
    assert bulk.trace == published.trace
    assert len({published.trace, failed.trace, snoozed.trace}) == 3
    assert [span.is_error for span in (bulk, failed, snoozed)] == [False, True, False]


class Refusing(BaseEmailBackend):
    def send_messages(self, messages):
        text = messages[0].body
        raise OSError(f"Could not send {len(text)} characters")


def fail_to_mail():
    import sentry_sdk

    sentry.start(auto_enabling_integrations=False)
    message = EmailMessage("Reset", f"/reset/{PASSWORD}", "shop@example.com", [ADDRESS])
    EmailBackend(backend=f"{__name__}.Refusing").send_messages([message])
    drain(raise_errors=False)
    sentry_sdk.flush()


@pytest.mark.on("sqlite")
def test_the_event_of_a_failed_mail_does_not_hold_its_text(site):
    process = site.call(fail_to_mail, env=sentry.environment(3))
    assert process.wait(60) == 0, process.output
    (event,) = sentry.events()
    assert event["exception"]["values"][-1]["type"] == "OSError"
    assert PASSWORD not in json.dumps(event)


def enqueue_task():
    import sentry_sdk

    sentry.start()
    with sentry_sdk.traces.start_span(name="view"):
        record("enqueued", id=end_task_badly.enqueue("raise").id)
    drain(raise_errors=False)
    sentry_sdk.flush()


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_a_task_has_one_publish_span_beside_the_sdks_django_integration(site):
    tasks = {"default": {"BACKEND": "django_moul.backend.MoulBackend"}}
    process = site.call(enqueue_task, env=sentry.environment(3), TASKS=tasks)
    assert process.wait(60) == 0, process.output
    (task,), (published,) = happened("enqueued"), sentry.spans("queue.publish")
    assert published.data["messaging.message.id"] == task.id
    assert [span.parent for span in sentry.spans("queue.process")] == [published.id]
    (event,) = sentry.events(task.id)
    assert event["exception"]["values"][-1]["stacktrace"]["frames"][-1]["vars"] == {
        "how": "********"
    }


@pytest.mark.slow
@pytest.mark.on("sqlite")
@pytest.mark.parametrize("major", [2, 3])
def test_a_crash_an_open_transaction_and_a_stuck_handler_each_send_one_event(site, major):
    jobs = {
        "WorkerDied": end_badly.enqueue("crash"),
        "TransactionManagementError": end_badly.enqueue("leave open"),
        "TimeoutError": end_badly.using(timeout=0.1).enqueue("stick"),
    }
    settings = {
        "MOUL": {"IMPORTS": [__name__]},
        "env": sentry.environment(major) | {"START_SENTRY": "1"},
    }
    process = site.worker("--concurrency", 1, **settings)
    for job in jobs.values():
        reaches(job, "discarded")
        until(lambda job=job: sentry.events(job.id))
    process.stop()
    for kind, job in jobs.items():
        (event,) = sentry.events(job.id)
        assert event["exception"]["values"][-1]["type"] == kind
    assert "in end_badly" in event["extra"]["stack"]
    assert [event["logentry"] for event in sentry.events() if "logentry" in event] == []


@pytest.mark.slow
@pytest.mark.on("sqlite")
@pytest.mark.parametrize("major", [2, 3])
def test_a_task_or_job_that_a_crash_or_a_stop_discards_sends_one_event(site, settings, major):
    settings.TASKS = {"default": {"BACKEND": "django_moul.backend.MoulBackend"}}
    process = site.worker(
        MOUL={"IMPORTS": [__name__], "SHUTDOWN_GRACE": 0},
        TASKS=settings.TASKS,
        env=sentry.environment(major) | {"START_SENTRY": "1"},
    )
    expected = {}
    for how, kind in {"crash": "WorkerDied", "raise": "KeyError"}.items():
        job = Job.objects.get(pk=end_task_badly.enqueue(how).id)
        expected[reaches(job, "discarded").id] = kind
    expected[end_task_badly.enqueue("hold").id] = "JobInterrupted"
    expected[hold.using(max_attempts=1).enqueue().id] = "JobInterrupted"
    repeatable = hold.enqueue()  # It goes back to its queue, which is no failure.
    until(lambda: len(happened("holding")) == 3)
    process.terminate()
    reaches(repeatable, "available")
    process.stop()

    assert [event.get("logentry") for event in sentry.events() if "exception" not in event] == []
    assert len(sentry.events()) == len(expected)
    for job_id, kind in expected.items():
        (event,) = sentry.events(job_id)
        assert event["exception"]["values"][-1]["type"] == kind
