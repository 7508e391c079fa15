"""The jobs that a handler enqueues and waits for.

A child is upstream of its parent, exactly as with `after`, so `rules/after.py` wakes the parent and
pruning keeps the child. Its dependency row also names the wait, and the child's index in it.

A job is judged by all of its dependency rows, but a parent must be judged only by the wait that it
is in. So every other row that has not completed is set to "closed", which is neither counted nor
updated. An answer must never change, so a row also takes a copy of its child's result and error
before anything can change those.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime
from operator import itemgetter
from typing import NamedTuple, Self

from django_moul import serialization
from django_moul.core import transitions
from django_moul.core.due import Subjects
from django_moul.core.rules import Workers
from django_moul.core.transitions import Change, Row
from django_moul.db import Database, Sql, chunks
from django_moul.exceptions import InvalidJob
from django_moul.flows import journal
from django_moul.flows.journal import Entry
from django_moul.flows.waits import Wait
from django_moul.jobs.insert import Chunk, Prepared
from django_moul.rules import after

_FAILED = ["discarded", "deleted"]
_OPEN = ["pending", *_FAILED]
# The outcomes of a child that keep its parent waiting, for each value of `when`.
_UNSETTLED = {"completed": _OPEN, "finished": ["pending"]}
_OF_PARENTS = "moul_dependency @index(moul_upstream_of) WHERE job_id @in_list AND outcome @in_list"
_OF_WAITS = """moul_dependency @index(moul_children_of)
    WHERE job_id @in_list AND step @in_list AND step IS NOT NULL"""
_OF_CHILD = "(SELECT {} FROM moul_job WHERE moul_job.id = upstream_id)"
_KEPT = ("worker", "result", "error")
_ENDING = "job_id, step, upstream_id, outcome, " + ", ".join(
    f"CASE WHEN kept_worker IS NULL THEN {_OF_CHILD.format(name)} ELSE kept_{name} END"
    for name in _KEPT
)
_RESULT_NOT_STORED = "InvalidJob: The job completed, but"  # How such a child's error begins.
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


class Ending(NamedTuple):
    """How a child stood when its parent's wait was answered."""

    id: str
    state: str
    worker: str | None
    result: str | None
    error: str | None  # Set only if it has no result to give.

    @classmethod
    def of(
        cls, id: str, outcome: str, worker: str | None, result: str | None, error: str | None
    ) -> Self:
        if outcome == "completed":
            is_lost = result is None and error and error.startswith(_RESULT_NOT_STORED)
            return cls(id, outcome, worker, result, error if is_lost else None)
        if worker is None:
            return cls(id, "deleted", None, None, "The job was deleted before it completed.")
        return cls(id, "discarded", worker, None, error or "The job was discarded.")


def endings(db: Database, parent: str, step: str, indexes: range) -> list[Ending]:
    sql = f"""SELECT {_ENDING} FROM moul_dependency @index(moul_children_of)
        WHERE job_id = ? AND step = ? AND place >= ? AND place < ? ORDER BY place"""
    return [Ending.of(*row[2:]) for row in db.rows(sql, parent, step, indexes.start, indexes.stop)]


def first_endings(db: Database, waits: list[Entry]) -> list[list[Ending] | None]:
    """The endings of many waits that have few children. One with a long result gets None."""
    length = f"COALESCE(@length(kept_result), {_OF_CHILD.format('@length(result)')}, 0)"
    source = f"{_OF_WAITS} AND place < ? AND {length} <= {journal.SHORT}"
    parents = list({wait.job_id for wait in waits})
    steps = list({wait.name for wait in waits})
    most = max(wait.children or 0 for wait in waits)
    with db.reading():
        rows = db.many_rows(f"place, {_ENDING}", source, parents, steps, most)
    found = defaultdict[tuple[str, str], list[Ending]](list)
    for _, parent, step, *columns in sorted(rows, key=itemgetter(0)):
        found[parent, step].append(Ending.of(*columns))
    pages = [(found[wait.job_id, wait.name], wait.children) for wait in waits]
    return [page if len(page) == count else None for page, count in pages]


def keep_endings(db: Database, rows: list[Row]) -> None:
    """Call this before these locked jobs are deleted or run again."""
    if ids := [row.id for row in rows if row.watched and row.state == "completed"]:
        sql = """SELECT id FROM moul_dependency @index(moul_dependants_of)
            WHERE upstream_id @in_list AND step IS NOT NULL AND kept_worker IS NULL"""
        _copy_endings(db, db.column(sql, ids))


