"""Schedules that are made at run time, and so live in their rows alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict
from zoneinfo import ZoneInfo

from asgiref.sync import sync_to_async

from django_moul import models, serialization, validation
from django_moul.core import transitions
from django_moul.db import Database, database
from django_moul.exceptions import InvalidJob
from django_moul.fields import as_django_time
from django_moul.jobs import after_default, registry
from django_moul.jobs.insert import Prepared
from django_moul.jobs.layers import current_scope
from django_moul.options import Duration
from django_moul.rules.limits import digest
from django_moul.schedules import timetable
from django_moul.schedules.timetable import Timetable

if TYPE_CHECKING:
    from django_moul.jobs.worker import Worker

MAX_NAME_LENGTH = 190

CHECKS: dict[str, validation.Check] = {
    "name": validation.satisfying(
        lambda name: (
            isinstance(name, str)
            and name.isprintable()
            and 0 < len(name) <= MAX_NAME_LENGTH
            and name == name.strip()
        ),
        f"a line of up to {MAX_NAME_LENGTH} characters with no space at either end",
    ),
    "args": lambda given: dict(validation.mapping(given)),
    "enabled": validation.flag,
}
_TIMING = ("cron", "every", "timezone", "spread")
_FOR_ONE_JOB = ("id", "after", "when", "scheduled_at")


class ScheduleOptions(TypedDict, total=False):
    cron: str | None
    every: Duration | None
    timezone: str | tzinfo | None
    spread: Duration | None
    args: Mapping[str, Any] | None
    enabled: bool


@dataclass(frozen=True)
class Stored:
    """What a stored schedule's row means to this process's code."""

    row: "models.Schedule"

    @property
    def timetable(self) -> Timetable:
        row = self.row
        zone = ZoneInfo(row.timezone or "UTC")
        return Timetable(
            cron=row.cron, timezone=zone, every=row.every, spread=row.spread, seed=row.id
        )

    def prepare(self) -> Prepared:
        """The job has the worker's options of today, and the `meta` of whoever scheduled it."""
        row = self.row
        worker = registry.find(row.worker) or registry.get(row.worker)
        if row.options:
            worker = worker.using(**row.options)
        args = serialization.dumps(row.args)
        worker.arguments.decode(args)  # A deploy may have changed the parameters.
        return worker.prepare_encoded(args, row.meta)


def store(
    worker: "Worker[..., Any]", name: str, scope: str, options: Mapping[str, Any]
) -> "models.Schedule":
    """Check a schedule, then store it or replace the one of that name. See `Worker.schedule`."""
    given = dict(options)
    timing = {option: given.pop(option, None) for option in _TIMING}
    cleaned = validation.clean(given, _OPTION_CHECKS, "option")
    key = _id_of(name, scope)
    row = models.Schedule(
        id=key,
        origin="stored",
        name=name,
        scope=scope,
        worker=worker.name,
        changed_at=transitions.now(),
        enabled=cleaned.get("enabled", True),
        planned_at=transitions.now().timestamp(),
        options=options_for_many(worker, "A schedule"),
        meta=worker.provided_meta(),
        args=serialization.loads(worker.arguments.encode(cleaned.get("args", {}))),
        **timing_columns(parse_timing(**timing)),
    )
    # Arguments that do not fit one of the worker's keys are refused now, and not at each tick.
    worker.prepare_encoded(serialization.dumps(row.args), row.meta)
    row.next_tick = plan(Stored(row).timetable, row.planned_at) if row.enabled else None
    return after_default.write(partial(_save, row), foresee=lambda: row)


def unschedule(name: str) -> bool:
    """Delete a stored schedule, and say whether there was one. Jobs that it has enqueued stay."""
    return remove(name, current_scope())


async def aunschedule(name: str) -> bool:
    """As `unschedule`, for async code."""
    return await sync_to_async(unschedule)(name)


