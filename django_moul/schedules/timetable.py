"""When a schedule ticks. Times are seconds since 1970, which no clock change makes ambiguous.

cronsim finds the wall-clock times that an expression matches, and we place them in the zone. Its
own handling of clock changes covers only five-field expressions and only some kinds of zone.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from difflib import get_close_matches
from functools import cache
from itertools import count
from typing import Any
from zlib import crc32
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from django.conf import settings

from django_moul import validation
from django_moul.exceptions import InvalidJob

DAY_SECONDS = 86400
SHORTEST_INTERVAL_SECONDS = 0.001
MAX_CRON_LENGTH = 1000
NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}

_EPOCH = datetime(1970, 1, 1)


@dataclass(frozen=True, kw_only=True)
class Timetable:
    """A cron expression in a zone, or an interval. Every tick is late by the same `offset`."""

    cron: str | None = None
    timezone: tzinfo = UTC
    every: float | None = None
    spread: float = 0
    seed: str = ""  # It chooses the offset within the spread.

    @property
    def offset(self) -> float:
        return self.spread * crc32(self.seed.encode()) / 2**32

    def next_tick(self, after: float) -> float:
        """The first tick later than this time, or infinity if there is none."""
        offset = self.offset
        if self.every:
            ticks = (number * self.every for number in count(int((after - offset) // self.every)))
            return next(tick + offset for tick in ticks if tick + offset > after)
        assert self.cron
        tick = _next_cron_tick(self.cron, self.timezone, after - offset)
        if tick + offset <= after:  # Rounding has led us back to the tick that we started from.
            tick = _next_cron_tick(self.cron, self.timezone, tick)
        return tick + offset


def describe(cron: str | None, timezone: object, every: float | None, spread: float) -> str:
    """A timetable in words. A declared schedule's id is made from this, so it must not change."""
    words = f"{cron} ({timezone})" if cron else f"every {every:.10g} s"
    return f"{words}, spread over {spread:.10g} s" if spread else words


def parse(*, cron: Any, every: Any, timezone: Any, spread: Any) -> Timetable:
    """Check a timetable as a user gives it."""
    if (cron is None) == (every is None):
        raise InvalidJob("A schedule takes either cron or every.", "cron")
    if timezone and cron is None:
        raise InvalidJob("timezone needs cron; an interval is the same in every zone.", "timezone")
    given = {"cron": cron, "every": every, "spread": spread}
    if cron is not None:
        given["timezone"] = timezone or settings.TIME_ZONE or "UTC"
    return Timetable(**validation.clean(given, _CHECKS, "option"))


def _next_cron_tick(cron: str, zone: tzinfo, after: float) -> float:
    """As in Debian's cron, what a clock change does depends on the minute and hour fields."""
    minute, hour = cron.split()[-5:-3]
    if minute.startswith("*") or hour.startswith("*"):
        return _next_whenever_shown(cron, zone, after)
    # A fixed time of day fires once: at its first showing, or when the clocks skip over it.
    for wall in _matches(cron, after + _utc_offset(zone, after)):
        showings = _showings(zone, wall)
        tick = showings[0] if showings else _end_of_gap(zone, wall)
        if tick > after:
            return tick
    return math.inf


def _next_whenever_shown(cron: str, zone: tzinfo, after: float) -> float:
    """The next time that the clock shows a match, so twice in an hour that is repeated."""
    offset = _utc_offset(zone, after)
    starts = [after + offset]
    set_back = offset - _utc_offset(zone, after + DAY_SECONDS)
    if set_back > 0 and _utc_offset(zone, after + set_back) != offset:
        starts.append(after + offset - set_back)  # Times that have passed will be shown again.

    def first_from(start: float) -> float:
        ticks = (tick for wall in _matches(cron, start) for tick in _showings(zone, wall))
        return next((tick for tick in ticks if tick > after), math.inf)

    return min(map(first_from, starts))


def _matches(cron: str, after_wall: float) -> Iterator[float]:
    """Wall-clock times are counted here as if they were in UTC."""
    for match in CronSim(cron, _EPOCH + timedelta(seconds=math.floor(after_wall))):
        yield (match - _EPOCH).total_seconds()


def _utc_offset(zone: tzinfo, moment: float) -> float:
    offset = datetime.fromtimestamp(math.floor(moment), zone).utcoffset()
    return offset.total_seconds() if offset else 0


def _showings(zone: tzinfo, wall: float) -> list[float]:
    """The moments at which the zone's clocks show this time: none, one or two, in order."""
    offsets = {_utc_offset(zone, wall + days * DAY_SECONDS) for days in (-1, 1)}
    return sorted(wall - offset for offset in offsets if _utc_offset(zone, wall - offset) == offset)


def _end_of_gap(zone: tzinfo, wall: float) -> float:
    """The moment at which the clocks jump over this time."""
    moments = range(int(wall) - DAY_SECONDS, int(wall) + DAY_SECONDS)
    return moments[bisect_left(moments, wall, key=lambda at: at + _utc_offset(zone, at))]


def _cron(given: Any) -> str:
    expression = " ".join(str(given).split())
    if len(expression) > MAX_CRON_LENGTH:
        raise ValueError(f"must be at most {MAX_CRON_LENGTH} characters")
    expression = NICKNAMES.get(expression.lower(), expression)
    # To cronsim `sun` is 0, so sat-sun would run backwards. Only sun-sun must not end at 7.
    expression = re.sub(r"(?i)\b(sun|0+)-sun\b(/0*[1-9]\d*)?", "0", expression)
    expression = re.sub(r"(?i)-sun\b", "-7", expression)
    try:
        next(CronSim(expression, datetime(2000, 1, 1)))
    except (CronSimError, StopIteration) as error:
        raise ValueError(f"must be a cron expression ({str(error) or 'it never fires'})") from None
    return expression


def _interval(given: Any) -> float:
    seconds = validation.positive_duration(given)
    if seconds < SHORTEST_INTERVAL_SECONDS:
        raise ValueError("must be a millisecond or more")
    return seconds


def _zone(given: Any) -> tzinfo:
    if isinstance(given, tzinfo):
        return given
    try:
        return ZoneInfo(given)
    except (KeyError, ValueError, TypeError, OSError):
        name = _zone_names().get(str(given).strip().lower())
        if name:
            return ZoneInfo(name)
        message = f"Unknown time zone {given!r:.100}. {_zone_hint(str(given))}"
        raise InvalidJob(message, "timezone") from None


def _zone_hint(given: str) -> str:
    """Only a misspelt city gets a suggestion. Names as alike as PST and MST are hours apart."""
    zones = sorted(name for name in _zone_names().values() if re.fullmatch(r"\D+/\D{4,}", name))
    by_city = {name.rpartition("/")[2].lower(): name for name in zones}
    city = given[-100:].rpartition("/")[2].strip().lower().replace(" ", "_")
    nearest = get_close_matches(city, by_city, n=1, cutoff=0.85)
    if nearest:
        return f"Did you mean {by_city[nearest[0]]!r}?"
    return "Give a region and a city, such as 'Europe/Berlin'."


@cache
def _zone_names() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}


_CHECKS: dict[str, validation.Check] = {
    "cron": _cron,
    "every": _interval,
    "timezone": _zone,
    "spread": validation.duration,
}
