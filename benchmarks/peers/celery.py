"""Celery on Redis: by default a process for each core, and no result backend.

Its jobs write to the site's PostgreSQL.
"""

from celery import Celery

from benchmarks.handlers import handle, trial

TUNED = [
    "--pool=solo",
    "--prefetch-multiplier=128",
    "--without-heartbeat",
    "--without-mingle",
    "--without-gossip",
]

app = Celery(broker=trial.redis_url)
app.conf.task_default_queue = trial.directory  # Trials share one Redis.
if trial.tuned:  # Celery otherwise closes Django's connections around every job.
    app.conf["CELERY_DB_REUSE_MAX"] = 1_000_000
job = app.task(name="job")(handle)


def enqueue(numbers: range) -> None:
    for number in numbers:
        job.delay(number)


def work() -> None:
    app.worker_main(["worker", *(TUNED if trial.tuned else [])])
