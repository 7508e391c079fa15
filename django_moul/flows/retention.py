"""How long events are kept, and can be taken.

A flow cannot take an event while it is in another wait, which may last a year. So by default an
event stays until 30 days after the end of every wait that was under way when it came.
"""

from datetime import UTC, datetime, timedelta

from django_moul import conf
from django_moul.core import transitions
from django_moul.db import CHUNK, Database

EPOCH = datetime.fromtimestamp(0, UTC)
USUAL = timedelta(days=30)

# A sleep ends at its deadline, and any wait ends if its job is discarded.
_OLDEST_WAIT = """SELECT started_at FROM moul_step @index(moul_waits_by_start)
    WHERE started_at < ? AND COALESCE(finished_at, deadline, ?) >= ? AND (
        finished_at IS NOT NULL OR (
            SELECT COALESCE(completed_at, discarded_at, ?) FROM moul_job WHERE moul_job.id = job_id
        ) >= ?
    ) ORDER BY started_at LIMIT 1"""
_OLDEST_PAST_WAIT = (
    "SELECT started_at FROM moul_past_wait WHERE ended_at >= ? ORDER BY started_at LIMIT 1"
)


def usual_oldest(started_at: datetime) -> datetime:
    """Every event from this time on counts for a wait. An older one may count too."""
    limit = conf.settings().keep_events
    return max(EPOCH, started_at - (USUAL if limit is None else timedelta(seconds=limit)))


def oldest_to_take(db: Database, started_at: datetime, oldest_event: datetime | None) -> datetime:
    """From when events count for a wait. Only one of over 30 days ago costs a query."""
    since = usual_oldest(started_at)
    if conf.settings().keep_events is None and oldest_event and oldest_event < since:
        return _start_of_waits_since(db, since)
    return since


def _start_of_waits_since(db: Database, moment: datetime) -> datetime:
    """When the oldest wait began that had not ended by this moment, or else the moment itself."""
    starts = db.column(_OLDEST_WAIT, *[moment] * 5) + db.column(_OLDEST_PAST_WAIT, moment)
    return min([moment, *map(db.moment, starts)])


def carry_over(db: Database, ids: list[str]) -> None:
    """Remember when these jobs were waiting, as their journals are about to forget it."""
    now = transitions.now()
    columns = "MIN(started_at), MAX(COALESCE(finished_at, deadline, ?))"
    source = "moul_step WHERE job_id @in_list AND started_at IS NOT NULL GROUP BY job_id"
    if spans := db.rows(f"SELECT {columns} FROM {source}", now, ids):
        rows = [[db.adapt(min(now, db.moment(at))) for at in span] for span in spans]
        db.insert("moul_past_wait", ("started_at", "ended_at"), rows)


def prune(db: Database, now: datetime) -> int:
    """Delete a chunk of the events that have been kept long enough, and count what went."""
    # Ids rise with time, which spares both tables an index.
    events = db.rows("SELECT id, topic, emitted_at FROM moul_event ORDER BY id LIMIT ?", CHUNK)
    with db.reading():
        before = oldest_to_take(db, now, min((db.moment(at) for *_, at in events), default=None))
    expired = {event_id: topic for event_id, topic, at in events if db.moment(at) < before}
    waits = db.rows("SELECT id, ended_at FROM moul_past_wait ORDER BY id LIMIT ?", CHUNK)
    over = [wait_id for wait_id, ended_at in waits if db.moment(ended_at) < now - USUAL]
    if expired or over:
        db.yield_write_lock()
        with db.transaction():
            if expired:
                db.delete("moul_event", list(expired))
                _forget_taken(db, expired)
            if over:
                db.delete("moul_past_wait", over)
    return len(expired) + len(over)


def _forget_taken(db: Database, topics: dict[int, str]) -> None:
    """Delete what jobs remember of pruned events, and the cursors that no event is behind."""
    sql = """SELECT id FROM moul_taken WHERE topic @in_list AND (event_id @in_list OR (
        through IS NOT NULL AND (SELECT 1 FROM moul_event @index(moul_events_of)
            WHERE moul_event.topic = moul_taken.topic AND number <= through LIMIT 1) IS NULL
    ))"""
    if needless := db.column(sql, list(set(topics.values())), list(topics)):
        db.delete("moul_taken", needless)
