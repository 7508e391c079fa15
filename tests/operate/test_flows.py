"""What an operator sees of a flow, and rerunning it: in the admin, the command line and REST."""

import json
import os
import pty
import sys
from datetime import timedelta
from io import StringIO

import pytest
from django.contrib.auth.models import Permission, User
from django.core.management import CommandError, call_command

from django_moul import Discard, current_job, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests.admin.pages import form_with, url_of, words
from tests.api.conftest import KEY, Api
from tests.app.workers import echo
from tests.events import happened, record
from tests.flows import scripts


def decline(token):
    error = ValueError(f"<b>declined</b> for {token}")
    error.card = "4242-4242"
    raise error


@worker
def booking(token: str, gives_up: bool = False):
    job = current_job()
    job.undo("release", echo.prepare("released"))
    try:
        job.step("card", decline, token)
    except ValueError:
        job.step("invoice", record, "invoiced")
    if job.patched("notices"):
        job.enqueue("notice", echo.prepare())
    if gives_up:
        raise Discard("no room")
    job.run("guide", echo.using(delay=timedelta(days=1)).prepare())


@pytest.fixture
def api(db):
    return Api(headers={"X-Admin-Key": KEY})


@pytest.fixture
def flow(db):
    return started(booking.enqueue("hunter2-token"))


@pytest.fixture
def held(db):
    job = scripts.start(lambda job: [job.step("charge", int), job.sleep("month", 60)])
    scripts.deploy(job, lambda job: [job.step("bill", record, "billed"), job.sleep("month", 60)])
    drain(advance=61)
    return scripts.fresh(job)


def started(job):
    drain()
    return scripts.fresh(job)


def command(*arguments):
    output = StringIO()
    call_command("moul_worker", *arguments, stdout=output, stderr=StringIO())
    return output.getvalue()


def steps(api, job, query=""):
    return api("GET", f"default/records/{job.id}/steps{query}").json()


def rerun_form(client, job, step):
    (key,) = [key for key, name in client.get(url_of(job)).context["rerun_from"] if name == step]
    return client.post(url_of(job), {"action": "rerun", "entry": key})


def test_a_failure_and_an_undo_are_shown_without_secrets(admin_client, flow):
    page = admin_client.get(url_of(flow))
    as_user = admin_client.get(f"/api/moul/default/records/{flow.id}/steps")
    as_json = command("steps", flow.id, "--json")
    for text in words(page), command("steps", flow.id):
        assert "Failed, and the flow went on" in text and "declined" in text
        assert "Stored an undo, which runs if the flow is discarded" in text
    for items in as_user.json()["items"], json.loads(as_json):
        kinds = ["undo", "failure", "step", "patch", "enqueue", "children"]
        assert [item["kind"] for item in items] == kinds
        assert items[0]["undo"] == "stored"
        assert items[1]["error"].startswith("ValueError: <b>declined</b>")
        assert Job.objects.get(pk=items[4]["job_id"]).worker == echo.name
    for text in page.text, as_user.text, as_json, command("steps", flow.id):
        assert "hunter2" not in text and "4242-4242" not in text
    assert "<b>declined" not in page.text


def test_an_undo_shows_what_became_of_it(admin_client, api, flow):
    undone = started(booking.enqueue("hunter2-token", gives_up=True))
    undo = steps(api, undone)["items"][0]
    assert undo["undo"] == "completed"
    assert Job.objects.get(pk=undo["job_id"]).result == "released"
    assert url_of(Job(id=undo["job_id"])) in admin_client.get(url_of(undone)).text
    drain(advance=timedelta(days=2))
    assert steps(api, flow)["items"][0]["undo"] == "dropped"


def test_cancelling_says_that_it_starts_the_undos(admin_client, flow):
    page = admin_client.post(url_of(flow), {"action": "cancel"})
    assert f"Flows whose undos will run: 1 {flow.worker}" in words(page)


def test_an_undone_flow_refuses_a_plain_retry_and_says_why(admin_client, api):
    undone = started(booking.enqueue("hunter2-token", gives_up=True))
    form = form_with(admin_client.get(url_of(undone)), "Retry") | {"confirmed": ""}
    assert "An undo of" in words(admin_client.post(url_of(undone), form, follow=True))
    refusal = api("POST", f"default/records/{undone.id}/retry")
    assert refusal.status_code == 409 and "An undo of" in refusal.json()["message"]
    with pytest.raises(CommandError, match="An undo of"):
        command("retry", "default", undone.id)
    assert scripts.fresh(undone).state == "discarded"


def test_a_held_flow_shows_both_places_and_can_look_again(admin_client, api, held):
    page = admin_client.get(url_of(held))
    shown = api("GET", f"default/records/{held.id}").json()["held"]
    for text in words(page), shown, command("steps", held.id), command("list"):
        assert "FlowHeld" in text and "bill" in text and "month" in text
    assert "FlowHeld" in command("status")

    for look_again in (
        lambda: admin_client.post(url_of(held), form_with(page, "Look again")),
        lambda: api("POST", f"default/records/{held.id}/retry"),
        lambda: command("retry", "default", held.id),
    ):
        look_again()
        assert scripts.fresh(held).state == "available"
        assert started(held).waits_for == "code"
    assert not happened("billed")


