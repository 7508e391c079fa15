"""Schedules that the code declares with `@periodic`, and the nodes' way in to all schedules."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import tzinfo
from typing import Any, TypeVar

import msgspec

from django_moul import models, serialization, validation
from django_moul.core import due, transitions
from django_moul.db import Database, chunks, database
from django_moul.exceptions import InvalidJob
from django_moul.jobs.insert import Prepared
from django_moul.jobs.worker import Worker
from django_moul.options import Duration
from django_moul.rules.limits import digest
from django_moul.schedules import ticks, timetable
from django_moul.schedules.stored import CHECKS, plan, timing_columns
from django_moul.schedules.timetable import Timetable

W = TypeVar("W", bound=Worker[..., Any])

schedules: dict[str, "Schedule"] = {}  # By id.


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """One use of `@periodic`."""

    worker: Worker[..., Any]
    args: Mapping[str, Any]
    timetable: Timetable
    enabled: bool = True

    @property
    def id(self) -> str:
        """The same in every process and every release, so keys and sets are put in order."""
        what = (self.args, self.worker.options.get("queue"))
        canonical = msgspec.json.encode(what, enc_hook=str, order="deterministic")
        when = self.timetable
        description = timetable.describe(when.cron, when.timezone, when.every, when.spread)
        return digest(self.worker.name, description, canonical.decode())

    def prepare(self) -> Prepared:
        return self.worker.prepare_named(self.args)


def periodic(
    *,
    cron: str | None = None,
    every: Duration | None = None,
    timezone: str | tzinfo | None = None,
    args: Mapping[str, Any] | None = None,
    spread: Duration | None = None,
    enabled: bool = True,
) -> Callable[[W], W]:
    """Put above `@worker` to enqueue a job at each tick of a cron expression or an interval."""
    when = timetable.parse(cron=cron, every=every, timezone=timezone, spread=spread)
    given = validation.clean({"args": args or {}, "enabled": enabled}, CHECKS, "option")

    def declare(worker: W) -> W:
        if not isinstance(worker, Worker):
            raise InvalidJob("@periodic goes above @worker.")
        worker.arguments.encode(given["args"])
        schedule = Schedule(worker=worker, timetable=when, **given)
        schedules[schedule.id] = replace(schedule, timetable=replace(when, seed=schedule.id))
        return worker

    return declare


def tick() -> float:
    """Enqueue the jobs of a chunk of due schedules, and return when to call again.

    The answer is in seconds since 1970, and may be infinity. Another process can store a schedule
    at any moment, so call at least once a second.
    """
    db = database()
    due.bring_back_rechecks(db)
    reading = ticks.read_clock(db)
    enabled = {key: schedule for key, schedule in schedules.items() if schedule.enabled}
    positions = register(db, enabled, reading.now)
    return ticks.advance(db, reading, enabled, positions) + time.time()


def register(
    db: Database, declared: Mapping[str, Schedule], now: float
) -> dict[str, ticks.Position]:
    """Give each of these schedules a row if it has none, and say where each stands."""
    if not declared:
        return {}
    positions = ticks.declared_positions()
    new = sorted(declared.keys() - positions.keys())  # In one order, so that nodes cannot deadlock.
    for ids in chunks(new):
        with db.transaction():
            _add_rows([declared[key] for key in ids], now)
    if new:
        positions = ticks.declared_positions()
    return {key: position for key, position in positions.items() if key in declared}


def _add_rows(new: list[Schedule], now: float) -> None:
    rows = models.Schedule.with_declared
    rows.bulk_create([first_row(schedule, now) for schedule in new], ignore_conflicts=True)
    # A migration has made a blank row for each last tick that 0.1.0 recorded.
    by_id = {schedule.id: schedule for schedule in new}
    for blank in rows.select_for_update().filter(pk__in=by_id, worker="").order_by("pk"):
        first_row(by_id[blank.id], blank.planned_at, blank.job_id).save()


def first_row(
    schedule: Schedule, planned_at: float, job_id: str | None = None
) -> "models.Schedule":
    """A row that waits for the first tick after `planned_at`."""
    return models.Schedule(
        id=schedule.id,
        origin="declared",
        name=schedule.worker.name,
        worker=schedule.worker.name,
        args=serialization.loads(schedule.worker.arguments.encode(schedule.args)),
        changed_at=transitions.now(),
        enabled=True,
        next_tick=plan(schedule.timetable, planned_at),
        planned_at=planned_at,
        job_id=job_id,
        **timing_columns(schedule.timetable),
    )
