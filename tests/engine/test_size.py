"""Work done must not depend on how many rows lie around. MOUL_TEST_ROWS tries other sizes."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import pytest
from django.db import connection, connections
from django.utils import timezone

from django_moul import Limit, enqueue_many, worker
from django_moul.models import Job, Step
from tests.engine.support import all_complete
from tests.events import reaches, until
from tests.internals import (
    CHUNK,
    Cycle,
    Ending,
    Failure,
    Outcome,
    database,
    dedicated,
    due,
    nodes,
    prune,
    record_outcomes,
)

ROWS = int(os.environ.get("MOUL_TEST_ROWS", 5000))


@worker
def noop():
    pass


@worker(unique=True)
def once(key):
    pass


@worker(limit=Limit(running=1, key="{key}"))
def keyed(key):
    pass


def add(number, **options):
    enqueue_many(map(noop.using(**options).prepare_named, [{}] * number))


def add_completed(number, days_ago=0):
    add(number, queue="old")
    ended = timezone.now() - timedelta(days=days_ago)
    Job.objects.filter(queue="old").update(state="completed", completed_at=ended)


def analyse():
    with connection.cursor() as cursor:
        for table in "moul_job", "moul_step":
            cursor.execute(f"ANALYZE {'TABLE' * (connection.vendor == 'mysql')} {table}")


@contextmanager
def meter(db):
    """Yields a function that reads the work so far: rows visited, or on SQLite, steps taken."""
    with db.transaction():
        if db.connection.vendor == "sqlite":
            steps = []
            db.connection.connection.set_progress_handler(lambda: steps.append(1), 20)
            yield lambda: len(steps)
        elif db.connection.vendor == "mysql":
            yield lambda: sum(
                int(n)
                for _, n in db.rows("SHOW STATUS WHERE Variable_name RLIKE 'Handler_(read|icp)'")
            )
        else:
            sql = """SELECT SUM(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
                WHERE relname LIKE 'moul%'"""
            yield lambda: db.column(sql)[0]


def work_of(act, connect=dedicated):
    def measure():
        db = connect()
        try:
            with meter(db) as read:
                before = read()
                act(db)
                return read() - before
        finally:
            connections.close_all()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(measure).result()


def outwait_open_transactions():
    """PostgreSQL keeps old index entries for any open transaction, even in another database."""
    if connection.vendor != "postgresql":
        return
    db = database()
    [newest] = db.column("SELECT pg_current_xact_id()::text")
    sql = """SELECT pg_snapshot_xmin(pg_current_snapshot()) > ?::xid8 AND NOT EXISTS (
        SELECT FROM pg_stat_activity
        WHERE datname = current_database() AND age(backend_xmin) >= age(?::xid8::xid))"""
    until(lambda: db.column(sql, newest, newest)[0], 120)


def settled_work_of(act):
    """The work once a first run has stepped over the index entries of rows that have moved."""
    outwait_open_transactions()
    work_of(act)
    return work_of(act)


def a_round(db):
    """What a node and its supervisor do over and over."""
    due.next_due(db), due.queues(db), due.stage(db)
    jobs = Cycle("node", {noop.name: noop}).claim(db, "default", 10).jobs
    assert len(jobs) == len(nodes.claims(db, "node")) == 10
    nodes.leases(db), nodes.still_wanted(db, jobs)
    failed = Outcome(jobs.pop(), Ending.FAILED, failure=Failure("E", ""), delay=999)
    record_outcomes(db, [failed, *(Outcome(job, Ending.COMPLETED) for job in jobs)])


@pytest.mark.parametrize("statistics", ["of a small table", "of a drained queue", "fresh"])
def test_a_round_costs_the_same_on_a_full_table(transactional_db, statistics):
    add(10)
    analyse()
    small = work_of(a_round)
    add_completed(ROWS)
    flow = Job.objects.filter(queue="old").first()
    now = timezone.now()
    Step.objects.bulk_create(
        Step(job=flow, position=n, name=n, value=n, finished_at=now) for n in range(ROWS)
    )
    if statistics == "of a drained queue":
        analyse()
    add(ROWS, delay=3600)
    add(ROWS)
    add(ROWS, queue="other")
    if statistics == "fresh":
        analyse()
    assert 0 < settled_work_of(a_round) < 2 * small + 100


@pytest.mark.parametrize("handler", [once, keyed], ids=["unique", "limited"])
def test_hundreds_of_keys_cost_the_same_among_jobs_that_have_none(transactional_db, handler):
    def add_keyed(db):
        enqueue_many(map(handler.prepare, range(300)))

    def take(db):
        assert len(Cycle("node", {handler.name: handler}).claim(db, "default", 300).jobs) == 300

    small = work_of(add_keyed, database) + work_of(take)
    Job.objects.update(state="completed", gate=None)
    add_completed(2 * ROWS)
    analyse()
    assert work_of(add_keyed, database) + work_of(take) < small + ROWS


@pytest.mark.on("sqlite")
def test_the_index_that_we_ask_for_by_name_is_the_primary_key(db):
    """SQLite numbers these itself, so a migration that adds a unique column could shift it."""
    sql = "SELECT name FROM pragma_index_info('sqlite_autoindex_moul_job_1')"
    assert database().column(sql) == ["id"]


def test_jobs_fall_due_in_bounded_chunks(transactional_db):
    add(2 * CHUNK + 1, delay=3600)
    Job.objects.update(scheduled_at=timezone.now())
    db, staged = database(), []
    for _ in range(4):
        with db.transaction():
            staged.append(due.stage(db))
    assert staged == [CHUNK, CHUNK, 1, 0]
    assert not Job.objects.exclude(state="available").exists()


def test_pruning_goes_in_bounded_chunks_and_flat_memory(transactional_db):
    add_completed(ROWS, days_ago=8)
    tracemalloc.start()
    try:
        steps = [(deleted, tracemalloc.get_traced_memory()[0]) for deleted in prune(lambda _: 60)]
    finally:
        tracemalloc.stop()
    deleted, memory = zip(*steps, strict=True)
    assert (max(deleted), sum(deleted)) == (CHUNK, ROWS)
    assert memory[-1] < memory[1] + 2**20


def test_new_jobs_run_while_a_flood_falls_due_and_is_pruned(site):
    add_completed(ROWS, days_ago=8)
    add(ROWS, delay=3600, queue="flood")
    Job.objects.filter(queue="flood").update(scheduled_at=timezone.now())
    process = site.ready_worker()
    while (
        Job.objects.filter(queue="old").exists() or Job.objects.filter(state="scheduled").exists()
    ):
        reaches(noop.enqueue(), "completed", 10)
    all_complete()
    assert Job.objects.filter(queue="flood", attempt=1).count() == ROWS
    assert "error" not in process.output.lower()


@contextmanager
def old_snapshot(server_url):
    """While this is open, PostgreSQL keeps every index entry of the rows that we change."""
    import psycopg

    with psycopg.connect(server_url) as report:
        report.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        report.execute("SELECT COUNT(*) FROM moul_job")
        yield


@pytest.mark.on("postgresql")
def test_work_goes_on_under_an_old_snapshot_and_costs_no_more_after_it(site, server_url):
    add(10)
    small = work_of(a_round)
    with old_snapshot(server_url):
        add(ROWS)
        process = site.worker()
        until(lambda: Job.objects.filter(state="completed").count() >= ROWS + 9, 100)
        process.stop()
    add(20)
    assert settled_work_of(a_round) < 2 * small + 100


@pytest.mark.slow
@pytest.mark.on("postgresql")
def test_an_old_snapshot_costs_a_limited_job_no_more_than_a_plain_one(site, server_url):
    import psycopg

    def work_of_one(handler, *args):
        def run(db):
            workers = {handler.name: handler}
            [job] = Cycle("node", workers).claim(db, "default", 1).jobs
            record_outcomes(db, [Outcome(job, Ending.COMPLETED)])
            Cycle("node", workers).recheck(db)

        handler.enqueue(*args)
        return work_of(run)

    with psycopg.connect(server_url) as report:
        report.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        report.execute("SELECT COUNT(*) FROM moul_job")
        add(ROWS)
        site.burst()
        assert work_of_one(keyed, "key") < work_of_one(noop) + 100


def as_a_dispatcher():
    """Its connection keeps one plan for each statement, whatever the parameters."""
    db = dedicated()
    db.can_listen()
    return db


def take_one(db):
    workers = {noop.name: noop, keyed.name: keyed}
    (job,) = Cycle("node", workers).claim(db, "default", 1).jobs
    record_outcomes(db, [Outcome(job, Ending.COMPLETED)])


@pytest.mark.on("postgresql")
def test_under_an_old_snapshot_a_limit_does_not_step_over_other_jobs(transactional_db, server_url):
    with old_snapshot(server_url):
        add(ROWS)
        Job.objects.update(state="executing", claim=1, gate="busy")
        Job.objects.update(state="completed", claim=None)
        analyse()
        noop.enqueue()
        plain = work_of(take_one, as_a_dispatcher)
        keyed.enqueue("quiet")
        assert ROWS <= plain < work_of(take_one, as_a_dispatcher) < plain + 100
