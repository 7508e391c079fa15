"""A job in a worker sees what it would see on a new thread with a new connection.

Scripts of careless actions run one after another in a worker, and again on a new thread each, where
Django connects in its own way. Everything that a script can observe must be the same both times.
"""

import os
import random
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import dj_database_url
import pytest
from asgiref.sync import sync_to_async
from django.db import connection, connections, transaction
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from django_moul import enqueue_many, worker
from django_moul.models import Job
from tests.app.models import Counter
from tests.engine.test_drivers import other_driver
from tests.events import happened, reaches, record, until
from tests.servers import MariaDB, PgBouncer, execute

CASES = int(os.environ.get("ORACLE_CASES", 40))

# For each database: statements that change a session, and a query whose answer would show it.
STATEMENTS = {
    "sqlite": {
        "PRAGMA case_sensitive_like = ON": "SELECT 'a' LIKE 'A'",
        "CREATE TEMP TABLE scratch (n int)": "SELECT COUNT(*) FROM sqlite_temp_master",
        "ATTACH ':memory:' AS other": "SELECT COUNT(*) FROM other.sqlite_master",
    },
    "postgresql": {
        "SET statement_timeout = 12345": "SHOW statement_timeout",
        "SET TIME ZONE 'Asia/Tokyo'": "SHOW TIME ZONE",
        "SET client_encoding = 'LATIN1'": "SHOW client_encoding",
        "SET search_path = acme, public": "SHOW search_path",
        "SET ROLE pg_read_all_data": "SELECT current_user::text",
        "SET default_transaction_read_only = on": "SHOW transaction_read_only",
        "SELECT set_tenant(id) FROM app_counter": "SHOW application_name",
        "CREATE TEMP TABLE scratch (n int)": "SELECT to_regclass('scratch')::text",
        "PREPARE mine AS SELECT 1": "SELECT COUNT(*) FROM pg_prepared_statements WHERE from_sql",
        "LISTEN mine": "SELECT COUNT(*) FROM pg_listening_channels()",
        "DECLARE mine CURSOR WITH HOLD FOR SELECT 1": "SELECT COUNT(*) FROM pg_cursors",
        "SELECT nextval('app_counter_id_seq')": "SELECT lastval() > 0",
        "SELECT pg_advisory_lock_shared(7)": """SELECT COUNT(*) FROM pg_locks
            WHERE locktype = 'advisory' AND pid = pg_backend_pid()""",
    },
    "mysql": {
        "SET @mine = 1": "SELECT @mine",
        "SELECT set_tenant(id) FROM app_counter": "SELECT @tenant",
        "SET NAMES latin1": "SELECT @@character_set_client, @@collation_connection",
        "SET sql_mode = ''": "SELECT @@sql_mode",
        "SET SESSION TRANSACTION READ ONLY": "SELECT @@tx_read_only, @@tx_isolation",
        "SELECT LAST_INSERT_ID(5)": "SELECT LAST_INSERT_ID() > 0",
        "USE information_schema": "SELECT DATABASE()",
        "SELECT GET_LOCK(CONNECTION_ID(), 0)": "SELECT IS_FREE_LOCK(CONNECTION_ID())",
        "CREATE TEMPORARY TABLE scratch (n int)": "SELECT COUNT(*) FROM scratch",
    },
}
SET_TENANT = {
    "postgresql": """CREATE OR REPLACE FUNCTION set_tenant(bigint) RETURNS text LANGUAGE sql
        AS $$ SELECT set_config('application_name', 'acme', false) $$""",
    "mysql": "CREATE FUNCTION IF NOT EXISTS set_tenant(n int) RETURNS int NO SQL RETURN @tenant:=7",
}
# What a receiver or a backend sets up, and how to read it.
MARK = {
    "sqlite": ("CREATE TEMP VIEW mark AS SELECT 77", "SELECT * FROM mark"),
    "postgresql": ("SET lock_timeout = 7777", "SHOW lock_timeout"),
    "mysql": ("SET @mark = 77", "SELECT @mark"),
}
# For each driver: what a job may do to its connection, and what would show it.
DRIVER_CHANGES = {
    "sqlite3": {
        "driver.row_factory = lambda cursor, row: (*row, 0)": "driver.row_factory is None",
        "driver.text_factory = bytes": "driver.text_factory",
        "driver.isolation_level = 'DEFERRED'": "driver.isolation_level",
        "driver.create_function('lower', 1, str)": "ask(db, \"SELECT lower('A')\")",
        "driver.set_authorizer(deny_deletes)": "ask(db, 'DELETE FROM app_counter WHERE id < 0')",
        "driver.mine = 1": "driver.mine",
    },
    "psycopg": {
        "driver.isolation_level = 4": "driver.isolation_level",
        "driver.read_only = True": "driver.read_only",
        "driver.autocommit = False": "driver.autocommit",
        "driver.prepare_threshold = 0": "driver.prepare_threshold",
        "driver.prepared_max = 1": "driver.prepared_max",
        "driver.row_factory = db.Database.rows.namedtuple_row": "driver.row_factory.__name__",
        "driver.cursor_factory = db.Database.ClientCursor": "driver.cursor_factory",
        "driver.add_notice_handler(lambda _: heard.append('notice'))": (
            "ask(db, 'DROP TABLE IF EXISTS no_such_table')"
        ),
        "driver.adapters.register_loader('int2', db.Database.types.string.TextLoader)": (
            "ask(db, 'SELECT 1::int2')"
        ),
        "driver.mine = 1": "driver.mine",
    },
    "psycopg2": {
        "driver.isolation_level = 3": "driver.isolation_level",
        "driver.readonly = True": "driver.readonly",
        "driver.autocommit = False": "driver.autocommit",
        "driver.set_client_encoding('LATIN1')": "driver.encoding",
        "driver.cursor_factory = db.Database.extras.NamedTupleCursor": "driver.cursor_factory",
        "driver.string_types[21] = db.Database.STRING": "ask(db, 'SELECT 1::int2')",
        "ask(db, 'DROP TABLE IF EXISTS no_such_table')": "driver.notices",
    },
    "MySQLdb": {
        "driver.cursorclass = db.Database.cursors.DictCursor": "driver.cursorclass",
        "driver.set_character_set('latin1')": "driver.encoding, driver.character_set_name()",
        "driver.autocommit(False)": "driver.get_autocommit()",
        "driver.encoders[int] = lambda *_: '0'": "driver.literal(1)",
        "driver.converter[246] = float": "ask(db, 'SELECT 1.5')",
        "driver.mine = 1": "driver.mine",
    },
}
DRIVER_CHANGES["pymysql"] = DRIVER_CHANGES["MySQLdb"]
DJANGO_CHANGES = {
    "db.mine = 1": "db.mine",
    "db.force_debug_cursor = True": "db.force_debug_cursor",
    "db.features.supports_comments = 'changed'": "db.features.supports_comments",
    "db.execute_wrappers.append(pass_through)": "len(db.execute_wrappers)",
    "db.savepoint_state += 100": "db.savepoint_state",
    "db.set_schema('acme')": "db.schema_name",
    "db.close()": "db.isolation_level",
    "commit(db)": "db.run_on_commit",
    "commit(db, fail=True)": "db.transaction_mode",
    "commit(db, fail_savepoint=True)": "commit(db)",
    "ask(db, 'SELECT nonsense')": "[query for query in db.queries if 'nonsense' in query['sql']]",
    "db.set_autocommit(False)": "db.autocommit",
    "half_read(db)": "Counter.objects.using(db.alias).count()",
}

