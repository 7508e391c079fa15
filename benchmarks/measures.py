"""Take the current trial's measurement, and leave its figures in result.json."""

import json
import math
import os
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress

import psutil

from benchmarks.trial import SERVER_CPU, WARM_UP, WRITING_BODIES, current, load_peer, stamps
from tests.servers import execute

Figures = dict[str, float]

BULK_SIZE = 1000
ENQUEUE_SECONDS = 0.5
DRAIN_SECONDS = 1  # A backlog that lasts longer is judged by what was done in this time.
# pgqueuer spends its first second fetching a whole backlog, while its handlers hardly run.
ORM_DRAIN_SECONDS = 2.5
IDLE_SECONDS = 1.5
RERUN_SECONDS = 5  # How long we wait for a killed job to run again.
PATIENCE_SECONDS = 15
CLUSTER_SECONDS = 8  # A cluster that is slower is judged by what it did in this time.
JOBS_A_SLOT = 4  # How many unfinished jobs a cluster is kept supplied with.
SENDERS = 8  # Threads that send events, each with a commit of its own, as web requests would.
EVENT_SECONDS = 0.01  # An event is sent at least this long after its flow asked for it.

trial = current()
peer = load_peer()
started = stamps("started")
finished = stamps("finished")
jobs = range(1, trial.jobs + 1)
warm_up = range(WARM_UP, WARM_UP + 1)


# Running a worker


def worker_processes() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


@contextmanager
def worker() -> Iterator[None]:
    """Run the peer's worker, and SIGKILL all of its processes afterwards."""
    commands = getattr(peer, "COMMANDS", [["benchmarks.worker"]] * trial.processes)
    parents = [subprocess.Popen([trial.python, "-m", *command]) for command in commands]
    try:
        yield
    finally:
        for process in worker_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for parent in parents:
            parent.wait()


@contextmanager
def idle_worker() -> Iterator[None]:
    peer.enqueue(warm_up)
    with worker():
        require(lambda: finished[WARM_UP])
        time.sleep(0.2)
        yield


def fill_backlog() -> None:
    fill = getattr(peer, "prefill", None) or getattr(peer, "bulk", peer.enqueue)
    for offset in range(0, len(jobs), BULK_SIZE):
        fill(jobs[offset : offset + BULK_SIZE])
    if trial.url.startswith("postgres"):
        execute(trial.url, "VACUUM ANALYZE")


@contextmanager
def draining_worker() -> Iterator[None]:
    fill_backlog()
    with worker():
        require(lambda: any(finished[:BULK_SIZE]))
        yield


def wait(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)  # Seldom, so as to leave the cores to the worker.
    return bool(condition())


def require(condition: Callable[[], object]) -> None:
    if not wait(condition, PATIENCE_SECONDS):
        raise TimeoutError(f"The worker did not run its jobs within {PATIENCE_SECONDS} s.")


def is_drained() -> bool:
    return all(finished[:WARM_UP:-1])  # From the end, where an unfinished job is found at once.


def send_events() -> None:
    """Send each event a little after its flow has asked for it, until all flows have ended."""
    asked = stamps("asked")
    seen = [0] * len(asked)
    deadline = time.monotonic() + PATIENCE_SECONDS
    sendings = []
    with ThreadPoolExecutor(SENDERS) as senders:
        while not is_drained() and time.monotonic() < deadline:
            waiting = [number for number in jobs if asked[number] > seen[number]]
            time.sleep(EVENT_SECONDS)
            for number in waiting:
                seen[number] += 1
                sendings.append(senders.submit(peer.wake, number, seen[number]))
    for sending in sendings:
        sending.result()


def while_draining() -> Iterator[None]:
    deadline = time.monotonic() + DRAIN_SECONDS
    yield
    while not finished[-1] and time.monotonic() < deadline:
        yield


# Turning readings into figures


def finish_times() -> dict[int, float]:
    """When each job that has finished did so. The worker may still be running others."""
    readings = memoryview(finished.tobytes()).cast("d")
    return {number: readings[number] for number in jobs if readings[number]}


def drain_rate(done: dict[int, float], began: float = math.inf) -> Figures:
    """From the first job's start, or from `began` if that is earlier."""
    began = min(began, *(started[number] for number in done))
    return {"jobs/s": len(done) / (max(done.values()) - began)}


