"""Enqueueing scheduled jobs and deleting old ones. Both may run the project's code."""

import time
from collections.abc import Callable, Iterator

from django_moul import conf, runtime
from django_moul.core import transitions
from django_moul.core.threads import DatabaseThread
from django_moul.db import database
from django_moul.engine import features
from django_moul.exceptions import InvalidJob
from django_moul.jobs import registry
from django_moul.operate.prune import Sweep, prune_jobs
from django_moul.schedules import periodic

TICK_SECONDS = 1  # Another process may store a schedule at any time.
PRUNE_SECONDS = 60


async def tick(thread: DatabaseThread) -> None:
    next_tick = await thread.call(lambda db: periodic.tick())
    await runtime.sleep(min(next_tick - time.time(), TICK_SECONDS))


async def prune_all(thread: DatabaseThread, sweeps: dict[str, Sweep]) -> None:
    """Each chunk is a call of its own, so that schedules can tick in between."""
    batches = prune(_keep, sweeps)
    while await thread.call(lambda db: next(batches, None)) is not None:
        pass
    shortest_keep = await thread.call(lambda db: min(map(_keep, ["", *registry.workers])))
    await runtime.sleep(min(PRUNE_SECONDS, max(1, shortest_keep)))


def prune(keep: Callable[[str], float], sweeps: dict[str, Sweep] | None = None) -> Iterator[int]:
    """Works a chunk at each step, and yields how many jobs that deleted."""
    for pruner in features.PRUNERS:
        while pruner(database(), transitions.now()):
            yield 0
    yield from prune_jobs(keep, {} if sweeps is None else sweeps)


def _keep(name: str) -> float:
    worker = registry.find(name)
    try:
        keep = worker.option("keep") if worker else None
    except InvalidJob:  # Its options are wrong, as the nodes report. Other jobs must still go.
        return conf.FOR_EVER
    return conf.settings().keep_completed if keep is None else float(keep)
