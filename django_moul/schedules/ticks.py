"""Enqueueing the jobs of schedules that are due, declared and stored alike.

Every node does this, a chunk at a time, and none is the leader. A chunk's jobs are prepared with
no lock held, since that can import modules and call middleware. One short transaction then locks
the schedules, drops those that were edited or taken meanwhile, and enqueues for the others.
"""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol

from django_moul import models, serialization
from django_moul.core import due, transitions
from django_moul.core.failures import Failure
from django_moul.db import Database, in_halves
from django_moul.jobs.enqueue import enqueue_within
from django_moul.jobs.insert import Prepared
from django_moul.rules.limits import digest
from django_moul.schedules.stored import Stored, plan
from django_moul.schedules.timetable import Timetable

logger = logging.getLogger("django_moul")

CHUNK_SIZE = 100  # On SQLite the site's own writes wait for a chunk, so it is small.
LOCKED_RETRY_SECONDS = 0.1
FIRST_RETRY_SECONDS = 5  # After a failure to enqueue. It doubles with each further one.
MOST_DOUBLINGS = 7  # So a schedule that keeps failing is tried about every ten minutes.

_STORED_BY_TICK = "moul_schedule @index(moul_schedule_due) WHERE origin = 'stored'"
_STORED_BY_PLAN = "moul_schedule @index(moul_schedule_planned) WHERE origin = 'stored'"


class Reading(NamedTuple):
    now: float
    horizon: float  # No host can yet have read a later time, unless the clock has gone back.


def read_clock(db: Database) -> Reading:
    """This host's time, or the database's where the two are far apart.

    A host that went by its own wrong clock would fire ticks early, the others would take those for
    a clock that has gone back and plan them again, and so on without end.
    """
    now = time.time()
    shared = db.clock()
    if abs(now - shared) > due.CLOCK_TOLERANCE_SECONDS:
        _warn_of_drift(round((now - shared) / 60))
        now = shared
    return Reading(now, shared + due.CLOCK_TOLERANCE_SECONDS)


@cache  # Each distance is logged once.
def _warn_of_drift(minutes: int) -> None:
    logger.warning(
        "This host's clock is %d minutes %s the database's. Schedules follow the database's.",
        abs(minutes),
        "ahead of" if minutes > 0 else "behind",
    )


class Position(NamedTuple):
    """Where a schedule stands in time. A paused one's next tick is infinity."""

    next_tick: float
    planned_at: float


class Definition(Protocol):
    """What a schedule means, whether the code or its row says so."""

    @property
    def timetable(self) -> Timetable: ...

    def prepare(self) -> Prepared: ...


@dataclass
class _Update:
    """What is to become of one schedule: new values for its row, and perhaps a job."""

    row: "models.Schedule"
    change: dict[str, Any]
    job: Prepared | None = None
    error: Exception | None = None


def advance(
    db: Database,
    clock: Reading,
    declared: Mapping[str, Definition],
    positions: Mapping[str, Position],
) -> float:
    """Deal with a chunk of schedules, and return the seconds until there may be more to do.

    `declared` has the schedules in this process's code, and `positions` their rows' times.
    """
    next_stored = _next_stored_tick(db)
    ids = [
        key
        for key, position in sorted(positions.items(), key=lambda item: item[1])
        if position.next_tick <= clock.now or position.planned_at > clock.horizon
    ][:CHUNK_SIZE]
    ids += _stored_and_planned_after(db, clock.horizon, CHUNK_SIZE)
    if next_stored <= clock.now:
        ids += _stored_and_due(db, clock.now, CHUNK_SIZE)
    rows = models.Schedule.with_declared.in_bulk(ids).values()
    planned = [_plan(row, declared.get(row.id) or Stored(row), clock) for row in rows]
    if _carry_out(db, [update for update in planned if update], clock.now):
        return 0
    soonest = min([next_stored, *(position.next_tick for position in positions.values())])
    return soonest - clock.now if soonest > clock.now else LOCKED_RETRY_SECONDS


def _plan(row: "models.Schedule", definition: Definition, clock: Reading) -> _Update | None:
    is_stranded = row.planned_at > clock.horizon
    is_due = row.next_tick is not None and row.next_tick <= clock.now
    if not (is_stranded or is_due):
        return None  # Another node has dealt with it since we chose it.
    update = _Update(row, {"next_tick": None, "planned_at": clock.now})
    try:
        if row.enabled:
            # Planning from now, and not from the tick, makes one job of all the missed ticks.
            update.change["next_tick"] = plan(definition.timetable, clock.now)
        if is_stranded:
            logger.warning("The clock has gone back, so the schedule %r is planned anew.", row.name)
        else:
            update.job = definition.prepare()
            update.change |= {"failures": 0, "error": None, "tick_digest": _digest(row, update.job)}
    except Exception as error:
        return _failed(update, error, clock.now)
    return update


def _digest(row: "models.Schedule", job: Prepared) -> str:
    """What a tick's job is to do, and what decides when it can start."""
    options = job.template
    start = [options.queue, options.priority, options.delay, job.gate, job.lane]
    return digest(serialization.dumps([options.worker, row.args, start]))


