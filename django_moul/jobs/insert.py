"""Storing new jobs."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from functools import cache
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Generic

from django.db import IntegrityError, transaction
from msgspec import Struct

from django_moul import models, serialization
from django_moul.core import transitions
from django_moul.db import Database, database, notify
from django_moul.exceptions import DuplicateJob, InvalidJob
from django_moul.fields import as_django_time
from django_moul.options import PLAIN_LANE
from django_moul.rules import after, unique

if TYPE_CHECKING:
    from typing_extensions import TypeVar  # Before Python 3.13, only this one takes a default.

    R_co = TypeVar("R_co", covariant=True, default=Any)
else:
    from typing import TypeVar

    R_co = TypeVar("R_co", covariant=True)

_DIGITS = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"  # A ULID is written in Crockford's base 32.

_last_sequence = 0


class Template(Struct, frozen=True, eq=False, kw_only=True):
    """What the jobs of one worker and one set of options have in common."""

    worker: str
    queue: str = "default"
    priority: int = 0
    max_attempts: int = 20
    timeout: float | None = None
    expires: float | datetime | None = None
    tags: str = "[]"
    meta: str = "{}"
    delay: float = 0
    scheduled_at: datetime | None = None
    at_most: float | None = None  # Seconds for which later enqueues may put off a debounced job.
    id: str | None = None
    after: tuple[str, ...] | None = None
    when: str = "completed"
    scope: dict[str, Any] = {}  # What middleware put in `meta` that tells jobs apart: a tenant.

    def columns(self, db: Database, now: datetime) -> dict[str, Any]:
        """The values that these jobs share if they are stored now, as the driver takes them."""
        due = now + timedelta(seconds=self.delay) if self.delay else now
        due = self.scheduled_at or due
        inserted_at = db.adapt(now)
        columns: dict[str, Any] = {
            "state": "scheduled" if due > now else "available",
            "queue": self.queue,
            "worker": self.worker,
            "priority": self.priority,
            "max_attempts": self.max_attempts,
            "inserted_at": inserted_at,
            "scheduled_at": inserted_at if due is now else db.adapt(due),
            "tags": self.tags,
            "meta": self.meta,
            "errors": "[]",
        }
        if self.timeout:
            columns["timeout"] = self.timeout
        if isinstance(self.expires, float):
            columns["expires_at"] = db.adapt(max(due, now) + timedelta(seconds=self.expires))
        elif self.expires:
            columns["expires_at"] = db.adapt(self.expires)
        if self.at_most:
            columns["debounce_until"] = db.adapt(now + timedelta(seconds=self.at_most))
        if self.after is not None:
            columns |= {"state": "waiting", "run_when": self.when}
        return columns


class Prepared(Struct, Generic[R_co], frozen=True, gc=False):
    """A job that has been checked and encoded, ready for `enqueue_many`, `run` or `undo`.

    Its type parameter is what its handler returns.
    """

    template: Template
    args: str
    unique_key: str | None = None
    gate: str | None = None
    gate_width: int = 0  # How many jobs its limit lets through at once.
    lane: str | None = None  # From its `fair` key.

    def as_requeued(self) -> dict[str, Any]:
        """The columns to change in a running job that is to run again as this one."""
        if self.template.id or self.template.after is not None or self.unique_key:
            raise InvalidJob("Requeue takes a job without id, after or unique.")
        columns = self.template.columns(database(), transitions.now())
        changed = ("queue", "priority", "max_attempts", "timeout", "tags", "meta")
        changes = {name: columns.get(name) for name in (*changed, "scheduled_at", "expires_at")}
        return changes | {"args": self.args, "lane": self.lane or PLAIN_LANE}


class Chunk:
    """New jobs that are written together. They have their ids before they are stored."""

    def __init__(self, db: Database, jobs: list[Prepared], ahead: dict[object, int]) -> None:
        """`ahead` counts, over the chunks of one call, the jobs so far at each gate."""
        self.db = db
        self.rows: list[dict[str, Any]] = []
        self.given_ids: list[str] = []  # The ids that the caller chose, which may be taken.
        self.dependencies: dict[str, tuple[str, ...]] = {}
        self.merged: dict[str, str] = {}  # Unique jobs, and those that will do their work.
        self.has_unique = False
        self._first: models.Job | None = None
        now = self._now = transitions.now()
        template = None
        new_ids = _ulids(now, len(jobs))
        for job, new_id, sequence in zip(jobs, new_ids, _sequences(len(jobs)), strict=True):
            if job.template is not template:
                template = job.template
                shared = template.columns(db, now)
            row = {**shared, "id": template.id or new_id, "sequence": sequence, "args": job.args}
            if job.lane:
                row["lane"] = job.lane
            if template.id:
                self.given_ids.append(template.id)
            if template.after is not None:
                self.dependencies[row["id"]] = template.after
            if job.unique_key:
                row["unique_key"] = job.unique_key
                self.has_unique = True
            elif job.gate and row["state"] == "available":
                row |= {"gate": job.gate, "state": _state_at_gate(job, ahead)}
            self.rows.append(row)

    @property
    def ids(self) -> list[str]:
        return [self.merged.get(row["id"], row["id"]) for row in self.rows]

    @property
    def is_one_statement(self) -> bool:
        return len(self.rows) == 1 and not self.dependencies and not self.has_unique

    def store(self, *, is_late: bool = False) -> None:
        """Write the jobs.

        `is_late` says that the caller has already committed and holds their ids, so that no job
        may now be refused for its upstream jobs, or merged into another.
        """
        db = self.db
        rows = self.rows
        if self.dependencies and not is_late:
            after.check_upstream(db, self.ids, self.dependencies)
        if self.has_unique and not is_late:
            self.merged = unique.merge(db, [row for row in rows if "unique_key" in row])
            rows = [row for row in rows if row["id"] not in self.merged]
            if not rows and len(self.rows) == 1:
                # Read it while it is locked. After the commit it could run and be deleted.
                self._first = models.Job.objects.get(pk=self.ids[0])
        if not self.given_ids:
            _insert(db, rows)
        else:
            try:
                # The savepoint keeps the caller's transaction usable after a duplicate.
                with transaction.atomic(db.connection.alias):
                    _insert(db, rows)
            except IntegrityError:
                raise DuplicateJob(f"A job with the id {self.taken_id()!r} exists.") from None
        if self.dependencies:
            after.link(db, self.dependencies)
        db.wake_all(
            {row["queue"] if row["state"] == "available" else notify.ANYTHING for row in rows}
        )

    def taken_id(self) -> str | None:
        """An id that the caller gave twice, or that a stored job has."""
        taken = [job_id for job_id, times in Counter(self.given_ids).items() if times > 1]
        return min(taken or self._stored_ids(), default=None)

    def drop_taken(self) -> bool:
        """Leave out the jobs whose ids are stored already, and say whether there were any."""
        taken = self._stored_ids()
        self.rows = [row for row in self.rows if row["id"] not in taken]
        self.given_ids = [job_id for job_id in self.given_ids if job_id not in taken]
        for job_id in taken:
            self.dependencies.pop(job_id, None)
        return bool(taken)

    def _stored_ids(self) -> set[str]:
        return set(models.Job.objects.filter(pk__in=self.given_ids).values_list("id", flat=True))

    def first(self) -> "models.Job":
        """The job of a chunk of one, or the stored job that it was merged into."""
        if self._first is None:
            self._first = _as_job(self.db, self.rows[0], self._now)
        return self._first

    def new_jobs(self) -> Iterable["models.Job"]:
        """The jobs that were inserted. Many are read back only when they are iterated over."""
        ids = [row["id"] for row in self.rows if row["id"] not in self.merged]
        return [self.first()] if ids and len(self.rows) == 1 else _read(ids)


def _read(ids: list[str]) -> Iterator["models.Job"]:
    yield from models.Job.objects.filter(pk__in=ids).order_by("sequence")


def _as_job(db: Database, row: dict[str, Any], now: datetime) -> "models.Job":
    """The job as it was stored. It is not read back, since a deferred one is not there yet."""
    fields = _blank() | row
    for name in ("inserted_at", "scheduled_at", "expires_at", "debounce_until"):
        if fields[name]:
            is_now = fields[name] == row["inserted_at"]
            fields[name] = as_django_time(now if is_now else db.moment(fields[name]))
    for name in ("args", "tags", "meta", "errors"):
        fields[name] = serialization.loads(fields[name])
    return models.Job.from_db(db.connection.alias, list(fields), list(fields.values()))


@cache
def _blank() -> dict[str, Any]:
    """What the database stores in the columns that an insert leaves out."""
    fields = models.Job._meta.concrete_fields
    return {field.attname: field.default if field.has_db_default() else None for field in fields}


def _insert(db: Database, rows: list[dict[str, Any]]) -> None:
    """Columns that no row has are left out, since even a NULL takes time to send."""
    if len(rows) == 1:
        db.insert("moul_job", tuple(rows[0]), [tuple(rows[0].values())])
    elif rows:
        blank = {name: _blank()[name] for name in sorted(set().union(*rows))}
        in_order = itemgetter(*blank)
        filled = [in_order(row if len(row) == len(blank) else blank | row) for row in rows]
        db.insert("moul_job", tuple(blank), filled)


def _state_at_gate(job: Prepared, ahead: dict[object, int]) -> str:
    """Once enough jobs are ahead of it to fill its gate, no node need look at it yet."""
    template = job.template
    alike = (job.gate, template.worker, template.queue, template.priority, template.scheduled_at)
    ahead[alike] = ahead.get(alike, 0) + 1
    return "waiting" if ahead[alike] > job.gate_width else "available"


def _ulids(now: datetime, count: int) -> list[str]:
    """Job ids, in ascending order: ten digits of the time, and sixteen random ones."""
    milliseconds = int(now.timestamp() * 1000)
    moment = "".join([_DIGITS[milliseconds >> shift & 31] for shift in range(45, -1, -5)])
    # There are eight bytes for each digit, so a random byte is a random digit.
    noise = os.urandom(16 * count).translate(_DIGITS.encode() * 8).decode()
    return sorted([f"job_{moment}{noise[at : at + 16]}" for at in range(0, len(noise), 16)])


def _sequences(count: int) -> range:
    """Numbers that give jobs their enqueue order: nanoseconds since 1970, never repeated here."""
    global _last_sequence
    first = time.time_ns()
    if 0 <= _last_sequence - first < 10**9:  # The clock is coarse, or frozen.
        first = _last_sequence + 1
    _last_sequence = first + count
    return range(first, first + count)
