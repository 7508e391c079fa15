"""Model instances as arguments. `tests/demanding/` has them under django-tenants."""

import re
from collections.abc import Sequence
from datetime import date
from functools import wraps
from typing import Annotated, Optional

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import AbstractUser, User
from django.db import OperationalError, connection
from django.test.utils import CaptureQueriesContext
from django.utils.functional import SimpleLazyObject

from django_moul import Debounce, InvalidJob, Limit, current_job, enqueue, periodic, worker
from django_moul.models import Job
from django_moul.testing import assert_enqueued, drain
from tests.api.conftest import api  # noqa: F401
from tests.app.models import Counter, Item, Reading, Ticket
from tests.internals import tick
from tests.operate.test_search import over_rest

pytestmark = pytest.mark.django_db


@worker
def visits_of(item: Item):
    return item.visits


@worker
async def avisits_of(item: Item):
    return item.visits


@pytest.fixture
def item():
    return Item.objects.create(visits=3)


def taking(annotation, received=None, **options):
    def handler(value):
        received.append(value)

    handler.__annotations__["value"] = annotation
    return worker(handler, **options)


def arrives(annotation, value):
    received = []
    taking(annotation, received).enqueue(value)
    drain()
    return received[0]


def reads_of_items(queries):
    return [query for query in queries if re.search("FROM .app_item", query["sql"])]


@pytest.mark.parametrize("handler", [visits_of, avisits_of])
def test_a_job_stores_the_key_and_its_handler_gets_the_row_as_it_is_by_then(item, handler):
    job = async_to_sync(handler.aenqueue)(item)
    assert job.args == {"item": item.pk}
    assert assert_enqueued(handler, {"item": item}) == assert_enqueued(handler, {"item": item.pk})
    Item.objects.update(visits=4)
    drain()
    assert job.get_result() == 4


@pytest.mark.parametrize(
    ("model", "fields", "stored"),
    [
        (Counter, {"name": "17"}, "17"),
        (Ticket, {"id": "AB" * 16}, "abababab-abab-abab-abab-abababababab"),
        (Reading, {"day": date(2030, 1, 31), "meter": 0}, ["2030-01-31", 0]),
    ],
)
def test_any_kind_of_primary_key_serves(model, fields, stored):
    row = model.objects.create(**fields)
    assert arrives(model, row) == model.objects.get()
    assert Job.objects.get().args == {"value": stored}


@pytest.mark.parametrize(
    ("annotation", "shape"),
    [
        (Item | None, lambda item: None),
        (Optional[Item], lambda item: item),  # noqa: UP045
        (Annotated["Item", "a note"], lambda item: item),
        (Item, lambda item: SimpleLazyObject(lambda: item)),  # As `request.user` is.
        (list[Item], lambda item: []),
        (list[Item] | None, lambda item: None),
        (Sequence[Item], lambda item: [item]),
    ],
)
def test_the_annotations_that_take_instances(item, annotation, shape):
    assert arrives(annotation, shape(item)) == shape(item)


def test_a_list_keeps_its_order_and_repeats_and_costs_one_query():
    first, second, third = [Item.objects.create() for _ in range(3)]
    sent = [second, third, first, second]
    with CaptureQueriesContext(connection) as queries:
        assert arrives(list[Item], sent) == sent
    assert len(reads_of_items(queries)) == 1


def test_rows_can_be_given_as_star_args(item):
    @worker
    def total(factor, *items: Item):
        return factor * sum(item.visits for item in items)

    job = total.enqueue(10, item, item)
    drain()
    assert job.get_result() == 60


@pytest.mark.parametrize(
    ("annotation", "make", "why"),
    [
        (Item, lambda: Item(), "not saved"),
        (Item, lambda: Item(pk=17), "not saved"),
        (Item, Ticket.objects.create, "instance of app.Ticket, not of app.Item"),
        (Item, lambda: None, "no app.Item or key"),
        (Item, lambda: True, "no app.Item or key"),
        (Item, lambda: 1.5, "no app.Item or key"),
        (Item, lambda: 10**30, "no app.Item or key"),
        (Item, lambda: "seventeen", "no app.Item or key"),
        (Item, lambda: [Item.objects.create()], "no app.Item or key"),
        (Counter, object, "no app.Counter or key"),
        (Counter, lambda: "\0", "NUL"),
        (Reading, lambda: ["2030-01-31"], "no app.Reading or key"),
        (list[Item], Item.objects.create, "must be a list"),
        (list[Item], Item.objects.all, "is a queryset"),
        (int, Item.objects.create, "annotated with a model"),
        (dict[str, Item], lambda: {"a": Item.objects.create()}, "annotated with a model"),
        (Item | Ticket, Item.objects.create, "annotated with a model"),
        (AbstractUser, User.objects.create, "annotated with a model"),
        ("OnlyForTypeCheckers", Item.objects.create, "imported at run time"),
    ],
)
def test_what_could_not_be_loaded_is_refused(annotation, make, why):
    with pytest.raises(InvalidJob, match=f"Argument 'value'.*{why}"):
        taking(annotation).enqueue(make())
    assert not Job.objects.exists()


class WithReplica:
    def db_for_read(self, model, **hints):
        return "replica" if model is Item else None

    def db_for_write(self, model, **hints):
        return "default"


