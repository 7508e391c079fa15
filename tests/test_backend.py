"""django.tasks on our backend. The first part follows Django's own topic guide."""

import asyncio
import logging
import os
import sys
import time
from datetime import UTC, datetime, timedelta
from functools import partial, wraps
from importlib import import_module
from runpy import run_path

import django
import pytest
from asgiref.sync import async_to_sync
from django.core.exceptions import ImproperlyConfigured
from django.core.mail import send_mail
from django.db import connection, transaction
from django.test import override_settings
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_moul import current_job, enqueue
from django_moul.backend import framework
from django_moul.exceptions import DuplicateWorker, JobCancelled, UnknownWorker, WorkerDied
from django_moul.models import Job
from django_moul.testing import drain
from tests.app.models import Counter
from tests.app.workers import echo
from tests.events import happened, record, until
from tests.internals import (
    InvalidTask,
    TaskResultDoesNotExist,
    base,
    registry,
    signals,
    task_backends,
)

task = base.task

MOUL = "django_moul.backend.MoulBackend"
TASKS = {
    "default": {"BACKEND": MOUL},
    "patient": {"BACKEND": MOUL, "OPTIONS": {"max_attempts": 2}},
    "hasty": {"BACKEND": MOUL, "OPTIONS": {"timeout": 0.1}},
    "immediate": {"BACKEND": f"{base.__package__}.backends.immediate.ImmediateBackend"},
}

pytestmark = pytest.mark.django_db


@pytest.fixture(autouse=True)
def _backends(settings):
    settings.TASKS = TASKS


with override_settings(TASKS=TASKS):

    @task(priority=2, queue_name="emails")
    def email_users(emails, subject, message):
        return send_mail(subject=subject, message=message, from_email=None, recipient_list=emails)

    @task(takes_context=True)
    def introspect(context, *args, **kwargs):
        result = context.task_result
        return [context.attempt, result.id, result.status, result.worker_ids, len(result.errors)]

    @task(takes_context=True)
    async def aintrospect(context):
        await asyncio.sleep(0)
        return [context.task_result.enqueued_at.isoformat(), context.task_result.task.priority]

    @task()
    def double_dictionary(key):
        return {key: key * 2}

    @task
    def count_things(name):
        return Counter.objects.filter(name=name).count()

    @task
    def identity(value: int = 0):
        record("ran", value=value)
        return value

    @task
    def unstorable(kind):
        return {"date": datetime.now(), "nan": float("nan"), "huge": "x" * 2**21}[kind]

    @task
    async def afail():
        raise KeyError("lost")

    @task(takes_context=True)
    def second_time_lucky(context):
        if context.attempt == 1:
            raise ValueError("not yet")
        return [context.attempt, [e.exception_class_path for e in context.task_result.errors]]

    @task
    def hold():
        while not (happened("go") or current_job().cancelled):
            time.sleep(0.01)
        return 42

    @task
    def leave():
        sys.exit(3)

    @task
    def crash():
        os._exit(3)

    @task(backend="immediate")
    def foreign():
        return os.getpid()


def note(signal, sender, task_result, **kwargs):
    name = next(name for name, each in vars(signals).items() if each is signal)
    error = sys.exc_info()[0]
    record(
        name,
        id=task_result.id,
        status=task_result.status,
        sender=sender.__name__,
        error=error and error.__name__,
    )


SIGNALS = (signals.task_enqueued, signals.task_started, signals.task_finished)
if os.environ.get("LISTEN"):
    for each in SIGNALS:
        each.connect(note)


@pytest.fixture
def listening():
    for each in SIGNALS:
        each.connect(note)
    yield
    for each in SIGNALS:
        each.disconnect(note)


def reaches(result, status):
    until(lambda: result.refresh() or result.status == status)
    return result


def ran(result):
    drain(raise_errors=False)
    result.refresh()
    return result


def finishes(result):
    return [(event.status, event.error) for event in happened("task_finished", id=result.id)]


