"""Measure django-moul beside other job queues, on Linux, and print the medians as Markdown.

Every chosen row gets one trial. The time that is left goes to further trials: first of the rows
behind a close verdict, and then of the rest, starting with the headline.
"""

import argparse
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from benchmarks import chart, report
from benchmarks.plan import CASES, DATABASES, ENTRANTS, ROWS, Row
from benchmarks.results import Results
from benchmarks.runner import Runner
from benchmarks.targets import close_calls

NOISE = 0.15  # By about this share two trials of one row can differ.


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    peers = dict.fromkeys(entrant.peer.replace("_", "-") for entrant in ENTRANTS)
    variants = dict.fromkeys(entrant.variant or "default" for entrant in ENTRANTS)
    filters = {"--case": CASES, "--db": DATABASES, "--peer": peers, "--variant": variants}
    for name, choices in filters.items():
        add(name, nargs="+", choices=choices, default=list(choices))
    add("--trials", type=int, default=3, help="the most trials of each row (default 3)")
    add("--minutes", type=float, default=20, help="start no trial after this (default 20)")
    add("--scale", type=float, default=1, help="multiplies the numbers of jobs")
    add("--baseline", type=Path, help="another checkout of django-moul, to compare with")
    add("--honker-python", default=sys.executable, help="a Python that runs on glibc 2.38+")
    add("--output", type=Path, default=Path("benchmark-results"), help="a folder for the results")
    add("--update", action="store_true", help="keep that folder's rows that are not run again")
    add("--chart", type=Path, help="where to draw the chart, if not in that folder")
    options = parser.parse_args()
    if options.baseline and not (options.baseline / "django_moul").is_dir():
        parser.error(f"--baseline: {options.baseline} has no django_moul folder")
    if options.update and not (options.output / "trials.json").is_file():
        parser.error(f"--update: {options.output} has no earlier results")
    return options


def choose_rows(options: argparse.Namespace) -> list[Row]:
    peers = {name.replace("-", "_") for name in options.peer}
    if "honker" in peers:
        probe = subprocess.run([options.honker_python, "-c", "import honker"], capture_output=True)
        if probe.returncode:
            log("Leaving out honker, which does not import here; see --honker-python.")
            peers.remove("honker")
    return [
        row
        for row, entrant in ROWS.items()
        if row.case in options.case and row.db in options.db and entrant.peer in peers
        if (entrant.variant or "default") in options.variant
        if options.baseline or entrant.variant != "baseline"
    ]


def schedule(rows: list[Row], results: Results, trials: int) -> Iterator[Row]:
    """Rows take turns, so that a slow spell of the machine falls on both sides of a comparison."""
    yield from rows
    repeatable = [row for row in rows if CASES[row.case].is_repeated]
    close = set(close_calls(results, NOISE))
    for group in ([row for row in repeatable if row in close], repeatable):
        for _ in range(trials - 1):
            for row in group:
                if results.count(row) < trials and row not in results.failures:
                    yield row


def run_trials(rows: list[Row], results: Results, options: argparse.Namespace) -> None:
    began = time.monotonic()
    with Runner(options) as runner:
        for row in schedule(rows, results, options.trials):
            if time.monotonic() - began > 60 * options.minutes:
                return log("Time is up; see --minutes.")
            try:
                figures = runner.measure(row)
            except Exception as error:
                outcome = f"failed\n{error}"
                results.failures[row] = f"{type(error).__name__}: {error}".strip().splitlines()[-1]
            else:
                outcome = ", ".join(f"{report.show(figures[name])} {name}" for name in figures)
                results.trials[row].append(figures)
                results.save(options.output / "trials.json")
            log(f"{time.monotonic() - began:5.1f} s  {row.case}, {row.name} on {row.db}: {outcome}")
    return None


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def main() -> None:
    options = parse_options()
    rows = choose_rows(options)
    if not rows:
        sys.exit("None of those peers takes those cases on those databases.")
    options.output.mkdir(parents=True, exist_ok=True)
    results = Results()
    if options.update:
        results.load(options.output / "trials.json")
        for row in rows:
            results.trials.pop(row, None)
    try:
        with suppress(KeyboardInterrupt):
            run_trials(rows, results, options)
    finally:
        text = report.markdown(results)
        (options.output / "results.md").write_text(text)
        if drawing := chart.svg(results):
            (options.chart or options.output / "benchmark.svg").write_text(drawing)
        print(text)
    if results.failures:
        sys.exit(f"{len(results.failures)} trials failed.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
