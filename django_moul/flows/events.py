"""Events, and the jobs that wait for them.

A wait takes the oldest kept event of its names that its job has not yet taken. The job remembers
each event that it took, and not just the latest, because events do not commit in order.

No wake-up is missed, whichever commits last. An event commits with a recheck of its topic, and a
job's subscriptions commit with a recheck of the job. Nodes act on a recheck after it has committed,
so the later of the two sees both the event and the subscription.
"""

import hashlib
from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Self

from django.db import IntegrityError, transaction

from django_moul import conf, models, serialization
from django_moul.core import transitions
from django_moul.core.due import Subjects
from django_moul.core.outcomes import Claim, Suspension
from django_moul.core.rules import Workers
from django_moul.core.transitions import Change, Row
from django_moul.db import CHUNK, Database, notify
from django_moul.flows import waits
from django_moul.flows.waits import Answer, Reached

_EPOCH = datetime.fromtimestamp(0, UTC)

_NOT_TAKEN = """(SELECT 1 FROM moul_wait @index(moul_events_taken)
    WHERE moul_wait.job_id = {} AND event_id = moul_event.id LIMIT 1) IS NULL"""
_OLDEST = f"""SELECT emitted_at, id, name, value FROM moul_event @index(moul_events_of)
    WHERE topic = ? AND emitted_at >= ? AND {_NOT_TAKEN.format("?")}
    ORDER BY emitted_at, id LIMIT 1"""
_HAS_EVENT = f"""(SELECT 1 FROM moul_event @index(moul_events_of)
    WHERE moul_event.topic = moul_subscription.topic AND emitted_at >= since
    AND {_NOT_TAKEN.format("moul_subscription.job_id")} LIMIT 1) = 1"""
_OF_JOBS = "moul_subscription @index(moul_subscriptions_of) WHERE job_id @in_list"
_TO_TOPICS = "moul_subscription @index(moul_subscribers_to) WHERE topic @in_list"


def digest(scope: str, text: str) -> str:
    """A name or an id within its scope, at a length that suits an index."""
    return hashlib.sha256(serialization.dumps([scope, text]).encode()).hexdigest()[:32]


# Emitting


def emit(db: Database, scope: str, name: str, value: str, given_id: str | None) -> bool:
    """Store an event in the caller's transaction. False if one with that id is stored."""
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


def is_stored(scope: str, given_id: str) -> bool:
    return models.Event.objects.filter(unique_key=digest(scope, given_id)).exists()


# Waiting, on the handler's thread or on the one that stores steps


def wait_for(
    db: Database, job: Claim, step: str, scope: str, names: Sequence[str], timeout: float | None
) -> Answer | Suspension:
    """The answer is the event, or null. `timeout` counts only when the wait is first reached."""
    topics = [digest(scope, name) for name in names]
    with db.transaction():
        reached = waits.find(db, job, step, "event")
        # The time is read before the events, so that one committed by the deadline is seen.
        now = transitions.now()
        is_first_time = not reached
        if not reached:
            deadline = None if timeout is None else now + timedelta(seconds=timeout)
            shown = {"scope": scope, "event_names": serialization.dumps(names)}
            reached = waits.begin(db, job, step, "event", Reached(now, deadline), **shown)
        since = max(_EPOCH, reached.started_at - timedelta(seconds=conf.settings().keep_events))

        event = _oldest(db, job, topics, since)
        if event and (not reached.deadline or event[0] <= reached.deadline):
            return _take(db, job, step, *event)
        if reached.deadline and reached.deadline <= now:
            return waits.answer(db, job, step, serialization.dumps(None))
        if not is_first_time:
            # New code may wait for other names, and the admin offers to emit those stored here.
            stored = models.Wait.objects.filter(job_id=job.id, name=step)
            stored.update(scope=scope, event_names=list(names))
        return EventWait(step, reached.deadline, topics, since)


def _oldest(db: Database, job: Claim, topics: list[str], since: datetime) -> tuple[Any, ...] | None:
    """The time, id, name and value of the oldest event that the job has not taken."""
    # One topic at a time, since the index gives each in order and a list would need a sort.
    found = [row for topic in topics for row in db.rows(_OLDEST, topic, since, job.id)]
    return min(((db.moment(at), *rest) for at, *rest in found), default=None)


