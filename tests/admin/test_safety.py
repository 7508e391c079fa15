import re

import pytest
from django.contrib.admin.models import LogEntry
from django.test import Client

from django_moul import current_job, pause, worker
from django_moul.models import Job, Pause
from django_moul.testing import drain
from tests.admin.jobs import bury, states
from tests.admin.pages import DEAD_LETTERS, JOBS, OVERVIEW, REFRESH, bulk, url_of, words
from tests.app.workers import fail

MARKUP = "\"'><marquee>"


@worker(max_attempts=1)
def marked_up(value):
    current_job().step(MARKUP, str, MARKUP)
    current_job().progress(1, 2, MARKUP)
    raise ValueError(MARKUP)


def views(job):
    return [OVERVIEW, JOBS, DEAD_LETTERS, url_of(job), url_of(job, "history")]


def changes(job, schedule):
    """Each action's permission, address and form."""
    return [
        ("change_job", url_of(job), {"action": "retry"}),
        ("change_job", url_of(job), {"action": "cancel"}),
        ("change_job", JOBS, bulk("retry", job)),
        ("change_job", JOBS, bulk("retry_cancelled_too", job)),
        ("change_job", JOBS, bulk("cancel", job)),
        (
            "change_job",
            DEAD_LETTERS,
            {"worker": fail.name, "cause": "ValueError: boom", "confirmed": ""},
        ),
        ("delete_job", JOBS, bulk("delete_selected", job)),
        ("delete_job", url_of(job, "delete"), {}),
        ("manage_queues", OVERVIEW, {"action": "pause", "queue": "default"}),
        ("manage_queues", OVERVIEW, {"action": "resume", "queue": "default"}),
        ("manage_queues", OVERVIEW, {"action": "run", "schedule": schedule.id}),
    ]


def is_untouched(job):
    return [*Job.objects.values_list("id", "state")] == [(job.id, "discarded")] and not (
        Pause.objects.exists() or LogEntry.objects.exists()
    )


def test_a_view_only_user_sees_everything_and_changes_nothing(staff, schedule):
    client, (job,) = staff("view_job"), bury("boom")
    for url in views(job):
        assert not re.search(r"\b(Retry|Pause|Run now|Delete)\b", words(client.get(url)))
    for _, url, form in changes(job, schedule):
        client.post(url, form)
    assert is_untouched(job)


@pytest.mark.parametrize("permission", ["change_job", "delete_job", "manage_queues"])
def test_each_permission_allows_its_own_actions_and_no_others(staff, schedule, permission):
    client = staff("view_job", permission)
    for number in range(len(changes(*bury("boom"), schedule))):
        needed, url, form = changes(*bury("boom"), schedule)[number]
        client.post(url, form)
        assert bool(LogEntry.objects.all().delete()[0]) == (needed == permission), form


def test_staff_without_permission_and_strangers_see_nothing(staff, schedule):
    client, (job,) = staff("add_job"), bury("boom")
    for url in [*views(job), url_of(job, "delete"), f"{JOBS}unknown/change/", f"{JOBS}add/"]:
        assert client.get(url, headers=REFRESH).status_code == 403
        assert Client().get(url, headers=REFRESH).url.startswith("/admin/login/")
    for _, url, form in changes(job, schedule):
        assert client.post(url, form).status_code == 403
    assert "Background jobs" not in words(client.get("/admin/"))


def test_no_action_works_by_get_or_without_a_csrf_token(admin_user, schedule):
    client, (job,) = Client(enforce_csrf_checks=True), bury("boom")
    client.force_login(admin_user)
    for _, url, form in changes(job, schedule):
        client.get(url, form)
        assert client.post(url, form).status_code == 403
    assert is_untouched(job)


def test_markup_stays_text_and_nothing_is_inline(admin_client):
    job = marked_up.using(meta={MARKUP: MARKUP}).enqueue(MARKUP)
    drain(raise_errors=False)
    pause("default", marked_up.name)
    pages = [admin_client.get(url) for url in views(job)[:-1]]
    pages += [admin_client.get(url, {"queue": MARKUP}) for url in (JOBS, DEAD_LETTERS)]
    form = {"action": "delete_selected", "_selected_action": [job.id, MARKUP], "index": 0}
    pages.append(admin_client.post(JOBS, form))
    pages.append(admin_client.get(JOBS, {"q": MARKUP, "cause": MARKUP, "raised_in": MARKUP}))
    pages.append(admin_client.get(OVERVIEW, {"find": MARKUP}))
    for page in pages:
        assert "&lt;marquee&gt;" in page.text and "<marquee" not in page.text
        assert not re.search(r"<style|\sstyle=|<script(?![^>]* src=)|\son\w+=", page.text)
    assert states(job) == ["discarded"]