def percentile_ms(seconds: list[float], percent: int) -> float:
    return 1000 * sorted(seconds)[math.ceil(len(seconds) * percent / 100) - 1]


def delays(seconds: list[float]) -> Figures:
    return {"p50 ms": percentile_ms(seconds, 50), "p95 ms": percentile_ms(seconds, 95)}


def cpu_seconds(process: psutil.Process) -> float:
    # Linux's clock id for another process's CPU time, which is finer than /proc's 10 ms ticks.
    return time.clock_gettime((~process.pid << 3) | 2)


def worker_cpu_seconds() -> float:
    return sum(map(cpu_seconds, worker_processes()))


def server_cpu_seconds() -> float:
    """What the database server has used, with its processes that have ended; 0 for SQLite."""
    if not trial.server_pid:
        return 0
    server = psutil.Process(trial.server_pid)
    ended = server.cpu_times()
    seconds = ended.children_user + ended.children_system
    for process in [server, *server.children()]:
        with suppress(OSError):  # It has just ended.
            seconds += cpu_seconds(process)
    return seconds


def server_cost(seconds_before: float, count: int) -> Figures:
    if not trial.server_pid:
        return {}
    return {SERVER_CPU: 1e6 * (server_cpu_seconds() - seconds_before) / count}


def worker_megabytes() -> float:
    """Proportional set size, which counts a shared page once, less the benchmark's readings."""
    readings = {str(trial.path(name)) for name in ("started", "finished", "asked")}
    maps = (each for process in worker_processes() for each in process.memory_maps())
    return sum(each.pss for each in maps if each.path not in readings) / 2**20


def insert_rate(insert: Callable[[range], None], size: int) -> Figures:
    insert(warm_up)
    total = 0
    server_before = server_cpu_seconds()
    began = time.monotonic()
    while time.monotonic() - began < ENQUEUE_SECONDS:
        insert(range(total, total + size))
        total += size
    return {"jobs/s": total / (time.monotonic() - began)} | server_cost(server_before, total)


# The measures


def drain() -> Figures:
    if trial.history:
        peer.add_history(trial.history)
    with draining_worker():
        wait(is_drained, DRAIN_SECONDS)
        return drain_rate(finish_times())


def orm_drain() -> Figures:
    from benchmarks.models import Order

    if trial.body != "insert":
        Order.objects.bulk_create(Order(pk=number, number=number) for number in jobs)
    with draining_worker():
        wait(is_drained, ORM_DRAIN_SECONDS)
        done = finish_times()
        # A handler's end is not yet its commit. Jobs count only if their rows then appear.
        if trial.body in WRITING_BODIES:
            require(lambda: Order.objects.filter(is_handled=True).count() >= len(done))
    return drain_rate(done)


def whole_backlog() -> Figures:
    """Run every job to its end. A flow that waits goes to the back of the queue, so the flows that
    have ended at some earlier moment say little about the work done by then.
    """
    fill_backlog()
    server_before = server_cpu_seconds()
    began = math.inf
    with worker():
        if trial.rule:  # A node may sort a whole backlog by key before any handler starts.
            require(peer.count_nodes)
            began = time.monotonic()
        if trial.body in ("event", "event_loop"):
            send_events()
        require(is_drained)
        if hasattr(peer, "count_completed"):
            require(lambda: peer.count_completed() == len(jobs))
        return drain_rate(finish_times(), began) | server_cost(server_before, len(jobs))