def test_the_examples_of_djangos_guide_on_a_real_worker(site):
    first = foreign.using(backend="default", priority=100).enqueue()  # It imports this module.
    sent = email_users.enqueue(emails=["user@example.com"], subject="Hi", message="Hello there!")
    assert (sent.status, sent.attempts, sent.started_at) == ("READY", 0, None)
    context = introspect.enqueue(1, two=2)
    awaited = async_to_sync(aintrospect.using(priority=10).aenqueue)()
    doubled = double_dictionary.enqueue((1, 2, 3))
    later = identity.using(run_after=timezone.now() + timedelta(seconds=1)).enqueue()
    held = hold.enqueue()
    with pytest.raises(TypeError, match="datetime"):
        identity.enqueue(datetime.now())
    site.worker("--queues", "default,emails", TASKS=TASKS, DEBUG=False)

    assert reaches(first, "SUCCESSFUL").return_value != os.getpid()
    assert first.backend == "default"
    assert reaches(sent, "SUCCESSFUL").return_value == 1
    assert sent.enqueued_at <= sent.started_at == sent.last_attempted_at <= sent.finished_at
    assert email_users.get_result(sent.id) == sent
    assert task_backends["default"].get_result(sent.id) == sent
    assert async_to_sync(email_users.aget_result)(sent.id) == sent

    reaches(context, "SUCCESSFUL")
    assert context.return_value == [1, context.id, "RUNNING", context.worker_ids, 0]
    assert reaches(awaited, "SUCCESSFUL").return_value == [awaited.enqueued_at.isoformat(), 10]

    [error] = reaches(doubled, "FAILED").errors
    assert (error.exception_class, doubled.attempts) == (TypeError, 1)
    assert error.traceback.startswith("Traceback (most recent call last):")
    assert "unhashable type: 'list'" in error.traceback
    with pytest.raises(ValueError, match="Task failed"):
        _ = doubled.return_value

    with pytest.raises(ValueError, match="Task has not finished yet"):
        _ = reaches(held, "RUNNING").return_value
    record("go")
    until(lambda: async_to_sync(held.arefresh)() or held.is_finished)
    assert held.return_value == 42

    with transaction.atomic():
        direct = count_things.enqueue(name="thing")
        Counter.objects.create(name="thing")
        transaction.on_commit(partial(identity.enqueue, value=7))
    assert reaches(direct, "SUCCESSFUL").return_value == 1
    until(lambda: happened("ran", value=7))
    assert reaches(later, "SUCCESSFUL").started_at >= later.task.run_after


def test_every_way_to_fail_is_an_error_and_one_signal(site):
    site.worker(TASKS=TASKS, env={"LISTEN": "1"})
    crashed = reaches(crash.enqueue(), "FAILED")
    raised, awaited = double_dictionary.enqueue([]), afail.enqueue()
    timed_out, cancelled = hold.using(backend="hasty").enqueue(), hold.enqueue()
    Job.objects.get(pk=reaches(cancelled, "RUNNING").id).cancel()

    for result, kind, seen in [
        (crashed, WorkerDied, None),
        (raised, TypeError, "TypeError"),
        (awaited, KeyError, "KeyError"),
        (timed_out, TimeoutError, None),
        (cancelled, JobCancelled, None),
    ]:
        [error] = reaches(result, "FAILED").errors
        assert (error.exception_class, result.attempts) == (kind, 1)
        assert kind.__name__ in error.traceback
        assert result.finished_at >= result.started_at
        assert until(partial(finishes, result)) == [("FAILED", seen)]


def test_the_console_does_not_take_djangos_lines_for_the_tasks_own(site):
    process = site.worker(TASKS=TASKS, DEBUG=False)
    reaches(identity.enqueue(), "SUCCESSFUL")
    reaches(double_dictionary.enqueue([]), "FAILED")
    process.stop()
    assert process.output.count("Traceback") == 1
    assert "Task id=" not in process.output


def test_the_three_signals_tell_of_a_success(listening):
    for result in identity.enqueue(), aintrospect.enqueue():
        drain()
        events = [happened(f"task_{x}", id=result.id) for x in ("enqueued", "started", "finished")]
        assert [event.status for [event] in events] == ["READY", "RUNNING", "SUCCESSFUL"]
        assert {event.sender for [event] in events} == {"MoulBackend"}