heard = []  # What hooks and handlers have been called since the script began.
kept = []  # Iterators that were never finished.
drivers = []


def ask(db, sql):
    with db.cursor() as cursor:
        cursor.execute(sql)
        return list(cursor.fetchall()) if cursor.description else None


def commit(db, fail=False, fail_savepoint=False):
    with transaction.atomic(db.alias):
        db.on_commit(lambda: heard.append("outer hook"))
        with transaction.atomic(db.alias):
            db.on_commit(lambda: heard.append("inner hook"))
            rows = Counter.objects.using(db.alias).filter(name="a").update(value=1)
            db.set_rollback(fail_savepoint)
        db.set_rollback(fail)
    return rows


def half_read(db):
    kept.append(rows := Counter.objects.using(db.alias).iterator(chunk_size=1))
    next(rows)


def pass_through(execute, *arguments):
    return execute(*arguments)


def deny_deletes(action, *details):
    return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_DELETE else sqlite3.SQLITE_OK


class Guarded(sqlite3.Connection):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.set_authorizer(deny_deletes)


@receiver(connection_created)
def set_up(connection, **kwargs):
    """A project's receivers, each on the alias that is named for it."""
    if connection.alias == "receiver":
        connection.execute_wrappers.append(pass_through)
        ask(connection, MARK[connection.vendor][0])
        if connection.Database.__name__ == "psycopg":
            connection.connection.add_notice_handler(lambda _: heard.append("receiver's notice"))
    if connection.alias == "authorizer":
        connection.connection.set_authorizer(deny_deletes)


