"""Apps that act on every model or every query, and so meet our tables."""

import pytest
from django.conf import settings
from django.core.management import call_command
from django.db import connection

from django_moul import current_job, enqueue_many, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests.app.workers import echo
from tests.internals import prune

CACHED = {"INSTALLED_APPS": ["cachalot", "django_moul"], "ROOT_URLCONF": None, "MIDDLEWARE": []}
ADVICE = "CACHALOT_UNCACHABLE_APPS = ['django_moul']"


def test_check_names_the_setting_that_keeps_cachalot_from_our_tables(site):
    refused = site.python("-m", "django", "check", **CACHED)
    accepted = site.python(
        "-m",
        "django",
        "check",
        "--database=default",
        CACHALOT_UNCACHABLE_APPS=["django_moul"],
        **CACHED,
    )
    assert refused.wait(60) == 1
    assert ADVICE in refused.output
    assert accepted.wait(60) == 0, accepted.output


def work_under_a_cache_that_is_not_an_installed_app():
    from cachalot.settings import cachalot_settings

    cachalot_settings.load()
    call_command("moul_worker", "--burst")


def test_a_worker_finds_a_cache_that_it_does_not_know_by_name(site):
    process = site.call(work_under_a_cache_that_is_not_an_installed_app)
    assert process.wait(60) == 1
    assert "django_moul.E010" in process.output
    assert "moul_job" in process.output


@worker
def parent():
    return len(current_job().run_many("all", [echo.prepare(n) for n in range(3)]))


def work_in_a_history_context():
    import pghistory

    with pghistory.context(user=1):
        ids = enqueue_many(echo.prepare(n) for n in range(250))
        last = parent.using(after=ids[:2]).enqueue()
        Job.objects.filter(pk__in=ids[2:]).cancel()
        drain()
        assert last.get_result(0) == 3


@pytest.mark.on("postgresql")
def test_jobs_are_enqueued_and_run_in_a_pghistory_context(site):
    apps = [*settings.INSTALLED_APPS, "pghistory", "pgtrigger"]
    process = site.call(work_in_a_history_context, INSTALLED_APPS=apps)
    assert process.wait(60) == 0, process.output
    assert Job.objects.filter(state="completed").count() == 6


def delete_under_an_audit_log():
    from auditlog.models import LogEntry

    with connection.schema_editor() as editor:
        editor.create_model(LogEntry)
    try:
        deleted, _ = parent.enqueue(), parent.enqueue()
        drain()
        deleted.delete()
        assert sum(prune(lambda worker: 0)) == 7
        assert [entry.object_pk for entry in LogEntry.objects.all()] == [deleted.id]
    finally:
        with connection.schema_editor() as editor:
            editor.delete_model(LogEntry)


def test_an_audit_log_of_all_models_hears_only_of_a_job_that_someone_deletes(site):
    apps = ["auditlog", *settings.INSTALLED_APPS]
    process = site.call(
        delete_under_an_audit_log, INSTALLED_APPS=apps, AUDITLOG_INCLUDE_ALL_MODELS=True
    )
    assert process.wait(60) == 0, process.output