def test_djangos_log_lines_are_written_once_a_handler_wants_them(caplog):
    caplog.set_level(logging.INFO, signals.logger.name)
    ran(identity.enqueue())
    lines = [record for record in caplog.records if record.name == signals.logger.name]
    assert [line.getMessage().rpartition("=")[2] for line in lines] == ["RUNNING", "SUCCESSFUL"]


def test_a_first_attempt_costs_no_more_queries_than_a_plain_job(listening):
    def queries(enqueue):
        enqueue()
        with CaptureQueriesContext(connection) as captured:
            drain()
        return len(captured)

    overdue = introspect.using(run_after=timezone.now() - timedelta(hours=1), priority=5)
    assert queries(introspect.enqueue) == queries(overdue.enqueue) == queries(echo.enqueue)


def test_higher_priorities_run_first():
    for priority in (0, -100, 100, 1):
        identity.using(priority=priority).enqueue(priority)
    drain()
    assert [event.value for event in happened("ran")] == [100, 1, 0, -100]


def test_a_result_gives_back_the_call_and_the_task_as_sent():
    variant = introspect.using(
        priority=-3, queue_name="any.name", backend="patient", run_after=timezone.now()
    )
    result = introspect.get_result(variant.enqueue((1, b"x"), args=None).id)
    assert (result.task, result.backend) == (variant, "patient")
    assert (result.args, result.kwargs) == ([[1, "x"]], {"args": None})
    job = Job.objects.get()
    assert (job.worker, job.queue, job.priority) == (introspect.module_path, "any.name", 3)


def test_annotations_do_not_bind_a_task():
    assert ran(identity.enqueue("text")).return_value == "text"


def test_a_rolled_back_task_does_not_exist():
    with transaction.atomic():
        result = identity.enqueue()
        transaction.set_rollback(True)
    with pytest.raises(TaskResultDoesNotExist):
        result.refresh()


def test_only_a_tasks_job_has_a_result():
    for job_id in (echo.enqueue().id, "nothing", "a\0b", "", None, 5):
        with pytest.raises(TaskResultDoesNotExist):
            task_backends["default"].get_result(job_id)
    with pytest.raises(base.TaskResultMismatch):
        hold.get_result(identity.enqueue().id)


@pytest.mark.parametrize("kind", ["date", "nan", "huge"])
def test_a_return_value_that_cannot_be_stored_fails_the_task(kind):
    assert issubclass(ran(unstorable.enqueue(kind)).errors[0].exception_class, TypeError)
    assert Job.objects.get().state == "discarded"


def test_one_attempt_whatever_the_projects_default_and_a_manual_retry_counts_on(settings):
    settings.MOUL = {"DEFAULTS": {"max_attempts": 5}}
    result = second_time_lucky.using(run_after=timezone.now() - timedelta(seconds=1)).enqueue()
    assert ran(result).status == "FAILED"
    Job.objects.retry()
    assert ran(result).return_value == [2, ["builtins.ValueError"]]
    assert result.attempts == 2


def test_a_task_is_ready_between_attempts_and_finishes_once(listening):
    result = ran(second_time_lucky.using(backend="patient").enqueue())
    assert (result.status, result.attempts, result.finished_at) == ("READY", 1, None)
    Job.objects.get().retry()
    assert ran(result).started_at < result.last_attempted_at
    assert finishes(result) == [("SUCCESSFUL", None)]


def flaky():
    raise ValueError


@pytest.mark.skipif(django.VERSION[:2] == (6, 0), reason="Django 6.0's @task takes no options.")
def test_a_tasks_own_options_win_over_the_backends():
    own = task(max_attempts=3, backoff=lambda attempt: 0, tags=["x"], backend="patient")(flaky)
    result = ran(own.enqueue())
    assert (result.status, result.attempts, Job.objects.get().tags) == ("FAILED", 3, ["x"])


