"""The parts of Django that we use and it does not document. tests/test_compat.py pins each one.

Nothing here changes a class. That is done in `patches.py` alone.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from django.db import connections
from django.db.models.functions.datetime import TruncBase as TruncBase  # Of TruncDate and the rest.
from django.db.utils import load_backend

TASK_LOGGERS = ("django.tasks", "django_tasks")  # Where Django and its backport tell of each task.


def sqlite_module() -> Any:
    """The driver through which Django's SQLite backend connects. Some sites put in another."""
    return load_backend("django.db.backends.sqlite3").Database


def sqlite_time_in_zone(sql: str, params: Any, zone: str) -> tuple[str, tuple[Any, ...]]:
    """SQL that turns a time in UTC into one in `zone`, by functions that Django gives SQLite."""
    day = f"django_datetime_cast_date({sql}, %s, 'UTC')"
    time = f"django_datetime_cast_time({sql}, %s, 'UTC')"
    return f"({day} || ' ' || {time})", (*params, zone, *params, zone)


def is_watched(connection: Any) -> bool:
    """Whether something logs, wraps or forbids the queries that go through Django's cursor."""
    # SimpleTestCase and the debug toolbar both replace the connection's `cursor` method.
    return bool(
        connection.execute_wrappers or connection.queries_logged or "cursor" in vars(connection)
    )


def part_that_prevents_paging(queryset: Any) -> str | None:
    """What would be lost, or mean something else, if the queryset were read in pages of keys."""
    query = queryset.query
    has_window = any(each.contains_over_clause for each in query.annotations.values())
    parts = {
        "a slice": query.is_sliced,
        "an order; end it with order_by()": query.order_by or query.extra_order_by,
        "reverse()": not query.standard_ordering,
        "values() or values_list()": queryset._fields is not None,
        "distinct() with fields": query.distinct_fields,
        f"{query.combinator}()": query.combinator,
        "select_for_update()": query.select_for_update,
        "a window function": has_window or query.where.contains_over_clause,
    }
    return next((part for part, is_there in parts.items() if is_there), None)


# Keeping handlers' connections between jobs. A wrapper is what `connections[alias]` returns.


class ConnectingMethods(NamedTuple):
    connect: Callable[[], None]  # Gets a driver's connection, sets it up and tells the receivers.
    new_driver: Callable[[dict[str, Any]], Any]
    cursor: Callable[..., Any]  # Makes every cursor, named or not.
    close_driver: Callable[[], None]


_CONNECTING_METHODS = ("connect", "get_new_connection", "_cursor", "_close")


def intercept_connecting(wrapper: Any, ours: ConnectingMethods) -> ConnectingMethods:
    """Replace these methods on one wrapper, and return those that it had."""
    original = ConnectingMethods(*(getattr(wrapper, name) for name in _CONNECTING_METHODS))
    vars(wrapper).update(zip(_CONNECTING_METHODS, ours, strict=True))
    return original


def stop_intercepting(wrapper: Any) -> None:
    for name in _CONNECTING_METHODS:
        vars(wrapper).pop(name, None)


def existing_wrapper(alias: str) -> Any:
    """This thread's wrapper, or None where `connections[alias]` would make one."""
    return getattr(connections._connections, alias, None)  # type: ignore[attr-defined]


def server_facts(wrapper: Any) -> dict[str, object]:
    """The attributes in which a wrapper caches what it would connect to find out."""
    if wrapper.vendor == "postgresql":
        return {"pg_version": wrapper.connection.info.server_version}
    return {"mysql_server_data": wrapper.mysql_server_data} if wrapper.vendor == "mysql" else {}


def leave_pool(wrapper: Any) -> int | None:
    """Make a wrapper connect outside Django's pool, and return the pool's `max_size`, if any.

    That pool passes one user's session to the next as it is, and fails those who wait too long.
    """
    options = wrapper.settings_dict["OPTIONS"]
    if wrapper.vendor != "postgresql" or not options.get("pool"):
        return None
    pool = {} if options["pool"] is True else options["pool"]
    wrapper.settings_dict = wrapper.settings_dict | {"OPTIONS": options | {"pool": False}}
    if "connection_class" in pool or "conninfo" in pool:  # Log in as the pool would have.
        connect = pool.get("connection_class", wrapper.Database).connect
        connect = partial(connect, pool.get("conninfo", ""))
        wrapper.Database = SimpleNamespace(**vars(wrapper.Database) | {"connect": connect})
    return pool.get("max_size")


def psycopg_renewer(opened: Any) -> Callable[[Any], Any]:
    """Return a function that moves libpq's connection to a new object, set up as `opened` now is.

    The old object is left closed, so whatever still holds it or its cursors can reach no server.
    """
    import psycopg

    names = ("cursor_factory", "row_factory", "prepare_threshold", "isolation_level")
    options = {name: getattr(opened, name) for name in names}
    adapters = psycopg.adapt.AdaptersMap(opened.adapters)
    closed = psycopg.pq.PGconn.connect_start(b"nonsense")  # This fails before it opens a socket.
    closed.finish()

    def renew(old: Any) -> Any:
        new = psycopg.Connection(old.pgconn)
        old.pgconn = closed
        new._adapters = psycopg.adapt.AdaptersMap(adapters)
        for name, value in options.items():
            if value != getattr(new, name):
                setattr(new, name, value)
        return new

    return renew


def roll_back_atomic_blocks(wrapper: Any) -> None:
    while wrapper.atomic_blocks:
        wrapper.needs_rollback = True
        wrapper.atomic_blocks[-1].__exit__(None, None, None)


def abandon_connection(wrapper: Any) -> None:
    """Make a wrapper connect anew, in Django's own way, without a word to its present server."""
    stop_intercepting(wrapper)
    wrapper.connection = None
    wrapper.in_atomic_block = False


def is_atomic_on(view: Callable[..., Any], alias: str) -> bool:
    """Whether ATOMIC_REQUESTS puts this view in a transaction on this alias."""
    is_exempt = alias in getattr(view, "_non_atomic_requests", ())
    return bool(connections.settings[alias]["ATOMIC_REQUESTS"]) and not is_exempt


def is_in_test_transaction_only(connection: Any) -> bool:
    """Whether every open `atomic()` block, if there is any, is one that a TestCase opened."""
    return all(getattr(block, "_from_testcase", False) for block in connection.atomic_blocks)


def savepoints(connection: Any) -> list[str | None]:
    """The savepoint of each `atomic()` block but the outermost, or None where it made none."""
    return connection.savepoint_ids  # type: ignore[no-any-return]


@contextmanager
def running_commit_hooks(connection: Any) -> Iterator[None]:
    """As the block ends, run and forget the `on_commit` hooks that were registered within it."""
    earlier = len(connection.run_on_commit)
    try:
        yield
    finally:
        try:
            while len(connection.run_on_commit) > earlier:
                _, hook, is_robust = connection.run_on_commit.pop(earlier)
                try:
                    hook()
                except Exception:
                    if not is_robust:
                        raise
                    logging.getLogger("django.db.backends.base").exception("%r failed.", hook)
        finally:
            del connection.run_on_commit[earlier:]  # Django too drops those after one that raises.


def commit_hooks(connection: Any) -> list[Callable[[], object]]:
    """What `on_commit` has been given in the open transaction, oldest first."""
    return [hook for _, hook, _ in connection.run_on_commit]


def insert_commit_hook(connection: Any, index: int, hook: Callable[[], object]) -> None:
    """As `on_commit` in an open transaction, but at this index among the hooks and not last."""
    connection.on_commit(hook)
    connection.run_on_commit.insert(index, connection.run_on_commit.pop())
