"""What a limit is, and how much of it is left."""

import hashlib
import logging
import re
import time
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from django_moul import conf, models, validation
from django_moul.db import Database
from django_moul.exceptions import InvalidJob

logger = logging.getLogger("django_moul")

_RATE = re.compile(r"\s*(\d{1,9})\s*(?:/|per)\s*(\d{0,6})\s*([a-z]+)\s*", re.IGNORECASE)
_UNITS = {
    spelling: seconds
    for names, seconds in {
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
    }.items()
    for spelling in names.split()
}
_TEXT = validation.satisfying(lambda value: isinstance(value, str) and value, "text")

_CHECKS = {
    "running": validation.integer(1, 10**6),
    "rate": _TEXT,
    "key": validation.key_format,
    "group": _TEXT,
}

# The subquery keeps PostgreSQL from the index of all executing jobs. While an old snapshot is open,
# that has an entry for every job that has run since.
_OTHERS = "moul_job @index(moul_gated) WHERE gate = job.gate AND state = (SELECT '{}')"
_STARTS = "moul_rate_use @index(moul_rate_window) WHERE gate = job.gate"
_USAGE = f"""SELECT gate,
    (SELECT COUNT(*) FROM {_OTHERS.format("executing")}),
    (SELECT 1 FROM {_OTHERS.format("waiting")} AND queue = job.queue LIMIT 1),
    (SELECT COUNT(*) FROM {_STARTS} AND ends > ?),
    (SELECT MIN(ends) FROM {_STARTS} AND ends > ?),
    (SELECT MAX(ends) FROM {_STARTS})
    FROM (SELECT gate, queue FROM @by_id(moul_job) WHERE id @in_list) AS job"""


@dataclass(frozen=True, slots=True, kw_only=True)
class Limit:
    """At most `running` jobs at once and `rate` starts in any period, for each value of `key`.

    `key` is a format string over the job's arguments and `meta`. Workers with one `group` share
    the limit.
    """

    running: int | None = None
    rate: str | None = None
    key: str | None = None
    group: str | None = None
    starts: int = field(init=False, default=0, repr=False)
    period: int = field(init=False, default=0, repr=False)

    def __post_init__(self) -> None:
        validation.clean({name: getattr(self, name) for name in _CHECKS}, _CHECKS, "option")
        if self.rate:
            match = _RATE.fullmatch(self.rate)
            starts, count, unit = match.groups() if match else ("0", "", "")
            period = int(count or 1) * _UNITS.get(unit.lower(), 0)
            if not (int(starts) and period):
                raise InvalidJob(
                    f"rate must be like '100/m' or '5/10s', not {self.rate!r}.", "rate"
                )
            object.__setattr__(self, "starts", int(starts))
            object.__setattr__(self, "period", period)
        elif not self.running:
            raise InvalidJob("A Limit needs running or rate.", "limit")

    @property
    def width(self) -> int:
        """The most jobs that can start together."""
        return min(filter(None, (self.running, self.starts)))


class Allowance(NamedTuple):
    jobs: int
    grows_in: float | None  # Seconds until the rate allows more, if the rate is what binds.
    has_parked: bool  # In the queue of the job that was asked about.


class _Usage(NamedTuple):
    """What there is at one gate. Times are on the database's clock."""

    running: int
    has_parked: int | None
    starts: int  # Those that count against its rate now.
    first_ends: float
    last_ends: float


def digest(*parts: str) -> str:
    text = "\0".join(parts)
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def allowances(db: Database, limits: dict[str, Limit], ids: list[str]) -> dict[str, Allowance]:
    """How many more jobs may start at the gates of these jobs, if they are still at these gates.

    Running jobs are counted from the jobs themselves, so no crash can leave a limit used up.
    """
    clock = db.clock() if any(limit.rate for limit in limits.values()) else time.time()
    # A recheck cannot be due in less than a microsecond, and a frozen clock never gets there.
    rows = db.rows(_USAGE, clock + 1e-6, clock + 1e-6, ids) if ids else []
    usages = {gate: _Usage(*usage) for gate, *usage in rows if gate in limits}
    allowed = {}
    for gate, usage in usages.items():
        limit = limits[gate]
        jobs = limit.running - usage.running if limit.running else limit.starts
        grows_in = None
        if limit.rate and usage.starts:
            _allow_for_a_changed_clock(db, gate, limit, usage.last_ends, clock)
            if limit.starts - usage.starts <= jobs:
                jobs = limit.starts - usage.starts
                grows_in = min(usage.first_ends - clock, limit.period)
        allowed[gate] = Allowance(min(jobs, limit.width), grows_in, bool(usage.has_parked))
    return allowed


def _allow_for_a_changed_clock(
    db: Database, gate: str, limit: Limit, last_ends: float, clock: float
) -> None:
    """Starts that end further ahead than any is recorded would close the gate until then.

    They have all happened by now, so one more period is as long as they can count.
    """
    latest = clock + limit.period
    # The second lease is for the starts that other nodes have stored since we read the clock.
    if last_ends <= latest + 2 * conf.settings().lease:
        return
    logger.warning(
        "The clock has gone back, or a rate's period has been shortened. "
        "Its recent starts count for one period from now."
    )
    sql = "SELECT id FROM moul_rate_use @index(moul_rate_window) WHERE gate = ? AND ends > ?"
    # Rows that another node has locked are left for the next count.
    ids = db.lock_ids("moul_rate_use", db.column(sql, gate, latest))
    db.update(ids, table="moul_rate_use", ends=latest)


def prune(db: Database, now: datetime) -> None:
    models.RateUse.objects.filter(ends__lt=db.clock()).delete()