def test_a_task_enqueued_by_name_has_a_result_too():
    job = enqueue(introspect.module_path, {"args": [1]}, meta={"task": {"backend": "", "at": 1e99}})
    assert ran(introspect.get_result(job.id)).return_value[:2] == [1, job.id]


def test_looking_up_a_strangers_name_adopts_no_task(monkeypatch):
    monkeypatch.delitem(registry.workers, foreign.module_path, raising=False)
    with pytest.raises(UnknownWorker):
        registry.get(foreign.module_path)
    assert registry.find(foreign.module_path).task is foreign


def test_mistakes_are_refused_by_name(settings):
    with pytest.raises(InvalidTask, match="queue_name must be"):
        identity.using(queue_name="two words")
    settings.TASKS = {"default": {"BACKEND": MOUL, "QUEUES": ["default"]}}
    with pytest.raises(InvalidTask, match="'emails' is not valid"):
        email_users.enqueue([], "", "")
    settings.TASKS = {"default": {"BACKEND": MOUL, "OPTIONS": {"MAX_ATTEMPTS": 2}}}
    with pytest.raises(ImproperlyConfigured, match="Did you mean 'max_attempts'"):
        identity.enqueue()


def test_times_are_naive_without_time_zone_support(settings):
    settings.USE_TZ = False
    moment = datetime.now() - timedelta(seconds=1)
    result = ran(aintrospect.using(run_after=moment).enqueue())
    assert moment < result.enqueued_at <= result.started_at <= result.finished_at
    assert aintrospect.get_result(result.id).task.run_after == moment


def test_an_exit_is_signalled_with_its_exception(listening):
    assert finishes(ran(leave.enqueue())) == [("FAILED", "SystemExit")]


def test_a_run_after_at_the_epoch_comes_back():
    epoch = datetime.fromtimestamp(0, UTC)
    result = identity.using(run_after=epoch).enqueue()
    assert identity.get_result(result.id).task.run_after == epoch


def test_the_workers_setting_stands_between_a_task_and_its_using(settings):
    options = {"queue": "search", "priority": 9, "max_attempts": 3, "unique": True}
    settings.MOUL = {"WORKERS": {"tests.test_backend.iden*": options}}
    result = identity.enqueue(1)
    assert identity.enqueue(1).id == result.id
    assert Job.objects.values_list("queue", "priority", "max_attempts").get() == ("search", 9, 3)
    assert Job.objects.get(pk=identity.using(queue_name="now").enqueue(1).id).queue == "now"
    assert ran(result).return_value == 1


def test_two_tasks_cannot_share_a_path():
    with pytest.raises(DuplicateWorker, match="identity"):
        task(wraps(identity.func)(lambda: None))


@pytest.mark.skipif(django.VERSION < (6, 0), reason="There the backport is the only framework.")
def test_code_written_for_the_backport_works_on_django_6():
    """Wagtail is such code."""
    backport = pytest.importorskip("django_tasks")
    theirs = import_module("django_tasks.signals")
    heard = []

    def hear(task_result, **kwargs):
        heard.append(task_result.status)

    for signal in theirs.task_enqueued, theirs.task_started, theirs.task_finished:
        signal.connect(hear)
    result = ran(backport.task()(plain).enqueue())
    assert heard == ["READY", "RUNNING", "SUCCESSFUL"]
    assert result.status == backport.TaskResultStatus.SUCCESSFUL
    for error in backport.exceptions.TaskResultDoesNotExist, TaskResultDoesNotExist:
        with pytest.raises(error):
            backport.default_task_backend.get_result("nothing")
    with pytest.raises(backport.exceptions.InvalidTaskError):
        backport.task(queue_name="two words")(plain)


def plain(): ...


@pytest.mark.skipif(django.VERSION >= (6, 0), reason="Django 6 needs no backport.")
def test_an_old_backport_is_refused_with_advice_that_can_be_followed(monkeypatch):
    monkeypatch.setattr("django_tasks.__version__", "0.7.0")
    with pytest.raises(ImportError, match=r"0\.7\.0 is installed.*Wagtail 7\.3"):
        run_path(framework.__file__)
