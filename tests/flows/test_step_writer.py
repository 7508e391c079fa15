"""On a node, the steps of many jobs share a commit. That must change nothing else."""

from contextlib import suppress

import pytest
from django.db import IntegrityError, transaction

from django_moul import current_job, enqueue_many, worker
from django_moul.models import Job, Step
from tests import by_hand
from tests.app.workers import echo
from tests.events import happened, record
from tests.internals import Ending, Entry, database, store_together

AWKWARD = "tab\t 'quote\" \\u0041 %s ? é😀"


def stored_names():
    return list(Step.objects.filter(job=current_job().id).values_list("name", flat=True))


@worker(max_attempts=1)
def careful(number: int):
    job = current_job()
    job.step(AWKWARD, lambda: [AWKWARD, number])
    with suppress(KeyError), transaction.atomic():
        job.step("undone", int)
        raise KeyError
    seen = job.step("look", stored_names)
    if number % 10 == 0:
        job.step("cancel", Job.objects.get(pk=job.id).cancel)
    job.step("last", record, "last")
    return seen


def test_each_step_is_stored_before_the_next_begins_unless_its_transaction_is_undone(site):
    enqueue_many(map(careful.prepare, range(40)))
    site.burst()
    assert [job.result for job in Job.objects.filter(state="completed")] == [[AWKWARD]] * 36
    assert len(happened("last")) == 36
    values = sorted(step.value for step in Step.objects.filter(name=AWKWARD))
    assert values == [[AWKWARD, number] for number in range(40)]


@pytest.mark.on("sqlite", "postgresql")
def test_no_step_is_stored_for_a_job_that_another_attempt_has_claimed(transactional_db):
    enqueue_many([echo.prepare()] * 2)
    kept, lost = by_hand.claim(2)
    by_hand.end(lost, Ending.UNSTARTED)
    (again,) = by_hand.claim()
    with pytest.raises(IntegrityError):
        store_together(
            database(), [(job, Entry(job.id, 1, "a", "step", "1")) for job in (kept, lost)]
        )
    store_together(database(), [(job, Entry(job.id, 1, "a", "step", "2")) for job in (kept, again)])
    assert [step.value for step in Step.objects.all()] == [2, 2]
