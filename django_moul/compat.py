"""The parts of Django that we use and it does not document. tests/test_compat.py pins each one.

Nothing here changes a class. That is done in `patches.py` alone.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from django.db import connections
from django.db.backends.sqlite3 import base as sqlite_backend
from django.db.models.functions.datetime import TruncBase as TruncBase  # Of TruncDate and the rest.
from django.utils.functional import cached_property


def sqlite_module() -> Any:
    """The driver through which Django's SQLite backend connects. Some sites put in another."""
    return sqlite_backend.Database  # type: ignore[attr-defined]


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


# Keeping handlers' connections between jobs. A wrapper is what `connections[alias]` returns.


class ConnectingMethods(NamedTuple):
    connect: Callable[[], None]  # Gets a driver's connection, sets it up and tells the receivers.
    new_driver: Callable[[dict[str, Any]], Any]
    cursor: Callable[..., Any]  # Makes every cursor, named or not.


_CONNECTING_METHODS = ("connect", "get_new_connection", "_cursor")


def intercept_connecting(wrapper: Any, ours: ConnectingMethods) -> ConnectingMethods:
    """Replace these methods on one wrapper, and return those that it had."""
    original = ConnectingMethods(*(getattr(wrapper, name) for name in _CONNECTING_METHODS))
    vars(wrapper).update(zip(_CONNECTING_METHODS, ours, strict=True))
    return original


class WrapperState:
    """A closed wrapper's attributes, where backends and tools keep such things as the tenant."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._attributes = vars(wrapper) | {"connection": None}
        self._execute_wrappers = list(wrapper.execute_wrappers)

    def restore(self) -> None:
        wrapper = self._wrapper
        attributes = vars(wrapper)
        if attributes != self._attributes:
            if len(attributes) != len(self._attributes):
                self._drop_new_attributes()
            attributes.update(self._attributes)
        if wrapper.execute_wrappers != self._execute_wrappers:
            wrapper.execute_wrappers[:] = self._execute_wrappers
        # A rollback gives the wrapper a new list, and leaves the hooks that it dropped in the old
        # one. Putting the old list back would run them when a later job commits.
        wrapper.run_on_commit = []
        wrapper.queries_log.clear()

    def _drop_new_attributes(self) -> None:
        """But keep what Django has cached, such as the server's version, which costs a query."""
        attributes = vars(self._wrapper)
        for name in attributes.keys() - self._attributes.keys():
            if isinstance(getattr(type(self._wrapper), name, None), cached_property):
                self._attributes[name] = attributes[name]
            else:
                del attributes[name]

    @contextmanager
    def keeping_changes(self) -> Iterator[None]:
        """Whatever the block does to the wrapper, `restore` will not undo."""
        wrapper = self._wrapper
        before = dict(vars(wrapper))
        execute_wrappers_before = list(wrapper.execute_wrappers)
        yield
        for name, value in vars(wrapper).items():
            if name != "connection" and (name not in before or before[name] is not value):
                self._attributes[name] = value
        for each in wrapper.execute_wrappers:
            if each not in execute_wrappers_before:
                self._execute_wrappers.append(each)


def save_psycopg_connection(driver: Any) -> Callable[[], None]:
    """Return a function that undoes changes to the driver's own options, handlers and adapters."""
    attributes = dict(vars(driver))
    adapters = driver.adapters
    notice_handlers = list(driver._notice_handlers)

    def restore() -> None:
        vars(driver).update(attributes)
        driver._adapters = type(adapters)(adapters)  # A copy, for the next job to change.
        driver._notice_handlers[:] = notice_handlers
        driver._notify_handlers.clear()
        driver._notifies_backlog.clear()
        driver._prepared.clear()

    restore()
    return restore


def roll_back_atomic_blocks(wrapper: Any) -> None:
    while wrapper.atomic_blocks:
        wrapper.needs_rollback = True
        wrapper.atomic_blocks[-1].__exit__(None, None, None)


def abandon_connection(wrapper: Any) -> None:
    """Make a wrapper connect anew, in Django's own way, without a word to its present server."""
    for name in _CONNECTING_METHODS:
        vars(wrapper).pop(name, None)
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


def has_receiver_besides(signal: Any, receiver: Callable[..., Any]) -> bool:
    entries = signal.receivers  # Each begins with the ids of its receiver and its sender.
    return bool(entries) and (len(entries) > 1 or entries[0][0][0] != id(receiver))


def commit_hooks(connection: Any) -> list[Callable[[], object]]:
    """What `on_commit` has been given in the open transaction, oldest first."""
    return [hook for _, hook, _ in connection.run_on_commit]


def insert_commit_hook(connection: Any, place: int, hook: Callable[[], object]) -> None:
    """As `on_commit` in an open transaction, but at this place among the hooks and not last."""
    connection.on_commit(hook)
    connection.run_on_commit.insert(place, connection.run_on_commit.pop())
