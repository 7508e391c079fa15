"""Jobs that come after others.

A job that waits is a *dependant*, and the jobs that it waits for are *upstream* of it. Each
dependency row keeps a copy of its upstream job's outcome, so that deciding on a dependant takes a
few index look-ups however many jobs it follows.

Nodes update the copies after the change has committed, under the lock of the upstream job. They
then lock each dependant, and only then read its copies. So when two nodes each see one of its
upstream jobs end, the second to get that lock sees both, and no release is missed. A node never
waits for a lock: it leaves the job a recheck, and comes back for it.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from django_moul import serialization
from django_moul.core import transitions
from django_moul.core.outcomes import Claim
from django_moul.core.transitions import Change, Row
from django_moul.db import CHUNK, Database, chunks
from django_moul.exceptions import InvalidJob, JobSuperseded, UpstreamDeleted

DUPLICATE = "twin"  # A unique job that takes another's result, or runs if that one fails.
SUPERSEDED = "newer"  # A debounced job that takes the result of a newer one, and never runs.

Dependencies = dict[str, tuple[str, ...]]  # Upstream ids by dependant.

# A copy that says "completed" or "deleted" is final.
_CHANGEABLE = ("pending", "discarded")
_STALE = (
    "moul_dependency @index(moul_dependants_of) WHERE upstream_id @in_list AND outcome @in_list"
)
_HAS_UPSTREAM = """(SELECT 1 FROM moul_dependency @index(moul_upstream_of)
    WHERE job_id = moul_job.id AND outcome = '{}' LIMIT 1)"""


class Upstream(NamedTuple):
    """`state` is "deleted" for a job that was deleted before it completed."""

    id: str
    state: str
    result: Any


def upstream(db: Database, job: Claim) -> list[Upstream]:
    rows = db.rows(
        """SELECT upstream_id, outcome, state, result
        FROM moul_dependency LEFT JOIN moul_job ON moul_job.id = upstream_id
        WHERE job_id = ? AND step IS NULL ORDER BY moul_dependency.id""",
        job.id,
    )
    entries = []
    for job_id, outcome, state, result in rows:
        if state is None:
            state = "completed" if outcome == "completed" else "deleted"
        entries.append(Upstream(job_id, state, result and serialization.loads(result)))
    return entries


def check_upstream(
    db: Database, new: list[str], dependencies: Dependencies, known: Collection[str] = ()
) -> None:
    """Each upstream job must be stored or earlier among the new, which also rules out cycles."""
    known = set(known)
    for ids in chunks({upstream for after in dependencies.values() for upstream in after}):
        known.update(db.keep(ids))
    for job_id in new:
        for upstream in dependencies.get(job_id, ()):
            if upstream not in known:
                raise InvalidJob(f"after names an unknown job, {upstream!r}.", "after")
        known.add(job_id)


def link(db: Database, dependencies: Dependencies) -> None:
    """Store dependencies as pending. A node will fill in the outcomes that are already known."""
    edges = (
        (job, upstream, "pending") for job, after in dependencies.items() for upstream in after
    )
    for rows in chunks(edges):
        db.insert("moul_dependency", ("job_id", "upstream_id", "outcome"), rows)
        transitions.recheck(db, "upstream", {upstream for _, upstream, _ in rows})
    transitions.recheck(db, "dependant", [job for job, after in dependencies.items() if not after])


def follow_upstream(db: Database, ids: set[str]) -> dict[str, Counter[str]]:
    """Watch these jobs and copy their outcomes.

    Returns the dependants that this concerns, each with the change in its count of each outcome.
    """
    rows, busy = transitions.lock_or_come_back(db, "upstream", ids)
    unwatched = [row.id for row in rows if not row.watched and row.state != "completed"]
    db.update(unwatched, watched=True)

    outcomes = dict.fromkeys(ids - busy, "deleted")
    for row in rows:
        outcomes[row.id] = row.state if row.state in transitions.FINISHED else "pending"
    outcomes |= dict.fromkeys(_beyond_repair(db, rows), "deleted")

    changes = defaultdict[str, Counter[str]](Counter)
    for outcome, upstream in _by_outcome(outcomes).items():
        copied = _copy(db, outcome, upstream, "@skip_locked")
        for _, job_id, former in copied:
            changes[job_id][former] -= 1
            changes[job_id][outcome] += 1
        if len(copied) == CHUNK:
            transitions.recheck(db, "upstream", upstream)
        else:
            # An open transaction has locked what is left, perhaps by deleting a dependant.
            sql = f"SELECT DISTINCT upstream_id FROM {_STALE}"
            left = db.column(sql, upstream, _other_than(outcome))
            transitions.recheck_soon(db, "upstream", left)
    return changes


def note_deleted(db: Database, rows: list[Row]) -> None:
    """Give the dependants of jobs that are about to be deleted their final outcomes."""
    outcomes = {row.id: "completed" if row.state == "completed" else "deleted" for row in rows}
    for outcome, upstream in _by_outcome(outcomes).items():
        while copied := _copy(db, outcome, upstream, "@for_update"):
            transitions.recheck(db, "dependant", {job_id for _, job_id, _ in copied})


def _beyond_repair(db: Database, rows: list[Row]) -> list[str]:
    """The discarded jobs that no retry can complete, because a job that they need was deleted.

    To their own dependants they are as good as deleted, which ends the rest of the workflow.
    """
    ids = [row.id for row in rows if row.state == "discarded" and row.run_when == "completed"]
    if not ids:
        return []
    has_deleted = _HAS_UPSTREAM.format("deleted")
    return db.column(
        f"SELECT id FROM @by_id(moul_job) WHERE id @in_list AND {has_deleted} = 1", ids
    )


def _by_outcome(outcomes: dict[str, str]) -> dict[str, list[str]]:
    grouped = defaultdict(list)
    for job_id, outcome in outcomes.items():
        grouped[outcome].append(job_id)
    return grouped


def _other_than(outcome: str) -> list[str]:
    return [other for other in _CHANGEABLE if other != outcome]


def _copy(db: Database, outcome: str, upstream: list[str], locking: str) -> Sequence[Any]:
    """Update a chunk of stale copies. Returns the id, dependant and former outcome of each."""
    source = f"{_STALE} LIMIT ? {locking}"
    stale = db.many_rows("id, job_id, outcome", source, upstream, _other_than(outcome), CHUNK)
    db.update([row[0] for row in stale], table="moul_dependency", outcome=outcome)
    return stale


def decide(db: Database, ids: set[str]) -> list[Row]:
    """Release or end the dependants whose upstream jobs have settled the matter.

    Returns all that were waiting, as they were. They stay locked.
    """
    locked, _ = transitions.lock_or_come_back(db, "dependant", ids)
    # One that was cancelled earlier may only now be beyond repair, which its dependants must learn.
    transitions.recheck(db, "upstream", _beyond_repair(db, [row for row in locked if row.watched]))

    rows = {row.id: row for row in locked if row.state == "waiting" and row.run_when}
    if not rows:
        return []
    has_each = ", ".join(map(_HAS_UPSTREAM.format, ("pending", "discarded", "deleted")))
    found = db.many_rows(f"id, {has_each}", "@by_id(moul_job) WHERE id @in_list", list(rows))
    now = transitions.now()
    moves = []
    for job_id, *upstream in found:
        change = _decision(rows[job_id], now, *upstream)
        if change:
            moves.append((rows[job_id], change))
    _take_results(db, moves)
    transitions.move(db, moves)
    return list(rows.values())


def _decision(
    row: Row, now: datetime, pending: bool, discarded: bool, deleted: bool
) -> Change | None:
    """The flags say whether any upstream job has that outcome. None means to go on waiting."""
    release: Change = {"state": "scheduled", "run_when": None}
    if row.due <= now.timestamp():
        release |= {"state": "available", "scheduled_at": now}
    if row.run_when == "completed":
        if deleted:
            return transitions.discard(UpstreamDeleted("A job that it needed was deleted."), now)
        return None if pending or discarded else release
    if row.run_when == "finished":
        return None if pending else release

    if row.run_when == SUPERSEDED and (discarded or deleted):
        why = "A newer job started instead, and has since been discarded or deleted."
        return transitions.discard(JobSuperseded(why), now)

    # The others run only if an upstream job fails.
    if discarded or deleted:
        return release
    if pending:
        return None
    return {"state": "completed", "completed_at": now, "result": None}


def _take_results(db: Database, moves: list[tuple[Row, Change]]) -> None:
    """Give the jobs that complete without running the results of those that did their work."""
    changes = {
        row.id: change
        for row, change in moves
        if change["state"] == "completed" and row.run_when in (DUPLICATE, SUPERSEDED)
    }
    sql = """SELECT job_id, result FROM moul_dependency @index(moul_upstream_of)
        JOIN @by_id(moul_job) ON moul_job.id = upstream_id WHERE job_id @in_list AND step IS NULL"""
    for job_id, result in db.rows(sql, list(changes)) if changes else ():
        changes[job_id]["result"] = result
