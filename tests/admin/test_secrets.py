"""No page, answer or listing gives a user a job's secrets."""

import json
from io import StringIO

import pytest
from django.conf import settings
from django.core.management import CommandError, call_command
from django.test import Client

from django_moul import current_job, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests.admin.pages import DEAD_LETTERS, JOBS, OVERVIEW, url_of
from tests.internals import base

SECRET = "swordfish"


@worker(max_attempts=1)
def call_partner(url, headers, iban, max_tokens):
    raise ValueError(f"{iban} was refused by {url}")


@worker(max_attempts=1)
def sync_pages():
    answer = current_job().step(
        "sign in", lambda: {"access_token": f"{SECRET}six", "bio": "茶" * 4000}
    )
    current_job().step("check auth", lambda: {"status": "refused", "by": "partner"})
    code = current_job().step("otp", str, f"{SECRET}seven")
    for page in range(150):  # More than a job's page shows, or than are all read.
        current_job().step(f"page {page}", int)
    raise ValueError(f"{answer['access_token']} {code} was refused by the partner")


def log_in(user, password):
    raise ValueError(f"{user} does not have the password {password}")


@pytest.fixture
def jobs(db, settings):
    settings.TASKS = {"default": {"BACKEND": "django_moul.backend.MoulBackend"}}
    url = f"https://ann@example.com:{SECRET}/one@partner.example/pay?api_key={SECRET}two"
    call_partner.enqueue(url, [["Authorization", f"Bearer {SECRET}three"]], f"{SECRET}four", 4096)
    base.task(log_in).enqueue("annabel", f"{SECRET}five")
    sync_pages.enqueue()
    drain(raise_errors=False)
    return list(Job.objects.order_by("sequence"))


def test_a_user_reads_no_secret_in_the_admin_or_over_rest(staff, jobs):
    client = staff("view_job")
    with_arguments = [JOBS, "/api/moul/default/records"]
    for url in [*with_arguments, OVERVIEW, DEAD_LETTERS, *map(url_of, jobs)]:
        page = client.get(url).text
        assert "was refused by" in page or "does not have" in page
        assert SECRET not in page, url
        assert url not in with_arguments or ("4096" in page and "annabel" in page)
    assert SECRET not in client.get(f"/api/moul/default/records/{jobs[0].id}").text


def test_a_step_with_a_secret_sounding_name_does_not_garble_the_cause(jobs):
    assert jobs[2].cause == "ValueError: ******** ******** was refused by the partner"


def test_the_admin_key_reads_everything(jobs):
    client = Client(headers={"X-Admin-Key": settings.MOUL["ADMIN_KEY"]})
    job = client.get(f"/api/moul/default/records/{jobs[0].id}").json()
    assert (job["args"], job["errors"]) == (jobs[0].args, jobs[0].errors)


@pytest.mark.parametrize("form", [[], ["--json"]])
@pytest.mark.parametrize("subcommand", ["list", "list-failed", "status"])
def test_the_terminal_shows_no_secret(jobs, subcommand, form):
    call_command("moul_worker", subcommand, *form, stdout=(out := StringIO()))
    assert "was refused by" in out.getvalue() and SECRET not in out.getvalue()


def test_a_script_can_ask_for_failed_jobs_as_they_are_stored(jobs):
    call_command("moul_worker", "list-failed", "--json", "--unmasked", stdout=(out := StringIO()))
    found = {job["id"]: (job["args"], job["errors"]) for job in json.loads(out.getvalue())}
    assert found == {job.id: (job.args, job.errors) for job in jobs}
    with pytest.raises(CommandError, match="--unmasked needs --json"):
        call_command("moul_worker", "list-failed", "--unmasked")


def test_no_search_tells_whether_a_guess_is_right(jobs):
    for guess in SECRET, f"{SECRET}four", f"headers={SECRET}", f"args={SECRET}five", "fish/one":
        assert not Job.objects.search(guess)
    assert list(Job.objects.search("user=annabel")) == jobs[1:2]
    assert list(Job.objects.search("partner.example max_tokens=4096")) == jobs[:1]
