from datetime import UTC, datetime
from html import escape
from urllib.parse import urlencode

import pytest
from django.contrib.admin.models import DELETION, LogEntry
from django.db import connection

from django_moul import enqueue_many, worker
from django_moul.admin import listing
from django_moul.models import Job
from django_moul.testing import drain
from tests.admin.jobs import bury, flaky, states
from tests.admin.pages import JOBS, all_pages, bulk, listed, url_of, words
from tests.app.workers import echo, fail
from tests.internals import actions, browse


@worker
def send(body: str, to: str): ...


@worker
def postcard(body: str, to: str):
    """No other worker has this short name, so a suggestion can mean only this one."""


@pytest.fixture
def small_bounds(monkeypatch):
    monkeypatch.setattr(listing, "PER_PAGE", 3)
    monkeypatch.setattr(listing, "COUNT_TO", 3)
    monkeypatch.setattr(browse, "FIRST_STRETCH", 2)
    monkeypatch.setattr(browse, "LONGEST_STRETCH", 2)
    monkeypatch.setattr(browse, "MAX_CANDIDATES", 4)


def test_filters_combine_and_the_newest_job_comes_first(admin_client):
    old, other, new = bury("order 1", "no stock", "order 2", queue="mail")
    plain = echo.enqueue()
    for filters, jobs in [
        ({}, [plain, new, other, old]),
        ({"state": "available"}, [plain]),
        ({"queue": "mail", "worker": fail.name}, [new, other, old]),
        ({"state": "discarded", "cause": "ValueError: order …"}, [new, old]),
        ({"queue": "MAIL"}, []),
    ]:
        assert listed(admin_client.get(JOBS, filters)) == [job.id for job in jobs]


def test_search_takes_ids_as_people_paste_them(admin_client):
    first, second, _ = echo.enqueue(), echo.using(id="Order:7").enqueue(), echo.enqueue()
    found = admin_client.get(JOBS, {"q": f' {first.id.lower()}, "Order:7" '})
    assert set(listed(found)) == {first.id, second.id}


def test_a_word_that_is_one_jobs_id_also_finds_the_jobs_that_mention_it(admin_client):
    named, mentions = echo.using(id="refund").enqueue(), echo.enqueue("a refund")
    assert listed(admin_client.get(JOBS, {"q": "refund"})) == [mentions.id, named.id]


def test_a_generated_id_finds_its_job_alone_even_without_the_prefix(admin_client):
    job = echo.enqueue()
    echo.enqueue(job.id)
    for text in job.id, job.id.removeprefix("job_"):
        assert listed(admin_client.get(JOBS, {"q": text})) == [job.id]


def test_the_job_with_an_id_is_offered_even_if_it_is_pages_away(admin_client, small_bounds):
    named = echo.using(id="refund").enqueue()
    enqueue_many(echo.prepare("a refund") for _ in range(5))
    first, last = all_pages(admin_client, {"q": "refund"})
    assert named.id not in listed(first)
    assert f'href="{url_of(named)}"' in first.text
    assert "has that id" not in words(last)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("to:ann", "to=ann"),
        ("worker:Postcard to:ann", "worker:Postcard to=ann"),
        ("worker:postcrad to:ann", f"worker:{postcard.name} to=ann"),
    ],
)
def test_a_search_that_finds_nothing_offers_what_was_meant(admin_client, text, meant):
    job = postcard.enqueue("hello", "ann")
    page = admin_client.get(JOBS, {"q": text, "queue": "default"})
    assert f"Did you mean {meant} ?" in words(page)
    link = "?" + urlencode({"q": meant, "queue": "default"})
    assert escape(link) in page.text
    assert listed(admin_client.get(JOBS + link)) == [job.id]


@pytest.mark.parametrize(
    "text",
    ["to:ann", "https://a.example", "12:30", '"to:bob"', "password:x", f"worker:{echo.name}"],
)
def test_no_other_search_is_second_guessed(admin_client, text):
    send.enqueue("to:ann", "ann")
    assert "Did you mean" not in words(admin_client.get(JOBS, {"q": text}))


def test_other_lookups_and_impossible_names_are_refused(admin_client):
    assert admin_client.get(JOBS, {"args__password__startswith": "h"}).status_code == 400
    assert admin_client.get(JOBS, {"queue": "a\0"}).status_code == 400


def test_old_jobs_of_every_state_are_found_behind_newer_ones(admin_client, small_bounds):
    completed = echo.using(queue="old").enqueue()
    retryable = flaky.using(queue="old").enqueue()
    (discarded,) = bury("boom", queue="old")
    scheduled = echo.using(queue="old", delay=60).enqueue()
    waiting = echo.using(queue="old", after=scheduled).enqueue()
    available = echo.using(queue="old").enqueue()
    enqueue_many(echo.prepare() for _ in range(10))
    for job in completed, retryable, discarded, scheduled, waiting, available:
        page = admin_client.get(JOBS, {"queue": "old", "state": states(job)[0]})
        assert listed(page) == [job.id]
        assert "1 job " in words(page)
    pages = all_pages(admin_client, {"queue": "old"})
    jobs = [available, waiting, scheduled, discarded, retryable, completed]
    assert list(map(listed, pages)) == [[job.id for job in half] for half in (jobs[:3], jobs[3:])]