def changes(vendor, driver):
    """Each thing that a script may do, and the expression that would show it."""
    statements = {f"ask(db, {a!r})": f"ask(db, {b!r})" for a, b in STATEMENTS[vendor].items()}
    return DJANGO_CHANGES | DRIVER_CHANGES[driver] | statements


def play(alias, script):
    """Look at everything and then misbehave. Return what came of each line."""
    db = connections[alias]
    heard.clear()
    db.ensure_connection()
    driver = db.Database.__name__.partition(".")[0]
    looks = [f"ask(db, {MARK[db.vendor][1]!r})", *changes(db.vendor, driver).values()]

    def attempt(run, line):
        try:
            db.ensure_connection()
            return repr(run(line, globals() | {"db": db, "driver": db.connection}))
        except Exception as error:
            return type(error).__name__

    seen = {line: attempt(eval, line) for line in looks}
    db.errors_occurred = False  # Some looks fail, which alone would have the connection closed.
    return seen | {"script": [attempt(exec, line) for line in script], "heard": list(heard)}


def session(alias):
    """Something that is the same for as long as one connection to the database is."""
    db = connections[alias]
    db.ensure_connection()
    if db.vendor == "sqlite":
        drivers.append(db.connection)
        return id(db.connection)
    return db.connection.thread_id() if db.vendor == "mysql" else db.connection.info.backend_pid


@worker(max_attempts=1)
def in_worker(number: int, alias: str, script: list[str]):
    record(
        "in worker", number=number, alias=alias, session=session(alias), seen=play(alias, script)
    )


@worker(max_attempts=1)
async def in_async_worker(number: int, alias: str, script: list[str]):
    await sync_to_async(in_worker)(number, alias, script)


@worker(max_attempts=1)
def on_new_thread(number: int, alias: str, script: list[str]):
    kept.clear()

    def run():
        try:
            record("on new thread", number=number, seen=play(alias, script))
        finally:
            kept.clear()
            connections.close_all()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()


@worker
def use_guarded_factory():
    connections.settings["factory"]["OPTIONS"]["factory"] = Guarded


def persistent(database):
    """A connection that can be kept is then kept however slow the machine is."""
    return database | {"CONN_MAX_AGE": 60}


def aliases(database):
    """Those whose connections are to be kept, and those whose are not."""
    lasting = persistent(database)
    own_backend = database | {"ENGINE": "tests.engine.own_backend"}
    if connection.vendor == "sqlite":
        options = {"init_command": "PRAGMA cache_size = 5", "transaction_mode": "EXCLUSIVE"}
        others = dict.fromkeys(["receiver", "authorizer"], lasting)
        others |= {"own": own_backend, "factory": database}
        return {"default": lasting, "options": lasting | {"OPTIONS": options}}, others
    reused = {"default": lasting, "receiver": lasting}
    if connection.vendor == "postgresql":
        options = {"isolation_level": 3, "options": "-c lock_timeout=5555"}
        reused["tenants"] = lasting | {"ENGINE": "django_tenants.postgresql_backend"}
    else:
        options = {"init_command": "SET SESSION TRANSACTION READ ONLY", "sql_mode": "TRADITIONAL"}
    return reused | {"options": lasting | {"OPTIONS": options}}, {"own": own_backend}


