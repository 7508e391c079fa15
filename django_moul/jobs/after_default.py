"""Writing to the jobs' own database only once the project's default database has committed.

Two databases cannot commit as one. A job that was stored at once could run before the data that it
needs is committed, or for a transaction that is then rolled back.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from django.db import DEFAULT_DB_ALIAS, connections

from django_moul import compat
from django_moul.db import Database, database

T = TypeVar("T")


def write(action: Callable[[], T], foresee: Callable[[], T]) -> T:
    """Call `action` as soon as it may write. If that is later, `foresee` answers in its place."""
    if not must_wait(database()):
        return action()
    answer = foresee()
    defer(action)
    return answer


def must_wait(db: Database) -> bool:
    """The transaction around a TestCase is not waited for, since it never commits."""
    if db.connection.alias == DEFAULT_DB_ALIAS:
        return False
    return not compat.is_in_test_transaction_only(connections[DEFAULT_DB_ALIAS])


def pending(kind: type[T]) -> list[T]:
    """The actions of this kind that wait for the open transaction."""
    actions = [hook.action for hook in _hooks() if isinstance(hook, _Write)]
    return [action for action in actions if isinstance(action, kind)]


def defer(action: Callable[[], object]) -> None:
    """Django drops the commit hooks that follow one that raises, so none may raise before ours.

    Ours go ahead of the project's, in the order in which they were deferred. They keep their
    errors for a `_Report`, which follows the last of them.
    """
    default = connections[DEFAULT_DB_ALIAS]
    reports = ((index, hook) for index, hook in enumerate(_hooks()) if isinstance(hook, _Report))
    index, report = next(reports, (0, None))
    if report is None:
        report = _Report()
        compat.insert_commit_hook(default, index, report)
    compat.insert_commit_hook(default, index, _Write(action, report))


def _hooks() -> list[Callable[[], object]]:
    return compat.commit_hooks(connections[DEFAULT_DB_ALIAS])


@dataclass
class _Report:
    errors: list[Exception] = field(default_factory=list)

    def __call__(self) -> None:
        if self.errors:
            raise self.errors[0]


@dataclass
class _Write:
    action: Callable[[], object]
    report: _Report

    def __call__(self) -> None:
        try:
            self.action()
        except Exception as error:
            self.report.errors.append(error)
