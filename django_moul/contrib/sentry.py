"""Built-in middleware for Sentry's SDK, versions 2 and 3, in force once the project initialises it.

The SDK may not be installed, so it is found among the modules that the project has imported.

Version 3 streams each span as it ends. Version 2 sends whole transactions, through a different
API, unless it has been told to stream.
"""

import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from asgiref.sync import sync_to_async

from django_moul import conf, runtime, serialization, signals
from django_moul.compat import TASK_LOGGERS
from django_moul.core import callbacks
from django_moul.core.outcomes import Claim
from django_moul.exceptions import JobInterrupted
from django_moul.masking import MASK, Masker

if TYPE_CHECKING:
    from django_moul.engine.attempt.attempt import Attempt
    from django_moul.jobs.layers import Sending
    from django_moul.models import Job

# The key of a job's meta that holds the trace. Its "_" keeps unique jobs merging across traces.
META_KEY = "_sentry"
ORIGIN = "auto.queue.django_moul"
DJANGO_ORIGIN = "auto.http.django"
PUBLISH = "queue.publish"
FLUSH_SECONDS = 1
MAIL_WORKER = "django_moul.mail.send"
FREE_TEXT = ("message", "logentry", "breadcrumbs", "extra")  # The parts of an event that have it.

_INTERRUPTED = f"{JobInterrupted.__module__}.{JobInterrupted.__qualname__}"


def built_in() -> list[Any]:
    """The middleware, if the project has initialised the SDK."""
    # Another thread may be half-way through importing the SDK, so the function may be missing.
    sdk: Any = sys.modules.get("sentry_sdk")
    if not (hasattr(sdk, "is_initialized") and sdk.is_initialized() and _major() in (2, 3)):
        return []
    return [_middleware()]


@cache
def _middleware() -> "_Reporting":
    """We send an event for each failure, so the log record that reports it must make none."""
    from sentry_sdk.integrations import logging

    ignore = logging.ignore_logger_for_events if _major() >= 3 else logging.ignore_logger
    ignore("django_moul.jobs")
    _sdk().Scope.get_global_scope().add_event_processor(_drop_task_record)
    signals.job_discarded.connect(_report_interruption)
    return _Reporting()


class _Reporting:
    async_safe = True

    def __call__(self, attempt: "Attempt") -> Any:
        return _awatch(attempt) if attempt.is_async else _watch(attempt)

    @contextmanager
    def trace_send(self, sending: "Sending") -> Iterator[None]:
        """If the caller is traced, add a span for its enqueue, and pass the trace to the jobs."""
        if _spans().get_current_span() is None:
            yield
            return
        with _publish_span(sending.worker or "enqueue_many") as span:
            _describe(span, {"messaging.system": "django_moul"})
            headers = {"sentry-trace": _sdk().get_traceparent(), "baggage": _sdk().get_baggage()}
            sending.meta[META_KEY] = {name: value for name, value in headers.items() if value}
            yield
            if sending.queue:
                _describe(span, _message_attributes(sending.ids[0], sending.queue))
            else:
                _describe(span, {"messaging.batch.message_count": len(sending.ids)})

    def report_lost(self, claim: Claim, error: BaseException, stack: str = "") -> None:
        """Send the event of a failure that no middleware saw, as when the job's process died."""
        args, meta = serialization.loads(claim.args), serialization.loads(claim.meta)
        _report_outside_attempt(claim, args, meta, error, stack)

    def flush_reports(self) -> None:
        """Wait briefly for events to be sent, since a process that leaves abruptly loses them."""
        _sdk().flush(FLUSH_SECONDS)


@contextmanager
def _watch(attempt: "Attempt") -> Iterator[None]:
    with _traced(attempt):
        try:
            yield
        finally:
            _report(attempt)


@asynccontextmanager
async def _awatch(attempt: "Attempt") -> AsyncIterator[None]:
    with _traced(attempt):
        try:
            yield
        finally:
            if attempt.error is not None:
                # The project's hooks may block, and a job that has timed out is being cancelled.
                await runtime.protect_from_cancel(partial(sync_to_async(_report), attempt))


