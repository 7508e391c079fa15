"""Which events a job has yet to take.

Events do not commit in the order of their times or ids, so a cursor over either would miss some.
A job therefore remembers each event that it took: in its journal, and after a restart in
`moul_taken`. That would grow for ever in a flow that never ends. So such a flow gives *numbers* to
the events that have committed, and replaces its list with a cursor over those. An event that
commits late has no number yet, which puts it beyond every cursor.
"""

import time
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple

from django_moul import serialization
from django_moul.db import Database, chunks, database
from django_moul.fields import UNNUMBERED
from django_moul.flows import retention
from django_moul.flows.journal import Entry
from django_moul.flows.step_writer import StepWriter

PAGE = 100  # A query must step over all the events that this run has taken, so it reads ahead.

_IS_NOT_TAKEN = """(SELECT 1 FROM moul_step @index(moul_events_taken)
        WHERE moul_step.job_id = {job} AND moul_step.event_id = moul_event.id LIMIT 1) IS NULL
    AND (SELECT 1 FROM moul_taken @index(moul_taken_by) WHERE moul_taken.job_id = {job}
        AND moul_taken.topic = moul_event.topic AND moul_taken.event_id = moul_event.id LIMIT 1
    ) IS NULL"""
_OF_TOPIC = "moul_event @index(moul_events_of) WHERE topic = ?"
_IN_ORDER = "ORDER BY number, emitted_at, id"
_UNTAKEN = f"""SELECT emitted_at, id FROM {_OF_TOPIC} AND number > ? AND emitted_at >= ?
    AND {_IS_NOT_TAKEN.format(job="?")} {_IN_ORDER} LIMIT {PAGE}"""
_LOOK = {"job_id": "text", "topic": "text", "through": "bigint"}
_NEXT_FOR_LOOK = f"""(SELECT id FROM moul_event @index(moul_events_of)
    WHERE moul_event.topic = look.topic AND number > look.through
    AND {_IS_NOT_TAKEN.format(job="look.job_id")} {_IN_ORDER} LIMIT 1)"""
_TAKEN_FROM = "moul_taken @index(moul_taken_by) WHERE job_id = ? AND topic = ?"

Page = deque[tuple[datetime, int]]  # The times and ids of events.


class Subscription(NamedTuple):
    """A row of `moul_subscription`."""

    job_id: str
    topic: str
    taken_through: int
    since: datetime
    deadline: datetime | None


class Stored(NamedTuple):
    at: datetime
    id: int
    name: str
    value: str

    @property
    def as_answer(self) -> str:
        event = {"name": self.name, "value": serialization.loads(self.value)}
        return serialization.dumps(event | {"at": self.at.isoformat()})


# The id of the event that would answer a row of `moul_subscription`.
NEXT_EVENT = f"""(SELECT id FROM moul_event @index(moul_events_of)
        WHERE moul_event.topic = moul_subscription.topic AND number > taken_through
        AND emitted_at >= since AND emitted_at <= COALESCE(moul_subscription.deadline, emitted_at)
        AND {_IS_NOT_TAKEN.format(job="moul_subscription.job_id")} {_IN_ORDER} LIMIT 1)"""


def read(db: Database, ids: Collection[int]) -> dict[int, Stored]:
    sql = "SELECT emitted_at, id, name, COALESCE(value, 'null') FROM moul_event WHERE id @in_list"
    rows = db.rows(sql, list(ids)) if ids else []
    return {event_id: Stored(db.moment(at), event_id, *rest) for at, event_id, *rest in rows}


def _next_events(db: Database, looks: list[tuple[str, dict[str, int]]]) -> list[dict[str, Stored]]:
    """Each job comes with its cursors by topic. It gets the next event of each that has one."""
    rows = [(job_id, *cursor) for job_id, cursors in looks for cursor in cursors.items()]
    given, params = db.as_table(_LOOK, rows)
    with db.reading():
        columns = f"look.job_id, look.topic, {_NEXT_FOR_LOOK}"
        found = db.many_rows(columns, f"{given} AS look", *params)
        events = read(db, {event_id for *_, event_id in found if event_id})
    by_job = defaultdict[str, dict[str, Stored]](dict)
    for job_id, topic, event_id in found:
        if event_id in events:
            by_job[job_id][topic] = events[event_id]
    return [by_job[job_id] for job_id, _ in looks]


def _read_page(db: Database, topic: str, cursor: int, since: datetime, job_id: str) -> Page:
    rows = db.rows(_UNTAKEN, topic, cursor, since, job_id, job_id)
    return deque((db.moment(at), event_id) for at, event_id in rows)


def _read_pages(db: Database, wanted: list[tuple[str, int, datetime, str]]) -> list[Page]:
    with db.reading():
        return [_read_page(db, *each) for each in wanted]


