"""Database servers that drop connections, restart, pool or go out of reach."""

import asyncio
import time
from urllib.parse import urlsplit

import dj_database_url
import pytest
from asgiref.sync import sync_to_async
from django.db import connection, transaction

from django_moul import enqueue_many, worker
from django_moul.models import Job, Node
from tests.app.models import Counter
from tests.app.workers import ahold, echo, hold
from tests.engine.support import SHORT_LEASE, acount, all_complete, count, outlast_leases
from tests.events import happened, reaches, record, until
from tests.servers import MariaDB, PgBouncer, Postgres, execute

pytestmark = pytest.mark.on("postgresql", "mysql")

SUPERVISOR = 3  # Its connections.


@worker
def log_size():
    Counter.objects.count()
    return len(connection.queries)


@worker
async def alog_size(sensitive: bool):
    return await sync_to_async(log_size, thread_sensitive=sensitive)()


@worker
def run_own_loop():
    return asyncio.run(Counter.objects.acount())


@worker
async def query_and_wait():
    await Counter.objects.acount()
    await asyncio.sleep(0.02)


@worker
def occupy_a_connection():
    Counter.objects.count()
    time.sleep(0.2)


def sessions():
    """Of other clients, on the test's database."""
    sql = {
        "postgresql": """SELECT COUNT(*) FROM pg_stat_activity
            WHERE datname = current_database() AND backend_type = 'client backend'""",
        "mysql": "SELECT COUNT(*) FROM information_schema.processlist WHERE db = DATABASE()",
    }
    with connection.cursor() as cursor:
        cursor.execute(sql[connection.vendor])
        return cursor.fetchone()[0] - 1


def test_a_dropped_connection_costs_the_next_job_nothing(site, proxy):
    proxy.databases["default"]["CONN_MAX_AGE"] = None
    site.worker("--concurrency", 1, DATABASES=proxy.databases)
    for _ in range(3):
        jobs = [log_size.enqueue(), alog_size.enqueue(True), alog_size.enqueue(False)]
        for job in *jobs, run_own_loop.enqueue():
            until(lambda job=job: job.refresh_from_db() or job.completed_at or job.errors)
            assert (job.attempt, job.errors) == (1, [])
        proxy.cut()


@pytest.mark.slow
def test_a_claim_that_commits_after_its_connection_was_lost_is_given_back(site, proxy):
    process = site.ready_worker(DATABASES=proxy.databases)
    proxy.cut()
    until(lambda: "Database error" in process.output)
    reaches(echo.enqueue(), "completed")
    # The node has recovered, and only now does the server finish the commit that it was sent.
    with transaction.atomic():
        job = echo.enqueue()
        claimed = {"state": "executing", "claim": 1, "attempt": 1}
        Job.objects.filter(pk=job.id).update(attempted_by=Node.objects.get().id, **claimed)
    assert reaches(job, "completed", 15).attempt == 1


def test_outcomes_reached_during_an_outage_are_written_after_it(site, proxy):
    jobs = [hold.enqueue(), ahold.enqueue()]
    process = site.worker(DATABASES=proxy.databases)
    until(lambda: len(happened("holding")) == 2)
    proxy.down()
    record("go")
    until(lambda: len(happened("released")) == 2 and "Database error" in process.output)
    jobs.append(echo.enqueue())
    proxy.up()
    assert [reaches(job, "completed").attempt for job in jobs] == [1, 1, 1]
    assert len(happened("holding")) == 2
    assert "Traceback" not in process.output


@pytest.mark.parametrize("obedient", [True, False])
def test_a_node_that_is_cut_off_stops_its_handlers_before_another_takes_over(
    site, proxy, elsewhere, obedient
):
    jobs = [hold.enqueue(obedient=obedient), ahold.enqueue()]
    cut_off = site.worker(DATABASES=proxy.databases, MOUL=SHORT_LEASE, env=elsewhere)
    until(lambda: len(happened("holding")) == 2)
    (node,) = cut_off.nodes
    other = site.ready_worker(MOUL=SHORT_LEASE)
    proxy.down()
    until(lambda: happened("holding", attempt=2))
    assert len(happened("released", attempt=1)) == 1 + obedient
    assert obedient or not node.is_running()

    record("go")
    assert [reaches(job, "completed").attempt for job in jobs] == [2, 2]
    other.stop()
    proxy.up()
    reaches(echo.enqueue(), "completed")


