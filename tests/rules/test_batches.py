"""Batch handlers under drain(), and claims made by hand. tests/engine has those on real nodes."""

from contextlib import nullcontext
from datetime import date, timedelta

import pytest
from django.urls import reverse
from freezegun import freeze_time
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from django_moul import (
    Discard,
    InvalidJob,
    Limit,
    Snooze,
    current_job,
    enqueue_many,
    pause,
    resume,
    signals,
    worker,
)
from django_moul.exceptions import DuplicateWorker
from django_moul.models import Job, RateUse, Recheck
from django_moul.testing import drain
from tests import by_hand
from tests.app.models import Counter
from tests.app.workers import echo
from tests.internals import bring_back_rechecks, database, members, registry

pytestmark = pytest.mark.django_db


def declare(handle=lambda jobs: None, *, is_async=False, options=None, **batching):
    """A worker whose `calls` has a list of docs for each batch, and a doc for each plain call."""
    registry.workers.pop("index", None)

    @worker(name="index", **{"backoff": lambda attempt: 0} | (options or {}))
    def index(doc: int, account: str = "acme", day: date | None = None):
        index.calls.append(doc)
        return "alone"

    def index_many(jobs):
        index.calls.append([job.args["doc"] for job in jobs])
        return handle(jobs)

    async def aindex_many(jobs):
        return index_many(jobs)

    index.calls = []
    index.batch(**{"size": 3, "wait": 60} | batching)(aindex_many if is_async else index_many)
    return index


def send(index, docs, **options):
    return enqueue_many(index.using(**options).prepare(doc) for doc in docs)


def column(name):
    return list(Job.objects.order_by("sequence").values_list(name, flat=True))


def claimed():
    """The docs of each batch that a node with many free slots would start now."""
    claims = []
    for _ in range(5):
        by_hand.catch_up()
        claims += by_hand.claim(10)
    docs = {job.id: job.args.get("doc") for job in Job.objects.all()}
    return [[docs[job.id] for job in members([claim])] for claim in claims]


@pytest.mark.parametrize("is_async", [False, True])
def test_each_item_stays_an_ordinary_job(is_async):
    index = declare(lambda jobs: [repr(job) for job in jobs], is_async=is_async)
    job = index.enqueue(0, day=date(2030, 1, 1))
    later = echo.using(after=send(index, range(1, 7))).enqueue("after")
    assert drain() == 8
    assert index.calls == [[0, 1, 2], [3, 4, 5], [6]]
    args = {"account": "acme", "day": date(2030, 1, 1), "doc": 0}
    assert job.get_result() == f"BatchItem(id={job.id!r}, args={args!r}, attempt=1)"
    assert later.get_result() == "after"
    assert set(column("attempt")) == {1}
    assert set(column("gate")) == {None}


def test_a_long_wait_is_not_taken_for_a_clock_that_has_gone_back(caplog):
    index = declare(wait=3600)
    with freeze_time("2030-01-01") as clock:
        index.enqueue(0)
        assert claimed() == []
        bring_back_rechecks(database())
        assert not caplog.records
        clock.tick(3599)
        assert claimed() == []
        clock.tick(1)
        assert claimed() == [[0]]


def test_a_batch_starts_when_it_is_full_or_its_oldest_has_waited():
    index = declare()
    with freeze_time("2030-01-01") as clock:
        index.enqueue(0)
        assert claimed() == []
        clock.tick(59)
        index.enqueue(1)
        echo.enqueue()
        assert claimed() == [[None]]
        clock.tick(1)
        assert claimed() == [[0, 1]]
        for doc in 2, 3, 4:
            assert claimed() == []
            index.enqueue(doc)
        assert claimed() == [[2, 3, 4]]


def test_an_exception_class_in_the_list_counts_as_it_does_after_raise():
    send(declare(lambda jobs: [Discard, "done"]), range(2))
    drain()
    assert column("state") == ["discarded", "completed"]


def test_a_key_with_a_stray_brace_is_refused_by_name():
    with pytest.raises(InvalidJob, match="key must"):
        declare(key="{doc} {")


def test_the_page_of_a_job_says_that_its_batch_is_filling(admin_client):
    job = declare().enqueue(0)
    assert claimed() == []
    page = admin_client.get(reverse("admin:django_moul_job_change", args=[job.id]))
    assert "for its batch to fill" in page.text


def test_a_mixed_backlog_is_sorted_into_full_batches():
    index = declare(size=20, wait=1, key="{account}")
    with freeze_time(timedelta(hours=-1)):
        enqueue_many(index.prepare(doc, f"account {doc % 5}") for doc in range(200))
    with freeze_time():
        drain()
    assert sorted(index.calls) == sorted(
        [*range(start + key, start + 100, 5)] for start in (0, 100) for key in range(5)
    )


