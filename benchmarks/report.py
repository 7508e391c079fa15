"""The figures and the targets, as Markdown."""

import math
import os
import platform
import sqlite3
from collections.abc import Iterable
from importlib.metadata import distributions
from itertools import product

from benchmarks.plan import CASES, DATABASES, EMPTY, ENTRANTS, FLOWS, MEMORY, ORM, ROWS, Row
from benchmarks.results import Results
from benchmarks.targets import KEPT, TARGETS, Target
from benchmarks.trial import SERVER_CPU

PACKAGES = {
    "celery",
    "dbos",
    "django",
    "django-absurd",
    "django-tasks-db",
    "honker",
    "huey",
    "pgqueuer",
    "potatoq",
    "procrastinate",
    "wagtail",
}
LABELS = {
    "loop": "Bare loop",
    "moul atomic": "moul, atomic=True",
    "moul batch": "moul, batch handler",
    "moul tuned": "moul, tuned settings",
    "moul-celery": "moul, running Celery's tasks",
    "moul-tasks": "moul, through django.tasks",
    "moul-tasks baseline": "moul baseline, through django.tasks",
    "dbos tuned": "DBOS tuned",
}


def show(figure: float | None) -> str:
    """To three significant digits."""
    if figure is None:
        return ""
    if math.isinf(figure):
        return "no rerun"
    return f"{float(f'{figure:.3g}'):,g}"


def label(name: str) -> str:
    return LABELS.get(name, name)


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def section_table(results: Results, section: str) -> str:
    rows = [row for row in ROWS if CASES[row.case].section == section and results.count(row)]
    if not rows:
        return ""
    metrics = {
        (row.case, metric): f"{CASES[row.case].title}, {metric}"
        for row in rows
        for metric in results.figures(row)
        if metric != SERVER_CPU
    }
    measured = {(row.db, row.name) for row in rows}
    names = dict.fromkeys(entrant.name for entrant in ENTRANTS)
    entrants = [(db, name) for db in DATABASES for name in names if (db, name) in measured]

    def cell(db: str, name: str, case: str, metric: str) -> str:
        return show(results.figures(Row(case, db, name)).get(metric))

    if section not in (ORM, FLOWS, EMPTY, MEMORY):  # Many cases, so they run down the page.
        header = ["", *(f"{DATABASES[db]}: {label(name)}" for db, name in entrants)]
        lines = [
            [title, *(cell(*entrant, *metric) for entrant in entrants)]
            for metric, title in metrics.items()
        ]
        return table(header, lines)
    lines = []
    for db in dict.fromkeys(db for db, _ in entrants):
        lines.append([f"**{DATABASES[db]}**", *[""] * len(metrics)])
        for name in (name for on, name in entrants if on == db):
            lines.append([label(name), *(cell(db, name, *metric) for metric in metrics)])
    return table(["", *metrics.values()], lines)


def server_table(results: Results) -> str:
    """For our own rows, on the quick servers: the slow profile's waits cost CPU of their own."""
    servers = ("postgres", "mariadb")
    lines = []
    for case, name in product(CASES, ("moul", "moul atomic")):
        costs = [results.figures(Row(case, db, name)).get(SERVER_CPU) for db in servers]
        if any(costs):
            lines.append([CASES[case].title, label(name), *map(show, costs)])
    return table(["", "", *(DATABASES[db] for db in servers)], lines) if lines else ""


def target_line(target: Target, results: Results) -> list[str]:
    unit = "x" if target.theirs else ""
    sign = "≤" if target.is_upper_bound else "≥"
    cells = [target.title, DATABASES[target.db], f"{sign} {target.bound:g}{unit}"]
    verdict = target.judge(results)
    if not verdict:
        return [*cells, "", "", "", "not measured"]
    figures = "; ".join(f"{label(row.name)} {show(value)}" for row, value in verdict.rows.items())
    trials = min(map(results.count, verdict.rows))
    outcome = "met" if verdict.is_met else "**missed**"
    return [*cells, f"{show(verdict.value)}{unit}", figures, str(trials), outcome]


def targets_table(targets: list[Target], results: Results) -> str:
    header = ["", "Database", "Target", "Measured", "Figures", "Trials", "Verdict"]
    lines = [target_line(target, results) for target in targets if target.was_tried(results)]
    return table(header, lines) if lines else ""


def conditions(results: Results) -> str:
    versions = {each.name.lower(): each.version for each in distributions()}
    packages = ", ".join(f"{name} {versions[name]}" for name in sorted(PACKAGES & versions.keys()))
    counts = [len(trials) for trials in results.trials.values()] or [0]
    return (
        f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, "
        f"SQLite {sqlite3.sqlite_version}; {packages}.\n"
        f"{len(results.trials)} rows from {sum(counts)} trials. Each figure is the median of its "
        f"row's trials, of which there are at most {max(counts)}."
    )


def markdown(results: Results) -> str:
    sections = dict.fromkeys(case.section for case in CASES.values())
    parts = {section: section_table(results, section) for section in sections}
    parts["The database server's CPU, µs for each job or flow"] = server_table(results)
    parts["Targets"] = targets_table(TARGETS, results)
    parts["What must be kept"] = targets_table(KEPT, results)
    parts["Trials that failed"] = "\n".join(
        f"- {row.case}, {row.name} on {row.db}: {why}" for row, why in results.failures.items()
    )
    body = [f"## {title}\n\n{text}" for title, text in parts.items() if text]
    return "\n\n".join([conditions(results), *body]) + "\n"