@contextmanager
def _traced(attempt: "Attempt") -> Iterator[None]:
    """Give an attempt a scope of its own, and a span in the trace of the code that enqueued it.

    The span is not shown the handler's exception, since a job also snoozes by raising one.
    """
    entered = ExitStack()
    with attempt.contained("starting its Sentry span"):
        entered.enter_context(_scope_of(attempt.claim, lambda: attempt.masker))
        span = entered.enter_context(_root_span(attempt.worker, attempt.meta))
        entered.callback(_describe_attempt, span, attempt)
    try:
        yield
    finally:
        with attempt.contained("ending its Sentry span"):
            entered.close()


def _describe_attempt(span: Any, attempt: "Attempt") -> None:
    attributes = _message_attributes(attempt.id, attempt.queue) | {
        "messaging.message.body.size": len(attempt.claim.args.encode()),
        "messaging.message.retry.count": attempt.attempt - 1,
        "messaging.message.receive.latency": max(0, attempt.waited * 1000),
    }
    _describe(span, attributes)
    if attempt.error is None:
        return
    if _is_streaming():
        span.status = "error"
    else:
        span.set_status("internal_error")


def _report(attempt: "Attempt") -> None:
    for job in attempt.failed_jobs():
        assert job.error is not None
        with job.contained("telling Sentry of its failure"):
            _send(job.worker, job.error, job.stack)


def _report_outside_attempt(
    job: "Claim | Job", args: Any, meta: Any, error: BaseException, stack: str = ""
) -> None:
    with _scope_of(job, partial(Masker, job.worker, args, meta)):
        _continue_trace(job.worker, meta)
        _send(job.worker, error, stack)


def _send(worker: str, error: BaseException, stack: str) -> None:
    """Send the event of a failed attempt. This runs the project's hooks."""
    options = {} if _major() >= 3 else {"client_options": _sdk().get_client().options}
    mechanism = {"type": "django_moul", "handled": False}
    event, hint = _sdk().utils.event_from_exception(error, mechanism=mechanism, **options)
    if error.__traceback__ is None:
        # A timeout or a crash has no frames to be grouped by, so all workers' would fall together.
        event["fingerprint"] = [type(error).__name__, worker]
        if stack:
            event["extra"] = {"stack": stack}
    _sdk().capture_event(event, hint=hint)


def _drop_task_record(event: Any, hint: Any) -> Any:
    """Django logs an error for a task that we discard. Other backends' tasks need that event."""
    is_ours = callbacks.ABOUT.get() is not None
    return None if is_ours and event.get("logger") in TASK_LOGGERS else event


def _report_interruption(job: "Job", **kwargs: object) -> None:
    """An interrupted attempt has not failed, so only its discarding shows that work was lost."""
    last = job.errors[-1]
    # With a traceback, the handler raised it, and the attempt has had its event.
    if last["exception"] != _INTERRUPTED or last["traceback"]:
        return
    _report_outside_attempt(job, job.args, job.meta, JobInterrupted(last["message"]))


@contextmanager
def _scope_of(job: "Claim | Job", get_masker: Callable[[], Masker]) -> Iterator[None]:
    with _sdk().isolation_scope() as scope:
        scope.clear_breadcrumbs()
        scope.set_tag("moul.worker", job.worker)
        scope.set_tag("moul.queue", job.queue)
        scope.set_tag("moul.job_id", job.id)
        scope.set_tag("moul.attempt", str(job.attempt))
        scope.add_event_processor(partial(_add_job, job, get_masker))
        yield


def _add_job(job: "Claim | Job", get_masker: Callable[[], Masker], event: Any, hint: Any) -> Any:
    """Describe the job in an event, and take the job's secrets out of it."""
    if event.get("type"):  # Only errors and messages have no type.
        return event
    masker = get_masker()
    described = {"id": job.id, "attempt": job.attempt, "max_attempts": job.max_attempts}
    args = masker.args
    if _may_send_arguments():
        described["args"] = args
    by_name = args | masker.named_args  # A task's are stored as `args` and `kwargs`.
    hidden_names = {name for name in by_name if "args" not in described or by_name[name] == MASK}
    event.setdefault("contexts", {})["job"] = described
    event.setdefault("transaction", job.worker)
    if record := hint.get("log_record"):
        # The parameters are left out, since only the message says which of them is a password.
        event["logentry"] = {"message": str(record.msg), "formatted": record.getMessage()}
    # These may hold any object, so they are first turned into the JSON that would be sent.
    written = _sdk().serializer.serialize({key: event[key] for key in FREE_TEXT if key in event})
    event.update({key: masker.data(written[key]) for key in FREE_TEXT if key in written})
    for source in *_values(event, "exception"), *_values(event, "threads"):
        if source.get("value"):
            source["value"] = masker.text(source["value"])
        for frame in (source.get("stacktrace") or {}).get("frames", ()):
            if job.worker == MAIL_WORKER:  # A backend's variables hold the mail, links and all.
                frame.pop("vars", None)
            else:
                _hide_variables(frame, masker, hidden_names)
    return event


