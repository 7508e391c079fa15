"""Exactly what is patched in each kind of process, which docs/reference/patches.md tells users."""

import logging
import threading
from importlib import import_module
from pathlib import Path

import pytest
from django.db import connection
from django.test import Client

from django_moul import worker
from django_moul.models import Job
from django_moul.testing import drain
from tests.events import happened, record
from tests.internals import job_logging

WATCHED = {"DJANGO_SETTINGS_MODULE": "tests.host.watched_settings"}

SQLITE = {"django.db.backends.sqlite3.base.DatabaseWrapper.get_new_connection"}
ATOMIC_REQUESTS = {"django.core.handlers.base.BaseHandler.make_view_atomic"}
LOCAL_TIMES = {
    f"django.db.models.{name}.as_{connection.vendor}"
    for name in ("functions.datetime.Extract", "functions.datetime.TruncBase", "lookups.YearLookup")
}
RUNNING_JOBS = {"logging.Logger.isEnabledFor", "logging.Logger.handle"}
NODE = {"logging.Handler.handle", "caches.create_connection", "connections.create_connection"}

ALWAYS = SQLITE if connection.vendor == "sqlite" else set()


@worker(max_attempts=1)
def note_patches(moment: str):
    record(moment, patched=import_module(WATCHED["DJANGO_SETTINGS_MODULE"]).patched())


def patched(moment):
    (event,) = happened(moment)
    return set(event.patched)


def serve_and_drain():
    assert Client(headers={"host": "localhost"}).get("/admin/login/").status_code == 200
    note_patches.enqueue("during drain")
    assert Job.objects.filter(inserted_at__year__gt=2000).exists()
    note_patches("web")
    drain()
    note_patches("after drain")


def test_at_stock_settings_a_web_process_has_a_patch_only_for_sqlite(site):
    assert site.call(serve_and_drain, env=WATCHED).wait(60) == 0
    assert patched("web") == patched("after drain") == ALWAYS
    assert patched("during drain") == ALWAYS | RUNNING_JOBS


def test_atomic_requests_and_local_times_bring_patches_only_where_they_are_needed(site):
    databases = {
        "default": site.database | {"ATOMIC_REQUESTS": True},
        "unused": {"ENGINE": "django.db.backends.dummy", "NAME": "unused"},
    }
    settings = {"DATABASES": databases, "USE_TZ": False, "TIME_ZONE": "Asia/Tokyo"}
    assert site.call(serve_and_drain, env=WATCHED, **settings).wait(60) == 0
    expected = {
        "sqlite": SQLITE | ATOMIC_REQUESTS | LOCAL_TIMES,
        "mysql": LOCAL_TIMES,
        "postgresql": set(),
    }
    assert patched("web") == expected[connection.vendor]


def test_a_node_has_these_patches_and_no_others(site):
    note_patches.enqueue("node")
    site.burst(env=WATCHED)
    assert patched("node") == ALWAYS | RUNNING_JOBS | NODE


def test_the_manual_names_every_patch():
    page = (Path(__file__).parents[2] / "docs/reference/patches.md").read_text()
    for name in SQLITE | ATOMIC_REQUESTS | RUNNING_JOBS | NODE:
        assert ".".join(name.split(".")[-2:]) in page
    for name in LOCAL_TIMES:
        assert f"`{name.split('.')[-2]}`" in page


def test_logging_stays_patched_until_the_last_thread_has_finished_its_job():
    original = logging.Logger.handle
    first = job_logging.marking()
    first.__enter__()
    with job_logging.marking():
        other = threading.Thread(target=first.__exit__, args=(None, None, None))
        other.start()
        other.join()
        assert logging.Logger.handle is not original
    assert logging.Logger.handle is original


@pytest.mark.django_db
def test_a_wrapper_that_a_library_adds_to_logging_during_a_job_is_kept(monkeypatch):
    monkeypatch.setattr(logging.Logger, "handle", logging.Logger.handle)
    handled = []

    @worker
    def start_library():
        usual = logging.Logger.handle
        logging.Logger.handle = lambda self, record: handled.append(record) or usual(self, record)

    start_library.enqueue()
    drain()
    logging.getLogger("shop").warning("afterwards")
    assert handled[-1].msg == "afterwards"
