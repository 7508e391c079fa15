"""Explaining a database error that only means that our migrations have not been applied."""

from django.db import DatabaseError

_SQLITE_MESSAGES = ("no such table", "no such column", "table moul_job has no column")
_POSTGRESQL_STATES = ("42P01", "42703")  # An undefined table, and an undefined column.
_MYSQL_CODES = (1146, 1054)  # The same two.


def is_out_of_date(error: DatabaseError) -> bool:
    """Judged by the error alone, since PostgreSQL answers no query in a failed transaction."""
    cause = error.__cause__
    state = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
    code = error.args[0] if error.args else None
    return (
        state in _POSTGRESQL_STATES
        or code in _MYSQL_CODES
        or str(error).startswith(_SQLITE_MESSAGES)
    )


def explain(error: DatabaseError) -> DatabaseError:
    """An error of the same class, so that callers who catch database errors still catch it."""
    from django.db.migrations.loader import MigrationLoader  # Slow to import, and rarely needed.

    leaves = MigrationLoader(None).graph.leaf_nodes("django_moul")
    latest = leaves[0] if leaves else ("django_moul", "__latest__")
    return type(error)(
        f"A job cannot be enqueued before django_moul's migrations are applied ({error}). Run "
        f"`manage.py migrate`. If one of your migrations caused this, add {latest!r} to its "
        "dependencies."
    )