class Inbox:
    """One attempt's look at its job's events, on the handler's thread."""

    def __init__(self, job_id: str, has_restarted: bool, writer: StepWriter | None) -> None:
        self._job_id = job_id
        self._has_restarted = has_restarted
        self._writer = writer
        self._cursors: dict[str, int] = {}
        self._pages: dict[str, Page] = {}
        self._read: dict[int, Stored] = {}

    def subscribe(self, topics: Sequence[str], wait: Entry) -> list[Subscription]:
        """Also reads each topic's next events, for `take`."""
        seen = self._look_first([topic for topic in topics if topic not in self._cursors])
        for topic in topics:
            if not (topic in seen or self._pages.get(topic)):
                self._read_page(topic, retention.EPOCH)
        return [self._subscription(topic, wait) for topic in topics]

    def take(self, topics: Sequence[str], wait: Entry) -> Stored | None:
        """The oldest event of these topics that was emitted by the wait's deadline."""
        while pages := [page for topic in topics if (page := self._pages[topic])]:
            page = min(pages, key=lambda page: page[0])
            at, event_id = page[0]
            if wait.deadline and at > wait.deadline:
                return None
            page.popleft()
            event = self._read.pop(event_id, None) or read(database(), [event_id]).get(event_id)
            if event:  # It may have been pruned since its page was read.
                return event
        return None

    def _look_first(self, topics: list[str]) -> list[str]:
        """Most attempts need one event at most, so the first look is shared with other jobs'.

        Returns the topics whose pages it has read, which is none if the writer declines.
        """
        cursors = dict.fromkeys(topics, 0)
        if self._has_restarted:
            cursors = {topic: _cursor(database(), self._job_id, topic) for topic in topics}
        self._cursors |= cursors
        if not (topics and self._writer):
            return []
        events = self._writer.share(_next_events, (self._job_id, cursors))
        if events is None:
            return []
        self._pages |= {topic: deque() for topic in topics}
        for topic, event in events.items():
            self._pages[topic].append((event.at, event.id))
            self._read[event.id] = event
        return topics

    def _subscription(self, topic: str, wait: Entry) -> Subscription:
        assert wait.started_at
        page = self._pages[topic]
        since = retention.usual_oldest(wait.started_at)
        if page and page[0][0] < since:
            since = retention.oldest_to_take(database(), wait.started_at, page[0][0])
            self._read_page(topic, since)
        return Subscription(self._job_id, topic, self._cursors[topic], since, wait.deadline)

    def _read_page(self, topic: str, since: datetime) -> None:
        """The writer is asked first: a handler's connection might sort all the topic's events."""
        wanted = (topic, self._cursors[topic], since, self._job_id)
        page = self._writer.share(_read_pages, wanted) if self._writer else None
        self._pages[topic] = _read_page(database(), *wanted) if page is None else page


# Across restarts


def carry_over(db: Database, ids: list[str]) -> None:
    """Remember the events in these locked jobs' journals, which are about to be emptied."""
    topic = "(SELECT topic FROM moul_event WHERE moul_event.id = event_id)"
    source = "moul_step @index(moul_events_taken) WHERE job_id @in_list AND event_id IS NOT NULL"
    if rows := [row for row in db.many_rows(f"job_id, {topic}, event_id", source, ids) if row[1]]:
        db.insert("moul_taken", ("job_id", "topic", "event_id"), rows)


def _cursor(db: Database, job_id: str, topic: str) -> int:
    """The number up to which earlier runs took every event, having moved it as far as it goes."""
    rows = db.rows(f"SELECT id, event_id, through FROM {_TAKEN_FROM}", job_id, topic)
    cursor = max((through for *_, through in rows if through), default=0)
    taken = {event_id: row for row, event_id, _ in rows if event_id}
    if not taken:
        return cursor
    with db.transaction():
        _number(db, topic)
        sql = (
            f"SELECT id, number FROM {_OF_TOPIC} AND number > ? AND number < ? {_IN_ORDER} LIMIT ?"
        )
        needless = []
        for event_id, number in db.rows(sql, topic, cursor, UNNUMBERED, len(taken)):
            if event_id not in taken:
                break
            cursor = number
            needless.append(taken[event_id])
        if needless:
            for some in chunks(needless + [row for row, _, through in rows if through]):
                db.delete("moul_taken", some)
            db.insert("moul_taken", ("job_id", "topic", "through"), [(job_id, topic, cursor)])
    return cursor


def _number(db: Database, topic: str) -> None:
    """Number all of a topic's events that have committed.

    Two jobs that do this at once both lock the events that the first saw. So one waits for the
    other's commit, and no event ever gets a number below one that a cursor has passed.
    """
    seen = db.column(f"SELECT id FROM {_OF_TOPIC} AND number = ? {_IN_ORDER}", topic, UNNUMBERED)
    sql = "SELECT id, number FROM @by_id(moul_event) WHERE id @in_list ORDER BY id @for_update"
    locked = {key: number for ids in chunks(sorted(seen)) for key, number in db.rows(sql, ids)}
    fresh = [event_id for event_id in seen if locked.get(event_id) == UNNUMBERED]
    if fresh:
        sql = f"SELECT number FROM {_OF_TOPIC} AND number < ? ORDER BY number DESC LIMIT 1"
        # The clock keeps numbers rising even after the events that had the highest are pruned.
        last = max([time.time_ns(), *db.column(sql, topic, UNNUMBERED)])
        numbers = {event_id: number for number, event_id in enumerate(fresh, last + 1)}
        db.update(numbers, table="moul_event", number=numbers)
