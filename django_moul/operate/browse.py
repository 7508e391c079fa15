"""Finding the newest jobs that match, in a bounded time however many jobs there are.

No index has every filter in order of age, and each new one would slow the nodes. So this walks back
through the table a stretch at a time, and says where it stopped, so that the caller can go on.
Only where an index holds few enough jobs to sort, as it does for a rare state, is the walk skipped.
"""

import re
import time
from collections.abc import Iterator
from typing import NamedTuple, Self

from django.db.models import BigIntegerField, ExpressionWrapper, F, Q
from django.db.models.functions import Lower

from django_moul.db import chunks, database
from django_moul.models import Job, JobQuerySet
from django_moul.operate.filters import Filters
from django_moul.operate.search import JOBS_TESTED_AT_ONCE, Search

SEARCH_SECONDS = 1.5  # How long to look for enough matches to fill a page.
COUNT_SECONDS = 0.15  # Once the page is full, more matches only improve the count.
STRETCH_SECONDS = 0.05  # Stretches grow until one takes this long.

FIRST_STRETCH = 5_000  # In jobs, as are the following.
LONGEST_STRETCH = 80_000
LONGEST_STRETCH_OF_TEXT = 10_000  # The next jobs may all have long tracebacks to read.
MAX_CANDIDATES = 1001  # Read from a stretch at one time.
MAX_SORTED = 200_000  # Up to so many in the chosen states, sorting them beats walking the table.

# Each state's index, and the filters that narrow it.
_INDEXES = {
    "available": ("moul_available", ["queue"]),
    "scheduled": ("moul_waiting", ["queue"]),
    "waiting": ("moul_waiting", ["queue"]),
    "executing": ("moul_executing", []),
    "retryable": ("moul_failed", ["worker", "cause", "queue"]),
    "completed": ("moul_completed", ["worker"]),
    "discarded": ("moul_failed", ["worker", "cause", "queue"]),
}


class Position(NamedTuple):
    """A point in the order of age. It stays valid when the job that was there is deleted."""

    sequence: int
    id: str

    def __str__(self) -> str:
        return f"{self.sequence}:{self.id}"

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([0-9]{1,19}):([\w.:-]{0,64})", text.strip())
        if not match or int(match[1]) >= 2**63:
            raise ValueError("must be the place at which an earlier search stopped")
        return cls(int(match[1]), match[2])


_Part = tuple[list[Position], Position | None]  # Some jobs, and the position reached.


class Found(NamedTuple):
    matches: list[Position]  # The newest first.
    stopped_at: Position | None  # Older jobs may match too. None if there is no other match.

    def rest_after(self, shown: int) -> Position | None:
        """Where to go on, once so many of the matches have been shown."""
        return self.matches[shown - 1] if len(self.matches) > shown else self.stopped_at


def find(
    filters: Filters, search: Search, before: Position | None, *, wanted: int, count_to: int = 0
) -> Found:
    """Look for `wanted` matches that are older than `before`, and briefly for up to `count_to`."""
    began = time.monotonic()
    matches: list[Position] = []
    for more, reached in _matches(filters, search, before):
        matches += more
        patience = SEARCH_SECONDS if len(matches) < wanted else COUNT_SECONDS
        has_enough = len(matches) > max(wanted, count_to)
        if reached and (has_enough or time.monotonic() - began > patience):
            return Found(matches, reached)
    if not (matches or before):
        search.explain_no_match()
    return Found(matches, None)


def older_than(jobs: JobQuerySet, before: Position | None, column: str = "sequence") -> JobQuerySet:
    if not before:
        return jobs
    is_older = Q((f"{column}__lt", before.sequence)) | Q(id__lt=before.id)
    return jobs.filter(Q((f"{column}__lte", before.sequence)), is_older)


