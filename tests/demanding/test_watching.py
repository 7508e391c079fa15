"""Watching jobs on a site with tenants, a cache of queries and ATOMIC_REQUESTS."""

import asyncio

import httpx
import pytest
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.db import connection
from django.urls import include, path

from django_moul import current_job, worker
from django_moul.testing import drain
from tests import sentry
from tests.demanding.test_life_cycle import database  # noqa: F401
from tests.events import happened, record
from tests.watch.support import parse_event

urlpatterns = [path("moul/", include("django_moul.urls"))]


@pytest.mark.slow
@pytest.mark.on("postgresql")
def test_a_url_reveals_only_its_own_job_at_any_tenants_host(site, database):  # noqa: F811
    env = sentry.environment(3) | {"DJANGO_SETTINGS_MODULE": "tests.demanding.settings"}
    process = site.call(visit, env=env, DATABASES={"default": database}, ANYMAIL={})
    assert process.wait(100) == 0, process.output
    answers = happened("answered")
    assert len(answers) == 4
    for answer in answers:
        assert answer.json == answer.event
        assert (answer.json["chunks"], answer.json["result"]) == ([answer.owner], answer.owner)
        assert ({"acme", "globex"} - {answer.owner}).pop() not in str(answer.json)


def visit():
    from django_tenants.utils import schema_context

    from tests.demanding import visitor

    @worker
    def whose():
        current_job().stream(connection.schema_name)
        return connection.schema_name

    async def ask(owner, url):
        transport = httpx.ASGITransport(get_asgi_application())
        async with httpx.AsyncClient(transport=transport, trust_env=False) as client:
            for host in urls:
                address = f"http://{host}.example.com{url}"
                plain = await client.get(address)
                events = await client.get(address, headers={"Accept": "text/event-stream"})
                record(
                    "answered", owner=owner, json=plain.json(), event=parse_event(events.text)[1]
                )

    settings.ROOT_URLCONF = __name__
    visitor.set_up()
    urls = {}
    for customer in visitor.LANGUAGES:
        with schema_context(customer):
            urls[customer] = whose.enqueue().watch_url(result=True)
    drain()
    for owner, url in urls.items():
        asyncio.run(ask(owner, url))
