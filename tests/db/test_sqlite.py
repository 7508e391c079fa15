"""Sharing one file, and its one write lock, with the site."""

import os
import sqlite3
from contextlib import closing

import pytest
from django.db import connection, transaction
from django.db.backends.signals import connection_created

from django_moul import enqueue_many, worker
from django_moul.models import Job, Total
from tests.app.models import Counter
from tests.app.workers import echo
from tests.engine.support import all_complete, count
from tests.events import happened, reaches, record, until
from tests.internals import LONG_LOG_BYTES

pytestmark = pytest.mark.on("sqlite")


@worker
def bulky():
    record("log", size=os.path.getsize(f"{connection.settings_dict['NAME']}-wal"))
    return "x" * 100_000


def serve_pages(times):
    """As a view that reads, and then writes, in one transaction."""
    for _ in range(times):
        with transaction.atomic():
            pages = Counter.objects.get(name="pages")
            pages.value += 1
            pages.save()
            count.enqueue()
        count.enqueue()


def trace(connection, **kwargs):
    connection.connection.set_trace_callback(lambda sql: record("sql", text=sql.strip()))


if os.environ.get("TEST_TRACE_SQL"):
    connection_created.connect(trace)


@pytest.mark.slow
def test_a_busy_site_and_two_nodes_never_find_the_database_locked(site):
    Counter.objects.bulk_create([Counter(name="pages"), Counter(name="n")])
    nodes = [site.worker(), site.worker()]
    servers = [site.call(serve_pages, 60) for _ in range(4)]
    assert [server.wait(90) for server in servers] == [0] * 4
    all_complete()
    assert dict(Counter.objects.values_list()) == {"pages": 240, "n": 480}
    assert not any("locked" in process.output for process in nodes)
    assert set(Job.objects.values_list("attempt", flat=True)) == {1}


def report_pragmas():
    with connection.cursor() as cursor:
        names = ("busy_timeout", "wal_autocheckpoint")
        found = [cursor.execute(f"PRAGMA {name}").fetchone()[0] for name in names]
    record("pragmas", found=[connection.transaction_mode, *found])


def test_what_the_project_has_chosen_is_left_alone(site):
    chosen = {
        "timeout": 2,
        "transaction_mode": "DEFERRED",
        "init_command": "PRAGMA wal_autocheckpoint=7",
    }
    for options in {}, chosen:
        databases = {"default": site.database | {"OPTIONS": options}}
        assert site.call(report_pragmas, DATABASES=databases).wait(30) == 0
    found = [event.found for event in happened("pragmas")]
    assert found == [["IMMEDIATE", 30_000, 25_000], ["DEFERRED", 2000, 7]]


def test_an_idle_node_only_reads_and_holds_no_snapshot(site):
    site.worker(env={"TEST_TRACE_SQL": "1"}, MOUL={"LEASE": 600, "IMPORTS": [__name__]})
    reaches(echo.enqueue(), "completed")
    until(Total.objects.exists, 15)
    with closing(sqlite3.connect(site.database["NAME"], timeout=10)) as other:
        assert other.execute("PRAGMA journal_mode").fetchone() == ("wal",)
        assert other.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone() == (0, 0, 0)
    before = len(happened("sql"))
    until(lambda: len(happened("sql")) > before + 12)
    assert {event.text.split()[0] for event in happened("sql")[before:]} <= {"SELECT", "WITH"}


def test_the_log_stays_bounded_in_a_long_drain(site):
    enqueue_many(bulky.prepare() for _ in range(1500))
    site.burst()
    assert max(event.size for event in happened("log")) < 8 * LONG_LOG_BYTES
    assert Job.objects.filter(state="completed").count() == 1500
