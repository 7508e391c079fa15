"""The workers that `flow.py` times, in a module that its nodes can import."""

import time

from django_moul import Limit, current_job, worker
from django_moul.schedules.periodic import schedules

RATE = 100
NAP_SECONDS = 24 * 3600

schedules.clear()  # The shop's would add jobs of their own.

# Each job's result is the time at which it started, or for a flow, at which it ended.


@worker(name="plain")
def plain() -> float:
    return time.time()


@worker(name="keyed", limit=Limit(running=1, key="{key}"))
def keyed(key: int, blocks: bool = False) -> float:
    while blocks and not current_job().cancelled:
        time.sleep(0.05)
    return time.time()


@worker(name="rated", limit=Limit(rate=f"{RATE}/s"))
def rated() -> float:
    return time.time()


@worker(name="sleeper")
def sleeper() -> None:
    current_job().sleep("nap", NAP_SECONDS)


@worker(name="waiter")
def waiter(event: str) -> float:
    current_job().wait_for("signal", event)
    return time.time()


@worker(name="parent")
def parent(count: int) -> float:
    children = current_job().run_many("children", (plain.prepare() for _ in range(count)))
    assert sum(child.state == "completed" for child in children) == count
    return time.time()
