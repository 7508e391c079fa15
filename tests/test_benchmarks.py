"""The benchmark's verdicts, on figures that are given rather than measured."""

import pytest

from benchmarks import report
from benchmarks.plan import DATABASES, ROWS, Row
from benchmarks.results import Results
from benchmarks.targets import KEPT, TARGETS


def verdict(title, case, metric, figures, db="sqlite"):
    """The report's last word on a target, given each entrant's trials."""
    results = Results()
    for name, values in figures.items():
        results.trials[Row(case, db, name)] = [{metric: value} for value in values]
    lines = report.markdown(results).splitlines()
    [line] = [line for line in lines if line.startswith(f"| {title} | {DATABASES[db]} |")]
    return line.split("|")[-2].strip(" *")


def test_every_target_is_about_rows_that_are_measured():
    for target in TARGETS + KEPT:
        for side in filter(None, (target.ours, target.theirs)):
            rows = {Row(side.case, target.db, name) for name in side.names}
            assert rows & ROWS.keys(), target


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        ({"moul": [400], "huey": [100], "honker": [50]}, "met"),
        ({"moul": [400], "huey": [50], "honker": [101]}, "missed"),
        ({"moul": [390, 9000, 380], "huey": [100]}, "missed"),
        ({"moul": [400]}, "not measured"),
    ],
)
def test_our_median_rate_is_held_against_the_best_peer(figures, expected):
    title = "One insert, against the best default peer"
    assert verdict(title, "orm-insert", "jobs/s", figures) == expected


@pytest.mark.parametrize(("ours", "expected"), [(2, "met"), (4, "missed")])
def test_a_delay_must_be_shorter(ours, expected):
    figures = {"moul": [ours], "dbos tuned": [3]}
    title = "From the event to the resumed line"
    assert verdict(title, "resume", "p50 ms", figures, "postgres") == expected


def test_one_trial_with_an_error_misses_the_target():
    title = "The site's writes beside a drain, errors"
    results = Results()
    trials = [{"p99 ms": 1, "errors": errors} for errors in (0, 1, 0)]
    results.trials[Row("site-writes", "sqlite", "moul")] = trials
    [target] = [each for each in KEPT if (each.title, each.db) == (title, "sqlite")]
    assert not target.judge(results).is_met
