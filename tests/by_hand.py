"""A node's moves, made one at a time, for tests that choose how they interleave."""

import threading
from functools import lru_cache

from django.db import connection

from django_moul.models import Job
from tests.internals import (
    Cycle,
    Ending,
    Failure,
    Outcome,
    database,
    due,
    prune,
    record_outcomes,
    registry,
)


@lru_cache(maxsize=8)
def cycle_of(node):
    return Cycle(node, registry.workers)


def claim(count=1, queue="default", node="node"):
    cycle_of(node).poll(db := database())
    with db.transaction():
        return cycle_of(node).claim(db, queue, count).jobs


def end(job, ending=Ending.COMPLETED, delay=0):
    failure = Failure.of(ValueError()) if ending in (Ending.FAILED, Ending.DISCARDED) else None
    with (db := database()).transaction():
        record_outcomes(db, [Outcome(job, ending, failure=failure, delay=delay)])


def catch_up(workers=registry.workers):
    with (db := database()).transaction():
        due.stage(db)
        Cycle("node", workers).recheck(db)


def prune_all():
    return sum(prune(lambda worker: 0))


def in_another_thread(function):
    def run():
        try:
            function()
        finally:
            connection.close()

    thread = threading.Thread(target=run)
    thread.start()
    return thread


def states(*jobs):
    found = dict(Job.objects.values_list("id", "state"))
    return [found.get(getattr(job, "id", job)) for job in jobs]
