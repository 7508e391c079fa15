"""Declaring a batch handler: a function that runs many of a worker's jobs in one call."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import msgspec
from asgiref.sync import iscoroutinefunction

from django_moul import conf, serialization, validation
from django_moul.core.outcomes import Claim
from django_moul.exceptions import DuplicateWorker, InvalidJob
from django_moul.jobs import keys, registry
from django_moul.options import Duration
from django_moul.validation import signature

if TYPE_CHECKING:
    from django_moul.jobs.worker import Worker

DEFAULT_SIZE = 100
DEFAULT_WAIT_SECONDS = 1
MAX_SIZE = 10_000

_CHECKS = {
    "size": validation.integer(1, MAX_SIZE),
    "wait": validation.duration,
    "key": validation.key_format,
}


class BatchOptions(TypedDict, total=False):
    size: int | None
    wait: Duration | None
    key: str | None


class BatchItem(msgspec.Struct, frozen=True):
    """One of the jobs that a batch handler is given, with its `args` by parameter name."""

    id: str
    args: dict[str, Any]  # Defaults are filled in.
    attempt: int


Handler = Callable[[Sequence[BatchItem]], Any]


class Batching:
    """A worker's batch handler, and the rule by which its jobs are put into batches."""

    def __init__(self, worker: "Worker[..., Any]", function: Handler, **given: Any) -> None:
        cleaned = validation.clean(given, _CHECKS, "option")
        self.worker = worker
        self.function = function
        self.size: int = cleaned.get("size", DEFAULT_SIZE)
        self.wait: float = cleaned.get("wait", DEFAULT_WAIT_SECONDS)
        self.key: str | None = cleaned.get("key")
        self.is_async: bool = iscoroutinefunction(function)
        self.origin = registry.Origin.here()
        self._check()

    def _check(self) -> None:
        name = self.worker.name
        function = self.function
        try:
            signature(function).bind([])
        except TypeError:
            message = f"The batch handler of {name} must be a function of one argument, the jobs."
            raise InvalidJob(message) from None
        if validation.is_generator(function):
            raise InvalidJob(f"The batch handler of {name} is a generator; return a list instead.")
        if self.is_async and self.worker.options.get("atomic"):
            raise InvalidJob(f"{name} is atomic, which needs a sync batch handler.", "atomic")
        if self.key:
            keys.check_format(self.key, self.worker.function, name, "key")
        earlier = self.worker.batching
        if earlier and not self.origin.is_reload_of(earlier.origin):
            places = f"{earlier.origin.place} and {self.origin.place}"
            raise DuplicateWorker(f"{name} has two batch handlers, declared at {places}.")

    def group_of(self, job: Claim) -> tuple[str, ...]:
        """What the jobs of one batch have in common, besides their worker and queue."""
        worker = self.worker
        try:
            key = self.key and keys.format_key(self.key, worker.arguments, job.args, job.meta)
        except Exception:  # A dataclass's own checks may raise anything.
            return (job.id,)
        timeout = str(job.timeout) if job.timeout else ""
        return (key or "", _shared_meta(job.meta), timeout, worker.gate(job.args, job.meta) or "")


def _shared_meta(meta: str) -> str:
    """Middleware sees one job for the whole batch, so all must agree on what it may act on."""
    if meta == "{}" or not conf.settings().middleware:
        return ""
    shared = {key: value for key, value in serialization.loads(meta).items() if key[:1] != "_"}
    return msgspec.json.encode(shared, order="sorted").decode() if shared else ""
