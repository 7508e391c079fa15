"""What an operator asks first: how deep the queues are, who serves them, and what is failing.

The overview, the dead letters, `moul_worker status` and the metrics all take their figures from
here. Each count is read from an index alone, and none from the completed jobs.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from django.utils import timezone

from django_moul import models
from django_moul.core import totals
from django_moul.core.nodes import MAX_LISTED, last_heard, lost
from django_moul.core.nodes import live as live_nodes
from django_moul.db import Database, database
from django_moul.fields import as_django_time
from django_moul.rules import pauses

# How the cause of a job begins if someone cancelled it, and if no node could run it.
CANCELLATION = "JobCancelled"
CANNOT_RUN = "CannotRun"

# A job in one of these states has a cause only if its last attempt failed. After a failure it is
# `retryable`, but behind a backlog, a limit or a pause it soon moves on to one of the others,
# and it keeps its cause while it is tried again.
RETRYING_STATES = ("available", "scheduled", "waiting", "executing", "retryable")
FAILED_STATES = (*RETRYING_STATES, "discarded")

DEATHS_SHOWN_FOR = timedelta(days=1)
IDLE_QUEUES_SHOWN_FOR = timedelta(days=1)

_LONG_AGO = datetime.fromtimestamp(0, UTC)

_INDEXES = {
    "available": "moul_available",
    "scheduled": "moul_waiting",
    "waiting": "moul_waiting",
    "executing": "moul_executing",
    "retryable": "moul_waiting",
    "discarded": "moul_failed",
}
COUNTED_STATES = tuple(_INDEXES)
# With no node to make them available, jobs that are due stay in the other two.
_STATES_THAT_FALL_DUE = ("available", "scheduled", "retryable")


@dataclass(frozen=True, kw_only=True)
class QueueStatus:
    name: str
    available: int
    scheduled: int
    waiting: int
    executing: int
    retryable: int
    discarded: int
    oldest_wait: float  # Seconds that its longest-due job has been due; 0 if none is.
    paused: bool
    paused_workers: list[str]
    served: bool  # Some live node that has not stalled takes its jobs.


@dataclass(frozen=True, kw_only=True)
class NodeStatus:
    id: str
    host: str
    pid: int | None
    queues: dict[str, int | None]  # Names and caps; empty for every queue.
    concurrency: int
    started_at: str  # ISO 8601, in UTC.
    running: dict[str, int]  # Executing jobs by worker, with any claimed ahead of a free slot.
    trouble: str | None  # Why it cannot claim and record: "starting" or "stalled".


@dataclass(frozen=True, kw_only=True)
class DeadNodeStatus:
    id: str
    host: str
    pid: int | None
    died_at: str  # ISO 8601, in UTC. If nobody saw it die, when it was last heard from.
    reason: str
    held: int  # Jobs that it had claimed.
    running: list[dict[str, str]]  # The id and worker of those that may have started.
    released: bool  # If not, its jobs stay executing until a running worker notices the death.


@dataclass(frozen=True)
class Status:
    queues: list[QueueStatus]
    nodes: list[NodeStatus]
    dead_nodes: list[DeadNodeStatus]  # The unreleased ones, and then those of the last day.


class Failures(NamedTuple):
    """Jobs that are alike in these five columns. A page may need tens of thousands of these."""

    state: str
    queue: str
    worker: str
    cause: str
    raised_in: str | None
    jobs: int
    recent: int  # Those that have failed in the last few minutes.
    # As the database's driver gives them.
    first_failed: datetime | str | None
    last_failed: datetime | str | None


@dataclass(frozen=True)
class DeadLetters:
    """Discarded jobs that failed alike."""

    worker: str
    cause: str
    raised_in: str | None
    count: int
    queues: list[str]
    first_seen: datetime
    last_seen: datetime


@dataclass
class Tally:
    """Some failed jobs."""

    retrying: int = 0
    discarded: int = 0
    recent: int = 0  # Those of either kind that have failed in the last few minutes.
    last_failed: datetime = _LONG_AGO

    @property
    def is_current(self) -> bool:
        """Otherwise they are only old dead letters."""
        return bool(self.recent or self.retrying)

    @property
    def urgency(self) -> tuple[int, int, datetime]:
        return self.recent, self.retrying, self.last_failed

    def add(self, group: Failures, last_failed: datetime) -> None:
        if group.state == "discarded":
            self.discarded += group.jobs
        else:
            self.retrying += group.jobs
        self.recent += group.recent
        self.last_failed = max(self.last_failed, last_failed)


@dataclass
class Trouble:
    """One worker's failed jobs in one queue."""

    total: Tally = field(default_factory=Tally)
    # By text, and by where it was raised.
    causes: dict[tuple[str, str | None], Tally] = field(default_factory=lambda: defaultdict(Tally))


