"""A call that works directly works as a job, whatever a decorator does with its arguments."""

import functools
from datetime import date

import pytest
from asgiref.sync import sync_to_async
from django.db import transaction

from django_moul import Debounce, InvalidJob, Limit, enqueue, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests.internals import Masker, registry

pytestmark = pytest.mark.django_db

DAY = date(2030, 1, 31)


def reads_a_position(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return [args[0], function(*args, **kwargs)]

    return wrapper


def reads_a_keyword(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return [str(kwargs["day"]), function(*args, **kwargs)]

    return wrapper


def renames(function):
    @functools.wraps(function)
    def wrapper(pk, when):
        return function(pk, when)

    return wrapper


def parses(function):
    @functools.wraps(function)
    def wrapper(order, text):
        return function(order, {"tomorrow": DAY}[text])

    return wrapper


def supplies_the_first(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(99, *args, **kwargs)

    return wrapper


def supplies_it_indirectly(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        everything = (99, *args)
        return function(*everything, **kwargs)

    return wrapper


def supplies_a_keyword(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, day=DAY, **kwargs)

    return wrapper


def takes_its_own(function):
    @functools.wraps(function)
    def wrapper(*args, twice=False, **kwargs):
        return function(*args, **kwargs) * (2 if twice else 1)

    return wrapper


class Counted:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, *args, **kwargs):
        return [len(args), self.__wrapped__(*args, **kwargs)]


def asks_a_helper(function):
    def lock_name(pk, *args, **kwargs):
        return f"order {pk}"

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return [lock_name(*args, **kwargs), function(*args, **kwargs)]

    return wrapper


class PassesOn:
    def __init__(self, function):
        functools.update_wrapper(self, function)
        self.function = function

    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class AsksAMethod(PassesOn):
    def __call__(self, *args, **kwargs):
        return self.run(*args, **kwargs)

    def __get__(self, instance, owner):
        """With this, `inspect` takes an instance for a builtin function."""
        return self

    def run(self, pk, *args, **kwargs):
        return [pk, self.function(pk, *args, **kwargs)]


def named_partial(function, *args, **kwargs):
    return functools.update_wrapper(functools.partial(function, *args, **kwargs), function)


def ship(order: int, day: date):
    return repr((order, day))


def ship_many(order: int, /, *days: date, **notes: date):
    return repr((order, days, notes))


@pytest.mark.parametrize(
    ("function", "args", "kwargs"),
    [
        (reads_a_position(ship), (7, DAY), {}),
        (reads_a_position(ship), (7,), {"day": DAY}),
        (reads_a_position(ship_many), (7, DAY, DAY), {"sent": DAY}),
        (reads_a_keyword(ship), (7,), {"day": DAY}),
        (renames(ship), (7, DAY), {}),
        (renames(ship), (), {"pk": 7, "when": DAY}),
        (parses(ship), (7, "tomorrow"), {}),
        (supplies_the_first(ship), (DAY,), {}),
        (supplies_the_first(ship), (), {"day": DAY}),
        (supplies_the_first(ship_many), (), {}),
        (supplies_it_indirectly(ship), (DAY,), {}),
        (supplies_a_keyword(ship), (7,), {}),
        (takes_its_own(ship), (7, DAY), {"twice": True}),
        (Counted(ship), (7,), {"day": DAY}),
        (asks_a_helper(ship), (7, DAY), {}),
        (AsksAMethod(ship), (7, DAY), {}),
        (named_partial(ship, 7), (DAY,), {}),
        (named_partial(ship, day=DAY), (7,), {}),
        (transaction.atomic(supplies_the_first(reads_a_position(ship))), (DAY,), {}),
    ],
)
def test_a_job_makes_the_call_as_it_was_made(function, args, kwargs):
    job = worker(function).enqueue(*args, **kwargs)
    drain()
    assert job.get_result() == function(*args, **kwargs)


def charge(gateway, order, account): ...


@pytest.mark.parametrize("supply", [supplies_the_first, lambda each: named_partial(each, 99)])
def test_arguments_keep_their_names_behind_a_decorator_that_supplies_one(supply):
    job = worker(supply(charge)).enqueue(7, "acme")
    assert Job.objects.get(args__order=7, args__account="acme") == job


@pytest.mark.parametrize(
    "option",
    [
        {"limit": Limit(running=1, key="{account}")},
        {"unique": Debounce(5, key="{account}")},
        {"fair": "{account}"},
    ],
)
def test_a_key_is_never_made_from_a_name_that_a_decorator_leaves_in_doubt(option):
    keyed = worker(supplies_the_first(charge), **option)
    with pytest.raises(InvalidJob, match="pass 'account' by keyword"):
        keyed.enqueue(7, "acme")
    keyed.enqueue(7, account="acme")
    worker(named_partial(charge, 99), name="partial", **option).enqueue(7, "acme")
    worker(PassesOn(charge), name="whole", **option).enqueue(99, 7, "acme")
    assert Job.objects.filter(args__account="acme").count() == 3


FAITHFUL = [lambda function: function, transaction.atomic, PassesOn, takes_its_own]


@pytest.mark.parametrize("after", FAITHFUL)
@pytest.mark.parametrize("before", FAITHFUL)
def test_queued_jobs_outlive_a_change_of_decorators(before, after):
    calls = [
        (ship, (7, DAY), {}),
        (ship, (7,), {"day": DAY}),
        (ship_many, (7, DAY, DAY), {"sent": DAY}),
    ]
    for number, (function, args, kwargs) in enumerate(calls):
        job = worker(before(function), name=f"old{number}").enqueue(*args, **kwargs)
        del registry.workers[job.worker]
        worker(after(function), name=job.worker)
        drain()
        assert job.get_result(0) == function(*args, **kwargs)


@pytest.mark.parametrize("decorator", FAITHFUL)
def test_a_list_of_arguments_runs_as_0_2_stored_it(decorator):
    job = worker(decorator(ship_many)).enqueue(0)
    Job.objects.update(args={"order": 7, "*1": "2030-01-31", "*": ["order", "*1"]})
    drain()
    assert job.get_result(0) == ship_many(7, DAY)


def test_a_list_of_arguments_keeps_its_name():
    job = worker(PassesOn(ship_many)).enqueue(7, DAY)
    assert job.args == {"order": 7, "days": ["2030-01-31"], "*": ["order"]}


@pytest.mark.parametrize("decorator", [transaction.atomic, functools.cache, sync_to_async])
def test_a_decorator_that_is_known_to_pass_the_call_on_changes_nothing(decorator):
    declared = worker(decorator(ship))
    assert declared.enqueue(7, DAY).args == {"order": 7, "day": "2030-01-31"}
    with pytest.raises(InvalidJob, match="needs the argument 'day'"):
        declared.enqueue(7)


@pytest.mark.parametrize(
    ("args", "why"),
    [
        ({"order": 7, "day": DAY}, "pk"),
        ({"pk": 7, "when": DAY, "*": ["nothing"]}, "must list"),
        ({"pk": 7, "when": DAY, "*": ["pk", "pk"]}, "must list"),
    ],
)
def test_a_call_that_the_decorator_would_reject_is_refused(args, why):
    with pytest.raises(InvalidJob, match=why):
        enqueue(worker(renames(ship)), args)


def test_the_form_of_a_call_does_not_keep_unique_jobs_apart():
    unique = worker(takes_its_own(ship), unique=True)
    assert unique.enqueue(7, DAY) == unique.enqueue(7, day=DAY)


def refund(gateway, account="house", reason="none"): ...


@pytest.mark.parametrize("args", [("acme",), ("acme", "late")])
def test_a_default_does_not_hide_that_a_decorator_may_supply_an_argument(args):
    keyed = worker(supplies_the_first(refund), fair="{account}")
    with pytest.raises(InvalidJob, match="pass 'account' by keyword"):
        keyed.enqueue(*args)
    assert keyed.enqueue(account="acme").fair == "acme"


def test_a_value_is_not_taken_for_the_default_of_its_neighbour():
    unique = worker(supplies_the_first(refund), unique=True)
    assert unique.enqueue("acme", "house") != unique.enqueue("acme")


def sign_in(client, password="", remember=False): ...


def post(client, *letters): ...


@pytest.mark.parametrize(
    ("function", "options", "args"),
    [
        (sign_in, {}, ("hunter2",)),
        (sign_in, {}, ("hunter2", True)),
        (post, {"secret": ["letters"]}, ("hunter2", "regards")),
    ],
)
def test_a_secret_is_hidden_whichever_position_it_has(function, options, args):
    job = worker(supplies_the_first(function), **options).enqueue(*args)
    assert "hunter2" not in str(Masker(job.worker, job.args, job.meta).args)
    drain()
    assert job.get_result(0) is None
