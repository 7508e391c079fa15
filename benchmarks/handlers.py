"""The job that every queue runs: the trial's body between two clock readings."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from benchmarks.trial import DJANGO_BODIES, JOB_SECONDS, WARM_UP, current, stamps

CALL_SECONDS = 0.02
NAP_SECONDS = 0.01
ROWS_READ = 100
INVOICE = """<h1>Invoice {{ number }}</h1>
{% for line in lines %}<tr class="{% cycle 'odd' 'even' %}">
<td>{{ line.name|title }}</td><td>{{ line.price|floatformat:2 }}</td></tr>{% endfor %}"""

trial = current()
started = stamps("started")
finished = stamps("finished")
asked = stamps("asked")  # How many events each flow has asked for.
extra = {"padding": "x" * trial.padding} if trial.padding else {}

# A queue that knows nothing of Django must close connections after a job, as Django does after a
# request, or a dead one would fail every later job. Tuned peers are let off, and so is the loop.
closes_connections = (
    trial.body in DJANGO_BODIES
    and trial.peer in ("honker", "huey", "pgqueuer", "procrastinate")
    and not trial.tuned
)

if trial.body in DJANGO_BODIES:
    from django.db import close_old_connections
    from django.template import Context, Engine

    from benchmarks.models import Order

    invoice = Engine().from_string(INVOICE)


def insert(number: int) -> None:
    Order.objects.create(number=number, is_handled=True)


def update(number: int, call_seconds: float = 0) -> None:
    order = Order.objects.get(pk=number)
    if call_seconds:
        time.sleep(call_seconds)  # Stands for a call to another service.
    order.is_handled = True
    order.save(update_fields=["is_handled"])


def read(number: int) -> None:
    orders = list(Order.objects.order_by("pk")[:ROWS_READ])
    assert len(orders) == min(ROWS_READ, trial.jobs)


def render(number: int) -> None:
    lines = [{"name": f"item <{line}>", "price": line / 3} for line in range(40)]
    invoice.render(Context({"number": number, "lines": lines}))


def fail(number: int) -> None:
    finished[number] = time.monotonic()
    raise ValueError(f"Job {number} fails on purpose")


def hang_once(number: int) -> None:
    if not stamps("hung")[number]:
        stamps("hung")[number] = time.monotonic()
        time.sleep(600)


def sometimes_wait(number: int) -> None:
    if number % 100 == 0:
        time.sleep(0.05)


SYNC_BODIES = {
    "insert": insert,
    "update": update,
    "call": partial(update, call_seconds=CALL_SECONDS),
    "read": read,
    "template": render,
    "wait_10ms": lambda number: time.sleep(0.01),
    "slow": lambda number: time.sleep(JOB_SECONDS),
    "compute": lambda number: sum(n * n for n in range(100_000)),
    "mixed": sometimes_wait,
    "fail": fail,
    "hang_once": hang_once,
}
ASYNC_BODIES = {"wait_10ms": partial(asyncio.sleep, 0.01)}
# An empty job has no body. Nor has a flow, which each engine's own module spells out.
body = (ASYNC_BODIES if trial.handler == "async" else SYNC_BODIES).get(trial.body)


def handle_sync(number: int, padding: str = "") -> None:
    started[number] = time.monotonic()
    if body and number != WARM_UP:
        body(number)
    if closes_connections:
        close_old_connections()
    finished[number] = time.monotonic()


async def handle_async(number: int, padding: str = "") -> None:
    started[number] = time.monotonic()
    if body:
        await body()
    finished[number] = time.monotonic()


def insert_many(numbers: list[int]) -> None:
    """The `insert` body for a whole batch of jobs."""
    began = time.monotonic()
    Order.objects.bulk_create(Order(number=number, is_handled=True) for number in numbers)
    ended = time.monotonic()
    for number in numbers:
        started[number] = began
        finished[number] = ended


handle = handle_async if trial.handler == "async" else handle_sync


# What every engine's flows are made of


@contextmanager
def timed(number: int) -> Iterator[None]:
    """Time a flow from its first start, since an engine may run it again from the top."""
    started[number] = started[number] or time.monotonic()
    yield
    finished[number] = time.monotonic()


def nothing() -> None:
    pass


def event_name(number: int, nth: int) -> str:
    return f"go:{number}:{nth}"


def ask_for_event(number: int, nth: int = 1) -> str:
    """Tell the measuring process that the flow is about to wait, and return the event's name."""
    asked[number] = max(asked[number], nth)
    return event_name(number, nth)
