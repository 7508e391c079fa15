"""Take the current trial's measurement, and leave its figures in result.json."""

import json
import math
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count

import psutil

from benchmarks.trial import WARM_UP, current, load_peer, stamps, uses_django
from tests.servers import execute

Figures = dict[str, float]

BATCH = 1000
ENQUEUE_SECONDS = 0.5
DRAIN_SECONDS = 3  # A backlog that lasts longer is judged by what was done in this time.
IDLE_SECONDS = 1.5
PATIENCE = 30

trial, peer = current(), load_peer()
started, finished = stamps("started"), stamps("finished")
jobs, warm_up = range(1, trial.jobs + 1), range(WARM_UP, WARM_UP + 1)


@contextmanager
def worker() -> Iterator[Callable[[], list[psutil.Process]]]:
    """Run the peer's worker, and SIGKILL it on exit. Yields a way to list its processes."""
    commands = getattr(peer, "COMMANDS", [["benchmarks.worker"]] * trial.processes)
    parents = [subprocess.Popen([sys.executable, "-m", *command]) for command in commands]

    def processes() -> list[psutil.Process]:
        return psutil.Process().children(recursive=True)

    try:
        yield processes
    finally:
        for process in processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for parent in parents:
            parent.wait()


@contextmanager
def idle_worker() -> Iterator[Callable[[], list[psutil.Process]]]:
    peer.enqueue(warm_up)
    with worker() as processes:
        require(lambda: finished[WARM_UP])
        time.sleep(0.3)
        yield processes


@contextmanager
def draining_worker() -> Iterator[Callable[[], list[psutil.Process]]]:
    fill = getattr(peer, "prefill", None) or getattr(peer, "bulk", peer.enqueue)
    for offset in range(0, len(jobs), BATCH):
        fill(jobs[offset : offset + BATCH])
    if trial.db == "postgres":
        execute(trial.url, "VACUUM ANALYZE")
    with worker() as processes:
        require(lambda: any(finished[:BATCH]))
        yield processes


def wait(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)  # Seldom, so as to leave the cores to the worker.
    return bool(condition())


def require(condition: Callable[[], object]) -> None:
    if not wait(condition, PATIENCE):
        raise SystemExit(f"The worker did not run its jobs within {PATIENCE} s.")


def drained() -> bool:
    return all(finished[:WARM_UP:-1])


def while_draining() -> Iterator[int]:
    deadline = time.monotonic() + DRAIN_SECONDS
    for turn in count(1):
        yield turn
        if finished[-1] or time.monotonic() > deadline:
            return


def drain_rate() -> Figures:
    done = [number for number in jobs if finished[number]]
    return {"jobs/s": len(done) / (max(finished) - min(started[number] for number in done))}


def percentiles(seconds: list[float]) -> Figures:
    ranked = sorted(seconds)
    return {f"p{p} ms": 1000 * ranked[math.ceil(len(ranked) * p / 100) - 1] for p in (50, 99)}


def cpu_seconds(processes: list[psutil.Process]) -> float:
    # Linux's clock id for another process's CPU time, which is finer than /proc's 10 ms ticks.
    return sum(time.clock_gettime((~process.pid << 3) | 2) for process in processes)


def megabytes(processes: list[psutil.Process]) -> float:
    """Resident memory, less the clock readings, which are the benchmark's own."""
    readings = {str(trial.path(name)) for name in ("started", "finished")}
    maps = (each for process in processes for each in process.memory_maps())
    return sum(each.rss for each in maps if each.path not in readings) / 2**20


def insert_rate(insert: Callable[[range], None], size: int) -> Figures:
    insert(warm_up)
    total, began = 0, time.monotonic()
    while (seconds := time.monotonic() - began) < ENQUEUE_SECONDS:
        insert(range(total, total + size))
        total += size
    return {"jobs/s": total / seconds}


def trickle(send: Callable[[range], float]) -> Figures:
    """Send jobs one by one, and time each start from the moment that `send` returns."""
    gaps, sent = random.Random(0), {}
    for number in jobs:
        time.sleep(gaps.uniform(0.01, 0.03))  # Uneven, lest we fall in step with a poller.
        sent[number] = send(range(number, number + 1))
    require(drained)
    return percentiles([started[number] - sent[number] for number in jobs])


def drain() -> Figures:
    if trial.history:
        peer.add_history(trial.history)
    with draining_worker():
        wait(drained, DRAIN_SECONDS)
    return drain_rate()


def enqueue() -> Figures:
    return insert_rate(peer.enqueue, 50)


def bulk() -> Figures:
    return insert_rate(peer.bulk, BATCH)


def latency() -> Figures:
    def send(numbers: range) -> float:
        called = time.monotonic()
        peer.enqueue(numbers)
        return called

    with idle_worker() as processes:
        figures = trickle(send)
        time.sleep(0.2)
        before = cpu_seconds(processes())
        time.sleep(IDLE_SECONDS)
        idle = (cpu_seconds(processes()) - before) / IDLE_SECONDS
        return figures | {"idle CPU %": 100 * idle, "idle MB": megabytes(processes())}


def commit_latency() -> Figures:
    from django.db import transaction

    def send(numbers: range) -> float:
        committed = []
        with transaction.atomic():
            # Registered first, so that waking the worker is part of the wait.
            transaction.on_commit(lambda: committed.append(time.monotonic()))
            peer.enqueue(numbers)
        return committed[0]

    with idle_worker():
        return trickle(send)


def burst() -> Figures:
    with idle_worker():
        called = time.monotonic()
        peer.bulk(jobs)
        require(drained)
    return {"s": max(finished) - called}


def crash() -> Figures:
    """SIGKILL the whole worker in mid-job, start another at once, and time the second attempt."""
    peer.enqueue(jobs)
    with worker():
        require(lambda: stamps("hung")[1])
        time.sleep(0.2)
    killed = time.monotonic()
    with worker():
        return {"s": finished[1] - killed if wait(drained, trial.crash_wait) else math.inf}


def busy() -> Figures:
    with draining_worker():
        began = time.monotonic()
        for turn in while_draining():
            peer.enqueue(warm_up)
            rate = turn / (time.monotonic() - began)
    return drain_rate() | {"enqueued/s": rate}


def site() -> Figures:
    """Time a site's read-then-write transactions beside a drain."""
    from django.db import OperationalError, transaction

    from benchmarks.models import Order

    seconds, errors = [], 0
    with draining_worker():
        for _ in while_draining():
            began = time.monotonic()
            try:
                with transaction.atomic():
                    Order.objects.create(number=Order.objects.count())
            except OperationalError:
                errors += 1
            seconds.append(time.monotonic() - began)
            time.sleep(0.005)
    return drain_rate() | {"p99 ms": percentiles(seconds)["p99 ms"], "errors": errors}


def memory() -> Figures:
    sizes = []
    with draining_worker() as processes:
        for number in jobs[len(jobs) // 10 - 1 :: len(jobs) // 10]:
            require(lambda number=number: finished[number])
            sizes.append(megabytes(processes()))
    return {
        "peak MB": max(sizes),
        "growth % after the first tenth": 100 * sizes[-1] / sizes[0] - 100,
    }


if __name__ == "__main__":
    if uses_django():
        from django.core.management import call_command

        call_command("migrate", run_syncdb=True, verbosity=0)
    if hasattr(peer, "setup"):
        peer.setup()
    trial.path("result.json").write_text(json.dumps(globals()[trial.measure]()))
    os._exit(0)  # An ordinary exit would wait for the threads of a peer's connection pool.
