"""What Celery's own tests cannot see: jobs, transactions, the admin and our refusals."""

import asyncio
import json
import math
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError, NotRegistered, TaskRevokedError, TimeLimitExceeded
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError, connection, transaction
from django.urls import reverse
from kombu.common import Broadcast
from kombu.serialization import register

from django_moul import Limit, NoResult
from django_moul.models import CeleryValue, Job
from django_moul.testing import drain
from tests.admin.pages import DEAD_LETTERS, form_with, words
from tests.celery import project
from tests.celery.project import add, app, echo, errback
from tests.events import happened, record

pytestmark = pytest.mark.django_db


def job_of(result):
    return Job.objects.get(pk=result.id)


def test_a_task_is_a_job_of_its_own_name_with_its_arguments_by_name():
    result = add.apply_async([2], {"y": 3}, queue="app:sums", priority=4, countdown=60)
    job = job_of(result)
    assert (job.worker, job.queue, job.priority, job.state) == (
        add.name,
        "app:sums",
        4,
        "scheduled",
    )
    assert (job.args["x"], job.args["y"]) == (2, 3)
    assert drain(advance=61) == 1
    assert result.get() == 5


@pytest.mark.parametrize(
    "options", [{}, {"serializer": "pickle"}, {"compression": "zlib"}], ids=str
)
@pytest.mark.parametrize(
    "value",
    [datetime(2030, 1, 1, tzinfo=UTC), Decimal("9.90"), "a\0b", math.inf, 2**70, {"b": [], "a": 1}],
    ids=repr,
)
def test_arguments_arrive_as_celery_carries_them(value, options):
    result = echo.apply_async([value], **options)
    drain()
    assert repr(result.get()).replace("zoneinfo.ZoneInfo(key='UTC')", repr(UTC)) == repr(value)


def test_a_later_task_may_take_what_only_celery_can_carry():
    result = chain(add.s(1), echo.si([b"bytes", Decimal(1)])).delay()
    drain()
    assert result.get() == [b"bytes", Decimal(1)]


def test_content_that_the_app_does_not_accept_fails_the_task(monkeypatch):
    result = echo.apply_async([1], serializer="pickle")
    monkeypatch.setitem(app.conf.changes, "accept_content", ["json"])
    drain(raise_errors=False)
    assert "Refusing to deserialize" in str(result.result)
    assert not happened("echo")


def test_a_task_that_no_node_has_fails_in_the_end():
    result = app.send_task("elsewhere.task", [1])
    drain(raise_errors=False)
    job_of(result).cancel()
    drain()
    assert isinstance(result.result, NotRegistered)


def test_retries_stay_one_job_and_take_their_new_arguments():
    result = project.count_up.delay(0, 2)
    drain()
    assert (result.state, job_of(result).state) == ("RETRY", "retryable")
    drain(advance=200)
    assert result.get() == [2, 2]
    job = Job.objects.get()
    assert (job.args["number"], job.meta["retries"]) == (2, 2)
    assert [error["message"] for error in job.errors] == ["down", "down"]


def test_a_task_is_routed_retried_automatically_and_reports_its_state():
    result = project.connect.delay()
    assert drain(queues="app:network", advance=60) == 2
    assert (result.get(), Job.objects.count()) == ({"done": 1}, 1)


def test_an_outage_before_a_task_begins_does_not_fail_it():
    def fail_once(execute, sql, *others):
        if "moul_celery_value" in sql and not happened("outage"):
            record("outage")
            raise OperationalError("The server has gone away.")
        return execute(sql, *others)

    result = add.delay(1)
    with connection.execute_wrapper(fail_once):
        assert drain(advance=2) == 2
    assert result.get() == 2


def test_a_task_that_is_lost_after_its_success_calls_no_errback():
    result = chain(project.succeed_and_exit.s().on_error(errback.s()), echo.s()).delay()
    drain(raise_errors=False)
    assert (result.get(), happened("errback")) == (1, [])


def test_a_task_that_is_delivered_twice_starts_its_chord_once():
    result = chain(project.succeed_twice.s(), chord([add.s(1), add.s(2)], echo.s())).delay()
    drain(raise_errors=False)
    assert (len(happened("exiting")), len(happened("echo"))) == (2, 1)
    assert result.get() == [2, 3]


