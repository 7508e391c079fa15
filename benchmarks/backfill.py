"""A backfill with `job.each`: its speed, its memory, and what it does to the site's writes.

Run `python -m benchmarks.backfill [--rows 1000000] [--kills 20] [--in-sql] [MEASURE ...]`, on the
server that DATABASE_URL names or else in a SQLite file.
"""

import argparse
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from benchmarks.site import empty_database

# isort: split
from django.db import connection, transaction
from django.db.models import F

from benchmarks.backfill_jobs import backfill, raise_price, raise_price_in_sql
from django_moul.db import chunks
from django_moul.models import Job, Node
from testproject.shop.models import Product

WRITE_EVERY_SECONDS = 0.01
PAGE = 100
SAMPLE = 500  # Rows for the slowest loop.


@contextmanager
def site(rows: int) -> Iterator[None]:
    """A table of products that cost nothing, and an idle worker."""
    command = [sys.executable, "-m", "django", "moul_worker", "--verbosity=0"]
    with empty_database() as env:
        insert = "INSERT INTO shop_product (name, cents, stock, keywords) VALUES "
        with transaction.atomic(), connection.cursor() as cursor:
            for numbers in chunks(range(rows)):
                cursor.execute(insert + ", ".join(f"('{n}', 0, 0, '')" for n in numbers))
        with subprocess.Popen(command, env=env) as process:
            try:
                while not Node.objects.exists() and process.poll() is None:
                    time.sleep(0.05)
                yield
            finally:
                process.terminate()


def speed(given: argparse.Namespace) -> None:
    """On an idle site, beside the loops that one would write by hand."""
    function = raise_price_in_sql if given.in_sql else raise_price

    def a_commit_for_each_row() -> int:
        return len([function(product) for product in Product.objects.all()[:SAMPLE]])

    def a_commit_for_each_page() -> int:
        for products in chunks(Product.objects.iterator(), PAGE):
            with transaction.atomic():
                for product in products:
                    function(product)
        return given.rows

    def each() -> int:
        return backfill.enqueue(given.in_sql).get_result(3600)

    with site(given.rows):
        for way in a_commit_for_each_row, a_commit_for_each_page, each:
            began = time.perf_counter()
            rate = way() / (time.perf_counter() - began)
            print(f"{way.__name__.replace('_', ' ')}: {rate:,.0f} rows a second")


def killed(given: argparse.Namespace) -> None:
    """The node is killed at even intervals, while the site writes to the rows being walked."""
    rows = given.rows
    with site(rows):
        started = time.perf_counter()
        job = backfill.enqueue(given.in_sql)
        waits = []
        memory = []
        victims: set[str] = set()
        while job.state not in ("completed", "discarded"):
            done = (job.progress or {"done": 0})["done"]
            # The site writes only while the walk goes on, since idle spells would flatter it.
            if done and job.attempted_by not in victims and (node := running_node(job)):
                near = Product.objects.filter(pk=min(rows, done + random.randint(1, 2 * PAGE)))
                began = time.perf_counter()
                near.update(stock=F("stock") + 1)
                waits.append(time.perf_counter() - began)
                memory.append(node.memory_info().rss / 2**20)
                if len(victims) < min(given.kills, done * (given.kills + 1) // rows):
                    time.sleep(random.uniform(0, 0.02))  # To any point in a page.
                    victims.add(job.attempted_by)
                    node.kill()
            time.sleep(random.uniform(0, 2 * WRITE_EVERY_SECONDS))
            job.refresh_from_db()
        seconds = time.perf_counter() - started
        wrong = Product.objects.exclude(cents=1).count()
        lost = len(waits) - sum(Product.objects.filter(stock__gt=0).values_list("stock", flat=True))
    cuts = statistics.quantiles(waits, n=100)
    print(f"The job was {job.state} after {len(victims)} kills and {seconds:.0f} s")
    print(f"{wrong} of {rows:,} rows were not changed exactly once")
    print(f"{len(waits):,} writes by the site, of which {lost} were lost")
    print(f"They took {1000 * cuts[49]:.1f} ms at the median, and {1000 * cuts[98]:.1f} ms at p99")
    print(f"The node had {memory[len(memory) // 10]:.0f} MB early on, and {memory[-1]:.0f} MB last")
    if wrong or lost or job.state != "completed" or len(victims) < given.kills:
        sys.exit(1)


def running_node(job: Job) -> psutil.Process | None:
    pid = Node.objects.filter(pk=job.attempted_by).values_list("pid", flat=True).first()
    return psutil.Process(pid) if pid and job.state == "executing" else None


MEASURES = {"speed": speed, "killed": killed}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=", ".join(MEASURES))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--in-sql", action="store_true", help="Write with SQL, not save().")
    given = parser.parse_args()
    for name in given.measures or MEASURES:
        MEASURES[name](given)
