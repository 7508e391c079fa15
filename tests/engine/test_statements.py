"""A node sends the same few statements, however many jobs and keys it deals with."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
from django.db import connection, connections
from django.test.utils import CaptureQueriesContext

from django_moul import Debounce, Limit, enqueue_many, pause, resume, worker
from django_moul.models import Job, RateUse, Recheck
from tests.internals import Cycle, Ending, Outcome, dedicated, record_outcomes, registry


@worker
def plain(key): ...


@worker(limit=Limit(running=1, key="{key}"))
def limited(key): ...


@worker(limit=Limit(rate="2/h", key="{key}"))
def rated(key): ...


@worker(fair="{key}")
def fair(key): ...


@worker(fair="{key}", limit=Limit(running=1, key="{key}"))
def fair_and_limited(key): ...


@worker(unique=True)
def unique(key): ...


@worker(unique=Debounce(1e-6, key="{key}"))
def debounced(key): ...


@worker
def batched(key): ...


@batched.batch(size=3, wait=3600, key="{key}")
def run_batch(jobs): ...


class Node:
    """Goes round as a dispatcher does, on a connection like its own, and counts statements."""

    def __init__(self, slots):
        self.db = dedicated()
        self.cycle = Cycle("node", registry.workers)
        self.slots = slots
        self.running = []
        self.counts = []

    def count(self, act):
        with (
            patch.object(self.db, "_run", wraps=self.db._run) as by_hand,
            CaptureQueriesContext(self.db.connection) as by_orm,
        ):
            act(self.db)
        queries = [query for query in by_orm if query["sql"].split()[0] not in ("BEGIN", "COMMIT")]
        return by_hand.call_count + len(queries)

    def go_round(self, times):
        for _ in range(times):
            self.cycle.poll(self.db)
            self.counts.append(self.count(self._record_and_claim))

    def _record_and_claim(self, db):
        with self.cycle.transaction(db):
            if started := [job for job in self.running if job.reports_start]:
                self.cycle.note_started(db, started, db.clock())
            outcomes = [
                Outcome(job, Ending.COMPLETED, result=f'"{job.id}"') for job in self.running
            ]
            record_outcomes(db, outcomes)
            self.cycle.release_due(db)
            self.running = self.cycle.claim(db, "default", self.slots).jobs


def on_a_node(act, slots):
    def run():
        try:
            node = Node(slots)
            with node.db.transaction():
                node.db.try_lock(["The first lock that MySQL takes adds the rows for all."])
            return act(node)
        finally:
            connections.close_all()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def in_bulk(handler, each):
    def scenario(node, keys):
        enqueue_many(handler.prepare(key) for _ in range(each) for key in keys)
        node.go_round(2 * each + 1)

    return scenario


def one_at_a_time(handler):
    """The node parks these itself, which the enqueue does for jobs that come together."""

    def scenario(node, keys):
        for _ in range(3):
            enqueue_many(map(handler.prepare, keys))
            node.go_round(1)
        node.go_round(5)

    return scenario


def followed(node, keys):
    firsts = enqueue_many(map(plain.prepare, keys))
    enqueue_many(plain.using(after=[first]).prepare(0) for first in firsts)
    node.go_round(5)


def paused(node, keys):
    pause("default", limited.name)
    enqueue_many(map(limited.prepare, keys))
    node.go_round(2)
    resume("default", limited.name)
    node.go_round(7)


SCENARIOS = {  # Each with how many jobs of a key it completes.
    "plain": (in_bulk(plain, 2), 2),
    "limited": (in_bulk(limited, 2), 2),
    "limited, one at a time": (one_at_a_time(limited), 3),
    "rated, one at a time": (one_at_a_time(rated), 2),
    "fair": (in_bulk(fair, 2), 2),
    "fair and limited": (in_bulk(fair_and_limited, 2), 2),
    "unique": (in_bulk(unique, 1), 1),
    "debounced, one at a time": (one_at_a_time(debounced), 3),
    "batched, one at a time": (one_at_a_time(batched), 3),
    "followed": (followed, 2),
    "paused": (paused, 1),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_cycle_sends_no_more_statements_for_many_keys_than_for_two(transactional_db, name):
    scenario, completed = SCENARIOS[name]

    def most_statements(keys):
        counts = on_a_node(lambda node: scenario(node, range(keys)) or node.counts, slots=keys)
        assert Job.objects.filter(state="completed").count() == keys * completed
        Job.objects.all().delete()
        RateUse.objects.all().delete()
        Recheck.objects.all().delete()
        return max(counts)

    # The others take a statement for every 64 rows that get values of their own, such as results.
    many = 900 if connection.vendor == "postgresql" else 20
    # A few are sent only on occasion, such as the one that finds the end of the lanes.
    assert most_statements(many) <= most_statements(2) + 2 <= 25


def test_a_poll_is_two_statements_while_nothing_is_paused(transactional_db):
    assert on_a_node(lambda node: node.count(node.cycle.poll), slots=1) == 2
