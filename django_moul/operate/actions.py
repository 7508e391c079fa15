"""Retry, cancel and delete: the one implementation behind Python, REST, the admin and the CLI."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Literal

from django.db import OperationalError
from django.db.models import QuerySet

from django_moul.core import transitions
from django_moul.core.transitions import Change, Row
from django_moul.db import CHUNK, Database, chunks, database
from django_moul.exceptions import InvalidJob, JobCancelled, JobExecuting
from django_moul.flows import children, runs, undo, waits
from django_moul.models import Job, Progress
from django_moul.operate import references
from django_moul.rules import after, unique

WINDOW = 50 * CHUNK  # Ids read at a time: each read may have to sort all that match.

_UNDONE = (
    "An undo of {} has started. It can be retried only when all of its undos have ended, and only "
    "with from_step at its first entry."
)

Action = Callable[[Database, list[Row]], int]
Verb = Literal["retry", "cancel", "delete"]


class Retried(int):
    """How many jobs were retried. `cancelled` counts those left out as someone cancelled them."""

    cancelled = 0


def retry_all(jobs: QuerySet[Job], include_cancelled: bool, progress: Progress | None) -> Retried:
    left_out = 0

    def retry_discarded(db: Database, rows: list[Row]) -> int:
        nonlocal left_out
        dead = [row for row in rows if row.state == "discarded"]
        wanted = [row for row in dead if include_cancelled or not row.cancelled]
        left_out += len(dead) - len(wanted)
        return _retry(db, wanted)

    retried = Retried(
        _in_chunks(_unsliced(jobs).filter(state="discarded"), retry_discarded, progress)
    )
    retried.cancelled = left_out
    return retried


def rerun_all(
    jobs: QuerySet[Job], from_step: str, include_cancelled: bool, progress: Progress | None
) -> Retried:
    left_out = 0

    def rerun_those_that_can_be(db: Database, rows: list[Row]) -> int:
        nonlocal left_out
        count = 0
        for job_id in [row.id for row in rows]:
            (row,) = transitions.lock(db, [job_id])  # Its parent's rerun may have cancelled it.
            if row.cancelled and not include_cancelled:
                left_out += 1
                continue
            with suppress(InvalidJob):
                count += _rerun(db, [row], from_step)
        return count

    with_step = _unsliced(jobs).filter(steps__name=from_step).distinct()
    retried = Retried(_in_chunks(with_step, rerun_those_that_can_be, progress))
    retried.cancelled = left_out
    return retried


def cancel_all(jobs: QuerySet[Job], progress: Progress | None) -> int:
    return _in_chunks(_unsliced(jobs).exclude(state__in=transitions.FINISHED), _cancel, progress)


def delete_all(jobs: QuerySet[Job], progress: Progress | None) -> int:
    return _in_chunks(_unsliced(jobs).exclude(state="executing"), delete, progress)


def apply_where(verb: Verb, ids: list[str], is_wanted: Callable[[Row], bool]) -> list[str]:
    """Act on those of a chunk of jobs that are wanted once they are locked, and name them."""
    action = {"retry": _retry, "cancel": _cancel, "delete": delete}[verb]
    wanted: list[Row] = []

    def act(db: Database, rows: list[Row]) -> int:
        wanted[:] = filter(is_wanted, rows)
        if verb == "retry":
            wanted[:] = _call_off_undos(db, wanted)
        return action(db, wanted)

    _apply(act, ids)
    return [row.id for row in wanted]


def is_backing_off(row: Row) -> bool:
    """Whether a job is waiting to be tried again. One that no node could run is `scheduled`."""
    return row.state == "retryable" or (row.state == "scheduled" and row.cause is not None)


def retry_one(job: Job, from_step: str | None) -> bool:
    def retry_or_refuse(db: Database, rows: list[Row]) -> int:
        if rows and not _call_off_undos(db, rows):
            raise InvalidJob(_UNDONE.format(job.id), "from_step")
        return _retry(db, rows)

    return _on_one(
        job, retry_or_refuse if from_step is None else partial(_rerun, from_step=from_step)
    )


def cancel_one(job: Job) -> bool:
    return _on_one(job, _cancel)


def delete_one(job: Job) -> int:
    def delete_or_refuse(db: Database, rows: list[Row]) -> int:
        if rows and rows[0].state == "executing":
            raise JobExecuting(f"{job.id} is executing; cancel it first.")
        return delete(db, rows)

    return _apply(delete_or_refuse, [job.id])


def _retry(db: Database, rows: list[Row]) -> int:
    now = transitions.now()
    not_due = [row for row in rows if row.state in ("scheduled", "retryable")]
    waits.end_sleeps(db, not_due, now)
    due: Change = {"state": "available", "scheduled_at": now}
    transitions.move(db, [(row, due) for row in not_due])
    flows = [row for row in rows if row.state == "waiting" and row.waits_for]
    transitions.move(db, [(row, due | {"run_when": None}) for row in flows])
    dead = _call_off_undos(db, [row for row in rows if row.state == "discarded"])
    _revive_children(db, dead, now)
    _revive(db, dead, now)
    return len(not_due) + len(flows) + len(dead)


def _call_off_undos(db: Database, rows: list[Row]) -> list[Row]:
    """Returns the jobs that may go on, which are those that nothing has begun to undo."""
    undoing = undo.Undoing(db, rows)
    if unstarted := undoing.call_off():
        delete(db, unstarted)
    return [row for row in rows if row.id not in undoing.begun]


def _rerun(db: Database, rows: list[Row], from_step: str) -> int:
    """Run one job again, having forgotten an entry of its journal and all later ones."""
    if not rows:
        return 0
    (row,) = rows
    tail = runs.Tail(db, row.id, from_step)
    _check_can_rerun(db, row, tail)
    _call_off_undos(db, rows)
    if row.state == "completed":
        undo.settle(db, rows)
        children.keep_endings(db, rows)
    now = transitions.now()
    for descendants in children.descendants(db, [row.id], shared=False, steps=tail.waits):
        _cancel_alone(db, descendants, now)
    tail.forget()
    ended = [
        "completed_at",
        "discarded_at",
        "cancelled_at",
        "result",
        "error",
        "cause",
        "raised_in",
    ]
    transitions.move(db, [(row, runs.new_run(row.id, now) | dict.fromkeys(ended))])
    return 1


def _check_can_rerun(db: Database, row: Row, tail: runs.Tail) -> None:
    undoing = undo.Undoing(db, [row])
    if row.state == "executing":
        why = f"{row.id} is executing; cancel it first."
    elif not tail:
        why = f"{row.id} has no step or wait named {tail.from_step!r:.200}."
    elif row.state == "completed" and row.has_secrets:
        why = f"{row.id} cannot run again, since its secret arguments were erased as it completed."
    elif undoing.begun and (undoing.unfinished or not tail.is_whole):
        why = _UNDONE.format(row.id)
    else:
        return
    raise InvalidJob(why, "from_step")


def _revive(db: Database, rows: list[Row], now: datetime) -> None:
    afresh: Change = {"attempt": 0}
    # Without a cause it no longer counts as failing, until it fails again. Its errors stay.
    afresh |= dict.fromkeys(["discarded_at", "cancelled_at", "expires_at", "cause", "raised_in"])
    # A child's delay is part of its parent's flow, which undoing a cancel must not hurry.
    early = [row.id for row in rows if row.cancelled and row.due > now.timestamp()]
    not_due = children.among(db, early)
    moves = []
    for row in rows:
        due: Change = {"state": "available", "scheduled_at": now}
        if row.id in not_due:
            due = {"state": "scheduled"}
        if row.run_when:  # It never got past its upstream jobs, so it goes back to waiting.
            due["state"] = "waiting"
        moves.append((row, afresh | due))
    transitions.move(db, moves)
    transitions.recheck(db, "dependant", [row.id for row in rows if row.run_when])


def _revive_children(db: Database, parents: list[Row], now: datetime) -> None:
    """Undo what cancelling these jobs did to their children, which have the same `cancelled_at`."""
    cancelled = [row.id for row in parents if row.cancelled]
    by_time = defaultdict(list)
    for job_id, at in Job.objects.filter(pk__in=cancelled).values_list("id", "cancelled_at"):
        by_time[at].append(job_id)
    for at, ids in by_time.items():
        for rows in children.descendants(db, ids, shared=True):
            same = Job.objects.filter(pk__in=[row.id for row in rows], cancelled_at=at)
            wanted = set(same.values_list("id", flat=True))
            chosen = [row for row in rows if row.id in wanted]
            undone = {row.id for row in chosen} - {row.id for row in _call_off_undos(db, chosen)}
            # `descendants` does not follow a job that is removed from its list.
            rows[:] = [row for row in rows if row.id not in undone]
            revived = [row for row in chosen if row.id not in undone]
            _revive(db, [row for row in revived if row.state == "discarded"], now)
            # One whose handler has yet to stop will run again, as it would after a shutdown.
            db.update([row.id for row in revived if row.state == "executing"], cancelled_at=None)


def _cancel(db: Database, rows: list[Row]) -> int:
    now = transitions.now()
    unfinished = [row for row in rows if row.state not in transitions.FINISHED]
    _cancel_alone(db, unfinished, now)
    parents = [row.id for row in unfinished if not row.cancelled]
    for descendants in children.descendants(db, parents, shared=False):
        _cancel_alone(db, descendants, now)
    db.wake()
    return len(unfinished)


def _cancel_alone(db: Database, rows: list[Row], now: datetime) -> None:
    discarded = transitions.discard(JobCancelled("Cancelled."), now)
    # A running job is only marked. Being watched keeps its outcome off the path that ignores marks.
    moves = [
        (row, {"cancelled_at": now} | ({"watched": True} if row.claim is not None else discarded))
        for row in rows
        if row.state not in transitions.FINISHED and not row.cancelled
    ]
    transitions.move(db, moves)
    unique.close(db, [row.id for row, _ in moves])


def delete(db: Database, rows: list[Row]) -> int:
    rows = [row for row in rows if row.state != "executing"]
    detach(db, rows)
    # Django's own delete, so that the project's foreign keys to jobs are honoured.
    QuerySet.delete(Job.objects.filter(pk__in=[row.id for row in rows]).only("id"))
    return len(rows)


def detach(db: Database, rows: list[Row]) -> None:
    """Tell what waits on these locked jobs that they are going, and delete the rows they own."""
    undo.settle(db, rows)  # A node may not have got to that yet.
    children.keep_endings(db, rows)
    after.note_deleted(db, rows)
    transitions.recheck(
        db, "gate", {row.gate for row in rows if row.gate and row.state != "completed"}
    )
    references.delete_own_rows(db, [row.id for row in rows])


def _on_one(job: Job, action: Action) -> bool:
    changed = _apply(action, [job.id])
    with suppress(Job.DoesNotExist):  # Someone has deleted it, before the action or since.
        job.refresh_from_db()
    return bool(changed)


def _apply(action: Action, ids: list[str], tries: int = 3) -> int:
    db = database()
    db.yield_write_lock()
    try:
        with db.transaction():
            return action(db, transitions.lock(db, ids))
    except OperationalError as error:  # A node locks the jobs that it settles in its own order.
        if "deadlock" not in str(error).lower() or db.connection.in_atomic_block or tries == 1:
            raise
    return _apply(action, ids, tries - 1)


def _in_chunks(jobs: QuerySet[Job], action: Action, progress: Progress | None) -> int:
    total = 0
    for count in map(partial(_apply, action), chunks(_ids(jobs))):
        total += count
        if progress:
            progress(count)
    return total


def _unsliced(jobs: QuerySet[Job]) -> QuerySet[Job]:
    if not jobs.query.is_sliced:
        return jobs
    return Job.objects.filter(pk__in=list(jobs.values_list("id", flat=True)))


def _ids(jobs: QuerySet[Job]) -> Iterator[str]:
    """Each matching job once, even if acting on it makes it match again."""
    ids = jobs.order_by("id").values_list("id", flat=True)
    window = list(ids[:WINDOW])
    while window:
        yield from window
        window = list(ids.filter(id__gt=window[-1])[:WINDOW]) if len(window) == WINDOW else []
