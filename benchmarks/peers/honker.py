"""honker, whose Rust core runs SQLite with synchronous=NORMAL. Tuned, it stores no results."""

import asyncio

import honker

from benchmarks.handlers import handle, trial

db = honker.open(str(trial.path("honker.sqlite3")))
queue = db.queue("default")
job = queue.task(name="job", store_result=not trial.tuned)(handle)


def enqueue(numbers: range) -> None:
    for number in numbers:
        job(number)


def bulk(numbers: range) -> None:
    # Only raw payloads can share a transaction, and its worker does not run those.
    with db.transaction() as transaction:
        for number in numbers:
            queue.enqueue({"number": number}, tx=transaction)


prefill = enqueue


def work() -> None:
    asyncio.run(db.run_workers(concurrency=1 if trial.tuned else None))