def test_a_search_that_ran_out_of_time_says_so_and_goes_on(admin_client, small_bounds, monkeypatch):
    monkeypatch.setattr(browse, "SEARCH_SECONDS", 0)
    job = echo.enqueue("ann@example.com")
    enqueue_many(echo.prepare() for _ in range(5))
    first, *others = all_pages(admin_client, {"q": "ann@example.com"})
    assert "No match so far" in words(first) and "older jobs may match too" in words(first)
    assert "0 jobs" not in words(first)
    assert [job_id for page in others for job_id in listed(page)] == [job.id]


def test_rows_show_masked_arguments_and_no_long_one_hides_the_others(admin_client):
    job = echo.using(tags=["vip"]).enqueue({"to": "ann@example.com", "token": "hunter2"})
    send.enqueue(body="x" * 50_000, to="bob@example.com")
    echo.enqueue("y" * 200_000)
    page = words(admin_client.get(JOBS))
    assert "ann@example.com" in page and "bob@example.com" in page and "hunter2" not in page
    assert len(page) < 5000
    assert listed(admin_client.get(JOBS, {"tag": "vip"})) == [job.id]
    assert "bob@example.com" in admin_client.get(url_of(Job.objects.get(worker=send.name))).text


def test_dates_are_whole_days_in_the_sites_zone_or_times_ago(admin_client, settings):
    settings.TIME_ZONE = "Asia/Tokyo"
    old, new = echo.enqueue(), echo.enqueue()
    Job.objects.filter(pk=old.id).update(inserted_at=datetime(2020, 1, 1, 20, tzinfo=UTC))
    for filters, jobs in [
        ({"since": "2020-01-02", "until": "2020-01-02"}, [old]),
        ({"until": "2020-01-01"}, []),
        ({"until": "2020-01-02 05:01"}, [old]),
        ({"until": "2020-01-02 05:00:01 JST"}, [old]),
        ({"until": "2020-01-01 20:00:00 UTC"}, []),
        ({"since": " 2H "}, [new]),
    ]:
        assert listed(admin_client.get(JOBS, filters)) == [job.id for job in jobs]


@pytest.mark.parametrize(
    ("parameters", "why"),
    [
        ({"q": 'say "hello'}, "must close each"),
        ({"q": "x" * 4001}, "may have 4,000 characters"),
        ({"state": "x' OR '1'='1"}, "state must be one of"),
        ({"since": "yesterday"}, "since must be like"),
        ({"since": "1M"}, "M could be either"),
        ({"before": "9" * 19 + ":"}, "before must be"),
    ],
)
def test_a_mistake_gets_its_reason_and_no_count(admin_client, parameters, why):
    page = words(admin_client.get(JOBS, parameters))
    assert why in page and "No job matches" not in page


def test_retry_leaves_out_cancelled_jobs_unless_asked(admin_client):
    dead, unselected = bury("a", "b")
    (cancelled := echo.enqueue()).cancel()
    page = admin_client.post(JOBS, bulk("retry", dead, cancelled), follow=True)
    assert "Retried 1 job. Left out 1 job that someone cancelled." in words(page)
    assert states(dead, unselected, cancelled) == ["available", "discarded", "discarded"]
    admin_client.post(JOBS, bulk("retry_cancelled_too", cancelled))
    assert states(cancelled) == ["available"]


@pytest.mark.parametrize(("action", "state"), [("cancel", "discarded"), ("delete_selected", None)])
def test_cancel_and_delete_ask_first(admin_client, action, state):
    job, other = echo.enqueue(), echo.enqueue()
    form = {"action": action, "_selected_action": job.id, "index": 0}
    assert f"{job.id}?" in words(admin_client.post(JOBS, form))
    assert states(job) == ["available"]
    admin_client.post(JOBS, bulk(action, job))
    assert states(job, other) == [state, "available"]


def test_all_that_match_includes_jobs_beyond_the_list(admin_client, small_bounds):
    jobs, spared = [echo.using(queue="mail").enqueue() for _ in range(8)], echo.enqueue()
    form = bulk("delete_selected", jobs[-1], select_across=1)
    admin_client.post(f"{JOBS}?queue=misspelt", form)
    assert Job.objects.count() == 9
    admin_client.post(f"{JOBS}?queue=mail", form)
    assert Job.objects.get() == spared
    entry = LogEntry.objects.latest("id")
    assert (entry.object_repr, entry.action_flag) == ("all jobs with queue mail", DELETION)
    assert entry.change_message == "Deleted 8 jobs."


def test_batches_commit_apart_under_atomic_requests(transactional_db, admin_client, monkeypatch):
    job = fail.using(max_attempts=1).enqueue()
    drain(raise_errors=False)
    in_transaction, apply = [], actions._apply

    def spy(*args):
        in_transaction.append(connection.in_atomic_block)
        return apply(*args)

    monkeypatch.setattr(actions, "_apply", spy)
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    admin_client.post(JOBS, bulk("retry", job))
    assert in_transaction == [False]


def test_a_short_name_in_the_worker_filter_is_offered_in_full(admin_client):
    postcard.enqueue("hello", "ann")
    assert f"Did you mean {postcard.name} ?" in words(
        admin_client.get(JOBS, {"worker": "postcard"})
    )