def test_after_an_outage_of_the_whole_database_no_job_has_lost_an_attempt(site, proxy):
    jobs = [hold.enqueue(), hold.enqueue()]
    for _ in jobs:
        site.worker("--concurrency", 1, DATABASES=proxy.databases, MOUL=SHORT_LEASE)
    until(lambda: len(happened("holding")) == 2)
    proxy.down()
    until(lambda: not Node.objects.filter(lease_ends__gt=time.time()).exists())
    record("go")
    proxy.up()
    for job in jobs:
        assert (reaches(job, "completed").attempt, job.errors) == (1, [])


def live_through(steps):
    """Runs in a process of its own, since the server is not the test's."""
    for step in steps:
        connection.close()
        job = hold.enqueue(until=f"{step}: go")
        reaches(job, "executing")
        record(f"{step}: busy")
        until(lambda step=step: happened(f"{step}: over"), 60)
        connection.close()
        for each in job, log_size.enqueue():
            assert (reaches(each, "completed").attempt, each.errors) == (1, [])


def test_a_node_rides_out_a_restart_and_a_read_only_spell(site):
    is_mysql = connection.vendor == "mysql"
    with (MariaDB if is_mysql else Postgres)() as server:
        own = {"default": dj_database_url.parse(server.url)}
        migrate = site.python("-m", "django", "migrate", "--run-syncdb", DATABASES=own)
        assert migrate.wait(60) == 0
        if is_mysql:  # Root may write to a read-only server.
            execute(server.url, "CREATE USER site@'127.0.0.1'")
            execute(server.url, "GRANT ALL ON moul.* TO site@'127.0.0.1'")
            own["default"]["USER"] = "site"

        def set_read_only(value):
            if is_mysql:
                execute(server.url, f"SET GLOBAL read_only = {value}")
            else:
                execute(server.url, f"ALTER SYSTEM SET default_transaction_read_only = {value}")
                execute(server.url, "SELECT pg_reload_conf()")

        process = site.worker(DATABASES=own)
        client = site.call(live_through, ["restart", "read-only"], DATABASES=own)
        until(lambda: happened("restart: busy") and happened("holding"))
        server.stop()
        record("restart: go")
        until(lambda: happened("released"))
        server.start()
        record("restart: over")

        until(lambda: happened("read-only: busy"))
        set_read_only("on")
        record("read-only: go")
        until(lambda: "read only" in process.output.lower().replace("-", " "))
        set_read_only("off")
        record("read-only: over")
        assert client.wait(60) == 0
        assert len(happened("holding")) == 2
        assert process.stop() == 0


def test_connections_and_query_logs_do_not_pile_up(site):
    enqueue_many(job for _ in range(100) for job in (log_size.prepare(), alog_size.prepare(True)))
    process = site.worker(DEBUG=True, DATABASES={"default": site.database | {"CONN_MAX_AGE": 60}})
    all_complete()
    assert max(Job.objects.values_list("result", flat=True)) < 5
    assert sessions() <= SUPERVISOR + 1 + 10 + 10
    process.stop()
    until(lambda: sessions() == 0, 5)


def test_a_thousand_async_jobs_at_once_share_a_few_connections(site):
    enqueue_many(query_and_wait.prepare() for _ in range(1000))
    databases = {"default": site.database | {"CONN_MAX_AGE": 60}}
    process, seen = site.worker("--burst", "--concurrency", 1000, DATABASES=databases), []
    until(lambda: seen.append(sessions()) or process.poll() is not None, 60)
    # A busy machine can stall the holders. The node then adds a connection after one second,
    # another after two more and so on, which comes to ten in the minute that this may take.
    assert 4 < max(seen) <= SUPERVISOR + 1 + 32 + 10
    assert set(Job.objects.values_list("state", "attempt")) == {("completed", 1)}


@pytest.mark.on("postgresql")
def test_leases_are_renewed_while_handlers_queue_for_djangos_pool(site):
    pooled = {"default": site.database | {"OPTIONS": {"pool": {"min_size": 1, "max_size": 4}}}}
    enqueue_many(occupy_a_connection.prepare() for _ in range(100))
    site.worker("--processes", 2, DATABASES=pooled, MOUL=SHORT_LEASE)
    until(lambda: Job.objects.filter(state="completed").values("attempted_by").distinct()[1:])
    outlast_leases()
    assert sessions() <= SUPERVISOR + 2 * (1 + 4)
    all_complete()
    assert set(Job.objects.values_list("attempt", flat=True)) == {1}


