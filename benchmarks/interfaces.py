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
from urllib.parse import urlencode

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
MESSAGE = "HTTPSConnectionPool(host=api.example.com, port=443): Max retries exceeded for order "
TRACEBACK = "File /srv/shop/billing/gateway.py, line 120, in charge: response = post(url) " * 20


@dataclass
class Line:
    sku: str
    price: Decimal
    at: datetime


def handle(number: int = 0, lines: list[Line] | None = None, to: str = "") -> None: ...


plain = worker(name="interfaces.plain")(handle)
unique = worker(name="interfaces.unique", unique=True)(handle)
limited = worker(name="interfaces.limited", limit=Limit(running=1, key="{number}"))(handle)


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


def fill(rows: int, migration: str | None = None) -> None:
    """Of a whole number of thousands, the newest tenth are due tomorrow, the tenth before them are
    dead, and the rest are completed. With `migration`, the tables first go back to that one."""
    model = plain.using(queue="big", delay=86400).enqueue()
    if migration:
        call_command("migrate", "django_moul", migration, verbosity=0)
    numbers = ", ".join(f"({number})" for number in range(max(1000, rows // 1000)))
    connection.cursor().execute("CREATE TABLE numbers (id integer PRIMARY KEY)")
    connection.cursor().execute(f"INSERT INTO numbers VALUES {numbers}")
    number = "(thousands.id * 1000 + ones.id)"

    def joined(*parts: str) -> str:
        return f"CONCAT({', '.join(parts)})" if connection.vendor == "mysql" else " || ".join(parts)

    is_completed = f"{number} < {rows * 8 // 10}"
    is_dead = f"{number} BETWEEN {rows * 8 // 10} AND {rows * 9 // 10 - 1}"
    error = (f"'OSError: {MESSAGE}'", number)
    stored = {"at": str(model.inserted_at), "attempt": 1, "node": "a", "exception": "OSError"}
    start = json.dumps([stored | {"traceback": TRACEBACK, "message": MESSAGE}]).removesuffix('"}]')
    errors = (f"'{start}'", number, """'"}]'""")
    values = {
        "id": joined("'filled_'", f"({number} + 1000000000)"),
        "sequence": f"job.sequence - {rows} + {number}",
        "state": f"""CASE WHEN {is_completed} THEN 'completed'
            WHEN {is_dead} THEN 'discarded' ELSE 'scheduled' END""",
        "completed_at": f"CASE WHEN {is_completed} THEN job.inserted_at END",
        "discarded_at": f"CASE WHEN {is_dead} THEN job.inserted_at END",
        "failed_at": f"CASE WHEN {is_dead} THEN job.inserted_at END",
        "error": f"CASE WHEN {is_dead} THEN {joined(*error)} END",
        "errors": f"CASE WHEN {is_dead} THEN {joined(*errors)} ELSE job.errors END",
        "cause": f"CASE WHEN {is_dead} THEN 'OSError' END",
        "args": joined(
            """'{"number":'""", number, """',"to":"user'""", number, """'@example.com"}'"""
        ),
    }
    table = connection.introspection.get_table_description(connection.cursor(), "moul_job")
    columns = {column.name: values.get(column.name, f"job.{column.name}") for column in table}
    connection.cursor().execute(
        f"""INSERT INTO moul_job ({", ".join(columns)}) SELECT {", ".join(columns.values())}
        FROM moul_job job, numbers thousands, numbers ones
        WHERE ones.id < 1000 AND {number} < {rows} ORDER BY thousands.id, ones.id"""
    )
    connection.cursor().execute("DELETE FROM moul_job WHERE id = %s", [model.id])
    # A server would soon gather statistics by itself.
    tidy = {"postgresql": "VACUUM ANALYZE", "mysql": "ANALYZE TABLE moul_job"}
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
            response = client.generic(method, path, data, "application/json")
            assert response.status_code < 300, f"{path}: {response.text:.500}"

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
    shown = Job.objects.filter(state="discarded").earliest("sequence")
    for name, call in {
        "REST: list": request(f"{API}/big/records"),
        "REST: metrics": request(f"{API}/metrics"),
        "admin: overview": request(f"{ADMIN}/overview/"),
        "admin: dead letters": request(f"{ADMIN}/deadletter/"),
        "admin: schedules": request(f"{ADMIN}/schedule/"),
        "admin: jobs": request(f"{ADMIN}/job/"),
        "admin: jobs, filtered": request(f"{ADMIN}/job/?state=discarded&queue=big"),
        "admin: jobs, by a filter that none passes": request(f"{ADMIN}/job/?failed_since=1s"),
        "admin: search for the oldest job's word": request(f"{ADMIN}/job/?q=user0@example.com"),
        "admin: search for a word in every job": request(f"{ADMIN}/job/?q=example"),
        "admin: search for a pasted error": request(
            f"{ADMIN}/job/?{urlencode({'q': shown.error})}"
        ),
        "REST: search for `number=17`": request(f"{API}/big/records?q=number=17"),
        "`Job.objects.search()`, whole table": lambda: Job.objects.search("user0@").get(),
        "admin: one job": request(f"{ADMIN}/job/{shown.id}/change/"),
        "CLI: `status`": command("status"),
        "CLI: `list-failed`": command("list-failed"),
    }.items():
        yield name, ms(call)

    enqueue_many(plain.prepare(n) for n in range(500))
    yield "`drain()`, per job", ms(drain, 1) / 500

    lines = [Line(f"sku-{n}", Decimal(n), datetime.now(UTC)) for n in range(1000)]
    first, record = plain.enqueue(), {"worker": plain.name, "args": {"number": 1}}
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
        databases = {"default": {"ENGINE": connection.settings_dict["ENGINE"]}}
        configure = f"django.conf.settings.configure(INSTALLED_APPS={apps}, DATABASES={databases})"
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
