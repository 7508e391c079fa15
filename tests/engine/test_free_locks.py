"""No lock is held while the project's code runs. That code checks so for itself."""

import sys
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import pydantic
import pytest

from django_moul import Limit, current_job, enqueue_many, signals, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests.app.workers import echo
from tests.engine.locks import try_the_locks
from tests.events import happened, record, until
from tests.internals import Masker, chunks, registry


@dataclass
class Order:
    shop: int

    def __post_init__(self):
        try_the_locks("__post_init__")


class Invoice(pydantic.BaseModel):
    shop: int

    @pydantic.field_validator("shop")
    @classmethod
    def check(cls, shop):
        try_the_locks("validator")
        return shop


@worker(limit=Limit(running=1, key="{order.shop}"))
def ship(order: Order):
    pass


@worker
def book(invoice: Invoice):
    raise AssertionError("Its batch handler should have run.")


@book.batch(size=3, wait=60, key="{invoice.shop}")
def book_together(jobs):
    record("booked", shops=[job.args["invoice"].shop for job in jobs])


def backoff(attempt):
    try_the_locks("backoff")
    return 0


@worker(backoff=backoff)
def stumble():
    assert current_job().attempt > 1


def made_lazily(place, count):
    try_the_locks(place)
    yield from (echo.prepare() for _ in range(count))
    try_the_locks(place)


@worker
def parent():
    current_job().run_many("many", made_lazily("run_many", 3))
    current_job().run("one", echo.prepare())


def middleware(job):
    return nullcontext()


def meta():
    try_the_locks("meta")
    return {}


@contextmanager
def trace_send(sending):
    try_the_locks("trace_send")
    yield
    try_the_locks("trace_send")


middleware.meta = meta
middleware.trace_send = trace_send


def places_tried():
    tries = happened("tried the locks")
    assert {each.place for each in tries if not each.are_free} == set()
    return {each.place for each in tries}


@pytest.fixture(params=["node", "drain"])
def run(request, site):
    yield site.burst if request.param == "node" else lambda: drain(raise_errors=False)
    sys.modules.pop("tests.engine.imported_late", None)
    registry.workers.pop("tests.engine.imported_late.late", None)


def test_claiming_and_recording_run_no_code_of_the_projects_under_a_lock(run):
    enqueue_many(made_lazily("enqueue_many", 2))
    enqueue_many([ship.prepare(Order(shop)) for shop in (1, 1, 2)])
    enqueue_many([book.prepare(Invoice(shop=shop)) for shop in (1, 2) * 3])
    stumble.enqueue()
    Job.objects.filter(pk=echo.enqueue().id).update(
        worker="tests.engine.imported_late.late", args={}
    )
    run()
    assert places_tried() == {"enqueue_many", "__post_init__", "validator", "backoff", "import"}
    assert set(Job.objects.values_list("state", flat=True)) == {"completed"}
    assert sorted(batch.shops for batch in happened("booked")) == [[1, 1, 1], [2, 2, 2]]


def test_a_batch_takes_along_the_jobs_that_another_node_has_parked(site):
    first = site.ready_worker()
    parked = enqueue_many([book.prepare(Invoice(shop=1)) for _ in range(2)])
    until(lambda: Job.objects.filter(pk__in=parked, state="waiting").count() == 2)
    first.stop()
    book.enqueue(Invoice(shop=1))
    drain()
    assert [batch.shops for batch in happened("booked")] == [[1, 1, 1]]
    assert places_tried() == {"validator"}


def test_children_and_schedules_are_made_and_announced_with_no_lock_held(
    site, settings, monkeypatch
):
    def receiver(**kwargs):
        try_the_locks("job_enqueued")

    monkeypatch.setattr("django_moul.flows.child_results.chunks", partial(chunks, size=2))
    monkeypatch.setattr("django_moul.flows.child_results.CHUNK_BYTES", 1)
    settings.MOUL = settings.MOUL | {"MIDDLEWARE": [f"{__name__}.middleware"]}
    signals.job_enqueued.connect(receiver)
    try:
        parent.enqueue()
        ship.schedule("hourly", every=3600, args={"order": Order(1)})
        drain(advance=3600)
    finally:
        signals.job_enqueued.disconnect(receiver)
    assert places_tried() == {"run_many", "meta", "trace_send", "job_enqueued", "__post_init__"}
    assert len(happened("tried the locks", place="run_many")) == 2  # A replay makes no children.
    assert Job.objects.filter(state="completed").count() == 6


@worker
def sign_in(password: str):
    raise PermissionError(f"Refused {password}")


@sign_in.batch(size=2)
def sign_in_together(jobs):
    raise PermissionError(f"Refused {jobs[0].args['password']}")


def test_errors_are_masked_with_no_lock_held(site, monkeypatch):
    def mask_after_trying(masker, text, mask=Masker.text):
        try_the_locks("masking")
        return mask(masker, text)

    monkeypatch.setattr(Masker, "text", mask_after_trying)
    enqueue_many([sign_in.prepare("open sesame")] * 2)
    sign_in.using(max_attempts=1).enqueue("open sesame")
    assert drain(raise_errors=False) == 3
    assert places_tried() == {"masking"}
    assert not any("sesame" in job.cause for job in Job.objects.all())


@dataclass
class Parcel:
    depot: int


@worker(limit=Limit(running=2, key="{parcel.depot}"), fair="{number}")
def deliver(parcel: Parcel, number: int):
    record("delivered", numbers=[number])


@worker
def weigh(parcel: Parcel, number: int):
    raise AssertionError("Its batch handler should have run.")


@weigh.batch(size=7, wait=0.05, key="{parcel.depot}")
def weigh_together(jobs):
    assert len({job.args["parcel"].depot for job in jobs}) == 1
    record("delivered", numbers=[job.args["number"] for job in jobs])


@pytest.mark.slow
def test_nodes_that_work_out_keys_side_by_side_run_every_job_once(site):
    site.ready_worker("--processes", 2)
    for number in range(300):
        (deliver if number % 3 == 0 else weigh).enqueue(Parcel(number % 5), number)
    until(lambda: not Job.objects.exclude(state="completed").exists(), 60)
    numbers = [number for event in happened("delivered") for number in event.numbers]
    assert sorted(numbers) == list(range(300))
