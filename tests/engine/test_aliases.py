"""Jobs in a database of their own, or behind a router."""

from contextlib import suppress

import pytest
from django.core.mail import EmailMessage
from django.db import OperationalError, connections, transaction

from django_moul import emit, enqueue_many, worker
from django_moul.mail import EmailBackend
from django_moul.models import Event, Job, Schedule
from tests.app.models import Counter
from tests.app.workers import ahold, echo, fail
from tests.events import happened, reaches, until


class Router:
    """Reads go to a replica that has not even caught up with the tables."""

    def db_for_read(self, model, **hints):
        return "replica" if model._meta.app_label == "django_moul" else None

    def db_for_write(self, model, **hints):
        return "jobs" if model._meta.app_label == "django_moul" else None


@worker
def read(name: str):
    return Counter.objects.get(name=name).value


def live_a_whole_life():
    with connections["default"].schema_editor() as editor:
        editor.create_model(Counter)
    with suppress(ZeroDivisionError), transaction.atomic():
        echo.enqueue("rolled back")
        raise ZeroDivisionError
    with transaction.atomic():
        Counter.objects.create(name="a", value=7)
        job, (other,) = read.enqueue("a"), enqueue_many([read.prepare("a")])
        with suppress(ZeroDivisionError), transaction.atomic():
            echo.enqueue("rolled back")
            raise ZeroDivisionError
        assert not Job.objects.exists()
    assert job.get_result(30) == Job.objects.get(pk=other).get_result(30) == 7

    with transaction.atomic():
        with suppress(ZeroDivisionError), transaction.atomic():
            emit("rolled back", id="once")
            raise ZeroDivisionError
        assert [emit("kept", id="once"), emit("kept", id="once")] == [True, False]
        assert not Event.objects.exists()
    assert Event.objects.get().name == "kept"

    dead, held = fail.using(max_attempts=1).enqueue(), ahold.enqueue()
    assert reaches(dead, "discarded").retry()
    until(lambda: len(happened("failing")) == 2 and happened("holding"))
    held.cancel()
    reaches(held, "discarded").delete()
    assert not happened("ran")


@pytest.mark.parametrize(
    "settings_",
    [{"DATABASE_ROUTERS": [f"{__name__}.Router"]}, {"MOUL": {"DATABASE": "jobs"}}],
    ids=["router", "setting"],
)
def test_the_whole_life_cycle_uses_the_jobs_alias_and_follows_the_sites_transaction(
    site, tmp_path, settings_
):
    databases = {
        alias: {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / alias)}
        for alias in ("default", "replica")
    }
    databases["jobs"] = site.database
    process = site.worker(DATABASES=databases, **settings_)
    assert site.call(live_a_whole_life, DATABASES=databases, **settings_).wait(60) == 0
    assert process.stop() == 0
    assert "no such table" not in process.output
    assert Job.objects.filter(state="completed", attempt=1).count() == 2


def write_after_hooks_that_raise():
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        transaction.on_commit(lambda: 1 / 0)
        echo.using(id="kept").enqueue(1)
        emit("kept")
        echo.schedule("kept", every=3600, args={"value": 1})
        EmailBackend().send_messages([EmailMessage(to=["ann@example.com"])])
    assert Job.objects.get(id="kept")
    assert Job.objects.get(worker="django_moul.mail.send")
    assert (Event.objects.get().name, Schedule.objects.get().name) == ("kept", "kept")

    # One of our own writes fails, and the caller hears of it once the others are done.
    with pytest.raises(OperationalError, match="unreachable"), transaction.atomic():
        echo.using(id="before").enqueue(1)
        emit("lost")
        echo.using(id="after").enqueue(1)
        connections["jobs"].execute_wrappers.append(refuse_events)
    assert Job.objects.filter(id__in=["before", "after"]).count() == 2


def refuse_events(execute, sql, params, many, context):
    if "lost" in (params or ()):
        raise OperationalError("The table is unreachable.")
    return execute(sql, params, many, context)


def test_a_commit_hook_that_raises_loses_no_job_event_schedule_or_mail(site, tmp_path):
    default = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "default")}
    databases = {"default": default, "jobs": site.database}
    given = {"DATABASES": databases, "MOUL": {"DATABASE": "jobs"}}
    assert site.call(write_after_hooks_that_raise, **given).wait(60) == 0
