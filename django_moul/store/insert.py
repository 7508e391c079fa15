"""Storing new jobs."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import product
from typing import Any

from django.db import IntegrityError, transaction
from msgspec import Struct

from django_moul import values, wake
from django_moul.exceptions import DuplicateJob
from django_moul.fields import as_django_time
from django_moul.models import Job
from django_moul.store import changes, unique, workflows
from django_moul.store.databases import Database

_PAIRS = ["".join(pair) for pair in product("0123456789ABCDEFGHJKMNPQRSTVWXYZ", repeat=2)]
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
    id: str | None = None
    after: tuple[str, ...] | None = None
    when: str = "completed"
    gate_width: int = 0  # How many jobs its limit lets through at once.

    def columns(self, now: datetime) -> dict[str, Any]:
        due = self.scheduled_at or (now + timedelta(seconds=self.delay) if self.delay else now)
        columns: dict[str, Any] = {
            "state": "scheduled" if due > now else "available",
            "queue": self.queue,
            "worker": self.worker,
            "priority": self.priority,
            "max_attempts": self.max_attempts,
            "inserted_at": now,
            "scheduled_at": due,
            "tags": self.tags,
            "meta": self.meta,
            "errors": "[]",
        }
        if self.timeout:
            columns["timeout"] = self.timeout
        if isinstance(self.expires, float):
            columns["expires_at"] = max(due, now) + timedelta(seconds=self.expires)
        elif self.expires:
            columns["expires_at"] = self.expires
        if self.after is not None:
            columns |= {"state": "waiting", "run_when": self.when}
        return columns


class Prepared(Struct, frozen=True, gc=False):
    """A job that has been checked and encoded, ready for `enqueue_many`."""

    template: Template
    args: str
    unique_key: str | None = None
    gate: str | None = None


class Batch:
    """Up to a thousand new jobs, which have their ids before they are stored."""

    def __init__(self, jobs: list[Prepared]) -> None:
        self.jobs = jobs
        self.now = changes.now()
        self.templates = {t: t.columns(self.now) for t in {job.template: None for job in jobs}}
        self.ids = [job.template.id or new for job, new in zip(jobs, _ulids(), strict=False)]
        self.sequence = _reserve_sequence(len(jobs))
        self.merged: set[int] = set()  # Places of unique jobs that another stands for.

    @property
    def is_plain(self) -> bool:
        """Whether storing it takes just one statement."""
        job = self.jobs[0]
        return len(self.jobs) == 1 and job.template.after is None and not job.unique_key

    @property
    def dependencies(self) -> list[tuple[str, tuple[str, ...] | None]]:
        return [(i, job.template.after) for i, job in zip(self.ids, self.jobs, strict=True)]

    def store(self, db: Database, ahead: Counter[object], *, merge: bool = True) -> None:
        """`ahead` counts, over the batches of one call, the jobs at each gate."""
        has_dependants = any(template.after is not None for template in self.templates)
        if has_dependants:
            workflows.check_upstream(db, self.dependencies)
        if merge:
            self._merge_unique(db)
        if any(template.id for template in self.templates):
            try:
                with transaction.atomic(db.connection.alias):
                    self._insert(db, ahead)
            except IntegrityError:
                raise DuplicateJob(f"A job with the id {self.taken_id()!r} exists.") from None
        else:
            self._insert(db, ahead)
        if has_dependants:
            workflows.link(db, self.dependencies)
        columns = self.templates.values()
        db.wake_all({c["queue"] if c["state"] == "available" else wake.LOOK for c in columns})

    def taken_id(self) -> str | None:
        """An id that the caller gave twice, or that a stored job has."""
        given = [job.template.id for job in self.jobs if job.template.id]
        taken = [job_id for job_id, count in Counter(given).items() if count > 1]
        taken = taken or list(Job.objects.filter(pk__in=given).values_list("id", flat=True))
        return taken[0] if taken else None

    def _merge_unique(self, db: Database) -> None:
        wanted = {
            place: (job.unique_key, self.ids[place], self.templates[job.template])
            for place, job in enumerate(self.jobs)
            if job.unique_key
        }
        if wanted:
            for place, (job_id, columns) in unique.merge(db, wanted, self.now).items():
                if job_id != self.ids[place]:
                    self.ids[place] = job_id
                    self.merged.add(place)
                else:  # It stands for later jobs of this batch, so it needs columns of its own.
                    job, template = self.jobs[place], Template(worker=columns["worker"])
                    self.jobs[place] = Prepared(template, job.args, job.unique_key, job.gate)
                    self.templates[template] = columns

    def _insert(self, db: Database, ahead: Counter[object]) -> None:
        names = [*{name: None for columns in self.templates.values() for name in columns}]
        shared = {
            template: [db.adapt(columns.get(name)) for name in names]
            for template, columns in self.templates.items()
        }
        rows = [
            [*shared[job.template], self.ids[place], self.sequence + place, job.args]
            for place, job in enumerate(self.jobs)
        ]
        names += ["id", "sequence", "args"]
        if any(job.unique_key or job.gate for job in self.jobs):
            names += ["unique_key", "gate"]
            for place, (row, job) in enumerate(zip(rows, self.jobs, strict=True)):
                is_due = row[0] == "available" and place not in self.merged
                row += [job.unique_key, job.gate if is_due else None]
                if is_due and job.gate and _is_behind_others(job, ahead):
                    row[0] = "waiting"
            rows = [row for place, row in enumerate(rows) if place not in self.merged]
        if rows:
            db.insert("moul_job", names, rows)

    def instance(self, place: int, alias: str) -> Job:
        """The job as it was stored, without reading it back."""
        if place in self.merged:
            return Job.objects.get(pk=self.ids[place])
        prepared = self.jobs[place]
        fields = _BLANK | self.templates[prepared.template]
        fields |= {"id": self.ids[place], "sequence": self.sequence + place}
        fields |= {"args": prepared.args, "unique_key": prepared.unique_key}
        for name in ("args", "tags", "meta", "errors"):
            fields[name] = values.loads(fields[name])
        for name in ("inserted_at", "scheduled_at", "expires_at"):
            fields[name] = fields[name] and as_django_time(fields[name])
        return Job.from_db(alias, list(fields), list(fields.values()))


_BLANK: dict[str, Any] = {field.attname: None for field in Job._meta.concrete_fields}
_BLANK |= {"attempt": 0, "watched": False}


def _is_behind_others(job: Prepared, ahead: Counter[object]) -> bool:
    """Whether enough jobs are ahead of it to fill its gate, so that no node need look at it yet."""
    template = job.template
    line = (job.gate, template.worker, template.queue, template.priority, template.scheduled_at)
    ahead[line] += 1
    return ahead[line] > template.gate_width > 0


def _ulids() -> Iterator[str]:
    """1,024 ids: the time and 70 random bits, then a counter that starts anywhere."""
    bits = int(datetime.now(UTC).timestamp() * 1000) << 80 | int.from_bytes(os.urandom(10))
    prefix = "job_" + "".join([_PAIRS[bits >> shift & 1023] for shift in range(120, 0, -10)])
    return (prefix + _PAIRS[(bits + step) & 1023] for step in range(1024))


def _reserve_sequence(count: int) -> int:
    global _last_sequence
    first = time.time_ns()
    if 0 <= _last_sequence - first < 10**9:  # The clock is coarse, or frozen.
        first = _last_sequence + 1
    _last_sequence = first + count
    return first
