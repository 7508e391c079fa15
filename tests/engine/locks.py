"""How the project's code can tell, from where it runs, whether any of our locks is held."""

import sqlite3
from contextlib import closing

from django.db import OperationalError, connection, connections

from tests.events import record

PATIENCE = 3  # Seconds. Another thread lets go well within this, and our own caller never does.

_ATTEMPTS = {
    "postgresql": [
        f"SET lock_timeout = '{PATIENCE}s'",
        f"SELECT pg_advisory_xact_lock({int.from_bytes(b'moul')}, generate_series(0, 2047))",
        "SELECT id FROM moul_job ORDER BY id FOR UPDATE",
        "SELECT id FROM moul_schedule FOR UPDATE",
    ],
    "mysql": [
        f"SET innodb_lock_wait_timeout = {PATIENCE}",
        "SELECT id FROM moul_lock FOR UPDATE",
        "SELECT id FROM moul_job ORDER BY id FOR UPDATE",
        "SELECT id FROM moul_schedule FOR UPDATE",
    ],
}


def try_the_locks(place):
    record("tried the locks", place=place, are_free=not connection.in_atomic_block and _take())


def _take():
    try:
        if connection.vendor == "sqlite":
            path = connection.settings_dict["NAME"]
            with closing(sqlite3.connect(path, timeout=PATIENCE)) as other:
                other.execute("BEGIN IMMEDIATE")
        else:
            with closing(connections.create_connection("default")) as other:
                for statement in _ATTEMPTS[connection.vendor]:
                    other.cursor().execute(statement)
    except (OperationalError, sqlite3.OperationalError):
        return False
    return True
