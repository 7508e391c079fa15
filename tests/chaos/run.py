"""Rounds of enqueueing and injecting a fault, and then a wait for the last job."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout, suppress
from io import StringIO
from random import Random

from django.core.management import call_command
from django.db import OperationalError, connection, transaction
from tqdm import tqdm

from django_moul.models import Job
from tests.chaos import features, load
from tests.chaos.audit import Audit
from tests.chaos.faults import KINDS, Fault, Host, crash_database
from tests.events import until
from tests.internals import database, notify
from tests.processes import Site
from tests.servers import Proxy

ROUND = 2000  # Jobs to a fault, in a run long enough for every kind of fault.
MOST_ROUNDS = 100  # Each waits seconds for its fault to heal, so a longer run has larger ones.
PATIENCE = 60  # Seconds without a job finishing before the rest count as lost.


def run(jobs, seed, server, folder):
    random = Random(seed)
    kinds = [kind for kind in KINDS if server or not kind.needs_server]
    rounds = max(len(kinds), min(jobs // ROUND, MOST_ROUNDS))
    plan = [kind for _ in range(rounds) for kind in random.sample(kinds, len(kinds))][:rounds]
    call_command("migrate", run_syncdb=True, verbosity=0)
    _refuse_some_outcomes()
    graph, faults, began = {}, [], time.monotonic()
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, notify.folder(database().connection), ignore_errors=True)
        site = Site(folder)
        stack.enter_context(redirect_stdout(StringIO()))  # Site prints each log as it closes.
        stack.callback(site.close)
        hosts = [
            Host(name, processes, site, server, server and stack.enter_context(Proxy(server.url)))
            for name, processes in {"a": 2, "b": 1, "c": 1}.items()
        ]
        healers, healing = stack.enter_context(ThreadPoolExecutor(len(hosts))), {}
        for number, kind in enumerate(tqdm(plan, unit="fault", disable=None, leave=False)):
            if (host := hosts[number % len(hosts)]) in healing:
                healing.pop(host).result()
            node = host.node()
            # Or the faults would all be over while most of the jobs were still to run.
            _await_at_most(max(ROUND, jobs // rounds) // 2, Job.objects.filter(state="available"))
            added = _enqueue(len(range(number, jobs, rounds)), random.random())
            graph |= added
            _await_work(host, folder / "events", random.uniform(0, 0.1))
            faults.append(fault := Fault(kind, host.name, node.pid, time.monotonic(), _executing()))
            next(injection := kind.inject(host, node))
            healing[host] = healers.submit(_heal, fault, injection)
            if kind.inject is crash_database:
                connection.close()
        for healed in healing.values():
            healed.result()
        _await_at_most(0, Job.objects.exclude(state__in=["completed", "discarded"]))
    return Audit(graph, faults, folder / "events", time.monotonic() - began)


def _refuse_some_outcomes():
    is_refused = f"errors LIKE '%{load.REFUSED}%'"
    sql = f"ALTER TABLE moul_job ADD CONSTRAINT refuse CHECK (NOT ({is_refused}))"
    if connection.vendor == "sqlite":
        sql = f"""CREATE TRIGGER refuse BEFORE UPDATE OF errors ON moul_job WHEN NEW.{is_refused}
            BEGIN SELECT RAISE(ABORT, 'refused'); END"""
    with connection.cursor() as cursor:
        cursor.execute(sql)


def _enqueue(count, seed):
    featured = min(count, ROUND) // 10  # These are dear, and one fault can reach only so many.

    def attempt():
        # A frozen process may hold SQLite's write lock for longer than we wait for it.
        with suppress(OperationalError), transaction.atomic():
            features.enqueue(featured, Random(seed))
            return load.enqueue(count - featured, Random(seed))

    return until(attempt, PATIENCE)


def _await_work(host, events, delay):
    """A fault should find the host busy. It may not be, if another holds a lock that it needs."""
    mark, deadline = f'"host": "{host.name}"'.encode(), time.monotonic() + 1
    with events.open("rb") as file:
        file.seek(0, 2)
        until(lambda: mark in file.read() or time.monotonic() > deadline)
    time.sleep(delay)


def _executing():
    return set(Job.objects.filter(state="executing").values_list("id", "attempted_by"))


def _heal(fault, injection):
    time.sleep(fault.kind.lasts)
    next(injection, None)
    fault.ended = time.monotonic()


def _await_at_most(most, jobs):
    fewest, since = float("inf"), time.monotonic()
    while (count := jobs.count()) > most and time.monotonic() < since + PATIENCE:
        if count < fewest:
            fewest, since = count, time.monotonic()
        time.sleep(0.25)
