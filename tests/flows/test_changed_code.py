"""Values and code that change while a flow is under way."""

import uuid
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import count
from typing import Any

import pytest
from django.utils import timezone

from django_moul import ChildFailed, InvalidJob, current_job, emit, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests import by_hand
from tests.app.workers import echo
from tests.flows.bodies import ado, aflow, do, effect, effects, go_on, kinds, play
from tests.flows.scripts import deploy
from tests.internals import stats
from tests.test_docs import ROOT, examples

pytestmark = pytest.mark.django_db

MONTH = 30 * 86400


@dataclass
class Price:
    amount: Any


@dataclass
class PriceInCurrency:
    amount: Any
    currency: str = "EUR"


@dataclass
class Renamed:
    total: int = 0


def returning(annotation, value=None):
    def function():
        return value

    if annotation:
        function.__annotations__ = {"return": annotation}
    return function


def is_held(job):
    return (job.state, job.waits_for, job.attempt) == ("waiting", "code", 0)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (None, timezone.now()),
        (None, uuid.uuid4()),
        (None, [date.max, {"at": [time(9, 30), timedelta(days=1.5)], "text": "9.90"}]),
        (None, {uuid.UUID(int=1): Decimal("9.90")}),
        (None, [Decimal("1.10")] * 2000),
        (dict, {"amount": Decimal("9.90")}),
        (Price, Price(Decimal("9.90"))),
    ],
)
def test_dates_decimals_and_uuids_need_no_annotation(annotation, value):
    seen = []

    def body(job):
        seen.append(job.step("value", returning(annotation, value)))
        job.sleep("nap", 1)

    assert play(body).state == "completed"
    assert seen == [value] * 2
    assert repr(seen[0]) == repr(seen[1])


@pytest.mark.parametrize(
    ("old", "value", "new", "fits"),
    [
        (int, 999, Decimal, False),
        (None, 999, Decimal, False),
        (int, 999, float, False),
        (list[int], [999], list[Decimal], False),
        (int, 999, str, False),
        (Price, Price(999), Renamed, False),
        (int, 999, int | None, True),
        (Decimal, Decimal(9), None, True),
        (Price, Price(999), PriceInCurrency, True),
    ],
)
def test_a_value_that_would_be_read_as_something_else_holds_the_flow(old, value, new, fits):
    def body(job, annotation):
        job.step("price", returning(annotation, value))
        job.sleep("nap", MONTH)
        do("charge")

    job = play(lambda job: body(job, old))
    deploy(job, lambda job: body(job, new))
    assert is_held(go_on(job, MONTH)) is not fits
    assert effects() == ["charge"] * fits


def billing(job, charge="charge", receipts=lambda: False):
    for month in count():
        do(f"{charge} {month}")
        if receipts():
            do(f"receipt {month}")
        job.sleep(f"month {month}", MONTH)


@pytest.mark.parametrize(
    ("changed", "new"),
    [
        (lambda job: billing(job, charge="bill"), "'bill 0'"),
        (lambda job: billing(job, receipts=lambda: True), "'receipt 0'"),
        (lambda job: job.wait_for("month 0", "go"), "'month 0' is stored as a sleep"),
        (lambda job: job.restart(), "restart"),
    ],
)
def test_a_flow_does_nothing_new_in_its_past_and_goes_on_after_a_deploy(changed, new):
    job = play(billing, advance=2.5 * MONTH)
    deploy(job, changed)
    assert is_held(go_on(job, 30 * MONTH))
    assert effects() == ["charge 0", "charge 1", "charge 2"]
    assert new in job.error and "patched" in job.errors[-1]["message"]
    assert ("'month 2'" in job.error) is ("stored" not in new)
    assert [group.jobs for group in stats.failing()] == [1]
    deploy(job, billing)
    assert (go_on(job).waits_for, job.cause, effects()[3:]) == ("sleep", None, ["charge 3"])


def test_a_held_flow_looks_again_once_its_node_has_gone():
    job = play(billing)
    deploy(job, lambda job: billing(job, charge="bill"))
    assert is_held(go_on(job, MONTH))
    by_hand.prune_all()
    assert by_hand.states(job) == ["available"]


def test_finished_steps_may_be_removed_and_reordered():
    job = play(lambda job: [do("a"), do("b"), do("c"), job.sleep("nap", MONTH)])
    deploy(job, lambda job: [do("c"), do("a"), job.sleep("nap", 0), do("d")])
    assert (go_on(job, MONTH).result, effects()) == (["c", "a", None, "d"], list("abcd"))


def test_patched_is_false_in_the_months_that_a_flow_has_lived():
    job = play(billing, advance=1.5 * MONTH)
    deploy(job, lambda job: billing(job, receipts=lambda: job.patched("receipts")))
    go_on(job, 2 * MONTH)
    assert effects()[2:] == ["charge 2", "receipt 2", "charge 3", "receipt 3"]


def test_patched_renames_a_step_also_in_async_code():
    async def body(job, name):
        for month in range(3):
            await ado(f"{name()} {month}", failures=month == 1)
            await job.asleep(f"month {month}", MONTH)

    job = play(lambda job: body(job, lambda: "old"), aflow)
    deploy(job, lambda job: body(job, lambda: "new" if job.patched("p") else "old"))
    assert go_on(job, 4 * MONTH).state == "completed"
    assert effects() == ["old 0", "new 1", "new 1", "new 2"]


def test_a_wait_that_the_code_no_longer_has_is_dropped_with_from_step():
    job = play(lambda job: [do("ask"), job.wait_for("approval", "yes"), do("ship")])
    deploy(job, lambda job: [do("ask"), do("ship")])
    assert job.retry()
    assert is_held(go_on(job))
    assert job.retry(from_step="approval")
    assert (go_on(job).state, effects()) == ("completed", ["ask", "ship"])