def _take(
    db: Database, job: Claim, step: str, at: datetime, event_id: int, name: str, value: str | None
) -> Answer:
    sql = "UPDATE moul_wait SET event_id = ? WHERE job_id = ? AND name = ?"
    db.execute(sql, event_id, job.id, step)
    event = {"name": name, "value": serialization.loads(value or "null"), "at": at.isoformat()}
    return waits.answer(db, job, step, serialization.dumps(event))


# Putting aside and waking, on a node's own thread


class EventWait(Suspension):
    deadline: datetime | None
    topics: list[str]
    since: datetime  # Earlier events do not count.

    def put_aside(self, now: datetime) -> Change:
        waiting = {"state": "waiting", "scheduled_at": now, "run_when": None}
        return waits.waiting_in("event", self.step) | waiting

    @classmethod
    def arrange_wake_ups(cls, db: Database, by_job: dict[str, Self]) -> None:
        _unsubscribe(db, by_job)  # A job that was cancelled while it waited still has some.
        rows = [
            (job_id, topic, db.adapt(wait.since), db.adapt(wait.deadline))
            for job_id, wait in by_job.items()
            for topic in wait.topics
        ]
        db.insert("moul_subscription", ("job_id", "topic", "since", "deadline"), rows)
        transitions.recheck(db, "waiter", by_job)
        for job_id, wait in by_job.items():
            if wait.deadline:
                transitions.recheck(db, "waiter", [job_id], wait.deadline)


def recheck(db: Database, subjects: Subjects, workers: Workers) -> None:
    if subjects["topic"]:
        _deliver(db, subjects["topic"])
    if subjects["waiter"]:
        _check_waiters(db, subjects["waiter"])


def _deliver(db: Database, topics: set[str]) -> None:
    """Wake a chunk of the jobs for which these topics have an event."""
    source = f"{_TO_TOPICS} AND {_HAS_EVENT} LIMIT ?"
    found = db.many_rows("job_id", source, list(topics), CHUNK)
    locked = _wake(db, {job_id for (job_id,) in found})
    if len(found) == CHUNK:
        come_back = transitions.recheck if locked else transitions.recheck_soon
        come_back(db, "topic", topics)


def _check_waiters(db: Database, ids: set[str]) -> None:
    """Wake those of these jobs that have an event or have reached their deadline."""
    source = f"{_OF_JOBS} AND (deadline <= ? OR {_HAS_EVENT})"
    found = db.many_rows("job_id", source, list(ids), transitions.now())
    _wake(db, {job_id for (job_id,) in found})


def _wake(db: Database, ids: set[str]) -> list[Row]:
    """Returns the jobs that could be locked. The others get a recheck of their own."""
    if not ids:
        return []
    rows, busy = transitions.lock_or_come_back(db, "waiter", ids)
    _unsubscribe(db, ids - busy)
    now = transitions.now()
    waiting = [row for row in rows if row.state == "waiting" and row.waits_for == "event"]
    transitions.move(db, [(row, {"state": "available", "scheduled_at": now}) for row in waiting])
    return rows


def _unsubscribe(db: Database, ids: Collection[str]) -> None:
    """Only the holder of a job's lock changes its subscriptions, so this never has to wait."""
    found = db.many_rows("id", _OF_JOBS, list(ids))
    if found:
        db.delete("moul_subscription", [subscription for (subscription,) in found])


# Pruning


def prune(db: Database, now: datetime) -> int:
    """Delete a chunk of the events that have been kept long enough, and count them."""
    before = now - timedelta(seconds=conf.settings().keep_events)
    # Ids rise with time, which spares the table an index.
    oldest = db.rows("SELECT id, emitted_at FROM moul_event ORDER BY id LIMIT ?", CHUNK)
    expired = [event_id for event_id, at in oldest if db.moment(at) < before]
    if expired:
        db.yield_write_lock()
        with db.transaction():
            db.delete("moul_event", expired)
    return len(expired)