@pytest.mark.on("postgresql")
def test_everything_works_through_pgbouncer_and_no_session_state_is_left(
    site, server_url, elsewhere
):
    import psycopg

    Counter.objects.create(name="n")
    with PgBouncer(server_url) as bouncer:
        address = {"HOST": "127.0.0.1", "PORT": urlsplit(bouncer.url).port}
        process = site.worker(DATABASES={"default": site.database | address}, env=elsewhere)
        held = ahold.enqueue()
        enqueue_many(job for _ in range(50) for job in (count.prepare(), acount.prepare()))
        until(lambda: Counter.objects.get().value == 100)
        reaches(echo.using(delay=0.2).enqueue(), "completed")
        held.cancel()
        reaches(held, "discarded")
        assert process.stop() == 0
        assert "error" not in process.output.lower()

        clients = [psycopg.connect(bouncer.url) for _ in range(sessions())]
        state = """SELECT name FROM pg_settings WHERE source = 'session' AND name NOT IN
            ('TimeZone', 'client_encoding', 'DateStyle', 'standard_conforming_strings')
            UNION ALL SELECT pg_listening_channels()
            UNION ALL SELECT name FROM pg_prepared_statements
            UNION ALL SELECT locktype FROM pg_locks WHERE pid = pg_backend_pid() AND objid > 0"""
        assert [row for client in clients for row in client.execute(state)] == []
        for client in clients:
            client.close()


def enqueue_slowly(times):
    for _ in range(times):
        with transaction.atomic():
            echo.enqueue()
        time.sleep(0.002)


def test_many_enqueuers_and_claimers_on_a_nearly_empty_table_meet_no_deadlock(site):
    process = site.ready_worker("--processes", 4, MOUL={"KEEP_COMPLETED": 0})
    for enqueuer in [site.call(enqueue_slowly, 150) for _ in range(4)]:
        assert enqueuer.wait(60) == 0
    all_complete()
    assert len({event.job for event in happened("ran")}) == len(happened("ran")) == 600
    assert "error" not in process.output.lower()


@worker(max_attempts=1)
def query_once():
    record("querying")
    return Counter.objects.count()


@worker
def show_and_set_lock_timeout():
    with connection.cursor() as cursor:
        cursor.execute("SHOW lock_timeout")
        found = cursor.fetchone()[0]
        cursor.execute("SET lock_timeout = 1234")
    return found


@worker(max_attempts=1)
def meet_in_the_database():
    Counter.objects.count()
    record("connected")
    until(lambda: len(happened("connected")) >= 10)


def test_an_idle_worker_holds_no_connection_for_its_handlers(site):
    site.worker()
    reaches(echo.enqueue(), "completed")
    own = sessions()
    enqueue_many(each.prepare() for each in [occupy_a_connection, query_and_wait] * 3)
    all_complete()
    until(lambda: sessions() <= own)


@pytest.mark.on("postgresql")
def test_djangos_pool_serves_every_slot_and_passes_on_no_state(site):
    enqueue_many(meet_in_the_database.prepare() for _ in range(10))
    jobs = [show_and_set_lock_timeout.enqueue() for _ in range(30)]
    site.burst(DATABASES={"default": site.database | {"OPTIONS": {"pool": True}}})
    all_complete(0)
    assert {job.get_result(0) for job in jobs} == {"0"}


@pytest.mark.on("postgresql")
def test_jobs_wait_for_a_small_pool_without_failing(site):
    enqueue_many(occupy_a_connection.using(timeout=1).prepare() for _ in range(7))
    pool = {"min_size": 1, "max_size": 1, "timeout": 0.1}
    site.burst(DATABASES={"default": site.database | {"OPTIONS": {"pool": pool}}})
    assert set(Job.objects.values_list("state", "attempt")) == {("completed", 1)}


@pytest.mark.on("postgresql")
def test_a_server_with_no_connection_to_spare_costs_no_job_an_attempt(site, server_url):
    role = f"{site.database['NAME']}_full"
    execute(server_url, f"CREATE ROLE {role} LOGIN PASSWORD 'full' IN ROLE pg_write_all_data")
    try:
        execute(server_url, f"GRANT pg_read_all_data TO {role}")
        login = {"USER": role, "PASSWORD": "full"}
        process = site.worker(DATABASES={"default": site.database | login})
        reaches(echo.enqueue(), "completed")
        execute(server_url, f"ALTER ROLE {role} CONNECTION LIMIT 0")
        enqueue_many(query_once.prepare() for _ in range(50))
        until(lambda: "Claiming no jobs" in process.output and happened("querying"))
        execute(server_url, f"ALTER ROLE {role} CONNECTION LIMIT -1")
        until(lambda: not Job.objects.filter(state__in=["available", "executing"]).exists())
        assert set(Job.objects.values_list("state", "attempt")) == {("completed", 1)}
    finally:
        execute(server_url, f"DROP ROLE {role}")
