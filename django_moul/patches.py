"""Every change that we make to Django's classes or to `logging`, each with its condition.

A patch is made only where the fault that it cures can occur, and only if there is no public way.
docs/reference/patches.md lists them for users, and tests/host/test_patches.py pins that list.
"""

import logging
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import wraps
from typing import Any

from django.conf import settings
from django.core.cache import caches
from django.core.handlers.base import BaseHandler
from django.db import connections
from django.db.models.functions import Extract
from django.db.models.functions.datetime import TruncBase
from django.db.models.lookups import YearLookup
from django.db.utils import load_backend

Method = Callable[..., Any]
Wrap = Callable[[Method], Method]  # Given a method as it is, returns the one to take its place.

# In any process of a site that has a SQLite alias


def sqlite_connections(wrap: Wrap) -> None:
    """Choose the class of the driver's connection, for which Django has only a setting.

    A backend that opens connections in its own way, as one for SQLCipher does, never gets here.
    """
    if _settings_of("sqlite"):
        backend = load_backend("django.db.backends.sqlite3")  # Other sites need not import it.
        _patch(backend.DatabaseWrapper, "get_new_connection", wrap)


def atomic_views(wrap: Wrap) -> None:
    """Let a GET go without the write lock that we have other SQLite transactions begin with."""
    for database in _settings_of("sqlite"):
        if database["ATOMIC_REQUESTS"] and not database["OPTIONS"].get("transaction_mode"):
            _patch(BaseHandler, "make_view_atomic", wrap)


# In any process of a site whose jobs are in a database that keeps local times


def date_functions(aliases: Collection[str], wrap_function: Wrap, wrap_year: Wrap) -> None:
    """Have date functions read our columns as UTC, where Django would read them as local times.

    This is how Django's manual says to vary a function by database.
    """
    for vendor in ("sqlite", "mysql"):
        if any(map(_keeps_local_times, _settings_of(vendor, aliases))):
            _patch(Extract, f"as_{vendor}", wrap_function, _as_sql)
            _patch(TruncBase, f"as_{vendor}", wrap_function, _as_sql)
            _patch(YearLookup, f"as_{vendor}", wrap_year, _as_sql)


def _keeps_local_times(database: dict[str, Any]) -> bool:
    zone = database["TIME_ZONE"] if settings.USE_TZ else settings.TIME_ZONE
    return zone not in ("UTC", None)


def _as_sql(expression: Any, *args: Any, **context: Any) -> Any:
    """What Django calls for an expression that has no method for the database."""
    return expression.as_sql(*args, **context)


# In a worker's processes, and for as long as `drain()` runs


@contextmanager
def loggers(wrap_is_enabled_for: Wrap, wrap_handle: Wrap) -> Iterator[None]:
    """See the records that are made during a job.

    A root handler would miss loggers that do not propagate, and would get no INFO records unless
    the root's level were lowered, which would flood the project's own handlers. A record factory
    would make `extra={"worker": …}` raise.
    """
    with (
        _patched(logging.Logger, "isEnabledFor", wrap_is_enabled_for),
        _patched(logging.Logger, "handle", wrap_handle),
    ):
        yield


# In a worker's processes


def log_handlers(wrap: Wrap) -> AbstractContextManager[None]:
    """Move a log handler that uses the ORM off the event loop, where it would raise."""
    return _patched(logging.Handler, "handle", wrap)


def wrapper_creation(create: Callable[[str], Any]) -> Callable[[str], Any]:
    """Supply the wrapper whenever a job first uses a database. Returns Django's own way."""
    original = connections.create_connection
    connections.create_connection = create  # type: ignore[method-assign,assignment]
    return original


def cache_creation(create: Callable[[str], Any]) -> Callable[[str], Any]:
    """Supply the backend whenever a job first uses a cache. Returns Django's own way."""
    original = caches.create_connection
    caches.create_connection = create  # type: ignore[method-assign,assignment]
    return original


# In a process that a job has forked


def refuse_sqlite_connections(refuse: Method) -> None:
    """The child inherits the locks of threads that it does not have."""
    sqlite_connections(lambda original: refuse)


# How a patch is made

_lock = threading.Lock()
_permanent: set[tuple[type, str, Wrap]] = set()
_temporary: dict[tuple[type, str], "_Temporary"] = {}


def _settings_of(vendor: str, aliases: Collection[str] | None = None) -> list[dict[str, Any]]:
    """The entries of DATABASES that are for this kind of database, whatever their backend."""
    found = []
    for alias, database in connections.settings.items():
        if aliases is None or alias in aliases:
            # A site may list a database whose driver it lacks, and work until it uses that alias.
            with suppress(Exception):
                if load_backend(database["ENGINE"]).DatabaseWrapper.vendor == vendor:
                    found.append(database)
    return found


def _patch(owner: type, name: str, wrap: Wrap, default: Method | None = None) -> None:
    """Replace a method for good. Asking again changes nothing."""
    if (owner, name, wrap) not in _permanent:
        _permanent.add((owner, name, wrap))
        setattr(owner, name, wrap(getattr(owner, name, default)))  # type: ignore[arg-type]


class _Temporary:
    def __init__(self, original: Method, wrap: Wrap) -> None:
        self.original = original
        self.ours = wraps(original)(wrap(original))
        self.blocks = 0


@contextmanager
def _patched(owner: type, name: str, wrap: Wrap) -> Iterator[None]:
    """Replace a method until the last such block has ended, since threads' blocks may overlap."""
    with _lock:
        patch = _temporary.get((owner, name))
        if patch is None:
            patch = _temporary[owner, name] = _Temporary(getattr(owner, name), wrap)
            setattr(owner, name, patch.ours)
        patch.blocks += 1
    try:
        yield
    finally:
        with _lock:
            patch.blocks -= 1
            # If a library has since wrapped our method, putting the original back would drop its
            # wrapper too. So ours stays, and outside a job it does as the original did.
            if not patch.blocks:
                del _temporary[owner, name]
                if getattr(owner, name) is patch.ours:
                    setattr(owner, name, patch.original)
