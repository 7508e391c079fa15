"""The jobs that a handler enqueues and waits for.

A child is upstream of its parent, exactly as with `after`, so `workflows` wakes the parent and
pruning keeps the child. Its dependency row also names the wait, and the child's place in it.

`workflows` judges a job by all of its dependency rows, but a parent must be judged only by the wait
that it is in. So every other row that has not completed is set to "closed", which `workflows`
neither counts nor updates. That also keeps an answer from changing when a child is retried later.
"""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Self

from msgspec.structs import replace

from django_moul import serialization
from django_moul.core import transitions
from django_moul.core.due import Subjects
from django_moul.core.outcomes import Claim, Suspension
from django_moul.core.rules import Workers
from django_moul.core.transitions import Change, Row
from django_moul.db import Database, chunks
from django_moul.exceptions import InvalidJob
from django_moul.flows import waits
from django_moul.flows.waits import Answer, Reached
from django_moul.jobs.insert import Prepared
from django_moul.rules import after
from django_moul.rules.after import Upstream

Enqueue = Callable[[list[Prepared]], list[str]]

_OPEN = ["pending", "discarded", "deleted"]
# The outcomes of a child that keep its parent waiting, for each value of `when`.
_UNSETTLED = {"completed": _OPEN, "finished": ["pending"]}
_WITH_OUTCOME = "moul_dependency @index(moul_upstream_of) WHERE job_id = ? AND outcome @in_list"
# The jobs that cannot go on until certain others have finished. A parent is among them even before
# its wait is recorded. A job that waits for a failure is not, if another job's could release it.
_HELD_UP = """SELECT job_id FROM moul_dependency AS edge @index(moul_dependants_of)
    WHERE upstream_id @in_list AND outcome = 'pending' AND (
        SELECT CASE
            WHEN edge.step IS NOT NULL THEN state != 'discarded'
            WHEN run_when != 'discarded' THEN state = 'waiting'
            ELSE state = 'waiting' AND NOT EXISTS (
                SELECT 1 FROM moul_dependency AS other WHERE other.job_id = edge.job_id
                AND other.outcome IN ('pending', 'discarded') AND other.id != edge.id
            )
        END FROM moul_job WHERE moul_job.id = edge.job_id
    )"""


# Waiting, on the handler's thread


def wait_for(
    db: Database,
    job: Claim,
    step: str,
    children: Iterable[Prepared],
    enqueue: Enqueue,
    when: str,
    answer_of: Callable[[int], object],
) -> Answer | Suspension:
    """Enqueue the children when the wait is first reached. `answer_of` is given their number."""
    with db.transaction():
        reached = waits.find(db, job, step, "children")
        _close_all_but(db, job, step)
        if reached:
            _reopen(db, job, step)
        else:
            now = transitions.now()
            total = _enqueue(db, job, step, children, enqueue)
            reached = waits.begin(db, job, step, "children", Reached(now, None, total))
        if not _is_settled(db, job, when):
            return ChildrenWait(step, when)
        _close_all_but(db, job, None)
        return waits.answer(db, job, step, serialization.dumps(answer_of(reached.children or 0)))


def _enqueue(
    db: Database, job: Claim, step: str, children: Iterable[Prepared], enqueue: Enqueue
) -> int:
    columns = ("job_id", "step", "place", "upstream_id", "outcome")
    total = 0
    for chunk in chunks(children):
        _refuse_cycle(db, job.id, {id for child in chunk for id in child.template.after or ()})
        ids = enqueue([replace(child, lane=child.lane or job.lane) for child in chunk])
        # The new jobs are not committed and the merged ones are locked, so none has finished.
        db.update(ids, watched=True)
        rows = [(job.id, step, place, child, "pending") for place, child in enumerate(ids, total)]
        db.insert("moul_dependency", columns, rows)
        total += len(ids)
    return total


def _refuse_cycle(db: Database, parent: str, upstream: set[str]) -> None:
    """A child must not come after its parent, or after any job that the parent is holding up."""
    if parent in upstream:
        raise InvalidJob("A child cannot come after its parent, which waits for it.", "after")
    if not upstream:
        return
    seen = {parent}
    held_up = {parent}
    while held_up:
        held_up = {id for ids in chunks(held_up) for id in db.column(_HELD_UP, ids)} - seen
        seen |= held_up
        if stuck := held_up & upstream:
            message = f"A child cannot come after {min(stuck)!r}, which waits for its parent."
            raise InvalidJob(message, "after")


def _close_all_but(db: Database, job: Claim, step: str | None) -> None:
    rows = db.rows(f"SELECT id, step FROM {_WITH_OUTCOME}", job.id, _OPEN)
    closed = [row_id for row_id, its_step in rows if step is None or its_step != step]
    db.update(closed, table="moul_dependency", outcome="closed")


def _reopen(db: Database, job: Claim, step: str) -> None:
    """New code may have put another wait first, while this one had no answer yet."""
    sql = f"SELECT id, upstream_id FROM {_WITH_OUTCOME} AND step = ?"
    closed = dict(db.rows(sql, job.id, ["closed"], step))
    db.update(closed, table="moul_dependency", outcome="pending")
    transitions.recheck(db, "upstream", closed.values())


