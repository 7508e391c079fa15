"""Handlers' connections: transactions left open, turns among async jobs, caches and children."""

import asyncio
import multiprocessing
import time

import django
import pytest
from asgiref.sync import sync_to_async
from django.core.cache import cache
from django.db import connection, connections, transaction

from django_moul import Limit, enqueue_many, worker
from django_moul.models import Job, Node
from tests.app.models import Counter
from tests.engine.support import all_complete
from tests.events import happened, reaches, record, until
from tests.servers import Redis


def ask(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0] if cursor.description else None


@worker
async def aquery(sql: str):
    return await sync_to_async(ask)(sql)


@worker(max_attempts=1)
def leave_open(how: str):
    if how == "atomic":
        transaction.atomic().__enter__()
    elif how == "autocommit":
        transaction.set_autocommit(False)
    else:
        ask("BEGIN")
    Counter.objects.create(name=how)
    if how == "raw, then raise":
        raise ValueError("boom")


@worker(max_attempts=1)
async def aleave_open(how: str, sensitive: bool = True):
    await sync_to_async(leave_open, thread_sensitive=sensitive)(how)


@worker
def write(name: str):
    Counter.objects.create(name=name)


@worker
async def awrite(name: str):
    await Counter.objects.acreate(name=name)


def test_a_job_that_leaves_a_transaction_open_fails_and_the_next_one_commits(site):
    careless = []
    for how in "atomic", "autocommit", "raw", "raw, then raise":
        careless += [leave_open.enqueue(how), aleave_open.enqueue(how)]
        careless.append(aleave_open.enqueue(how, sensitive=False))
        write.enqueue(f"after {how}")
        awrite.enqueue(f"after async {how}")
    site.burst("--concurrency", 1, DATABASES={"default": site.database | {"CONN_MAX_AGE": 60}})
    errors = [reaches(job, "discarded", 0).error for job in careless]
    assert all("left a transaction open on the database 'default'" in e for e in errors[:9])
    assert errors[9:] == ["ValueError: boom"] * 3
    assert Counter.objects.count() == Counter.objects.filter(name__startswith="after").count() == 8


@worker
async def await_a_child():
    await sync_to_async(ask)("SELECT 1")
    record("waiting")
    while not happened("go"):
        await asyncio.sleep(0.1)
    child = await aquery.aenqueue("SELECT 1")
    return await child.aget_result(60)


@worker
async def keep_state():
    await sync_to_async(ask)("CREATE TEMPORARY TABLE mine (n int)")
    record("waiting")
    while not happened("go"):
        await asyncio.sleep(0.1)
    return await sync_to_async(ask)("SELECT COUNT(*) FROM mine")


@worker
async def close_and_wait():
    await sync_to_async(ask)("SELECT 1")
    await sync_to_async(connections.close_all)()
    record("waiting")
    while not happened("go"):
        await asyncio.sleep(0.1)
    return await sync_to_async(ask)("SELECT 1")


def test_async_jobs_that_have_closed_their_connections_hold_up_no_others(site):
    stateful = keep_state.enqueue()
    enqueue_many(close_and_wait.prepare() for _ in range(70))
    site.worker("--concurrency", 200)
    until(lambda: len(happened("waiting")) == 71)
    record("go")
    assert stateful.get_result(30) == 0
    until(lambda: Job.objects.filter(state="completed", attempt=1).count() == 71)


@pytest.mark.slow
def test_async_jobs_that_hold_every_connection_can_all_await_children(site):
    enqueue_many(await_a_child.prepare() for _ in range(32))
    site.worker("--concurrency", 200)
    until(lambda: len(happened("waiting")) == 32)
    record("go")
    until(lambda: Job.objects.filter(state="completed", attempt=1).count() == 64)


@worker(max_attempts=1, timeout=2)
async def hold_a_connection(seconds: float):
    await sync_to_async(ask)("SELECT 1")
    await asyncio.sleep(seconds)


