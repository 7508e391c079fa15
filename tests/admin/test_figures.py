"""The overview, the dead letters, `status` and the metrics agree with the job table."""

import json
import os
import random
import re
import signal
from bisect import bisect_left
from collections import Counter
from datetime import UTC, datetime, timedelta
from html import unescape
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from freezegun import freeze_time
from prometheus_client.parser import text_string_to_metric_families

from django_moul import Limit, Snooze, current_job, enqueue_many, pause, resume, status, worker
from django_moul.admin import sections
from django_moul.models import Job, Node, Total
from django_moul.testing import drain
from tests.admin.jobs import bury
from tests.admin.pages import DEAD_LETTERS, JOBS, OVERVIEW, listed, url_of, words
from tests.app.workers import echo, fail, hold
from tests.events import happened, reaches, until
from tests.internals import (
    ALL_TIME,
    BOUNDS,
    Claim,
    Ending,
    Outcome,
    Totals,
    database,
    percentile,
    stats,
)

QUEUES = ["default", "mail"]


def attempt(message):
    if message:
        raise ValueError(message)


plain = worker(name="figures.plain", max_attempts=2)(attempt)
limited = worker(name="figures.limited", max_attempts=3, limit=Limit(rate="3/h"))(attempt)


def metrics(client):
    families = text_string_to_metric_families(client.get("/api/moul/metrics").text)
    return [sample for family in families for sample in family.samples]


def printed(*words):
    call_command("moul_worker", *words, stdout=(out := StringIO()))
    return out.getvalue()


def check_figures(client):
    jobs = list(Job.objects.all())
    unfinished = Counter((job.queue, job.state) for job in jobs if job.state != "completed")
    failed = [
        job for job in jobs if job.cause and job.state != "completed" and not job.cancelled_at
    ]

    report = json.loads(printed("status", "--json"))
    depths = {
        (q["name"], state): q[state] for q in report["queues"] for state in stats.COUNTED_STATES
    }
    assert +Counter(depths) == unfinished
    columns = ("state", "queue", "worker", "cause", "raised_in")
    assert {
        tuple(map(group.get, columns)): group["jobs"] for group in report["failing"]
    } == Counter(tuple(getattr(job, column) for column in columns) for job in failed)

    gauges = {"moul_jobs": Counter(), "moul_failed_jobs": Counter()}
    for name, labels, value, *_ in metrics(client):
        if name in gauges:
            gauges[name][labels["queue"], labels.get("worker") or labels["state"]] += value
    assert +gauges["moul_jobs"] == unfinished
    assert +gauges["moul_failed_jobs"] == Counter((job.queue, job.worker) for job in failed)

    # Each number on the two pages is the number of jobs that its link opens.
    overview, dead = client.get(OVERVIEW).text, client.get(DEAD_LETTERS).text
    causes = re.findall(r'href="([^"]+cause=[^"]+)">(\d+) jobs?</a>', overview)
    groups = re.findall(r'"Jobs"><a href="([^"]+)">(\d+)', dead)
    counts = re.findall(rf'<a href="({JOBS}[^"]+)">(\d+)</a>', overview)
    assert sum(int(count) for _, count in causes) == len(failed)
    assert sum(int(count) for _, count in groups) == sum(job.state == "discarded" for job in jobs)
    for link, count in [*causes, *groups, *counts]:
        assert client.get(unescape(link)).context["found"].count == int(count), link
    return failed


