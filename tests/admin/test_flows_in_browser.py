"""A flow followed in Chromium, on a real worker."""

import signal

import pytest

from tests.admin.browser import press
from tests.admin.pages import url_of
from tests.admin.test_flows import review
from tests.events import reaches, until

pytestmark = pytest.mark.browser


def test_an_operator_answers_and_wakes_a_flow_whose_worker_was_killed(page, site):
    job = review.enqueue("hunter2")
    imports = {"IMPORTS": ["tests.admin.test_flows"]}
    first = site.ready_worker(MOUL=imports)
    reaches(job, "waiting")
    first.signal_all(signal.SIGKILL)

    page.goto(url_of(job))
    press(page, "Emit an event…")
    page.get_by_label("approved").check()
    page.get_by_label("Value").fill("yes")
    press(page, "Emit")
    page.get_by_text("The value is not JSON").wait_for()
    page.get_by_label("Value").fill('"yes"')
    page.get_by_role("button", name="Emit", exact=True).dblclick()
    page.get_by_text("Emitted approved.").wait_for()
    page.get_by_text("Its event has arrived already").wait_for()
    assert not page.get_by_role("button", name="Emit an event…").count()

    site.ready_worker(MOUL=imports)
    for sleep in "settle", "again":
        until(lambda sleep=sleep: reaches(job, "scheduled").wait_step == sleep)
        page.reload()
        press(page, "Wake now")
        page.get_by_text("Woke the job.").wait_for()
    assert job.get_result(30) == ["approved", "yes"]
    page.locator(".moul-graph").get_by_role("link", name="echo").click()
    page.get_by_role("heading", name="Child of").wait_for()
