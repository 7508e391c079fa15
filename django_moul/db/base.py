"""Portable SQL on a Django connection, without the cost of the ORM's compiler.

`tokens.py` explains the `@` words in statements.
"""

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache, lru_cache
from itertools import chain, islice
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple, TypeVar

from django.db import transaction

from django_moul import compat
from django_moul.db import notify, tokens

T = TypeVar("T")
R = TypeVar("R")
Keys = Sequence[Sequence[str | int]]
Types = Mapping[str, str]  # Columns' names, and their types as PostgreSQL spells them.

CHUNK = 1000  # Rows that one transaction changes, so that none holds locks for long.
LANE_ORDER = "scheduled_at, sequence"
DUE = """moul_job @index(moul_later) WHERE state = '{}' AND scheduled_at <= ?
    ORDER BY scheduled_at LIMIT ?"""
EVERY_VALUE = 2**31 - 1
# Keys share this many locks, so that a cluster cannot fill PostgreSQL's table of them.
KEY_LOCKS = 2048
MAX_VALUE_CHARACTERS = 2**21  # In one statement, since servers refuse huge ones.
MAX_LISTED_IDS = 10_000
LONG_CHARACTERS = 2**14  # Arguments this long are not carried along wherever their job's row goes.
DJANGO_PLACEHOLDER = "%s"
USUAL_SPELLINGS = {"args": "args"}  # For a database that has no word of its own.


class Sql(str):
    """An expression, as opposed to a value, for `Database.update`."""


class Lanes(NamedTuple):
    """A range of lanes, with some left out."""

    after: str
    last: str
    without: Collection[str]


@dataclass
class Outbox:
    """What a transaction has for the nodes, kept until its end by `Database.collecting`."""

    notifications: set[str] = field(default_factory=set)
    rechecks: set[Any] = field(default_factory=set)


def chunks(items: Iterable[T], size: int = CHUNK) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def in_halves(
    items: list[T],
    act: Callable[[list[T]], list[R]],
    refusal: type[Exception],
    when_refused: Callable[[T, Exception], list[R]],
) -> list[R]:
    """Act on all the items together, so that one which the database refuses holds up no other.

    After a refusal each half is tried by itself, until the item at fault stands alone.
    """
    try:
        return act(items) if items else []
    except refusal as error:
        if len(items) == 1:
            return when_refused(items[0], error)
    middle = len(items) // 2
    halves = items[:middle], items[middle:]
    return [result for half in halves for result in in_halves(half, act, refusal, when_refused)]


