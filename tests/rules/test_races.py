"""Nodes that decide at the same moment, with no lock that they all share."""

import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import accumulate

import pytest
from django.db import connection, connections, transaction

from django_moul import Debounce, Limit, current_job, emit, enqueue_many, pause, resume, worker
from django_moul.models import Job, Node, RateUse
from tests import by_hand
from tests.app.workers import echo
from tests.by_hand import states
from tests.events import happened, record, until
from tests.internals import Cycle, Ending, Outcome, dedicated, prune, record_outcomes, registry

pytestmark = pytest.mark.on("postgresql", "mysql")


def work(key):
    record("start", key=key)
    threading.Event().wait(random.random() / 200)
    record("end", key=key)


@worker(limit=Limit(running=1, key="{key}"))
def single(key):
    work(key)


@worker(limit=Limit(running=3, key="{key}"), fair="{tenant}")
def triple(key, tenant=0):
    work(key)


@worker(limit=Limit(rate="40/s"))
def rated():
    record("rated")


@worker(limit=Limit(rate="1/h"))
def seldom(): ...


@worker
def batched(key): ...


@batched.batch(size=4, wait=3600, key="{key}")
def run_batch(jobs):
    record("batch", size=len(jobs))


@worker
def parent(number):
    current_job().run_many("children", [single.prepare("p"), echo.prepare(), echo.prepare()])


@worker
def waiter(number):
    return current_job().wait_for("go", ["go:all", f"go:{number}"]).name


@worker(unique=True)
def unique(key): ...


@worker(unique=Debounce(0.02, key="{key}"))
def debounced(key, number):
    record("debounced", number=number)


@worker
def meddled(depth):
    if depth:
        current_job().run_many("children", [meddled.prepare(depth - 1)] * 2)


@contextmanager
def uncommitted(step):
    """Another node takes a step before the block, and commits it only after the block."""
    stepped, go = threading.Event(), threading.Event()

    def run():
        try:
            db, cycle = dedicated(), Cycle("other", registry.workers)
            cycle.poll(db)
            with db.transaction():
                db.try_lock(["The first lock that MySQL takes adds the rows for all."])
            with cycle.transaction(db):
                step(db, cycle)
                stepped.set()
                go.wait()
        finally:
            stepped.set()
            connections.close_all()

    with ThreadPoolExecutor(1) as thread:
        done = thread.submit(run)
        stepped.wait()
        try:
            yield
        finally:
            go.set()
            done.result()


def claiming(db, cycle):
    cycle.claim(db, "default", 1)


def releasing(db, cycle):
    cycle.release_due(db)


def test_a_key_that_another_node_is_deciding_on_holds_up_no_other(transactional_db):
    jobs = [single.enqueue(key) for key in "aab"]
    with uncommitted(claiming):
        assert [job.id for job in by_hand.claim(2)] == [jobs[2].id]
    assert by_hand.claim(2) == []
    assert states(*jobs) == ["executing", "waiting", "executing"]


def test_the_jobs_behind_a_frozen_nodes_key_get_through(transactional_db):
    jobs = [single.enqueue("a"), single.enqueue("a"), echo.enqueue()]
    with uncommitted(claiming):
        (claimed,) = until(by_hand.claim)
    assert claimed.id == jobs[2].id
    assert states(*jobs) == ["executing", "waiting", "executing"]


def test_the_jobs_at_a_frozen_nodes_rate_run_once_it_has_thawed(transactional_db, clock):
    _, second, _ = seldom.enqueue(), seldom.enqueue(), echo.enqueue()
    with uncommitted(claiming):
        until(by_hand.claim)
        for _ in range(3):
            clock.tick(1)
            by_hand.catch_up()
    RateUse.objects.all().delete()
    by_hand.catch_up()
    assert [job.id for job in by_hand.claim()] == [second.id]


def test_a_job_that_is_parked_as_the_one_before_it_ends_is_released(transactional_db):
    single.enqueue("a")
    (first,) = by_hand.claim()
    second = single.enqueue("a")
    with uncommitted(claiming):
        by_hand.end(first)
        by_hand.catch_up()
    assert states(second) == ["waiting"]
    by_hand.catch_up()
    assert states(second) == ["available"]


def test_a_job_that_ends_as_the_next_is_parked_releases_it(transactional_db):
    single.enqueue("a")
    (first,) = by_hand.claim()
    second = single.enqueue("a")
    with uncommitted(lambda db, _: record_outcomes(db, [Outcome(first, Ending.COMPLETED)])):
        assert by_hand.claim() == []
        by_hand.catch_up()
    by_hand.catch_up()
    assert states(second) == ["available"]


def test_a_job_that_is_parked_as_its_worker_is_resumed_is_released(transactional_db):
    job = echo.enqueue()
    pause("default", echo.name)
    with uncommitted(claiming):
        resume("default", echo.name)
        by_hand.catch_up()
    assert states(job) == ["waiting"]
    by_hand.catch_up()
    assert states(job) == ["available"]


def test_a_batch_that_two_nodes_fill_between_them_starts(transactional_db):
    enqueue_many([batched.prepare("a")] * 2)
    with uncommitted(claiming):
        enqueue_many([batched.prepare("a")] * 2)
        assert by_hand.claim() == []
        by_hand.catch_up()
    by_hand.catch_up()
    (batch,) = by_hand.claim()
    assert len(batch.batched_with) == 3