def _copy_endings(db: Database, dependencies: list[int]) -> None:
    copies = {f"kept_{name}": Sql(_OF_CHILD.format(name)) for name in _KEPT}
    db.update(dependencies, table="moul_dependency", **copies)


# Enqueueing, with the parents locked


def link(db: Database, children: Iterable[tuple[Entry, int, str]]) -> None:
    """Each child comes as its parent's wait, its index in that, and its id."""
    rows = [(wait.job_id, wait.name, index, child, "pending") for wait, index, child in children]
    db.insert("moul_dependency", ("job_id", "step", "place", "upstream_id", "outcome"), rows)


def close_upstream(db: Database, parents: list[str]) -> None:
    """The jobs that these came `after` have no say in their waits."""
    found = db.many_rows("id", f"{_OF_PARENTS} AND step IS NULL", parents, _OPEN)
    db.update([row for (row,) in found], table="moul_dependency", outcome="closed")


def refuse_cycle(db: Database, parent: str, upstream: set[str]) -> None:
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


# Putting aside and waking, on a node's own thread


class ChildrenWait(Wait):
    """It wakes as a job with `after` does."""

    kind = "children"
    jobs: list[Prepared]  # The children, if the wait is new. None of them can be refused or merged.

    def put_aside(self, now: datetime) -> Change:
        progress = _progress(0, self.entry.children, self.step)
        return super().put_aside(now) | {"run_when": self.entry.run_when, "progress": progress}

    @classmethod
    def record(cls, db: Database, by_job: dict[str, Self]) -> None:
        super().record(db, by_job)
        if new := [wait for wait in by_job.values() if wait.is_new]:
            close_upstream(db, [wait.entry.job_id for wait in new])
            each = ((wait.entry, *child) for wait in new for child in enumerate(wait.jobs))
            for some in chunks(each):
                chunk = Chunk(db, [job for *_, job in some], {})
                for row in chunk.rows:
                    row["watched"] = True
                chunk.store()
                link(db, ((*child[:2], id) for child, id in zip(some, chunk.ids, strict=True)))
        again = {job_id: wait.entry for job_id, wait in by_job.items() if not wait.is_new}
        when = {
            row: again[id].run_when for id, row in journal.open_waits(db, again, "children").items()
        }
        db.update(when, table="moul_step", run_when=when)
        # These children may all have finished before their parent's attempt did.
        transitions.recheck(db, "dependant", again)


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
    total = """(SELECT children FROM moul_step
        WHERE job_id = moul_job.id AND name = wait_step AND kind = 'children')"""
    sql = f"SELECT id, progress, {total} FROM @by_id(moul_job) WHERE id @in_list"
    found = db.rows(sql, list(parents))
    last = {job_id: serialization.loads(stored or "null") or {} for job_id, stored, _ in found}
    afresh = [id for id in last if id in recount or last[id].get("step") != parents[id].wait_step]
    counts = _count_open(db, afresh)
    reports = {}
    for job_id, _, children in found:
        parent = parents[job_id]
        unsettled = _UNSETTLED[parent.run_when or "completed"]
        if job_id in counts:
            done = children - sum(counts[job_id][outcome] for outcome in unsettled)
        else:
            done = last[job_id]["done"] - sum(changes[job_id][outcome] for outcome in unsettled)
        reports[job_id] = _progress(done, children, parent.wait_step)
    db.update(reports, progress=reports)


def _count_open(db: Database, parents: list[str]) -> dict[str, Counter[str]]:
    """How many children of each parent have each outcome that is open."""
    counts = {parent: Counter[str]() for parent in parents}
    sql = f"SELECT job_id, outcome, COUNT(*) FROM {_OF_PARENTS} GROUP BY job_id, outcome"
    for parent, outcome, count in db.rows(sql, parents, _OPEN) if parents else ():
        counts[parent][outcome] = count
    return counts


def _progress(done: int, total: int | None, step: str | None) -> str:
    """Watchers see the message, so it is not the step's name, which may hold an argument."""
    return serialization.dumps({"done": done, "total": total, "message": "", "step": step})