def status() -> Status:
    """The nodes, and each queue that has jobs or a pause, or has run a job in the last day."""
    db = database()
    live = live_nodes(db)
    nodes = list(live.defer("workers").order_by("id"))
    working = [node for node in nodes if node.trouble != "stalled"]
    paused = pauses.paused(db)
    counts, waits = _depths(db)
    names = {*counts, *paused, *_recent_queues()}.union(*(node.queues for node in nodes))
    queues = [
        QueueStatus(
            name=name,
            **{state: counts[name][state] for state in COUNTED_STATES},
            oldest_wait=round(waits[name], 3),
            paused="" in paused.get(name, ()),
            paused_workers=sorted(filter(None, paused.get(name, ()))),
            served=any(node.serves(name) for node in working),
        )
        for name in sorted(names)
    ]
    return Status(queues, _describe(db, nodes), [*_lost_nodes(db), *_dead_nodes()])


def known_queues() -> set[str]:
    """The queues that have ever run a job or have one due. This counts nothing, so it is quick."""
    ever = models.Total.objects.filter(minute=totals.ALL_TIME).values_list("queue", flat=True)
    return {*ever.distinct(), *database().distinct("queue", _jobs("available"))}


def failing() -> list[Failures]:
    """The jobs whose last attempt failed and that nobody cancelled, what fails now first."""
    groups = [group for state in FAILED_STATES for group in _failures(state)]
    uncancelled = [group for group in groups if not group.cause.startswith(CANCELLATION)]
    return sorted(
        uncancelled, key=lambda each: (-each.recent, each.state == "discarded", -each.jobs)
    )


def troubles(groups: Iterable[Failures]) -> dict[tuple[str, str], Trouble]:
    """What `failing` gave, summed by queue and worker."""
    db = database()
    found: dict[tuple[str, str], Trouble] = defaultdict(Trouble)
    for group in groups:
        trouble = found[group.queue, group.worker]
        last_failed = _moment(db, group.last_failed)
        trouble.total.add(group, last_failed)
        trouble.causes[group.cause, group.raised_in].add(group, last_failed)
    return dict(found)


def cannot_run(groups: Iterable[Failures]) -> Counter[str]:
    """Of what `failing` gave, the unfinished jobs by queue that the deployed code cannot run."""
    found = Counter[str]()
    for group in groups:
        if group.cause.startswith(CANNOT_RUN) and group.state != "discarded":
            found[group.queue] += group.jobs
    return found


def dead_letters(queue: str | None = None, *, limit: int | None = None) -> list[DeadLetters]:
    """Discarded jobs by worker, cause and where it was raised, what fails now first."""
    db = database()
    alike: dict[tuple[str, str, str], list[Failures]] = defaultdict(list)
    for group in _failures("discarded"):
        if not queue or group.queue == queue:
            alike[group.worker, group.cause, group.raised_in or ""].append(group)
    latest = {key: max(_moment(db, g.last_failed) for g in groups) for key, groups in alike.items()}
    recent = {key: sum(group.recent for group in groups) for key, groups in alike.items()}
    ranked = sorted(alike, key=lambda key: (recent[key], latest[key], key), reverse=True)
    return [
        DeadLetters(
            worker=key[0],
            cause=key[1],
            raised_in=key[2] or None,
            count=sum(group.jobs for group in alike[key]),
            queues=sorted(group.queue for group in alike[key]),
            first_seen=as_django_time(min(_moment(db, g.first_failed) for g in alike[key])),
            last_seen=as_django_time(latest[key]),
        )
        for key in ranked[:limit]
    ]


def _failures(state: str) -> list[Failures]:
    alike = "worker, cause, queue, raised_in"  # The order of the index, so nothing is sorted.
    rows = database().rows(
        f"""SELECT queue, worker, cause, raised_in, COUNT(*),
            COUNT(CASE WHEN failed_at >= ? THEN 1 END), MIN(failed_at), MAX(failed_at)
        FROM moul_job @index(moul_failed) WHERE state = '{state}' AND cause IS NOT NULL
        GROUP BY {alike}""",
        datetime.fromtimestamp(totals.first_recent_minute() * 60, UTC),
    )
    return [Failures(state, *row) for row in rows]


