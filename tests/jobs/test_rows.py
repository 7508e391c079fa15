"""Django's own tools, used on jobs: save(), fixtures, date lookups and migrations."""

from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

import pytest
from django.apps import apps
from django.core.management import call_command
from django.db import DatabaseError, connection, transaction
from django.db.models import F
from django.db.models.functions import ExtractHour, ExtractIsoYear, ExtractYear, TruncHour
from django.utils import timezone

from django_moul import current_job, enqueue_many, pause, worker
from django_moul.models import Job, dates
from django_moul.testing import drain
from tests.app.workers import echo
from tests.events import happened, record

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize(
    "obtain",
    [
        lambda job: job,
        lambda job: Job.objects.get(),
        lambda job: Job.objects.only("state").get(),
        lambda job: job.refresh_from_db() or job,
    ],
    ids=["enqueued", "read", "deferred", "refreshed"],
)
def test_save_does_not_undo_what_the_engine_wrote(obtain):
    job = obtain(echo.enqueue(1))
    drain()
    job.tags.append("seen")
    job.priority = 3
    job.save()
    assert drain() == 0
    stored = Job.objects.get()
    assert (stored.state, stored.result) == ("completed", 1)
    assert (stored.tags, stored.priority) == (["seen"], 3)


def test_save_writes_each_change_once():
    job = echo.enqueue()
    job.priority = 3
    job.tags = ["a"]
    job.save(update_fields=["tags"])
    job.save()
    Job.objects.update(priority=F("priority") + 1)
    job.save()
    assert Job.objects.values_list("priority", "tags").get() == (4, ["a"])


def test_save_does_not_bring_back_a_deleted_job():
    job = echo.enqueue()
    Job.objects.all().delete()
    job.tags = ["late"]
    with pytest.raises(DatabaseError), transaction.atomic():
        job.save()
    assert not Job.objects.exists()


@worker(backoff=lambda attempt: 0, max_attempts=1)
def stepping():
    job = current_job()
    assert job.step("nothing", record, "stepped") is None
    if not happened("restored"):
        raise ValueError("not yet")


@pytest.mark.parametrize("format", ["json", "xml"])
def test_every_table_survives_dumpdata_and_loaddata(tmp_path, format):
    first = stepping.using(tags=["ü"]).enqueue()
    last = echo.using(after=first).enqueue({"b": None, "a": [10**30, 1.0]})
    drain(raise_errors=False)
    pause("elsewhere")
    fixture = tmp_path / f"jobs.{format}"
    call_command("dumpdata", "django_moul", format=format, output=fixture, verbosity=0)
    with connection.cursor() as cursor:
        for model in apps.get_app_config("django_moul").get_models():
            cursor.execute(f"DELETE FROM {model._meta.db_table}")
    call_command("loaddata", fixture, verbosity=0)
    record("restored")
    assert Job.objects.tagged("ü").get().retry()
    assert drain() == 2
    assert len(happened("stepped")) == 1
    assert repr(last.get_result()) == repr({"b": None, "a": [10**30, 1.0]})


@pytest.mark.parametrize("tag", ["हिन्दी", "ที่อยู่", "cafe\N{COMBINING ACUTE ACCENT}", "café"])
def test_a_tag_may_be_in_any_script(tag):
    job = echo.using(tags=[tag]).enqueue()
    assert Job.objects.tagged(tag).get() == job
    if tag.startswith("caf"):
        assert Job.objects.tagged("café").get() == job


@pytest.fixture(params=["database zone", "no USE_TZ"])
def in_tokyo(request, settings, monkeypatch):
    if request.param == "database zone":
        monkeypatch.setitem(connection.settings_dict, "TIME_ZONE", "Asia/Tokyo")
    settings.USE_TZ = request.param == "database zone"
    settings.TIME_ZONE = "Asia/Tokyo"
    dates.install()  # As at the start of a site that has these settings.


def test_date_lookups_use_the_projects_zone(in_tokyo):
    echo.using(scheduled_at=datetime(2030, 12, 31, 20, 30, tzinfo=UTC)).enqueue()
    local = datetime(2031, 1, 1, 5, tzinfo=ZoneInfo("Asia/Tokyo"))
    if timezone.is_naive(timezone.now()):
        local = local.replace(tzinfo=None)
    for lookup, value in {"date": date(2031, 1, 1), "hour": 5, "year": 2031, "day": 1}.items():
        assert Job.objects.filter(**{f"scheduled_at__{lookup}": value}).exists(), lookup
    assert not Job.objects.filter(scheduled_at__year__lt=2031).exists()
    parts = Job.objects.values_list(ExtractHour("scheduled_at"), TruncHour("scheduled_at"))
    assert parts.get() == (5, local)


@pytest.mark.parametrize("extract", [ExtractYear, ExtractIsoYear])
def test_an_annotated_year_is_compared_in_the_projects_zone(in_tokyo, extract):
    # In Tokyo it is already Monday, 1 January 2029, which begins both kinds of year.
    echo.using(scheduled_at=datetime(2028, 12, 31, 20, 30, tzinfo=UTC)).enqueue()
    jobs = Job.objects.annotate(year=extract("scheduled_at"))
    assert jobs.get().year == 2029
    assert jobs.filter(year=2029, year__gt=2028, year__gte=2029).exists()
    for lookup, year in {"exact": 2028, "lt": 2029, "lte": 2028}.items():
        assert not jobs.filter(**{f"year__{lookup}": year}).exists(), lookup


def test_bulk_enqueue_loses_nothing_whatever_the_chunk_size(monkeypatch):
    monkeypatch.setattr("django_moul.jobs.enqueue.CHUNK", 2500)
    ids = enqueue_many(echo.prepare(n) for n in range(2100))
    assert len(set(ids)) == Job.objects.count() == 2100


@pytest.mark.parametrize(
    "change",
    [
        ("ALTER TABLE moul_job RENAME TO moul_gone", "ALTER TABLE moul_gone RENAME TO moul_job"),
        (
            "ALTER TABLE moul_job RENAME COLUMN errors TO gone",
            "ALTER TABLE moul_job RENAME COLUMN gone TO errors",
        ),
    ],
    ids=["table", "column"],
)
def test_enqueueing_before_our_migrations_names_the_dependency(transactional_db, change):
    advice = r"add \('django_moul', '0\d+_\w+'\) to its dependencies"
    with connection.cursor() as cursor:
        cursor.execute(change[0])
        try:
            with pytest.raises(DatabaseError, match=advice), transaction.atomic():
                echo.enqueue()
            with pytest.raises(DatabaseError, match=advice):
                enqueue_many([echo.prepare(), echo.prepare()])
        finally:
            cursor.execute(change[1])


@pytest.mark.on("mysql")
def test_no_text_column_takes_the_character_set_of_its_database(db):
    """That may be latin1 or utf8mb3, in which a log line's emoji would become a question mark."""
    with connection.cursor() as cursor:
        cursor.execute(
            """SELECT DISTINCT collation_name FROM information_schema.columns
            WHERE table_schema = DATABASE() AND LEFT(table_name, 5) = 'moul_'
            AND collation_name IS NOT NULL"""
        )
        assert cursor.fetchall() == (("utf8mb4_bin",),)
