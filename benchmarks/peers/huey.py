"""huey, on a SQLite file of its own. It deletes a job as it takes it; tuned, it never syncs."""

import logging

from huey import SqliteHuey
from huey.consumer_options import ConsumerConfig

from benchmarks.handlers import extra, handle, trial

storage = {"fsync": False, "results": False} if trial.tuned else {}
consumer = {"verbose": False, "initial_delay": 0.01, "max_delay": 0.01} if trial.tuned else {}

app = SqliteHuey(filename=str(trial.path("huey.sqlite3")), **storage)
job = app.task()(handle)


def enqueue(numbers: range) -> None:
    for number in numbers:
        job(number, **extra, priority=number % trial.priorities)


def work() -> None:
    config = ConsumerConfig(workers=trial.concurrency or 1, **consumer)
    config.setup_logger(logging.getLogger("huey"))
    app.create_consumer(**config.values).run()