def compare(site, driver, is_kept=True, **settings):
    Counter.objects.bulk_create(Counter(name=name) for name in "abc")
    if connection.vendor in SET_TENANT:
        ask(connection, SET_TENANT[connection.vendor])
    reused, others = aliases(site.database)
    if not is_kept:  # With CONN_MAX_AGE, Django would pass one job's state to the next.
        reused, others = {}, others | {k: v | {"CONN_MAX_AGE": 0} for k, v in reused.items()}
    databases = reused | others
    lines = list(changes(connection.vendor, driver))
    chance = random.Random(CASES)
    # Each line is tried alone, since another might have the connection closed, and so hide it.
    cases = [("default", [line]) for line in [*lines, "pass"]]
    for _ in range(CASES):
        cases.append((chance.choice(list(databases)), chance.sample(lines, chance.randint(1, 4))))
    cases += [(alias, []) for alias in databases for _ in range(3)]

    if "factory" in databases:
        use_guarded_factory.enqueue()
    for workers in [in_worker, in_async_worker], [on_new_thread]:
        enqueue_many(chance.choice(workers).prepare(n, *case) for n, case in enumerate(cases))
    site.worker("--burst", "--concurrency", 1, DATABASES=databases, **settings).wait(100 + CASES)

    assert not Job.objects.exclude(state__in=["completed", "discarded"]).exists()
    ours, plain = happened("in worker"), happened("on new thread")
    assert [each.number for each in ours] == [each.number for each in plain]
    assert len(ours) == len(cases)
    for one, other in zip(ours, plain, strict=True):
        earlier = [case for case in cases[: one.number + 1] if case[0] == one.alias][-2:]
        assert one.seen == other.seen, earlier
    for alias in databases:
        *_, before_last, last = happened("in worker", alias=alias)
        assert (before_last.session == last.session) == (alias in reused), alias


@pytest.mark.oracle
def test_a_job_sees_what_it_would_on_a_new_thread_with_a_new_connection(site):
    compare(site, connection.Database.__name__.partition(".")[0])


@pytest.mark.oracle
@pytest.mark.on("postgresql", "mysql")
def test_it_does_so_through_the_other_driver_too(site, tmp_path):
    name, env = other_driver(tmp_path)
    compare(site, name, is_kept=name != "pymysql", env=env)


@worker(max_attempts=1)
def query(alias: str, *statements: str):
    return [session(alias), *(ask(connections[alias], sql) for sql in statements)]


@pytest.mark.on("postgresql")
def test_a_connection_through_a_pooler_is_closed_as_after_a_request(site, server_url):
    jobs = [query.enqueue("pooled") for _ in range(3)]
    lasting = [query.enqueue("lasting", "SELECT 1") for _ in range(3)]
    with PgBouncer(server_url) as bouncer:
        pooled = site.database | {"HOST": "127.0.0.1", "PORT": urlsplit(bouncer.url).port}
        databases = {"default": site.database, "pooled": pooled, "lasting": persistent(pooled)}
        site.burst("--concurrency", 1, DATABASES=databases)
    assert len({job.get_result(0)[0] for job in jobs}) == 3
    assert len({job.get_result(0)[0] for job in lasting}) == 1


@pytest.mark.on("postgresql")
def test_a_connection_that_a_login_trigger_may_have_set_up_is_not_reset(site):
    # Servers before 17 have no such triggers, so the catalogue is made to list one.
    ask(connection, "CREATE FUNCTION greet() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN END'")
    try:
        ask(connection, "CREATE EVENT TRIGGER greet ON sql_drop EXECUTE FUNCTION greet()")
        ask(connection, "UPDATE pg_event_trigger SET evtevent = 'login'")
        jobs = [query.enqueue("default") for _ in range(3)]
        site.burst("--concurrency", 1)
    finally:
        ask(connection, "DROP FUNCTION greet CASCADE")
    assert len({job.get_result(0)[0] for job in jobs}) == 3


