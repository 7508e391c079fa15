"""Coping with a clock that was wrong and has been put right.

Whatever was planned while a clock ran ahead lies far in the future afterwards, and would wait for
all that time. A step back of less than `TOLERANCE_SECONDS` is simply waited out, so that the usual
small corrections repeat nothing. After a longer one, what lies too far ahead is planned again.
"""

import logging
import time
from datetime import timedelta
from functools import cache
from typing import NamedTuple, get_args

from django_moul.core import transitions
from django_moul.db import CHUNK, Database
from django_moul.rules import gates

logger = logging.getLogger("django_moul")

TOLERANCE_SECONDS = 120

# A waiter's recheck is due at its wait's deadline, which may rightly be years away.
_NEAR_KINDS = ", ".join(f"'{kind}'" for kind in get_args(transitions.Kind) if kind != "waiter")
_STRANDED = f"""SELECT id FROM moul_recheck @index(moul_rechecks_by_kind)
    WHERE kind IN ({_NEAR_KINDS}) AND due_at > ? LIMIT ?"""


class Reading(NamedTuple):
    now: float
    horizon: float  # No host can yet have read a later time, unless the clock has gone back.


def read(db: Database) -> Reading:
    """This host's time, or the database's where the two are far apart.

    A host that went by its own wrong clock would fire ticks early, the others would take those for
    a clock that has gone back and plan them again, and so on without end.
    """
    now = time.time()
    shared = db.clock()
    if abs(now - shared) > TOLERANCE_SECONDS:
        _warn_of_drift(round((now - shared) / 60))
        now = shared
    return Reading(now, shared + TOLERANCE_SECONDS)


@cache  # Each distance is logged once.
def _warn_of_drift(minutes: int) -> None:
    logger.warning(
        "This host's clock is %d minutes %s the database's. Schedules follow the database's.",
        abs(minutes),
        "ahead of" if minutes > 0 else "behind",
    )


def bring_back_rechecks(db: Database) -> None:
    """Make due the rechecks that lie further ahead than any is ever put off."""
    now = transitions.now()
    too_far = now + timedelta(seconds=gates.LONGEST_RECHECK_SECONDS + TOLERANCE_SECONDS)
    with db.reading():
        ids = db.column(_STRANDED, too_far, CHUNK)
    if ids:
        logger.warning("The clock has gone back, so jobs that are held are looked at again now.")
        with db.transaction():
            db.lock_scheduler()
            db.update(ids, table="moul_recheck", due_at=now)
            db.wake()
