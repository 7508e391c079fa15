"""Prometheus metrics. All are read from the database, so every web process gives the same."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from django_moul.core import totals
from django_moul.core.totals import ALL_TIME
from django_moul.models import Total
from django_moul.operate import stats

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def exposition() -> bytes:
    return generate_latest(_Figures())


class _Figures(Collector):
    def collect(self) -> Iterator[Metric]:
        now = stats.status()
        failing = stats.failing()
        yield from _queues(now.queues, stats.cannot_run(failing))
        yield _failing(failing)
        yield from _nodes(now)
        yield from _attempts()


def _queues(queues: list[stats.QueueStatus], cannot_run: Counter[str]) -> list[Metric]:
    jobs = GaugeMetricFamily("moul_jobs", "Jobs, other than completed.", labels=["queue", "state"])
    wait = _by_queue("moul_oldest_wait_seconds", "How long the longest-due job has been due.")
    paused = _by_queue("moul_queue_paused", "1 if the whole queue is paused.")
    served = _by_queue("moul_queue_served", "1 if a working node takes the queue's jobs.")
    unfit = _by_queue("moul_cannot_run_jobs", "Unfinished jobs that the deployed code cannot run.")
    for queue in queues:
        for state in stats.COUNTED_STATES:
            jobs.add_metric([queue.name, state], getattr(queue, state))
        wait.add_metric([queue.name], queue.oldest_wait)
        paused.add_metric([queue.name], queue.paused)
        served.add_metric([queue.name], queue.served)
        unfit.add_metric([queue.name], cannot_run[queue.name])
    return [jobs, wait, paused, served, unfit]


def _by_queue(name: str, meaning: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(name, meaning, labels=["queue"])


def _failing(groups: list[stats.Failures]) -> Metric:
    meaning = "Uncancelled jobs whose last attempt failed."
    failed = GaugeMetricFamily("moul_failed_jobs", meaning, labels=["queue", "worker", "state"])
    for names, trouble in sorted(stats.troubles(groups).items()):
        failed.add_metric([*names, "retrying"], trouble.total.retrying)
        failed.add_metric([*names, "discarded"], trouble.total.discarded)
    return failed


def _nodes(now: stats.Status) -> list[Metric]:
    slots = sum(node.concurrency for node in now.nodes)
    stalled = sum(node.trouble == "stalled" for node in now.nodes)
    return [
        GaugeMetricFamily("moul_nodes", "Live nodes.", len(now.nodes)),
        GaugeMetricFamily("moul_slots", "Their slots.", slots),
        GaugeMetricFamily("moul_stalled_nodes", "Those that cannot claim and record.", stalled),
        GaugeMetricFamily("moul_dead_nodes", "Nodes that died in a day.", len(now.dead_nodes)),
    ]


def _attempts() -> list[Metric]:
    labels = ["queue", "worker"]
    attempts = CounterMetricFamily("moul_attempts", "Ended attempts.", labels=[*labels, "outcome"])
    ran = HistogramMetricFamily("moul_run_seconds", "Time in handlers.", labels=labels)
    waited = HistogramMetricFamily("moul_wait_seconds", "Time from due to started.", labels=labels)
    for total in Total.objects.filter(minute=ALL_TIME).order_by(*labels):
        names = [total.queue, total.worker]
        count = total.completed + total.failed
        attempts.add_metric([*names, "completed"], total.completed)
        attempts.add_metric([*names, "failed"], total.failed)
        ran.add_metric(names, _buckets(total.run_histogram, count), total.run_seconds)
        waited.add_metric(names, _buckets(total.wait_histogram, count), total.wait_seconds)
    return [attempts, ran, waited]


def _buckets(histogram: dict[str, int] | None, count: int) -> list[tuple[str, float]]:
    """An attempt has no duration if its node died or 0.1.0 counted it. It is in the last bucket."""
    buckets = [
        (floatToGoString(bound), totals.at_most(histogram or {}, bound))  # type: ignore[no-untyped-call]
        for bound in totals.COARSE_BOUNDS
    ]
    return [*buckets, ("+Inf", count)]
