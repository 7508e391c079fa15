"""Background jobs for Django, kept in the project's own database."""

from importlib import import_module
from typing import TYPE_CHECKING

from django_moul.exceptions import (
    ChildFailed,
    Discard,
    DuplicateJob,
    InvalidJob,
    MoulError,
    NoResult,
    Requeue,
    Retry,
    Snooze,
    UnknownWorker,
)

__all__ = [
    "BatchItem",
    "ChildFailed",
    "Debounce",
    "Discard",
    "DuplicateJob",
    "Event",
    "InvalidJob",
    "Limit",
    "MoulError",
    "NoResult",
    "Prepared",
    "Requeue",
    "Retry",
    "RunningJob",
    "Snooze",
    "UnknownWorker",
    "Worker",
    "aemit",
    "aenqueue",
    "aunschedule",
    "current_job",
    "emit",
    "enqueue",
    "enqueue_many",
    "pause",
    "periodic",
    "resume",
    "status",
    "unschedule",
    "with_worker",
    "worker",
]

# Django imports this package before it can load models, so the rest is imported on first use.
_HOMES = {
    "BatchItem": "jobs.batching",
    "Debounce": "jobs.keys",
    "Event": "flows.emitting",
    "Limit": "rules.limits",
    "Prepared": "jobs.insert",
    "RunningJob": "flows.running_job",
    "Worker": "jobs.worker",
    "aemit": "flows.emitting",
    "aenqueue": "jobs.worker",
    "aunschedule": "schedules.stored",
    "current_job": "jobs.context",
    "emit": "flows.emitting",
    "enqueue": "jobs.worker",
    "enqueue_many": "jobs.enqueue",
    "pause": "rules.pauses",
    "periodic": "schedules.periodic",
    "resume": "rules.pauses",
    "status": "operate.stats",
    "unschedule": "schedules.stored",
    "with_worker": "embedded.web",
    "worker": "jobs.worker",
}

if TYPE_CHECKING:
    from django_moul.embedded.web import with_worker
    from django_moul.flows.emitting import Event, aemit, emit
    from django_moul.flows.running_job import RunningJob
    from django_moul.jobs.batching import BatchItem
    from django_moul.jobs.context import current_job
    from django_moul.jobs.enqueue import enqueue_many
    from django_moul.jobs.insert import Prepared
    from django_moul.jobs.keys import Debounce
    from django_moul.jobs.worker import Worker, aenqueue, enqueue, worker
    from django_moul.operate.stats import status
    from django_moul.rules.limits import Limit
    from django_moul.rules.pauses import pause, resume
    from django_moul.schedules.periodic import periodic
    from django_moul.schedules.stored import aunschedule, unschedule
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
