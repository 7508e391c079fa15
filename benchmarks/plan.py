"""Who is measured, and on what. Cases run in this order, so the headline comes first."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

DATABASES = {
    "sqlite": "SQLite",
    "postgres": "PostgreSQL",
    "mariadb": "MariaDB",
    "sqlite-slow": "SQLite, slow",
    "postgres-slow": "PostgreSQL, slow",
}
MAIN = ("sqlite", "postgres")
QUICK = (*MAIN, "mariadb")
SQLITE = ("sqlite", "sqlite-slow")
POSTGRES = ("postgres", "postgres-slow")


class Entrant(NamedTuple):
    """A queue and the way it is set up.

    With no variant it has its own defaults and Django's stock database settings. "tuned" has the
    best options that we found and the tuned settings; for us, only those settings. "atomic" and
    "batch" are kinds of handler, and "baseline" is another checkout of django-moul.
    """

    peer: str
    variant: str
    databases: tuple[str, ...]
    backlog: int  # About as many empty jobs as it runs in a second.

    @property
    def name(self) -> str:
        return f"{self.peer.replace('_', '-')} {self.variant}".strip()


ANY = tuple(DATABASES)
ENTRANTS = [
    Entrant("loop", "", ANY, 60_000),
    Entrant("moul", "", ANY, 50_000),
    Entrant("moul", "baseline", ANY, 50_000),
    Entrant("moul", "atomic", ANY, 50_000),
    Entrant("moul", "batch", ANY, 50_000),
    Entrant("moul", "tuned", ANY, 50_000),
    Entrant("moul_tasks", "", ANY, 20_000),
    Entrant("moul_tasks", "baseline", ANY, 20_000),
    Entrant("moul_celery", "", ANY, 5_000),
    Entrant("huey", "", ("sqlite",), 4_000),
    Entrant("huey", "", ("sqlite-slow",), 400),
    Entrant("huey", "tuned", SQLITE, 15_000),
    Entrant("honker", "", SQLITE, 2_000),
    Entrant("honker", "tuned", SQLITE, 2_000),
    Entrant("pgqueuer", "", POSTGRES, 6_000),
    Entrant("pgqueuer", "tuned", POSTGRES, 20_000),
    Entrant("procrastinate", "", POSTGRES, 700),
    Entrant("procrastinate", "tuned", POSTGRES, 900),
    Entrant("celery", "", POSTGRES, 1_500),
    Entrant("celery", "tuned", POSTGRES, 2_000),
    Entrant("potatoq", "", ("sqlite", *POSTGRES), 1_500),
    Entrant("django_tasks_db", "", ANY, 400),
    Entrant("django_tasks_db", "tuned", ANY, 800),
    Entrant("dbos", "tuned", ("sqlite", *POSTGRES), 400),
    Entrant("django_absurd", "tuned", POSTGRES, 300),
]

# Groups of entrants, by name. Each takes part on the databases that it supports.
OURS = ("moul", "moul baseline")
OUR_TASKS = ("moul-tasks", "moul-tasks baseline")
OUR_CELERY = ("moul-celery",)
OUR_VARIANTS = ("moul atomic", "moul batch", "moul tuned")
# These run tasks that are written for Celery, at their defaults, on every case in the ORM section.
CELERY_TASKS = ("celery", "potatoq")
DEFAULT_PEERS = ("huey", "honker", "pgqueuer", "procrastinate", "django-tasks-db", *CELERY_TASKS)
TUNED_PEERS = tuple(f"{name} tuned" for name in DEFAULT_PEERS)
FASTEST_TUNED = ("huey tuned", "pgqueuer tuned")
FLOW_PEERS = ("dbos tuned", "django-absurd tuned")

# The sections of the report.
ORM = "Jobs that use the ORM"
FLOWS = "Flows"
SHAPES = "Flows of other shapes"
CLUSTER = "Several nodes of 20 slots, with jobs of 0.2 s over 1,000 keys"
KINDS = "Kinds of job"
EMPTY = "Empty jobs"
OTHER = "Other workloads"
MEMORY = "Memory"


@dataclass
class Case:
    section: str
    title: str
    measure: str
    who: dict[str, tuple[str, ...]]  # The entrants' names on each database.
    jobs: int = 60_000  # An entrant with a smaller backlog gets that instead.
    fields: dict[str, Any] = field(default_factory=dict)  # For the Trial.
    # Fields for some entrants only, by their peer or their variant.
    overrides: dict[str, dict[str, Any]] = field(default_factory=dict)
    is_repeated: bool = True  # False for a dear case whose figure hardly varies.

    def entrants(self, db: str) -> list[Entrant]:
        names = self.who.get(db, ())
        return [each for each in ENTRANTS if each.name in names and db in each.databases]

    def trial_fields(self, entrant: Entrant) -> dict[str, Any]:
        common = {"measure": self.measure, "jobs": min(self.jobs, entrant.backlog)}
        own = self.overrides.get(entrant.peer, {}) | self.overrides.get(entrant.variant, {})
        return common | self.fields | own


def on(databases: tuple[str, ...], *names: str) -> dict[str, tuple[str, ...]]:
    return dict.fromkeys(databases, names)


def workload(title: str, jobs: int, *peers: str, **fields: Any) -> Case:
    return Case(OTHER, title, "drain", on(MAIN, *peers), jobs, fields)


def orm(title: str, body: str, jobs: int, *peers: str, **more: Any) -> Case:
    who = on(QUICK, "loop", *OURS) | on(MAIN, "loop", *OURS, *OUR_CELERY, *CELERY_TASKS, *peers)
    return Case(ORM, title, "orm_drain", who, jobs, {"body": body}, **more)


def flow(title: str, body: str, jobs: int, *peers: str) -> Case:
    who = on((*QUICK, "postgres-slow"), *OURS, *peers)
    return Case(FLOWS, title, "whole_backlog", who, jobs, {"body": body, "concurrency": 50})


def shape(title: str, body: str, jobs: int) -> Case:
    who = on((*QUICK, "postgres-slow"), *OURS)
    fields = {"body": body, "concurrency": 50}
    return Case(SHAPES, title, "whole_backlog", who, jobs, fields, is_repeated=False)


def clusters(name: str, title: str, **fields: Any) -> dict[str, Case]:
    slots = 20
    return {
        f"{name}-{nodes}": Case(
            CLUSTER,
            f"{title} on {nodes}",
            "cluster",
            on(("postgres-slow",), "moul"),
            jobs=25 * slots * nodes,  # Five seconds' worth.
            fields={"body": "slow", "processes": nodes, "concurrency": slots, "keys": 1000}
            | fields,
            is_repeated=nodes > 1,
        )
        for nodes in (1, 4, 16)
    }


def kind(title: str, jobs: int, names: tuple[str, ...] = OURS, **fields: Any) -> Case:
    return Case(KINDS, title, "whole_backlog", on(QUICK, *names), jobs, fields)


CASES = {
    "orm-insert": Case(
        ORM,
        "One insert",
        "orm_drain",
        on(QUICK, "loop", *OURS, *OUR_VARIANTS, *OUR_CELERY, *DEFAULT_PEERS, *TUNED_PEERS)
        | on(("sqlite-slow", "postgres-slow"), "loop", "moul", "moul atomic"),
        jobs=10_000,
        fields={"body": "insert"},
        overrides={"batch": {"jobs": 30_000}, "pgqueuer": {"jobs": 5_000}},
    ),
    "orm-read": orm("Reading 100 rows", "read", 2_000),
    "template": orm("Rendering a template", "template", 1_500),
    "orm-call": orm(
        "A query, a 20 ms call and an update",
        "call",
        600,
        *FASTEST_TUNED,
        overrides={"tuned": {"concurrency": 10}},  # As many threads as we have by default.
    ),
    "flow-steps": flow("Three steps", "steps", 6_000, *FLOW_PEERS),
    "flow-sleep": flow("A step, a sleep of 10 ms, a step", "sleep", 2_000, *FLOW_PEERS),
    "flow-event": flow("A step, a later event, a step", "event", 1_200, *FLOW_PEERS),
    "flow-child": flow("A step, a child, a step", "child", 1_200, "dbos tuned"),
    "resume": Case(
        FLOWS,
        "From the event to the resumed line",
        "resume",
        on(MAIN, "moul", "dbos tuned"),
        jobs=30,
        fields={"body": "wait"},
    ),
    **clusters("plain", "Plain"),
    **clusters("limited", "Limited", rule="limited"),
    **clusters("rated", "Rated", rule="rated"),
    **clusters("fair", "Fair", rule="fair"),
    **clusters("parents", "A parent with one child", body="slow_child"),
    "fan-out": shape("20 children at once", "fan_out", 150),
    "event-loop": shape("A loop of 5 events", "event_loop", 120),
    "saga": shape("A saga of 4 children, half of them undone", "saga", 120),
    "long-journal": shape("200 steps and 10 sleeps", "long_journal", 20),
    "nested": shape("Children 4 deep", "nested", 100),
    "kind-plain": kind("Empty", 30_000),
    "kind-insert": kind("One insert", 3_000, ("moul", "moul atomic"), body="insert"),
    "kind-limited": kind("Limited, 1,000 keys", 4_000, rule="limited", keys=1000),
    "kind-rated": kind("Rated, 1,000 keys", 4_000, rule="rated", keys=1000),
    "kind-fair": kind("Fair, 10,000 keys", 30_000, rule="fair", keys=10_000),
    "batch-keys-few": kind("A batch key for each of 300", 300, ("moul",), rule="batched"),
    "batch-keys-many": kind("A batch key for each of 3,000", 3_000, ("moul",), rule="batched"),
    "drain": Case(
        EMPTY,
        "Drain",
        "drain",
        on(MAIN, *OURS, *OUR_TASKS, *FASTEST_TUNED) | on(("mariadb",), *OURS),
    ),
    "drain-async": Case(
        EMPTY,
        "Drain, async",
        "drain",
        on(MAIN, *OURS),
        fields={"handler": "async"},
    ),
    "enqueue": Case(
        EMPTY,
        "Enqueue",
        "enqueue",
        on(QUICK, *OURS, "huey", "pgqueuer"),
    ),
    "bulk": Case(EMPTY, "Bulk enqueue", "bulk", on(MAIN, *OURS, "pgqueuer")),
    "latency": Case(
        EMPTY,
        "From the call to the start",
        "latency",
        on(MAIN, *OURS, "pgqueuer"),
        jobs=50,
        overrides={"pgqueuer": {"handler": "async"}},  # Its best.
    ),
    "long-arguments": workload("100 KB of arguments", 3_000, *OURS, padding=100_000),
    "failing": workload("Every job fails", 6_000, *OURS, body="fail"),
    "enqueue-beside-drain": Case(
        OTHER, "Enqueueing beside a drain", "enqueue_beside_drain", on(("sqlite",), *OURS)
    ),
    "site-writes": Case(OTHER, "The site's writes beside a drain", "site", on(MAIN, "moul")),
    "site-writes-orm": Case(
        OTHER,
        "The site's writes beside ORM jobs",
        "site",
        on(MAIN, "moul"),
        jobs=8_000,
        fields={"body": "insert"},
    ),
    "crash": Case(
        OTHER,
        "From `kill -9` to the rerun",
        "crash",
        on(QUICK, "moul"),
        jobs=1,
        fields={"body": "hang_once"},
    ),
    "idle": Case(MEMORY, "Idle on a bare site", "idle", on(("sqlite",), *OURS), jobs=1),
    "idle-wagtail": Case(
        MEMORY,
        "Idle on a Wagtail site",
        "idle",
        on(("sqlite",), *OURS),
        jobs=1,
        fields={"worker_settings": "benchmarks.wagtail_settings"},
        is_repeated=False,
    ),
    "memory-growth": Case(
        MEMORY,
        "Growth from job 15,000 to 150,000",
        "memory_growth",
        on(MAIN, "moul"),
        fields={"jobs": 150_000},
        is_repeated=False,
    ),
    "io": workload("A 10 ms wait, 100 threads", 8_000, *OURS, body="wait_10ms", concurrency=100),
    "io-async": workload(
        "A 10 ms wait, 1,000 async",
        20_000,
        *OURS,
        body="wait_10ms",
        concurrency=1000,
        handler="async",
    ),
    "cpu-bound": workload(
        "CPU-bound, 2 processes", 350, *OURS, body="compute", concurrency=2, processes=2
    ),
    "quick-and-slow": workload("One in 100 takes 50 ms", 15_000, *OURS, body="mixed"),
    "queues": workload("100 queues", 25_000, *OURS, queues=100),
    "priorities": workload("10 priorities", 25_000, *OURS, priorities=10),
    "history": workload(
        "Beside 50,000 finished and 50,000 future jobs", 40_000, *OURS, history=50_000
    ),
}


class Row(NamedTuple):
    """One entrant's part in one case on one database: what a trial measures."""

    case: str
    db: str
    name: str


ROWS = {
    Row(name, db, entrant.name): entrant
    for name, case in CASES.items()
    for db in DATABASES
    for entrant in case.entrants(db)
}
