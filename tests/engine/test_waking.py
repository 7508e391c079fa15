"""A node hears of new work at once, and finds it anyway if it does not."""

import os
import tempfile
from contextlib import closing

import pytest
from django.db import transaction

from django_moul import enqueue_many
from django_moul.models import Job
from tests.app.workers import ahold, echo
from tests.engine.support import all_complete
from tests.events import happened, reaches, record, until
from tests.internals import database, fifo, folders, poller

if os.environ.get("NEVER_POLL"):
    poller.POLL_SECONDS = poller.NOTIFIED_POLL_SECONDS = 3600


def work_without_polling(site, env):
    site.worker(MOUL={"IMPORTS": [__name__]}, env=env | {"NEVER_POLL": "1"})


def hears_of_everything():
    reaches(echo.enqueue(), "completed")
    with transaction.atomic():
        committed = echo.using(queue="new").enqueue()
    reaches(committed, "completed", 10)
    reaches(echo.using(delay=0.2).enqueue(), "completed", 10)
    # More names than the 8,000 bytes of one notification.
    enqueue_many(echo.using(queue=f"{'q' * 90}{n}").prepare() for n in range(100))
    all_complete()
    held = ahold.enqueue()
    until(lambda: happened("holding"))
    held.cancel()
    return reaches(held, "discarded", 10)


def test_the_fifo_wakes_a_node_on_this_host(site):
    work_without_polling(site, {})
    assert hears_of_everything()


@pytest.mark.on("postgresql")
def test_notify_wakes_a_node_on_another_host(site, elsewhere):
    work_without_polling(site, elsewhere)
    assert hears_of_everything()


def test_a_job_that_nobody_announced_is_found_by_polling(site):
    silent = echo.using(delay=3600).enqueue()
    site.worker()
    reaches(echo.enqueue(), "completed")
    Job.objects.filter(pk=silent.pk).update(state="available", queue="unheard-of")
    assert reaches(silent, "completed", 3).attempt == 1


@pytest.mark.on("postgresql")
def test_notify_stays_out_of_the_callers_transaction(site, server_url):
    import psycopg

    with closing(psycopg.connect(server_url, autocommit=True)) as listener:
        listener.execute("LISTEN moul")
        heard_by_commit = []
        with transaction.atomic():
            transaction.on_commit(lambda: heard_by_commit.extend(listener.notifies(timeout=0.1)))
            echo.enqueue()
        assert heard_by_commit == []
        assert [n.payload for n in listener.notifies(timeout=5, stop_after=1)] == ["default"]


def test_a_fifo_that_is_full_dead_or_not_a_fifo_fails_no_enqueue(site):
    folder = folders.create(database().connection)
    fifos = [fifo.FifoListener.create(folder, name) for name in ("full", "dead")]
    fifos[1].close()
    os.mkdir(f"{folder}/stray")
    for _ in range(1000):
        fifo.notify(folder, "q" * 100)
    assert echo.enqueue().state == "available"
    assert fifo.dead_nodes(folder) == ["dead"]
    assert fifos[0].heard() >= {"q" * 100}
    fifos[0].close()


def enqueue_with_no_writable_folder():
    tempfile.tempdir = None
    tempfile._candidate_tempdir_list = lambda: ["/proc"]  # Root could write anywhere else.
    with transaction.atomic():
        echo.enqueue()
        transaction.on_commit(lambda: record("the site's own hook"))


@pytest.mark.on("postgresql", "mysql")
def test_a_site_with_no_writable_folder_enqueues(site):
    assert site.call(enqueue_with_no_writable_folder).wait(30) == 0
    assert happened("the site's own hook")
