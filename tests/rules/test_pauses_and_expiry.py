from datetime import timedelta

import pytest
from django.utils import timezone

from django_moul import InvalidJob, Limit, enqueue_many, pause, resume, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests import by_hand
from tests.app.workers import aecho, echo, hold
from tests.by_hand import states
from tests.events import happened, reaches, record, until
from tests.internals import Ending


@worker(limit=Limit(running=1))
def alone(): ...


def test_a_paused_queue_keeps_its_jobs(db):
    assert pause("default") and not pause("default")
    echo.enqueue()
    echo.using(queue="other").enqueue()
    assert drain() == 1
    assert resume("default") and not resume("default")
    assert drain() == 1


def test_a_paused_worker_holds_up_no_other_and_keeps_its_order(db):
    enqueue_many(echo.prepare(number) for number in range(250))
    other = aecho.enqueue()
    pause("default", echo.name)
    assert [claim.id for claim in by_hand.claim()] == [other.id]
    resume("default")
    assert drain() == 0
    resume("default", echo.name)
    drain()
    assert [event.value for event in happened("ran")] == list(range(250))


def test_a_limited_worker_can_be_paused_in_one_queue(db):
    enqueue_many(alone.using(queue=queue).prepare() for queue in ["default", "other"] * 4)
    pause("default", alone.name)
    assert drain() == 4
    resume("default", alone.name)
    assert drain() == 4


@pytest.mark.parametrize("arguments", [("",), (None,), ("two words",), ("default", "")])
@pytest.mark.parametrize("switch", [pause, resume])
def test_a_bad_name_is_refused(switch, arguments):
    with pytest.raises(InvalidJob, match="must be"):
        switch(*arguments)


def test_live_nodes_follow_pauses_and_caps(site):
    pause("mail")
    site.ready_worker("--queues", "default,mail:2")
    mail = [hold.using(queue="mail").enqueue() for _ in range(4)]
    reaches(echo.enqueue(), "completed")
    assert set(states(*mail)) == {"available"}
    resume("mail")
    until(lambda: len(happened("holding")) == 2)

    pause("default", echo.name)
    reaches(aecho.enqueue(), "completed")
    held = reaches(echo.enqueue(), "waiting")
    assert states(*mail).count("executing") == 2
    resume("default", echo.name)
    record("go")
    assert {reaches(job, "completed").attempt for job in [held, *mail]} == {1}


def test_a_job_expires_if_it_has_not_started(db, clock):
    late = echo.using(expires=10).enqueue()
    dated = echo.using(expires=timezone.now() + timedelta(seconds=10)).enqueue()
    delayed = echo.using(expires=10, delay=5).enqueue()
    clock.tick(11)
    assert drain() == 1
    assert states(late, dated, delayed) == ["discarded", "discarded", "completed"]
    late.refresh_from_db()
    assert late.attempt == 0 and "JobExpired" in late.error
    late.retry()
    assert drain() == 1


def test_a_job_that_has_started_does_not_expire(db, clock):
    jobs = [echo.using(expires=5).enqueue() for _ in range(2)]
    failed, snoozed = by_hand.claim(2)
    by_hand.end(failed, Ending.FAILED, delay=100)
    by_hand.end(snoozed, Ending.SNOOZED, delay=100)
    clock.tick(100)
    drain()
    assert states(*jobs) == ["completed", "completed"]


def test_expired_jobs_do_not_block_their_line(db, clock):
    enqueue_many(alone.using(expires=1).prepare() for _ in range(30))
    alone.enqueue()
    clock.tick(2)
    assert drain() == 1
    assert Job.objects.filter(state="discarded").count() == 30
