"""What there is to do: queues with work, jobs that have fallen due, and rechecks.

Whatever may free a waiting job commits with a recheck, and so does whatever makes a job wait. A
recheck is acted on only after its commit, so of two such changes the later one's recheck sees both,
and no wake-up is missed. It is deleted in the transaction that acts on it, so no crash loses one.

Nodes take different rechecks at the same time, which may well be about one subject. Acting on them
never waits for a row, so nodes cannot deadlock: a job that is locked gets another recheck.
"""

import logging
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NamedTuple, get_args

from django_moul.core import transitions
from django_moul.core.rules import Workers
from django_moul.db import CHUNK, Database

logger = logging.getLogger("django_moul")

LONGEST_RECHECK_SECONDS = 60  # However slow a rate is, since a deploy may raise it.
# What was planned while a clock ran ahead lies far in the future once the clock is put right. A
# shorter step back than this is waited out, so that the usual small corrections repeat nothing.
CLOCK_TOLERANCE_SECONDS = 120

BACKLOG = 100  # More available jobs than nodes will claim while one transaction lasts.

Subjects = dict[str, set[str]]  # What the due rechecks are about, by their kind.
Recheck = Callable[[Database, Subjects, Workers], None]

_LATER = "moul_job @index(moul_later) WHERE state = '{}'"
_STATES = ("scheduled", "retryable")
_NEVER = float("inf")
# Not MIN, for which PostgreSQL reads every row when its statistics are stale.
_SOONEST = ", ".join(
    f"(SELECT {time} FROM {source} ORDER BY {time} LIMIT 1)"
    for time, source in [
        *(("scheduled_at", _LATER.format(state)) for state in _STATES),
        ("due_at", "moul_recheck"),
    ]
)
# A waiter's recheck is due at its wait's deadline, which may rightly be years away.
_NEAR_KINDS = ", ".join(f"'{kind}'" for kind in get_args(transitions.Kind) if kind != "waiter")
_STRANDED = f"""SELECT id FROM moul_recheck @index(moul_rechecks_by_kind)
    WHERE kind IN ({_NEAR_KINDS}) AND due_at > ? LIMIT ?"""


class NextDue(NamedTuple):
    """When the next job and recheck fall due, in seconds since 1970."""

    job: float = _NEVER
    recheck: float = _NEVER


def queues(db: Database) -> list[str]:
    return db.distinct("queue", "moul_job @index(moul_available) WHERE state = 'available'")


def has_backlog(db: Database, queue: str) -> bool:
    """If so, the nodes that serve the queue will come back to it without being told."""
    sql = """SELECT 1 FROM moul_job @index(moul_available) WHERE state = 'available' AND queue = ?
        ORDER BY priority, lane, scheduled_at, sequence LIMIT 1 OFFSET ?"""
    return bool(db.rows(sql, queue, BACKLOG))


def next_due(db: Database) -> NextDue:
    return poll(db, [])[0]


def poll(db: Database, probes: Sequence[str]) -> tuple[NextDue, list[bool]]:
    """What falls due next, and whether each of these queries finds anything, in one statement."""
    (row,) = db.rows(", ".join([f"SELECT {_SOONEST}", *(f"({probe})" for probe in probes)]))
    scheduled, retryable, recheck = (db.moment(at).timestamp() if at else _NEVER for at in row[:3])
    return NextDue(min(scheduled, retryable), recheck), [bool(found) for found in row[3:]]


def stage(db: Database) -> int:
    """Make a chunk of due jobs available, and count them. Locked ones have to wait."""
    count = 0
    for state in _STATES:
        rows = db.lock_due(state, transitions.now())
        db.update([job_id for job_id, _ in rows], state="available", waits_for=None)
        db.wake_all({queue for _, queue in rows})
        count += len(rows)
    return count


def take_rechecks(db: Database) -> Sequence[tuple[str, str]]:
    """Delete a chunk of the due rechecks that no other node has, for their kinds and subjects."""
    which = "due_at <= ? ORDER BY due_at LIMIT ?"
    return db.take("moul_recheck", "kind, subject", which, transitions.now(), CHUNK)


def bring_back_rechecks(db: Database) -> None:
    """Make due the rechecks that lie further ahead than any is ever put off."""
    now = transitions.now()
    too_far = now + timedelta(seconds=LONGEST_RECHECK_SECONDS + CLOCK_TOLERANCE_SECONDS)
    with db.reading():
        ids = db.column(_STRANDED, too_far, CHUNK)
    if ids:
        logger.warning("The clock has gone back, so jobs that are held are looked at again now.")
        with db.transaction():
            db.update(db.lock_ids("moul_recheck", ids), table="moul_recheck", due_at=now)
            db.wake()
