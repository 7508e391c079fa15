"""Who is measured, on what, and what we aim for."""

from collections.abc import Callable
from typing import Any, NamedTuple

SYNC, BOTH, ASYNC_FIRST = ("sync",), ("sync", "async"), ("async", "sync")


class Entrant(NamedTuple):
    db: str
    peer: str
    tuned: bool
    backlog: int  # Enough empty jobs for about a second of work.
    handlers: tuple[str, ...] = SYNC  # The first is used where a case names none.

    @property
    def name(self) -> str:
        return self.peer.replace("_", "-") + (" tuned" if self.tuned else "")


ENTRANTS = [
    Entrant("sqlite", "moul", False, 60_000, BOTH),
    Entrant("sqlite", "moul", True, 60_000),
    Entrant("sqlite", "moul_tasks", False, 10_000),
    Entrant("sqlite", "huey", False, 4_000),
    Entrant("sqlite", "huey", True, 15_000),
    Entrant("sqlite", "honker", False, 2_000, ASYNC_FIRST),
    Entrant("sqlite", "honker", True, 2_000, ASYNC_FIRST),
    Entrant("sqlite", "django_tasks_db", False, 300),
    Entrant("sqlite", "django_tasks_db", True, 700),
    Entrant("postgres", "moul", False, 50_000, BOTH),
    Entrant("postgres", "moul", True, 50_000),
    Entrant("postgres", "moul_tasks", False, 5_000),
    Entrant("postgres", "pgqueuer", False, 6_000, ASYNC_FIRST),
    Entrant("postgres", "pgqueuer", True, 20_000, ASYNC_FIRST),
    Entrant("postgres", "procrastinate", False, 700, ASYNC_FIRST),
    Entrant("postgres", "procrastinate", True, 700, ASYNC_FIRST),
    Entrant("postgres", "django_tasks_db", False, 150),
    Entrant("postgres", "django_tasks_db", True, 400),
    Entrant("mariadb", "moul", False, 20_000, BOTH),
    Entrant("redis", "celery", False, 1_500),
    Entrant("redis", "celery", True, 2_000),
]


def among(*names: str) -> Callable[[Entrant], bool]:
    return lambda entrant: entrant.name in names


def but(*names: str) -> Callable[[Entrant], bool]:
    return lambda entrant: entrant.name not in names


def on_main_databases(*names: str) -> Callable[[Entrant], bool]:
    return lambda entrant: entrant.name in names and entrant.db != "mariadb"


# We are measured at our defaults. "moul tuned" has the database settings of "django-tasks-db
# tuned", which the best peers' ORM jobs have too, and serves only to compare those like for like.
EVERYONE = but("moul tuned")
DEFAULTS = among("moul", "huey", "honker", "django-tasks-db", "pgqueuer", "procrastinate", "celery")
BEST = on_main_databases("moul", "huey tuned", "pgqueuer tuned")
BEST_BOTH_WAYS = on_main_databases(
    "moul", "moul tuned", "huey", "huey tuned", "pgqueuer", "pgqueuer tuned"
)
BEST_BUT_HUEY = on_main_databases("moul", "pgqueuer tuned")
TUNED_FOR_DRAINING = ("pgqueuer tuned", "procrastinate tuned")  # Otherwise as at their defaults.
OURS = on_main_databases("moul")


class Case:
    """A measure, who takes it, and the fields of their Trial. Without `jobs`, their backlog."""

    def __init__(self, measure: str, admits: Callable[[Entrant], bool], **fields: Any) -> None:
        self.admits, self.fields = admits, {"measure": measure, **fields}

    def includes(self, entrant: Entrant) -> bool:
        return self.admits(entrant) and self.fields.get("handler", "sync") in entrant.handlers


def workload(jobs: int, admits: Callable[[Entrant], bool] = BEST, **fields: Any) -> Case:
    return Case("drain", admits, jobs=jobs, **{"handler": "sync"} | fields)