@pytest.mark.on("postgresql")
def test_an_async_jobs_time_runs_except_while_it_waits_for_a_connection(site):
    jobs = [hold_a_connection.enqueue(seconds) for seconds in [0.5] * 5 + [60]]
    pool = {"min_size": 1, "max_size": 1}
    site.burst(DATABASES={"default": site.database | {"OPTIONS": {"pool": pool}}})
    assert [reaches(job, "completed", 0).errors for job in jobs[:5]] == [[]] * 5
    assert "Timed out after 2 s" in reaches(jobs[5], "discarded", 0).error


@worker
def use_cache():
    prefix, cache.key_prefix = cache.key_prefix, "acme"
    cache.set("key", 1)
    return prefix


@worker
async def ause_cache():
    await cache.aset("key", 1)
    return ""


@pytest.mark.on("sqlite")
def test_jobs_share_a_few_connections_to_a_cache(site):
    import redis

    enqueue_many(each.prepare() for each in (use_cache, ause_cache) for _ in range(50))
    with Redis() as server, redis.Redis.from_url(server.url) as client:
        before = client.info()["total_connections_received"]
        backend = {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": server.url}
        site.burst("--concurrency", 4, CACHES={"default": backend})
        assert 0 < client.info()["total_connections_received"] - before <= 4
    assert set(Job.objects.values_list("state", "result")) == {("completed", "")}


def count_rows(_):
    return Counter.objects.count()


@worker(max_attempts=1)
def count_in_children(method: str, close_first: bool = False):
    Counter.objects.count()
    if close_first:
        connections.close_all()
    initializer = None if method == "fork" else django.setup
    with multiprocessing.get_context(method).Pool(1, initializer) as pool:
        return [*pool.map(count_rows, range(2)), Counter.objects.count()]


def test_a_handlers_children_use_the_orm_or_are_told_how_to(site):
    Counter.objects.create(name="n")
    forked = [count_in_children.enqueue("fork", close_first) for close_first in (False, True) * 2]
    spawned = count_in_children.enqueue("spawn")
    process = site.burst("--concurrency", 2)
    assert spawned.get_result(0) == [1, 1, 1]
    for job in forked:
        if connection.vendor == "sqlite":
            assert 'get_context("spawn")' in reaches(job, "discarded", 0).error
        else:
            assert job.get_result(0) == [1, 1, 1]
    assert "Database error" not in process.output


@worker(limit=Limit(running=1))
def run_alone():
    record("began")
    time.sleep(0.01)
    record("ended")


@pytest.mark.on("postgresql")
def test_a_limit_holds_when_the_servers_default_isolation_is_stricter(site):
    options = {"options": r"-c default_transaction_isolation=repeatable\ read"}
    databases = {"default": site.database | {"OPTIONS": options}}
    process = site.worker("--processes", 3, DATABASES=databases)
    until(lambda: Node.objects.count() == 3)
    for _ in range(40):
        run_alone.enqueue()
    all_complete()
    ends = [event.at for event in happened("ended")]
    assert all(end < event.at for end, event in zip(ends, happened("began")[1:], strict=False))
    assert "serialize" not in process.output


@worker
async def stay_a_tenant(schema: str):
    await sync_to_async(lambda: connection.set_schema(schema))()
    found = [await sync_to_async(ask)("SELECT current_setting('search_path') FROM pg_am")]
    await sync_to_async(connections.close_all)()
    record("waiting")
    while not happened("go"):
        await asyncio.sleep(0.1)
    return [*found, await sync_to_async(ask)("SHOW search_path")]


@pytest.mark.on("postgresql")
def test_async_jobs_keep_their_tenants_from_one_connection_to_the_next(site):
    jobs = [stay_a_tenant.enqueue(f"tenant{number}") for number in range(70)]
    databases = {"default": site.database | {"ENGINE": "django_tenants.postgresql_backend"}}
    site.worker("--concurrency", 100, DATABASES=databases, TENANT_LIMIT_SET_CALLS=True)
    until(lambda: len(happened("waiting")) == 70)
    record("go")
    for number, job in enumerate(jobs):
        assert job.get_result(30) == [f"tenant{number}, public"] * 2
    assert aquery.enqueue("SHOW search_path").get_result(30) == "public"
