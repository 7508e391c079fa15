"""The job that every queue runs: the trial's body between two clock readings."""

import asyncio
import time
from functools import partial

from benchmarks.trial import WARM_UP, current, stamps

trial, started, finished = current(), stamps("started"), stamps("finished")
extra = {"padding": "x" * trial.padding} if trial.padding else {}

if trial.body == "orm":
    from django.db import close_old_connections

    from benchmarks.models import Order


def write(number: int) -> None:
    Order.objects.create(number=number)
    if trial.peer != "moul" and not trial.tuned:
        close_old_connections()  # As moul does, and as Django does after a request.


def fail(number: int) -> None:
    raise ValueError(f"Job {number} fails on purpose")


def hang_once(number: int) -> None:
    if not stamps("hung")[number]:
        stamps("hung")[number] = time.monotonic()
        time.sleep(600)


SYNC_BODIES = {
    "empty": None,
    "orm": write,
    "wait_10ms": lambda number: time.sleep(0.01),
    "compute": lambda number: sum(n * n for n in range(100_000)),
    "mixed": lambda number: number % 100 or time.sleep(0.05),
    "fail": fail,
    "hang_once": hang_once,
}
ASYNC_BODIES = {
    "empty": None,
    "wait_10ms": partial(asyncio.sleep, 0.01),
    "wait_100ms": partial(asyncio.sleep, 0.1),
}
body = (ASYNC_BODIES if trial.handler == "async" else SYNC_BODIES)[trial.body]


def handle_sync(number: int, padding: str = "") -> None:
    started[number] = time.monotonic()
    try:
        if body and number != WARM_UP:
            body(number)
    finally:
        finished[number] = time.monotonic()


async def handle_async(number: int, padding: str = "") -> None:
    started[number] = time.monotonic()
    if body:
        await body()
    finished[number] = time.monotonic()


handle = handle_async if trial.handler == "async" else handle_sync
