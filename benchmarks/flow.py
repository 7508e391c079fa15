"""Limits, workflows and flows at size, on real workers.

Run `python -m benchmarks.flow [--scale 0.1] [MEASURE ...]`. Each trial has a database of its own,
on the server that DATABASE_URL names or else in a SQLite file.
"""

import argparse
import statistics
import subprocess
import sys
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil

from benchmarks.site import empty_database

# isort: split
from django.db import connection, transaction
from django.utils import timezone

from benchmarks.flow_jobs import (
    NAP_SECONDS,
    RATE,
    keyed,
    parent,
    plain,
    rated,
    sleeper,
    waiter,
)
from django_moul import emit, enqueue_many
from django_moul.models import Job, Node, Recheck, Step

PATIENCE = 900
IDLE_SECONDS = 6
BUSY = ("available", "executing")


@contextmanager
def site(nodes: int = 1, slots: int = 10) -> Iterator[None]:
    """An empty database with idle nodes."""
    command = [sys.executable, "-m", "django", "moul_worker", "--verbosity=0"]
    command += [f"--processes={nodes}", f"--concurrency={slots}"]
    with empty_database() as env, subprocess.Popen(command, env=env) as process:
        try:
            while Node.objects.count() < nodes and process.poll() is None:
                time.sleep(0.05)
            plain.enqueue().get_result(30)
            yield
        finally:
            Job.objects.filter(state="executing").cancel()
            process.terminate()


def starts(ids: list[str], name: str) -> list[float]:
    Job.objects.get(pk=ids[-1]).get_result(PATIENCE)
    while Job.objects.filter(state__in=["available", "waiting", "executing"]).exists():
        time.sleep(0.1)
    return sorted(Job.objects.filter(worker=name).values_list("result", flat=True))[-len(ids) :]


def held(scale: float) -> None:
    for count in (0, round(100_000 * scale)):
        with site():
            enqueue_many(keyed.prepare(-1, blocks=True) for _ in range(count))
            waits = []
            for key in range(200):
                time.sleep(0.01)
                asked = time.time()
                waits.append(keyed.enqueue(key).get_result(PATIENCE) - asked)
        median, p99 = statistics.median(waits), statistics.quantiles(waits, n=100)[-1]
        print(
            f"{count:,} held behind one key: other keys start in {median * 1e3:.1f} ms, "
            f"p99 {p99 * 1e3:.1f} ms"
        )


def keys(scale: float) -> None:
    for count in (round(1_000 * scale), round(10_000 * scale)):
        with site():
            ids = enqueue_many(keyed.prepare(key) for key in range(count) for _ in range(2))
            times = starts(ids, "keyed")
        report(f"{count:,} keys, two jobs each", times[-1] - times[0], len(ids))


def rate(scale: float) -> None:
    seconds = max(3, round(20 * scale))
    with site(nodes=3):
        times = starts(enqueue_many(rated.prepare() for _ in range(RATE * seconds + 1)), "rated")
    most = max(bisect_left(times, start + 1) - place for place, start in enumerate(times))
    used = seconds / (times[-1] - times[0])
    print(f"{RATE}/s on three nodes: at most {most} starts in any second, {used:.1%} of it used")


def fan_in(scale: float) -> None:
    for count in (round(10_000 * scale), round(100_000 * scale)):
        with site():
            began = time.time()
            with transaction.atomic():
                ids = enqueue_many(plain.prepare() for _ in range(count))
                last = plain.using(after=ids).enqueue()
            seconds = last.get_result(PATIENCE) - began
        report(f"fan-in of {count:,}, enqueueing included", seconds, count)


def chain(scale: float) -> None:
    count = max(2, round(1_000 * scale))
    with site():
        links = (plain.using(id=f"{n}", after=[f"{n - 1}"] * bool(n)) for n in range(count))
        times = starts(enqueue_many(link.prepare() for link in links), "plain")
    print(f"chain of {count:,}: {(times[-1] - times[0]) / (count - 1) * 1e3:.2f} ms a link")


def sleepers(scale: float) -> None:
    for count in (0, round(100_000 * scale)):
        with site():
            add_sleepers(count)
            time.sleep(IDLE_SECONDS / 2)  # For the last checkpoint and totals.
            before = cpu_seconds()
            time.sleep(IDLE_SECONDS)
            share = (cpu_seconds() - before) / IDLE_SECONDS
            print(f"{count:,} sleeping flows: the node uses {share:.1%} of a core, {memory()}")


def add_sleepers(count: int) -> None:
    """Store the rows that flows leave when they sleep. Running each would take minutes."""
    now = timezone.now()
    deadline = now + timedelta(seconds=NAP_SECONDS)
    asleep = sleeper.using(scheduled_at=deadline).prepare()
    nap = {"position": 1, "name": "nap", "kind": "sleep", "started_at": now, "deadline": deadline}
    with transaction.atomic():
        ids = enqueue_many([asleep] * count)
        Job.objects.filter(worker="sleeper").update(
            waits_for="sleep", wait_step="nap", attempted_at=now
        )
        Step.objects.bulk_create([Step(job_id=job_id, **nap) for job_id in ids], batch_size=1000)


def children(scale: float) -> None:
    for count in (round(10_000 * scale), round(100_000 * scale)):
        with site():
            began = time.time()
            seconds = parent.enqueue(count).get_result(PATIENCE) - began
            report(f"a parent with {count:,} children, in {memory()}", seconds, count)


def waiters(scale: float) -> None:
    for count in (round(1_000 * scale), round(10_000 * scale)):
        with site():
            ids = enqueue_many(waiter.prepare("go") for _ in range(count))
            wait_until(lambda: not Job.objects.filter(state__in=BUSY).exists())
            wait_until(lambda: not Recheck.objects.filter(due_at__lte=timezone.now()).exists())
            before = cpu_seconds()
            began = time.time()
            emit("go")
            seconds = starts(ids, "waiter")[-1] - began
            cpu = (cpu_seconds() - before) / count
            usage = f"{memory()} and {cpu * 1e6:.0f} µs of the node's CPU each"
            report(f"one event for {count:,} waiters, in {usage}", seconds, count)


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.02)


def cpu_seconds() -> float:
    """What the one node has used so far. Other programs on the machine hardly affect this."""
    times = psutil.Process(Node.objects.get().pid).cpu_times()
    return times.user + times.system


def memory() -> str:
    """What the one node has in memory now."""
    return f"{psutil.Process(Node.objects.get().pid).memory_info().rss / 2**20:.0f} MiB"


def report(what: str, seconds: float, jobs: int) -> None:
    print(f"{what}: {seconds:.2f} s, {seconds / jobs * 1e6:.0f} µs a job")


def run_measures(description: str | None, every: Iterable[Callable[[float], None]]) -> None:
    """Run those that the command line names."""
    measures = {measure.__name__: measure for measure in every}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=", ".join(measures))
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    options = parser.parse_args()
    if unknown := set(options.measures) - set(measures):
        parser.error(f"unknown measure {min(unknown)!r}")
    if options.scale < 0.001:
        parser.error("--scale must be at least 0.001")
    print(connection.display_name)
    for name in options.measures or measures:
        measures[name](options.scale)


if __name__ == "__main__":
    run_measures(__doc__, (held, keys, rate, fan_in, chain, sleepers, children, waiters))