def test_a_batch_does_not_start_short_because_another_node_took_its_jobs(transactional_db):
    enqueue_many([batched.prepare("a")] * 3)
    assert by_hand.claim() == []
    batched.enqueue("a")
    with uncommitted(claiming):
        late = batched.enqueue("a")
        assert by_hand.claim() == []
    assert Job.objects.filter(state="executing").count() == 4
    assert states(late) == ["waiting"]


def test_a_dependant_is_released_when_two_nodes_each_see_one_upstream_job_end(transactional_db):
    dependant = echo.using(after=[echo.enqueue(), echo.enqueue()]).enqueue()
    by_hand.catch_up()
    first, second = by_hand.claim(2)
    by_hand.end(first)
    with uncommitted(releasing):
        by_hand.end(second)
        by_hand.catch_up()
    until(lambda: by_hand.catch_up() or states(dependant) == ["available"], 5)


def test_a_node_keeps_no_lock_on_a_due_job_that_it_passed_over(transactional_db, clock):
    locked, free = (echo.using(delay=1).enqueue() for _ in range(2))
    clock.tick(2)
    with transaction.atomic():
        Job.objects.select_for_update().get(pk=locked.id)
        with uncommitted(releasing):
            if connection.vendor == "mysql":
                connection.cursor().execute("SET innodb_lock_wait_timeout = 1")
            locked.cancel()
    connection.close()
    assert states(locked, free) == ["discarded", "available"]


def test_due_jobs_get_past_any_number_that_are_locked(transactional_db, clock):
    enqueue_many([echo.using(delay=1).prepare()] * 2500)
    free = echo.using(delay=2).enqueue()
    clock.tick(3)
    with transaction.atomic():
        Job.objects.exclude(pk=free.id).cancel()
        with uncommitted(releasing):
            pass
    assert states(free) == ["available"]


def ask(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[-1]


def deadlocks():
    """The server's own count, and its account of the latest deadlock if it keeps one."""
    if connection.vendor == "postgresql":
        return ask("SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()"), ""
    count = "SELECT count FROM information_schema.innodb_metrics WHERE name = 'lock_deadlocks'"
    latest = ask("SHOW ENGINE INNODB STATUS").partition("LATEST DETECTED DEADLOCK")[2]
    return ask(count), latest.partition("\nTRANSACTIONS\n")[0]


def assert_no_deadlock_since(before):
    count, latest = deadlocks()
    # MySQL has one count for all its databases, and other tests may be running in those.
    is_elsewhere = latest and f"`{connection.settings_dict['NAME']}`" not in latest
    # MariaDB can take a statement for a waiter in the instant before it skips a locked row.
    is_false_alarm = re.search(r" FOR UPDATE SKIP LOCKED\)?\n", latest)
    assert count == before or is_elsewhere or is_false_alarm, latest


def most_at_once(key):
    steps = [(event.at, +1) for event in happened("start", key=key)]
    steps += [(event.at, -1) for event in happened("end", key=key)]
    return max(accumulate(step for _, step in sorted(steps)))


def enqueue_one_of_everything(number):
    ids = enqueue_many(
        [single.prepare(key) for key in "ab"]
        + [triple.prepare(key, tenant) for key in "cd" for tenant in range(3)]
        + [batched.prepare(key) for key in "ef"]
        + [rated.prepare(), rated.prepare(), parent.prepare(number), waiter.prepare(number)]
        + [unique.prepare("a"), debounced.prepare("a", number)]
    )
    echo.using(after=ids).enqueue()
    if number % 2:
        emit(f"go:{number}")
    if number % 10 in (3, 6):
        (pause if number % 10 == 3 else resume)("default", triple.name)


def meddle(is_over):
    """What an operator might do to jobs while they run."""
    jobs = Job.objects.filter(worker=meddled.name)
    try:
        while not is_over.is_set():
            enqueue_many([meddled.prepare(1), meddled.prepare(0)] * 8)
            is_over.wait(random.random() / 5)
            jobs.cancel()
            jobs.retry(include_cancelled=True)
            sum(prune(lambda name: 0 if name == meddled.name else 3600))
        # A job that was running when it was cancelled is discarded only as it ends.
        until(lambda: not jobs.filter(state="executing", cancelled_at__isnull=False).exists())
        jobs.retry(include_cancelled=True)
    finally:
        connections.close_all()


@pytest.mark.slow
def test_sixteen_nodes_on_a_few_hot_keys(site):
    rounds = 60
    before, _ = deadlocks()
    process = site.worker("--processes", 16, "--concurrency", 4)
    until(lambda: Node.objects.filter(trouble=None).count() == 16, 100)
    is_over = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        operator = thread.submit(meddle, is_over)
        try:
            for number in range(rounds):
                enqueue_one_of_everything(number)
            emit("go:all")
            unfinished = Job.objects.exclude(state="completed")
            until(lambda: not unfinished.exclude(worker=meddled.name).exists(), 60)
        finally:
            is_over.set()
        operator.result()
    until(lambda: not unfinished.exists())
    process.stop()  # PostgreSQL counts a connection's deadlocks by the time that it closes.

    assert_no_deadlock_since(before)
    assert "Error" not in process.output
    assert [most_at_once(key) for key in "abp"] == [1, 1, 1]
    assert max(most_at_once(key) for key in "cd") <= 3
    starts = sorted(event.at for event in happened("rated"))
    # A busy machine can delay a handler's first line well past its start.
    assert min(late - early for early, late in zip(starts, starts[40:], strict=False)) > 0.9
    assert {event.size for event in happened("batch")} == {4}
    assert rounds - 1 in [event.number for event in happened("debounced")]
    assert len({event.pid for event in happened("start")}) > 4
    assert not Job.objects.filter(attempt__gt=1).exists()
