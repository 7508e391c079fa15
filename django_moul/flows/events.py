"""Events, and the jobs that wait for them.

A wait takes the oldest kept event of its names that its job has not yet taken; see `inbox.py`.

No wake-up is missed, whichever commits last. An event commits with a recheck of its topic, and a
job's subscriptions commit with a recheck of the job. Nodes act on a recheck after it has committed,
so the later of the two sees both the event and the subscription. Two nodes may act at once, so each
locks a job before it looks for that job's answer.
"""

import hashlib
from collections.abc import Collection
from typing import Any, Self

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
        for job_id, row in journal.open_waits(db, again, "event").items():
            entry = again[job_id]
            db.update([row], table="moul_step", scope=entry.scope, event_names=entry.event_names)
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
    columns = f"job_id, deadline, {inbox.NEXT_EVENT}"
    found = db.many_rows(columns, _OF_JOBS, list(waiting)) if waiting else []
    events = inbox.read(db, {event_id for *_, event_id in found if event_id})

    timed_out = [job_id for job_id, deadline, _ in found if deadline and db.moment(deadline) <= now]
    answers: dict[str, dict[str, Any]] = {job_id: {} for job_id in timed_out}
    offers = [(events[event_id], job_id) for job_id, _, event_id in found if event_id in events]
    for event, job_id in sorted(offers, reverse=True):  # The oldest is written last.
        answers[job_id] = {"value": event.as_answer, "event_id": event.id}

    open_waits = journal.open_waits(db, answers, "event")
    journal.answer(db, {row: answers[job_id] for job_id, row in open_waits.items()})
    woken = {"state": "available", "scheduled_at": now}
    transitions.move(db, [(waiting[job_id], woken) for job_id in answers])
    # A job that was cancelled or woken in its wait subscribes again if it comes back to it.
    unsubscribe(db, [row.id for row in rows if row.id in answers or row.id not in waiting])


def unsubscribe(db: Database, ids: Collection[str]) -> None:
    """Only the holder of a job's lock changes its subscriptions, so this never has to wait."""
    found = db.many_rows("id, job_id, deadline", _OF_JOBS, list(ids)) if ids else []
    if found:
        db.delete("moul_subscription", [subscription for subscription, *_ in found])
    if deadlines := {job_id: db.moment(at) for _, job_id, at in found if at}:
        which = "kind = 'waiter' AND due_at @in_list AND subject @in_list"
        times = [db.adapt(at) for at in set(deadlines.values())]
        db.take("moul_recheck", "kind", which, times, list(deadlines))
