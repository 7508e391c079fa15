import signal
import time
from collections import defaultdict

import pytest

from django_moul import InvalidJob, Limit, enqueue_many, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests import by_hand
from tests.app.workers import echo
from tests.by_hand import states
from tests.events import happened, reaches, record, until
from tests.internals import Ending


@worker(limit=Limit(running=1, key="{account}"))
def charge(account, number=0, hold=False):
    record("start", key=account, number=number)
    until(lambda: not hold or happened("go"), 100)
    time.sleep(0.002)
    record("end", key=account)


@worker(limit=Limit(running=2, group="mail"))
def send():
    record("start", key="mail")
    time.sleep(0.005)
    record("end", key="mail")


@worker(limit=Limit(running=2, group="mail"), queue="other")
async def asend():
    send()


@worker(limit=Limit(rate="2/m", key="{host}"))
def fetch(host="a"): ...


@worker(limit=Limit(rate="20/s"))
def ping():
    record("ping")


@worker
def changing(number=0):
    record("changing", number=number)


def most_at_once(key):
    steps = [(e.at, 1) for e in happened("start", key=key)]
    steps += [(e.at, -1) for e in happened("end", key=key)]
    steps.sort()
    return max(sum(step for _, step in steps[: end + 1]) for end in range(len(steps)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs running or rate"),
        ({"running": 0}, "running must be a whole number"),
        ({"rate": 100}, "rate must be text"),
        ({"rate": "100"}, "rate must be like"),
        ({"rate": "0/s"}, "rate must be like"),
        ({"rate": "0.5/s"}, "rate must be like"),
        ({"rate": "5/ms"}, "rate must be like"),
        ({"running": 1, "key": "account"}, "key must name an argument in braces"),
        ({"running": 1, "key": "{account"}, "key must name an argument in braces"),
        ({"running": 1, "key": "{acount}"}, "no parameter for the key 'acount'"),
        ({"running": 3, "group": "mail"}, "another limit"),
    ],
)
def test_a_bad_limit_is_refused_when_declared(options, message):
    with pytest.raises(InvalidJob, match=message):
        worker(limit=Limit(**options))(lambda account: None)


@pytest.mark.parametrize("rate", ["5/m", "5/60s", " 5 per Minute ", "5 / min"])
def test_a_rate_has_many_spellings(rate):
    assert (Limit(rate=rate).starts, Limit(rate=rate).period) == (5, 60)


def test_of_two_jobs_of_one_key_in_one_claim_one_starts(db):
    jobs = [charge.enqueue(account) for account in "aab"]
    first, _ = by_hand.claim(3)
    assert states(*jobs) == ["executing", "waiting", "executing"]
    assert Job.objects.get(state="waiting").attempt == 0
    by_hand.end(first, Ending.FAILED, delay=100)
    assert drain() == 1


def test_a_newcomer_does_not_overtake_a_held_job_unless_it_is_more_urgent(db):
    for number in (0, 1):
        charge.enqueue("a", number)
    by_hand.end(*by_hand.claim(2))
    urgent = charge.using(priority=-1).enqueue("a", 9)
    charge.enqueue("a", 2)
    (claim,) = by_hand.claim()
    assert claim.id == urgent.id
    by_hand.end(claim)
    assert by_hand.claim() == []
    drain()
    assert [event.number for event in happened("start")] == [1, 2]


@pytest.mark.parametrize("remove", [Job.cancel, Job.delete])
def test_removing_the_first_in_line_lets_the_next_run(db, remove):
    first, *_ = enqueue_many(charge.prepare("a") for _ in range(3))
    remove(Job.objects.get(pk=first))
    assert drain() == 2


def test_a_queue_that_no_node_serves_does_not_hold_up_its_group(db):
    enqueue_many(asend.prepare() for _ in range(5))
    enqueue_many(send.prepare() for _ in range(5))
    assert drain(queues=["default"]) == 5


def test_a_rate_is_a_sliding_window_for_each_key(db, clock):
    fetch.enqueue()
    assert drain() == 1
    clock.tick(30)
    enqueue_many(fetch.prepare(host) for host in "aaaab")
    counts = []
    for seconds in (0, 29.9, 0.1, 29.9, 0.1, 60):
        clock.tick(seconds)
        counts.append(drain())
    assert counts == [2, 0, 1, 0, 1, 1]


def test_a_limit_can_be_added_to_a_backlog_and_removed_again(db, settings):
    enqueue_many(changing.prepare(number) for number in range(250))
    behind = echo.enqueue()
    settings.MOUL = {"WORKERS": {changing.name: {"limit": Limit(running=2)}}}
    claims = by_hand.claim(10)
    assert [claim.worker for claim in claims] == [changing.name, changing.name, behind.worker]
    settings.MOUL = {"WORKERS": {changing.name: {"limit": None}}}
    by_hand.end(claims[0])
    drain()
    assert [event.number for event in happened("changing")] == list(range(2, 250))


def test_a_raised_rate_frees_held_jobs_within_a_minute(db, clock, settings):
    settings.MOUL = {"WORKERS": {changing.name: {"limit": Limit(rate="1/d")}}}
    enqueue_many(changing.prepare() for _ in range(3))
    assert drain() == 1
    settings.MOUL = {"WORKERS": {changing.name: {"limit": Limit(rate="100/d")}}}
    clock.tick(60)
    assert drain() == 2


def test_a_node_that_lacks_the_worker_does_not_flood_the_queue(db):
    enqueue_many(charge.prepare("a") for _ in range(500))
    by_hand.end(*by_hand.claim())
    for _ in range(3):
        by_hand.catch_up(defaultdict(lambda: None))
    assert 0 < Job.objects.filter(state="available").count() < 250


def test_limits_hold_across_nodes(site):
    site.ready_worker("--processes", 3)
    held = [charge.enqueue("stuck", hold=True), *enqueue_many([charge.prepare("stuck")] * 2000)]
    enqueue_many(ping.prepare() for _ in range(50))
    for number in range(30):
        for job in (charge.prepare("a", number), charge.prepare("b"), send.prepare()):
            enqueue_many([job])
        asend.enqueue()
    until(lambda: Job.objects.exclude(state="completed").count() == len(held), 60)
    assert [most_at_once(key) for key in ("stuck", "a", "b", "mail")] == [1, 1, 1, 2]
    starts = sorted(event.at for event in happened("ping"))
    # A busy machine can delay a handler's first line well past its start.
    assert min(late - early for early, late in zip(starts, starts[20:], strict=False)) > 0.9

    for _ in range(20):  # Each is enqueued just as the one before it finishes.
        job = charge.enqueue("c")
        until(lambda job=job: happened("end", job=job.id), 10)


def test_a_crash_frees_its_place_and_no_more(site):
    jobs = [charge.enqueue("a", number, hold=True) for number in range(3)]
    process = site.ready_worker("--processes", 2)
    (first,) = until(lambda: happened("start"))
    next(node for node in process.nodes if node.pid == first.pid).send_signal(signal.SIGKILL)
    until(lambda: len(happened("start")) == 2)
    reaches(echo.enqueue(), "completed")
    assert sorted(states(*jobs)).count("executing") == 1
    record("go")
    assert sum(reaches(job, "completed").attempt for job in jobs) == 4
