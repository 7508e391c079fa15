"""The jobs' database, as this thread reaches it."""

from copy import deepcopy
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from django.db import connections

from django_moul import models
from django_moul.db.base import CHUNK, Database, Sql, chunks, in_halves
from django_moul.db.sqlite import aliases as sqlite_aliases

__all__ = [
    "CHUNK",
    "VENDORS",
    "Database",
    "Sql",
    "chunks",
    "database",
    "dedicated",
    "disconnect",
    "in_halves",
    "set_up",
]

VENDORS = {"sqlite": "SQLite", "postgresql": "PostgreSQL", "mysql": "MySQL"}


def database() -> Database:
    """The connection that the calling code uses too, so that work joins its transaction."""
    connection = connections[models.alias()]
    return _dialect(connection.vendor)(connection)


def dedicated() -> Database:
    """Give one of the engine's threads a connection of its own: outside any pool, and tuned."""
    connection = connections.create_connection(models.alias())
    connection.settings_dict = deepcopy(connection.settings_dict) | {"AUTOCOMMIT": True}
    connections[connection.alias] = connection
    db = _dialect(connection.vendor)(connection)
    db.dedicate()
    return db


def set_up(connection: Any, **kwargs: object) -> None:
    """Adjust any new connection of the project's that jobs may compete with."""
    if connection.vendor == "sqlite":
        sqlite_aliases.set_up(connection)


def disconnect() -> None:
    """Close this thread's connections and the process's pools, which start-up may have opened."""
    for connection in connections.all(initialized_only=True):
        connection.close()
        if getattr(connection, "pool", None):
            connection.close_pool()  # type: ignore[attr-defined]


@cache
def _dialect(vendor: str) -> type[Database]:
    """Imported only now, since a site has the drivers of its own databases alone."""
    name = VENDORS[vendor]
    if vendor == "postgresql" and find_spec("psycopg"):  # Django prefers it to psycopg2 too.
        name = "Psycopg3"
    dialect: type[Database] = getattr(import_module(f"{__name__}.{vendor}"), name)
    return dialect
