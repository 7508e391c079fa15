"""Writing an attempt's entries, so that they stand or fall with the handler's own writes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from django.db import DEFAULT_DB_ALIAS, Error, connections

from django_moul import compat
from django_moul.db import Database, database
from django_moul.exceptions import ClaimLost
from django_moul.flows import journal
from django_moul.flows.journal import Entry
from django_moul.flows.step_writer import StepWriter, Together
from django_moul.jobs import after_default
from django_moul.jobs.context import PlainJob

T = TypeVar("T")
R = TypeVar("R")

# Another write that must commit with the entries. It is made first, with the job locked.
Along = Callable[[Database], object]


def transaction_depths() -> dict[str, int]:
    """How many transactions and savepoints this thread has open, by alias."""
    return {each.alias: _depth(each) for each in connections.all(initialized_only=True)}


def _depth(connection: Any) -> int:
    """0 in autocommit, 1 in a transaction, and one more for each `atomic()` block within that."""
    if connection.connection is None or connection.autocommit:
        return 0
    return 1 + len(compat.savepoints(connection))


class _Commit:
    """A commit hook, which shows what became of a transaction: a rollback drops it uncalled."""

    def __init__(self, connection: Any, entries: list[Entry]) -> None:
        self._connection = connection
        self._has_happened = False
        self.entries = entries

    def __call__(self) -> None:
        self._has_happened = True

    @property
    def is_called_off(self) -> bool:
        return not self._has_happened and self not in compat.commit_hooks(self._connection)


class Storage:
    def __init__(
        self, job: PlainJob, writer: StepWriter | None, outer_depths: Mapping[str, int]
    ) -> None:
        self._job = job
        self._writer = writer
        self._outer_depths = outer_depths
        self._commits: list[_Commit] = []
        self.error: Exception | None = None

    @contextmanager
    def own_queries(self) -> Iterator[None]:
        """If one of these fails then so does the attempt, even if the handler catches the error.

        The handler would take it for a step's failure, which no later run would see. And a write
        that failed may have been committed all the same.
        """
        try:
            yield
        except (Error, ClaimLost) as error:
            self.error = error
            raise

    def open_transactions(self) -> list[str]:
        """The aliases on which the handler, or its middleware, has a transaction open."""
        depths = transaction_depths()
        return [alias for alias in depths if depths[alias] > self._outer_depths.get(alias, 0)]

    def share(self, read: Together[T, R], work: T) -> R | None:
        """Have the writer make a read together with other jobs'. None means to make it alone."""
        # On SQLite the writer may be waiting for the lock that this handler's transaction holds.
        if self._writer is None or self.open_transactions():
            return None
        return self._writer.share(read, work)

    def store(self, entries: list[Entry], along: Along | None = None) -> None:
        opened = self.open_transactions()
        if self._writer and not (opened or along) and self._writer.store(self._job.claim, entries):
            return
        db = database()  # This makes the job a wrapper, which costs more than a shared step.
        aliases = [alias for alias in opened if connections[alias].in_atomic_block]
        # Two databases cannot commit as one, so the entries wait for the other's commit.
        others = [alias for alias in aliases if alias != db.connection.alias]
        if not others:
            self._write(db, entries, along)
        elif others[0] == DEFAULT_DB_ALIAS:
            after_default.defer(lambda: self._write(db, entries, along))
        else:
            connections[others[0]].on_commit(lambda: self._write(db, entries, along))
        if aliases:
            self._watch(connections[(others or aliases)[0]], entries)

    def take_rolled_back(self) -> list[Entry]:
        """The entries that have been undone since the last call, which are always the newest."""
        entries: list[Entry] = []
        while self._commits and self._commits[-1].is_called_off:
            entries[:0] = self._commits.pop().entries
        return entries

    def _watch(self, connection: Any, entries: list[Entry]) -> None:
        """Our commit hook goes first, since Django drops the hooks that follow one that raises."""
        commit = _Commit(connection, entries)
        self._commits.append(commit)
        if self._outer_depths.get(connection.alias):  # The hooks so far are a test's own.
            connection.on_commit(commit)
        else:
            compat.insert_commit_hook(connection, 0, commit)

    def _write(self, db: Database, entries: list[Entry], along: Along | None) -> None:
        with self.own_queries(), db.transaction():
            self._job.saw_cancel |= bool(journal.lock_own(db, self._job.claim).cancelled)
            if along:
                along(db)
            journal.insert(db, entries)