def _is_settled(db: Database, job: Claim, when: str) -> bool:
    if db.rows(f"SELECT 1 FROM {_WITH_OUTCOME} LIMIT 1", job.id, _UNSETTLED[when]):
        return False
    # A child may have been retried since a node last copied its outcome.
    state = "(SELECT state FROM moul_job WHERE moul_job.id = upstream_id)"
    sql = f"SELECT 1 FROM {_WITH_OUTCOME} AND {state} != 'discarded' LIMIT 1"
    return not db.rows(sql, job.id, ["discarded"])


def entries(db: Database, job: Claim, step: str, places: range) -> list[Upstream]:
    """Some of a wait's children, as they were when it was answered."""
    rows = db.rows(
        """SELECT upstream_id, outcome, state, result
        FROM moul_dependency @index(moul_children_of)
        LEFT JOIN moul_job ON moul_job.id = upstream_id
        WHERE job_id = ? AND step = ? AND place >= ? AND place < ? ORDER BY place""",
        *(job.id, step, places.start, places.stop),
    )
    return [
        Upstream(child, "completed", result and serialization.loads(result))
        if outcome == "completed"
        else Upstream(child, "discarded" if state else "deleted", None)
        for child, outcome, state, result in rows
    ]


# Putting aside and waking, on a node's own thread


class ChildrenWait(Suspension):
    """It wakes as a job with `after` does."""

    when: str

    def put_aside(self, now: datetime) -> Change:
        waiting = {"state": "waiting", "scheduled_at": now, "run_when": self.when}
        return waits.waiting_in("children", self.step) | waiting

    @classmethod
    def arrange_wake_ups(cls, db: Database, by_job: dict[str, Self]) -> None:
        # The children may all have finished before their parent's attempt did.
        transitions.recheck(db, "dependant", by_job)


def recheck(db: Database, subjects: Subjects, workers: Workers) -> None:
    """Decide on dependants, whether they wait by `after` or as parents."""
    changes = after.follow_upstream(db, subjects["upstream"])
    waiting = after.decide(db, subjects["dependant"].union(changes))
    _report_progress(db, waiting, changes, recount=subjects["dependant"])


def _report_progress(
    db: Database, rows: list[Row], changes: Mapping[str, Counter[str]], recount: Collection[str]
) -> None:
    """Set the progress of the parents among these locked jobs.

    `changes` says how many more of a parent's children have each outcome. Counting them all each
    time would take quadratic time, so only the parents in `recount` are counted afresh.
    """
    parents = {row.id: row for row in rows if row.waits_for == "children"}
    if not parents:
        return
    total = "(SELECT children FROM moul_wait WHERE job_id = moul_job.id AND name = wait_step)"
    sql = f"SELECT id, progress, {total} FROM @by_id(moul_job) WHERE id @in_list"
    reports = {}
    for job_id, stored, children in db.rows(sql, list(parents)):
        parent = parents[job_id]
        unsettled = _UNSETTLED[parent.run_when or "completed"]
        last = serialization.loads(stored or "null") or {}
        if job_id in recount or last.get("message") != parent.wait_step:
            (left,) = db.column(f"SELECT COUNT(*) FROM {_WITH_OUTCOME}", job_id, unsettled)
            done = children - left
        else:
            done = last["done"] - sum(changes[job_id][outcome] for outcome in unsettled)
        report = {"done": done, "total": children, "message": parent.wait_step}
        reports[job_id] = serialization.dumps(report)
    db.update(reports, progress=reports)


# Cancelling and retrying


def descendants(db: Database, parents: list[str], *, shared: bool) -> Iterator[list[Row]]:
    """Lock, a chunk at a time, the jobs' children that have not completed, at any depth.

    A unique child is *shared* if it also does the work of an enqueue from outside these jobs and
    their descendants. The parents must be locked, which keeps them from enqueueing more.
    """
    sql = """SELECT upstream_id FROM moul_dependency @index(moul_upstream_of)
        WHERE job_id @in_list AND outcome @in_list AND step IS NOT NULL"""
    unvisited = deque([parents] if parents else [])
    seen = set(parents)
    enqueues = Counter[str]()  # Of each child, by the jobs visited so far.
    while unvisited:
        found = db.column(sql, unvisited.popleft(), [*_OPEN, "closed"])
        enqueues.update(found)
        for ids in chunks(sorted(set(found) - seen)):
            rows = transitions.lock(db, ids)
            if not shared:
                merges = _merges(db, ids)
                rows = [row for row in rows if enqueues[row.id] > merges.get(row.id, 0)]
            if rows:
                yield rows
                seen.update(row.id for row in rows)
                unvisited.append([row.id for row in rows])


def _merges(db: Database, ids: list[str]) -> dict[str, int]:
    """A locking read, since a caller's snapshot may be older than a merge."""
    sql = "SELECT id, COALESCE(merges, 0) FROM @by_id(moul_job) WHERE id @in_list @for_update"
    return dict(db.rows(sql, ids))


def among(db: Database, ids: list[str]) -> set[str]:
    """Those of these jobs that are some job's children."""
    sql = """SELECT upstream_id FROM moul_dependency @index(moul_dependants_of)
        WHERE upstream_id @in_list AND step IS NOT NULL"""
    return set(db.column(sql, ids)) if ids else set()
