import asyncio
import json
import re
from datetime import UTC, datetime

import pytest

from django_moul import current_job, pause, worker
from django_moul.admin import detail
from django_moul.models import Job
from django_moul.testing import drain
from tests.admin.jobs import bury, flaky, states
from tests.admin.pages import form_with, url_of, words
from tests.app.workers import echo, fail


@worker
def stepper(count: int = 2):
    job = current_job()
    for number in range(count):
        job.step(f"part-{number}", dict, token="hunter2", number=number)
    job.step("get token", str, "hunter2")
    job.step("long", str, "x" * 30_000)
    job.progress(1500, 2000, "copying")


def test_the_timeline_gives_each_attempt_with_its_traceback(admin_client):
    job = fail.using(max_attempts=2).enqueue("no stock")
    drain(raise_errors=False)
    page = words(admin_client.get(url_of(job)))
    timeline = page[page.index("Timeline") :]
    events = ["Discarded", "Attempt 2 failed", "Attempt 1 failed", "Enqueued"]
    assert sorted(events, key=timeline.index) == events
    assert timeline.count("raise ValueError(message)") == 2


def test_the_buttons_retry_cancel_and_delete_and_leave_a_history(admin_client):
    job = flaky.using(id="order_22:a").enqueue()
    drain(raise_errors=False)
    for action, state in ("retry", "available"), ("cancel", "discarded"), ("retry", "available"):
        admin_client.post(url_of(job), {"action": action})
        assert states(job) == [state]
    refused = admin_client.post(url_of(job), {"action": "retry"}, follow=True)
    assert "not retried: it is available" in words(refused)
    assert "Cancelled the job." in words(admin_client.get(url_of(job, "history")))
    assert "cannot be undone" in words(admin_client.get(url_of(job, "delete")))
    assert "Deleted the job." in words(admin_client.post(url_of(job, "delete"), follow=True))
    assert "There is no job order_22:a" in words(admin_client.get(url_of(job), follow=True))


def test_an_executing_job_is_not_deleted(admin_client):
    job = echo.enqueue()
    Job.objects.update(state="executing")
    assert "Cancel it first" in words(admin_client.post(url_of(job, "delete"), follow=True))
    assert states(job) == ["executing"]


def test_a_job_that_was_retried_since_the_question_is_not_deleted(admin_client):
    (job,) = bury("boom")
    form = form_with(admin_client.get(url_of(job, "delete")), "Yes, delete")
    job.retry()
    assert "not deleted" in words(admin_client.post(url_of(job, "delete"), form, follow=True))
    assert states(job) == ["available"]


def test_progress_and_steps_are_shown_in_order_without_secrets(admin_client):
    job = stepper.enqueue()
    drain()
    page = words(admin_client.get(url_of(job)))
    assert "1500 of 2000: copying" in page
    assert page.index("(too long to show)") < page.index("part-1") < page.index("part-0")
    assert "hunter2" not in page


def test_dependencies_go_both_ways_and_are_bounded(admin_client, monkeypatch):
    monkeypatch.setattr(detail, "MAX_SHOWN", 2)
    done = [echo.enqueue() for _ in range(3)]
    (dead,) = bury("boom")
    job = echo.using(after=[*done, dead]).enqueue()
    later = echo.using(after=job).enqueue()
    drain()
    page = words(admin_client.get(url_of(job)))
    assert "waiting for other jobs" in page
    assert f"{dead.id} discarded" in page and f"{later.id} waiting" in page
    assert sum(each.id in page.partition("Comes after")[2] for each in done) == 1
    assert "Only 2 are shown" in page


def test_a_job_says_that_a_pause_holds_it(admin_client):
    held, free = echo.enqueue(), fail.enqueue()
    pause("default", echo.name)
    assert "Its worker is paused" in words(admin_client.get(url_of(held)))
    assert "is paused" not in words(admin_client.get(url_of(free)))


def test_secrets_are_masked_at_any_depth(admin_client):
    keys = ["password", "apiKey", "APIKey", "X-Auth", "accessToken", "card_number"]
    value = {
        "deep": [{"er": [dict.fromkeys(keys, "hunter2")]}],
        "credentials": {"user": "hunter2"},
        "url": "postgres://shop:hunter2@db/shop",
        "author": "Austen",
        "keywords": "novel",
    }
    job = echo.using(meta=value).enqueue(value)
    drain()
    page = admin_client.get(url_of(job)).text
    assert "hunter2" not in page
    assert page.count("Austen") == page.count("novel") == 3


@pytest.mark.parametrize("use_tz", [True, False])
def test_times_are_in_the_sites_zone(admin_client, settings, use_tz):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "Asia/Tokyo"
    job = echo.enqueue()
    Job.objects.update(inserted_at=datetime(2020, 1, 1, tzinfo=UTC))
    assert "2020-01-01 09:00:00 JST" in words(admin_client.get(url_of(job)))


def test_an_error_without_a_traceback_keeps_its_line_breaks(admin_client):
    job = fail.using(max_attempts=1).enqueue("first\n<second>")
    drain(raise_errors=False)
    job.refresh_from_db()
    Job.objects.update(errors=[job.errors[0] | {"traceback": ""}])
    assert "first<br>&lt;second&gt;" in admin_client.get(url_of(job)).text


def test_retry_acts_only_on_the_state_that_the_page_showed(admin_client):
    (job,) = bury("boom")
    form = form_with(admin_client.get(url_of(job)), "Retry")
    Job.objects.update(state="scheduled")
    assert "not retried: it is scheduled" in words(
        admin_client.post(url_of(job), form, follow=True)
    )
    admin_client.post(url_of(job), form_with(admin_client.get(url_of(job)), "Run now"))
    assert states(job) == ["available"]


@worker(max_attempts=1, timeout=0.05)
async def goes_wrong(how: str):
    if how == "slowly":
        await asyncio.sleep(60)
    try:
        json.loads("{")
    except ValueError as error:
        raise (
            ExceptionGroup("both", [error, KeyError()]) if how == "in a group" else OSError()
        ) from error


@pytest.mark.parametrize("how", ["slowly", "in a group", "in a chain"])
def test_a_traceback_opens_with_the_handler(admin_client, how):
    for job in [goes_wrong.enqueue(how), *bury("boom")]:
        page = admin_client.get(url_of(job))
        (error,) = [event["error"] for event in page.context["timeline"] if event["error"]]
        files = re.findall(r'File "(.+)", line', error["traceback"])
        assert "/tests/" in files[0] and not [file for file in files if "/django_moul/" in file]
