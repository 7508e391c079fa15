"""django-moul, through its public interface."""

from datetime import timedelta

from django.db import connection
from django.utils import timezone

from benchmarks.handlers import extra, handle, trial
from django_moul import enqueue_many, worker
from django_moul.models import Job

flags = [f"--concurrency={trial.concurrency}"] if trial.concurrency else []
COMMANDS = [["django", "moul_worker", f"--processes={trial.processes}", *flags]]

job = worker(name="job")(handle)
variants = [
    job.using(queue=f"queue{queue}", priority=priority)
    for queue in range(trial.queues)
    for priority in range(trial.priorities)
]


def setup() -> None:
    if trial.db == "sqlite":  # As the first start of a worker leaves a site's database.
        connection.cursor().execute("PRAGMA journal_mode=WAL")


def enqueue(numbers: range) -> None:
    for number in numbers:
        job.enqueue(number, **extra)


def bulk(numbers: range) -> None:
    enqueue_many(variants[number % len(variants)].prepare(number, **extra) for number in numbers)


def add_history(rows: int) -> None:
    """Add that many finished jobs, and as many that are due tomorrow."""
    bulk(range(rows))
    Job.objects.update(state="completed", completed_at=timezone.now())
    tomorrow = job.using(delay=timedelta(days=1))
    enqueue_many(tomorrow.prepare(number) for number in range(rows))
