"""potatoq as a Django app: the site's database is its broker, with a process for each core."""

from potatoq import shared_task

from benchmarks.handlers import handle

COMMANDS = [["django", "potatoq", "worker"]]

job = shared_task(name="job")(handle)


def enqueue(numbers: range) -> None:
    for number in numbers:
        job.delay(number)
