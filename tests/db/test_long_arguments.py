"""Long arguments behave as short ones do, though SQLite stores them in a table of their own."""

import pytest
from django.core import serializers
from django.db import connection
from django.db.migrations.loader import MigrationLoader
from django.db.models import F

from django_moul import Debounce, DuplicateJob, enqueue_many, worker
from django_moul.models import Job, LongArguments
from django_moul.testing import drain
from tests.internals import Cycle, database, prune

TEXT = "é" * 50_000


@worker
def measure(number: int, text: str = TEXT):
    return number + len(text)


def test_they_are_read_searched_and_run_like_any_others(db):
    first = measure.enqueue(1, TEXT)
    enqueue_many([measure.prepare(2, "short"), measure.prepare(3, TEXT)])
    jobs = Job.objects.order_by("sequence")
    assert first.args == jobs[0].args == {"number": 1, "text": TEXT}
    assert jobs.only("id")[2].args["text"] == TEXT
    assert list(jobs.values_list("args__number", flat=True)) == [1, 2, 3]
    assert jobs.get(args__number=1) == jobs.get(args=first.args) == first
    assert jobs.filter(pk__in=jobs.filter(args__text=TEXT).values("pk")).count() == 2
    assert jobs.filter(args__number=3).update(args=F("args"), priority=1) == 1
    assert TEXT in serializers.serialize("json", [jobs[0]], ensure_ascii=False)
    assert drain() == 3
    assert [job.result for job in jobs.all()] == [50_001, 7, 50_003]


def test_a_data_migration_can_find_and_rewrite_them(db):
    job = measure.enqueue(1, TEXT)
    loader = MigrationLoader(connection)
    historical = loader.project_state().apps.get_model("django_moul", "Job")
    found = historical.objects.get(args__number=1)
    found.args["number"] = 2
    found.save()
    drain()
    assert job.get_result() == 50_002

    # A migration may also run before the other table exists.
    released = loader.project_state(("django_moul", "0001_initial")).apps
    query = released.get_model("django_moul", "Job").objects.all().query
    assert LongArguments._meta.db_table not in str(query)


def test_a_refused_job_does_not_replace_the_arguments_of_the_one_with_its_id(db):
    job = measure.using(id="same").enqueue(1, TEXT)
    with pytest.raises(DuplicateJob):
        measure.using(id="same").enqueue(2, TEXT)
    assert Job.objects.get().args == job.args


def test_a_row_that_holds_them_itself_still_runs(db):
    """As the last release wrote it."""
    job = measure.enqueue(1, "short")
    Job.objects.update(args={"number": 2, "text": TEXT})
    drain()
    assert job.get_result() == 50_002


@pytest.mark.on("sqlite")
def test_they_leave_the_jobs_row_and_no_copy_outlives_a_delete_or_an_overwrite(db):
    deleted, erased, kept = (measure.enqueue(number, TEXT) for number in range(3))
    with connection.cursor() as cursor:
        assert cursor.execute("SELECT MAX(LENGTH(args)) FROM moul_job").fetchone()[0] < 100
    deleted.delete()
    assert LongArguments.objects.count() == 2
    erased.args = {"number": 0}
    erased.save()
    assert Job.objects.get(pk=erased.pk).args == {"number": 0}
    list(prune(lambda worker: 3600))
    assert [row.pk for row in LongArguments.objects.all()] == [kept.pk]


@pytest.mark.on("sqlite")
def test_no_copy_outlives_the_call_that_replaces_a_debounced_jobs_arguments(db):
    @worker(unique=Debounce(60, key="{doc}"))
    def index(doc: int, text: str): ...

    job = index.enqueue(7, TEXT)
    assert LongArguments.objects.exists()
    assert index.enqueue(7, "short").id == job.id
    assert Job.objects.get().args == {"doc": 7, "text": "short"}
    assert not LongArguments.objects.exists()


@pytest.mark.parametrize(("megabytes", "most"), [(0.02, 30), (0.9, 2 + 18)])
def test_a_claim_reads_only_so_much_of_them_ahead_of_its_slots(db, megabytes, most):
    enqueue_many([measure.prepare(1, "x" * int(megabytes * 10**6))] * 30)
    db = database()
    with db.transaction():
        took = Cycle("node", {measure.name: measure}).claim(db, "default", 2, 100)
    assert len(took.jobs) == (2 if connection.vendor == "sqlite" else most)
    assert all(len(job.args) > megabytes * 10**6 for job in took.jobs)


@worker(max_attempts=1)
def log_in(password: str, text: str):
    raise ValueError(f"Refused {password}")


def test_a_secret_among_them_is_kept_out_of_the_jobs_cause_as_among_short_ones(db):
    enqueue_many(log_in.prepare("correcthorse", text) for text in ("short", TEXT))
    drain(raise_errors=False)
    (cause,) = set(Job.objects.values_list("cause", flat=True))
    assert "correcthorse" not in cause
