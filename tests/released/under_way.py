"""The workers of `0.2.0-under-way.sql`. Change them only as a deploy safely could."""

import functools
from datetime import date, timedelta
from decimal import Decimal

from django_moul import Retry, current_job, worker
from tests.events import happened, record

HOUR = 3600
DECADES = timedelta(days=40 * 365)


def effect(name):
    """A step that notes each time it runs, and returns on which side of the upgrade that was."""

    def run():
        record("effect", step=name)
        return f"{name} {'after' if happened('upgraded') else 'before'}"

    return current_job().step(name, run)


@worker(name="under_way.sleeper")
def sleeper():
    first = effect("first")
    current_job().sleep("short", 0)
    second = effect("second")
    current_job().sleep("long", HOUR)
    return [first, second, effect("last")]


@worker(name="under_way.async_sleeper")
async def async_sleeper():
    async def price() -> Decimal:
        record("effect", step="price")
        return Decimal("9.90")

    amount = await current_job().astep("price", price)
    await current_job().asleep("nap", HOUR)
    return str(amount * 2)


@worker(name="under_way.listener")
def listener(names: list[str], timeout: timedelta | None = None):
    first = effect("first")
    event = current_job().wait_for("news", names, timeout=timeout)
    return [first, event and [event.name, event.value], effect("last")]


@worker(name="under_way.inbox")
def inbox():
    return [current_job().wait_for(f"letter {number}", "letter").value for number in range(3)]


@worker(name="under_way.child")
def child(number: int) -> int:
    effect(f"child {number}")
    return number * 10


@worker(name="under_way.one_child")
def one_child():
    job = current_job()
    first = effect("first")
    quick = job.run("quick", child.prepare(1))
    slow = job.run("slow", child.using(delay=HOUR).prepare(2))
    return [first, quick, slow, effect("last")]


@worker(name="under_way.many_children")
def many_children():
    first = effect("first")
    jobs = [child.using(delay=delay).prepare(number) for number, delay in [(3, HOUR), (4, 0)]]
    results = [each.result for each in current_job().run_many("children", jobs)]
    return [first, results, effect("last")]


@worker(name="under_way.retrying")
def retrying():
    first = effect("first")
    if not happened("upgraded"):
        raise Retry(HOUR)
    return [first, effect("last")]


# Version 0.2.0 read a decorator's source. It stored the arguments by name if the wrapper only
# passed them on, and otherwise also listed, under "*", those that were given by position.


def passes_on(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def counts_positions(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return [len(args), function(*args, **kwargs)]

    return wrapper


def supplies_currency(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function("EUR", *args, **kwargs)

    return wrapper


def looks_up_name(function):
    @functools.wraps(function)
    def wrapper(number, *args, **kwargs):
        return function(f"customer {number}", *args, **kwargs)

    return wrapper


@worker(name="under_way.passed_on")
@passes_on
def passed_on(amount: Decimal, on: date):
    return f"{amount * 2} on {on:%d %b}"


@worker(name="under_way.passed_on_many")
@passes_on
def passed_on_many(start: Decimal, /, *amounts: Decimal):
    return str(sum(amounts, start))


@worker(name="under_way.counted")
@counts_positions
def counted(amount: Decimal, on: date):
    return f"{amount * 2} on {on:%d %b}"


@worker(name="under_way.counted_many")
@counts_positions
def counted_many(start: Decimal, /, *amounts: Decimal):
    return str(sum(amounts, start))


@worker(name="under_way.supplied")
@supplies_currency
def supplied(currency: str, amount: Decimal):
    return f"{amount * 2} {currency}"


@worker(name="under_way.looked_up")
@looks_up_name
def looked_up(name: str, amount: Decimal):
    return f"{name} owes {amount * 2}"
