"""Listing schedules and acting on them, declared or stored: what the admin, CLI and REST share."""

import json
import time
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from django.db.models import QuerySet

from django_moul.core import transitions
from django_moul.core.failures import GAP
from django_moul.db import chunks, database
from django_moul.fields import as_django_time
from django_moul.jobs import registry
from django_moul.jobs.enqueue import enqueue_one
from django_moul.masking import PATHS_META_KEY, Masker
from django_moul.models import Job, Schedule
from django_moul.schedules import periodic, stored, timetable
from django_moul.schedules.stored import Stored

_SEARCHED = ("name", "scope", "worker", "cron", "timezone", "every", "spread", "args")


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A schedule as people see it. Only its `masked` copy is without secrets."""

    id: str
    name: str
    scope: str
    worker: str
    declared: bool
    status: str  # "enabled", "paused", or "disabled" if its declaration says so.
    when: str
    cron: str | None
    timezone: str | None
    every: float | None
    spread: float
    args: dict[str, Any]
    next_run: datetime | None
    last_run: datetime | None
    job_id: str | None
    job_state: str | None  # None if it has no job, or that has been pruned.
    error: str | None

    def masked(self) -> "Entry":
        masker = masker_of(self.worker, self.args)
        return replace(self, args=masker.args, error=self.error and masker.error_line(self.error))


def masker_of(worker: str, args: dict[str, Any]) -> Masker:
    """Hides the secrets of a schedule, including the arguments that its worker calls secret."""
    found = registry.find(worker)
    return Masker(worker, args, {PATHS_META_KEY: found.secret_paths() if found else []})


def declared(search: str = "") -> list[Schedule]:
    """A row for each schedule in this process's code. Some may not have been saved yet."""
    saved = Schedule.with_declared.filter(origin="declared").in_bulk()
    rows = [
        saved.get(key) or periodic.first_row(schedule, time.time())
        for key, schedule in periodic.schedules.items()
    ]
    return [row for row in rows if _matches(row, search)]


def stored_rows() -> QuerySet[Schedule]:
    return Schedule.objects.order_by("name", "scope")


def stored_ids(search: str = "") -> list[str]:
    """Of the stored schedules that match a search, in order of name."""
    if not search:
        return list(stored_rows().values_list("id", flat=True))
    rows = stored_rows().values_list("id", *_SEARCHED, named=True)
    return [row.id for row in rows if _matches(row, search)]


def _matches(row: Any, search: str) -> bool:
    """Whether every word of a search is in what a list shows of a schedule, in any letter case."""
    words = _folded(search).split()
    when = timetable.describe(row.cron, row.timezone, row.every, row.spread)

    def has_words(args: dict[str, Any]) -> bool:
        pairs = [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in args.items()]
        text = _folded(" ".join([row.name, f"({row.scope})", row.worker, when, *pairs]))
        return all(word in text for word in words)

    # Masking is slow, so it is kept for the few schedules that would match without it.
    return has_words(row.args) and (not words or has_words(masker_of(row.worker, row.args).args))


def _folded(text: str) -> str:
    """Without quotes, so that `to=ann` finds `to="ann"`, and without the mark of a cut value."""
    return unicodedata.normalize("NFC", text).casefold().replace('"', "").replace(GAP, " ")


def find(key: str) -> Schedule | None:
    if key in periodic.schedules:
        return next(row for row in declared() if row.id == key)
    return Schedule.objects.filter(pk=key).first()


def entries(rows: list[Schedule]) -> Iterator[Entry]:
    for some in chunks(rows):
        jobs = Job.objects.filter(pk__in=[row.job_id for row in some if row.job_id])
        states = dict(jobs.values_list("id", "state"))
        yield from (_entry(row, states.get(row.job_id)) for row in some)


def _entry(row: Schedule, job_state: str | None) -> Entry:
    declaration = periodic.schedules.get(row.id)
    status = "enabled" if row.enabled else "paused"
    if declaration and not declaration.enabled:
        status = "disabled"
    copied = ("id", "name", "scope", "worker", "cron", "timezone", "every", "spread", "args")
    return Entry(
        **{name: getattr(row, name) for name in (*copied, "last_run", "job_id", "error")},
        declared=row.origin == "declared",
        status=status,
        when=timetable.describe(row.cron, row.timezone, row.every, row.spread),
        next_run=row.next_run if status == "enabled" else None,
        job_state=job_state,
    )


def run_now(row: Schedule) -> Job:
    """Enqueue its job, even if it is paused. Its next tick stays as it is."""
    declaration = periodic.schedules.get(row.id)
    if declaration and declaration.enabled:  # Until a node has run, it has no row to note the job.
        periodic.register(database(), {row.id: declaration}, time.time())
    job = enqueue_one((declaration or Stored(row)).prepare())
    last_run = as_django_time(transitions.now())
    Schedule.with_declared.filter(pk=row.id).update(job_id=job.id, last_run=last_run)
    return job


def set_enabled(row: Schedule, enabled: bool) -> bool:
    """Pause or resume it. False if it was so already, or has gone."""
    db = database()
    declaration = periodic.schedules.get(row.id)
    if declaration:
        periodic.register(db, {row.id: declaration}, time.time())
    with db.transaction():
        locked = _lock(row)
        if not locked or locked.enabled == enabled:
            return False
        stored.edit(locked, (declaration or Stored(locked)).timetable, enabled=enabled)
    return True


def retime(row: Schedule, **timing: Any) -> bool:
    """Give a stored schedule new timing, and change nothing else.

    False if it has gone, or has been given other timing since `row` was read.
    """
    when = replace(stored.parse_timing(**timing), seed=row.id)
    with database().transaction():
        locked = _lock(row)
        if not locked or Stored(locked).timetable != Stored(row).timetable:
            return False
        stored.edit(locked, when, **stored.timing_columns(when))
    return True


def _lock(row: Schedule) -> Schedule | None:
    return Schedule.with_declared.select_for_update().filter(pk=row.id).first()
