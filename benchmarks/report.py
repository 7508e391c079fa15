"""The figures and the targets, as Markdown."""

import math
from collections.abc import Iterable

from benchmarks.plan import ENTRANTS, TARGETS, Target

Results = dict[tuple[str, str, str], dict[str, float]]  # (db, case, metric) → entrant → figure

DATABASES = {"sqlite": "SQLite", "postgres": "PostgreSQL", "mariadb": "MariaDB", "redis": "Redis"}


def show(figure: float | None) -> str:
    if figure is None:
        return ""
    if math.isinf(figure):
        return "no rerun"
    return f"{float(f'{figure:.3g}'):,g}"


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def figures_table(results: Results, db: str) -> str:
    rows = {f"{case}, {metric}": row for (on, case, metric), row in results.items() if on == db}
    measured = {name for row in rows.values() for name in row}
    names = [entrant.name for entrant in ENTRANTS if entrant.db == db and entrant.name in measured]
    cells = ([label, *(show(row.get(name)) for name in names)] for label, row in rows.items())
    return table([DATABASES[db], *names], cells)


def judge(target: Target, results: Results) -> list[str] | None:
    """The target's row, or None if our side of it was not measured."""
    db, case, metric, sign, bound, against, against_case, ours = target
    figure = results.get((db, case, metric), {}).get(ours)
    if figure is None:
        return None
    cells = [DATABASES[db], f"{ours}: {case}, {metric}", f"{sign} {bound}"]
    if against:
        cells[-1] += f" of {against}" + (f", {against_case}" if against_case else "")
        peer = against.removeprefix("best ")
        names = [peer] if peer == against else [peer, f"{peer} tuned"]
        row = results.get((db, against_case or case, metric), {})
        if not (theirs := [row[name] for name in names if name in row]):
            return [*cells, "", f"{peer} not measured"]
        figure /= max(theirs) if sign == "≥" else min(theirs)
    met = figure >= bound if sign == "≥" else figure <= bound
    return [*cells, show(figure), "met" if met else "**missed**"]


def markdown(results: Results) -> str:
    tables = [figures_table(results, db) for db in dict.fromkeys(db for db, _, _ in results)]
    in_order = sorted(TARGETS, key=lambda target: list(DATABASES).index(target.db))
    if rows := [row for target in in_order if (row := judge(target, results))]:
        tables.append(table(["Database", "Figure", "Target", "Measured", "Verdict"], rows))
    return "\n\n".join(tables)
