"""A flow's timeline, its buttons, and the graph of a workflow."""

import json
from datetime import UTC, datetime, timedelta
from io import StringIO

import pytest
from django.core.management import call_command
from freezegun import freeze_time

from django_moul import current_job, emit, enqueue_many, worker
from django_moul.models import Event, Job
from django_moul.testing import drain
from tests.admin.jobs import states
from tests.admin.pages import JOBS, form_with, url_of, words
from tests.api.conftest import KEY
from tests.app.workers import echo, fail
from tests.flows import scripts
from tests.internals import graph, running_job


@worker
def review(token: str = "hunter2"):
    job = current_job()
    job.step("charge", dict, receipt="<b>17</b>")
    answer = job.wait_for("review", ["approved", f"refused:{token}"], timedelta(days=1))
    job.run("pack", echo.prepare("parcel"))
    job.sleep("settle", timedelta(days=7))
    job.sleep("again", timedelta(days=7))
    return answer and [answer.name, answer.value]


@worker
def parent(good: int, bad: int = 0):
    children = [echo.prepare()] * good + [fail.using(max_attempts=1).prepare()] * bad
    current_job().run_many("parts", children)


@pytest.fixture
def flow(db):
    job = review.enqueue("hunter2")
    drain()
    return job


def emit_form(client, job):
    page = client.post(url_of(job), form_with(client.get(url_of(job)), "Emit an event…"))
    assert "hunter2" not in page.text
    return form_with(page, "Emit")


def boxes(client, job):
    """The rows of the graph, each box as its title and states."""
    rows = {}
    for box in client.get(url_of(job)).context["graph"]["boxes"]:
        rows.setdefault(box.y, []).append((box.short_title, *(state.text for state in box.states)))
    return [sorted(row) for row in rows.values()]


def test_one_timeline_tells_the_whole_story_without_secrets(admin_client, flow):
    emit("refused:hunter2", {"by": "ann", "password": "swordfish"})
    drain()
    response = admin_client.get(url_of(flow))
    story = words(response).partition("Timeline")[2]
    told = ["settle: Sleeping until", "pack: Ran 1 child", "parcel", "review: Received refused:"]
    told += ["ann", "charge: Done", "Enqueued"]
    assert sorted(told, key=story.index) == told
    assert not [text for text in ("hunter2", "swordfish", "<b>17") if text in response.text]

    drain(advance=timedelta(days=15))
    unanswered = review.enqueue("other")
    drain(advance=timedelta(days=9))
    assert "settle: Slept for" in words(admin_client.get(url_of(unanswered)))
    assert "review: Timed out waiting for" in words(admin_client.get(url_of(unanswered)))


def test_the_pages_rest_and_the_command_say_what_a_job_waits_for(admin_client, flow):
    def listed(*options):
        output = StringIO()
        call_command("moul_worker", "list", *options, stdout=output)
        return output.getvalue()

    for text in words(admin_client.get(url_of(flow))), words(admin_client.get(JOBS)), listed():
        assert "Waiting for approved or refused:" in text
        assert " until 20" in text
        assert "hunter2" not in text
    assert json.loads(listed("--json"))[0]["waiting_for"]["step"] == "review"

    records = "/api/moul/default/records"
    assert "hunter2" not in admin_client.get(records).text
    assert admin_client.get(records).json()["items"][0]["waiting_for"]["kind"] == "event"
    wait = admin_client.get(f"{records}/{flow.id}", headers={"X-Admin-Key": KEY}).json()
    assert wait["waiting_for"]["events"] == ["approved", "refused:hunter2"]
    flow.cancel()
    assert "waiting_for" not in admin_client.get(f"{records}/{flow.id}").json()


def test_a_wait_is_answered_once_and_in_its_own_scope(admin_client, monkeypatch):
    monkeypatch.setattr(running_job, "current_scope", lambda: current_job().meta["tenant"])
    job = review.using(meta={"tenant": "acme"}).enqueue("hunter2")
    other_tenant = review.using(meta={"tenant": "zeta"}).enqueue("hunter2")
    drain()
    first = emit_form(admin_client, job) | {"event": 1, "value": '\ufeff {"by": "Zoë"} '}
    second_tab = emit_form(admin_client, job) | {"event": 0}
    for _ in range(2):
        assert "Emitted refused:" in words(admin_client.post(url_of(job), first, follow=True))
    assert "already" in words(admin_client.post(url_of(job), second_tab, follow=True))
    assert list(Event.objects.values_list("scope", "name", "value")) == [
        ("acme", "refused:hunter2", {"by": "Zoë"})
    ]
    drain()
    assert states(job, other_tenant) == ["scheduled", "waiting"]
    assert "hunter2" not in admin_client.get(url_of(job, "history")).text


def test_no_event_is_offered_or_taken_once_it_could_not_end_the_wait(admin_client, flow):
    form = emit_form(admin_client, flow) | {"event": 0}
    with freeze_time(datetime.now(UTC) + timedelta(days=2)):
        page = words(admin_client.post(url_of(flow), form, follow=True))
    assert "Nothing was emitted" in page and "Its wait has timed out" in page
    assert "Emit an event" not in page and not Event.objects.exists()

    form = emit_form(admin_client, flow) | {"event": 0}
    emit("refused:hunter2")
    page = words(admin_client.post(url_of(flow), form, follow=True))
    assert "Nothing was emitted" in page and "Its event has arrived already" in page
    assert "Emit an event" not in page and Event.objects.count() == 1


