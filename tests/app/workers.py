"""Workers that many tests use. One that serves a single topic lives beside its tests."""

import asyncio
import time

from django_moul import current_job, worker
from tests.app.models import Item, Ticket
from tests.events import happened, record
from tests.internals import schedules

schedules.clear()  # The shop's would add jobs to whichever test was running at the tick.


@worker
def echo(value=None):
    record("ran", value=value)
    return value


@worker
async def aecho(value=None):
    record("ran", value=value)
    return value


@worker(backoff=lambda attempt: 0)
def fail(message: str = "boom"):
    record("failing")
    raise ValueError(message)


@worker
def hold(until: str = "go", obedient: bool = True):
    """Run until the test records `until` or, if obedient, until told to stop."""
    record("holding")
    while not happened(until) and not (obedient and current_job().cancelled):
        time.sleep(0.01)
    record("released")


@worker
async def ahold(until: str = "go"):
    record("holding")
    try:
        while not happened(until):
            await asyncio.sleep(0.01)
    finally:
        record("released")


@worker
def visit(item: Item):
    item.visits += 1
    item.save()


@worker
def visit_ticket(ticket: Ticket):
    ticket.visits += 1
    ticket.save()
