"""An operator in Chromium, on a site with a strict Content Security Policy and a real worker."""

import pytest

from django_moul import enqueue_many, status
from django_moul.models import Job
from tests.admin.browser import overflows, press, refresh
from tests.admin.jobs import bury, flaky, states
from tests.admin.pages import DEAD_LETTERS, JOBS, OVERVIEW, url_of
from tests.app.workers import echo
from tests.events import reaches, record

pytestmark = pytest.mark.browser


def test_an_operator_pauses_a_failing_worker_and_retries_its_jobs_after_the_fix(page, site):
    *group, single = bury("host 1 is down", "host 2 is down", "no route", of=flaky)
    (other,) = bury("boom")
    site.ready_worker()
    page.clock.install()
    page.get_by_role("link", name="Overview").click()
    failing = page.locator("#moul-failing tr", has_text="ConnectionError: host … is down")
    press(failing, "Pause worker")
    failing.get_by_role("button", name="Resume worker").wait_for()
    assert status().queues[0].paused_workers == [flaky.name]
    record("fixed")
    press(failing, "Resume worker")

    failing.get_by_role("link", name="ConnectionError: no route").click()
    page.get_by_role("link", name=single.id).click()
    press(page, "Retry")
    page.get_by_text("Retried the job.").wait_for()
    reaches(single, "completed")
    refresh(page)
    page.locator(".moul-badge", has_text="completed").wait_for()

    page.goto(DEAD_LETTERS)
    press(page.locator("tr", has_text="is down"), "Retry these")
    for job in group:
        reaches(job, "completed")
    assert states(other) == ["discarded"]


def test_an_operator_pauses_a_queue_watches_it_fill_and_cancels_the_backlog(page):
    jobs = [echo.enqueue()]
    page.clock.install()
    page.goto(OVERVIEW)
    press(page, "Pause queue")
    page.get_by_role("button", name="Resume queue").wait_for()
    assert status().queues[0].paused

    jobs += [echo.enqueue() for _ in range(59)]
    refresh(page)
    page.locator("#moul-queues").get_by_role("link", name="60").click()
    page.wait_for_url(f"{JOBS}?*")
    page.get_by_label("Select this page").check()
    page.get_by_text("Select all 60 jobs").click()
    page.select_option("[name=action]", "cancel")
    page.click("button[name=index]")
    press(page, "Yes, cancel")
    page.get_by_text("Cancelled 60 jobs.").wait_for()
    assert set(states(*jobs)) == {"discarded"}


def test_support_finds_a_customers_jobs_and_deletes_just_those(page):
    enqueue_many(echo.prepare(f"user{number % 2}@example.com") for number in range(120))
    page.goto(JOBS)
    page.fill("#searchbar", "USER1@example.com")
    press(page, "Search")
    page.get_by_role("heading", name="60 jobs").wait_for()
    page.get_by_role("link", name="Older jobs").click()
    page.get_by_role("heading", name="10 older jobs").wait_for()
    page.wait_for_load_state()
    page.get_by_label("Select all matching jobs").check()
    page.locator(".moul-tick").first.uncheck()
    page.select_option("[name=action]", "delete_selected")
    press(page, "Go")
    page.get_by_text("Delete 9 jobs?").wait_for()
    page.get_by_role("button", name="Yes, delete").dblclick()
    page.get_by_text("Deleted 9 jobs.").first.wait_for()
    assert (Job.objects.search("user1@").count(), Job.objects.count()) == (51, 111)


def test_a_refresh_keeps_the_users_place_and_no_page_overflows(page):
    (job, *_) = bury("one", "two", "three", "four", queue="q" * 60)
    Job.objects.update(worker="billing.integrations.reconcile_subscription_invoices_by_hand")
    page.clock.install()
    page.goto(OVERVIEW)
    page.get_by_text("and 1 more cause").click()
    page.get_by_label("Worker", exact=True).select_option(echo.name)
    page.get_by_role("button", name="Pause queue").focus()
    bury("first in the table", queue="a")
    refresh(page)
    page.get_by_text("first in the table").wait_for()
    assert page.locator("#moul-queues tr:has(:focus) th").inner_text().startswith("qqq")
    assert page.get_by_label("Worker", exact=True).input_value() == echo.name
    assert page.locator("details[open]").count() == 1

    for url in OVERVIEW, JOBS, DEAD_LETTERS, url_of(job):
        page.goto(url)
        for width in 390, 820, 1100, 1280:
            page.set_viewport_size({"width": width, "height": 800})
            assert not overflows(page), (url, width)
