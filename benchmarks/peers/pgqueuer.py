"""PgQueuer on asyncpg and uvloop, as `pgq run` has it, with durable tables.

It takes only async handlers; a sync one gets the asyncio.to_thread wrapper that it recommends.
Its entrypoints stand in for queues.
"""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, Job, PgQueuer, Queries

from benchmarks.handlers import extra, handle, trial

run = asyncio.Runner(loop_factory=uvloop.new_event_loop).run
connection = run(asyncpg.connect(trial.url))
queries = Queries(AsyncpgDriver(connection))
entrypoints = [f"queue{queue}" for queue in range(trial.queues)]


def payload(number: int) -> bytes:
    return json.dumps({"number": number, **extra}).encode()


async def on_the_loop(job: Job) -> None:
    await handle(**json.loads(job.payload))


async def in_a_thread(job: Job) -> None:
    await asyncio.to_thread(handle, **json.loads(job.payload))


def setup() -> None:
    run(queries.install())


def enqueue(numbers: range) -> None:
    async def each() -> None:
        for number in numbers:
            await queries.enqueue(entrypoints[0], payload(number))

    run(each())


def bulk(numbers: range) -> None:
    names = [entrypoints[number % trial.queues] for number in numbers]
    priorities = [number % trial.priorities for number in numbers]
    run(queries.enqueue(names, [payload(number) for number in numbers], priorities))


def work() -> None:
    options = {"batch_size": 1000} if trial.tuned else {}
    # Threads bound a lone sync worker. Otherwise only a cap does, which must be two batches.
    if trial.concurrency and (trial.handler == "async" or trial.processes > 1):
        options = {"batch_size": trial.concurrency // 2, "max_concurrent_tasks": trial.concurrency}

    async def serve() -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(trial.concurrency))
        app = PgQueuer.from_asyncpg_connection(connection)
        for name in entrypoints:
            app.entrypoint(name)(on_the_loop if trial.handler == "async" else in_a_thread)
        await app.run(**options)

    run(serve())
