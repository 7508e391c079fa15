"""Setting up the project's own SQLite connections, so that its code works beside a worker.

Jobs may write to any alias, so all of them are covered, and not only the one that holds the jobs.
What the project has chosen in `OPTIONS` is left alone.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.db import connections
from django.http import HttpRequest

from django_moul import compat, models, patches
from django_moul.db.notify import folders
from django_moul.db.sqlite import driver, write_lock
from django_moul.db.sqlite.checkpoint import BACKSTOP_PAGES, LONG_LOG_BYTES
from django_moul.patches import Method

View = Callable[..., Any]

# Waiters poll for the lock, so among many an unlucky one outlasts the usual five seconds.
BUSY_TIMEOUT_MILLISECONDS = 30_000
SAFE_METHODS = ("GET", "HEAD", "OPTIONS", "TRACE")


def install() -> None:
    """Cover the connections that this process opens from now on."""
    patches.sqlite_connections(_with_our_driver)
    patches.atomic_views(_letting_reading_requests_share)


def _with_our_driver(get_new_connection: Method) -> Method:
    def connect(wrapper: Any, conn_params: dict[str, Any]) -> Any:
        factory = conn_params.get("factory", compat.sqlite_module().Connection)
        if driver.can_extend(factory):
            conn_params = conn_params | {"factory": driver.extended(factory, driver.Connection)}
        return get_new_connection(wrapper, conn_params)

    return connect


def set_up(connection: Any) -> None:
    """Adjust a wrapper that has just connected, perhaps to a connection that a job has left."""
    if _begins_immediate(connection):
        connection.transaction_mode = getattr(connection, "moul_transaction_mode", "IMMEDIATE")
    opened = connection.connection
    if isinstance(opened, driver.Connection):
        if opened.is_set_up:
            return
        opened.is_set_up = True
        opened.writer.is_engines = hasattr(connection, "is_dedicated")
    for pragma in pragmas(connection):
        opened.execute(pragma)
    if write_lock.is_node() and not connection.is_in_memory_db():
        folders.create(connection)  # Where the site announces its writes to this file.


def pragmas(connection: Any) -> list[str]:
    ours = {}
    if "timeout" not in connection.settings_dict["OPTIONS"]:
        ours["busy_timeout"] = BUSY_TIMEOUT_MILLISECONDS
    if hasattr(connection, "is_dedicated") or connection.alias == models.alias():
        # Nodes checkpoint the file that holds the jobs.
        ours["wal_autocheckpoint"] = BACKSTOP_PAGES
        ours["journal_size_limit"] = LONG_LOG_BYTES
    return [f"PRAGMA {name}={to}" for name, to in ours.items() if not project_set(connection, name)]


def project_set(connection: Any, word: str) -> bool:
    """Whether the alias's `init_command` mentions this pragma or value."""
    return word in _init_command(connection.settings_dict)


def _init_command(settings: dict[str, Any]) -> str:
    return str(settings["OPTIONS"].get("init_command", "")).lower()


def _begins_immediate(connection: Any) -> bool:
    """Whether we have this alias's transactions take the write lock as they begin.

    One that reads first cannot wait for the lock later, and fails if a worker wrote in between.
    """
    return (
        connection.vendor == "sqlite"
        and not connection.settings_dict["OPTIONS"].get("transaction_mode")
        and _may_write(connection.settings_dict)
        and not _shares_its_file(connection)
    )


def _may_write(settings: dict[str, Any]) -> bool:
    return "query_only" not in _init_command(settings) and "mode=ro" not in str(settings["NAME"])


def _shares_its_file(connection: Any) -> bool:
    """Whether another alias may write to the same file.

    A thread may have both in a transaction, and one would wait for ever for the other's lock.
    """
    file = folders.sqlite_file(connection.settings_dict["NAME"])
    return any(
        folders.sqlite_file(other["NAME"]) == file and _may_write(other)
        for alias, other in connections.settings.items()
        if alias != connection.alias
    )


def _letting_reading_requests_share(make_view_atomic: Method) -> Method:
    return lambda handler, view: _atomic_view(view, partial(make_view_atomic, handler))


def _atomic_view(view: View, make_atomic: Callable[[View], View]) -> View:
    """Under ATOMIC_REQUESTS, begin a GET's transaction without the lock, or pages would queue."""
    aliases = [alias for alias in connections if compat.is_atomic_on(view, alias)]
    ours = [alias for alias in aliases if _begins_immediate(connections[alias])]
    if not ours or iscoroutinefunction(view):  # Django refuses to make an async view atomic.
        return make_atomic(view)

    def begin_as(mode: str | None) -> None:
        for alias in ours:
            connection: Any = connections[alias]
            connection.transaction_mode = mode
            connection.moul_transaction_mode = mode  # Django sets the first anew if it connects.

    @wraps(view)
    def inside_transaction(*args: Any, **kwargs: Any) -> Any:
        begin_as("IMMEDIATE")  # For the transactions of `on_commit` hooks.
        return view(*args, **kwargs)

    atomic_view = make_atomic(inside_transaction)

    @wraps(view)
    def outside_transaction(request: HttpRequest, /, *args: Any, **kwargs: Any) -> Any:
        if request.method not in SAFE_METHODS:
            return atomic_view(request, *args, **kwargs)
        begin_as(None)
        try:
            return atomic_view(request, *args, **kwargs)
        finally:
            begin_as("IMMEDIATE")

    return outside_transaction
