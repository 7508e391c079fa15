import uuid
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from datetime import date, timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.utils import timezone

from django_moul import InvalidJob, aemit, current_job, emit, enqueue_many, worker
from django_moul.models import Event, Job, Subscription
from django_moul.testing import drain
from tests import by_hand
from tests.app.workers import echo
from tests.by_hand import states
from tests.events import reaches, until
from tests.flows.scripts import fresh, start
from tests.internals import tick

DAY = timedelta(days=1)

tenant = ContextVar("tenant", default=None)


def in_tenant(job):
    tenant.set(job.meta["tenant"])
    return nullcontext()


in_tenant.meta = lambda: {"tenant": tenant.get()}
in_tenant.scope = tenant.get


@worker(max_attempts=1)
def listen(names: list[str], times: int = 1, timeout: float | None = None):
    events = [current_job().wait_for(f"round {n}", names, timeout) for n in range(times)]
    return [event and event.value for event in events]


@worker
async def alisten(name: str):
    return (await current_job().await_for("signal", name)).value


def test_an_event_wakes_every_job_that_waits_for_its_name(db):
    jobs = [listen.enqueue(["go"]), listen.enqueue(["stop", "go"])]
    other = listen.enqueue(["Go"])
    assert drain() == 3
    assert (fresh(other).state, other.waits_for) == ("waiting", "event")
    assert emit("go", {"by": 7}) is True
    assert drain() == 2
    assert [job.get_result() for job in jobs] == [[{"by": 7}]] * 2
    assert Subscription.objects.get().job == other


def test_an_event_has_its_name_and_time(db):
    before = timezone.now()
    emit("b")
    seen = []
    start(lambda job: seen.append(job.wait_for("review", ["a", "b"])))
    assert seen[0][:2] == ("b", None)
    assert before <= seen[0].at <= timezone.now()


def test_an_event_sent_just_before_the_wait_is_not_missed(db):
    job = start(lambda job: [job.step("ask", emit, "go", 1), job.wait_for("reply", "go").value])
    assert job.result == [True, 1]


def test_an_event_sent_while_the_attempt_is_ending_is_not_missed(db):
    def body(job):
        try:
            return job.wait_for("reply", "go").value
        finally:
            emit("go", 1, id="once")
            by_hand.catch_up()  # A node looks for waiters, and this job is not one yet.

    assert start(body).result == 1


def test_a_loop_takes_each_event_once_and_in_order(db, clock):
    job = listen.enqueue(["a", "b"], 4)
    emit("b", 1)
    emit("a", 2)
    emit("b", 3)
    assert drain() == 1
    emit("a", 4)
    assert drain() == 1
    assert job.get_result() == [1, 2, 3, 4]


def test_an_event_that_commits_after_a_later_one_is_still_taken(db):
    emit("go", "slow")
    slow = Event.objects.get()
    Event.objects.all().delete()
    emit("go", "quick")
    job = listen.enqueue(["go"], 2, 60)
    drain()
    slow.save()
    drain(advance=60)
    assert job.get_result() == ["quick", "slow"]


def test_a_timeout_is_stored_so_that_a_replay_does_not_wait_again(db):
    job = start(lambda job: [job.wait_for("reply", "go", DAY), job.sleep("nap", DAY)])
    drain(advance=DAY)
    emit("go")
    drain(advance=DAY)
    assert job.get_result() == [None, None]


def test_a_second_wait_after_a_timeout_gets_no_phantom_event(db):
    job = listen.enqueue(["go"], 2, 60)
    assert drain(advance=90) == 2
    assert states(job) == ["waiting"]
    emit("go", 1)
    drain()
    assert job.get_result() == [None, 1]


@pytest.mark.parametrize(("seconds", "result"), [(60, [1]), (61, [None])])
def test_an_event_counts_if_it_met_the_deadline_though_no_node_was_up(db, clock, seconds, result):
    job = listen.enqueue(["go"], timeout=60)
    drain()
    clock.tick(seconds)
    emit("go", 1)
    clock.tick(1000)
    drain()
    assert job.get_result() == result


def test_an_event_is_rolled_back_with_its_transaction(db):
    listen.enqueue(["go"])
    drain()
    with suppress(KeyError), transaction.atomic():
        emit("go", id="once")
        raise KeyError
    assert drain() == 0
    assert emit("go", id="once")


