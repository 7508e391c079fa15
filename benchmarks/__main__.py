"""Measure django-moul beside other job queues, on Linux, and print the medians as Markdown."""

import argparse
import json
import os
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tqdm import tqdm

from benchmarks import chart, report
from benchmarks.plan import CASES, ENTRANTS, Entrant
from benchmarks.trial import ENV_VAR, Trial
from tests.servers import MariaDB, Postgres, Redis, fresh_database

SERVERS = {"postgres": Postgres, "mariadb": MariaDB, "redis": Redis}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    peers = dict.fromkeys(entrant.peer.replace("_", "-") for entrant in ENTRANTS)
    for name, choices in {"--db": report.DATABASES, "--peer": peers, "--case": CASES}.items():
        parser.add_argument(name, nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of jobs")
    parser.add_argument("--crash-wait", type=float, default=3, help="seconds to wait for a rerun")
    parser.add_argument("--chart", type=Path, help="where to draw the drain case, as SVG")
    options = parser.parse_args()
    if options.chart and "drain" not in options.case:
        parser.error("--chart needs the drain case")
    return options


def choose_entrants(options: argparse.Namespace) -> list[Entrant]:
    peers = {name.replace("-", "_") for name in options.peer}
    if "honker" in peers and "sqlite" in options.db:
        probe = subprocess.run([sys.executable, "-c", "import honker"], capture_output=True)
        if probe.returncode:
            reason = probe.stderr.decode().splitlines()[-1]
            print(f"Skipping honker, whose Linux wheels need glibc 2.38 or newer: {reason}\n")
            peers.remove("honker")
    return [entrant for entrant in ENTRANTS if entrant.db in options.db and entrant.peer in peers]


def describe(case: str, entrant: Entrant, options: argparse.Namespace, **place: str) -> Trial:
    fields = {"jobs": entrant.backlog, "handler": entrant.handlers[0]} | CASES[case].fields
    for size in {"jobs", "history"} & fields.keys():
        if fields[size] > 1:
            fields[size] = max(10, round(fields[size] * options.scale))
    who = {"peer": entrant.peer, "tuned": entrant.tuned, "db": entrant.db}
    return Trial(**who, **fields, **place, crash_wait=options.crash_wait)


def run(trial: Trial) -> dict[str, float]:
    """Take one measurement in a new process, so that no trial inherits another's state."""
    with trial.path("log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.measures"],
            env=os.environ | {ENV_VAR: json.dumps(asdict(trial))},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        if process.wait():
            raise ChildProcessError(trial.path("log").read_text()[-3000:])
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return json.loads(trial.path("result.json").read_text())


def measure(case: str, entrant: Entrant, options: argparse.Namespace, url: str) -> dict[str, float]:
    with ExitStack() as stack:
        directory = stack.enter_context(TemporaryDirectory(prefix="benchmark-"))
        if entrant.db == "sqlite":
            url = f"sqlite:///{directory}/site.sqlite3"
        elif entrant.db != "redis":
            url = stack.enter_context(fresh_database(url))
        return run(describe(case, entrant, options, url=url, directory=directory))


def main() -> None:
    options = parse_options()
    entrants = choose_entrants(options)
    pairs = [
        (case, each) for case in options.case for each in entrants if CASES[case].includes(each)
    ]
    if not pairs:
        sys.exit("None of those peers takes those cases on those databases.")
    samples = defaultdict(lambda: defaultdict(list))
    failures = 0
    with ExitStack() as stack:
        needed = {entrant.db for _, entrant in pairs} & SERVERS.keys()
        urls = {db: stack.enter_context(SERVERS[db]()).url for db in needed}
        # In turn, so that a slow spell of the machine falls on everyone.
        for case, entrant in (progress := tqdm(pairs * options.runs, leave=False)):
            progress.set_description(label := f"{case}, {entrant.name} on {entrant.db}")
            try:
                figures = measure(case, entrant, options, urls.get(entrant.db, ""))
            except ChildProcessError as error:
                progress.write(f"Failed: {label}\n{error}", file=sys.stderr)
                failures += 1
                continue
            for metric, figure in figures.items():
                samples[entrant.db, case, metric][entrant.name].append(figure)
    results = {key: {name: median(row[name]) for name in row} for key, row in samples.items()}
    print(report.markdown(results))
    if "crash" in options.case:
        print(f'\n"No rerun" means none within {options.crash_wait:g} s (--crash-wait).')
    if failures:
        sys.exit(f"{failures} trials failed.")
    if options.chart:
        options.chart.parent.mkdir(exist_ok=True)
        options.chart.write_text(chart.svg(results))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
