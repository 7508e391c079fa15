"""Unique and debounced jobs: those with one `unique_key` that have not started are one job.

Nothing here waits for a lock. A caller that cannot lock the stored job, or cannot see it yet,
stores a duplicate. Duplicates are put together when one of them is about to start.

A job's key is closed when it starts or is discarded, so that a later enqueue makes a new job. A
unique job then has none. A debounced job keeps it with a mark in front, by which the next to start
finds it and supersedes it. A superseded job never runs again: it takes the newer one's result.
"""

from collections import defaultdict
from collections.abc import Collection
from datetime import timedelta
from operator import itemgetter
from typing import Any

from django_moul.core import transitions
from django_moul.core.outcomes import Claim
from django_moul.core.rules import Request, Rule
from django_moul.db import Database, chunks
from django_moul.options import PLAIN_LANE
from django_moul.rules import after

Columns = dict[str, Any]  # Times are as `Database.adapt` spells them, which sorts.

_TIMES = ("scheduled_at", "expires_at", "debounce_until")
_READ = ("id", "unique_key", "state", "priority", "sequence", "merges", "superseded_by", *_TIMES)
_CLOSED = "~"  # No digest begins with this. Alone, it is the key of every superseded job.
_FOLLOWING = {"state": "waiting", "gate": None}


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
        "merges": (standing.get("merges") or 0) + 1,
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
        "meta": new["meta"],  # It says where the secrets are among these arguments.
        "lane": new.get("lane", PLAIN_LANE),
        # It now has the latest arguments, so it must count as newer than any duplicate.
        "sequence": max(standing["sequence"], new["sequence"]),
    }


class Unique(Rule):
    def needing_slots(self, request: Request, jobs: list[Claim]) -> list[Claim]:
        """Nothing merges into a job once it is claimed, so claiming early would run duplicates."""
        return [job for job in jobs if job.unique_key]

    def start(self, request: Request, jobs: list[Claim]) -> list[Claim]:
        return start(request.db, jobs)


def start(db: Database, jobs: list[Claim]) -> list[Claim]:
    """Of jobs that are about to start, those that should."""
    if not [job for job in jobs if job.unique_key]:
        return jobs
    jobs = _without_duplicates(db, jobs)
    keyed = _read(db, [job.id for job in jobs if job.unique_key])
    debounced = [job for job in keyed if job["debounce_until"]]
    held = _keep_in_order(db, debounced) if debounced else set()
    _close(db, [job for job in keyed if job["id"] not in held])
    return [job for job in jobs if job.id not in held]


def close(db: Database, ids: Collection[str]) -> None:
    """Let no later enqueue merge into these locked jobs."""
    _close(db, _read(db, ids))


def _close(db: Database, jobs: list[Columns]) -> None:
    jobs = [job for job in jobs if _is_open(job["unique_key"])]
    marked = {job["id"]: _closed(job["unique_key"]) for job in jobs if job["debounce_until"]}
    db.update(marked, unique_key=marked)
    db.update([job["id"] for job in jobs if job["id"] not in marked], unique_key=None)


def _closed(key: str) -> str:
    return _CLOSED + key[1:]


def _is_open(key: str | None) -> bool:
    return key is not None and not key.startswith(_CLOSED)


# Duplicates


def _without_duplicates(db: Database, jobs: list[Claim]) -> list[Claim]:
    """Among duplicates one leads, and the others wait for it and take its result."""
    open_keys = {job.id: job.unique_key or "" for job in jobs if _is_open(job.unique_key)}
    leaders = {key: job_id for job_id, key in reversed(open_keys.items())}
    ids = _with_keys(db, list(leaders))
    if len(ids) > len(leaders):
        leaders = _absorb_duplicates(db, _lock_unstarted(db, ids), leaders)
    return [job for job in jobs if job.id not in open_keys or leaders[open_keys[job.id]] == job.id]


def _absorb_duplicates(
    db: Database, locked: list[tuple[transitions.Row, Columns]], claimed: dict[str, str]
) -> dict[str, str]:
    """Returns the leaders by key. `claimed` has the first job of each key that is due to start."""
    by_key = defaultdict(list)
    for row, job in locked:
        by_key[job["unique_key"]].append((row, job))
    leaders = dict(claimed)
    moves: list[tuple[transitions.Row, transitions.Change]] = []
    followers: after.Dependencies = {}
    for key, duplicates in by_key.items():
        deadlines = [job["debounce_until"] for _, job in duplicates if job["debounce_until"]]
        if deadlines and len(duplicates) > 1:
            # The newest has the latest arguments, so it leads even if it is not due yet. It takes
            # over the earliest deadline, as it would have in a merge.
            newest_row, newest = duplicates[-1]
            leaders[key] = newest_row.id
            change = {
                "state": newest["state"],  # Naming the state wakes the nodes for it.
                "scheduled_at": min(newest["scheduled_at"], *deadlines),
                "debounce_until": min(deadlines),
            }
            moves.append((newest_row, change))
        for row, _ in duplicates:
            if row.id != leaders[key]:
                moves.append((row, _FOLLOWING | {"run_when": after.DUPLICATE}))
                followers[row.id] = (leaders[key],)
    transitions.move(db, moves)
    after.link(db, followers)
    _close(db, [job for row, job in locked if row.id in followers])
    return leaders


