"""Unique jobs. Nothing here waits for a lock: a job that cannot be locked gets a twin instead."""

from datetime import datetime
from typing import Any

from django_moul.store import changes, workflows
from django_moul.store.databases import Database

Columns = dict[str, Any]


def merge(
    db: Database, wanted: dict[int, tuple[str, str, Columns]], now: datetime
) -> dict[int, tuple[str, Columns]]:
    """For each (key, id, columns), the job that will do its work: a stored one, or one of these.

    Stored jobs stay locked, so none starts before the caller's change is committed.
    """
    stored = _lock_unstarted(db, [key for key, _, _ in wanted.values()])
    standing = {key: (row.id, columns) for row, key, columns in reversed(stored)}
    chosen = {}
    for place, (key, job_id, columns) in wanted.items():
        chosen[place] = _, target = standing.setdefault(key, (job_id, dict(columns)))
        expiries = [target.get("expires_at"), columns.get("expires_at")]
        target["expires_at"] = max(expiries) if all(expiries) else None  # type: ignore[type-var]
        target["priority"] = min(target["priority"], columns["priority"])
        target["scheduled_at"] = min(target["scheduled_at"], columns["scheduled_at"])
        if target["state"] == "scheduled" and target["scheduled_at"] <= now:
            target["state"] = "available"
    changes.move(db, [(row, to) for row, key, to in stored if standing[key][0] == row.id])
    return chosen


def absorb_twins(db: Database, starting: dict[str, str]) -> None:
    """These jobs (ids by key) are starting: later changes need a new job, and earlier ones none."""
    db.update(starting.values(), unique_key=None)
    twins = _lock_unstarted(db, list(starting))
    merged = {"state": "waiting", "run_when": workflows.TWIN, "unique_key": None, "gate": None}
    changes.move(db, [(row, dict(merged)) for row, _, _ in twins])
    workflows.link(db, [(row.id, (starting[key],)) for row, key, _ in twins])


def _lock_unstarted(db: Database, keys: list[str]) -> list[tuple[changes.Row, str, Columns]]:
    ids = db.column("SELECT id FROM moul_job BY moul_unique WHERE unique_key IN ?", keys)
    rows = changes.lock(db, ids, "SKIP LOCKED") if ids else []
    unstarted = {row.id: row for row in rows if row.state in changes.UNSTARTED}
    if not unstarted:
        return []
    details = db.rows(
        """SELECT id, unique_key, state, priority, scheduled_at, expires_at FROM moul_job BY PRIMARY
        WHERE id IN ? ORDER BY sequence FOR UPDATE""",
        list(unstarted),
    )
    return [
        (
            unstarted[job_id],
            key,
            {
                "state": state,
                "priority": priority,
                "scheduled_at": db.moment(due),
                "expires_at": expires and db.moment(expires),
            },
        )
        for job_id, key, state, priority, due, expires in details
        if key
    ]
