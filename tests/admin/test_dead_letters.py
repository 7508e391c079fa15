import re

from django.contrib.admin.models import LogEntry

from tests.admin.jobs import bury, flaky, states
from tests.admin.pages import DEAD_LETTERS, form_with, words
from tests.app.workers import echo, fail


def test_retry_these_takes_one_group_in_the_chosen_queue(admin_client):
    group = bury("order 1", "order 2", queue="mail")
    others = [
        *bury("order 3"),
        *bury("no stock", queue="mail"),
        *bury("order 4", of=flaky),
    ]
    assert re.search(rf"order … {fail.name}:\d+ 3 ", words(admin_client.get(DEAD_LETTERS)))
    form = {"worker": fail.name, "cause": "ValueError: order …", "count": 2}
    page = admin_client.post(f"{DEAD_LETTERS}?queue=mail", form, follow=True)
    assert "Retried 2 jobs." in words(page)
    assert states(*group, *others) == ["available"] * 2 + ["discarded"] * 3
    assert "ValueError: order …, queue mail" in LogEntry.objects.get(object_id=None).object_repr


def test_cancelled_jobs_are_a_group_that_can_be_retried_on_purpose(admin_client):
    (job := echo.enqueue()).cancel()
    assert "Retry anyway" in words(admin_client.get(DEAD_LETTERS))
    admin_client.post(DEAD_LETTERS, form_with(admin_client.get(DEAD_LETTERS), "Retry anyway"))
    assert states(job) == ["available"]


def test_a_form_that_names_no_group_retries_nothing(admin_client):
    (job,) = bury("boom")
    assert admin_client.post(DEAD_LETTERS, {"worker": fail.name}).status_code == 400
    assert states(job) == ["discarded"]


def test_a_group_that_is_no_longer_as_the_page_showed_it_asks_again(admin_client):
    first, *others = bury("order 1", "order 2", "order 3")
    form = form_with(admin_client.get(DEAD_LETTERS), "Retry these")
    first.delete()
    assert "Retry 2 jobs?" in words(admin_client.post(DEAD_LETTERS, form))
    assert states(*others) == ["discarded"] * 2