def _matches(filters: Filters, search: Search, before: Position | None) -> Iterator[_Part]:
    """Matches, a few at a time, each time with the position reached. The last position is None."""
    for candidates, reached in _candidates(filters, search, before):
        parts = list(chunks(candidates, JOBS_TESTED_AT_ONCE)) or [[]]
        for part in parts:
            ids = set(search.keep_matches([job.id for job in part]))
            yield [job for job in part if job.id in ids], reached if part is parts[-1] else part[-1]


def _candidates(filters: Filters, search: Search, before: Position | None) -> Iterator[_Part]:
    jobs = search.narrow(filters.jobs_in_any_state())
    in_states = _in_states(jobs, filters)
    if search.is_by_id or filters.parent:
        yield from _sort([in_states], before)
        return
    found, before = _stretch(in_states, before, FIRST_STRETCH)
    yield found, before
    if before and len(found) < MAX_CANDIDATES and _indexes_hold_few(filters):
        yield from _sort([jobs.filter(state=state) for state in filters.states], before)
        return
    size = FIRST_STRETCH
    longest = LONGEST_STRETCH_OF_TEXT if search.reads_text else LONGEST_STRETCH
    while before:
        began = time.monotonic()
        found, before = _stretch(in_states, before, size)
        if time.monotonic() - began < STRETCH_SECONDS:
            size = min(2 * size, longest)
        yield found, before


def _stretch(jobs: JobQuerySet, before: Position | None, size: int) -> _Part:
    """The candidates among the next `size` jobs."""
    older = Job.objects.filter(sequence__lt=before.sequence) if before else Job.objects.all()
    last = older.order_by("-sequence").values_list("sequence", flat=True)[size - 1 : size].first()
    stretch = jobs if last is None else jobs.filter(sequence__gte=last)
    found = _newest(stretch, before, "sequence")
    if len(found) == MAX_CANDIDATES:
        return found, found[-1]
    return found, None if last is None else Position(last, "")


def _sort(parts: list[JobQuerySet], before: Position | None) -> Iterator[_Part]:
    """The candidates of any age, from querysets that an index keeps small."""
    while True:
        found = [job for part in parts for job in _newest(part, before, "unindexed_sequence")]
        found = sorted(found, reverse=True)[:MAX_CANDIDATES]
        before = found[-1] if len(found) == MAX_CANDIDATES else None
        yield found, before
        if not before:
            return


def _in_states(jobs: JobQuerySet, filters: Filters) -> JobQuerySet:
    """Test the state through a function, or the planner may read that state's whole index."""
    if not filters.state:
        return jobs
    return jobs.alias(unindexed_state=Lower("state")).filter(unindexed_state__in=filters.states)


def _newest(jobs: JobQuerySet, before: Position | None, order: str) -> list[Position]:
    """Ordering by `unindexed_sequence` keeps the planner from walking the table by age."""
    # As a plain integer, Django would drop a comparison with a number that is out of its range.
    unindexed = ExpressionWrapper(F("sequence") + 0, BigIntegerField())
    jobs = jobs.alias(unindexed_sequence=unindexed)
    newest = older_than(jobs, before, order).order_by(f"-{order}", "-id")
    return [Position(*row) for row in newest.values_list("sequence", "id")[:MAX_CANDIDATES]]


def _indexes_hold_few(filters: Filters) -> bool:
    if not (filters.state or filters.names):
        return False
    allowed = MAX_SORTED
    for state in filters.states:
        index, columns = _INDEXES[state]
        names = {column: filters.names[column] for column in columns if column in filters.names}
        served: dict[str, object] = {f" AND {column} = ?": name for column, name in names.items()}
        if state == "completed" and filters.completed_since:
            served[" AND completed_at >= ?"] = filters.completed_since
        tests = "".join(served)
        # The state is spelt out so that a partial index applies.
        entries = f"SELECT 1 AS one FROM moul_job @index({index}) WHERE state = '{state}'{tests}"
        sql = f"SELECT COUNT(*) FROM ({entries} LIMIT ?) AS entries"
        allowed -= database().column(sql, *served.values(), allowed)[0]
        if allowed <= 0:
            return False
    return True
