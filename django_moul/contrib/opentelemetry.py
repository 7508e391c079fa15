"""Middleware that gives OpenTelemetry a `send` span for each enqueue and a `process` span for each
attempt, named and described by its messaging conventions.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode

from django_moul.core.failures import Failure
from django_moul.masking import Masker

if TYPE_CHECKING:
    from django_moul.engine.attempt.attempt import Attempt
    from django_moul.jobs.layers import Sending

# The key of a job's meta that holds the trace. Its "_" keeps unique jobs merging across traces.
META_KEY = "_otel"

tracer = trace.get_tracer("django_moul")


class _Tracing:
    async_safe = True

    @contextmanager
    def trace_send(self, sending: "Sending") -> Iterator[None]:
        name = f"send {sending.queue}" if sending.queue else "send"
        attributes = _attributes("send", sending.queue, sending.worker)
        with _span(name, SpanKind.PRODUCER, attributes) as span:
            headers: dict[str, str] = {}
            propagate.inject(headers)
            if headers:
                sending.meta[META_KEY] = headers
            try:
                yield
            except Exception as error:
                _record_failure(span, error, Masker())
                raise
            if sending.worker:
                span.set_attribute("messaging.message.id", sending.ids[0])
            else:
                span.set_attribute("messaging.batch.message_count", len(sending.ids))

    @contextmanager
    def __call__(self, job: "Attempt") -> Iterator[None]:
        headers = job.meta.get(META_KEY)
        sender = propagate.extract(headers if isinstance(headers, dict) else {})
        sent_in = trace.get_current_span(sender).get_span_context()
        attributes = _attributes("process", job.queue, job.worker)
        attributes |= {"messaging.message.id": job.id, "django_moul.attempt": job.attempt}
        token = context.attach(sender)  # It also holds the sender's baggage.
        try:
            links = [Link(sent_in)] if sent_in.is_valid else []
            with _span(f"process {job.queue}", SpanKind.CONSUMER, attributes, links) as span:
                try:
                    yield
                finally:
                    if job.error is not None:
                        _record_failure(span, job.error, job.masker)
        finally:
            context.detach(token)


def _attributes(operation: str, queue: str | None, worker: str | None) -> dict[str, str | int]:
    attributes: dict[str, str | int] = {
        "messaging.system": "django_moul",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
    }
    if queue and worker:
        attributes |= {"messaging.destination.name": queue, "django_moul.worker": worker}
    return attributes


def _span(
    name: str, kind: SpanKind, attributes: dict[str, str | int], links: Sequence[Link] = ()
) -> AbstractContextManager[Span]:
    """The SDK must not record exceptions: they hold secrets, and a job also waits by raising."""
    return tracer.start_as_current_span(
        name, None, kind, attributes, links, record_exception=False, set_status_on_exception=False
    )


def _record_failure(span: Span, error: BaseException, masker: Masker) -> None:
    failure = Failure.of(error, None, masker)
    kind = failure.exception.removeprefix("builtins.")
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR, masker.error_line(failure.line))
    described = {
        "exception.type": kind,
        "exception.message": masker.text(failure.message),
        "exception.stacktrace": masker.text(failure.traceback),
    }
    span.add_event("exception", described)


middleware = _Tracing()