def deploy_badly(queue):
    """Leave a job whose worker the code no longer has."""
    Job.objects.filter(pk=echo.using(queue=queue).enqueue().id).update(worker="figures.removed")


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_figures_equal_the_job_table_whatever_happens(admin_client, seed):
    chance = random.Random(seed)

    def enqueue():
        some = chance.choice([plain, limited]).using(queue=chance.choice(QUEUES))
        messages = chance.choices(["", "order 1 is gone", "order 2 is gone", "no stock"], k=4)
        enqueue_many(map(some.prepare, messages))

    def some_job():
        return chance.choice(Job.objects.order_by("sequence"))

    def switch():
        return chance.choice(QUEUES), chance.choice([None, plain.name, limited.name])

    def fall_due():
        Job.objects.filter(state="retryable").update(scheduled_at=datetime.now(UTC))

    events = [
        enqueue,
        fall_due,
        lambda: pause(*switch()),
        lambda: resume(*switch()),
        lambda: deploy_badly(chance.choice(QUEUES)),
        lambda: some_job().cancel(),
        lambda: some_job().retry(),
        lambda: plain.using(after=some_job()).enqueue("no stock"),
    ]
    for _ in range(3):
        enqueue()
        for event in chance.sample(events, len(events)):
            event()
            if chance.random() < 0.6:
                drain(raise_errors=False)
        failed = check_figures(admin_client)
    assert len({job.state for job in failed}) > 1


def test_a_killed_node_is_shown_with_what_it_held(site, admin_client):
    job = hold.using(max_attempts=1).enqueue()
    site.ready_worker()
    until(lambda: Job.objects.get().state == "executing" and happened("holding"))
    (node,) = status().nodes
    os.kill(node.pid, signal.SIGKILL)
    reaches(job, "discarded")
    until(lambda: [dead for dead in status().dead_nodes if dead.held])
    assert check_figures(admin_client) == [job]
    page = words(admin_client.get(OVERVIEW))
    assert "1 node died" in page and job.id in page[page.index("Nodes that died") :]
    assert re.search(rf"{node.id} +\d+ s ago.* 1 {hold.name}", printed("status"))
    # Nobody knows how long that attempt ran, so it must not count among the quick ones.
    total = until(lambda: Total.objects.filter(minute=ALL_TIME).first())
    assert (total.failed, total.run_histogram, total.wait_histogram) == (1, {}, {})


def test_a_paused_workers_causes_stay_and_its_held_jobs_are_late(admin_client):
    with freeze_time(datetime.now(UTC)) as clock:
        enqueue_many(plain.prepare(f"order {number} is gone") for number in range(3))
        drain(raise_errors=False)
        echo.using(queue="mail", after=Job.objects.first()).enqueue()
        pause("default", plain.name)
        clock.tick(3600)
        drain()
        assert set(Job.objects.values_list("state", flat=True)) == {"waiting"}
        assert len(check_figures(admin_client)) == 3
        held, not_yet_due = status().queues
    assert held.oldest_wait > 3000 and not_yet_due.oldest_wait == 0


@worker(backoff=lambda attempt: 0)
def recovers(how):
    if current_job().attempt == 1:
        raise ValueError("once")
    if how == "snooze":
        raise Snooze(60)
    current_job().sleep("rest", timedelta(days=1))


def test_a_job_that_got_past_its_failure_is_not_failing(db):
    enqueue_many([recovers.prepare("snooze"), recovers.prepare("sleep")])
    drain(raise_errors=False)
    assert status().queues[0].scheduled == 2
    assert stats.failing() == []


def test_jobs_that_cannot_run_are_named_as_such(admin_client):
    deploy_badly("mail")
    drain(raise_errors=False)
    page = words(admin_client.get(OVERVIEW))
    assert "1 cannot run" in page and "figures.removed in mail CannotRun" in page
    assert "1 job cannot run" in printed("status")


def test_causes_past_the_third_are_counted_and_can_be_unfolded(admin_client):
    bury("one", "two", "three", "four", "five")
    page = words(admin_client.get(OVERVIEW))
    assert "and 2 more causes" in page and "ValueError: four" in page


def test_the_paused_badge_of_a_dead_letter_follows_its_queue(admin_client):
    bury("boom", queue="mail")
    pause("default", fail.name)
    assert "paused" not in words(admin_client.get(DEAD_LETTERS))
    pause("mail")
    assert "paused in mail" in words(admin_client.get(DEAD_LETTERS))


