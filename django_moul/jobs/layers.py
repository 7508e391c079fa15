"""The middleware in force, and what it adds outside an attempt: a scope, a trace and `meta`."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from asgiref.sync import async_to_sync, sync_to_async
from msgspec.structs import replace

from django_moul import conf, serialization, validation
from django_moul.contrib import sentry
from django_moul.jobs.insert import Prepared, Template


def in_force() -> list[Callable[[Any], Any]]:
    """Outermost first. A project may initialise Sentry at any time, so this is never cached."""
    return sentry.built_in() + conf.settings().wrappers


def hooks(name: str) -> list[Callable[..., Any]]:
    """The functions of this name that middleware has, for what happens outside an attempt."""
    return [getattr(layer, name) for layer in in_force() if hasattr(layer, name)]


# The scope that keeps one tenant's names of events and schedules from meeting another's.


MAX_SCOPE = 190

check_scope = validation.text(
    rf"[^\0\ud800-\udfff]{{0,{MAX_SCOPE}}}(?<!\s)",
    f"text of up to {MAX_SCOPE} characters that does not end in a space",
)


def current_scope() -> str:
    """What the middleware's `scope()` returns here, as text. It is empty if there is no scope.

    Async code must call this through `sync_to_async`, where a tenant's connection is.
    """
    layers = [layer for layer in conf.settings().wrappers if hasattr(layer, "scope")]
    given = [layer.scope() for layer in layers]
    parts = ["" if part is None else str(part) for part in given]
    if not any(parts):
        return ""
    if len(parts) > 1:
        # Quoting keeps ("a/b", "c") apart from ("a", "b/c").
        parts = [quote(part, safe="") for part in parts]
    scope: str = validation.clean({"scope": "/".join(parts)}, {"scope": check_scope}, "")["scope"]
    return scope


# Letting tracers put a span around an enqueue, and add their trace to its jobs' meta.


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
    return hooks("trace_send")


@contextmanager
def traced(worker: str | None = None, queue: str | None = None) -> Iterator[Sending]:
    sending = Sending(worker, queue)
    with ExitStack() as stack:
        for tracer in tracers():
            stack.enter_context(tracer(sending))
        yield sending


# Jobs that async code has prepared, for which middleware has yet to give its `meta`.
#
# A `meta` hook may read the database connection, as one for django-tenants does. An event loop has
# a different connection from the thread that runs its ORM calls, and would give the wrong tenant.
# So the hooks are called later, on the thread that stores the job.


class Unfinished(Prepared, frozen=True, kw_only=True):
    finish: Callable[[], Prepared]
    context: Context  # As it was at `prepare()`, since hooks read context variables too.


def must_wait_for_thread() -> bool:
    for layer in conf.settings().wrappers:
        if hasattr(layer, "meta") and not getattr(layer, "async_safe", False):
            return is_on_event_loop()
    return False


def finished(job: Prepared) -> Prepared:
    """The job with its `meta`. Call this before anything reads a prepared job's template."""
    if not isinstance(job, Unfinished):
        return job
    # This comes back to the present thread. `context.run` would hide the values of asgiref's
    # Locals, such as the active language, which are visible only where asgiref has taken them.
    return async_to_sync(sync_to_async(job.finish, context=job.context.copy()))()


def is_on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