def test_the_admin_asks_before_it_reruns_and_names_the_children(admin_client, flow):
    child = Job.objects.get(state="scheduled")
    question = rerun_form(admin_client, flow, "invoice")
    assert "invoice" in words(question) and child.id in words(question)
    assert scripts.fresh(flow).state == "waiting"

    form = form_with(question, "Yes, rerun")
    assert "Reran the job" in words(admin_client.post(url_of(flow), form, follow=True))
    drain()
    assert len(happened("invoiced")) == 2
    assert scripts.fresh(child).cancelled_at

    # A page from before that rerun no longer says what would be forgotten.
    stale = admin_client.post(url_of(flow), form | {"nonce": "other"}, follow=True)
    assert "Nothing was done" in words(stale)
    assert drain() == 0


def test_the_admin_asks_again_if_the_flow_has_taken_more_steps(admin_client):
    job = scripts.start(lambda job: [job.sleep("trial", 60), job.step("bill", record, "billed")])
    form = form_with(rerun_form(admin_client, job, "trial"), "Yes, rerun")
    drain(advance=61)
    assert "forgets 2 entries" in words(admin_client.post(url_of(job), form))
    assert scripts.fresh(job).state == "completed"


def test_only_those_who_may_change_jobs_can_rerun(client, flow):
    user = User.objects.create_user("viewer", is_staff=True)
    user.user_permissions.add(Permission.objects.get(codename="view_job"))
    client.force_login(user)
    assert "Rerun" not in words(client.get(url_of(flow)))
    assert rerun_form(client, flow, "invoice").status_code == 403
    path = f"/api/moul/default/records/{flow.id}"
    assert (
        client.post(f"{path}/retry", {"from_step": "card"}, "application/json").status_code == 403
    )
    assert client.get(f"{path}/steps").status_code == 200
    user.user_permissions.clear()
    assert client.get(f"{path}/steps").status_code == 403


@pytest.mark.parametrize(("typed", "invoices"), [(" Yes\n", 2), ("\n", 1)])
def test_the_command_asks_before_it_reruns(flow, monkeypatch, typed, invoices):
    arguments = ["retry", "default", flow.id, "--from-step", "invoice"]
    with pytest.raises(CommandError, match="add --noinput"):
        command(*arguments)
    assert "Would rerun up to 1 job" in command(*arguments, "--dry-run")
    keyboard, terminal = pty.openpty()
    with open(keyboard), open(terminal) as stdin:
        os.write(keyboard, typed.encode())
        monkeypatch.setattr(sys, "stdin", stdin)
        try:
            command(*arguments)
        except CommandError as error:
            assert str(error) == "Nothing was rerun."
    drain()
    assert len(happened("invoiced")) == invoices


def test_without_ids_the_command_reruns_only_flows_that_are_stuck(held):
    completed = scripts.start(lambda job: job.step("charge", record, "charged"))
    assert "Reran 1 job" in command("retry", "default", "--from-step", "charge", "--noinput")
    drain()
    assert len(happened("billed")) == len(happened("charged")) == 1
    with pytest.raises(CommandError, match="1 job could not be rerun"):
        command("retry", "default", completed.id, "--from-step", "chrage", "--noinput")


def test_rest_reruns_from_a_step(api, flow):
    path = f"default/records/{flow.id}/retry"
    for body in {"from_step": None}, {"from_step": ""}, {"from_step": 1}, {"from": "card"}, []:
        assert api("POST", path, body).status_code == 400
    assert api("POST", f"{path}?from_step=invoice").status_code == 400
    assert api("POST", path, {"from_step": "invioce"}).status_code == 409
    assert scripts.fresh(flow).state == "waiting"
    assert api("POST", path, {"from_step": "invoice"}).json()["state"] == "available"
    drain()
    assert len(happened("invoiced")) == 2


def test_rest_pages_through_a_long_journal(api):
    job = scripts.start(lambda job: [job.step(f"step {n}", int, n) for n in range(130)])
    latest = steps(api, job)
    earliest = steps(api, job, f"?before={latest['before']}")
    assert [item["value"] for item in earliest["items"] + latest["items"]] == list(range(130))
    assert earliest["before"] is None


def test_a_stored_failure_is_readable_though_its_step_has_a_secret_name(db):
    def body(job):
        try:
            job.step("card", decline, "ann")
        except ValueError:
            job.sleep("cool off", 60)
            raise

    job = scripts.start(body)
    drain(advance=61, raise_errors=False)
    assert scripts.fresh(job).error == "ValueError: <b>declined</b> for ann"
