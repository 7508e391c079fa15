"""A job's `on_commit` hooks run once if its work commits, and never in another job."""

from contextlib import suppress

from django.db import transaction

from django_moul import worker
from tests.events import happened, record


@worker
def rolls_back() -> None:
    with suppress(ZeroDivisionError), transaction.atomic():
        transaction.on_commit(lambda: record("hook", label="rolled back"))
        raise ZeroDivisionError


@worker
def rolls_back_a_savepoint() -> None:
    with transaction.atomic():
        transaction.on_commit(lambda: record("hook", label="before the savepoint"))
        with suppress(ZeroDivisionError), transaction.atomic():
            raise ZeroDivisionError


@worker
def commits() -> None:
    with transaction.atomic():
        transaction.on_commit(lambda: record("hook", label="committed"))


def test_a_hook_runs_only_in_the_job_that_committed_it(site):
    for each in commits, rolls_back, commits, rolls_back_a_savepoint, commits:
        each.enqueue()

    site.burst("--concurrency", 1)

    labels = [event.label for event in happened("hook")]
    assert labels == ["committed", "committed", "before the savepoint", "committed"]
