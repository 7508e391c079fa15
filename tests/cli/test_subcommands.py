import json
import shlex
from contextlib import suppress
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder

from django_moul import enqueue_many
from django_moul.models import Job
from django_moul.testing import drain
from tests.admin.jobs import flaky
from tests.app.workers import echo, fail
from tests.internals import SUBCOMMANDS, Command

pytestmark = pytest.mark.django_db


def run(line, **options):
    call_command("moul_worker", *shlex.split(line), stdout=(out := StringIO()), **options)
    return out.getvalue()


def dead(message="boom", queue="mail"):
    job = fail.using(queue=queue, max_attempts=1).enqueue(message)
    with suppress(ValueError):
        drain()
    return job


def states(*jobs):
    return [Job.objects.get(pk=job.id).state for job in jobs]


def test_list_failed_shows_each_job_and_then_the_causes():
    jobs = [dead("No user 1"), dead("No user 22"), dead("Timed out"), dead(queue="other")]
    listing, causes = run("list-failed mail").split("\n\n")
    assert [line.split()[0] for line in listing.splitlines()[1:]] == [j.id for j in jobs[:3]]
    assert causes.splitlines()[2].split(None, 3) == [
        "2",
        "mail",
        fail.name,
        "ValueError: No user …",
    ]
    assert "4 failed jobs" in run("list-failed")
    assert run(f"list-failed --worker {echo.name}") == "No failed jobs match.\n"


def test_list_failed_mentions_failing_jobs_that_are_due_again():
    flaky.using(queue="mail").enqueue()
    drain(raise_errors=False)
    Job.objects.update(state="available")  # As a node leaves it behind a backlog or a pause.
    assert "Not counted: 1 job still retrying" in run("list-failed mail")
    assert "--include-retryable" not in run("retry mail")  # It has no back-off to end.
    Job.objects.update(state="scheduled")  # As a node leaves one that it cannot run.
    assert "Not counted: 1 job still retrying; see --include-retryable" in run("retry mail")


def test_list_failed_gives_json_with_tracebacks():
    assert json.loads(run("list-failed --json")) == []
    jobs = [dead("Timed out"), dead("timed out again"), dead()]
    found = json.loads(run("list-failed", json=True, error="TIMED OUT"))
    assert [job["id"] for job in found] == [job.id for job in jobs[:2]]
    assert "raise ValueError" in found[0]["errors"][0]["traceback"]


@pytest.mark.parametrize("line", ["list-failed", "list-failed --json", "status", "status --json"])
def test_escape_codes_stay_text(line):
    dead("red \x1b[31m \x9b \r \u202e end")
    output = run(line)
    assert "[31m" in output
    assert output.replace("\n", "").isprintable()


def test_retry_takes_what_the_filters_match_and_counts_the_cancelled():
    jobs = [dead("No user 1"), dead("Timed out"), dead(queue="other")]
    jobs.append(echo.using(queue="mail").enqueue())
    jobs[-1].cancel()
    assert run("retry mail --dry-run").startswith("Would retry 2 jobs in mail.\nLeft out 1 job ")
    assert run("retry mail --error 'ValueError: No user …'") == "Retried 1 job in mail.\n"
    assert states(*jobs) == ["available", "discarded", "discarded", "discarded"]
    assert run("retry mail").startswith("Retried 1 job in mail.\nLeft out 1 job ")
    assert run("retry mail", include_cancelled=True) == "Retried 1 job in mail.\n"
    assert states(*jobs) == ["available", "available", "discarded", "available"]


def test_retry_by_id_also_hurries_a_job_that_is_not_due():
    jobs = [dead(), dead(), echo.using(queue="mail", delay=60).enqueue()]
    assert run(f"retry mail {jobs[0].id} '{jobs[2].id}\r'") == "Retried 2 jobs in mail.\n"
    assert states(*jobs) == ["available", "discarded", "available"]


def test_retry_can_end_the_back_off_of_failed_jobs_and_no_other_wait():
    jobs = [flaky.enqueue(), echo.using(delay=60).enqueue()]
    drain(raise_errors=False)
    assert "see --include-retryable" in run("retry default")
    assert run("retry default --include-retryable") == "Retried 1 job in default.\n"
    assert states(*jobs) == ["available", "scheduled"]


