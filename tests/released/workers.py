"""The workers that the stored databases name. Change them only as a deploy safely could."""

from datetime import date
from decimal import Decimal

from django_moul import Limit, current_job, worker


@worker(name="released.total", unique=True)
def total(amounts: list[Decimal], on: date):
    return f"{sum(amounts)} on {on:%d %b}"


@worker(name="released.stepped")
def stepped():
    return current_job().step("first", lambda: "ran again")


@worker(name="released.limited", limit=Limit(running=1, rate="10/s"))
def limited(number: int):
    return number


@worker(name="released.follower")
def follower():
    return [upstream.result for upstream in current_job().upstream()]