def _moment(db: Database, stored: datetime | str | None) -> datetime:
    return db.moment(stored) if stored else _LONG_AGO


def _jobs(state: str) -> str:
    return f"moul_job @index({_INDEXES[state]}) WHERE state = '{state}'"


def _depths(db: Database) -> tuple[dict[str, Counter[str]], dict[str, float]]:
    """Each queue's jobs by state, and the seconds for which its longest-due job has been due."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    due_times = _first_held(db)
    for state in COUNTED_STATES:
        earliest = "MIN(scheduled_at)" if state in _STATES_THAT_FALL_DUE else "NULL"
        sql = f"SELECT queue, COUNT(*), {earliest} FROM {_jobs(state)} GROUP BY queue"
        for queue, count, due in db.rows(sql):
            counts[queue][state] = count
            due_times.append((queue, due))
    waits: dict[str, float] = defaultdict(float)
    for queue, due in due_times:
        if due:
            waits[queue] = max(waits[queue], time.time() - db.moment(due).timestamp())
    return counts, waits


def _first_held(db: Database) -> list[tuple[str, datetime | str | None]]:
    """When each queue's first job that a limit or a pause holds back fell due.

    A job that waits for other jobs or for an event is not yet due, so it is not late.
    """
    is_held = "gate IS NOT NULL AND run_when IS NULL AND waits_for IS NULL"
    sql = f"""SELECT name, (
            SELECT scheduled_at FROM {_jobs("waiting")} AND queue = name AND {is_held}
            ORDER BY scheduled_at LIMIT 1
        ) FROM (SELECT DISTINCT queue AS name FROM {_jobs("waiting")}) AS queues"""
    return list(db.rows(sql))


def _recent_queues() -> Iterable[str]:
    first_minute = (time.time() - IDLE_QUEUES_SHOWN_FOR.total_seconds()) // 60
    recent = models.Total.objects.filter(minute__gt=first_minute)
    return recent.values_list("queue", flat=True).distinct()


def _describe(db: Database, nodes: "list[models.Node]") -> list[NodeStatus]:
    running: dict[str, dict[str, int]] = defaultdict(dict)
    for node, worker, count in db.rows(
        f"""SELECT attempted_by, worker, COUNT(*) FROM {_jobs("executing")}
        GROUP BY attempted_by, worker ORDER BY 3 DESC, 2"""
    ):
        running[node][worker] = count
    return [
        NodeStatus(
            id=node.id,
            host=node.host,
            pid=node.pid,
            queues=node.queues,
            concurrency=node.concurrency,
            started_at=node.started_at.astimezone(UTC).isoformat(),
            running=running[node.id],
            trouble=node.trouble,
        )
        for node in nodes
    ]


def _lost_nodes(db: Database) -> list[DeadNodeStatus]:
    """Only a running worker records a death, and the one that died may have been the last."""
    nodes = list(lost(db).defer("workers").order_by("-lease_ends"))
    held = defaultdict(list)
    if nodes:
        sql = f"SELECT attempted_by, id, worker FROM {_jobs('executing')} AND attempted_by @in_list"
        for node_id, job_id, worker in db.rows(sql, [node.id for node in nodes]):
            held[node_id].append({"id": job_id, "worker": worker})
    return [
        DeadNodeStatus(
            id=node.id,
            host=node.host,
            pid=node.pid,
            died_at=last_heard(node).isoformat(),
            reason="not heard from since",
            held=len(held[node.id]),
            running=held[node.id][:MAX_LISTED],
            released=False,
        )
        for node in nodes
    ]


def _dead_nodes() -> list[DeadNodeStatus]:
    deaths = models.DeadNode.objects.filter(died_at__gt=timezone.now() - DEATHS_SHOWN_FOR)
    return [
        DeadNodeStatus(
            id=node.id,
            host=node.host,
            pid=node.pid,
            died_at=node.died_at.astimezone(UTC).isoformat(),
            reason=node.reason,
            held=node.held,
            running=node.running,
            released=True,
        )
        for node in deaths.order_by("-died_at")
    ]
