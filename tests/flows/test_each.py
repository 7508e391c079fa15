"""`job.each`. `benchmarks/backfill.py` runs it at size, and `tests/demanding/` with tenants."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
from django.contrib.auth.models import Group, User
from django.db import OperationalError, connection, transaction
from django.db.models import Count, F, Sum, Window

from django_moul import InvalidJob, current_job, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests.app.models import Counter, Item, Reading, SeasonTicket, Ticket
from tests.app.workers import echo
from tests.events import happened, reaches, record, until
from tests.processes import is_alive


def visit(row):
    row.visits += 1
    row.save()


def make_items(count):
    Item.objects.bulk_create(Item() for _ in range(count))
    return list(Item.objects.order_by("pk").values_list("pk", flat=True))


def visits(model=Item):
    return list(model.objects.order_by("pk").values_list("visits", flat=True))


def start(body, **options):
    def flow():
        return body(current_job())

    return worker(flow, backoff=lambda attempt: 0, **options).enqueue()


def ended(job):
    drain(raise_errors=False, advance=60)
    job.refresh_from_db()
    return job


def test_it_visits_in_the_order_of_keys_up_to_the_highest_at_its_start(db):
    keys = make_items(7)
    seen = []

    def function(item):
        seen.append(item.pk)
        Item.objects.create()

    job = ended(start(lambda job: job.each("items", Item.objects, function, size=3)))
    assert seen == keys  # The model's own ordering is the reverse.
    assert job.result == 7
    assert job.progress == {"done": 7, "total": 7, "message": ""}


def test_an_async_handler_can_walk(db):
    @worker
    async def walk():
        return await current_job().aeach("items", Item.objects.all(), visit, size=2)

    make_items(3)
    assert (ended(walk.enqueue()).result, visits()) == (3, [1, 1, 1])


def test_a_job_that_the_function_enqueues_commits_with_its_page(db):
    keys = make_items(3)

    def function(item):
        echo.enqueue(item.pk)
        assert item.pk != keys[2] or current_job().attempt > 1

    assert ended(start(lambda job: job.each("items", Item.objects, function))).result == 3
    assert [event.value for event in happened("ran")] == keys


def test_no_rows_make_a_count_of_zero(db):
    assert ended(start(lambda job: job.each("items", Item.objects, visit))).result == 0


@pytest.mark.oracle
@pytest.mark.parametrize("seed", range(int(os.environ.get("ORACLE_CASES", 6))))
def test_through_any_failures_it_writes_what_a_plain_loop_would(db, seed):
    chance = random.Random(seed)
    model = [Item, Ticket, Reading][seed % 3]
    for number in range(chance.randrange(10, 40)):
        key = {"day": date(2030, 1, 1 + number % 3), "meter": number} if model is Reading else {}
        model.objects.create(visits=chance.randrange(3), **key)
    expected = [count + (count < 2) for count in visits(model)]
    wanted = model.objects.filter(visits__lt=2)
    count = wanted.count()

    def flaky(row):
        visit(row)
        if chance.random() < 0.15:
            raise OSError

    def body(job):
        try:
            return job.each("rows", wanted, flaky, size=chance.randrange(1, 6))
        except OSError:
            return job.each("rows", wanted, flaky, size=2)

    job = ended(start(body, max_attempts=100))
    assert (job.result, visits(model)) == (count, expected)
    assert job.steps.exclude(kind="failure").count() == 2


def test_attempts_count_afresh_after_each_page_and_a_bad_row_still_ends_the_job(db):
    keys = make_items(6)
    failed = set()

    def function(item):
        visit(item)
        if item.pk not in failed or item.pk == keys[4]:
            failed.add(item.pk)
            raise ValueError

    job = ended(start(lambda job: job.each("a", Item.objects, function, size=1), max_attempts=2))
    assert (job.state, visits()) == ("discarded", [1, 1, 1, 1, 0, 0])
    assert job.progress == {"done": 4, "total": 6, "message": ""}
    Item.objects.filter(pk=keys[4]).delete()
    job.retry()
    assert (ended(job).result, visits()) == (5, [1] * 5)


def test_a_finished_walk_is_remembered_until_the_job_is_retried_from_it(db):
    def body(job):
        count = job.each("items", Item.objects, visit)
        job.sleep("rest", 1)
        return count

    make_items(2)
    job = ended(start(body))
    assert (job.result, visits()) == (2, [1, 1])
    job.retry(from_step="items")
    assert (ended(job).result, visits()) == (2, [2, 2])


def test_a_handler_that_goes_on_from_a_failed_walk_meets_that_failure_again(db):
    calls = []

    def body(job):
        with pytest.raises(ZeroDivisionError):
            job.each("items", Item.objects, lambda item: calls.append(item) or 1 / 0)
        job.sleep("rest", 1)

    make_items(1)
    assert (ended(start(body)).state, len(calls)) == ("completed", 1)


def test_a_page_ends_when_its_time_is_up(db):
    keys = make_items(3)

    def slow(item):
        visit(item)
        time.sleep(0.021)
        assert item.pk != keys[2]

    ended(start(lambda job: job.each("items", Item.objects, slow), max_attempts=1))
    assert visits() == [1, 1, 0]


def test_rows_that_have_left_the_filter_or_are_deleted_by_the_function_do_no_harm(db):
    keys = make_items(4)

    def function(item):
        Item.objects.filter(pk=keys[2]).update(is_listed=False)
        item.delete()

    assert ended(start(lambda job: job.each("a", Item.objects, function, size=1))).result == 3


def test_joins_and_aggregates_give_each_row_once(db):
    groups = [Group.objects.create(name=name) for name in "ab"]
    for name in "xyz":
        User.objects.create(username=name).groups.set(groups)
    seen = []

    def body(job):
        job.each("joined", User.objects.filter(groups__name__in="ab"), seen.append, size=1)
        counted = User.objects.annotate(count=Count("groups")).prefetch_related("groups")
        job.each("counted", counted, lambda user: seen.append(user.count))

    ended(start(body))
    assert [*map(str, seen)] == [*"xyz222"]


def test_new_code_that_walks_another_table_under_the_name_is_held(db):
    keys = make_items(2)
    tables = iter([Item, Counter])

    def function(item):
        assert item.pk == keys[0]

    job = start(lambda job: job.each("rows", next(tables).objects, function, size=1))
    drain(raise_errors=False)
    job.refresh_from_db()
    assert job.waits_for == "code" and "another table" in job.error


def is_locked(model):
    """Whether another connection would have to wait for the model's only row."""

    def ask():
        try:
            with transaction.atomic():
                model.objects.select_for_update(nowait=True).get()
        except OperationalError:
            return True
        finally:
            connection.close()
        return False

    with ThreadPoolExecutor() as pool:
        return pool.submit(ask).result()


