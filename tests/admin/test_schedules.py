"""Schedules as operators and other services reach them: the admin, the command line and REST."""

import json
import time
from io import StringIO

import pytest
from django.contrib.admin.models import LogEntry
from django.core.management import call_command

from django_moul.models import Job, Schedule
from django_moul.testing import drain
from tests.admin.pages import form_with, words
from tests.app.workers import echo

PAGE = "/admin/django_moul/schedule/"
API = "/api/moul/schedules"


@pytest.fixture
def stored(db, own_schedules):
    return echo.schedule("<b>Nightly</b>", cron="@daily", args={"value": {"token": "hunter2"}})


def act(client, action, schedule, **fields):
    return client.post(PAGE, {"action": action, "schedule": schedule.id, **fields}, follow=True)


def test_the_page_lists_and_searches_both_kinds(admin_client, schedule, stored):
    for number in range(60):
        echo.schedule(f"other {number}", every=60)
    page = admin_client.get(PAGE)
    assert "62 schedules" in words(page)
    assert "hunter2" not in page.text and "<b>Nightly" not in page.text
    assert "other 9" in words(admin_client.get(PAGE, {"p": 2}))
    found = words(admin_client.get(PAGE, {"q": " NIGHTLY "}))
    assert "1 schedule " in found and "0 0 * * * (UTC)" in found


@pytest.mark.parametrize("kind", ["schedule", "stored"])
def test_any_schedule_can_be_paused_resumed_and_run(admin_client, request, kind):
    schedule = request.getfixturevalue(kind)
    rows = Schedule.with_declared.filter(pk=schedule.id)
    assert "Paused the schedule" in words(act(admin_client, "pause", schedule))
    assert rows.get().next_run is None
    act(admin_client, "run", schedule)
    assert drain() == 1
    assert "completed" in words(act(admin_client, "resume", schedule))
    assert rows.get().next_run


def test_only_the_timing_of_a_stored_schedule_can_be_changed(admin_client, schedule, stored):
    assert 'value="0 0 * * *"' in admin_client.get(PAGE, {"edit": stored.id}).text
    refused = act(admin_client, "retime", stored, cron="0 6 * * *", timezone="Europe/Berln")
    assert "Did you mean" in words(refused)
    act(admin_client, "retime", stored, every=" 90 ", worker="other", args="{}")
    changed = Schedule.objects.get()
    assert (changed.every, changed.cron) == (90, None)
    assert (changed.worker, changed.args) == (stored.worker, stored.args)
    assert act(admin_client, "delete", schedule).status_code == 400
    act(admin_client, "delete", stored)
    assert "changed or gone" in words(act(admin_client, "run", stored))


def test_a_search_finds_arguments_and_any_letter_case_but_no_secret(admin_client, schedule):
    echo.schedule("Müller", every=60, args={"value": {"to": "zoë@example.com", "token": "hunter2"}})
    for text, count in [("MÜLLER", 1), ("ZOË@ every 60", 1), ('value={"to":', 1), ("hunter2", 0)]:
        assert admin_client.get(PAGE, {"q": text}).context["total"] == count, text


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({}, "Give either a cron expression or an interval."),
        ({"cron": "@daily", "every": "60"}, "Give either a cron expression or an interval."),
        ({"every": "1h"}, "Enter a number."),
        ({"every": "60", "spread": "-1"}, "greater than or equal to 0"),
        ({"cron": "61 * * * *"}, "This must be a cron expression"),
        ({"cron": "@daily", "timezone": "PST"}, "Give a region and a city"),
        ({"cron": "@daily", "timezone": "Asia/Mumbai"}, "Give a region and a city"),
        ({"cron": "@daily", "timezone": "new york"}, "America/New_York"),
    ],
)
def test_the_form_says_in_its_own_words_what_is_wrong(admin_client, stored, fields, why):
    assert why in words(act(admin_client, "retime", stored, **fields))
    assert Schedule.objects.get().cron == "0 0 * * *"


def test_a_button_does_nothing_to_a_schedule_that_has_changed(admin_client, stored):
    form = form_with(admin_client.get(PAGE), "Run now")
    echo.schedule(stored.name, cron="@daily", args={"value": "something else"})
    assert "changed or gone" in words(admin_client.post(PAGE, form, follow=True))
    assert not Job.objects.exists()


def test_messages_and_the_log_name_the_tenant(admin_client, stored):
    Schedule.objects.update(scope="acme")
    for action in "run", "pause", "resume":
        assert "Nightly&lt;/b&gt; of acme" in words(act(admin_client, action, stored))
    assert set(LogEntry.objects.values_list("object_repr")) == {
        (f"schedule {stored.name} of acme",)
    }


def test_a_viewer_can_change_nothing(staff, stored):
    client = staff("view_job")
    assert "Run now" not in words(client.get(PAGE))
    for action in ("run", "pause", "retime", "delete"):
        assert act(client, action, stored).status_code == 403
    assert client.delete(f"{API}?name=x").status_code == 403
    assert client.get(API, {"scope": "other"}).status_code == 403
    assert "hunter2" not in client.get(API).text


def test_the_command_lists_them(schedule, stored):
    def output(*arguments):
        call_command("moul_worker", "schedules", *arguments, stdout=(text := StringIO()))
        return text.getvalue()

    assert "(declared)" in output() and stored.name in output()
    assert [each["name"] for each in json.loads(output("--json", "--search", "night"))] == [
        stored.name
    ]


def test_rest_stores_lists_and_deletes_within_a_scope(db, client, settings):
    settings.MOUL = {"ADMIN_KEY": "key"}
    client.defaults["HTTP_X_ADMIN_KEY"] = "key"
    body = {"name": "r", "worker": echo.name, "every": 60, "args": {"value": 1}, "fair": "acme"}
    made = client.post(API, body | {"scope": "acme"}, "application/json")
    assert made.json()["next_run"]
    refused = client.post(API, body | {"every": "60"}, "application/json")
    assert refused.status_code == 400 and "every" in refused.text
    assert client.get(API).json()["items"] == []
    assert client.get(API, {"scope": "acme"}).json()["items"] == [made.json()]
    assert drain(advance=60) == 1
    assert Job.objects.get().fair == "acme"
    assert client.delete(f"{API}?name=r").status_code == 404
    assert client.delete(f"{API}?name=r&scope=acme").status_code == 204


def test_a_run_that_is_overdue_is_marked(admin_client):
    echo.schedule("report", every=60)
    assert "was due" not in words(admin_client.get(PAGE))
    Schedule.objects.update(next_tick=time.time() - 600)
    assert "was due 10 min ago" in words(admin_client.get(PAGE))