def test_cancel_takes_ids_or_a_filter():
    jobs = [echo.enqueue(), echo.enqueue(), fail.enqueue()]
    assert run(f"cancel default --worker {echo.name} --dry-run").startswith("Would cancel 2 jobs")
    assert run(f"cancel default {jobs[0].id}").startswith("Cancelled 1 job ")
    assert run(f"cancel default --worker {echo.name}").startswith("Cancelled 1 job ")
    assert states(*jobs) == ["discarded", "discarded", "available"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("retry mail dead nobody", "No job has the id nobody"),
        ("retry other dead", "in the queue mail, not other"),
        ("retry mail dead due", "due is available"),
        ("retry mail ''", "ids must be"),
        ("retry mail --worker ''", "worker must be"),
        ("retry mail --error ' '", "error must be"),
        ("retry ''", "queue must be"),
        ("retry", "QUEUE"),
        ("retry dead", "The queue comes first: retry mail dead"),
        ("cancel job_gone due", "The queue comes first: cancel QUEUE job_gone due"),
        ("list --since yesterday", "since must be like"),
        ("cancel mail", "give their ids"),
        ("cancel mail due dead", "dead is discarded"),
        ("pause mail --worker echo", f"Did you mean '{echo.name}'"),
        ("--queues mail list-failed", "--queues is for running"),
        ("--queues mail:0", "caps of 1 or more"),
        ("--queues mail:-5", "caps of 1 or more"),
        ("--queues 'mail default'", "no spaces"),
        ("--queues ''", "queues must be"),
        ("--queues mail --queues mail:2", "each queue once"),
        ("--concurrency 0", "concurrency must be"),
        ("--processes -1", "processes must be"),
        ("--burst --reload", "choose one"),
        ("restart", "invalid choice"),
        ("health", "No node is running"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(line, words):
    mail = echo.using(queue="mail")
    mail.using(id="dead").enqueue().cancel()
    mail.using(id="due").enqueue()
    with pytest.raises(CommandError, match=words) as raised:
        run(line)
    assert "\n" not in str(raised.value)
    assert dict(Job.objects.values_list("id", "state")) == {"dead": "discarded", "due": "available"}


def test_pause_holds_one_worker_until_that_pause_is_undone():
    job = echo.enqueue()
    assert run(f"pause default --worker {echo.name}").startswith("Paused")
    assert f"{echo.name} is paused" in run("status")
    assert f"Still paused: {echo.name}" in run("resume default")
    drain()
    assert states(job) != ["completed"]
    assert run(f"resume default --worker {echo.name}").startswith("Resumed")
    drain()
    assert states(job) == ["completed"]


def test_a_misspelt_queue_is_pointed_out():
    dead()
    assert "Did you mean 'mail'?" in run("retry Mail")
    assert "Did you mean 'mail'?" in run("pause mial")


def test_status_names_the_failing_worker_while_its_jobs_are_still_retrying():
    for job_id in enqueue_many(fail.using(delay=60).prepare(f"No user {n}") for n in range(3)):
        Job.objects.filter(pk=job_id).update(
            state="retryable", attempt=1, error="ValueError: No user 1", cause="No user …"
        )
    Job.objects.get(pk=job_id).retry()  # Due again, and behind others.
    failing = json.loads(run("status --json"))["failing"]
    assert [(g["jobs"], g["state"]) for g in failing] == [(2, "retryable"), (1, "available")]
    assert f"{fail.name}  ValueError: No user 1" in run("status")
    assert "no node serves it" in run("status")


def test_unapplied_migrations_are_one_line():
    MigrationRecorder(connection).migration_qs.filter(app="django_moul").delete()
    with pytest.raises(CommandError, match=r"Run: manage\.py migrate$"):
        run("status")


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_the_example_in_each_help_is_valid(name, capsys):
    parser = Command().create_parser("manage.py", "moul_worker")
    with pytest.raises(SystemExit):
        parser.parse_args([name, "--help"] if name else ["--help"])
    example = capsys.readouterr().out.partition("example:\n  manage.py moul_worker")[2]
    assert example
    assert parser.parse_args(example.split()).subcommand == name


@pytest.mark.parametrize("line", ["-v 2 --settings s status", "status -v 2 --settings s"])
def test_djangos_options_go_on_either_side(line):
    given = Command().create_parser("manage.py", "moul_worker").parse_args(line.split())
    assert (given.verbosity, given.settings, given.traceback) == (2, "s", False)