@pytest.mark.on("postgresql", "mysql")
def test_a_row_is_locked_in_every_table_that_save_would_write(transactional_db):
    SeasonTicket.objects.create()
    seen = []

    def function(ticket):
        seen.append(is_locked(Ticket))

    ended(start(lambda job: job.each("tickets", SeasonTicket.objects, function)))
    assert seen == [True]


async def avisit(row): ...


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ({"queryset": Item.objects.all()[:5]}, "a slice"),
        ({"queryset": Item.objects.order_by("visits")}, "an order"),
        ({"queryset": Item.objects.reverse()}, "reverse()"),
        ({"queryset": Item.objects.values()}, "values()"),
        ({"queryset": Item.objects.values_list("pk", flat=True)}, "values()"),
        ({"queryset": Item.objects.distinct("visits")}, "distinct()"),
        ({"queryset": Ticket.objects.union(Ticket.objects.all())}, "union()"),
        ({"queryset": Item.objects.select_for_update()}, "select_for_update()"),
        ({"queryset": Item.objects.annotate(sum=Window(Sum("visits")))}, "a window"),
        ({"queryset": Item.objects.using("archive")}, "database 'archive'"),
        ({"queryset": [1, 2]}, "needs a queryset"),
        ({"function": None}, "sync function"),
        ({"function": avisit}, "sync function"),
        ({"function": lambda item: item.asave()}, "sync function"),
        ({"function": lambda item: (yield item.save())}, "sync function"),
        ({"function": lambda item: current_job().sleep("nap", 1)}, "cannot wait"),
        ({"size": 0}, "size must be"),
    ],
)
def test_what_cannot_be_paged_discards_the_job_at_once(db, given, why):
    make_items(1)
    call = {"queryset": Item.objects, "function": visit} | given
    job = ended(start(lambda job: job.each("items", **call)))
    assert (job.state, job.attempt, visits()) == ("discarded", 1, [0])
    assert why in job.error