# An older debounced job never runs after a newer


def _keep_in_order(db: Database, claimed: list[Columns]) -> set[str]:
    """Let the newest job of each key supersede the others. Returns those that must not start."""
    current = [job for job in claimed if not job["superseded_by"]]
    keys = {job["unique_key"] for job in current}
    found = set(_with_keys(db, sorted(keys | set(map(_closed, keys)))))
    locked, busy = transitions.lock_free(db, found)
    by_key = defaultdict(list)
    for job in _read(db, [row.id for row in locked]) + _read(db, busy, locking=""):
        if job["unique_key"]:
            by_key[_closed(job["unique_key"])].append(job)

    blocked = set()
    overtaken = []
    for key, newest in {_closed(job["unique_key"]): job for job in current}.items():
        older = [job for job in by_key[key] if job["sequence"] < newest["sequence"]]
        if any(job["id"] in busy and job["state"] != "completed" for job in older):
            blocked.add(key)  # Someone has locked an older job, so it cannot be told yet.
        else:
            overtaken += [(job, newest) for job in older if job["id"] not in busy]
    newer = {job["id"]: job["superseded_by"] for job in claimed if job["superseded_by"]}
    newer |= _supersede(db, overtaken)
    put_off = {job["id"] for job in current if _closed(job["unique_key"]) in blocked}
    _put_off(db, put_off)
    superseded = newer.keys() & {job["id"] for job in claimed}
    return put_off | _follow(db, {job_id: newer[job_id] for job_id in superseded})


def _supersede(db: Database, overtaken: list[tuple[Columns, Columns]]) -> dict[str, str]:
    """Each job comes with the newest of its key.

    Marks those that could still run, if only by a retry, and returns the newest's id for each.
    """
    db.update([job["id"] for job, _ in overtaken if job["state"] == "completed"], unique_key=None)
    newer = {job["id"]: newest["id"] for job, newest in overtaken if job["state"] != "completed"}
    db.update(newer, unique_key=_CLOSED, superseded_by=newer)
    merges: dict[str, int] = {}
    for job, newest in overtaken:
        if job["state"] not in transitions.FINISHED:
            merges[newest["id"]] = merges.get(newest["id"], newest["merges"] or 0) + 1
    db.update(merges, merges=merges)
    return newer


def _put_off(db: Database, ids: set[str]) -> None:
    soon = transitions.now() + timedelta(seconds=transitions.SOON)
    change = {"state": "scheduled", "scheduled_at": soon}
    transitions.move(db, [(row, change) for row in transitions.lock(db, ids)])


def _follow(db: Database, newer: dict[str, str]) -> set[str]:
    """Have superseded jobs wait for the results of the newer ones, and return their ids.

    A flow that has waited is left to finish. If it outlasts a burst, none would ever reach its end.
    """
    rows = [row for row in transitions.lock(db, newer) if not row.wait_step]
    ids = [row.id for row in rows]
    if ids:
        change = {"run_when": after.SUPERSEDED, "unique_key": None, "cause": None}
        transitions.move(db, [(row, _FOLLOWING | change) for row in rows])
        # One that was a duplicate has followed another job, which failed.
        sql = "SELECT id FROM moul_dependency @index(moul_upstream_of) WHERE job_id @in_list"
        for stale in chunks(db.column(f"{sql} AND step IS NULL", ids)):
            db.delete("moul_dependency", stale)
        after.link(db, {job_id: (newer[job_id],) for job_id in ids})
    return set(ids)


# Reading


def _with_keys(db: Database, keys: list[str]) -> list[str]:
    # Without an ORDER BY, MySQL 8 goes by its statistics for a list of any length.
    sql = """SELECT id FROM moul_job @index(moul_unique)
        WHERE unique_key @in_list ORDER BY unique_key"""
    return [job_id for some in chunks(keys, db.keys_per_lookup) for job_id in db.column(sql, some)]


def _lock_unstarted(db: Database, ids: list[str]) -> list[tuple[transitions.Row, Columns]]:
    """Those of these jobs that can be locked and still have their key, oldest first."""
    rows = transitions.lock(db, ids, "@skip_locked") if ids else []
    unstarted = {row.id: row for row in rows if row.state in transitions.UNSTARTED}
    jobs = _read(db, unstarted)
    return [(unstarted[job["id"]], job) for job in jobs if _is_open(job["unique_key"])]


def _read(db: Database, ids: Collection[str], locking: str = "@for_update") -> list[Columns]:
    """Oldest first. A locking read sees past the snapshot of a caller's transaction."""
    if not ids:
        return []
    source = f"@by_id(moul_job) WHERE id @in_list ORDER BY id {locking}"
    found = db.rows(f"SELECT {', '.join(_READ)} FROM {source}", list(ids))
    jobs = [dict(zip(_READ, row, strict=True)) for row in found]
    for job in jobs:
        for name in _TIMES:
            job[name] = job[name] and db.adapt(db.moment(job[name]))
    # Sorting by `sequence` in SQL would tempt a planner to walk that column's whole index.
    return sorted(jobs, key=itemgetter("sequence"))
