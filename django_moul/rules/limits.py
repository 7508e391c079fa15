"""What a limit is, and how much of it is left."""

import hashlib
import logging
import re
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


class Usage(NamedTuple):
    running: int
    has_parked: bool  # In the queue of the job that was asked about.


class _Window(NamedTuple):
    """The starts that count against a rate now. Times are on the database's clock."""

    starts: int
    first_ends: float
    last_ends: float


def digest(*parts: str) -> str:
    text = "\0".join(parts)
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def usage(db: Database, ids: list[str]) -> dict[str, Usage]:
    """What there is at the gates of these jobs, by gate.

    Running jobs are counted from the jobs themselves, so no crash can leave a limit used up.
    """
    # The subquery keeps PostgreSQL from the index of all executing jobs. While an old snapshot is
    # open, that has an entry for every job that has run since.
    others = "moul_job @index(moul_gated) WHERE gate = job.gate AND state = (SELECT '{}')"
    sql = f"""SELECT gate, (SELECT COUNT(*) FROM {others.format("executing")}),
        (SELECT 1 FROM {others.format("waiting")} AND queue = job.queue LIMIT 1)
        FROM (SELECT gate, queue FROM @by_id(moul_job) WHERE id @in_list) AS job"""
    rows = db.rows(sql, ids) if ids else []
    return {gate: Usage(running, bool(has_parked)) for gate, running, has_parked in rows}


def allowances(
    db: Database, limits: dict[str, Limit], usages: dict[str, Usage]
) -> dict[str, Allowance]:
    """How many more jobs may start at each gate."""
    rated = {gate: limit for gate, limit in limits.items() if limit.rate}
    clock = db.clock() if rated else 0
    windows = _windows(db, rated, clock) if rated else {}
    allowed = {}
    for gate, limit in limits.items():
        jobs = limit.running - usages[gate].running if limit.running else limit.starts
        window = windows.get(gate)
        if window and limit.starts - window.starts <= jobs:
            grows_in = min(window.first_ends - clock, limit.period)
            allowed[gate] = Allowance(limit.starts - window.starts, grows_in)
        else:
            allowed[gate] = Allowance(min(jobs, limit.width), None)
    return allowed


def _windows(db: Database, limits: dict[str, Limit], clock: float) -> dict[str, _Window]:
    sql = """SELECT gate, COUNT(*), MIN(ends), MAX(ends) FROM moul_rate_use @index(moul_rate_window)
        WHERE gate @in_list AND ends > ? GROUP BY gate"""
    # A recheck cannot be due in less than a microsecond, and a frozen clock never gets there.
    rows = db.rows(sql, list(limits), clock + 1e-6)
    windows = {gate: _Window(*window) for gate, *window in rows}
    for gate, window in windows.items():
        period = limits[gate].period
        # The second lease is for the starts that other nodes have stored since we read the clock.
        if window.last_ends > clock + 2 * conf.settings().lease + period:
            # No start is recorded so far ahead, and these would close the gate until then. They
            # have all happened by now, so one more period is as long as they can count.
            logger.warning(
                "The clock has gone back, or a rate's period has been shortened. "
                "Its recent starts count for one period from now."
            )
            _bring_back(db, gate, clock + period)
    return windows


def _bring_back(db: Database, gate: str, latest: float) -> None:
    """Rows that another node has locked are left for the next count."""
    sql = "SELECT id FROM moul_rate_use @index(moul_rate_window) WHERE gate = ? AND ends > ?"
    ids = db.lock_ids("moul_rate_use", db.column(sql, gate, latest))
    db.update(ids, table="moul_rate_use", ends=latest)


def prune(db: Database, now: datetime) -> None:
    models.RateUse.objects.filter(ends__lt=db.clock()).delete()
