"""The view behind `Job.watch_url()`. The signature is its only credential."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import suppress

from asgiref.sync import sync_to_async
from django.contrib.auth.decorators import login_not_required
from django.core.handlers.asgi import ASGIRequest
from django.core.signing import BadSignature
from django.db import connections
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_http_methods

from django_moul import serialization
from django_moul.db import database
from django_moul.models import Job
from django_moul.watch import links, updates
from django_moul.watch.poller import Poller
from django_moul.watch.updates import Reader, Update

JSON = "application/json"
EVENTS = "text/event-stream"
LAST_EVENT_ID = "finished"
RECONNECT_MILLISECONDS = 500
# A server that is stopping waits for its responses, and a proxy cuts off one that is silent.
# So a stream ends after this long, and the browser resumes it.
STREAM_SECONDS = 20
# Without these headers, events may be held back until their stream ends.
UNBUFFERED = {
    "X-Accel-Buffering": "no",  # For nginx.
    "Content-Encoding": "identity",  # For GZipMiddleware.
}

_poller = Poller()


class _Refusal(Exception):
    def __init__(self, status: int, detail: str) -> None:
        self.response = _json({"detail": detail}, status)


@csrf_exempt
@login_not_required
@require_http_methods(["GET", "POST"])
def watch(request: HttpRequest, token: str) -> HttpResponseBase:
    try:
        return _answer(request, _link(token))
    except _Refusal as refusal:
        return refusal.response


def _answer(request: HttpRequest, link: links.Link) -> HttpResponseBase:
    if request.headers.get("Last-Event-ID") == LAST_EVENT_ID:
        return HttpResponse(status=204)  # This alone stops a browser from reconnecting.
    reader = Reader(link, _cursor(request))
    if request.method == "POST":
        _cancel(link)
    elif request.get_preferred_type([JSON, EVENTS]) == EVENTS:
        return _event_response(request, reader)
    return _json(_read_now(reader))


def _link(token: str) -> links.Link:
    try:
        link = links.read(token)
    except BadSignature:
        raise _Refusal(403, "This link was altered, or was not made by this site.") from None
    if link.seconds_left <= 0:
        raise _Refusal(410, "This link has expired.")
    return link


def _cursor(request: HttpRequest) -> int:
    """A browser that reconnects repeats its first URL, so the header is the newer of the two."""
    text = request.headers.get("Last-Event-ID") or request.GET.get("cursor") or "0"
    if not re.fullmatch(r"[0-9]{1,18}", text.strip()):
        raise _Refusal(400, "The cursor must be the number that an earlier answer gave.")
    return int(text)


def _cancel(link: links.Link) -> None:
    if not link.may_cancel:
        raise _Refusal(403, "This link was not made for cancelling its job.")
    job = Job.objects.only("inserted_at").filter(pk=link.job_id).first()
    if job and link.is_for(job.inserted_at):
        job.cancel()


def _read_now(reader: Reader) -> Update:
    return _found(updates.read(database(), [reader]).get(reader))


def _found(update: Update | None) -> Update:
    if update is None:
        raise _Refusal(404, "This job is gone: it was deleted, or is no longer kept.")
    return update


def _json(data: object, status: int = 200) -> HttpResponse:
    return HttpResponse(serialization.dumps(data), JSON, status)


# Server-sent events


def _event_response(request: HttpRequest, reader: Reader) -> HttpResponseBase:
    if not isinstance(request, ASGIRequest):
        # A stream would keep one of the server's few threads. The browser comes back for more.
        return HttpResponse(_event(_read_now(reader)), EVENTS)
    _release_connections()
    answer = _poller.next_update(reader, previous=None)
    try:
        first = _found(answer.result(STREAM_SECONDS))
    finally:
        answer.cancel()
    return StreamingHttpResponse(_events(reader.link, first), EVENTS, headers=UNBUFFERED)


async def _events(link: links.Link, first: Update) -> AsyncIterator[str]:
    await sync_to_async(_release_connections)()  # Middleware may have made a query on the way out.
    deadline = asyncio.get_running_loop().time() + min(STREAM_SECONDS, link.seconds_left)
    update: Update | None = first
    while update:
        yield _event(update)
        update = None if update["finished"] else await _following(link, update, deadline)


async def _following(link: links.Link, previous: Update, deadline: float) -> Update | None:
    """None ends the stream. If the job is gone, the browser is told so when it reconnects."""
    with suppress(TimeoutError):
        async with asyncio.timeout_at(deadline):
            reader = Reader(link, previous["cursor"])
            return await asyncio.wrap_future(_poller.next_update(reader, previous))
    return None


def _event(update: Update) -> str:
    event_id = LAST_EVENT_ID if update["finished"] else update["cursor"]
    data = serialization.dumps(update)
    return f"retry: {RECONNECT_MILLISECONDS}\nid: {event_id}\ndata: {data}\n\n"


def _release_connections() -> None:
    """Django would keep those that middleware has opened until the stream ended."""
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close()