def cluster() -> Figures:
    """The steady rate of several nodes, with a new job enqueued for each one that ends."""
    slots = trial.processes * trial.concurrency
    enqueued = 0
    ends: list[float] = []
    with worker():
        require(lambda: peer.count_nodes() == trial.processes)
        deadline = time.monotonic() + CLUSTER_SECONDS
        while len(ends) < 0.8 * len(jobs) and time.monotonic() < deadline:
            new = jobs[enqueued : len(ends) + JOBS_A_SLOT * slots]
            peer.bulk(new)
            enqueued += len(new)
            time.sleep(0.1)
            ends = sorted(finish_times().values())
    steady = ends[len(ends) // 5 :]
    # Slots that start together end together, so only whole rounds of them give a true rate.
    counted = (len(steady) - 1) // slots * slots
    if counted <= 0:
        return {"jobs/s": len(ends) / (time.monotonic() - deadline + CLUSTER_SECONDS)}
    return {"jobs/s": counted / (steady[counted] - steady[0])}


def enqueue() -> Figures:
    return insert_rate(peer.enqueue, 50)


def bulk() -> Figures:
    return insert_rate(peer.bulk, BULK_SIZE)


def latency() -> Figures:
    """From the enqueue call to the handler's first line, in an idle worker."""
    gaps = random.Random(0)
    called = {}
    with idle_worker():
        for number in jobs:
            time.sleep(gaps.uniform(0.01, 0.03))  # Uneven, lest we fall in step with a poller.
            called[number] = time.monotonic()
            peer.enqueue(range(number, number + 1))
        require(is_drained)
    return delays([started[number] - called[number] for number in jobs])


def resume() -> Figures:
    """From the call that sends an event to the line after the wait, one flow at a time."""
    gaps = random.Random(0)
    seconds = []
    with nullcontext() if getattr(peer, "WORKS_IN_CALLER", False) else idle_worker():
        for number in jobs:
            peer.enqueue(range(number, number + 1))
            require(lambda number=number: started[number])
            time.sleep(gaps.uniform(0.03, 0.05))  # By now the flow is waiting.
            called = time.monotonic()
            peer.wake(number, 1)
            require(lambda number=number: finished[number])
            seconds.append(finished[number] - called)
    return delays(seconds[1:])  # The first one pays for imports and connections.


def crash() -> Figures:
    """SIGKILL the whole worker in mid-job, start another at once, and time the second attempt."""
    peer.enqueue(jobs)
    with worker():
        require(lambda: stamps("hung")[1])
        time.sleep(0.2)
    killed = time.monotonic()
    with worker():
        return {"s": finished[1] - killed if wait(is_drained, RERUN_SECONDS) else math.inf}


def enqueue_beside_drain() -> Figures:
    enqueued = 0
    peer.enqueue(warm_up)
    with draining_worker():
        began = time.monotonic()
        for _ in while_draining():
            peer.enqueue(warm_up)
            enqueued += 1
        rate = enqueued / (time.monotonic() - began)
        return drain_rate(finish_times()) | {"enqueued/s": rate}


def site() -> Figures:
    """Time a site's read-then-write transactions beside a drain."""
    from django.db import OperationalError, transaction

    from benchmarks.models import Order

    seconds = []
    errors = 0
    with draining_worker():
        for _ in while_draining():
            began = time.monotonic()
            try:
                with transaction.atomic():
                    Order.objects.create(number=Order.objects.filter(pk=1).count())
            except OperationalError:
                errors += 1
            seconds.append(time.monotonic() - began)
            time.sleep(0.005)
    return {"p99 ms": percentile_ms(seconds, 99), "errors": errors}


def idle() -> Figures:
    with idle_worker():
        before = worker_cpu_seconds()
        time.sleep(IDLE_SECONDS)
        share = (worker_cpu_seconds() - before) / IDLE_SECONDS
        return {"PSS MB": worker_megabytes(), "% of a core": 100 * share}


def memory_growth() -> Figures:
    with draining_worker():
        require(lambda: finished[len(jobs) // 10])
        early = worker_megabytes()
        require(is_drained)
        return {"%": 100 * worker_megabytes() / early - 100}


def create_tables() -> None:
    """Only those that the trial uses: Django's own would take longer than the measurement."""
    from django.apps import apps
    from django.core.management import call_command
    from django.db import connection

    for app in apps.get_app_configs():
        if app.name in ("django_moul", "django_tasks_db", "django_absurd"):
            call_command("migrate", app.label, verbosity=0)
    with connection.schema_editor() as editor:
        editor.create_model(apps.get_model("benchmarks.Order"))


if __name__ == "__main__":
    if trial.uses_django:
        create_tables()
    if hasattr(peer, "setup"):
        peer.setup()
    trial.path("result.json").write_text(json.dumps(globals()[trial.measure]()))
    os._exit(0)  # An ordinary exit would wait for the threads of a peer's connection pool.
