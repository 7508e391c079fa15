"""What we aim for, and whether a run has met it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.plan import CASES, DEFAULT_PEERS, FLOW_PEERS, MAIN, QUICK, Row
from benchmarks.results import Results


class Figure(NamedTuple):
    """The best value of a metric among these entrants in a case."""

    case: str
    names: tuple[str, ...]
    metric: str


def figure(case: str, *names: str, metric: str = "jobs/s") -> Figure:
    return Figure(case, names or ("moul",), metric)


class Verdict(NamedTuple):
    value: float  # Our figure or, if the target compares, its ratio to theirs.
    is_met: bool
    rows: dict[Row, float]  # Our figure, and then theirs.


@dataclass(frozen=True)
class Target:
    title: str
    db: str
    bound: float
    ours: Figure
    theirs: Figure | None = None

    @property
    def is_upper_bound(self) -> bool:
        return not self.ours.metric.endswith("/s")

    def was_tried(self, results: Results) -> bool:
        return bool(self._measured(self.ours, results))

    def judge(self, results: Results) -> Verdict | None:
        """None if a side of the comparison was not measured, or ended no job."""
        rows = {}
        for side in filter(None, (self.ours, self.theirs)):
            measured = self._measured(side, results)
            if not measured:
                return None
            best = (min if self.is_upper_bound else max)(measured, key=measured.__getitem__)
            rows[best] = measured[best]
        ours, *theirs = rows.values()
        if theirs == [0]:
            return None
        value = ours / theirs[0] if theirs else ours
        is_met = value <= self.bound if self.is_upper_bound else value >= self.bound
        return Verdict(value, is_met, rows)

    def _measured(self, side: Figure, results: Results) -> dict[Row, float]:
        rows = [Row(side.case, self.db, name) for name in side.names]
        return {row: results.figures(row)[side.metric] for row in rows if results.count(row)}


def aim(title: str, ours: Figure, theirs: Figure | None, bounds: dict[str, float]) -> list[Target]:
    return [Target(title, db, bound, ours, theirs) for db, bound in bounds.items()]


def insert(*names: str) -> Figure:
    return figure("orm-insert", *names)


def against_peers(case: str, quick: float, slow: float) -> list[Target]:
    title = f"{CASES[case].title}, against the best peer"
    bounds = {"postgres": quick, "postgres-slow": slow}
    return aim(title, figure(case), figure(case, *FLOW_PEERS), bounds)


def against_baseline(case: str, bounds: dict[str, float], metric: str = "jobs/s") -> list[Target]:
    title = f"{CASES[case].title}, against the baseline"
    ours, theirs = figure(case, metric=metric), figure(case, "moul baseline", metric=metric)
    return aim(title, ours, theirs, bounds)


def against_case(case: str, other: str, bounds: dict[str, float]) -> list[Target]:
    title = f"{CASES[case].title}, against “{CASES[other].title}”"
    return aim(title, figure(case), figure(other), bounds)


WAITING_FLOWS = ("flow-sleep", "flow-event", "flow-child")

TARGETS = [
    *aim(
        "One insert, against the best default peer",
        insert(),
        insert(*DEFAULT_PEERS),
        {"sqlite": 4, "postgres": 7},
    ),
    Target(
        "`atomic=True`, against the bare loop",
        "postgres",
        0.35,
        insert("moul atomic"),
        insert("loop"),
    ),
    *(
        Target(
            f"{CASES[case].title} as a Celery task, against Celery",
            "postgres",
            bound,
            figure(case, "moul-celery"),
            figure(case, "celery"),
        )
        for case, bound in (("orm-insert", 4), ("template", 1))
    ),
    *against_peers("flow-sleep", quick=3, slow=4),
    *against_peers("flow-event", quick=3, slow=4),
    *against_peers("flow-child", quick=8, slow=8),
    *(
        target
        for case in WAITING_FLOWS
        for target in against_baseline(case, {"sqlite": 2, "mariadb": 2})
    ),
    Target(
        "From the event to the resumed line",
        "postgres",
        1,
        figure("resume", metric="p50 ms"),
        figure("resume", "dbos tuned", metric="p50 ms"),
    ),
    *against_case("limited-16", "plain-16", {"postgres-slow": 0.85}),
    *against_case("rated-16", "plain-16", {"postgres-slow": 0.85}),
    *against_case("fair-16", "plain-16", {"postgres-slow": 0.85}),
    Target(
        "A parent with one child on 4, of the 400 a second that the slots allow",
        "postgres-slow",
        0.8 * 400,
        figure("parents-4"),
    ),
    # If the cost is linear, ten times the jobs run at about the same rate.
    *against_case("batch-keys-many", "batch-keys-few", dict.fromkeys(QUICK, 0.8)),
    *against_case("kind-fair", "kind-plain", dict.fromkeys(QUICK, 0.5)),
]

# What a change must keep: nine tenths of the baseline's rate, or these shares for jobs that do no
# real work, whose speed is worth less than simple code.
SHARES_KEPT = {"drain": 0.75, "drain-async": 0.75, "kind-plain": 0.75, "failing": 0.5}
SHARES_KEPT |= dict.fromkeys(("queues", "priorities", "history", "kind-fair"), 0.75)

KEPT = [
    target
    for name, case in CASES.items()
    for db, names in case.who.items()
    if "moul baseline" in names and case.measure not in ("idle", "latency")
    for target in against_baseline(name, {db: SHARES_KEPT.get(name, 0.9)})
]
KEPT += against_baseline("latency", dict.fromkeys(MAIN, 1.1), metric="p50 ms")
KEPT += aim(
    "Drain of tasks, against the baseline",
    figure("drain", "moul-tasks"),
    figure("drain", "moul-tasks baseline"),
    dict.fromkeys(MAIN, 0.75),
)
for name, metric, bound, databases in [
    ("crash", "s", 2, QUICK),
    ("memory-growth", "%", 10, MAIN),
    ("site-writes", "p99 ms", 50, MAIN),
    ("site-writes", "errors", 0, MAIN),
    ("site-writes-orm", "p99 ms", 50, MAIN),
    ("site-writes-orm", "errors", 0, MAIN),
]:
    title = f"{CASES[name].title}, {metric}"
    KEPT += aim(title, figure(name, metric=metric), None, dict.fromkeys(databases, bound))


def close_calls(results: Results, within: float) -> list[Row]:
    """The rows behind each verdict, met or missed, that noise of that share could turn."""
    rows = []
    for target in TARGETS + KEPT:
        verdict = target.judge(results)
        if verdict and math.isclose(verdict.value, target.bound, rel_tol=within) and target.bound:
            rows += verdict.rows
    return rows
