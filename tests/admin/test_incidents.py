"""What an engineer on call sees in Chromium on a bad day, and what the buttons then do."""

import signal
from datetime import UTC, datetime, timedelta

import pytest
from freezegun import freeze_time

from django_moul import current_job, status, worker
from django_moul.models import Job, Schedule
from django_moul.testing import drain
from tests.admin.browser import press, refresh
from tests.admin.jobs import bury, flaky, states
from tests.admin.pages import DEAD_LETTERS, JOBS, OVERVIEW, SCHEDULES, url_of
from tests.admin.test_flows import review
from tests.app.workers import echo, fail, hold
from tests.events import happened, until

pytestmark = pytest.mark.browser


@worker
def import_rows():
    bad = fail.using(max_attempts=1).prepare("bad row")
    current_job().run_many("rows", [*[echo.prepare()] * 60, bad, bad], when="finished")


@pytest.fixture
def flows(transactional_db):
    """Ask for this before `page`, since no flow can run beside Playwright's event loop."""
    review.enqueue()
    import_rows.enqueue()
    drain(raise_errors=False)


def test_todays_cause_comes_before_last_months_and_can_be_pasted(page):
    with freeze_time(datetime.now(UTC) - timedelta(days=30)):
        bury(*["disk full", "no stock", "no such user", "port=443 timed out"] * 3)
        bury(*["no route"] * 20, of=flaky)
    (today,) = bury("port=443 timed out")
    page.goto(OVERVIEW)
    failing = page.locator("#moul-failing tbody")
    assert "timed out\n1 in 15 min, of 4 jobs · last " in failing.inner_text()
    assert "and 3 earlier causes" in failing.inner_text() and "disk" not in failing.inner_text()
    assert "20 jobs · last 30 d ago" in page.locator("#moul-failed-earlier").inner_text()

    cause = failing.locator(".moul-cause").first.inner_text()
    failing.get_by_role("link", name="1", exact=True).first.click()
    page.get_by_role("heading", name="1 job").wait_for()
    assert today.id in page.locator(".moul-jobs").inner_text()
    page.goto(JOBS)
    page.fill("#searchbar", cause)
    press(page, "Search")
    page.get_by_role("heading", name="4 jobs").wait_for()


def test_the_death_of_the_only_worker_shows_at_once_and_keeps_its_date(page, site):
    job = hold.enqueue()
    process = site.ready_worker()
    until(lambda: happened("holding"))
    process.signal_all(signal.SIGKILL)
    (death,) = until(lambda: status().dead_nodes)
    page.goto(OVERVIEW)
    assert f"{death.id} was last heard from" in page.locator("#moul-alerts").inner_text()
    page.locator("#moul-alerts").get_by_role("link", name="1 job").click()
    page.get_by_text("its node is lost").wait_for()
    page.get_by_role("link", name=job.id).click()
    page.get_by_text("until a running worker releases it").wait_for()

    site.ready_worker("--queues", "other")
    (recorded,) = until(lambda: [node for node in status().dead_nodes if node.released])
    assert (recorded.id, recorded.died_at) == (death.id, death.died_at)
    until(lambda: states(job) == ["available"])
    page.goto(OVERVIEW)
    assert "No node serves the queue default" in page.locator("#moul-alerts").inner_text()


def test_a_refresh_never_turns_the_focused_button_into_another(page):
    (job,) = bury("boom")
    page.clock.install()
    page.goto(url_of(job))
    page.get_by_role("button", name="Retry").focus()
    job.retry()
    refresh(page)
    page.get_by_role("button", name="Cancel").wait_for()
    assert page.evaluate("document.activeElement.nodeName") == "BODY"


def test_retry_these_takes_only_the_jobs_that_the_page_counted(page):
    counted = bury("order 1", "order 2")
    page.goto(DEAD_LETTERS)
    later = bury("order 3", "order 4", "order 5")
    press(page, "Retry these")
    page.get_by_text("Retried 2 jobs.").wait_for()
    assert states(*counted, *later) == ["available"] * 2 + ["discarded"] * 3


def test_cancelling_a_flow_first_names_the_refund_that_it_sets_off(flows, page):
    flow = Job.objects.get(worker=review.name)
    refund = echo.using(after=flow, when="discarded").enqueue("refund")
    page.goto(url_of(flow))
    press(page, "Cancel")
    assert refund.id in page.locator(".moul-alert", has_text="will set off").inner_text()
    assert states(flow) == ["waiting"]
    press(page, "Yes, cancel")
    page.get_by_text("Cancelled the job.").wait_for()
    timeline = page.locator(".moul-timeline").inner_text()
    assert "Stopped" in timeline and "Did not run" not in timeline


def test_a_completed_parent_leads_to_its_dead_children_which_are_retried_together(flows, page):
    parent = Job.objects.get(worker=import_rows.name)
    (stranger,) = bury("bad row")
    assert states(parent) == ["completed"]
    page.goto(f"{JOBS}?q=worker:import_rows")
    page.get_by_role("link", name="2 children discarded").wait_for()
    page.goto(url_of(parent))
    assert page.locator("[data-key=Children] .moul-discarded").count() == 2
    page.get_by_role("link", name="2 of its children").click()
    page.wait_for_url(f"{JOBS}?*")
    page.get_by_label("Select this page").check()
    page.select_option("[name=action]", "retry")
    press(page, "Go")
    page.get_by_text("Retried 2 jobs.").wait_for()
    assert Job.objects.get(state="discarded") == stranger


def test_a_schedules_form_previews_its_runs_and_undoes_nobodys_change(page):
    schedule = echo.schedule("report", cron="@daily")
    page.goto(f"{SCHEDULES}?edit={schedule.id}")
    page.get_by_label("Cron expression").fill("30 6 * * mon")
    page.get_by_label("Time zone").fill("Asia/Tokyo")
    press(page, "Preview")
    page.get_by_role("heading", name="Once saved").wait_for()
    runs = page.locator("#moul-runs li").all_inner_texts()
    assert [(run[:3], run[-12:]) for run in runs] == [("Mon", "06:30:00 JST")] * 5

    echo.schedule("report", cron="@hourly")
    press(page, "Save")
    page.get_by_text("someone has changed this schedule").wait_for()
    assert page.get_by_label("Cron expression").input_value() == "0 * * * *"
    assert Schedule.objects.get().cron == "0 * * * *"
    page.get_by_label("Cron expression").fill("")
    page.get_by_label("Or an interval").fill("90")
    press(page, "Save")
    page.get_by_text("Changed the timing").wait_for()
    assert Schedule.objects.get().every == 90


def test_on_a_phone_the_first_screen_has_jobs_and_a_stale_page_says_so_anywhere(page):
    (job,) = bury("boom")
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(JOBS)
    assert page.get_by_role("link", name=job.id).bounding_box()["y"] < 600
    page.get_by_text("Filters", exact=True).click()
    assert page.get_by_label("Queue", exact=True).is_visible()

    page.clock.install()
    page.goto(OVERVIEW)
    page.context.clear_cookies()
    refresh(page)
    notice = page.get_by_text("These figures are out of date")
    notice.wait_for()
    for top in 0, 500:
        page.evaluate(f"scrollTo(0, {top})")
        assert 0 <= notice.bounding_box()["y"] < 680
