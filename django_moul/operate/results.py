"""Waiting for a job's result."""

import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from asgiref.sync import sync_to_async

from django_moul import runtime, validation
from django_moul.core.transitions import FINISHED
from django_moul.db import database
from django_moul.exceptions import NoResult
from django_moul.models import Job
from django_moul.options import Duration

FIRST_PAUSE_SECONDS = 0.001  # Each pause between polls is longer than the last by this much.
LONGEST_PAUSE_SECONDS = 0.1


def wait(job: Job, timeout: Duration | None) -> Any:
    pauses = _pauses(job, timeout)
    while not _has_completed(job):
        time.sleep(next(pauses))
    return job.result


async def await_(job: Job, timeout: Duration | None) -> Any:
    pauses = _pauses(job, timeout)
    while not await sync_to_async(_has_completed)(job):
        await runtime.sleep(next(pauses))
    return job.result


def _pauses(job: Job, timeout: Duration | None) -> Iterator[float]:
    given = validation.clean({"timeout": timeout}, {"timeout": validation.duration}, "option")
    deadline = time.monotonic() + given.get("timeout", float("inf"))

    def pause(round_: int) -> float:
        left = deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError(f"{job.id} had not completed after {given['timeout']:g} s.")
        return min(FIRST_PAUSE_SECONDS * round_, LONGEST_PAUSE_SECONDS, left)

    return map(pause, count(1))


def _has_completed(job: Job) -> bool:
    try:
        # The state alone is polled, since the arguments may be long.
        if Job.objects.values_list("state", flat=True).get(pk=job.id) in FINISHED:
            job.refresh_from_db()
            if job.state == "discarded":
                raise NoResult(f"{job.id} was discarded. {job.error}")
            return bool(job.state == "completed")
    except Job.DoesNotExist:
        raise NoResult(
            f"{job.id} is not stored: it was deleted or pruned, or is not committed."
        ) from None
    if database().connection.in_atomic_block:
        raise NoResult(
            f"Waiting for {job.id} inside a transaction could keep it from ever finishing. "
            "Commit first; in a test, call drain()."
        )
    return False