def test_a_row_of_another_alias_is_refused_unless_that_is_a_replica(item, settings):
    item._state.db = "replica"
    with pytest.raises(InvalidJob, match="'replica', but would be loaded from 'default'"):
        visits_of.enqueue(item)
    settings.DATABASE_ROUTERS = [WithReplica()]
    assert arrives(Item, item)._state.db == "default"


@pytest.mark.parametrize("handler", [visits_of, avisits_of])
def test_a_row_that_the_default_manager_lacks_discards_the_job_at_once(item, handler):
    job = handler.enqueue(item)
    Item.objects.update(is_listed=False)
    drain(raise_errors=False)
    job.refresh_from_db()
    assert (job.state, job.attempt) == ("discarded", 1)
    assert f"app.Item with the key {item.pk} does not exist" in job.error


def test_another_database_error_is_retried_whatever_retry_on_says(item):
    def fail(execute, sql, *rest):
        if "app_item" in sql:
            raise OperationalError("The server has gone.")
        return execute(sql, *rest)

    received = []
    job = taking(Item, received, retry_on=KeyError).enqueue(item)
    with connection.execute_wrapper(fail), pytest.raises(OperationalError):
        drain()
    job.refresh_from_db()
    assert job.state == "retryable" and "has gone" in job.error
    drain(advance=60)
    assert received == [item]


def test_keys_are_made_without_loading_a_row(item):
    other = Item.objects.create()
    options = {"fair": "{value.id}", "limit": Limit(running=1, key="{value.pk}")}
    once = taking(Item, unique=True, **options)
    debounced = taking(Item, name="debounced", unique=Debounce(5, key="{value}"))
    with CaptureQueriesContext(connection) as queries:
        for each in once, debounced:
            ids = [each.enqueue(given).id for given in (item, item.pk, str(item.pk), other)]
            assert ids[0] == ids[1] == ids[2] != ids[3]
    assert not reads_of_items(queries)


def test_a_key_cannot_read_a_rows_other_fields():
    with pytest.raises(InvalidJob, match=r"cannot read value\.visits"):
        taking(Item, fair="{value.visits}")


def test_rest_sends_a_key_and_search_finds_it(item, api):  # noqa: F811
    def send(key):
        return api("POST", "default/records", {"worker": visits_of.name, "args": {"item": key}})

    with CaptureQueriesContext(connection) as queries:
        assert [send(key).status_code for key in (item.pk, str(item.pk), 0)] == [201] * 3
        refused = send({"visits": 1})
        found = over_rest(q=f"item={item.pk}")
    assert refused.status_code == 400 and "no app.Item or key" in refused.text
    assert len(found["items"]) == 2
    assert not reads_of_items(queries)
    drain(raise_errors=False)
    assert [job.result for job in Job.objects.order_by("sequence")] == [3, 3, None]


def test_schedules_take_rows(item, own_schedules, clock):
    visits_of.schedule("stored", every=60, args={"item": item})
    periodic(every=60, args={"item": item.pk})(avisits_of)
    tick()
    clock.tick(60)
    tick()
    drain()
    assert {(job.worker, job.result) for job in Job.objects.all()} == {
        (visits_of.name, 3),
        (avisits_of.name, 3),
    }


@pytest.mark.parametrize("is_async", [False, True])
def test_a_batch_loads_its_rows_together_and_loses_only_the_job_whose_row_is_gone(is_async):
    def run(jobs):
        return [job.args["value"].visits for job in jobs]

    async def arun(jobs):
        return run(jobs)

    one = taking(Item)
    one.batch(arun if is_async else run, size=3)
    jobs = [one.enqueue(Item.objects.create(visits=visits)) for visits in range(3)]
    Item.objects.filter(visits=1).delete()
    with CaptureQueriesContext(connection) as queries:
        drain(raise_errors=False)
    assert len(reads_of_items(queries)) == 1
    ended = [Job.objects.values_list("state", "result").get(pk=job.pk) for job in jobs]
    assert ended == [("completed", 0), ("discarded", None), ("completed", 2)]


def test_a_decorator_is_given_what_was_passed(item):
    def loading(function):
        @wraps(function)
        def wrapper(*args, **kwargs):
            args = [Item.objects.get(pk=arg) if type(arg) is int else arg for arg in args]
            return function(*args, **kwargs)

        return wrapper

    def noting(function):
        @wraps(function)
        def wrapper(*args, **kwargs):
            return [[type(arg).__name__ for arg in args], function(*args, **kwargs)]

        return wrapper

    @worker
    @noting
    @loading
    def decorated(item: Item):
        return item.visits

    jobs = [decorated.enqueue(item), decorated.enqueue(item.pk), enqueue(decorated, {"item": item})]
    drain()
    assert [job.get_result() for job in jobs] == [[["Item"], 3], [["int"], 3], [[], 3]]


def test_a_handler_that_takes_rows_may_take_steps_but_not_wait(item):
    @worker
    def patient(item: Item):
        current_job().step("first", Counter.objects.create(name="reached").save)
        current_job().sleep("then", 1)

    patient.enqueue(item)
    with pytest.raises(InvalidJob, match="cannot wait in a handler that takes model instances"):
        drain()
    assert Counter.objects.exists()
