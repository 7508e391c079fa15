"""django-moul, through its public interface."""

from datetime import timedelta

from django.utils import timezone

from benchmarks.handlers import event_name, extra, handle, insert_many, trial
from benchmarks.moul_flows import FLOWS, run_flow
from benchmarks.peers.wal import setup
from django_moul import Limit, emit, enqueue_many, worker
from django_moul.models import Job, Node

__all__ = ["COMMANDS", "add_history", "bulk", "enqueue", "setup", "wake"]

BATCH_SIZE = 500
RULES = {
    "limited": {"limit": Limit(running=5, key="{key}")},
    "rated": {"limit": Limit(rate="1000/s", key="{key}")},  # No key ever reaches this.
    "fair": {"fair": "{key}"},
}

flags = [f"--settings={trial.worker_settings}", f"--processes={trial.processes}"]
if trial.concurrency:
    flags.append(f"--concurrency={trial.concurrency}")
COMMANDS = [["django", "moul_worker", *flags]]


def handle_keyed(number: int, key: int) -> None:
    handle(number)


def arguments(number: int) -> dict[str, object]:
    if trial.rule:
        return {"key": number % trial.keys if trial.keys else number}
    return extra


handler = run_flow if trial.body in FLOWS else handle_keyed if trial.rule else handle
job = worker(name="job", atomic=trial.variant == "atomic", **RULES.get(trial.rule, {}))(handler)
variants = [
    job.using(queue=f"queue{queue}", priority=priority)
    for queue in range(trial.queues)
    for priority in range(trial.priorities)
]

if trial.variant == "batch":

    @job.batch(size=BATCH_SIZE, wait=0.1)
    def handle_batch(jobs):
        insert_many([each.args["number"] for each in jobs])

elif trial.rule == "batched":

    @job.batch(size=BATCH_SIZE, wait=0.1, key="{key}")
    def handle_batch_of_one_key(jobs):
        for each in jobs:
            handle(each.args["number"])


def enqueue(numbers: range) -> None:
    for number in numbers:
        job.enqueue(number, **arguments(number))


def bulk(numbers: range) -> None:
    enqueue_many(
        variants[number % len(variants)].prepare(number, **arguments(number)) for number in numbers
    )


def wake(number: int, nth: int) -> None:
    emit(event_name(number, nth))


def count_nodes() -> int:
    """Those that have started. A node has its row before it has imported the project."""
    return Node.objects.filter(trouble=None).count()


def count_completed() -> int:
    return Job.objects.filter(worker=job.name, state="completed").count()


def add_history(rows: int) -> None:
    """Add that many finished jobs, and as many that are due tomorrow."""
    bulk(range(rows))
    Job.objects.update(state="completed", completed_at=timezone.now())
    tomorrow = job.using(delay=timedelta(days=1))
    enqueue_many(tomorrow.prepare(number) for number in range(rows))
