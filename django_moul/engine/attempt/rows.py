"""Loading the rows of model arguments, as the first thing that a handler's call does.

So they are read inside the middleware, with the job's tenant in force, and inside the transaction
of an atomic job.
"""

from collections.abc import Callable
from typing import Any

from asgiref.sync import sync_to_async
from django.db import Error

from django_moul.exceptions import Retry
from django_moul.jobs.model_arguments import Rows
from django_moul.jobs.worker import Worker


def loading_first(
    worker: Worker[..., Any],
    calls: list[dict[str, Any]],
    then: Callable[[Rows], Any],
    *,
    attempt: int,
    is_async: bool,
) -> Callable[[], Any]:
    """A function that loads the rows of these decoded arguments, and passes them to `then`."""

    def load() -> Rows:
        try:
            return Rows(calls, worker.arguments.models)
        except Error as error:
            # `retry_on` is about the handler's own errors, and must not discard a job in an outage.
            raise Retry(worker.backoff(attempt)) from error

    async def run_async() -> Any:
        return await then(await sync_to_async(load)())

    return run_async if is_async else lambda: then(load())
