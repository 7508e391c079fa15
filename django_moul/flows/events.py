"""Events, and the jobs that wait for them.

A wait takes the oldest kept event of its names that its job has not yet taken; see `inbox.py`.

No wake-up is missed, whichever commits last. An event commits with a recheck of its topic, and a
job's subscriptions commit with a recheck of the job. Nodes act on a recheck after it has committed,
so the later of the two sees both the event and the subscription. Two nodes may act at once, so each
locks a job before it looks for that job's answer.
"""

import hashlib
from collections.abc import Collection
from typing import Any, NamedTuple, Self

from django.db import IntegrityError, transaction

from django_moul import models, serialization
from django_moul.core import transitions
from django_moul.core.due import Subjects
from django_moul.core.rules import Workers
from django_moul.core.transitions import Row
from django_moul.db import CHUNK, Database, notify
from django_moul.flows import inbox, journal
from django_moul.flows.inbox import Subscription
from django_moul.flows.waits import Wait

_OF_JOBS = "moul_subscription @index(moul_subscriptions_of) WHERE job_id @in_list"
_TO_TOPICS = "moul_subscription @index(moul_subscribers_to) WHERE topic @in_list"
_OPEN_WAIT = """(SELECT id FROM moul_step WHERE moul_step.job_id = moul_subscription.job_id
    AND kind = 'event' AND finished_at IS NULL ORDER BY position DESC LIMIT 1)"""


class _Found(NamedTuple):
    """A subscription, with the event and the row of the journal that an answer would join."""

    id: int
    job_id: str
    deadline: Any  # As the driver gives it.
    event_id: int | None = None
    wait_id: int | None = None


def digest(scope: str, text: str) -> str:
    """A name or an id within its scope, at a length that suits an index."""
    return hashlib.sha256(serialization.dumps([scope, text]).encode()).hexdigest()[:32]


# Emitting


def emit(db: Database, scope: str, name: str, value: str, given_id: str | None) -> bool:
    """Store an event in the caller's transaction. False if one with that name and id is stored."""
    topic = digest(scope, name)
    columns = ("topic", "scope", "name", "unique_key", "emitted_at", "value")
    unique_key = None if given_id is None else digest(scope, given_id)
    with db.transaction():
        row = (topic, scope, name, unique_key, db.adapt(transitions.now()), value)
        if unique_key is None:
            db.insert("moul_event", columns, [row])
        else:
            try:
                with transaction.atomic(db.connection.alias):
                    db.insert("moul_event", columns, [row])
            except IntegrityError:
                return False
        db.wake(notify.RECHECK)
        transitions.recheck(db, "topic", [topic])
    return True


def is_stored(scope: str, name: str, given_id: str) -> bool:
    same = models.Event.objects.filter(
        topic=digest(scope, name), unique_key=digest(scope, given_id)
    )
    return same.exists()


def has_event_for(db: Database, job_id: str) -> bool:
    """Whether a waiting job's answer is stored, and only has to be noticed by a node."""
    return bool(db.many_rows("id", f"{_OF_JOBS} AND {inbox.NEXT_EVENT} IS NOT NULL", [job_id]))


# Putting aside and waking, on a node's own thread


class EventWait(Wait):
    kind = "event"
    subscriptions: list[Subscription]

    @classmethod
    def record(cls, db: Database, by_job: dict[str, Self]) -> None:
        super().record(db, by_job)
        again = {job_id: wait.entry for job_id, wait in by_job.items() if not wait.is_new}
        unsubscribe(db, again)
        # New code may wait for other names, and the admin offers to emit those that are stored.
        stored = {row: again[id] for id, row in journal.open_waits(db, again, "event").items()}
        scopes = {row: entry.scope for row, entry in stored.items()}
        names = {row: entry.event_names for row, entry in stored.items()}
        db.update(stored, table="moul_step", scope=scopes, event_names=names)
        subscriptions = [each for wait in by_job.values() for each in wait.subscriptions]
        rows = [[db.adapt(value) for value in each] for each in subscriptions]
        db.insert("moul_subscription", Subscription._fields, rows)
        times = [(id, at) for id, wait in by_job.items() for at in {None, wait.entry.deadline}]
        transitions.store_rechecks(db, [("waiter", job_id, at) for job_id, at in times])


def recheck(db: Database, subjects: Subjects, workers: Workers) -> None:
    """Answer the waits that have an event, or have reached their deadline."""
    topics, waiters = subjects["topic"], subjects["waiter"]
    has_event = f"{inbox.NEXT_EVENT} IS NOT NULL"
    ready: list[Any] = []
    if topics:
        ready += db.many_rows(
            "job_id", f"{_TO_TOPICS} AND {has_event} LIMIT ?", list(topics), CHUNK
        )
    has_more = len(ready) == CHUNK
    if waiters:
        source = f"{_OF_JOBS} AND (deadline <= ? OR {has_event})"
        ready += db.many_rows("job_id", source, list(waiters), transitions.now())
    if not ready:
        return
    rows, _ = transitions.lock_or_come_back(db, "waiter", {job_id for (job_id,) in ready})
    _answer(db, rows)
    if has_more:
        come_back = transitions.recheck if rows else transitions.recheck_soon
        come_back(db, "topic", topics)


def _answer(db: Database, rows: list[Row]) -> None:
    """Another node may have answered these jobs before we locked them, so we look afresh."""
    waiting = {row.id: row for row in rows if (row.state, row.waits_for) == ("waiting", "event")}
    # The time is read before the events, so that one committed by the deadline is seen.
    now = transitions.now()
    columns = f"id, job_id, deadline, {inbox.NEXT_EVENT}, {_OPEN_WAIT}"
    found = _find(db, columns, [row.id for row in rows])
    live = [each for each in found if each.job_id in waiting]
    events = inbox.read(db, {each.event_id for each in live if each.event_id})

    timed_out = [each for each in live if each.deadline and db.moment(each.deadline) <= now]
    answers: dict[str, dict[str, Any]] = {each.job_id: {} for each in timed_out}
    offers = [(events[each.event_id], each.job_id) for each in live if each.event_id in events]
    for event, job_id in sorted(offers, reverse=True):  # The oldest is written last.
        answers[job_id] = {"value": event.as_answer, "event_id": event.id}

    answered = [each for each in live if each.job_id in answers]
    journal.answer(db, {each.wait_id: answers[each.job_id] for each in answered if each.wait_id})
    woken = {"state": "available", "scheduled_at": now}
    transitions.move(db, [(waiting[job_id], woken) for job_id in answers])
    # A job that was cancelled or woken in its wait subscribes again if it comes back to it.
    _delete(db, answered + [each for each in found if each.job_id not in waiting])


def unsubscribe(db: Database, ids: Collection[str]) -> None:
    """Only the holder of a job's lock changes its subscriptions, so this never has to wait."""
    _delete(db, _find(db, "id, job_id, deadline", list(ids)))


def _find(db: Database, columns: str, ids: list[str]) -> list[_Found]:
    return [_Found(*row) for row in db.many_rows(columns, _OF_JOBS, ids)] if ids else []


def _delete(db: Database, found: list[_Found]) -> None:
    if found:
        db.delete("moul_subscription", [each.id for each in found])
    if deadlines := {each.job_id: db.moment(each.deadline) for each in found if each.deadline}:
        which = "kind = 'waiter' AND due_at @in_list AND subject @in_list"
        times = [db.adapt(at) for at in set(deadlines.values())]
        db.take("moul_recheck", "kind", which, times, list(deadlines))
