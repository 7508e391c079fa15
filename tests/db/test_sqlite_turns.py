"""A node's threads taking turns at SQLite's write lock."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from django.db import connection, transaction

from django_moul import worker
from tests.app.models import Counter
from tests.engine.support import count
from tests.events import happened, record
from tests.internals import Turns

pytestmark = pytest.mark.on("sqlite")


@worker
def wait_for_a_thread_in_a_transaction():
    def read_and_write():
        with closing(connection):
            record("read", rows=Counter.objects.count())
            Counter.objects.create(name="thread")

    with transaction.atomic(), ThreadPoolExecutor() as threads:
        Counter.objects.create(name="handler")
        return str(threads.submit(read_and_write).exception())


@pytest.mark.slow
def test_a_thread_that_waits_for_its_turn_can_read_and_still_times_out(site):
    site.worker(DATABASES={"default": site.database | {"OPTIONS": {"timeout": 0.5}}})
    assert wait_for_a_thread_in_a_transaction.enqueue().get_result(30) == "database is locked"
    assert [event.rows for event in happened("read")] == [0]
    count.enqueue("handler").get_result(30)
    assert dict(Counter.objects.values_list()) == {"handler": 1}


def test_one_thread_at_a_time_has_the_turn_and_a_kept_turn_is_never_lost():
    turns = Turns()
    holders = []

    def write_often(number):
        for _ in range(100):
            assert turns.take(20, is_urgent=number == 0)
            holders.append(number)
            time.sleep(0)
            assert holders == [number]
            holders.pop()
            turns.give_back(may_keep=number % 3 > 0)

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(write_often, range(6)))
    assert turns.take(0, is_urgent=False)
    assert not turns.take(0.01, is_urgent=False)