def test_a_backlog_of_tiny_groups_is_sorted_only_once():
    index = declare(size=50, wait=1, key="{account}")
    with freeze_time(timedelta(hours=-2)):
        enqueue_many(index.prepare(doc, f"account {doc}") for doc in range(100))
    with freeze_time(timedelta(hours=-1)):
        assert len(by_hand.claim()) == 1
    assert column("state")[1:50] == ["waiting"] * 49
    by_hand.catch_up()
    assert len(by_hand.claim()) == 1
    assert column("state")[2:50] == ["available"] * 48


def tenant(job):
    return nullcontext()


def test_a_batch_mixes_no_queues_keys_timeouts_or_middlewares_meta(settings):
    settings.MOUL = {"MIDDLEWARE": [f"{__name__}.tenant"]}
    index = declare(size=50, key="{account}")
    for start in 0, 10:
        index.using(meta={"_trace": start}).enqueue(start)
        index.enqueue(start + 1, "other")
        index.using(queue="other").enqueue(start + 2)
        index.using(meta={"tenant": "a"}).enqueue(start + 3)
        index.using(timeout=5).enqueue(start + 4)
    drain()
    assert sorted(index.calls) == [[doc, doc + 10] for doc in range(5)]


def test_a_job_that_a_failure_would_discard_runs_alone():
    index = declare()
    send(index, [0])
    send(index, [1], max_attempts=1)
    send(index, [2, 3])
    drain()
    assert index.calls == [1, [0, 2, 3]]


def raising(error):
    def handle(jobs):
        raise error

    return handle


@pytest.mark.parametrize(
    ("handle", "why"),
    [
        (raising(KeyError("poison")), "poison"),
        (raising(Discard("poison")), "poison"),
        (lambda jobs: [1], "returned 1 values for 3 jobs"),
        (lambda jobs: {job.id: 1 for job in jobs}, "returned a value of type dict"),
        (lambda jobs: current_job().step("one", int), "belongs to one job"),
        (lambda jobs: current_job().sleep("one", 5), "belongs to one job"),
    ],
)
def test_after_the_whole_call_fails_each_job_retries_alone(handle, why):
    index = declare(handle, options={"retry_on": OSError})
    send(index, range(3))
    assert drain(raise_errors=False) == 6
    assert index.calls == [[0, 1, 2], 0, 1, 2]
    assert (column("state"), column("attempt")) == (["completed"] * 3, [2] * 3)
    assert all(why in errors[0]["message"] for errors in column("errors"))


@pytest.mark.parametrize("is_async", [False, True])
def test_each_job_can_end_in_its_own_way(is_async, caplog):
    endings = ["done", ValueError("again"), Discard("never"), Snooze(600), object()]
    options = {"backoff": lambda attempt: 3600}
    index = declare(lambda jobs: endings, size=5, is_async=is_async, options=options)
    ids = send(index, range(5))
    with pytest.raises(ValueError, match="again"):
        drain()
    assert column("state") == ["completed", "retryable", "discarded", "scheduled", "completed"]
    assert column("attempt") == [1, 1, 1, 0, 1]
    assert column("result")[0] == "done"
    assert [record.job_id for record in caplog.records] == [ids[1], ids[2], ids[4]]


def test_snoozed_jobs_stay_batched():
    index = declare(lambda jobs: raising(Snooze(600))(jobs) if len(index.calls) == 1 else None)
    send(index, range(3))
    drain(advance=600)
    assert index.calls == [[0, 1, 2], [0, 1, 2]]
    assert (column("state"), column("attempt")) == (["completed"] * 3, [1] * 3)


def test_a_job_whose_arguments_no_longer_fit_holds_up_no_other():
    index = declare()
    ids = send(index, range(3))
    Job.objects.filter(pk=ids[0]).update(args={"gone": 1})
    drain(raise_errors=False)
    assert index.calls == [[1, 2]]
    assert column("state") == ["scheduled", "completed", "completed"]


def test_an_atomic_batch_is_rolled_back_whole_and_only_the_culprit_pays():
    def handle(jobs):
        Counter.objects.bulk_create(Counter(name=job.args["doc"]) for job in jobs)
        return [ValueError() if job.args["doc"] == 1 else None for job in jobs]

    index = declare(handle, options={"atomic": True})
    send(index, range(3))
    drain(raise_errors=False)
    assert index.calls == [[0, 1, 2], 1, [0, 2]]
    assert sorted(Counter.objects.values_list("name", flat=True)) == ["0", "2"]
    assert (column("state"), column("attempt")) == (["completed"] * 3, [1, 2, 1])


