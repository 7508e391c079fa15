"""Unique and debounced jobs: those with one `unique_key` that have not started are one job.

Nothing here waits for a lock. A caller that cannot lock the stored job, or cannot see it yet,
stores a duplicate, called a twin. Twins are put together when one of them is about to start.
"""

from collections import defaultdict
from typing import Any

from django_moul.options import PLAIN_LANE
from django_moul.store import transitions, workflows
from django_moul.store.databases import KEYS_PER_LOOKUP, Database, batches
from django_moul.store.outcomes import Claim
from django_moul.store.rules import Request, Rule

Columns = dict[str, Any]  # Times are as `Database.adapt` spells them, which sorts.

_TIMES = ("scheduled_at", "expires_at", "debounce_until")
_READ = ("id", "unique_key", "state", "priority", "sequence", *_TIMES)
_ABSORBED = {"state": "waiting", "run_when": workflows.TWIN, "unique_key": None, "gate": None}


def merge(db: Database, new: list[Columns]) -> dict[str, str]:
    """Which of these jobs need not be stored, each with the job that will do its work.

    Stored jobs stay locked, so none starts before the caller's change is committed.
    """
    stored = _lock_unstarted(db, _with_keys(db, [job["unique_key"] for job in new]))
    standing = {job["unique_key"]: job for _, job in reversed(stored)}  # The oldest of each key.
    merged = {}
    changes: dict[str, Columns] = defaultdict(dict)
    for job in new:
        other = standing.setdefault(job["unique_key"], job)
        if other is not job:
            merged[job["id"]] = other["id"]
            change = _merged_columns(other, job)
            other.update(change)
            changes[other["id"]].update(change)
    transitions.move(db, [(row, changes[row.id]) for row, _ in stored if row.id in changes])
    return merged


def _merged_columns(standing: Columns, new: Columns) -> Columns:
    expiries: list[Any] = [standing.get("expires_at"), new.get("expires_at")]
    change = {
        "priority": min(standing["priority"], new["priority"]),
        "expires_at": max(expiries) if all(expiries) else None,
    }
    if not new.get("debounce_until"):
        change["scheduled_at"] = min(standing["scheduled_at"], new["scheduled_at"])
        change["state"] = new["state"] if standing["state"] == "scheduled" else standing["state"]
        return change
    deadline = standing.get("debounce_until") or new["debounce_until"]
    due = min(new["scheduled_at"], deadline)
    return change | {
        "state": "scheduled" if due > new["inserted_at"] else standing["state"],
        "scheduled_at": due,
        "debounce_until": deadline,
        "args": new["args"],
        "lane": new.get("lane", PLAIN_LANE),
        # It now has the latest arguments, so it must count as newer than any twin.
        "sequence": max(standing["sequence"], new["sequence"]),
    }


class Unique(Rule):
    def needing_slots(self, request: Request, jobs: list[Claim]) -> list[Claim]:
        """Nothing merges into a job once it is claimed, so claiming early would run duplicates."""
        return [job for job in jobs if job.unique_key]

    def start(self, request: Request, jobs: list[Claim]) -> list[Claim]:
        return start(request.db, jobs)


def start(db: Database, jobs: list[Claim]) -> list[Claim]:
    """Of jobs that are about to start, those that should.

    Among twins one leads, and the others wait for it and take its result. A job that starts loses
    its key, so that a later enqueue makes a new job.
    """
    leaders = {job.unique_key: job.id for job in reversed(jobs) if job.unique_key}
    if not leaders:
        return jobs
    ids = _with_keys(db, list(leaders))
    if len(ids) > len(leaders):
        leaders = _absorb_twins(db, _lock_unstarted(db, ids), leaders)
    starting = [job for job in jobs if not job.unique_key or leaders[job.unique_key] == job.id]
    db.update([job.id for job in starting if job.unique_key], unique_key=None)
    return starting


def _absorb_twins(
    db: Database, locked: list[tuple[transitions.Row, Columns]], claimed: dict[str, str]
) -> dict[str, str]:
    """Returns the leaders by key. `claimed` has the first job of each key that is due to start."""
    by_key = defaultdict(list)
    for row, job in locked:
        by_key[job["unique_key"]].append((row, job))
    leaders = dict(claimed)
    moves: list[tuple[transitions.Row, transitions.Change]] = []
    followers: workflows.Dependencies = {}
    for key, twins in by_key.items():
        deadlines = [job["debounce_until"] for _, job in twins if job["debounce_until"]]
        if deadlines and len(twins) > 1:
            # The newest has the latest arguments, so it leads even if it is not due yet. It takes
            # over the earliest deadline, as it would have in a merge.
            newest_row, newest = twins[-1]
            leaders[key] = newest_row.id
            change = {
                "state": newest["state"],  # Naming the state wakes the nodes for it.
                "scheduled_at": min(newest["scheduled_at"], *deadlines),
                "debounce_until": min(deadlines),
            }
            moves.append((newest_row, change))
        for row, _ in twins:
            if row.id != leaders[key]:
                moves.append((row, _ABSORBED))
                followers[row.id] = (leaders[key],)
    transitions.move(db, moves)
    workflows.link(db, followers)
    return leaders


def _with_keys(db: Database, keys: list[str]) -> list[str]:
    # Without an ORDER BY, MySQL 8 goes by its statistics for a list of any length.
    sql = """SELECT id FROM moul_job @index(moul_unique)
        WHERE unique_key @in_list ORDER BY unique_key"""
    return [job_id for some in batches(keys, KEYS_PER_LOOKUP) for job_id in db.column(sql, some)]


def _lock_unstarted(db: Database, ids: list[str]) -> list[tuple[transitions.Row, Columns]]:
    """Those of these jobs that can be locked and still have their key, oldest first."""
    rows = transitions.lock(db, ids, "@skip_locked") if ids else []
    unstarted = {row.id: row for row in rows if row.state in transitions.UNSTARTED}
    if not unstarted:
        return []
    source = "@by_id(moul_job) WHERE id @in_list ORDER BY sequence @for_update"
    found = db.rows(f"SELECT {', '.join(_READ)} FROM {source}", list(unstarted))
    jobs = [dict(zip(_READ, row, strict=True)) for row in found]
    for job in jobs:
        for name in _TIMES:
            job[name] = job[name] and db.adapt(db.moment(job[name]))
    return [(unstarted[job["id"]], job) for job in jobs if job["unique_key"]]
