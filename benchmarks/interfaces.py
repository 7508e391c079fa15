"""Time each way of calling django-moul, on a small table and on a large one.

Run `python -m benchmarks.interfaces [--rows 1000 1000000]`; DATABASE_URL names a server to use.
"""

import argparse
import asyncio
import io
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from itertools import count

from benchmarks.site import empty_database

# isort: split
from asgiref.sync import sync_to_async
from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection, connections
from django.tasks import task
from django.test import Client

from django_moul import Limit, enqueue_many, worker
from django_moul.models import Job
from django_moul.testing import drain

API = "/api/moul"
ADMIN = "/admin/django_moul"


@dataclass
class Line:
    sku: str
    price: Decimal
    at: datetime


def handle(number: int = 0, lines: list[Line] | None = None) -> None: ...


plain = worker(name="plain")(handle)
unique = worker(name="unique", unique=True)(handle)
limited = worker(name="limited", limit=Limit(running=1, key="{number}"))(handle)


@task
def a_task(number: int) -> None: ...


def ms(call: Callable[[], object], times: int = 5) -> float:
    """The median, after a first call to warm up unless there is to be only one."""
    seconds = []
    for _ in range(times + (times > 1)):
        began = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began)
    return 1000 * statistics.median(seconds[-times:])


def fill(rows: int) -> None:
    """A tenth dead, a tenth due tomorrow, and the rest completed."""
    now = datetime.now(UTC)
    enqueue_many(plain.using(queue="big").prepare(n) for n in range(rows * 8 // 10))
    Job.objects.update(state="completed", completed_at=now)
    enqueue_many(plain.using(queue="big").prepare(n) for n in range(rows // 10))
    dead = {"state": "discarded", "discarded_at": now, "error": "OSError", "cause": "OSError"}
    Job.objects.filter(state="available").update(**dead)
    enqueue_many(plain.using(queue="big", delay=86400).prepare(n) for n in range(rows // 10))
    # A server would soon clear away the row versions that these updates left.
    tidy = {"postgresql": "VACUUM ANALYZE", "mysql": "OPTIMIZE TABLE moul_job"}
    if sql := tidy.get(connection.vendor):
        connection.cursor().execute(sql)


async def aenqueue_ms() -> float:
    began = time.perf_counter()
    for number in range(200):
        await plain.aenqueue(number)
    seconds = time.perf_counter() - began
    await sync_to_async(connections.close_all)()
    return 1000 * seconds / 200


def measure(env: dict[str, str]) -> Iterator[tuple[str, float]]:
    headers = {"X-Admin-Key": settings.MOUL["ADMIN_KEY"]}
    client, numbers = Client(headers=headers, raise_request_exception=True), count()
    client.force_login(User.objects.create_superuser("operator"))

    def request(path: str, body: object = None) -> Callable[[], None]:
        def send() -> None:
            method, data = ("POST", json.dumps(body)) if body else ("GET", "")
            assert client.generic(method, path, data, "application/json").status_code < 300

        return send

    def command(*words: str) -> Callable[[], object]:
        return lambda: call_command("moul_worker", *words, stdout=io.StringIO())

    def python(*words: str, **more: str) -> Callable[[], object]:
        run = [sys.executable, *words]
        return lambda: subprocess.run(run, env=env | more, check=True, capture_output=True)

    yield (
        "worker: start, find nothing, stop",
        ms(python("-m", "django", "moul_worker", "--burst"), 3),
    )

    # Reading comes first, since the enqueueing below adds 20,000 rows.
    shown = Job.objects.filter(state="discarded")[0]
    for name, call in {
        "REST: list": request(f"{API}/big/records"),
        "REST: metrics": request(f"{API}/metrics"),
        "admin: overview": request(f"{ADMIN}/overview/"),
        "admin: dead letters": request(f"{ADMIN}/deadletter/"),
        "admin: jobs": request(f"{ADMIN}/job/"),
        "admin: jobs, filtered": request(f"{ADMIN}/job/?state=discarded&queue=big"),
        "admin: one job": request(f"{ADMIN}/job/{shown.id}/change/"),
        "CLI: `status`": command("status"),
        "CLI: `list-failed`": command("list-failed"),
    }.items():
        yield name, ms(call)

    enqueue_many(plain.prepare(n) for n in range(500))
    yield "`drain()`, per job", ms(drain, 1) / 500

    lines = [Line(f"sku-{n}", Decimal(n), datetime.now(UTC)) for n in range(1000)]
    first, record = plain.enqueue(), {"worker": "plain", "args": {"number": 1}}
    for name, call in {
        "`enqueue`": lambda: plain.enqueue(1),
        "`enqueue`, 1,000 dataclasses": lambda: plain.enqueue(lines=lines),
        "`enqueue`, unique and new": lambda: unique.enqueue(next(numbers)),
        "`enqueue`, unique and repeated": lambda: unique.enqueue(-1),
        "`enqueue`, limited": lambda: limited.enqueue(next(numbers)),
        "`enqueue`, with `after`": lambda: plain.using(after=first).enqueue(),
        "django.tasks `enqueue`": lambda: a_task.enqueue(1),
        "REST: one job": request(f"{API}/default/records", record),
    }.items():
        yield name, ms(call, 100)
    yield "`aenqueue`", asyncio.run(aenqueue_ms())
    for name, call in {
        "`enqueue_many`, 1,000": lambda: enqueue_many(map(plain.prepare, range(1000))),
        "`enqueue_many`, 1,000 unique": lambda: enqueue_many(
            unique.prepare(next(numbers)) for _ in range(1000)
        ),
        "REST: 1,000 jobs": request(f"{API}/default/records", [record] * 1000),
    }.items():
        yield name, ms(call)
    dead = Job.objects.filter(state="discarded").count()
    yield "CLI: `retry` of all the dead, per job", ms(command("retry", "big"), 1) / dead

    def start(*apps: str) -> float:
        apps = (*(app for app in settings.INSTALLED_APPS if app.startswith("django.")), *apps)
        configure = f"django.conf.settings.configure(INSTALLED_APPS={apps})"
        return ms(python("-c", f"import django.conf; {configure}; django.setup()"))

    yield "added to a site's start-up", start("django_moul") - start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 1_000_000])
    sizes, columns = parser.parse_args().rows, []
    for rows in sizes:
        with empty_database() as env:
            fill(rows)
            columns.append(dict(measure(env)))
    print(f"| {connection.display_name}, ms | {' | '.join(f'{rows:,} rows' for rows in sizes)} |")
    print("|---" * (len(sizes) + 1) + "|")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(f'{column[name]:.3g}' for column in columns)} |")


if __name__ == "__main__":
    main()