@pytest.mark.parametrize("atomic", [False, True])
def test_a_cancel_affects_the_others_only_if_they_commit_together(atomic):
    def cancel_the_second(job, **kwargs):
        if job.id == ids[1]:
            Job.objects.get(pk=job.id).cancel()

    def handle(jobs):
        Counter.objects.bulk_create(Counter(name=job.args["doc"]) for job in jobs)

    index = declare(handle, options={"atomic": atomic})
    ids = send(index, range(3))
    signals.job_started.connect(cancel_the_second)
    try:
        drain()
    finally:
        signals.job_started.disconnect(cancel_the_second)
    assert index.calls == ([[0, 1, 2], [0, 2]] if atomic else [[0, 1, 2]])
    assert Counter.objects.count() == (2 if atomic else 3)
    assert (column("state"), column("attempt")[::2]) == (
        ["completed", "discarded", "completed"],
        [1, 1],
    )


@pytest.mark.parametrize("limit", [Limit(running=2), Limit(rate="2/h")], ids=["running", "rate"])
@pytest.mark.parametrize("in_bulk", [False, True])
def test_a_batch_is_one_start_under_a_limit(limit, in_bulk):
    index = declare(options={"limit": limit})
    for docs in [range(9)] if in_bulk else [[doc] for doc in range(9)]:
        send(index, docs)
    assert claimed() == [[0, 1, 2], [3, 4, 5]]
    assert RateUse.objects.count() == (2 if limit.rate else 0)


def test_unique_jobs_merge_while_their_batch_fills():
    index = declare(options={"unique": True})
    first = index.enqueue(0)
    assert claimed() == []
    assert index.enqueue(0) == first
    send(index, [1, 2])
    assert claimed() == [[0, 1, 2]]
    assert index.enqueue(1).state == "available"
    assert Job.objects.count() == 4


def test_jobs_that_were_filling_a_batch_run_once_its_handler_is_removed():
    index = declare()
    send(index, range(2))
    assert claimed() == []
    index.batching = None
    with freeze_time(timedelta(seconds=61)):
        assert claimed() == [[0], [1]]


ACTIONS = st.lists(
    st.sampled_from(["send", "send", "bulk", "claim", "end", "cancel", "delete", "pause", "tick"]),
    max_size=25,
)


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(ACTIONS, st.sampled_from([None, Limit(running=1), Limit(running=2, key="{account}")]))
def test_no_job_is_stranded_or_claimed_twice(actions, limit):
    Job.objects.update(state="completed")
    Job.objects.all().delete()
    Recheck.objects.all().delete()
    index = declare(key="{account}", options={"limit": limit})
    held, seen = [], []

    def claim():
        by_hand.catch_up()
        claims = by_hand.claim(3)
        held.extend(claims)
        seen.extend(job.id for job in members(claims))

    with freeze_time("2030-01-01") as clock:
        for step, action in enumerate(actions):
            unstarted = Job.objects.filter(state__in=["available", "waiting"]).order_by("sequence")
            if action in ("send", "bulk"):
                docs = range(1 if action == "send" else 5)
                enqueue_many(index.prepare(doc, str((step + doc) % 2)) for doc in docs)
            elif action in ("cancel", "delete") and unstarted:
                getattr(unstarted[0], action)()
            elif action == "end" and held:
                by_hand.end(held.pop(0))
            elif action == "pause":
                pause("default", worker="index")
                claim()
                resume("default", worker="index")
            elif action == "tick":
                clock.tick(40)
            else:
                claim()
        for _ in range(3 * Job.objects.count()):
            if not Job.objects.exclude(state__in=["completed", "discarded"]).exists():
                break
            while held:
                by_hand.end(held.pop())
            clock.tick(61)
            claim()
    assert set(column("state")) <= {"completed", "discarded"}
    assert len(seen) == len(set(seen))


async def aindex_many(jobs): ...


def yielding(jobs):
    yield


@pytest.mark.parametrize(
    ("function", "options", "why"),
    [
        (len, {"size": 0}, "size must be a whole number from 1"),
        (len, {"wait": "2"}, "wait must be seconds"),
        (len, {"key": "account"}, "like '{account}'"),
        (len, {"key": "{acount}"}, "no parameter for the key 'acount'"),
        (lambda doc, account: None, {}, "one argument"),
        (500, {}, "one argument"),
        (yielding, {}, "is a generator"),
        (aindex_many, {}, "needs a sync batch handler"),
    ],
)
def test_a_bad_declaration_is_refused_at_once(function, options, why):
    @worker(atomic=True)
    def index(doc, account): ...

    with pytest.raises(InvalidJob, match=why):
        index.batch(function, **options)


def test_a_worker_has_one_batch_handler():
    with pytest.raises(DuplicateWorker, match="two batch handlers"):
        declare().batch(len)