def test_pages_could_not_commit_inside_a_transaction(db):
    start(lambda job: job.each("items", Item.objects, visit), atomic=True)
    with pytest.raises(InvalidJob, match="inside a transaction"):
        drain()


# On real workers


@worker(backoff=lambda attempt: 0)
def backfill(size: int = 100, pause: float = 0, obedient: bool = False):
    def function(item):
        time.sleep(pause)
        visit(item)
        while obedient and item.pk % 3 == 0 and not current_job().cancelled:
            record("in the middle")
            time.sleep(0.01)

    try:
        return current_job().each("items", Item.objects.all(), function, size)
    finally:
        record("walk ended")


def done(job):
    return (Job.objects.get(pk=job.pk).progress or {"done": 0})["done"]


def test_the_sites_writes_are_never_overwritten_and_a_cancel_stops_it_between_pages(site):
    keys = make_items(2000)
    job = backfill.enqueue(pause=0.002)
    site.worker()
    until(lambda: done(job))
    writes = 0
    while (place := done(job)) < 300:  # These rows are in the page that is under way.
        writes += Item.objects.filter(pk=keys[place + 4]).update(visits=F("visits") + 1000)
    job.cancel()
    count = reaches(job, "discarded").progress["done"]
    assert count < 2000
    assert [each % 1000 for each in visits()] == [1] * count + [0] * (2000 - count)
    assert sum(each // 1000 for each in visits()) == writes > 0


def test_a_page_whose_function_saw_the_order_to_stop_is_undone(site):
    Item.objects.bulk_create(Item(pk=key) for key in (1, 2, 3))
    job = backfill.using(timeout=1, max_attempts=1).enqueue(size=1, obedient=True)
    site.worker()
    reaches(job, "discarded")
    assert happened("in the middle") and visits() == [1, 1, 0]


@pytest.mark.on("postgresql", "mysql")
def test_a_page_is_undone_if_the_job_is_no_longer_this_attempts(site):
    make_items(1)
    job = backfill.enqueue()
    with transaction.atomic():
        Item.objects.select_for_update().get()
        site.worker()
        until(job.steps.exists)
        Job.objects.filter(pk=job.pk).update(claim=F("claim") + 1)
    until(lambda: happened("walk ended"))
    assert visits() == [0]


@pytest.mark.on("postgresql")
def test_reporting_progress_fails_no_page_at_a_strict_isolation_level(site):
    make_items(100)
    job = backfill.enqueue(pause=0.02)
    site.burst(DATABASES={"default": site.database | {"OPTIONS": {"isolation_level": 3}}})
    assert not reaches(job, "completed").errors


@pytest.mark.slow
def test_each_row_is_changed_once_through_kills(site):
    rows = len(make_items(1000))
    job = backfill.using(max_attempts=3).enqueue(pause=0.002)  # Fewer attempts than kills.
    process = site.worker()
    chance = random.Random(connection.vendor)
    for _ in range(4):
        before = done(job)
        until(lambda before=before: done(job) > before, 60)
        time.sleep(chance.random() * 0.02)  # To any point in a page.
        nodes = process.nodes
        for node in nodes:
            node.send_signal(signal.SIGKILL)
        until(lambda nodes=nodes: not any(map(is_alive, nodes)))
    assert job.get_result(60) == rows
    assert visits() == [1] * rows
