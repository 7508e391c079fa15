"""However an atomic job ends on SQLite, its writes happen once or not at all."""

import os

import pytest
from django.contrib.auth.models import Permission
from django.db import connection, transaction

from django_moul import current_job, enqueue_many, worker
from django_moul.models import Job
from tests.app.models import Counter
from tests.app.workers import echo
from tests.engine.support import exceptions
from tests.events import happened, record, until

pytestmark = pytest.mark.on("sqlite")


@worker(atomic=True, max_attempts=3, backoff=lambda attempt: 0)
def write(number: int, then: str = ""):
    job = current_job()
    Counter.objects.create(name=str(number))  # A second row of this name would be refused.
    with connection.cursor() as cursor:
        assert not cursor.execute("SELECT * FROM sqlite_temp_master").fetchall()
        assert not connection.execute_wrappers
        match then:
            case "fail":
                transaction.on_commit(lambda: record("hook"))
                raise ValueError
            case "break a deferred constraint":
                Permission.objects.create(content_type_id=10**6)
            case "roll everything back":
                cursor.execute("ROLLBACK")
            case "leave a transaction open":
                transaction.atomic().__enter__()
            case "make a temporary table":
                cursor.execute("CREATE TEMP TABLE mine (a)")
            case "wrap queries":
                connection.execute_wrappers.append(lambda run, *given: run(*given))
            case "use a hook":
                transaction.on_commit(lambda: record("hook", is_open=connection.in_atomic_block))
            case "enqueue":
                echo.enqueue(number)
            case "be cancelled" if not happened("cancelled"):  # The cancel is undone with it.
                record("cancelled")
                Job.objects.get(pk=job.id).cancel()
            case "crash" if job.attempt == 1:
                os._exit(1)


def run_among_plain_jobs(site, deeds, plain=3):
    """Return the jobs that did these things, once all have finished."""
    thens = [then for deed in deeds for then in [""] * plain + [deed]] + [""] * plain
    last_chance = write.using(max_attempts=1)
    enqueue_many(
        (last_chance if then == "have one attempt" else write).prepare(number, then)
        for number, then in enumerate(thens)
    )
    site.worker("--concurrency=2")
    until(lambda: not Job.objects.exclude(state__in=["completed", "discarded"]).exists(), 20)
    jobs = Job.objects.filter(worker=write.name)
    completed = {str(job.args["number"]) for job in jobs if job.state == "completed"}
    assert set(Counter.objects.values_list("name", flat=True)) == completed
    assert {job.state for job in jobs if not job.args["then"]} == {"completed"}
    return {job.args["then"]: job for job in jobs}


def test_no_atomic_jobs_ending_harms_another(site):
    harmless = ["make a temporary table", "wrap queries", "use a hook", "enqueue"]
    failures = {
        "fail": "ValueError",
        "break a deferred constraint": "IntegrityError",
        "roll everything back": "TransactionManagementError",
        "leave a transaction open": "TransactionManagementError",
    }
    others = ["be cancelled", "have one attempt"]
    jobs = run_among_plain_jobs(site, [*harmless, *failures, *others])
    assert not Job.objects.filter(args__then="").exclude(attempt=1).exists()
    for deed in harmless:
        assert (jobs[deed].state, jobs[deed].attempt) == ("completed", 1)
    for deed, exception in failures.items():
        assert exceptions(jobs[deed]) == [exception] * 3
    assert jobs["have one attempt"].state == "completed"
    assert [(hook.job, hook.is_open) for hook in happened("hook")] == [
        (jobs["use a hook"].id, False)
    ]
    assert len(happened("ran")) == 1


@pytest.mark.slow
def test_a_crash_loses_the_commit_and_every_job_still_happens_once(site):
    assert run_among_plain_jobs(site, ["crash"])["crash"].state == "completed"