def answer(db: Database, waits: dict[str, Entry]) -> None:
    """Answer those of these locked parents' open waits whose children have settled."""
    has_open = f"""(SELECT 1 FROM moul_dependency @index(moul_upstream_of)
        WHERE moul_dependency.job_id = moul_step.job_id AND outcome IN {tuple(_OPEN)} LIMIT 1)"""
    source = "moul_step WHERE job_id @in_list AND kind = 'children' AND finished_at IS NULL"
    found = sorted(db.many_rows(f"id, job_id, {has_open}", source, list(waits)))
    rows = {parent: row for row, parent, _ in found}
    unsettled = {parent for _, parent, is_open in found if is_open}
    unsettled -= _close_failed(db, [id for id in unsettled if waits[id].run_when == "finished"])
    settled = {parent: wait for parent, wait in waits.items() if parent not in unsettled}

    for wait in settled.values():
        wait.finished_at = transitions.now()
        wait.value = str(wait.children)
    # An only child's result is put in the journal, so that replaying `run` takes no query.
    if only := {parent: wait.name for parent, wait in settled.items() if wait.children == 1}:
        sql = f"SELECT {_ENDING} FROM {_OF_WAITS} AND place = 0"
        for parent, step, *columns in db.rows(sql, list(only), list(set(only.values()))):
            if step == only[parent]:
                child = Ending.of(*columns)
                settled[parent].error = child.error
                settled[parent].value = (
                    serialization.dumps(child.id) if child.error else child.result or "null"
                )
    answers = {rows[id]: {"value": wait.value, "error": wait.error} for id, wait in settled.items()}
    journal.answer(db, answers)


def _close_failed(db: Database, parents: list[str]) -> set[str]:
    """Of these parents, settle on those that have only dead children left, and return them."""
    if not parents:
        return set()
    failed = db.many_rows("id", _OF_PARENTS, parents, _FAILED)
    locked = set(db.lock_ids("moul_dependency", [row for (row,) in failed]))
    columns = f"id, job_id, outcome, {_OF_CHILD.format('state')}"
    rows = db.many_rows(columns, _OF_PARENTS, parents, _OPEN)
    unsettled = {
        parent
        for row, parent, outcome, state in rows
        # A child may have been retried since a node last copied its outcome.
        if row not in locked or not (outcome == "deleted" or outcome == state == "discarded")
    }
    closed = [row for row, parent, *_ in rows if parent not in unsettled]
    _copy_endings(db, closed)
    db.update(closed, table="moul_dependency", outcome="closed")
    return set(parents) - unsettled


# Cancelling and retrying


def descendants(
    db: Database, parents: list[str], *, shared: bool, steps: list[str] | None = None
) -> Iterator[list[Row]]:
    """Lock, a chunk at a time, the jobs' children that have not completed, at any depth.

    A unique child is *shared* if it also does the work of an enqueue from outside these jobs and
    their descendants. The parents must be locked, which keeps them from enqueueing more. `steps`
    narrows the parents' own children to those of some waits. A job that the caller removes from a
    chunk is not followed any further.
    """
    unvisited = deque([parents] if parents else [])
    seen = set(parents)
    enqueues = Counter[str]()  # Of each child, by the jobs visited so far.
    while unvisited:
        found = _not_completed(db, unvisited.popleft(), steps)
        steps = None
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


def unfinished_descendants(db: Database, parent: str) -> list[str]:
    """Those that may still do something. One that is waiting will outlast its children."""
    unfinished = []
    seen = {parent}
    unvisited = [parent]
    sql = "SELECT id, state FROM @by_id(moul_job) WHERE id @in_list"
    while unvisited:
        found = {id for ids in chunks(unvisited) for id in _not_completed(db, ids)} - seen
        seen |= found
        states = [row for ids in chunks(sorted(found)) for row in db.rows(sql, ids)]
        unfinished += [id for id, state in states if state not in transitions.FINISHED]
        unvisited = [id for id, state in states if state in ("discarded", "executing")]
    return unfinished


def _not_completed(db: Database, parents: list[str], steps: list[str] | None = None) -> list[str]:
    sql = f"SELECT upstream_id, step FROM {_OF_PARENTS} AND step IS NOT NULL"
    rows = db.rows(sql, parents, [*_OPEN, "closed"])
    return [child for child, step in rows if steps is None or step in steps]


def _merges(db: Database, ids: list[str]) -> dict[str, int]:
    """A locking read, since a caller's snapshot may be older than a merge."""
    sql = "SELECT id, COALESCE(merges, 0) FROM @by_id(moul_job) WHERE id @in_list @for_update"
    return dict(db.rows(sql, ids))


def among(db: Database, ids: list[str]) -> set[str]:
    """Those of these jobs that are some job's children."""
    sql = """SELECT upstream_id FROM moul_dependency @index(moul_dependants_of)
        WHERE upstream_id @in_list AND step IS NOT NULL"""
    return set(db.column(sql, ids)) if ids else set()
