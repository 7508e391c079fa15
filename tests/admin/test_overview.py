import re
import sys
import time

from django.contrib.admin.models import LogEntry

from django_moul import status
from django_moul.models import Job, Total
from django_moul.testing import drain
from tests.admin.jobs import bury, flaky, states
from tests.admin.pages import OVERVIEW, REFRESH, words
from tests.app.workers import echo, fail


def add_total(minutes_ago, completed=0, failed=0, waited=0.0):
    Total.objects.create(
        minute=time.time() // 60 - minutes_ago,
        queue="mail",
        worker=echo.name,
        completed=completed,
        failed=failed,
        run_seconds=1,
        wait_seconds=waited,
    )


def test_a_queue_without_a_node_is_flagged(admin_client):
    echo.using(queue="mail").enqueue()
    page = words(admin_client.get(OVERVIEW))
    assert "No node is running" in page
    assert "mail no node serves it" in page
    assert "Failing" not in page


def test_the_worst_worker_comes_first_with_its_causes_even_if_still_retrying(admin_client):
    bury("no stock")
    for message in "host 1 is down", "host 2 is down", "no route":
        flaky.enqueue(message)
    drain(raise_errors=False)
    echo.enqueue().cancel()
    page = words(admin_client.get(OVERVIEW))
    failing = page[page.index("Failing") : page.index("Queues")]
    causes = "ConnectionError: host … is down 2 jobs · last"
    assert failing.index(f"{flaky.name} in default {causes}") < failing.index(fail.name)
    assert echo.name not in failing


def test_one_worker_is_paused_and_resumed_while_its_queue_goes_on(admin_client):
    form = {"queue": "default", "worker": flaky.name}
    admin_client.post(OVERVIEW, form | {"action": "pause"})
    held, free = flaky.enqueue(), echo.enqueue()
    drain()
    assert states(held, free) == ["waiting", "completed"]
    assert "Resume worker" in words(admin_client.get(OVERVIEW))
    admin_client.post(OVERVIEW, form | {"action": "resume"})
    drain(raise_errors=False)
    assert states(held) == ["retryable"]
    assert [entry.change_message for entry in LogEntry.objects.order_by("id")] == [
        f"{verb} worker {flaky.name} in queue default." for verb in ("Paused", "Resumed")
    ]


def test_a_form_without_its_worker_does_not_pause_the_queue(admin_client):
    form = {"action": "pause", "queue": "default", "worker": ""}
    assert "worker must be" in words(admin_client.post(OVERVIEW, form, follow=True)).lower()
    assert not status().queues


def test_a_schedule_shows_its_next_run_and_runs_now(admin_client, schedule):
    page = admin_client.get(OVERVIEW)
    assert "06:00:00 UTC" in page.text and "hunter2" not in page.text
    admin_client.post(OVERVIEW, {"action": "run", "schedule": schedule.id})
    assert Job.objects.get().args == schedule.args
    stale = admin_client.post(OVERVIEW, {"action": "run", "schedule": "x"}, follow=True)
    assert "that schedule has changed or gone" in words(stale)


def test_charts_sum_their_span_and_are_valid_in_any_locale(admin_client, settings):
    settings.LANGUAGE_CODE, settings.USE_THOUSAND_SEPARATOR = "de", True
    add_total(1, completed=1500, failed=500, waited=4000)
    add_total(5, completed=750, waited=1500)
    add_total(120, completed=1)
    page = admin_client.get(OVERVIEW)
    for figure in "Completed 2.250 peak 1.500", "Failed attempts 500", "Mean wait 2 s":
        assert figure in words(page)
    heights = re.findall(r'<rect x="\d+" y="\d+" width="0.8" height="(\d+)"', page.text)
    assert heights == ["50", "100", "100", "100", "100"]
    assert "Completed 2.251" in words(admin_client.get(OVERVIEW, {"hours": 24}))


def test_a_refresh_brings_only_the_figures(admin_client):
    page = admin_client.get(OVERVIEW, headers=REFRESH)
    assert "Queues" in page.text and "<html" not in page.text


def test_a_worker_is_not_paused_in_a_queue_that_it_never_uses(admin_client):
    form = {"action": "pause", "queue": "mail", "worker": flaky.name}
    assert "has never used the queue mail" in words(admin_client.post(OVERVIEW, form, follow=True))
    assert not status().queues
    flaky.using(queue="mail").enqueue()
    assert "Paused worker" in words(admin_client.post(OVERVIEW, form, follow=True))


def test_pausing_imports_no_module_that_the_form_names(admin_client):
    admin_client.post(OVERVIEW, {"action": "pause", "queue": "mail", "worker": "tabnanny.check"})
    assert "tabnanny" not in sys.modules


def test_a_cause_stays_while_its_job_is_tried_again(admin_client):
    flaky.enqueue()
    drain(raise_errors=False)
    Job.objects.update(state="executing")
    assert "ConnectionError: no route 1 job" in words(admin_client.get(OVERVIEW))


def test_a_worker_that_has_recovered_is_not_failing(admin_client):
    add_total(1, completed=3, failed=2)
    page = words(admin_client.get(OVERVIEW))
    assert "Failing now" not in page and f"{echo.name} in mail recovered" in page
