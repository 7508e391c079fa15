"""`atomic=True` jobs whose writes and completion are in two databases."""

from contextlib import suppress

import pytest
from django.db import IntegrityError, connections, transaction

from django_moul import Snooze, current_job, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests.app.models import Counter
from tests.app.workers import echo
from tests.events import happened, record


@worker(atomic=True, max_attempts=3, backoff=lambda attempt: 0)
def write(then: str):
    job = current_job()
    Counter.objects.create(name=f"{then} {job.attempt}")
    echo.enqueue(then)
    transaction.on_commit(lambda: record("hook", state=Job.objects.get(pk=job.id).state))
    if then == "fail":
        raise ValueError
    if then == "snooze":
        raise Snooze(60)
    if then == "lose the claim":
        Job.objects.filter(pk=job.id).update(claim=1)
    if then == "swallow an error":
        with suppress(IntegrityError):
            Counter.objects.create(name=f"{then} {job.attempt}")
    if then == "fail in a hook":
        transaction.on_commit(lambda: 1 / 0)


def end_in_each_way():
    if Counter._meta.db_table not in connections["default"].introspection.table_names():
        with connections["default"].schema_editor() as editor:
            editor.create_model(Counter)
    for then in ("fail", "snooze", "swallow an error", "complete", "fail in a hook"):
        write.enqueue(then)
    write.using(max_attempts=1).enqueue("lose the claim")
    drain(raise_errors=False)
    record("written", names=sorted(Counter.objects.values_list("name", flat=True)))


def test_with_a_separate_alias_only_a_job_that_completes_leaves_writes_in_default(site, tmp_path):
    own = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "site")}
    check_each_ending(site, default=own)


@pytest.mark.on("sqlite")
def test_an_atomic_job_can_write_through_another_alias_for_the_jobs_own_file(site):
    check_each_ending(site, default=site.database | {"OPTIONS": {"timeout": 1}})


def check_each_ending(site, default):
    databases = {"default": default, "jobs": site.database}
    assert site.call(end_in_each_way, DATABASES=databases, MOUL={"DATABASE": "jobs"}).wait(30) == 0
    assert happened("written")[0].names == ["complete 1", "fail in a hook 1"]
    assert sorted(event.value for event in happened("ran")) == ["complete", "fail in a hook"]
    assert [event.state for event in happened("hook")] == ["completed"] * 2
    assert {job.args["then"]: job.state for job in Job.objects.filter(worker=write.name)} == {
        "fail": "discarded",
        "snooze": "scheduled",
        "swallow an error": "discarded",
        "lose the claim": "discarded",
        "complete": "completed",
        "fail in a hook": "completed",
    }