def remove(name: str, scope: str) -> bool:
    found = models.Schedule.objects.filter(pk=_id_of(name, scope))

    def delete() -> bool:
        with database().transaction():
            deleted, _ = found.delete()
        return bool(deleted)

    return after_default.write(delete, foresee=found.exists)


def parse_timing(**timing: Any) -> Timetable:
    """As `timetable.parse`, for a timetable that other processes must read back from its row."""
    parsed = timetable.parse(**timing)
    try:
        ZoneInfo(str(parsed.timezone))
    except (KeyError, ValueError, OSError):
        message = f"timezone must have a name such as 'Europe/Berlin', not {parsed.timezone!r}."
        raise InvalidJob(message, "timezone") from None
    return parsed


def timing_columns(when: Timetable) -> dict[str, Any]:
    zone = str(when.timezone) if when.cron else None
    return {"cron": when.cron, "timezone": zone, "every": when.every, "spread": when.spread}


def plan(when: Timetable, after: float) -> float | None:
    """A timetable's next tick, as a row holds it."""
    tick = when.next_tick(after)
    return None if tick == math.inf else tick


def edit(row: "models.Schedule", when: Timetable, **changes: Any) -> None:
    """Save changes to a locked row. `when` is its timetable, as the changes leave it.

    A tick that is due stays due, whatever the new timing. Otherwise new timing, or resuming, starts
    from now and never from before the last tick, so that nothing is repeated or backfilled.
    """
    now = transitions.now()
    was_enabled = row.enabled
    is_owed = was_enabled and (row.failures or (row.next_tick or math.inf) <= now.timestamp())
    is_retimed = any(
        changes.get(name, getattr(row, name)) != getattr(row, name) for name in _TIMING
    )
    old_offset = replace(when, spread=row.spread).offset
    for name, value in changes.items():
        setattr(row, name, value)
    if not row.enabled:
        row.next_tick = None
    elif is_owed:
        row.next_tick = min(row.next_tick or math.inf, now.timestamp())
    elif is_retimed or not was_enabled:
        row.planned_at = max(row.planned_at, now.timestamp())
        # A new spread moves every tick, so find our place among the ticks as they were before.
        moved_by = when.offset - old_offset if was_enabled else 0
        row.next_tick = plan(when, row.planned_at + moved_by)
    row.changed_at = as_django_time(now)
    row.failures = 0
    row.error = None
    row.save()


def _save(new: "models.Schedule") -> "models.Schedule":
    db = database()
    replaced = ("worker", "options", "meta", "args", "enabled", *_TIMING)
    with db.transaction():
        row = _lock_or_add(db, new)
        edit(row, Stored(new).timetable, **{name: getattr(new, name) for name in replaced})
    return row


def _lock_or_add(db: Database, row: "models.Schedule") -> "models.Schedule":
    """The stored schedule with this row's id, locked. If there was none, this row is stored."""
    # An upsert, because callers that race to create one name would otherwise fail or deadlock.
    names_target = db.connection.features.supports_update_conflicts_with_target
    models.Schedule.with_declared.bulk_create(
        [row],
        update_conflicts=True,
        update_fields=["changed_at"],
        unique_fields=["id"] if names_target else None,
    )
    return models.Schedule.with_declared.select_for_update().get(pk=row.id)


def _id_of(name: object, scope: str) -> str:
    cleaned = validation.clean({"name": name or ""}, CHECKS, "option")
    return digest("stored", scope, cleaned["name"])


def options_for_many(worker: "Worker[..., Any]", maker: str) -> dict[str, Any]:
    """What `using()` set. It applies to each of the maker's jobs, so none may be about just one."""
    for name, value in worker.chosen.items():
        if name in _FOR_ONE_JOB or isinstance(value, datetime):
            raise InvalidJob(f"{maker} makes many jobs, so this {name} cannot apply.", name)
    return dict(worker.chosen)


# Timing has been taken out by the time these apply. Its names are here for "Did you mean".
_OPTION_CHECKS = dict.fromkeys(_TIMING, str) | {name: CHECKS[name] for name in ("args", "enabled")}
