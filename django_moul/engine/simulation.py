"""What `drain()` pretends in a test: that time has passed, and that no transaction is open.

No clock is changed. Instead every stored deadline is brought nearer, which lasts from one call to
the next and is rolled back with the test's other rows.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

from django.db import connections, transaction
from django.db.models import F, QuerySet

from django_moul import compat
from django_moul.core import due, transitions
from django_moul.db import Database
from django_moul.models import Event, Job, PastWait, RateUse, Recheck, Schedule, Step, Subscription

_SHORTEST = timedelta(microseconds=1)  # Times are stored to this precision.
_SAVEPOINT_STATEMENTS = ("SAVEPOINT", "RELEASE", "ROLLBACK")


def skip_to_next_deadline(db: Database, at_most: timedelta) -> timedelta:
    """Let time pass until something falls due, and return how much did."""
    next_due = due.next_due(db)
    seconds = min(next_due.job, next_due.recheck, time.time() + at_most.total_seconds() + 1)
    gap = min(at_most, max(_SHORTEST, timedelta(seconds=seconds - time.time())))
    with db.transaction():
        unfinished = Job.objects.exclude(state__in=transitions.FINISHED)
        _bring_nearer(unfinished, gap, "scheduled_at", "expires_at", "debounce_until")
        _bring_nearer(Step.objects.all(), gap, "started_at", "finished_at", "deadline")
        _bring_nearer(PastWait.objects.all(), gap, "started_at", "ended_at")
        _bring_nearer(Subscription.objects.all(), gap, "since", "deadline")
        _bring_nearer(Event.objects.all(), gap, "emitted_at")
        _bring_nearer(Recheck.objects.all(), gap, "due_at")
        _bring_nearer(RateUse.objects.all(), gap.total_seconds(), "ends")
    return gap


def bring_schedules_nearer(seconds: float) -> None:
    """This is done once, at the end: until then cron must see the time of day move on."""
    _bring_nearer(Schedule.objects.all(), seconds, "next_tick", "planned_at")


def _bring_nearer(rows: QuerySet[Any], by: timedelta | float, *columns: str) -> None:
    rows.update(**{column: F(column) - by for column in columns})


@contextmanager
def outside_transaction(job: object) -> Iterator[None]:
    """The innermost middleware under `drain()`, which hides the test's transaction from a handler.

    On a node a handler starts outside any transaction. A failed statement costs it only that
    statement, and its `on_commit` hooks run. Inside a TestCase neither would be so.
    """
    in_transaction = [c for c in connections.all(initialized_only=True) if c.in_atomic_block]
    with ExitStack() as stack:
        for connection in in_transaction:
            stack.enter_context(_surviving_errors(connection))
        for connection in filter(compat.is_in_test_transaction_only, in_transaction):
            stack.enter_context(compat.running_commit_hooks(connection))
        yield


@contextmanager
def _surviving_errors(connection: Any) -> Iterator[None]:
    depth = len(compat.savepoints(connection))
    try:
        with connection.execute_wrapper(partial(_run_statement, depth)):
            yield
    finally:
        transaction.set_rollback(False, connection.alias)


def _run_statement(
    depth: int, execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any
) -> Any:
    """Within an `atomic()` of the handler's own, an error has its usual effect."""
    connection = context["connection"]
    opened_by_handler = compat.savepoints(connection)[depth:]
    if not opened_by_handler:
        # After a failed save(), Django refuses every query until the transaction has ended.
        transaction.set_rollback(False, connection.alias)
    needs_savepoint = (
        connection.vendor == "postgresql"  # Only there does an error spoil the transaction.
        and not any(opened_by_handler)
        and not str(sql).startswith(_SAVEPOINT_STATEMENTS)
    )
    if not needs_savepoint:
        return execute(sql, params, many, context)
    # The driver's own cursor keeps these out of assertNumQueries.
    with connection.connection.cursor() as cursor:
        cursor.execute("SAVEPOINT moul_statement")
        try:
            return execute(sql, params, many, context)
        except BaseException:
            cursor.execute("ROLLBACK TO SAVEPOINT moul_statement")
            raise
        finally:
            cursor.execute("RELEASE SAVEPOINT moul_statement")