def test_an_error_is_not_retried_and_calls_its_errback_once():
    result = project.count_up.apply_async([0, 9], link_error=errback.s())
    assert drain(advance=timedelta(days=1)) == 3
    assert isinstance(result.result, OSError)
    assert job_of(result).state == "discarded"
    assert [event.error for event in happened("errback")] == ["OSError"]


def test_a_rejected_task_is_delivered_again():
    result = project.reject_once.delay()
    drain()
    assert (result.get(), Job.objects.count()) == ("redelivered", 1)


@pytest.mark.parametrize("task_id", ["mine", "not a job's id: " + "é" * 300])
def test_any_id_can_be_used_again(task_id):
    for value in 1, 2:
        echo.apply_async([value], task_id=task_id)
    drain()
    assert len(happened("echo")) == 2
    assert app.AsyncResult(task_id).get() == 1  # Celery keeps the first success.


def test_replacing_makes_a_new_job_under_the_same_result():
    result = project.hand_over.delay()
    assert drain() == 2
    assert result.get() == 3


def test_a_base_class_sees_the_request_and_its_hooks_run():
    result = project.hooked.delay()
    drain()
    assert result.get() == [result.id, result.id]
    assert happened("on_success")


def test_a_rollback_takes_a_task_away_and_waiting_for_one_is_refused():
    with pytest.raises(NoResult, match="Commit first"), transaction.atomic():
        add.delay(1).get()
    with pytest.raises(NoResult), transaction.atomic():
        group(add.s(1), add.s(2)).delay().get()
    assert not Job.objects.exists()


@pytest.mark.django_db(transaction=True)
def test_async_code_calls_celery_as_it_is():
    async def view():
        result = add.delay(1)
        return result.id, result.state

    task_id, state = asyncio.run(view())
    assert (Job.objects.get().id, state) == (task_id, "PENDING")


def test_time_limits():
    soft = project.tidy_up.delay()
    hard = project.overrun.apply_async(link_error=errback.s())
    drain(raise_errors=False)
    assert soft.get() == "tidied"
    assert isinstance(hard.result, TimeLimitExceeded)
    assert [event.error for event in happened("errback")] == ["TimeLimitExceeded"]


@pytest.mark.parametrize("how", ["revoke", "cancel", "expire"])
def test_a_task_that_never_runs_reaches_its_result_its_errback_and_its_chain(how):
    expires = datetime(2000, 1, 1, tzinfo=UTC) if how == "expire" else None
    last = chain(echo.s(1).set(expires=expires).on_error(errback.s()), echo.s()).delay()
    if how != "expire":
        last.parent.revoke() if how == "revoke" else job_of(last.parent).cancel()
    drain()
    assert isinstance(last.parent.result, TaskRevokedError)
    assert last.state == "REVOKED"
    assert [event.error for event in happened("errback")] == ["TaskRevokedError"]
    assert len(happened("signal", which="task_revoked")) == 1
    assert not happened("echo")

    job_of(last.parent).retry()
    drain()
    assert app.AsyncResult(last.id).get() == 1


def test_a_task_can_be_revoked_before_it_is_sent():
    last = chain(add.s(1), echo.s()).delay()
    app.control.revoke(last.id)
    drain()
    assert (last.state, happened("echo")) == ("REVOKED", [])


def test_a_chord_needs_no_job_but_its_own_and_leaves_nothing_for_ever():
    header = [add.s(1), group(add.s(2), add.s(3)) | echo.s(), add.s(4)]
    result = chord(header, echo.s()).delay()
    assert drain() == 6
    assert result.get() == [2, [3, 4], 5]
    CeleryValue.prune(datetime.now(UTC) + timedelta(days=2))
    assert not CeleryValue.objects.exists()


def test_a_part_that_is_retried_late_does_not_finish_its_chord_again():
    result = chord([add.s(1), project.fail_until.s("mend")], echo.s().on_error(errback.s())).delay()
    drain()
    record("mend")
    assert Job.objects.retry() == 1
    drain()
    assert isinstance(result.result, ChordError)
    assert (len(happened("errback")), happened("echo")) == (1, [])


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("told", [project.clumsy_errback, project.exiting_errback])
def test_a_chord_fails_whatever_its_errback_does(told):
    result = chord([project.fail_until.s("never"), add.s(1)], echo.s().on_error(told.s())).delay()
    drain(raise_errors=False)
    assert isinstance(result.result, ChordError)
    assert [event.error for event in happened("errback")] == ["ChordError"]


