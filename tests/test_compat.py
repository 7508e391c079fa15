"""What django_moul/compat.py assumes of Django. A failure here means that Django has changed."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

import pytest
from django.core.cache import caches
from django.core.handlers.base import BaseHandler
from django.db import connection, connections, transaction
from django.db.models import functions
from django.db.utils import ConnectionHandler
from django.test.utils import CaptureQueriesContext

from tests.app.models import Counter
from tests.internals import aliases, compat, driver, patches


@pytest.mark.on("sqlite")
def test_a_sqlite_connection_is_of_our_class_and_of_the_projects(db):
    class Own(sqlite3.Connection):
        pass

    settings = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    other = ConnectionHandler({"default": settings | {"OPTIONS": {"factory": Own}}})["default"]
    with other.cursor() as cursor:
        assert isinstance(cursor.cursor, driver.Cursor)
    assert isinstance(other.connection, Own)
    other.connection.close()


def test_a_view_says_on_which_aliases_it_is_atomic(monkeypatch):
    assert not compat.is_atomic_on(print, "default")
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    assert compat.is_atomic_on(print, "default")
    assert not compat.is_atomic_on(transaction.non_atomic_requests(lambda request: None), "default")


def test_an_async_view_is_still_refused_under_atomic_requests(monkeypatch):
    async def view(request):
        pass

    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    aliases.install()
    with pytest.raises(RuntimeError, match="async views"):
        BaseHandler().make_view_atomic(view)


def test_a_connection_is_watched_only_while_something_watches(db):
    other = connection.copy()
    assert not compat.is_watched(other)
    with other.execute_wrapper(print):
        assert compat.is_watched(other)
    with CaptureQueriesContext(other):
        assert compat.is_watched(other)
    other.close()


def test_a_wrapper_connects_and_makes_cursors_through_the_methods_that_we_replace(db):
    other = connection.copy()
    called = []

    def spy(name):
        return lambda *args: called.append(name) or getattr(original, name)(*args)

    names = compat.ConnectingMethods._fields
    original = compat.intercept_connecting(other, compat.ConnectingMethods(*map(spy, names)))
    other.cursor().close()
    other.close()
    assert set(called) == set(names)

    other.ensure_connection()
    inherited = other.connection
    compat.abandon_connection(other)
    called.clear()
    other.cursor().close()
    assert not called and other.connection is not inherited
    inherited.close()
    other.close()


def test_a_threads_wrapper_is_found_without_being_made(db):
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(compat.existing_wrapper, "default").result() is None
    assert compat.existing_wrapper("default") is connections["default"]


def test_a_wrapper_that_has_the_servers_facts_need_not_connect_for_its_version(db):
    other = connection.copy()
    vars(other).update(compat.server_facts(connection))
    other.connect = lambda: pytest.fail("It connected.")
    assert other.get_database_version() == connection.get_database_version()


@pytest.mark.on("postgresql")
def test_a_renewed_psycopg_connection_is_as_a_new_one_and_the_old_is_closed(db):
    import psycopg

    old = connection.get_new_connection(connection.get_connection_params())
    attributes = set(vars(old))
    renew = compat.psycopg_renewer(old)
    cursor = old.cursor()
    with renew(old) as new:
        assert set(vars(new)) == attributes
        assert new.execute("SELECT 1").fetchone() == (1,)
        with pytest.raises(psycopg.OperationalError):
            cursor.execute("SELECT 1")


def test_open_atomic_blocks_can_be_rolled_back(transactional_db):
    transaction.atomic().__enter__()
    Counter.objects.create(name="n")
    transaction.atomic().__enter__()
    compat.roll_back_atomic_blocks(connection)
    assert connection.get_autocommit() and not Counter.objects.exists()


def test_a_new_context_gets_its_cache_backend_from_us(monkeypatch):
    monkeypatch.setattr(caches, "create_connection", caches.create_connection)
    patches.cache_creation(lambda alias: f"ours for {alias}")
    assert Context().run(lambda: caches["default"]) == "ours for default"


def test_a_tests_own_transaction_is_told_from_those_inside_it(db):
    depth = len(compat.savepoints(connection))
    assert compat.is_in_test_transaction_only(connection)
    with transaction.atomic(), transaction.atomic(savepoint=False):
        assert not compat.is_in_test_transaction_only(connection)
        assert [bool(name) for name in compat.savepoints(connection)[depth:]] == [True, False]


def test_commit_hooks_can_be_run_early_and_once(db):
    ran = []
    transaction.on_commit(lambda: ran.append("earlier"))
    with compat.running_commit_hooks(connection), compat.running_commit_hooks(connection):
        transaction.on_commit(lambda: 1 / 0, robust=True)
        transaction.on_commit(lambda: transaction.on_commit(lambda: ran.append("nested")))
    assert ran == ["nested"]


@pytest.mark.on("sqlite")
def test_sqlite_can_put_a_time_into_a_zone(db):
    sql, params = compat.sqlite_time_in_zone("%s", ["2030-12-31 20:30:00.500000"], "Asia/Tokyo")
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {sql}", params)
        assert cursor.fetchone() == ("2031-01-01 05:30:00.500000",)


def test_every_truncation_has_one_base_and_no_sql_of_its_own_for_a_database():
    for function in (functions.TruncDate, functions.TruncTime, functions.Trunc):
        assert issubclass(function, compat.TruncBase)
        assert not {"as_sqlite", "as_mysql"} & vars(function).keys()


def test_a_transactions_hooks_can_be_read(db):
    transaction.on_commit(print)
    assert compat.commit_hooks(connection) == [print]


def test_a_commit_hook_can_be_put_ahead_of_others(transactional_db):
    ran = []
    with transaction.atomic():
        transaction.on_commit(lambda: ran.append("earlier"))
        compat.insert_commit_hook(connection, 0, lambda: ran.append("ours"))
    assert ran == ["ours", "earlier"]
