import signal
from collections import Counter
from contextlib import contextmanager
from contextvars import ContextVar

import pytest

from django_moul import InvalidJob, Limit, current_job, enqueue_many, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests import by_hand
from tests.events import happened, reaches, record, until

TENANT = ContextVar("tenant", default=None)


class Tenancy:
    @contextmanager
    def __call__(self, job):
        yield

    def meta(self):
        return {"tenant": TENANT.get()} if TENANT.get() else {}

    def scope(self):
        return TENANT.get()


tenancy = Tenancy()


@contextmanager
def tenant(name):
    token = TENANT.set(name)
    yield
    TENANT.reset(token)


@worker(fair="{account}")
def export(account, number=0, hold=False):
    record("start", key=account, number=number)
    until(lambda: not hold or happened("go"), 100)


@worker
def plain(number=0):
    record("start", key="plain", number=number)


@worker(fair="{meta[tenant]}", limit=Limit(running=1, key="{meta[tenant]}"))
def by_tenant(): ...


@worker(fair="{account}", limit=Limit(running=2))
def capped(account, number=0):
    record("start", key=account, number=number)


@worker(fair="{account}")
def parent(account):
    current_job().run_many("children", [plain.prepare(), export.prepare("own")])


def keys(claims):
    found = Job.objects.in_bulk([claim.id for claim in claims])
    return [found[claim.id].fair for claim in claims]


def test_keys_take_turns_in_their_own_order_and_plain_jobs_are_one_more(db):
    enqueue_many(export.prepare(account, number) for account in "abc" for number in range(4))
    enqueue_many(plain.prepare(number) for number in range(4))
    assert drain() == 16
    started = happened("start")
    assert [event.number for event in started] == sorted(list(range(4)) * 4)
    assert [event.key for event in started] == [event.key for event in started[:4]] * 4


def test_priority_comes_before_turns(db):
    enqueue_many(export.prepare(account) for account in "ab")
    enqueue_many(export.using(priority=-1).prepare("urgent") for _ in range(2))
    plain.using(priority=-2).enqueue()
    found = keys(by_hand.claim(9))
    assert found[:3] == [None, "urgent", "urgent"]
    assert sorted(found[3:]) == ["a", "b"]


def test_a_free_slot_goes_to_the_key_that_holds_fewest_on_any_node(db):
    enqueue_many(export.prepare("slow") for _ in range(20))
    assert len(by_hand.claim(3, node="first")) == 3
    enqueue_many(export.prepare("quick") for _ in range(20))
    for _ in range(4):
        claims = by_hand.claim(3, node="second")
        assert keys(claims) == ["quick"] * 3
        for claim in claims:
            by_hand.end(claim)


def test_no_slot_is_left_idle(db):
    enqueue_many(export.prepare(account) for account in "a" * 20 + "bbc")
    assert Counter(keys(by_hand.claim(10))) == {"a": 7, "b": 2, "c": 1}


def test_every_one_of_many_keys_is_served_before_any_is_served_twice(db):
    enqueue_many(export.prepare(f"key {number % 150}") for number in range(450))
    served = []
    for _ in range(6):
        claims = by_hand.claim(25)
        served += keys(claims)
        Job.objects.filter(state="executing").update(state="completed")
    assert len(set(served)) == 150


def test_keys_take_turns_under_a_limit_that_they_share(db):
    enqueue_many(capped.prepare(account, number) for account in "abc" for number in range(12))
    capped.using(priority=1).enqueue("later")
    assert drain() == 37
    started = happened("start")
    assert min(Counter(event.key for event in started[:18]).values()) >= 4
    assert {event.key for event in started[:9]} == set("abc")
    for account in "abc":
        assert [event.number for event in started if event.key == account] == list(range(12))
    assert started[-1].key == "later"


def test_a_free_place_under_a_limit_goes_to_the_key_that_holds_fewest(db):
    enqueue_many(capped.prepare("slow") for _ in range(10))
    _, ending = by_hand.claim(5)
    enqueue_many(capped.prepare("quick") for _ in range(10))
    assert not by_hand.claim(5)
    for _ in range(4):
        by_hand.end(ending)
        by_hand.catch_up()
        [ending] = by_hand.claim(5)
        assert keys([ending]) == ["quick"]


@pytest.mark.parametrize("key", ["{0.__class__}", "x" * 500, "😀\0 ", "\ud800", 7])
def test_any_text_is_a_key(db, key):
    job = plain.using(fair=key).enqueue()
    other = plain.using(fair=f"{key} ").enqueue()
    assert job.lane != other.lane
    assert drain() == 2


def test_keys_can_read_meta(db, settings):
    settings.MOUL = {"MIDDLEWARE": [f"{__name__}.tenancy"]}
    for name in "aab":
        with tenant(name):
            assert by_tenant.enqueue().fair == name
    assert sorted(keys(by_hand.claim(3))) == ["a", "b"]
    with pytest.raises(InvalidJob, match="it has no 'tenant'"):
        by_tenant.enqueue()


def test_children_inherit_the_key_unless_they_have_one(db):
    parent.enqueue("acme")
    drain()
    assert [job.fair for job in Job.objects.order_by("sequence")] == ["acme", "acme", "own"]


@pytest.mark.slow
def test_children_inherit_the_key_of_a_parent_that_runs_alone_after_a_crash(site):
    job = parent.enqueue("acme")
    Job.objects.update(suspect=True, watched=True)
    site.worker()
    reaches(job, "completed")
    assert [job.fair for job in Job.objects.order_by("sequence")] == ["acme", "acme", "own"]


@pytest.mark.parametrize(
    ("fair", "message"),
    [
        ("{acount}", "Did you mean 'account'"),
        ("account", "must name an argument in braces"),
        ("{account", "must name an argument in braces"),
        (True, "must name an argument in braces"),
    ],
)
def test_a_bad_key_is_refused_when_declared(fair, message):
    with pytest.raises(InvalidJob, match=message):
        worker(fair=fair)(lambda account: None)


@pytest.mark.slow
def test_slow_jobs_do_not_take_the_slots_of_quick_ones_that_are_claimed_ahead(site):
    site.ready_worker("--concurrency", 6)
    enqueue_many(export.prepare("quick", number) for number in range(1500))
    until(lambda: len(happened("start")) > 300)
    enqueue_many(export.prepare("slow", hold=True) for _ in range(50))
    until(lambda: len(happened("start", key="quick")) == 1500, timeout=90)
    until(lambda: len(happened("start", key="slow")) == 6)  # With nothing else to do, it gets all.
    record("go")


@pytest.mark.slow
def test_a_new_key_passes_a_backlog_on_three_nodes_and_after_a_kill(site):
    process = site.ready_worker("--processes", 3, "--concurrency", 2)
    enqueue_many(export.prepare("big", number) for number in range(30_000))
    first = until(lambda: happened("start"))[0]
    next(node for node in process.nodes if node.pid == first.pid).send_signal(signal.SIGKILL)
    for number in range(3):
        export.enqueue("small", number)
        until(lambda number=number: happened("start", key="small", number=number))
    assert Job.objects.filter(state="available").exists()
