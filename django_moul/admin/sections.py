"""The rows of the overview's tables.

A site may have a thousand queues, so each table shows only its most pressing rows and counts the
others. A name to find brings any of those into view.
"""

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
MAX_ALERTS = 3  # Of each kind.
CAUSES_IN_VIEW = 3
CAUSES_FOLDED = 12  # So many more are behind "and 20 more".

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
        self.since = since_minute(totals.first_recent_minute())
        self.paused_queues = {queue.name for queue in self.status.queues if queue.paused}
        self.paused_workers = {
            (queue.name, worker) for queue in self.status.queues for worker in queue.paused_workers
        }

    def context(self) -> dict[str, Any]:
        failing, failed_earlier = self._failures()
        nodes = self.status.nodes
        unserved = [queue for queue in self.status.queues if not queue.served and queue.oldest_wait]
        lost = [node for node in self.status.dead_nodes if not node.released]
        return {
            "failing": failing,
            "failed_earlier": failed_earlier,
            "since": self.since,
            "queues": self._queues(),
            "unserved": _first(list(map(self._queue_row, unserved[:MAX_ALERTS])), of=unserved),
            "workers": self._workers(),
            "nodes": self._nodes(),
            "dead_nodes": self._dead_nodes(),
            "lost_nodes": _first(list(map(_dead_node_row, lost[:MAX_ALERTS])), of=lost),
            "has_nodes": bool(nodes),
            "stalled": sum(node.trouble == "stalled" for node in nodes),
            "is_large": max(len(self.status.queues), len(self.attempts), len(nodes)) > MAX_ROWS
            or bool(failing.hidden or failed_earlier.hidden),
        }

    def _is_sought(self, *names: str) -> bool:
        return any(self.find in name.casefold() for name in names)

    def _failures(self) -> tuple[Rows[dict[str, Any]], Rows[dict[str, Any]]]:
        """The workers that are failing now, and those that have recovered or left dead letters."""
        lately = {key for key, attempts in self.attempts.items() if attempts.failed}
        keys = [key for key in sorted({*self.troubles, *lately}) if self._is_sought(*key)]
        keys.sort(key=lambda key: self._trouble(key).total.urgency, reverse=True)
        now = [key for key in keys if self._trouble(key).total.is_current]
        earlier = [key for key in keys if not self._trouble(key).total.is_current]
        earlier.sort(key=lambda key: key not in lately)
        return (
            _first([self._failing_row(key) for key in now[:MAX_FAILING]], of=now),
            _first([self._failing_row(key) for key in earlier[:MAX_FAILING]], of=earlier),
        )

    def _trouble(self, key: QueueAndWorker) -> stats.Trouble:
        return self.troubles.get(key) or stats.Trouble()

    def _failing_row(self, key: QueueAndWorker) -> dict[str, Any]:
        trouble = self._trouble(key)
        ranked = sorted(trouble.causes.items(), key=lambda item: item[1].urgency, reverse=True)
        # An old cause in view beside today's failures would be taken for their reason.
        in_view = sum(
            tally.is_current == trouble.total.is_current for _, tally in ranked[:CAUSES_IN_VIEW]
        )
        causes = [_cause(*cause, tally) for cause, tally in ranked[: in_view + CAUSES_FOLDED]]
        return self._worker_row(key) | {
            "retrying": trouble.total.retrying,
            "discarded": trouble.total.discarded,
            "causes": causes[:in_view],
            "folded_causes": causes[in_view:],
            "more_causes": len(ranked) - in_view,
            "are_folded_past": not any(tally.is_current for _, tally in ranked[in_view:]),
            "unlisted_causes": len(ranked) - len(causes),
        }

    def _worker_row(self, key: QueueAndWorker) -> dict[str, Any]:
        queue, worker = key
        attempts = self.attempts.get(key, Attempts())
        return {
            "queue": queue,
            "worker": worker,
            "name": display.worker(worker),
            "queue_name": display.name(queue),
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
            "queue_name": display.name(queue.name),
            "wait": queue.oldest_wait and display.duration(queue.oldest_wait),
            "is_late": queue.oldest_wait >= display.LATE_SECONDS,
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
        return _first([_dead_node_row(node) for node in nodes[:MAX_DEAD_NODES]], of=nodes)


def since_minute(minute: int) -> str:
    """The start of a minute of the totals, as a filter takes it."""
    return display.local(minute * 60).isoformat(sep=" ", timespec="minutes")


def _cause(text: str, raised_in: str | None, tally: stats.Tally) -> dict[str, Any]:
    return {
        "text": text,
        "raised_in": raised_in and display.name(raised_in),
        "count": tally.retrying + tally.discarded,
        "recent": tally.recent,
        "last": display.relative(tally.last_failed),
        "query": urlencode({"cause": text, "raised_in": raised_in or NOWHERE}),
    }


def _dead_node_row(node: stats.DeadNodeStatus) -> dict[str, Any]:
    return vars(node) | {
        "died": display.relative(datetime.fromisoformat(node.died_at)),
        "running": [job | {"name": display.short_name(job["worker"])} for job in node.running],
    }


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
        "running": [
            (name, display.short_name(name), count) for name, count in node.running.items()
        ],
    }