def _failed(update: _Update, error: Exception, now: float) -> _Update:
    """The tick stays owed and is tried again: a deploy may be under way, or a fix may follow."""
    row = update.row
    doublings = min(row.failures, MOST_DOUBLINGS)
    retry_at = now + FIRST_RETRY_SECONDS * 2**doublings
    change = {
        "next_tick": min(retry_at, update.change["next_tick"] or math.inf) if row.enabled else None,
        "planned_at": min(row.planned_at, now),
        "failures": row.failures + 1,
        "error": Failure.of(error).line,
    }
    return _Update(row, change, error=error)


def _carry_out(db: Database, updates: list[_Update], now: float) -> int:
    """Count the schedules dealt with. If the database refuses a job, the others go without it."""

    def commit(some: list[_Update]) -> list[int]:
        return [_commit(db, some)]

    def note_failure(update: _Update, error: Exception) -> list[int]:
        # If the fault is the database's and not the schedule's, this raises too.
        return commit([_failed(update, error, now)])

    return sum(in_halves(updates, commit, Exception, note_failure))


def _commit(db: Database, updates: list[_Update]) -> int:
    db.yield_write_lock()
    with db.transaction():
        ours = _lock_unchanged([update.row for update in updates])
        updates = _skip_repeats(db, [update for update in updates if update.row.id in ours])
        changes = {update.row.id: dict(update.change) for update in updates}
        jobs = {update.row.id: update.job for update in updates if update.job}
        enqueued_at = transitions.now()
        for key, job_id in zip(jobs, enqueue_within(db, jobs.values()), strict=True):
            changes[key] |= {"job_id": job_id, "tick_job_id": job_id, "last_run": enqueued_at}
        transitions.write(db, "moul_schedule", changes)
    for update in updates:
        _log_new_trouble(update)
    return len(updates)


def _skip_repeats(db: Database, updates: list[_Update]) -> list[_Update]:
    """Skip a tick while the last one's job has not started, so that none pile up.

    That job must be the same as this one. Otherwise one that went to a misspelt queue, say, would
    hold up the schedule for ever after it was corrected.
    """
    repeats = {
        update.row.id: update.row.tick_job_id
        for update in updates
        if update.job and update.change["tick_digest"] == update.row.tick_digest
    }
    behind = _unstarted(db, list(repeats.values()))
    return [
        _skipped(update) if repeats.get(update.row.id) in behind else update for update in updates
    ]


def _skipped(update: _Update) -> _Update:
    why = f"Ticks are skipped while {update.row.tick_job_id} has not started."
    return _Update(update.row, update.change | {"error": why})


def _log_new_trouble(update: _Update) -> None:
    row = update.row
    if update.change.get("error") in (None, row.error):
        return
    if update.error:
        message = "Cannot enqueue %s for the schedule %r. It will be tried again."
        logger.error(message, row.worker, row.name, exc_info=update.error)
    else:
        logger.warning("The schedule %r is behind. %s", row.name, update.change["error"])


# The schedules' rows


def declared_positions() -> dict[str, Position]:
    rows = models.Schedule.with_declared.filter(origin="declared").exclude(worker="")
    return {
        schedule_id: Position(math.inf if next_tick is None else next_tick, planned_at)
        for schedule_id, next_tick, planned_at in rows.values_list("id", "next_tick", "planned_at")
    }


def _next_stored_tick(db: Database) -> float:
    sql = f"SELECT next_tick FROM {_STORED_BY_TICK} AND next_tick > 0 ORDER BY next_tick LIMIT 1"
    with db.reading():
        return min(db.column(sql), default=math.inf)


def _stored_and_due(db: Database, now: float, most: int) -> list[str]:
    """The longest due, leaving out any that another node or an open edit has locked."""
    sql = f"SELECT id FROM {_STORED_BY_TICK} AND next_tick <= ? ORDER BY next_tick LIMIT ?"
    with db.reading():
        return db.column(f"{sql} @skip_locked", now, most)


def _stored_and_planned_after(db: Database, horizon: float, most: int) -> list[str]:
    sql = f"SELECT id FROM {_STORED_BY_PLAN} AND planned_at > ? ORDER BY planned_at LIMIT ?"
    with db.reading():
        return db.column(sql, horizon, most)


def _lock_unchanged(rows: Sequence["models.Schedule"]) -> set[str]:
    """Lock these schedules without waiting, and name those that are still as they were read."""
    read = {(row.id, row.next_tick, row.planned_at, row.changed_at) for row in rows}
    locked = models.Schedule.with_declared.select_for_update(skip_locked=True)
    found = locked.filter(pk__in=[row.id for row in rows])
    versions = found.values_list("id", "next_tick", "planned_at", "changed_at")
    return {version[0] for version in versions if version in read}


def _unstarted(db: Database, job_ids: list[str]) -> set[str]:
    """Which of these jobs exist and have never been started."""
    sql = "SELECT id, state FROM @by_id(moul_job) WHERE id @in_list AND attempted_at IS NULL"
    rows = db.rows(sql, job_ids) if job_ids else []
    return {job_id for job_id, state in rows if state in transitions.UNSTARTED}
