"""What callers can catch, what handlers can raise, and the causes recorded on jobs."""

from datetime import timedelta
from typing import Any

from django.core.exceptions import ImproperlyConfigured


class MoulError(Exception):
    """The base of every error that django-moul raises."""


class InvalidJob(MoulError, ValueError, TypeError):
    """An argument, option or value was refused. `field` names the one at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class UnknownWorker(InvalidJob, LookupError):
    """No worker has that name."""


class DuplicateWorker(MoulError, ImproperlyConfigured):
    """Two workers were declared with one name."""


class DuplicateJob(MoulError):
    """A job with that id exists already."""


class JobExecuting(MoulError):
    """A running job cannot be deleted."""


class NoResult(MoulError):
    """The job was discarded or deleted, or could never finish while the caller waits."""


class ChildFailed(MoulError):
    """The child `id` has no result to give. `error` says why."""

    def __init__(self, id: str, error: str) -> None:
        super().__init__(id, error)
        self.id = id
        self.error = error

    def __str__(self) -> str:
        return f"Child {self.id} has no result: {self.error}"


class ClaimLost(MoulError):
    """This attempt no longer owns its job, so it may record nothing."""


class Snooze(Exception):
    """Raise in a handler to run the job again later, without using an attempt."""

    def __init__(self, seconds: float | timedelta) -> None:
        super().__init__(seconds)
        self.seconds = seconds


class Requeue(Snooze):
    """Raise in a handler to run the job again as `prepare()` describes it.

    The job keeps its id, and uses no attempt. An error that this is raised `from` is recorded.
    """

    def __init__(self, prepared: Any) -> None:
        super().__init__(0)
        self.prepared = prepared


class Retry(Exception):
    """Raise in a handler to fail the attempt, and choose the delay before the next.

    The error that is being handled, if there is one, is recorded as the cause.
    """

    def __init__(self, after: float | timedelta) -> None:
        super().__init__(after)
        self.after = after

    def __str__(self) -> str:
        return f"The handler asked for a retry after {self.after}."


class Suspended(BaseException):
    """Ends an attempt whose wait has no answer yet. It is not an error: let it pass."""


class Discard(Exception):
    """Raise in a handler to send the job to the dead-letter queue now."""


class FlowHeld(MoulError):
    """A flow's code no longer fits what it has stored, so nothing more of it runs."""


class JobCancelled(MoulError):
    """Someone cancelled the job."""


class JobExpired(MoulError):
    """The job had not started by its `expires` time."""


class JobInterrupted(MoulError):
    """The job's node stopped, or could not renew its lease, before the handler had finished."""


class JobSuperseded(MoulError):
    """A newer debounced job started in this one's place, and has no result to give it."""


class UpstreamDeleted(MoulError):
    """A job that this one needed was deleted before it completed."""


class WorkerDied(MoulError):
    """The process that had claimed the job ended without recording an outcome."""


class CannotRun(MoulError):
    """A node lacks the job's worker, or the arguments no longer fit it."""