def test_a_parent_says_how_many_children_are_left_and_shows_a_result_of_1(admin_client):
    def body(job):
        job.run("count", echo.prepare(1))
        job.run_many("parts", [*[echo.prepare()] * 4, *[echo.using(delay=60).prepare()] * 3])

    job = scripts.start(body)
    steps = StringIO()
    call_command("moul_worker", "steps", job.id, stdout=steps)
    page = words(admin_client.get(url_of(job)))
    for text in page, words(admin_client.get(JOBS)), steps.getvalue():
        assert "Waiting for 3 of 7 children" in text and "Waiting for 7" not in text
    events = admin_client.get(url_of(job)).context["timeline"]
    assert [event["value"] for event in events if event.get("step") == "count"] == ["1"]
    drain(advance=61)
    assert "parts: Ran 7 children" in words(admin_client.get(url_of(job)))


def test_a_bad_value_is_refused_by_name_and_kept_for_correcting(admin_client, flow):
    form = emit_form(admin_client, flow) | {"event": 0}
    for value in "yes", "{'by': 1}", "NaN", "[" * 5000, "[" * 100 + "]" * 100, f'"{"x" * 2**20}"':
        page = admin_client.post(url_of(flow), form | {"value": value})
        assert page.context["form"].errors["value"][0].startswith("The value ")
        assert page.context["form"]["value"].value() == value
    assert "valid choice" in words(admin_client.post(url_of(flow), form | {"event": 2}))
    assert not Event.objects.exists()


def test_waking_ends_only_the_sleep_that_the_page_showed(admin_client, flow):
    emit("approved")
    drain()
    form, second_tab = (form_with(admin_client.get(url_of(flow)), "Wake now") for _ in range(2))
    for _ in range(2):
        assert "Woke the job." in words(admin_client.post(url_of(flow), form, follow=True))
        drain()
    assert "no longer in" in words(admin_client.post(url_of(flow), second_tab, follow=True))
    assert Job.objects.values_list("state", "wait_step").get(pk=flow.id) == ("scheduled", "again")


@pytest.mark.parametrize("permission, forbidden", [("change_job", "emit"), ("emit_events", "wake")])
def test_each_button_has_its_own_permission(staff, flow, permission, forbidden):
    client = staff("view_job", permission)
    assert ("Emit an event" in words(client.get(url_of(flow)))) == (permission == "emit_events")
    assert client.post(url_of(flow), {"action": forbidden}).status_code == 403
    if permission == "emit_events":
        client.post(url_of(flow), emit_form(client, flow) | {"event": 0})
        drain()
        assert "Sleeping until" in words(client.get(url_of(flow)))
        assert "Wake now" not in words(client.get(url_of(flow)))


def test_a_workflow_is_drawn_whole_from_any_of_its_jobs_and_collapsed_where_wide(admin_client):
    first = echo.enqueue()
    parts = enqueue_many(echo.using(after=first).prepare() for _ in range(9))
    last = parent.using(after=parts).enqueue(1, bad=1)
    assert admin_client.get(url_of(echo.enqueue())).context["graph"] is None
    drain(raise_errors=False)
    rows = [
        [("echo", "completed")],
        [("echo", "9 completed")],
        [("parent", "waiting")],
        [("echo", "completed"), ("fail", "discarded")],
    ]
    assert boxes(admin_client, first) == boxes(admin_client, last) == rows
    rows[1] = [("echo", "8 completed"), ("echo", "completed")]
    assert boxes(admin_client, Job(id=parts[4])) == rows
    assert "waiting for its children" in words(admin_client.get(url_of(last)))
    first.delete()
    assert boxes(admin_client, last)[0] == [("Deleted or pruned", "deleted")]


def test_a_large_workflow_is_bounded_and_says_so(admin_client, monkeypatch):
    monkeypatch.setattr(graph, "MAX_LISTED_CHILDREN", 3)
    monkeypatch.setattr(graph, "MAX_DISTANCE", 3)
    job = latest = parent.enqueue(4, bad=2)
    drain(raise_errors=False)
    assert boxes(admin_client, job)[1] == [("parts", "4 completed", "2 discarded")]
    assert "larger than this" not in words(admin_client.get(url_of(job)))

    monkeypatch.setattr(graph, "MAX_COUNTED_CHILDREN", 5)
    assert boxes(admin_client, job)[1] == [("parts", "4 completed", "1 discarded", "1 not counted")]
    for _ in range(4):
        latest = echo.using(after=latest).enqueue()
    assert "larger than this" in words(admin_client.get(url_of(job)))


def test_a_dead_child_is_no_blocker_to_a_parent_that_handles_failures(admin_client):
    children = [fail.using(max_attempts=1).prepare(), echo.using(delay=60).prepare()]
    with pytest.raises(ValueError, match="boom"):
        scripts.start(lambda job: job.run_many("parts", children, when="finished"))
    drain()
    page = words(admin_client.get(url_of(Job.objects.get(waits_for="children"))))
    assert "cannot run until" not in page


def test_the_names_shown_are_those_that_todays_code_waits_for(admin_client):
    job = scripts.start(lambda job: job.wait_for("review", "old"))
    scripts.deploy(job, lambda job: job.wait_for("review", "new"))
    job.retry()
    drain()
    assert "Waiting for new" in words(admin_client.get(url_of(job)))


def test_a_waiting_flow_does_not_look_as_if_it_never_ran(admin_client, flow):
    page = words(admin_client.get(url_of(flow)))
    assert "Up to 20 between waits, none used. A run that ends in a wait does not count." in page
    assert "Attempts 0 of 20" in words(admin_client.get(url_of(echo.enqueue())))