def test_from_step_forgets_the_rest_of_a_completed_job():
    def body(job):
        do("fetch")
        event = job.wait_for("signal", "go")
        return [job.run_id, event.value, job.run("total", effect.prepare("total"))]

    emit("go", 1)
    job = play(body)
    assert job.result == [job.id, 1, "total"]
    assert Job.objects.retry(from_step="signal") == 1
    assert go_on(job).result[1:] == [1, "total"] and job.result[0] != job.id
    assert effects() == ["fetch", "total", "total"]


def test_from_step_cancels_only_the_children_that_it_forgets():
    def body(job):
        job.run("kept", echo.prepare())
        job.run("forgotten", echo.using(delay=MONTH).prepare())

    job = play(body)
    job.retry(from_step="forgotten")
    go_on(job, 0)
    children = Job.objects.filter(worker=echo.name).order_by("sequence")
    assert [child.state for child in children] == ["completed", "discarded", "scheduled"]
    assert go_on(job, MONTH).state == "completed"


@worker(secret=["pin"])
def unlock(pin: str):
    do("unlock")


def test_from_step_says_why_it_is_refused():
    erased, other = unlock.enqueue("1234"), play(lambda job: do("other"))
    with pytest.raises(InvalidJob, match="secret arguments were erased"):
        erased.retry(from_step="unlock")
    with pytest.raises(InvalidJob, match="no step or wait named 'typo'"):
        other.retry(from_step="typo")
    assert Job.objects.retry(from_step="unlock") == 0
    other.retry(from_step="other")
    by_hand.claim()
    with pytest.raises(InvalidJob, match="is executing"):
        other.retry(from_step="other")


@worker
def quote(text: str) -> Decimal:
    do("quoted")
    return Decimal(text)


@worker
def huge():
    return "x" * 2**21


@pytest.mark.parametrize("change", [Job.delete, lambda child: child.retry(from_step="quoted")])
def test_a_childs_result_has_its_type_and_never_changes(change):
    def body(job):
        one = job.run("one", quote.prepare("9.90"))
        many = job.run_many("many", map(quote.prepare, ["1.10", "2.20"]))
        job.sleep("nap", MONTH)
        return [str(each * 2) for each in (one, *(result for _, _, result in many))]

    job = play(body)
    for child in Job.objects.filter(worker=quote.name):
        Job.objects.filter(pk=child.pk).update(args={"text": "0"})
        change(child)
    assert go_on(job, MONTH).result == ["19.80", "2.20", "4.40"]


def test_a_child_whose_annotation_changes_holds_its_parent(monkeypatch):
    job = play(lambda job: [job.run("one", quote.prepare("9")), job.sleep("nap", MONTH)])
    monkeypatch.setattr(quote, "target", returning(str))
    assert is_held(go_on(job, MONTH))
    assert "no longer has Decimal" in job.error


@pytest.mark.parametrize(
    ("child", "when", "state", "why"),
    [
        (effect.prepare("dead", 1), "finished", "discarded", "ConnectionError: dead"),
        (huge.prepare(), "completed", "completed", "larger than 1 MiB"),
    ],
)
def test_a_child_with_no_result_raises_child_failed(child, when, state, why):
    def body(job):
        try:
            job.run("child", child, when)
        except ChildFailed as failed:
            job.sleep("nap", 1)
            return [failed.id, failed.error]

    child_id, error = play(body).result
    assert why in error and by_hand.states(child_id) == [state]


def test_entries_have_errors_and_a_lost_result_raises_when_it_is_read():
    seen = []

    def body(job):
        parts = [echo.prepare(1), effect.prepare("dead", 1), huge.prepare()]
        entries = job.run_many("parts", parts, when="finished")
        seen.extend((each.state, each.error and each.error[:15]) for each in entries)
        return entries[2].result

    job = play(body)
    assert seen == [
        ("completed", None),
        ("discarded", "ConnectionError"),
        ("completed", "InvalidJob: The"),
    ]
    assert (job.state, job.attempt, job.error[:11]) == ("discarded", 1, "ChildFailed")


def test_enqueue_happens_once_and_makes_no_child():
    def body(job):
        other = job.enqueue("mail", echo.using(delay=MONTH).prepare())
        do("flaky", failures=1)
        job.progress(1, message=other)
        job.wait_for("never", "never")

    job = play(body)
    job.cancel()
    drain()
    assert Job.objects.get(state="scheduled").id == job.progress["message"]
    assert kinds(job)[0] == ("enqueue", "mail")


def test_a_patch_can_be_removed_from_under_a_job_that_started_with_it():
    job = play(lambda job: billing(job, receipts=lambda: job.patched("receipts")))
    deploy(job, lambda job: billing(job, receipts=lambda: True))
    assert not is_held(go_on(job, MONTH))
    assert effects() == ["charge 0", "receipt 0", "charge 1", "receipt 1"]


@pytest.mark.parametrize("first_name", ["reserve", "hold stock"])
def test_the_manuals_mend_for_a_forgotten_rename_serves_both_names(first_name):
    recipe = {"current_job": current_job}
    exec(examples(ROOT / "docs/guides/changing-flows.md")[-1], recipe)

    def body(job, name):
        do(name)
        job.sleep("nap", MONTH)

    job = play(lambda job: body(job, first_name))
    deploy(job, lambda job: body(job, recipe["stored_name"]("reserve", "hold stock")))
    assert (go_on(job, MONTH).state, effects()) == ("completed", [first_name])
