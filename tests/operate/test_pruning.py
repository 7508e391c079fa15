"""Pruning, beside a project's own rows."""

import pytest
from django.db import connection
from django.db.models.signals import post_delete, post_save, pre_delete, pre_save
from django.test.utils import CaptureQueriesContext

from django_moul import current_job, enqueue_many, pause, resume, worker
from django_moul.models import Job, Step
from django_moul.testing import drain
from tests.app.models import Bookmark, Folder, Mention, Note, Receipt
from tests.app.workers import echo
from tests.internals import chores, pruning


def prune(sweeps=None):
    return sum(chores.prune(lambda worker: 0, sweeps))


def ended(count, state="completed"):
    ids = enqueue_many(echo.prepare() for _ in range(count))
    if state == "completed":
        drain()
    else:
        Job.objects.filter(pk__in=ids).cancel()
    return ids


def remaining():
    return set(Job.objects.values_list("id", flat=True))


@pytest.fixture(autouse=True)
def discarded_jobs_are_pruned(settings):
    settings.MOUL = settings.MOUL | {"KEEP_DISCARDED": 0}


@pytest.mark.parametrize("state", ["completed", "discarded"])
def test_a_job_stays_for_as_long_as_the_project_refers_to_it(db, state):
    noted, receipted, bookmarked, filed, mentioned, _ = ended(6, state)
    Note.objects.create(job_id=noted)
    Receipt.objects.create(job_id=receipted)
    Bookmark.objects.create(job_id=bookmarked)
    Folder.objects.create().jobs.add(filed)
    Mention.objects.create(job_id=mentioned)
    assert prune() == 2
    assert remaining() == {noted, receipted, bookmarked, filed}
    assert Note.objects.get().job_id == noted
    assert Bookmark.objects.get().job_id == bookmarked
    assert Folder.objects.get().jobs.get().id == filed
    assert Mention.objects.get().job_id == mentioned

    for model in Note, Receipt, Bookmark, Folder:
        model.objects.all().delete()
    assert prune() == 4


def prune_beside_a_database_of_the_projects_own():
    with connection.schema_editor() as editor:
        editor.create_model(Note)
    kept, _ = ended(2)
    Note.objects.create(job_id=kept)
    assert prune() == 1
    assert remaining() == {kept}


def test_a_row_in_another_database_keeps_its_job(site, tmp_path):
    own = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "own.sqlite3")}
    process = site.call(
        prune_beside_a_database_of_the_projects_own,
        DATABASES={"default": own, "jobs": site.database},
        MOUL={"DATABASE": "jobs"},
    )
    assert process.wait(60) == 0, process.output


@pytest.mark.on("postgresql")
def test_a_row_in_a_tenants_schema_keeps_its_job_though_the_database_would_cascade(db):
    kept, _ = ended(2)
    with connection.cursor() as cursor:
        cursor.execute("CREATE SCHEMA acme")
        cursor.execute("CREATE TABLE acme.note (job text REFERENCES moul_job ON DELETE CASCADE)")
        cursor.execute("INSERT INTO acme.note VALUES (%s)", [kept])
        cursor.execute("ALTER TABLE app_note RENAME TO out_of_sight")
    assert prune() == 1
    assert remaining() == {kept}


@pytest.mark.parametrize("state", ["completed", "discarded"])
def test_kept_jobs_are_not_all_read_at_each_pass_and_yet_go_in_the_end(db, monkeypatch, state):
    monkeypatch.setattr(pruning, "CHUNK", 2)
    kept = ended(12, state)
    Note.objects.bulk_create(Note(job_id=job_id) for job_id in kept)
    sweeps = {}
    assert prune(sweeps) == 0

    ended(1, state)
    with CaptureQueriesContext(connection) as captured:
        assert prune(sweeps) == 1
    assert sum('FROM "app_note"' in query["sql"].replace("`", '"') for query in captured) == 2

    Note.objects.filter(job_id=kept[-1]).delete()
    assert sum(prune(sweeps) for _ in range(8)) == 1
    assert remaining() == set(kept[:-1])


@worker(log="INFO")
def with_a_step():
    current_job().step("one", int)


def test_our_own_rows_send_no_signals_and_go_with_their_job(db):
    heard = []

    def hear(sender, **kwargs):
        heard.append(sender)

    signals = pre_save, post_save, pre_delete, post_delete
    for signal in signals:
        signal.connect(hear)
    try:
        assert pause("default") and resume("default")
        deleted, _ = with_a_step.enqueue(), with_a_step.enqueue()
        drain()
        assert heard == []
        deleted.delete()
        assert heard == [Job, Job]
        assert prune() == 1
        assert heard == [Job, Job]
    finally:
        for signal in signals:
            signal.disconnect(hear)
    assert not Step.objects.exists()
