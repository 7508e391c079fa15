"""Server-sent events, from Django's own ASGI application."""

import asyncio
import threading
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import pytest
from asgiref.sync import sync_to_async
from asgiref.testing import ApplicationCommunicator
from django.core.asgi import get_asgi_application
from django.db import connections
from django.db.backends.signals import connection_created

from django_moul import current_job, enqueue_many, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests.events import until
from tests.watch.support import parse_event

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def greet():
    @worker
    def greet(name):
        current_job().stream("Hello,")
        current_job().stream(name)

    return greet


@pytest.fixture
def run(settings):
    """Runs a test's coroutine as a server would, so that each request has a thread of its own."""
    settings.MIDDLEWARE = ["django.middleware.gzip.GZipMiddleware", f"{__name__}.querying"]
    yield asyncio.run
    until(lambda: "moul-watch" not in [thread.name for thread in threading.enumerate()])


def querying(get_response):
    """As a site's sessions or tenants do."""

    def middleware(request):
        with connections["default"].cursor() as cursor:
            cursor.execute("SELECT 1")
        return get_response(request)

    return middleware


async def elsewhere(function):
    def call():
        try:
            return function()
        finally:
            connections.close_all()

    return await sync_to_async(call, thread_sensitive=False)()


@asynccontextmanager
async def stream(url, last_id=""):
    headers = {"host": "testserver", "accept": "text/event-stream", "last-event-id": last_id}
    headers["accept-encoding"] = "gzip"  # Events must come as plain text all the same.
    scope = {"type": "http", "method": "GET", "path": url}
    scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]
    request = ApplicationCommunicator(get_asgi_application(), scope)
    await request.send_input({"type": "http.request"})

    async def next_event():
        body = (await request.receive_output(30)).get("body")
        return body and parse_event(body.decode())

    try:
        yield SimpleNamespace(status=(await request.receive_output(30))["status"], next=next_event)
    finally:
        await request.send_input({"type": "http.disconnect"})
        await request.wait(30)


async def rest_of(events):
    chunks = []
    while event := await events.next():
        chunks += event[1]["chunks"]
    return chunks


def test_a_stream_follows_its_job_to_the_end_and_resumes_where_it_was(run, greet):
    url = greet.enqueue("Oolong").watch_url()

    async def main():
        async with stream(url) as events:
            assert (await events.next())[1]["state"] == "available"
            await elsewhere(drain)
            assert await rest_of(events) == ["Hello,", "Oolong"]
        async with stream(url, last_id="1") as events:
            last_id, update = await events.next()
            assert (update["chunks"], update["finished"]) == (["Oolong"], True)
        async with stream(url, last_id) as events:
            assert events.status == 204

    run(main())


def test_a_stream_ends_when_its_job_goes_or_its_url_expires(run, greet):
    job = greet.enqueue("Oolong")

    async def ends_with(url, act):
        async with stream(url) as events:
            await events.next()
            await elsewhere(act)
            assert await events.next() is None
        async with stream(url) as events:
            return events.status

    assert run(ends_with(job.watch_url(expires=1.5), lambda: None)) == 410
    assert run(ends_with(job.watch_url(), job.delete)) == 404


@pytest.mark.parametrize(
    "count", [20, pytest.param(1000, marks=[pytest.mark.slow, pytest.mark.on("postgresql")])]
)
def test_many_streams_cost_the_queries_and_the_connection_of_one(run, greet, count, monkeypatch):
    from tests.internals import Database, watch_views

    monkeypatch.setattr(watch_views, "STREAM_SECONDS", 100)  # Opening them all takes a while.
    enqueue_many(greet.prepare(number) for number in range(count))
    urls = [job.watch_url() for job in Job.objects.order_by("sequence")]
    opened, statements = [], []
    execute = Database.execute

    def note_statement(self, sql, *params):
        if threading.current_thread().name == "moul-watch":
            statements.append(sql)
        return execute(self, sql, *params)

    def note_connection(connection, **kwargs):
        opened.append(connection)

    async def main():
        async with AsyncExitStack() as stack:
            streams = []
            for start in range(0, count, 20):
                opening = [stack.enter_async_context(stream(url)) for url in urls[start:][:20]]
                streams += await asyncio.gather(*opening)
            await asyncio.gather(*(events.next() for events in streams))

            statements.clear()
            began = asyncio.get_running_loop().time()
            await elsewhere(lambda: until(lambda: len(statements) >= 5))
            seconds = asyncio.get_running_loop().time() - began
            assert len(statements) <= 20 * seconds + 1  # One stream makes twenty queries a second.
            assert len(opened) > count
            assert len({id(one) for one in opened if one.connection is not None}) == 1

            await elsewhere(drain)
            read = await asyncio.gather(*map(rest_of, streams))
            assert read == [["Hello,", number] for number in range(count)]

    monkeypatch.setattr(Database, "execute", note_statement)
    connection_created.connect(note_connection)
    try:
        run(main())
    finally:
        connection_created.disconnect(note_connection)