def _values(event: Any, part: str) -> Any:
    return event.get(part, {}).get("values", ())


def _hide_variables(frame: dict[str, Any], masker: Masker, hidden_names: set[str]) -> None:
    """The SDK sends each frame's local variables, and the arguments are among them."""
    variables = frame.pop("vars", None)
    is_engine = (frame.get("module") or "").startswith(("django_moul.", "asgiref."))
    if variables and not is_engine:
        hidden = dict.fromkeys(hidden_names.intersection(variables), MASK)
        frame["vars"] = masker.data(variables) | hidden


def _message_attributes(job_id: str, queue: str) -> dict[str, Any]:
    return {
        "messaging.system": "django_moul",
        "messaging.message.id": job_id,
        "messaging.destination.name": queue,
    }


# What differs between the versions.


def _sdk() -> Any:
    return sys.modules["sentry_sdk"]


def _major() -> int:
    return int(_sdk().VERSION.partition(".")[0])


def _is_streaming() -> bool:
    options = _sdk().get_client().options
    experiments = options.get("_experiments") or {}
    lifecycle = options.get("trace_lifecycle") or experiments.get("trace_lifecycle")
    return _major() >= 3 or lifecycle == "stream"


def _spans() -> Any:
    """The module that starts and finds spans."""
    return _sdk().traces if _is_streaming() else _sdk()


def _may_send_arguments() -> bool:
    """Version 3 has no `send_default_pii`, and its `data_collection` allows everything by default.

    It keeps no note of what the project chose, so there only our own setting can say yes.
    """
    options = _sdk().get_client().options
    collection = options.get("data_collection") or {}
    is_in_force = _major() >= 3 or collection.get("provided_by_user")
    if is_in_force and not collection["queues"]:
        return False
    return conf.settings().sentry_arguments or bool(options.get("send_default_pii"))


def _continue_trace(worker: str, meta: dict[str, Any]) -> Any:
    """Join the job's trace, or begin a new one. Version 2 returns a transaction to be started."""
    headers = meta.get(META_KEY)
    if not isinstance(headers, dict):
        headers = {}
    if _is_streaming():
        return _spans().continue_trace(headers)
    return _sdk().continue_trace(headers, "queue.process", worker, "task")


def _root_span(worker: str, meta: dict[str, Any]) -> Any:
    transaction = _continue_trace(worker, meta)
    if not _is_streaming():
        return _sdk().start_transaction(transaction)
    attributes = {
        "sentry.op": "queue.process",
        "sentry.origin": ORIGIN,
        "sentry.segment.name.source": "task",
    }
    return _spans().start_span(name=worker, attributes=attributes, parent_span=None)


def _publish_span(name: str) -> Any:
    if not _is_streaming():
        span = _sdk().start_span(op=PUBLISH)
        span.description = name  # The argument for it changed its name within version 2.
        return span
    current = _spans().get_current_span()
    known = current.get_attributes()
    is_of_task = known.get("sentry.origin") == DJANGO_ORIGIN and known.get("sentry.op") == PUBLISH
    if is_of_task and "messaging.system" not in known:
        return nullcontext(current)  # Version 3 has itself opened one around `Task.enqueue`.
    attributes = {"sentry.op": PUBLISH, "sentry.origin": ORIGIN}
    return _spans().start_span(name=name, attributes=attributes)


def _describe(span: Any, attributes: dict[str, Any]) -> None:
    set_attribute = span.set_attribute if _is_streaming() else span.set_data
    for name, value in attributes.items():
        set_attribute(name, value)
