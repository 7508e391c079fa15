"""Steps, progress and atomic jobs."""

import random
import signal
import time
from contextlib import suppress
from datetime import date
from decimal import Decimal

import psutil
import pytest
from django.db.models import F
from django.utils.safestring import mark_safe

from django_moul import Discard, InvalidJob, Snooze, current_job, enqueue_many, worker
from django_moul.exceptions import ClaimLost
from django_moul.models import Job, Step
from django_moul.testing import drain
from tests import by_hand
from tests.app.models import Counter
from tests.app.workers import echo
from tests.by_hand import states
from tests.events import happened, reaches, record, until
from tests.internals import Ending

scripts = []


@worker(max_attempts=1)
def scripted():
    return scripts.pop()(current_job())


def run(script):
    """Run a function as the body of a job."""
    scripts.append(script)
    job = scripted.enqueue()
    drain()
    job.refresh_from_db()
    return job


def pay(cents) -> date:
    record("paid")
    return date(2030, 1, cents)


async def apay(cents) -> date:
    return pay(cents)


def ship():
    record("shipping")
    assert happened("in stock")


@worker(max_attempts=2, backoff=lambda attempt: 0)
def checkout():
    day = current_job().step("pay", pay, 5)
    current_job().step("nothing", record, "returned None")
    current_job().step("ship", ship)
    return day.day


@worker(max_attempts=2, backoff=lambda attempt: 0)
async def acheckout():
    day = await current_job().astep("pay", apay, 5)
    await current_job().astep("nothing", record, "returned None")
    await current_job().astep("ship", ship)
    return day.day


@worker
def long_haul():
    current_job().step("pay", pay, 1)
    for done in range(10_001):
        current_job().progress(done, 20_000, "half")
    until(lambda: happened("go"), 100)
    current_job().progress(20_000, 20_000)


@worker(atomic=True, max_attempts=100, backoff=lambda attempt: 0)
def credit(then=None):
    Counter.objects.filter(pk="total").update(value=F("value") + 1)
    record("credited")
    if then == "dawdle":
        time.sleep(0.01)
    elif then == "wait":
        until(lambda: happened("go"), 100)
    elif then:
        echo.enqueue()
        raise {"fail": ValueError(), "snooze": Snooze(9), "discard": Discard("no")}[then]


@pytest.fixture
def total():
    Counter.objects.create(name="total")
    return lambda: Counter.objects.get().value


@pytest.mark.parametrize("handler", [checkout, acheckout])
def test_finished_steps_are_skipped_on_later_attempts_and_retries(db, handler):
    job = handler.enqueue()
    assert drain(raise_errors=False) == 2
    record("in stock")
    job.retry()
    drain()
    assert job.get_result() == 5
    assert [len(happened(name)) for name in ("paid", "returned None", "shipping")] == [1, 1, 3]
    job.delete()
    assert not Step.objects.exists()


def test_a_step_returns_its_stored_value_the_first_time_too(db):
    assert run(lambda job: repr(job.step("pair", lambda: (1, 2)))).result == "[1, 2]"


def test_step_names_differ_by_case(db):
    assert run(lambda job: [job.step(name, str, name) for name in "aA"]).result == ["a", "A"]


def test_a_step_that_raised_can_be_tried_again_in_the_same_attempt(db):
    def script(job):
        with suppress(ValueError):
            job.step("parse", int, "x")
        return job.step("parse", int, "7")

    assert run(script).result == 7


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (lambda job: [job.step("a", int), job.step("a", int)], "Two steps are named 'a'"),
        (lambda job: job.step("a", object), "The value of step 'a'"),
        (lambda job: job.step("a", apay, 1), "is async; use astep"),
        (lambda job: job.step("", int), "step must be a name"),
        (lambda job: job.step(3, int), "step must be a name"),
        (lambda job: job.progress("1"), "progress takes finite numbers"),
        (lambda job: job.progress(1, float("nan")), "progress takes finite numbers"),
    ],
)
def test_misuse_is_a_clear_error(db, script, message):
    with pytest.raises(InvalidJob, match=message):
        run(script)


def test_an_attempt_that_has_lost_its_job_records_no_step(db):
    def script(job):
        by_hand.end(job.claim, Ending.UNSTARTED)
        by_hand.claim(node="other")
        job.step("late", int)

    with pytest.raises(ClaimLost):
        run(script)
    assert not Step.objects.exists()


def test_progress_takes_any_kind_of_number_and_text(db):
    class Measured(float): ...

    job = run(lambda job: job.progress(Measured(0.5), Decimal(2), mark_safe("<b>")))
    assert job.progress == {"done": 0.5, "total": 2, "message": "<b>"}


def test_progress_shows_while_a_job_runs_and_its_steps_survive_a_crash(site):
    job, process = long_haul.enqueue(), site.ready_worker()
    halfway = {"done": 10_000, "total": 20_000, "message": "half"}
    until(lambda: Job.objects.get().progress == halfway)
    process.nodes[0].send_signal(signal.SIGKILL)
    until(lambda: Job.objects.get().attempt == 2)
    record("go")
    assert reaches(job, "completed").progress["done"] == 20_000
    assert len(happened("paid")) == 1


@pytest.mark.parametrize("then", ["fail", "snooze", "discard"])
def test_an_atomic_job_that_does_not_complete_writes_nothing(db, total, then):
    credit.using(max_attempts=1).enqueue(then)
    assert drain(raise_errors=False) == 1
    assert (total(), Job.objects.count()) == (0, 1)


def test_an_atomic_job_releases_its_dependants(db, total):
    credit.using(after=credit.enqueue()).enqueue()
    assert drain() == total() == 2


def test_atomic_needs_a_sync_handler():
    with pytest.raises(InvalidJob, match="atomic needs a sync handler"):
        worker(atomic=True)(apay)


@pytest.mark.slow
def test_atomic_jobs_count_exactly_once_through_kills(site, total):
    enqueue_many([credit.prepare("dawdle")] * 100)
    process, chance = site.ready_worker("--processes", 2, "--concurrency", 3), random.Random(1)
    for mark in range(10, 100, 20):
        until(lambda mark=mark: len(happened("credited")) >= mark, 60)
        time.sleep(chance.uniform(0, 0.015))
        with suppress(psutil.NoSuchProcess):
            psutil.Process(happened("credited")[-1].pid).kill()
    until(lambda: not Job.objects.exclude(state="completed").exists(), 60)
    assert total() == 100
    assert Job.objects.filter(attempt__gt=1).exists(), process.output


@pytest.mark.on("postgresql", "mysql")
def test_an_atomic_job_that_was_taken_from_its_node_writes_nothing(site, total):
    job, _ = credit.enqueue("wait"), site.ready_worker("--concurrency", 1)
    until(lambda: happened("credited"))
    Job.objects.update(claim=None, state="discarded")  # As a rescue after its last attempt would.
    record("go")
    reaches(echo.enqueue(), "completed")
    assert (total(), states(job)) == (0, ["discarded"])
