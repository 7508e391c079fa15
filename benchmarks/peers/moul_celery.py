"""The `celery` peer's app, with django-moul as its broker and `moul_worker` at its defaults."""

from celery import Celery

from benchmarks.handlers import handle
from benchmarks.peers.wal import setup

__all__ = ["COMMANDS", "enqueue", "setup"]

COMMANDS = [["django", "moul_worker"]]

app = Celery(broker="moul://")
job = app.task(name="job")(handle)


def enqueue(numbers: range) -> None:
    for number in numbers:
        job.delay(number)