@pytest.mark.slow
@pytest.mark.on("mysql")
def test_a_job_has_what_init_connect_set_and_no_role_of_an_earlier_job(site):
    with MariaDB() as plain, MariaDB() as greeting:
        databases = {"default": site.database}
        for alias, server in {"plain": plain, "greeting": greeting}.items():
            execute(server.url, "CREATE USER site@'127.0.0.1'")  # Root is spared init_connect.
            execute(server.url, "GRANT ALL ON moul.* TO site@'127.0.0.1'")
            databases[alias] = dj_database_url.parse(server.url) | {"USER": "site"}
        databases["plain"] = persistent(databases["plain"])
        execute(plain.url, "CREATE ROLE auditor")
        execute(plain.url, "GRANT auditor TO site@'127.0.0.1'")
        execute(greeting.url, "SET GLOBAL init_connect = 'SET @greeted = 1'")
        greeted = [query.enqueue("greeting", "SELECT @greeted") for _ in range(3)]
        roles = [query.enqueue("plain", "SELECT CURRENT_ROLE()", "SET ROLE auditor") for _ in "abc"]
        site.burst("--concurrency", 1, DATABASES=databases)
    assert [job.get_result(0)[1] for job in greeted] == [[[1]]] * 3
    assert [job.get_result(0)[1] for job in roles] == [[[None]]] * 3


@pytest.mark.on("mysql")
def test_no_job_writes_through_a_read_only_alias_that_persists(site, tmp_path):
    options = {"init_command": "SET SESSION TRANSACTION READ ONLY"}
    databases = {
        "default": site.database,
        "replica": persistent(site.database) | {"OPTIONS": options},
    }
    jobs = []
    for _ in range(2):
        query.enqueue("replica", "SELECT 1")
        jobs.append(query.enqueue("replica", "DELETE FROM app_counter"))
    site.burst("--concurrency", 1, DATABASES=databases, env=other_driver(tmp_path)[1])
    assert all("READ ONLY" in reaches(job, "discarded", 0).error for job in jobs)


@worker
def connect_with_a_new_password():
    connections.settings["other"]["PASSWORD"] = f"token-{time.monotonic()}"
    session("other")
    others = "SELECT COUNT(*) FROM pg_stat_activity WHERE application_name = current_database()"
    until(lambda: ask(connections["other"], others) == [(1,)], 5)


@pytest.mark.on("postgresql")
def test_connections_do_not_pile_up_when_each_has_a_password_of_its_own(site):
    other = persistent(site.database) | {"OPTIONS": {"application_name": site.database["NAME"]}}
    jobs = [connect_with_a_new_password.using(max_attempts=1).enqueue() for _ in range(3)]
    site.burst("--concurrency", 1, DATABASES={"default": site.database, "other": other})
    assert all(reaches(job, "completed", 0) for job in jobs)


@worker(max_attempts=1)
def connect_with_a_stale_login(path: str):
    with open(path, "w") as file:
        file.write("nobody")
    Counter.objects.count()


@pytest.mark.on("postgresql", "mysql")
def test_a_refused_login_is_tried_again_with_new_credentials(site, tmp_path):
    login = tmp_path / "login"
    login.write_text(site.database["USER"])
    database = site.database | {"ENGINE": "tests.engine.own_backend", "USER_FILE": str(login)}
    process = site.ready_worker(DATABASES={"default": database})
    job = connect_with_a_stale_login.enqueue(str(login))
    until(lambda: "Claiming no jobs" in process.output)
    login.write_text(site.database["USER"])
    assert reaches(job, "completed").errors == []


# As Azure's does, this class supplies a login that the settings lack.
SETTINGS_WITH_A_CONNECTION_CLASS = """
import psycopg
from tests.settings import *

class LoggingIn(psycopg.Connection):
    @classmethod
    def connect(cls, *args, user=DATABASES["default"]["USER"], **kwargs):
        return super().connect(*args, user=user, **kwargs)

pool = {"connection_class": LoggingIn, "min_size": 1}
DATABASES["default"] |= {"USER": "", "OPTIONS": {"pool": pool}}
"""


@pytest.mark.on("postgresql")
def test_a_worker_logs_in_through_the_connection_class_of_djangos_pool(site, tmp_path):
    (tmp_path / "azure_site.py").write_text(SETTINGS_WITH_A_CONNECTION_CLASS)
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    env = {"PYTHONPATH": path, "DJANGO_SETTINGS_MODULE": "azure_site", "PGUSER": "nobody"}
    jobs = [query.enqueue("default", "SELECT current_user::text") for _ in range(2)]
    site.burst("--concurrency", 1, env=env)
    assert [job.get_result(0)[1] for job in jobs] == [[[site.database["USER"]]]] * 2
