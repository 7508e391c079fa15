"""Stored schedules and fairness at size, on real workers.

Run `python -m benchmarks.tenants [--scale 0.1] [MEASURE ...]`. Each trial has a database of its
own, on the server that DATABASE_URL names or else in a SQLite file.
"""

import copy
import statistics
import time

import psutil

from benchmarks.flow import run_measures, site, wait_until

# isort: split
from django.db import transaction

from benchmarks.tenant_jobs import fair, plain
from django_moul import enqueue_many
from django_moul.models import Job, Node, Schedule

IDLE_SECONDS = 2
SLOTS = 10


def store_schedules(count: int) -> None:
    """Copies of one real schedule, which are quicker to make than as many calls."""
    first = plain.schedule("0", cron="0 6 29 2 *", timezone="Europe/Berlin")
    rows = [copy.copy(first) for _ in range(1, count)]
    for number, row in enumerate(rows, 1):
        row.id = row.name = str(number)
    Schedule.objects.bulk_create(rows, batch_size=1000)


def idle_share() -> float:
    nodes = [psutil.Process(node.pid) for node in Node.objects.all()]
    before = sum(sum(node.cpu_times()[:2]) for node in nodes)
    time.sleep(IDLE_SECONDS)
    return (sum(sum(node.cpu_times()[:2]) for node in nodes) - before) / IDLE_SECONDS / len(nodes)


def schedules(scale: float) -> None:
    count = round(100_000 * scale)
    due = count // 10
    with site(nodes=3):
        print(f"No schedules: an idle node uses {idle_share():.1%} of a core")
        store_schedules(count)
        print(f"{count:,} schedules: an idle node uses {idle_share():.1%} of a core")
        tick = time.time() + 1
        last = Schedule.objects.order_by("id").values_list("id", flat=True)[due - 1]
        Schedule.objects.filter(id__lte=last).update(next_tick=tick)
        jobs = Job.objects.filter(worker=plain.name)
        wait_until(lambda: jobs.filter(state="completed").count() >= due)
        late = max(jobs.values_list("result", flat=True)) - tick
        print(f"{due:,} due at once on 3 nodes: {jobs.count():,} jobs, the last after {late:.2f} s")


def newcomer(scale: float) -> None:
    backlog = round(100_000 * scale)
    seconds = 0.2
    with site(nodes=3):
        enqueue_many(fair.prepare(0, seconds) for _ in range(backlog))
        wait_until(lambda: Job.objects.filter(state="executing").count() >= 3 * SLOTS)
        waits = []
        for account in range(1, 11):
            asked = time.time()
            waits.append(fair.enqueue(account).get_result(30) - asked)
        print(
            f"A new key behind {backlog:,} jobs of {seconds} s, on 3 busy nodes: starts after "
            f"{statistics.median(waits):.3f} s, at worst {max(waits):.3f} s"
        )


def share(scale: float) -> None:
    quick = max(scale, 0.1)
    slow = 30 * quick
    with site():
        with transaction.atomic():
            enqueue_many(fair.prepare(0, slow) for _ in range(100))
            enqueue_many(fair.prepare(1, quick) for _ in range(1000))
        time.sleep(1.2 * slow)
        jobs = Job.objects.filter(worker=fair.name, state="completed", args__account=1)
        slots = jobs.count() * quick / (1.2 * slow)
        print(f"Jobs of {quick:g} s beside jobs of {slow:g} s keep {slots:.1f} of {SLOTS} slots")


if __name__ == "__main__":
    run_measures(__doc__, (schedules, newcomer, share))