@pytest.mark.parametrize("given_id", ["evt_1", 7, uuid.UUID(int=7)])
def test_a_repeated_id_stores_nothing(db, given_id):
    assert emit("go", 1, id=given_id)
    assert async_to_sync(aemit)("go", 2, id=str(given_id)) is False
    assert Event.objects.get().value == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "name must be a name"),
        ([None], "name must be a name"),
        (["go "], "no space at either end"),
        (["x" * 191], "up to 190 characters"),
        (["go", object()], "The value of event 'go' cannot be stored"),
        (["go", date.max], "The value of event 'go' holds"),
        (["go", 1, 1.5], "id must be"),
    ],
)
def test_a_bad_event_is_refused(db, arguments, message):
    with pytest.raises(InvalidJob, match=message):
        emit(*arguments)
    assert not Event.objects.exists()


def test_names_and_ids_are_scoped_by_middleware(db, settings):
    settings.MOUL = settings.MOUL | {"MIDDLEWARE": [f"{__name__}.in_tenant"]}
    jobs = []
    for name in ("acme", "globex", None):
        tenant.set(name)
        jobs.append(listen.enqueue(["go"]))
        drain()
        assert states(jobs[-1]) == ["waiting"]
        assert emit("go", name, id="same")
    drain()
    assert [job.get_result() for job in jobs] == [["acme"], ["globex"], [None]]


def test_events_are_kept_for_a_time(db, clock, settings):
    settings.MOUL = settings.MOUL | {"KEEP_EVENTS": DAY}
    emit("go", "old")
    clock.tick(DAY / 2)
    emit("go", "new")
    clock.tick(DAY * 0.6)
    job = listen.enqueue(["go"])
    drain()
    assert job.get_result() == ["new"]
    by_hand.prune_all()
    assert Event.objects.get().value == "new"


def test_a_waiter_that_is_cancelled_and_revived_gets_what_came_meanwhile(db):
    job = listen.enqueue(["go"])
    drain()
    job.cancel()
    emit("go", 1)
    assert drain() == 0
    job.retry()
    drain()
    assert job.get_result() == [1]


def test_an_event_wakes_more_waiters_than_a_chunk(db, monkeypatch):
    monkeypatch.setattr("django_moul.flows.events.CHUNK", 3)
    enqueue_many([listen.prepare(["go"], 2)] * 10)
    drain()
    emit("go")
    assert drain() == 10


def test_a_distant_deadline_is_not_taken_for_a_clock_that_went_back(db, caplog):
    job = listen.enqueue(["go"], timeout=86400 * 365)
    drain()
    tick()
    drain()
    assert "clock has gone back" not in caplog.text
    drain(advance=timedelta(days=366))
    assert fresh(job).state == "completed"


def test_an_eager_site_resumes_a_flow_at_once(db, settings):
    settings.MOUL = settings.MOUL | {"EAGER": True}
    job = listen.enqueue(["go"])
    emit("go", 1)
    assert fresh(job).result == [1]


def test_waiters_take_no_threads_delay_no_stop_and_outlive_their_node(site):
    enqueue_many([listen.prepare(["go"]), alisten.prepare("go")] * 50)
    process = site.ready_worker("--concurrency", 2)
    until(lambda: Job.objects.filter(waits_for="event").count() == 100)
    assert reaches(echo.enqueue(), "completed")
    assert process.nodes[0].num_threads() < 20
    assert process.stop() == 0
    emit("go", 1)
    site.burst()
    assert not Job.objects.exclude(state="completed").exists()


@pytest.mark.on("postgresql", "mysql")
def test_no_wake_up_is_missed_when_the_event_commits_last(site):
    site.ready_worker()
    early = listen.enqueue(["go"])
    reaches(early, "waiting")
    late = listen.using(delay=100).enqueue(["go"])
    with transaction.atomic():
        emit("go", 1)
        site.call(hurry, late.id).wait(30)
        reaches(late, "waiting")
    assert early.get_result(30) == late.get_result(30) == [1]


def hurry(job_id):
    Job.objects.get(pk=job_id).retry()
