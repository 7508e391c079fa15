"""Letting tracers put a span around an enqueue, and add their trace to its jobs' meta."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from django_moul import serialization
from django_moul.jobs import layers
from django_moul.store.insert import Prepared, Template

Tracer = Callable[["Sending"], AbstractContextManager[None]]


@dataclass
class Sending:
    """One call of `enqueue`, or of `enqueue_many`, which has no single worker or queue."""

    worker: str | None = None
    queue: str | None = None
    meta: dict[str, Any] = field(default_factory=dict)  # Tracers fill this as they are entered.
    ids: list[str] = field(default_factory=list)  # Filled before the tracers are left.
    _latest: tuple[Template, Template] | None = None  # A template, and its copy with that meta.

    def with_trace(self, job: Prepared) -> Prepared:
        if not self.meta:
            return job
        if self._latest is None or self._latest[0] is not job.template:
            meta = serialization.dumps(serialization.loads(job.template.meta) | self.meta)
            self._latest = (job.template, replace(job.template, meta=meta))
        return replace(job, template=self._latest[1])


def tracers() -> list[Tracer]:
    return layers.hooks("trace_send")


@contextmanager
def traced(worker: str | None = None, queue: str | None = None) -> Iterator[Sending]:
    sending = Sending(worker, queue)
    with ExitStack() as stack:
        for tracer in tracers():
            stack.enter_context(tracer(sending))
        yield sending
