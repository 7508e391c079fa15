"""Jobs with `atomic=True`: the handler's writes commit with the job's completion, or not at all."""

import math
import threading
from contextlib import ExitStack, nullcontext
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections, transaction
from django.db.transaction import TransactionManagementError

from django_moul.core.outcomes import Ending, Outcome
from django_moul.core.record import complete, is_still_ours
from django_moul.db import Database, database, notify
from django_moul.engine.attempt.attempt import Attempt, Call

# SQLite runs one transaction at a time. Atomic jobs queue here, where no timeout can fail them.
one_writer = threading.RLock()


def run(attempt: Attempt, call: Call) -> Outcome:
    attempt.deadline = math.inf  # Its time starts once it has its locks.
    db = database()
    default = _separate_default(db)
    uses_sqlite = db.has_one_writer or (default and default.vendor == "sqlite")
    with one_writer if uses_sqlite else nullcontext():
        if not default:
            return _run_in_transaction(db, attempt, call)
        if default.vendor == "sqlite" and notify.folder(default) == notify.folder(db.connection):
            return _run_on_one_file(db, default, attempt, call)
        return _run_on_both(db, default, attempt, call)


def _run_in_transaction(db: Database, attempt: Attempt, call: Call) -> Outcome:
    with db.transaction(for_handler=True):
        outcome = _run_handler(attempt, call)
        # SQLite rolls back by itself after some errors, and would commit the completion alone.
        if db.has_one_writer and not db.connection.connection.in_transaction:
            raise TransactionManagementError("The atomic job's transaction ended before it did.")
        if outcome.ending is Ending.COMPLETED and not complete(db, outcome):
            outcome = Outcome(attempt.claim, Ending.INTERRUPTED)
        if outcome.ending is not Ending.COMPLETED:
            transaction.set_rollback(True, db.connection.alias)
    outcome.is_recorded = outcome.ending is Ending.COMPLETED and not db.connection.in_atomic_block
    return outcome


def _separate_default(db: Database) -> Any:
    """The connection to the project's default database, if the jobs have another alias."""
    if db.connection.alias == DEFAULT_DB_ALIAS:
        return None
    default = connections[DEFAULT_DB_ALIAS]
    return None if default.settings_dict["ENGINE"] == "django.db.backends.dummy" else default


def _run_on_one_file(db: Database, default: Any, attempt: Attempt, call: Call) -> Outcome:
    """Two connections to one SQLite file would wait for each other, so both aliases use one."""
    if db.connection.in_atomic_block:  # A test's, outside which the job's row cannot be seen.
        return _run_in_transaction(db, attempt, call)
    connections[db.connection.alias] = default
    try:
        return _run_in_transaction(database(), attempt, call)
    finally:
        connections[db.connection.alias] = db.connection


def _run_on_both(db: Database, default: Any, attempt: Attempt, call: Call) -> Outcome:
    """Run a job in a transaction on each of two databases, which cannot commit as one.

    The handler's writes commit first, so a crash between the two repeats the job and loses nothing.
    The default database is also locked first, as in a view that enqueues, so neither deadlocks.
    """

    def commit_completion() -> None:
        with db.transaction():
            complete(db, outcome)
        jobs_transaction.close()

    with ExitStack() as jobs_transaction, transaction.atomic(DEFAULT_DB_ALIAS):
        jobs_transaction.enter_context(db.transaction(for_handler=True))
        # This hook follows those that store the jobs which the handler enqueues, and goes ahead of
        # the handler's own, which may be slow or fail.
        transaction.on_commit(commit_completion, DEFAULT_DB_ALIAS)
        outcome = _run_handler(attempt, call)
        if outcome.ending is Ending.COMPLETED and not is_still_ours(db, attempt.claim):
            outcome = Outcome(attempt.claim, Ending.INTERRUPTED)
        if outcome.ending is Ending.COMPLETED:
            # If the handler swallowed a database error, the commit would silently roll back.
            # A query raises instead.
            with default.cursor() as cursor:
                cursor.execute("SELECT 1")
        else:
            transaction.set_rollback(True, DEFAULT_DB_ALIAS)
            transaction.set_rollback(True, db.connection.alias)
    return outcome


def _run_handler(attempt: Attempt, call: Call) -> Outcome:
    attempt.begin()
    outcome = attempt.returned(call())
    attempt.is_committing = True
    return outcome
