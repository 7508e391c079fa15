from datetime import UTC, datetime

import pytest

from django_moul import Discard, InvalidJob, Requeue, current_job, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests.app.workers import echo
from tests.events import happened, record

pytestmark = pytest.mark.django_db


@worker(max_attempts=1)
def count_down(number: int):
    if number:
        later = count_down.using(delay=60, queue="later", priority=number)
        raise Requeue(later.prepare(number - 1)) from OSError(f"at {number}")
    return current_job().queue


@worker(name="mourn")
def mourn(job_id: str):
    record("mourn", of=job_id, meta=current_job().meta, queue=current_job().queue)


@worker(on_discard="mourn", max_attempts=2, backoff=lambda attempt: 0)
def fragile(ending: str = ""):
    if ending:
        raise Discard("on purpose") if ending == "discard" else ValueError(ending)


def test_a_requeued_job_keeps_its_id_and_takes_all_else_from_the_prepared_one():
    job = count_down.enqueue(2)
    assert (drain(), drain(advance=59)) == (1, 0)
    job.refresh_from_db()
    assert (job.state, job.args, job.priority) == ("retryable", {"number": 1}, 2)
    drain(advance=62)
    assert Job.objects.get().get_result() == "later"
    assert [error["message"] for error in Job.objects.get().errors] == ["at 2", "at 1"]


@pytest.mark.parametrize("wrong", ["another worker", "an id", "no job"])
def test_requeue_refuses_what_the_job_cannot_become(wrong):
    @worker(name="again", retry_on=())
    def again():
        given = {"another worker": echo.prepare(), "an id": again.using(id="x").prepare()}
        raise Requeue(given.get(wrong))

    again.enqueue()
    with pytest.raises(InvalidJob, match="Requeue takes"):
        drain()


def test_a_job_is_not_retried_once_it_has_forbidden_that():
    @worker(name="once", backoff=lambda attempt: 0)
    def once():
        if current_job().attempt == 2:
            assert current_job().forbid_repeat()
        raise OSError

    job = once.enqueue()
    assert drain(raise_errors=False) == 2
    assert Job.objects.get(pk=job.id).state == "discarded"


def test_forbid_repeat_tells_a_cancelled_job_not_to_go_on():
    @worker(name="late")
    def late():
        Job.objects.cancel()
        record("may go on", answer=current_job().forbid_repeat())

    late.enqueue()
    drain()
    assert happened("may go on", answer=False)


def test_on_discard_follows_each_discard_that_the_handler_did_not_choose():
    mine = fragile.using(queue="mine", meta={"tenant": 7})
    cancelled = mine.enqueue()
    cancelled.cancel()
    expired = mine.using(expires=datetime(2000, 1, 1, tzinfo=UTC)).enqueue()
    failed = mine.enqueue("error")
    mine.enqueue("discard")
    mine.enqueue()
    drain(raise_errors=False)
    followed = happened("mourn", meta={"tenant": 7}, queue="mine")
    assert sorted(event.of for event in followed) == sorted([cancelled.id, expired.id, failed.id])
    assert Job.objects.filter(worker="mourn").count() == 3


def test_meta_that_quotes_another_jobs_on_discard_holds_up_nothing():
    quoting = echo.using(meta={"parent": {"_on_discard": "mourn"}}).enqueue()
    dependant = echo.using(after=quoting, when="finished").enqueue(7)
    quoting.cancel()
    drain()
    assert dependant.get_result(0) == 7
    assert Job.objects.count() == 2


def test_requeue_gives_no_other_arguments_to_a_job_with_steps():
    @worker(name="pages", max_attempts=1)
    def pages(page):
        if current_job().step("fetch", lambda: page == 1) and page < 5:
            raise Requeue(pages.prepare(page + 1))

    pages.enqueue(1)
    with pytest.raises(InvalidJob, match="restart"):
        drain()


@pytest.mark.parametrize("misuse", ["Requeue", "forbid_repeat"])
def test_a_batch_handler_cannot_speak_for_one_job(misuse):
    @worker(name="batched", backoff=lambda attempt: 60)
    def batched(number): ...

    @batched.batch(size=2, wait=0)
    def both(jobs):
        if misuse == "Requeue":
            raise Requeue(batched.using(delay=60).prepare(9))
        current_job().forbid_repeat()

    batched.enqueue(1)
    batched.enqueue(2)
    drain(raise_errors=False)
    jobs = Job.objects.order_by("sequence")
    assert [job.args["number"] for job in jobs] == [1, 2]
    assert all(misuse in (job.error or "") for job in jobs)


def test_forbid_repeat_is_refused_where_a_rollback_would_undo_it():
    @worker(name="undone", atomic=True, max_attempts=1)
    def undone():
        current_job().forbid_repeat()

    undone.enqueue()
    with pytest.raises(InvalidJob, match="transaction"):
        drain()


def test_meta_from_before_its_keys_were_reserved_does_no_harm():
    kept, cancelled = echo.enqueue(7), echo.enqueue()
    Job.objects.update(meta={"_hidden": True, "_on_discard": {"notify": 1}})
    cancelled.cancel()
    drain()
    assert (kept.get_result(0), Job.objects.count()) == (7, 2)
