"""The rows of schedules. Locking a row takes its tick, which so makes one job among all nodes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from django_moul import models
from django_moul.store.databases import Database, batches
from django_moul.store.transitions import UNSTARTED

_STORED_BY_TICK = "moul_schedule @index(moul_schedule_due) WHERE origin = 'stored'"
_STORED_BY_PLAN = "moul_schedule @index(moul_schedule_planned) WHERE origin = 'stored'"


class Place(NamedTuple):
    """Where a schedule stands in time. A paused one's next tick is infinity."""

    next_tick: float
    planned_at: float


def declared_places() -> dict[str, Place]:
    rows = models.Schedule.with_declared.filter(origin="declared").exclude(worker="")
    return {
        schedule_id: Place(math.inf if next_tick is None else next_tick, planned_at)
        for schedule_id, next_tick, planned_at in rows.values_list("id", "next_tick", "planned_at")
    }


def next_stored_tick(db: Database) -> float:
    sql = f"SELECT next_tick FROM {_STORED_BY_TICK} AND next_tick > 0 ORDER BY next_tick LIMIT 1"
    with db.reading():
        return min(db.column(sql), default=math.inf)


def stored_and_due(db: Database, now: float, most: int) -> list[str]:
    """The longest due, leaving out any that another node or an open edit has locked."""
    sql = f"SELECT id FROM {_STORED_BY_TICK} AND next_tick <= ? ORDER BY next_tick LIMIT ?"
    with db.reading():
        return db.column(f"{sql} @skip_locked", now, most)


def stored_and_planned_after(db: Database, horizon: float, most: int) -> list[str]:
    sql = f"SELECT id FROM {_STORED_BY_PLAN} AND planned_at > ? ORDER BY planned_at LIMIT ?"
    with db.reading():
        return db.column(sql, horizon, most)


def add(db: Database, rows: list["models.Schedule"]) -> None:
    """Store those of these rows that no other node has stored first."""
    # Nodes that start together insert in one order, so that they cannot deadlock.
    for some in batches(sorted(rows, key=lambda row: row.id)):
        with db.transaction():
            models.Schedule.with_declared.bulk_create(some, ignore_conflicts=True)


def lock_blank(ids: list[str]) -> list["models.Schedule"]:
    """Those of these rows that a migration made. They hold only the last tick and its job."""
    blank = models.Schedule.with_declared.filter(pk__in=ids, worker="")
    return list(blank.order_by("pk").select_for_update())


def lock_or_add(db: Database, row: "models.Schedule") -> "models.Schedule":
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


def lock_unchanged(rows: Sequence["models.Schedule"]) -> set[str]:
    """Lock these schedules without waiting, and name those that are still as they were read."""
    read = {(row.id, row.next_tick, row.planned_at, row.changed_at) for row in rows}
    locked = models.Schedule.with_declared.select_for_update(skip_locked=True)
    found = locked.filter(pk__in=[row.id for row in rows])
    versions = found.values_list("id", "next_tick", "planned_at", "changed_at")
    return {version[0] for version in versions if version in read}


def save_progress(db: Database, changes: dict[str, dict[str, Any]]) -> None:
    """Write new values, given by schedule and then by column, to schedules that are locked."""
    columns: dict[str, Any] = {}
    for column in sorted(set().union(*changes.values())):
        own = {key: change[column] for key, change in changes.items() if column in change}
        values = set(own.values())
        is_shared = len(own) == len(changes) and len(values) == 1
        columns[column] = values.pop() if is_shared else own
    db.update(changes, table="moul_schedule", **columns)


def unstarted(db: Database, job_ids: list[str]) -> set[str]:
    """Which of these jobs exist and have never been started."""
    sql = "SELECT id, state FROM @by_id(moul_job) WHERE id @in_list AND attempted_at IS NULL"
    rows = db.rows(sql, job_ids) if job_ids else []
    return {job_id for job_id, state in rows if state in UNSTARTED}
