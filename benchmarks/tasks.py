"""The job as a django.tasks task, for whichever backend the settings name."""

from django.db import transaction
from django.tasks import task

from benchmarks.handlers import handle


@task
def job(number: int) -> None:
    handle(number)


def enqueue(numbers: range) -> None:
    for number in numbers:
        job.enqueue(number)


prefill = transaction.atomic(enqueue)
