"""A node's threads queueing for SQLite's write lock."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from django.db import connection, transaction

from django_moul import worker
from tests.app.models import Counter
from tests.engine.support import count
from tests.events import happened, record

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
def test_a_thread_that_waits_to_write_can_read_and_still_times_out(site):
    site.worker(DATABASES={"default": site.database | {"OPTIONS": {"timeout": 0.5}}})
    assert wait_for_a_thread_in_a_transaction.enqueue().get_result(30) == "database is locked"
    assert [event.rows for event in happened("read")] == [0]
    count.enqueue("handler").get_result(30)
    assert dict(Counter.objects.values_list()) == {"handler": 1}
