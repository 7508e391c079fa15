import json
from dataclasses import asdict

from freezegun import freeze_time

from django_moul import pause, status
from django_moul.models import Job
from tests.admin.jobs import bury
from tests.app.workers import echo, fail, hold
from tests.events import reaches, record, until
from tests.internals import dead_letters


def test_status_counts_each_state_and_names_the_pauses(db):
    bury("boom", queue="mail")
    first = echo.using(queue="mail").enqueue()
    echo.using(queue="mail", after=first).enqueue()
    echo.using(queue="mail", delay=60).enqueue()
    pause("mail", echo.name)
    pause("empty")
    empty, mail = status().queues
    assert (empty.name, empty.paused, empty.paused_workers) == ("empty", True, [])
    assert asdict(mail) | {"oldest_wait": 0} == {
        "name": "mail",
        "available": 1,
        "scheduled": 1,
        "waiting": 1,
        "executing": 0,
        "retryable": 0,
        "discarded": 1,
        "oldest_wait": 0,
        "paused": False,
        "paused_workers": [echo.name],
        "served": False,
    }


def test_a_job_waits_from_when_it_falls_due_even_with_no_node_to_notice(db):
    with freeze_time("2030-01-01 12:00:00") as clock:
        echo.using(delay=60).enqueue()
        assert status().queues[0].oldest_wait == 0
        clock.tick(90)
        assert status().queues[0].oldest_wait == 30


def test_status_shows_live_nodes_and_what_they_run(site):
    job = hold.enqueue()
    echo.using(queue="other").enqueue()
    process = site.ready_worker("--queues", "default:2", "--concurrency", "3")
    reaches(job, "executing")
    found = json.loads(json.dumps(asdict(status())))
    assert {q["name"]: q["served"] for q in found["queues"]} == {"default": True, "other": False}
    (node,) = found["nodes"]
    assert (node["queues"], node["concurrency"]) == ({"default": 2}, 3)
    assert node["running"] == {hold.name: 1}
    record("go")
    process.stop()
    until(lambda: not status().nodes)


def test_dead_letters_fall_together_whatever_their_particulars(db):
    first, last = bury("order 1 is gone", "order 22 is gone")
    bury("no stock", queue="mail")
    gone, stock = dead_letters()
    assert (gone.worker, gone.cause, gone.count) == (fail.name, "ValueError: order … is gone", 2)
    assert gone.first_seen == Job.objects.get(pk=first.id).failed_at
    assert gone.last_seen == Job.objects.get(pk=last.id).failed_at
    assert dead_letters("mail") == [stock]


def test_jobs_are_found_by_their_error_in_any_case(db):
    found, _ = bury("Timed out at 100%", "timed in at 1000")
    for text in "TIMED OUT", "100%":
        assert Job.objects.failed_with(text).get() == found
