"""Enqueueing is a query like any other, to the tools that watch a connection."""

import pytest
from django.db import connection
from django.test import SimpleTestCase
from django.test.utils import CaptureQueriesContext

from django_moul import enqueue_many
from django_moul.models import Job
from django_moul.testing import drain
from tests.app.workers import echo

AWKWARD = "100% ? %s 'é'"


def test_an_enqueue_is_one_counted_query(db, django_assert_num_queries):
    with django_assert_num_queries(1) as captured:
        echo.enqueue(AWKWARD)
    assert "INSERT INTO moul_job" in captured[0]["sql"]


def test_a_whole_life_is_logged_and_works_as_when_nobody_watches(transactional_db):
    with CaptureQueriesContext(connection) as captured:
        ids = enqueue_many(echo.prepare(AWKWARD) for _ in range(3))
        assert any("moul_job" in query["sql"] for query in captured)
        last = echo.using(after=ids[:1]).enqueue(AWKWARD)
        Job.objects.get(pk=ids[1]).cancel()
        assert drain() == 3
    assert last.get_result() == AWKWARD


@pytest.mark.parametrize("size", [1, 3])
def test_an_execute_wrapper_can_block_an_enqueue(db, size):
    def block(execute, sql, params, many, context):
        if "moul_job" in sql:
            raise PermissionError
        return execute(sql, params, many, context)

    with connection.execute_wrapper(block), pytest.raises(PermissionError):
        enqueue_many(echo.prepare() for _ in range(size))
    assert not Job.objects.exists()


def test_a_simple_test_case_cannot_enqueue(db):
    class Case(SimpleTestCase):
        pass

    Case.setUpClass()
    try:
        with pytest.raises(AssertionError, match="not allowed in SimpleTestCase"):
            echo.enqueue()
    finally:
        Case.doClassCleanups()
    assert not Job.objects.exists()