def test_revoking_the_whole_of_a_chain_fails_its_chord():
    links = [add.s(1).set(task_id="first"), add.s().set(task_id="second")]
    result = chord([chain(links), add.s(1)], echo.s()).delay()
    app.control.revoke(["first", "second"])
    drain()
    assert isinstance(result.result, ChordError)


def test_a_rate_limit_spaces_tasks_evenly():
    for _ in range(3):
        project.digest.delay()
    assert (drain(), drain(advance=5), drain(advance=8)) == (1, 0, 2)


def test_the_settings_can_give_a_task_a_limit_and_a_fair_key(settings):
    options = {"fair": "{x}-{y}", "limit": Limit(rate="1/h", key="{x}")}
    settings.MOUL = settings.MOUL | {"WORKERS": {add.name: options}}
    results = [add.delay(7), add.apply_async([7, 2], serializer="pickle"), add.delay(8)]
    assert [job_of(result).fair for result in results] == ["7-1", "7-2", "8-1"]
    assert drain() == 2


@pytest.mark.parametrize(
    "option", [{"secret": ["x"]}, {"queue": "sums"}, {"atomic": True}], ids=str
)
def test_an_option_that_would_not_hold_is_refused_each_time(settings, option):
    settings.MOUL = settings.MOUL | {"WORKERS": {"elsewhere.*": option}}
    for _ in range(2):
        with pytest.raises(ImproperlyConfigured, match=f"cannot set its {min(option)}"):
            app.send_task("elsewhere.task")


def test_what_a_serializer_hides_is_not_stored_in_the_open(monkeypatch):
    register(
        "reversed",
        lambda body: json.dumps(body)[::-1],
        lambda text: json.loads(text[::-1]),
        "text/reversed",
    )
    monkeypatch.setitem(app.conf.changes, "accept_content", ["json", "reversed"])
    result = echo.apply_async(["diagnosis"], serializer="reversed")
    assert list(job_of(result).args) == ["celery_signature"]
    drain()
    assert result.get() == "diagnosis"


def test_a_queue_has_a_length_and_purging_leaves_other_jobs():
    from tests.app.workers import echo as native

    native.using(queue="celery", meta={"task_id": 17}).enqueue()
    add.delay(1)
    with app.connection_for_write() as connection:
        channel = connection.default_channel
        assert channel.queue_declare("celery", passive=True).message_count == 1
        assert channel.client.llen("celery") == 1
    assert app.control.purge() == 1
    assert Job.objects.get().worker == native.name


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: add.apply_async([1], queue=Broadcast("all")), "broadcast"),
        (lambda: add.apply_async([1], exchange="logs", routing_key="a.b"), "'logs'"),
        (lambda: app.control.terminate("id", signal="SIGUSR1"), "SIGUSR1"),
        (lambda: app.control.pool_grow(), "pool_grow"),
        (lambda: app.amqp.TaskConsumer(app.connection()).consume(), "moul_worker"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(call, named):
    with pytest.raises(ImproperlyConfigured, match=named):
        call()
    assert not Job.objects.exists()


def page_of(admin_client, result):
    return admin_client.get(reverse("admin:django_moul_job_change", args=[result.id]))


def test_the_admin_shows_arguments_without_secrets_and_retries(admin_client):
    failed = chain(
        project.log_in.s("ann", "hunter22"), project.log_in.si("bo", "swordfish")
    ).delay()
    retried = project.count_up.delay(0, 2)
    drain(advance=61)
    page = page_of(admin_client, failed.parent)
    assert "ann cannot log in with ********" in words(page)
    assert b"hunter22" not in page.content
    assert job_of(failed.parent).args["celery_signature"][:40].encode() not in page.content
    assert words(page_of(admin_client, retried)).count("OSError") >= 2


def test_the_admin_retries_a_dead_letter(admin_client):
    result = chain(project.fail_until.s("mend"), echo.s()).delay()
    drain()
    assert "ValueError: not yet" in words(admin_client.get(DEAD_LETTERS))
    record("mend")
    admin_client.post(DEAD_LETTERS, form_with(admin_client.get(DEAD_LETTERS), "Retry these"))
    drain()
    assert app.AsyncResult(result.id).get() == "mended"
