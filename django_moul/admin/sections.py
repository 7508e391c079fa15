"""The rows of the overview's tables.

A site may have a thousand queues, so each table shows only its most pressing rows and counts the
others. A name to find brings any of those into view.
"""

import time
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import urlencode

from django_moul.admin import display
from django_moul.core import totals
from django_moul.core.totals import Attempts, Histogram, QueueAndWorker
from django_moul.operate import stats
from django_moul.operate.filters import NOWHERE

MAX_ROWS = 30
MAX_FAILING = 10
MAX_DEAD_NODES = 5
CAUSES_IN_VIEW = 3
CAUSES_FOLDED = 12  # So many more are behind "and 20 more".
LATE_SECONDS = 60

T = TypeVar("T")


class Rows(NamedTuple, Generic[T]):
    shown: list[T]
    hidden: int


class Sections:
    def __init__(self, find: str) -> None:
        self.find = find.strip().casefold()
        self.status = stats.status()
        failures = stats.failing()
        self.troubles = stats.troubles(failures)
        self.cannot_run = stats.cannot_run(failures)
        self.attempts = totals.recent()
        self.paused_queues = {queue.name for queue in self.status.queues if queue.paused}
        self.paused_workers = {
            (queue.name, worker) for queue in self.status.queues for worker in queue.paused_workers
        }

    def context(self) -> dict[str, Any]:
        failing = self._failing()
        nodes = self.status.nodes
        return {
            "failing": failing,
            "is_failing_now": any(row["is_active"] for row in failing.shown),
            "queues": self._queues(),
            "workers": self._workers(),
            "nodes": self._nodes(),
            "dead_nodes": self._dead_nodes(),
            "has_nodes": bool(nodes),
            "stalled": sum(node.trouble == "stalled" for node in nodes),
            "is_large": max(len(self.status.queues), len(self.attempts), len(nodes)) > MAX_ROWS
            or len(self.troubles) > MAX_FAILING,
        }

    def _is_sought(self, *names: str) -> bool:
        return any(self.find in name.casefold() for name in names)

    def _failing(self) -> Rows[dict[str, Any]]:
        """Workers that are failing now come first, and then those that left dead letters."""
        lately = {key for key, attempts in self.attempts.items() if attempts.failed}
        keys = [key for key in sorted({*self.troubles, *lately}) if self._is_sought(*key)]
        keys.sort(key=lambda key: (not self._is_active(key), -self._failure_count(key)))
        return _first([self._failing_row(key) for key in keys[:MAX_FAILING]], of=keys)

    def _is_active(self, key: QueueAndWorker) -> bool:
        trouble = self.troubles.get(key, stats.Trouble())
        last_discarded = trouble.last_discarded.timestamp() if trouble.last_discarded else 0
        is_recent = time.time() - last_discarded < totals.RECENT_MINUTES * 60
        return bool(trouble.retrying or is_recent or self.attempts.get(key, Attempts()).failed)

    def _failure_count(self, key: QueueAndWorker) -> int:
        jobs = self.troubles.get(key, stats.Trouble()).causes.total()
        return max(jobs, self.attempts.get(key, Attempts()).failed)

    def _failing_row(self, key: QueueAndWorker) -> dict[str, Any]:
        row = self._worker_row(key)
        trouble = self.troubles.get(key, stats.Trouble())
        causes = [
            {
                "text": text,
                "raised_in": raised_in,
                "count": count,
                "query": urlencode({"cause": text, "raised_in": raised_in or NOWHERE}),
            }
            for (text, raised_in), count in trouble.causes.most_common(
                CAUSES_IN_VIEW + CAUSES_FOLDED
            )
        ]
        return row | {
            "is_active": self._is_active(key),
            "retrying": trouble.retrying,
            "discarded": trouble.discarded,
            "last_discarded": trouble.last_discarded and display.relative(trouble.last_discarded),
            "causes": causes[:CAUSES_IN_VIEW],
            "folded_causes": causes[CAUSES_IN_VIEW:],
            "more_causes": max(0, len(trouble.causes) - CAUSES_IN_VIEW),
            "unlisted_causes": len(trouble.causes) - len(causes),
        }

    def _worker_row(self, key: QueueAndWorker) -> dict[str, Any]:
        queue, worker = key
        attempts = self.attempts.get(key, Attempts())
        return {
            "queue": queue,
            "worker": worker,
            "query": urlencode({"queue": queue, "worker": worker}),
            "paused": key in self.paused_workers,
            "is_queue_paused": queue in self.paused_queues,
            "completed": attempts.completed,
            "failed": attempts.failed,
        }

    def _queues(self) -> Rows[dict[str, Any]]:
        queues = [queue for queue in self.status.queues if self._is_sought(queue.name)]
        pressing = sorted(queues, key=self._urgency, reverse=True)[:MAX_ROWS]
        # By name, so that a row does not move from under the pointer.
        rows = [self._queue_row(queue) for queue in sorted(pressing, key=lambda queue: queue.name)]
        return _first(rows, of=queues)

    def _urgency(self, queue: stats.QueueStatus) -> tuple[bool, float, int]:
        is_flagged = bool(queue.paused or queue.paused_workers or self.cannot_run[queue.name])
        return is_flagged, queue.oldest_wait, queue.executing + queue.retryable + queue.discarded

    def _queue_row(self, queue: stats.QueueStatus) -> dict[str, Any]:
        return vars(queue) | {
            "query": urlencode({"queue": queue.name}),
            "wait": queue.oldest_wait and display.duration(queue.oldest_wait),
            "is_late": queue.oldest_wait >= LATE_SECONDS,
            "cannot_run": self.cannot_run[queue.name],
        }

    def _workers(self) -> Rows[dict[str, Any]]:
        """The paused workers, and the busiest."""
        busy = Counter({key: each.completed + each.failed for key, each in self.attempts.items()})
        keys = [key for key in sorted({*busy, *self.paused_workers}) if self._is_sought(*key)]
        keys.sort(key=lambda key: (key not in self.paused_workers, -busy[key]))
        shown = sorted(keys[:MAX_ROWS])
        durations = totals.recent_histograms(shown)
        rows = [
            self._worker_row(key)
            | {
                "run": _percentiles(durations[key].run_histogram),
                "wait": _percentiles(durations[key].wait_histogram),
            }
            for key in shown
        ]
        return _first(rows, of=keys)

    def _nodes(self) -> Rows[dict[str, Any]]:
        nodes = [node for node in self.status.nodes if self._serves_what_is_sought(node)]
        nodes.sort(key=lambda node: not node.trouble)
        return _first([_node_row(node) for node in nodes[:MAX_ROWS]], of=nodes)

    def _serves_what_is_sought(self, node: stats.NodeStatus) -> bool:
        return self._is_sought(node.id, node.host, *node.queues, *node.running)

    def _dead_nodes(self) -> Rows[dict[str, Any]]:
        nodes = [node for node in self.status.dead_nodes if self._is_sought(node.id, node.host)]
        rows = [
            vars(node) | {"died": display.relative(datetime.fromisoformat(node.died_at))}
            for node in nodes[:MAX_DEAD_NODES]
        ]
        return _first(rows, of=nodes)


def _first(rows: list[T], of: Sequence[object]) -> Rows[T]:
    return Rows(rows, len(of) - len(rows))


def _percentiles(histogram: Histogram) -> dict[str, str]:
    found = {f"p{percent}": totals.percentile(histogram, percent) for percent in (50, 95)}
    return {name: display.duration(value) for name, value in found.items() if value is not None}


def _node_row(node: stats.NodeStatus) -> dict[str, Any]:
    held = sum(node.running.values())
    return vars(node) | {
        "queues": ", ".join(f"{name}:{cap}" if cap else name for name, cap in node.queues.items()),
        "started": display.relative(datetime.fromisoformat(node.started_at)),
        # A node claims quick jobs ahead of its slots, and they count as executing.
        "busy": min(held, node.concurrency),
        "ahead": max(0, held - node.concurrency),
        "running": list(node.running.items()),
    }