CASES = {
    "drain": Case("drain", EVERYONE, handler="sync"),
    "drain-async": Case("drain", EVERYONE, handler="async"),
    "enqueue": Case("enqueue", but(*TUNED_FOR_DRAINING)),
    "bulk": Case("bulk", among("moul", "honker", "pgqueuer", "procrastinate")),
    "latency": Case("latency", but("moul tuned", "moul-tasks", *TUNED_FOR_DRAINING), jobs=100),
    "commit-latency": Case("commit_latency", among("moul"), jobs=200),
    "crash": Case("crash", DEFAULTS, jobs=1, handler="sync", body="hang_once"),
    "orm-write": workload(4_000, BEST_BOTH_WAYS, body="orm"),
    "orm-write-1-slot": workload(
        4_000, on_main_databases("moul", "moul tuned"), body="orm", concurrency=1
    ),
    "io-10ms": workload(6_000, body="wait_10ms", concurrency=100),
    "io-10ms-async": workload(15_000, body="wait_10ms", concurrency=1000, handler="async"),
    "burst-100ms": Case(
        "burst", BEST, jobs=1000, body="wait_100ms", concurrency=1000, handler="async"
    ),
    "cpu-bound": workload(400, body="compute", concurrency=2, processes=2),
    "100kb-arguments": workload(3_000, padding=100_000),
    "failing": workload(6_000, body="fail"),
    "quick-and-slow": workload(10_000, body="mixed", concurrency=10),
    "100-queues": workload(15_000, BEST_BUT_HUEY, queues=100),
    "priorities": workload(15_000, priorities=10),
    "enqueue-while-draining": Case("busy", BEST, handler="sync"),
    "site-writes": Case("site", BEST_BUT_HUEY, handler="sync"),
    "million-rows": Case("drain", OURS, history=1_000_000),
    "million-jobs": Case("memory", OURS, jobs=1_000_000),
}


class Target(NamedTuple):
    """A bound on our figure, or on its ratio to the figure of `against`."""

    db: str
    case: str
    metric: str
    sign: str
    bound: float
    against: str | None = None  # The name of an entrant, or "best PEER": default or tuned.
    against_case: str | None = None
    ours: str = "moul"


TARGETS = [
    Target("sqlite", "drain", "jobs/s", "≥", 3, "best huey"),
    Target("sqlite", "drain-async", "jobs/s", "≥", 3, "best huey", "drain"),
    Target("sqlite", "latency", "p50 ms", "≤", 0.5, "best honker"),
    Target("sqlite", "latency", "p50 ms", "≤", 0.1, "best huey"),
    Target("sqlite", "commit-latency", "p50 ms", "≤", 0.5),
    Target("sqlite", "commit-latency", "p99 ms", "≤", 1),
    Target("sqlite", "enqueue", "jobs/s", "≥", 5, "django-tasks-db"),
    Target("sqlite", "enqueue", "jobs/s", "≥", 5, "django-tasks-db tuned", ours="moul tuned"),
    Target("sqlite", "bulk", "jobs/s", "≥", 1.5, "best honker"),
    Target("sqlite", "orm-write", "jobs/s", "≥", 2, "best huey"),
    Target("sqlite", "orm-write", "jobs/s", "≥", 2, "best huey", ours="moul tuned"),
    Target("postgres", "drain", "jobs/s", "≥", 2.5, "best pgqueuer"),
    Target("postgres", "drain-async", "jobs/s", "≥", 2.5, "best pgqueuer"),
    Target("postgres", "latency", "p50 ms", "≤", 0.5, "best pgqueuer"),
    Target("postgres", "commit-latency", "p50 ms", "≤", 1),
    Target("postgres", "enqueue", "jobs/s", "≥", 1.25, "best pgqueuer"),
    Target("postgres", "bulk", "jobs/s", "≥", 1.5, "best pgqueuer"),
    Target("postgres", "orm-write", "jobs/s", "≥", 2, "best pgqueuer"),
    Target("postgres", "orm-write", "jobs/s", "≥", 2, "best pgqueuer", ours="moul tuned"),
]
for db in ("sqlite", "postgres"):
    TARGETS += [
        Target(db, "drain", "jobs/s", "≥", 15, "best django-tasks-db", ours="moul-tasks"),
        Target(db, "crash", "s", "≤", 2),
        Target(db, "burst-100ms", "s", "≤", 0.3),
        Target(db, "million-rows", "jobs/s", "≥", 0.8, "moul", "drain"),
        Target(db, "latency", "idle CPU %", "≤", 0.5),
        Target(db, "latency", "idle MB", "≤", 110),
        Target(db, "million-jobs", "growth % after the first tenth", "≤", 10),
        Target(db, "site-writes", "p99 ms", "≤", 50),
        Target(db, "site-writes", "errors", "≤", 0),
    ]