def test_a_nodes_row_is_right_without_time_zones_or_when_it_has_stalled(admin_client, settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Asia/Tokyo"
    Node.objects.create(
        id="node-1",
        host="elsewhere",
        concurrency=2,
        started_at=datetime.now() - timedelta(minutes=30),
        lease_ends=database().clock() + 60,
        queues={},
        workers={},
        trouble="stalled",
    )
    enqueue_many(echo.prepare() for _ in range(7))
    Job.objects.update(state="executing", attempted_by="node-1")
    page = words(admin_client.get(OVERVIEW))
    assert "30 min ago 2 / 2 5 more claimed" in page
    assert "1 node has stalled" in page and "no node serves it" in page
    with pytest.raises(CommandError, match="can claim and record jobs: 1 stalled"):
        printed("health", "--any-host")


def test_a_thousand_queues_make_a_small_page_on_which_any_can_be_found(admin_client):
    enqueue_many(echo.using(queue=f"tenant-{number}").prepare() for number in range(1000))
    pause("tenant-999")
    page = admin_client.get(OVERVIEW)
    assert len(page.content) < 100_000
    assert "tenant-999 paused" in words(page)
    assert f"And {1000 - sections.MAX_ROWS} more queues" in words(page)
    assert "tenant-777" in words(admin_client.get(OVERVIEW, {"find": "TENANT-777"}))


def test_percentiles_and_histograms_add_up_over_nodes(admin_client):
    claim = Claim(1, "mail", "id", echo.name, "{}", "{}", 1, 1, None, 0, None, None, None)
    for hundredths in range(1, 101, 2), range(2, 101, 2):
        totals = Totals()
        totals.add(Outcome(claim, Ending.COMPLETED, ran=n / 100, waited=n) for n in hundredths)
        db = database()
        with db.transaction():
            totals.save(db)
    assert "100 0 500 ms 950 ms 50 s 95 s" in words(admin_client.get(OVERVIEW))
    buckets = {
        sample.labels["le"]: sample.value
        for sample in metrics(admin_client)
        if sample.name == "moul_run_seconds_bucket"
    }
    assert [buckets[bound] for bound in ("0.005", "0.25", "1.0", "+Inf")] == [0, 25, 100, 100]


@pytest.mark.oracle
def test_a_percentile_lies_within_what_was_measured_in_its_bucket(db):
    claim = Claim(1, "mail", "id", echo.name, "{}", "{}", 1, 1, None, 0, None, None, None)
    for seed in range(int(os.environ.get("ORACLE_CASES", 10))):
        chance = random.Random(seed)
        timeout = chance.choice([1, 30, 45, 600])
        runs = [round(min(chance.expovariate(1 / timeout), timeout) + 0.002, 3) for _ in range(60)]
        Total.objects.all().delete()
        for some in runs[:1], runs[1:25], runs[25:]:
            totals = Totals()
            totals.add(Outcome(claim, Ending.COMPLETED, ran=seconds) for seconds in some)
            with (connection := database()).transaction():
                totals.save(connection)
        histogram = Total.objects.get(minute=ALL_TIME).run_histogram
        for percent, exact in (50, sorted(runs)[29]), (95, sorted(runs)[56]):
            bucket = bisect_left(BOUNDS, exact)
            alike = [seconds for seconds in runs if bisect_left(BOUNDS, seconds) == bucket]
            assert min(alike) <= round(percentile(histogram, percent), 6) <= max(alike), seed


def test_states_are_not_shown_as_better_or_worse_than_they_are(admin_client):
    skipped = echo.using(after=echo.enqueue(), when="discarded").enqueue()
    (dead,) = bury("boom")
    held = echo.using(after=echo.using(after=dead).enqueue()).enqueue()
    drain()
    assert "skipped never ran" in words(admin_client.get(url_of(skipped)))
    assert "skipped never ran" in words(admin_client.get(JOBS, {"q": skipped.id}))
    assert f"cannot run until {fail.name} {dead.id}" in words(admin_client.get(url_of(held)))
    assert "moul-late" in admin_client.get(JOBS).text
    Job.objects.filter(pk=dead.id).update(state="completed", completed_at=datetime.now(UTC))
    page = admin_client.get(JOBS, {"q": dead.id})
    assert listed(page) == [dead.id]
    assert "Earlier: ValueError" in page.text and "moul-late" not in page.text
