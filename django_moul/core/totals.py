"""Per-minute totals of attempts, for charts and metrics that need not read the jobs.

A histogram's keys are durations that were measured, as text. Of each bucket it keeps the shortest,
with a count of one, and the longest, with the count of the rest. So it is small, its buckets'
counts are exact, and no percentile lies outside what was measured.
"""

import math
import time
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from itertools import groupby

from django.db.models import QuerySet, Sum

from django_moul import models
from django_moul.core.outcomes import FAILURES, Ending, Outcome
from django_moul.db import Database, chunks

ALL_TIME = 0  # The minute whose rows are never pruned, and hold the totals of every minute.
RECENT_MINUTES = 15
KEEP = timedelta(days=2)

_COUNTED = (Ending.COMPLETED, *FAILURES)
_SAVED_AT_ONCE = 200  # Workers, so that one query can name them all.

QueueAndWorker = tuple[str, str]
Histogram = Counter[str]

# In seconds. Metrics give only these, since each is a time series for every worker.
COARSE_BOUNDS = (
    *(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30),
    *(60, 120, 300, 600, 1800, 3600, 21_600, 86_400),
)
# From a millisecond to nine days, each bound is at most a half more than the last.
_STEPS = (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
_FINE_BOUNDS = [float(f"{step}e{power}") for power in range(-3, 6) for step in _STEPS]
BOUNDS = sorted({*COARSE_BOUNDS, *_FINE_BOUNDS, math.inf})


@dataclass
class Attempts:
    """Some ended attempts of one worker in one queue."""

    completed: int = 0
    failed: int = 0
    run_seconds: float = 0
    wait_seconds: float = 0
    run_histogram: Histogram = field(default_factory=Counter)
    wait_histogram: Histogram = field(default_factory=Counter)

    def count(self, outcomes: list[Outcome]) -> None:
        completed = [outcome.ending for outcome in outcomes].count(Ending.COMPLETED)
        self.completed += completed
        self.failed += len(outcomes) - completed
        # An attempt whose node died has no times, and zeros would make it look quick.
        timed = [outcome for outcome in outcomes if outcome.ran or outcome.waited]
        ran = [outcome.ran for outcome in timed]
        waited = [outcome.waited for outcome in timed]
        self.run_seconds += sum(ran)
        self.wait_seconds += sum(waited)
        _count_durations(self.run_histogram, ran)
        _count_durations(self.wait_histogram, waited)

    def add_to(self, total: "models.Total") -> None:
        total.completed += self.completed
        total.failed += self.failed
        total.run_seconds += self.run_seconds
        total.wait_seconds += self.wait_seconds
        total.run_histogram = _merged(total.run_histogram or {}, self.run_histogram)
        total.wait_histogram = _merged(total.wait_histogram or {}, self.wait_histogram)


class Totals:
    """What a node has counted since it last saved. One thread uses it."""

    def __init__(self) -> None:
        self.unsaved: dict[tuple[int, str, str], Attempts] = defaultdict(Attempts)

    def add(self, outcomes: Iterable[Outcome]) -> None:
        """Every job passes through here, so the work is done by the group and not by the job."""
        groups: dict[QueueAndWorker, list[Outcome]] = defaultdict(list)
        for outcome in outcomes:
            if outcome.ending in _COUNTED:
                groups[outcome.claim.queue, outcome.claim.worker].append(outcome)
        minute = current_minute()
        for names, group in groups.items():
            self.unsaved[minute, *names].count(group)

    def save(self, db: Database, *, wait: bool = True) -> None:
        """Add what has gathered to the stored totals, once this transaction ends well.

        Unless it may `wait`, it keeps for next time the totals that another node is saving.
        """
        if not self.unsaved:
            return
        # No other node may write a worker's totals between this read and the write.
        workers = {worker for _, _, worker in self.unsaved}
        if wait:
            db.lock(workers)
        ours = db.try_lock(workers)
        saving = [(minute, queue, name) for minute, queue, name in self.unsaved if name in ours]
        for keys in chunks(saving, _SAVED_AT_ONCE):
            totals = _stored({*keys, *((ALL_TIME, queue, worker) for _, queue, worker in keys)})
            for minute, queue, worker in keys:
                self.unsaved[minute, queue, worker].add_to(totals[minute, queue, worker])
                self.unsaved[minute, queue, worker].add_to(totals[ALL_TIME, queue, worker])
            for total in totals.values():
                total.save(using=db.connection.alias)
        db.afterwards(partial(self._forget, saving))

    def _forget(self, keys: list[tuple[int, str, str]]) -> None:
        for key in keys:
            del self.unsaved[key]


def current_minute() -> int:
    return int(time.time() // 60)


def first_recent_minute() -> int:
    return current_minute() - RECENT_MINUTES


def recent() -> dict[QueueAndWorker, Attempts]:
    """The counts of each worker that has ended an attempt lately, without its durations."""
    rows = _recent().values_list("queue", "worker").annotate(Sum("completed"), Sum("failed"))
    return {(queue, worker): Attempts(*counts) for queue, worker, *counts in rows}


def recent_histograms(names: Collection[QueueAndWorker]) -> dict[QueueAndWorker, Attempts]:
    """The durations of a few workers' recent attempts, without their counts."""
    found: dict[QueueAndWorker, Attempts] = defaultdict(Attempts)
    rows = _recent().filter(
        queue__in={queue for queue, _ in names}, worker__in={worker for _, worker in names}
    )
    columns = ("queue", "worker", "run_histogram", "wait_histogram")
    for queue, worker, ran, waited in rows.values_list(*columns):
        found[queue, worker].run_histogram.update(ran)
        found[queue, worker].wait_histogram.update(waited)
    return found


def _recent() -> QuerySet["models.Total"]:
    return models.Total.objects.filter(minute__gte=first_recent_minute())


def _stored(keys: set[tuple[int, str, str]]) -> dict[tuple[int, str, str], "models.Total"]:
    """The totals with these minutes, queues and workers. Those that are new are unsaved zeros."""
    minutes, queues, workers = map(set, zip(*keys, strict=True))
    rows = models.Total.objects.filter(minute__in=minutes, queue__in=queues, worker__in=workers)
    stored = {(total.minute, total.queue, total.worker): total for total in rows}
    return {
        (minute, queue, worker): stored.get((minute, queue, worker))
        or models.Total(minute=minute, queue=queue, worker=worker, **vars(Attempts()))
        for minute, queue, worker in keys
    }


def _count_durations(histogram: Histogram, durations: list[float]) -> None:
    """Count some durations. Sorted, they take a step for each bucket and none for each job."""
    durations.sort()
    start = 0
    while start < len(durations):
        bucket = bisect_left(BOUNDS, durations[start])
        end = bisect_right(durations, BOUNDS[bucket], start)
        histogram[f"{durations[start]:g}"] += 1
        histogram[f"{durations[end - 1]:g}"] += end - start - 1
        start = end


def _buckets(histogram: Mapping[str, int]) -> Iterator[tuple[str, str, int]]:
    """The shortest duration, the longest and the count of each bucket that has any, in order."""
    ordered = sorted(histogram, key=float)
    for _, members in groupby(ordered, key=lambda key: bisect_left(BOUNDS, float(key))):
        keys = list(members)
        yield keys[0], keys[-1], sum(histogram[key] for key in keys)


def _merged(stored: Mapping[str, int], new: Histogram) -> Histogram:
    merged = Histogram()
    for shortest, longest, count in _buckets(Counter(stored) + new):
        merged[shortest] += 1
        merged[longest] += count - 1
    return merged


def at_most(histogram: Mapping[str, int], seconds: float) -> int:
    """How many durations did not exceed one of the bounds."""
    return sum(count for bound, count in histogram.items() if float(bound) <= seconds)


def percentile(histogram: Mapping[str, int], percent: float) -> float | None:
    """An estimate, which takes a bucket's durations to be evenly spread. None if there are none."""
    rank = math.ceil(sum(histogram.values()) * percent / 100)
    for shortest, longest, count in _buckets(histogram):
        if rank <= count:
            if float(longest) == math.inf:  # Version 0.2.0 stored bounds, and this was the last.
                return BOUNDS[-2]
            step = (float(longest) - float(shortest)) / max(1, count - 1)
            return float(shortest) + step * (rank - 1)
        rank -= count
    return None


def prune(db: Database, now: datetime) -> None:
    models.Total.objects.filter(minute__range=(1, (now - KEEP).timestamp() // 60)).delete()
