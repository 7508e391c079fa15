"""What one task costs, from spawn to end, in our runtime, anyio and asyncio.TaskGroup.

Run `python benchmarks/spawn.py`. It exits with 1 if ours costs more than half of anyio's.
"""

import argparse
import asyncio
import gc
import platform
import sys
import time
from collections.abc import Callable, Coroutine
from importlib.metadata import version
from typing import Any

import anyio

from django_moul import runtime

Spawner = Callable[[int], Coroutine[Any, Any, None]]


async def child() -> None:
    await asyncio.sleep(0)


async def in_runtime(count: int) -> None:
    async def body(group: runtime.TaskGroup) -> None:
        for _ in range(count):
            group.spawn_bg(child)

    await runtime.with_task_group(body)


async def in_anyio(count: int) -> None:
    async with anyio.create_task_group() as group:
        for _ in range(count):
            group.start_soon(child)


async def in_asyncio(count: int) -> None:
    async with asyncio.TaskGroup() as group:
        for _ in range(count):
            group.create_task(child())


SPAWNERS: dict[str, Spawner] = {
    "django_moul.runtime": in_runtime,
    "anyio": in_anyio,
    "asyncio.TaskGroup": in_asyncio,
}


async def microseconds_per_task(spawner: Spawner, groups: int, size: int) -> float:
    gc.collect()
    started = time.process_time()
    for _ in range(groups):
        await spawner(size)
    return (time.process_time() - started) / (groups * size) * 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=20, help="groups in a round")
    parser.add_argument("--size", type=int, default=1000, help="tasks in a group")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    costs: dict[str, list[float]] = {name: [] for name in SPAWNERS}
    for _ in range(options.rounds):  # Interleaved, so that a busy moment slows all alike.
        for name, spawner in SPAWNERS.items():
            cost = asyncio.run(microseconds_per_task(spawner, options.groups, options.size))
            costs[name].append(cost)

    print(f"Python {platform.python_version()}, anyio {version('anyio')}: best CPU time per task")
    for name, samples in costs.items():
        print(f"{name:<20} {min(samples):6.2f} µs")
    ratio = min(costs["django_moul.runtime"]) / min(costs["anyio"])
    print(f"ours / anyio         {ratio:6.2f}")
    return int(ratio > 0.5)


if __name__ == "__main__":
    sys.exit(main())