class Database:
    """One thread's way to the jobs' tables. Each subclass has what differs on its database."""

    spellings: ClassVar[dict[str, str]]  # This database's words for each token.
    placeholder = "?"
    has_one_writer = False
    can_claim_changed_jobs = True  # In the transaction that has changed them.
    keys_per_lookup = MAX_LISTED_IDS  # The longest list to look up in an index that is mostly NULL.
    # `update` gives rows values of their own with a CASE. That is searched from the top, so past
    # this many rows another statement is quicker.
    own_values_per_update = 64

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.outbox: Outbox | None = None
        self._clock = 0.0
        self._afterwards: list[Callable[[], object]] | None = None

    # Statements

    def execute(self, sql: str, *params: Any) -> Any:
        return self._run(sql, [*map(self.adapt, params)])

    def _run(self, sql: str, params: Sequence[Any], *, is_many: bool = False) -> Any:
        """Run a statement on the driver's cursor, or on Django's if a tool is watching that."""
        if self.is_watched:
            cursor = self.connection.cursor()
            run = cursor.executemany if is_many else cursor.execute
            run(self._translate(sql, DJANGO_PLACEHOLDER), params)
            return cursor
        cursor = self.cursor()
        with self.connection.wrap_database_errors:
            if is_many:
                cursor.executemany(self._translate(sql, self.placeholder), params)
            else:
                self.send(cursor, self._translate(sql, self.placeholder), params)
        return cursor

    @property
    def is_watched(self) -> bool:
        return not hasattr(self.connection, "is_dedicated") and compat.is_watched(self.connection)

    def send(self, cursor: Any, sql: str, params: Sequence[Any]) -> None:
        cursor.execute(sql, params)

    def rows(self, sql: str, *params: Any) -> Sequence[Any]:
        cursor = self.execute(sql, *params)
        with self.connection.wrap_database_errors:
            return cursor.fetchall()  # type: ignore[no-any-return]

    def column(self, sql: str, *params: Any) -> list[Any]:
        return [row[0] for row in self.rows(sql, *params)]

    def many_rows(self, columns: str, source: str, *params: Any) -> Sequence[Any]:
        """As `rows`, for hundreds of short ones on a busy node."""
        return self.rows(f"SELECT {columns} FROM {source}", *params)

    def distinct(
        self, column: str, source: str, *params: Any, after: str = "", most: int = EVERY_VALUE
    ) -> list[Any]:
        """The values of an index's next column, at one step each however many rows share them."""
        least = f"ORDER BY {column} LIMIT 1"  # With MIN, a planner may read them all.
        return self.column(
            f"""WITH RECURSIVE found(name, number) AS (
                SELECT (SELECT {column} FROM {source} AND {column} > ? {least}), 1 UNION ALL
                SELECT (SELECT {column} FROM {source} AND {column} > name {least}), number + 1
                FROM found WHERE name IS NOT NULL AND number < ?
            ) SELECT name FROM found WHERE name IS NOT NULL""",
            *(*params, after),
            *(*params, most),
        )

    def fronts(
        self,
        columns: str,
        source: str,
        order: str,
        keys: Keys,
        depth: int,
        *,
        lock: bool = False,
    ) -> Sequence[Any]:
        """The first `depth` jobs for each key, in one statement. Those of a key are in order.

        A key has a text or an integer for each parameter of `source`. With `lock`, the jobs are
        locked, and those that others have locked are passed over.
        """
        locking = "@skip_locked" if lock else ""
        return self._fronts(columns, source, order, keys, depth, locking) if keys else []

    def _fronts(
        self, columns: str, source: str, order: str, keys: Keys, depth: int, locking: str
    ) -> Sequence[Any]:
        raise NotImplementedError

    def lane_heads(
        self, columns: str, source: str, *params: Any, lanes: Lanes, count: int, lock: bool
    ) -> list[Any]:
        """The first job in each of the first `count` lanes that have one.

        `columns` end in the lane, and `lock` is as for `fronts`.
        """
        heads: list[Any] = []
        after = lanes.after
        while wanted := count - len(heads):
            page = wanted + len(lanes.without)
            found = self.distinct("lane", source, *params, after=after, most=page)
            chosen = [lane for lane in found if lane <= lanes.last and lane not in lanes.without]
            keys = [(*params, lane) for lane in chosen[:wanted]]
            rows = self.fronts(columns, f"{source} AND lane = ?", LANE_ORDER, keys, 1, lock=lock)
            heads += sorted(rows, key=itemgetter(-1))
            if len(chosen) < wanted:
                break
            after = chosen[wanted - 1]
        return heads

    def as_table(self, columns: Types, rows: Sequence[Sequence[Any]]) -> tuple[str, list[Any]]:
        """A subquery that yields these rows, and its parameters. Pass times through `adapt`."""
        first = f"SELECT {', '.join(f'? AS {name}' for name in columns)}"
        other = f" UNION ALL SELECT {', '.join('?' * len(columns))}"
        return f"({first}{other * (len(rows) - 1)})", [*chain.from_iterable(rows)]

    def insert(self, table: str, columns: tuple[str, ...], rows: Sequence[Sequence[Any]]) -> None:
        """Values go as they are, so pass times through `adapt` first."""
        if len(rows) == 1:
            self._run(_insertion(table, columns), rows[0])
        else:
            self._run(_insertion(table, columns), rows, is_many=True)

    def update(
        self, ids: Collection[Any], only: str = "", *params: Any, table: str = "moul_job", **to: Any
    ) -> int:
        """Set columns by id, and count the rows.

        A column's value may be a dict by id, which gives some rows values of their own. `only` is
        a further condition, such as "AND claim = ?", and `params` are its parameters.
        """
        own_values = [value for value in to.values() if type(value) is dict and value]
        count = 0
        for part in _parts(ids, own_values, self.own_values_per_update):
            assignments, values = self._assignments(table, to, part)
            sql = f"UPDATE @by_id({table}) SET {assignments} WHERE id @in_list {only}"
            count += self.execute(sql, *values, part, *params).rowcount
        return count

    def _assignments(self, table: str, to: dict[str, Any], ids: list[Any]) -> tuple[str, list[Any]]:
        """The SET clause of an `update` for these rows, and its parameters."""
        assignments = []
        values = []
        for column, value in to.items():
            if type(value) is Sql:
                assignments.append(f"{column} = {value}")
            elif type(value) is not dict:
                assignments.append(f"{column} = ?")
                values.append(value)
            elif value and (given := {key: value[key] for key in ids if key in value}):
                expression, params = self._own_values(table, column, given)
                assignments.append(f"{column} = {expression}")
                values += params
        return ", ".join(assignments), values

    def _own_values(self, table: str, column: str, by_id: dict[Any, Any]) -> tuple[str, list[Any]]:
        """An expression that gives these rows their values and leaves the others as they are."""
        cases = "WHEN ? THEN ? " * len(by_id)
        return f"CASE id {cases}ELSE {column} END", [*chain.from_iterable(by_id.items())]

    def update_groups(self, column: str, groups: Mapping[Any, list[Any]], **to: Any) -> None:
        """As `update`, where the ids come grouped by their new value of one column."""
        by_id = {key: value for value, ids in groups.items() for key in ids}
        # With few groups, a statement for each is fewer than the rows' own values would take.
        if len(groups) <= 1 + len(by_id) // self.own_values_per_update:
            for value, ids in groups.items():
                self.update(ids, **to | {column: value})
        else:
            to[column] = by_id
            self.update(by_id, **to)

    def update_where(self, table: str, column: str, value: Any, where: str, *params: Any) -> None:
        """Change rows that only the caller ever changes."""
        self.execute(f"UPDATE {table} SET {column} = ? WHERE {where}", value, *params)

    def delete(self, table: str, ids: list[Any]) -> None:
        self.execute(f"DELETE FROM {table} WHERE id @in_list", ids)

    def take(self, table: str, columns: str, which: str, *params: Any) -> Sequence[Any]:
        """Delete and return rows, leaving those that are locked. `which` follows their WHERE."""
        # They are locked by id. MySQL would keep the lock on the index entry of a row that it
        # skips, and the row's holder would wait for that in order to delete it.
        rows = self.many_rows(f"id, {columns}", f"{table} WHERE {which}", *params)
        ours = set(self.lock_ids(table, [row[0] for row in rows]))
        if ours:
            self.delete(table, list(ours))
        return [row[1:] for row in rows if row[0] in ours]

    def lock_ids(self, table: str, ids: list[Any]) -> list[Any]:
        """Lock those of these rows that nobody else has locked."""
        if self.has_one_writer or not ids:
            return ids
        return self.column(f"SELECT id FROM @by_id({table}) WHERE id @in_list @skip_locked", ids)

    def lock_due(self, state: str, now: datetime) -> Sequence[tuple[str, str]]:
        """Lock up to a chunk of the longest due jobs that are free, for their ids and queues."""
        return self.many_rows("id, queue", f"{DUE.format(state)} @skip_locked", now, CHUNK)

    def keep(self, ids: list[str]) -> list[str]:
        """Which of these jobs exist. None is pruned until this transaction ends."""
        return self.column("SELECT id FROM @by_id(moul_job) WHERE id @in_list", ids)

    def cursor(self) -> Any:
        """The driver's own cursor, after the checks that Django makes before a query."""
        self.connection.close_if_health_check_failed()
        self.connection.ensure_connection()
        self.connection.validate_no_broken_transaction()
        with self.connection.wrap_database_errors:
            return self.driver_cursor()

    def driver_cursor(self) -> Any:
        return self.connection.connection.cursor()

    def adapt(self, value: Any) -> Any:
        """A parameter as the driver takes it. Times must be in UTC."""
        if isinstance(value, datetime):
            return value.isoformat(" ").removesuffix("+00:00")
        return value

    def moment(self, value: datetime | str) -> datetime:
        """A time as the driver returns it, in UTC."""
        value = datetime.fromisoformat(value) if isinstance(value, str) else value
        return value.replace(tzinfo=UTC)

    @classmethod
    @lru_cache(maxsize=512)
    def _translate(cls, sql: str, placeholder: str) -> str:
        if placeholder == DJANGO_PLACEHOLDER:
            sql = sql.replace("%", "%%")
        return tokens.translate(sql, USUAL_SPELLINGS | cls.spellings, placeholder)

    # Transactions

    @contextmanager
    def transaction(self, *, for_handler: bool = False) -> Iterator[None]:
        """A transaction that will write, or a savepoint in the caller's.

        One that a handler runs in is the project's too, and keeps the project's isolation level.
        """
        if self._afterwards is not None:
            yield
            return
        callbacks = self._afterwards = []
        try:
            is_ours = not (for_handler or self.connection.in_atomic_block)
            with transaction.atomic(self.connection.alias):
                self.begin(is_ours)
                yield
        finally:
            self._afterwards = None
        for callback in callbacks:
            callback()

    def reading(self) -> AbstractContextManager[None]:
        """A block whose reads keep to index order, however stale the planner's statistics."""
        return nullcontext()

    def afterwards(self, callback: Callable[[], object]) -> None:
        """Call this when the current `transaction` block has ended well."""
        assert self._afterwards is not None
        self._afterwards.append(callback)

    def begin(self, is_ours: bool) -> None:
        """Runs first in each `transaction`."""

    def yield_write_lock(self) -> None:
        """Let the site's writers go first. Work that writes without a pause calls this."""

    def try_lock(self, keys: Collection[str]) -> set[str]:
        """Lock keys until this transaction ends, without waiting, and return those that it got.

        Now and then a key is refused because somebody holds another that shares its lock.
        """
        numbers = {key: _lock_number(key) for key in keys}
        ours = set(self._lock_numbers(sorted(set(numbers.values())), wait=False)) if keys else ()
        return {key for key, number in numbers.items() if number in ours}

    def lock(self, keys: Collection[str]) -> None:
        """Wait for the locks of keys. This must come first in its transaction, or may deadlock."""
        self._lock_numbers(sorted(set(map(_lock_number, keys))), wait=True)

    def _lock_numbers(self, numbers: list[int], *, wait: bool) -> list[int]:
        """Take these locks in order, and return those that were taken. One writer needs none."""
        return numbers

    def clock(self) -> float:
        """Seconds since 1970 by the database, which all hosts agree on.

        It is read only once in a `collecting` block.
        """
        if not (self.outbox and self._clock):
            self._clock = float(self.rows("SELECT @clock")[0][0])
        return self._clock

    # Connections

    def dedicate(self) -> None:
        """Adjust the settings of one of the engine's connections, before it opens."""
        self.connection.is_dedicated = True

    def tune_session(self) -> None:
        """Adjust the session of one of the engine's connections, where no pooler may swap it."""

    def check_server(self) -> None:
        """Refuse a server that cannot hold jobs. This runs before `migrate` has made any table."""

    def prepare(self) -> None:
        """Make the database ready for nodes."""

    def maintain(self) -> None:
        """Upkeep that a node does each time it polls."""

    def prune(self) -> None:
        """Upkeep that a worker does each time it prunes jobs."""

    def finish(self) -> None:
        """Upkeep that a worker does as it stops, after its last write."""

    def can_listen(self) -> bool:
        """Whether this connection, a dispatcher's, can hear PostgreSQL's notifications."""
        return False

    # Telling the nodes

    def wake(self, queue: str = notify.ANYTHING) -> None:
        """Tell the nodes about a queue, once the current transaction has committed."""
        self.wake_all([queue])

    def wake_all(self, queues: Collection[str]) -> None:
        if self.outbox:
            self.outbox.notifications.update(queues)
        else:
            notify.after_commit(self.connection, queues)

    @contextmanager
    def collecting(self) -> Iterator[Outbox]:
        """Keep back this block's notifications and rechecks, for the caller to deal with."""
        self.outbox = Outbox()
        self._clock = 0
        try:
            yield self.outbox
        finally:
            self.outbox = None


def _lock_number(key: str) -> int:
    return zlib.crc32(key.encode()) % KEY_LOCKS


@cache
def _insertion(table: str, columns: tuple[str, ...]) -> str:
    return f"INSERT INTO {table} ({', '.join(columns)}) VALUES (?{', ?' * (len(columns) - 1)})"


def _parts(
    ids: Collection[Any], own_values: list[dict[Any, Any]], most: int
) -> Iterator[list[Any]]:
    """Split ids so that no statement carries too many values of their own, or too long."""
    if not own_values:
        yield from chunks(ids, MAX_LISTED_IDS)
        return
    part = []
    characters = 0
    for key in ids:
        part.append(key)
        for values in own_values:
            value = values.get(key)
            if type(value) is str:
                characters += len(value)
        if len(part) == most or characters > MAX_VALUE_CHARACTERS:
            yield part
            part = []
            characters = 0
    if part:
        yield part
