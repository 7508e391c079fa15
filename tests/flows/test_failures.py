"""What is stored of a step that fails, is stopped or is cancelled."""

import asyncio
import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal

import pytest
from django.core.exceptions import ValidationError
from django.db import connection, transaction
from django.utils.translation import gettext_lazy

from django_moul import Discard, Retry, Snooze, current_job
from django_moul.models import Job
from tests.app.models import Counter
from tests.app.workers import echo
from tests.events import happened, record
from tests.flows.bodies import ado, aflow, do, effect, effects, go_on, kinds, play
from tests.flows.scripts import deploy

pytestmark = pytest.mark.django_db


class Declined(Exception):
    def __init__(self, card, *, amount):
        super().__init__(f"Card {card} was declined.")
        self.amount = amount
        self.client = object()


def throw(error):
    raise error


def first_time(name):
    record(name)
    return len(happened(name)) == 1


def tell_to_stop():
    if first_time("stop"):
        current_job().interrupted_at = 0  # As a node that is leaving does.


def test_a_refunded_order_is_never_provisioned():
    def body(job):
        try:
            do("provision", failures=1)
        except ConnectionError:
            do("refund")
            raise

    job = play(body)
    assert (job.state, job.attempt, effects()) == ("discarded", 1, ["provision", "refund"])
    job.retry()
    assert (go_on(job).error, effects()) == ("ConnectionError: provision", ["provision", "refund"])


def test_a_fallback_to_a_second_card_charges_only_that():
    def body(job):
        try:
            do("first card", failures=1)
        except ConnectionError:
            do("second card", failures=1)
        do("receipt", failures=1)

    assert play(body).state == "completed"
    assert effects() == ["first card", *["second card"] * 2, *["receipt"] * 2]


def test_a_failure_that_is_let_through_is_retried_unless_finally_goes_on():
    def body(job):
        do("flaky", failures=2)
        try:
            do("work", failures=1)
        finally:
            do("tidy")

    assert play(body).state == "discarded"
    assert effects() == [*["flaky"] * 3, "work", "tidy"]


def test_every_try_of_a_step_is_replayed():
    def body(job):
        for card in "abc":
            with suppress(ConnectionError):
                do("charge", failures=2)
                job.sleep("nap", 1)
                return card
        return None

    assert (play(body).result, effects()) == ("c", ["charge"] * 3)


@pytest.mark.parametrize(
    ("make", "look"),
    [
        (lambda: Declined(4, amount=Decimal("9.90")), lambda error: error.amount),
        (lambda: FileNotFoundError(2, "No such file", "a.txt"), lambda error: error.filename),
        (lambda: json.JSONDecodeError("Bad", "{", 1), lambda error: error.pos),
        (lambda: Counter.DoesNotExist("Gone."), str),
        (lambda: ValidationError(gettext_lazy("No."), "no"), lambda error: error.messages),
        (lambda: ValidationError({"day": "No."}), lambda error: error.message_dict),
        (lambda: ExceptionGroup("Two", [KeyError(1), OSError()]), lambda g: repr(g.exceptions)),
    ],
)
def test_a_stored_failure_is_raised_again_as_it_was(make, look):
    seen = []

    def body(job):
        try:
            job.step("try", lambda: throw(make()))
        except Exception as error:
            seen.append((type(error), str(error), look(error)))
        job.sleep("nap", 1)

    assert play(body).state == "completed"
    first, replayed = seen
    assert first == replayed


def test_a_flow_that_reads_what_its_stored_failure_lacks_is_held_and_not_undone():
    def body(job, is_declined):
        job.undo("refund", effect.prepare("refund"))
        try:
            job.step("card", throw, Declined(4, amount=1))
        except Declined as error:
            if is_declined(error):
                do("invoice")
        job.sleep("nap", 1)

    job = play(lambda job: body(job, lambda error: error.client))
    assert (job.waits_for, effects()) == ("code", ["invoice"])
    assert "step 'card' has no attribute 'client'" in job.error
    deploy(job, lambda job: body(job, lambda error: error.amount))
    job.retry()
    assert (go_on(job).state, effects()) == ("completed", ["invoice"])


def provision(error):
    if first_time("provision"):
        raise error
    effect("provision")


@pytest.mark.parametrize("later", [Retry, Snooze])
@pytest.mark.parametrize("swallowed", [KeyError, Exception])
def test_nothing_follows_a_step_that_asks_to_run_later(later, swallowed):
    def body(job):
        with suppress(swallowed):
            try:
                job.step("provision", provision, later(1))
            except Exception:
                do("refund")
                raise

    job = play(body)
    assert (job.state, effects()) == ("completed", ["provision"])
    assert kinds(job) == [("step", "provision")]


def test_a_step_that_asks_to_run_later_may_be_tried_again_at_once():
    def body(job):
        with suppress(Retry):
            job.step("provision", provision, Retry(1))
        job.step("provision", provision, None)
        do("mail")

    assert (play(body).attempt, effects()) == (1, ["provision", "mail"])


def test_a_discard_from_which_the_handler_goes_on_is_stored():
    def body(job):
        try:
            job.step("provision", provision, Discard("sold out"))
        except Exception:
            do("refund")
            raise

    job = play(body)
    job.retry()
    assert (go_on(job).error, effects()) == ("Discard: sold out", ["refund"])


@contextmanager
def unreadable_once(table):
    is_hidden = first_time("outage")
    with connection.cursor() as cursor:
        if is_hidden:
            cursor.execute(f"ALTER TABLE {table} RENAME TO hidden")
        try:
            yield
        finally:
            if is_hidden:
                cursor.execute(f"ALTER TABLE hidden RENAME TO {table}")


@pytest.mark.on("sqlite")
@pytest.mark.parametrize(
    ("table", "call"),
    [
        ("moul_step", lambda job, children: job.step("long", str)),
        ("moul_dependency", lambda job, children: children[0]),
        ("moul_event", lambda job, children: job.wait_for("paid", "paid", timeout=0)),
        ("moul_job", lambda job, children: job.enqueue("mail", echo.prepare())),
    ],
)
def test_an_error_of_our_own_queries_decides_no_branch(table, call):
    def body(job):
        if first_time("run"):
            job.step("long", lambda: "x" * 5000)
        children = job.run_many("parts", [echo.prepare()])
        try:
            with unreadable_once(table):
                call(job, children)
        except Exception:
            do("refund")

    job = play(body)
    assert (job.state, len(job.errors), effects()) == ("completed", 1, [])


@pytest.mark.parametrize("again", [Retry, Snooze])
@pytest.mark.parametrize("waits", [False, True])
def test_retry_and_snooze_forget_a_failure_unless_a_wait_lies_between(again, waits):
    def body(job):
        do("before")
        try:
            do("call", failures=1)
        except ConnectionError:
            do("log")
            if waits:
                job.sleep("nap", 1)
            raise again(400)  # noqa: B904

    job = play(body)
    assert effects() == ["before", "call", "log"] + ([] if waits else ["call"])
    assert (job.state == "completed") is not waits


def test_a_snooze_from_a_later_step_forgets_nothing():
    def body(job):
        try:
            do("first card", failures=1)
        except ConnectionError:
            do("second card")
            job.step("poll", lambda: first_time("poll") and throw(Snooze(1)))

    assert (play(body).state, effects()) == ("completed", ["first card", "second card"])


def test_a_retry_for_a_later_failure_does_not_forget_the_one_around_it():
    def body(job):
        try:
            do("first card", failures=1)
        except ConnectionError:
            do("second card")
            try:
                do("receipt", failures=1)
            except ConnectionError as error:
                raise Retry(1) from error

    assert play(body).state == "completed"
    assert effects() == ["first card", "second card", "receipt", "receipt"]


def test_a_stored_failure_shows_no_secret():
    def body(job):
        token = job.step("sign in", lambda: {"token": "hunter2-0123456789"})["token"]
        with suppress(KeyError):
            job.step("call", throw, KeyError(token))
        do("next")

    assert play(body).steps.get(name="call").error == "KeyError: '********'"


@pytest.mark.parametrize("where", ["in the step", "in its thread", "in an inner step", "nowhere"])
def test_a_step_that_saw_it_should_stop_is_not_stored_and_any_other_is(where):
    def export():
        job = current_job()
        record("export")
        seen = []

        def look():
            tell_to_stop()
            seen.append(where != "nowhere" and job.cancelled)

        if where == "in its thread":
            tell_to_stop()
            thread = threading.Thread(target=lambda: seen.append(job.cancelled))
            thread.start()
            thread.join()
        elif where == "in an inner step":
            with suppress(Exception):
                job.step("inner", look)
        else:
            look()
        return 799 if seen[0] else 1500

    assert play(lambda job: job.step("export", export)).result == 1500
    assert len(happened("export")) == (1 if where == "nowhere" else 2)


def test_a_step_that_swallowed_its_cancellation_is_not_stored():
    async def export():
        if first_time("export"):
            current_job().interrupted_at = 0
            asyncio.current_task().cancel()
        try:
            await asyncio.sleep(0)
        except asyncio.CancelledError:
            return 799
        return 1500

    assert play(lambda job: job.astep("export", export), aflow).result == 1500


async def after(seconds, name, failures=0):
    async def call():
        await asyncio.sleep(seconds)
        return effect(name, failures)

    return await current_job().astep(name, call)


def test_under_gather_a_failure_repeats_no_sibling_and_is_retried():
    async def body(job):
        return await asyncio.gather(after(0.03, "refund"), after(0, "mail", failures=2))

    assert play(body, aflow).result == ["refund", "mail"]
    assert sorted(effects()) == ["mail"] * 3 + ["refund"]


def test_a_siblings_next_step_is_not_going_on():
    async def chain():
        await after(0.02, "first")
        await ado("second")

    async def body(job):
        error, _ = await asyncio.gather(ado("flaky", 1), chain(), return_exceptions=True)
        if isinstance(error, Exception):
            raise error

    assert play(body, aflow).state == "completed"
    assert effects() == ["flaky", "first", "second", "flaky"]


@pytest.mark.parametrize(
    "call",
    [
        lambda job: job.aundo("undo", echo.prepare()),
        lambda job: job.aenqueue("enqueue", echo.prepare()),
        lambda job: job.astep("outer", lambda: job.step("inner", int)),
    ],
)
def test_nor_is_any_other_call_of_a_sibling(call):
    async def chain(job):
        await after(0.02, "first")
        await call(job)

    async def body(job):
        error, _ = await asyncio.gather(ado("flaky", 1), chain(job), return_exceptions=True)
        if isinstance(error, Exception):
            raise error

    assert play(body, aflow).state == "completed"


@pytest.mark.parametrize("is_saga", [False, True])
def test_siblings_that_queue_for_a_semaphore_are_not_going_on(is_saga):
    async def body(job):
        one = asyncio.Semaphore(1)

        async def send(name, failures):
            async with one:
                if is_saga:
                    await job.aundo(f"recall {name}", echo.prepare())
                await ado(name, failures)

        await asyncio.gather(send("a", 1), send("b", 0))

    assert (play(body, aflow).state, effects()) == ("completed", ["a", "a", "b"])


def test_the_task_that_gathered_a_failure_does_go_on():
    async def order():
        await ado("reserve")
        (error,) = await asyncio.gather(ado("provision", 1), return_exceptions=True)
        if isinstance(error, Exception):
            await ado("refund")
        await ado("mail", failures=1)

    async def body(job):
        await asyncio.gather(order())

    assert play(body, aflow).state == "completed"
    assert effects() == ["reserve", "provision", "refund", "mail", "mail"]


def test_steps_that_are_awaited_together_answer_in_their_stored_order():
    orders = []

    async def two():
        await after(0, "b1")
        return await after(0.02, "b2")

    async def body(job):
        quotes = [after(0.12, "a"), two(), after(0.06, "c")]
        orders.append([await quote for quote in asyncio.as_completed(quotes)])
        await job.asleep("nap", 1)

    play(body, aflow)
    assert orders[0] == orders[1] != ["a", "b2", "c"]


async def after_a_timeout(job):
    with suppress(TimeoutError):
        async with asyncio.timeout(0.01):
            await job.astep("slow", asyncio.sleep, 10)
    await ado("fallback")


async def beside_a_wait(job):
    await asyncio.gather(after(0.02, "mail"), job.asleep("nap", 1))


async def two_waits(job):
    waits = [job.asleep("nap", 1), job.await_for("reply", "go")]
    await asyncio.wait(map(asyncio.create_task, waits), return_when=asyncio.FIRST_COMPLETED)


@pytest.mark.parametrize(
    ("body", "why", "done"),
    [
        (after_a_timeout, "Put the timeout inside the step", []),
        (beside_a_wait, "while step 'mail' is running", ["mail"]),
        (two_waits, "wait_for several names and a timeout", []),
    ],
)
def test_what_a_later_run_could_do_differently_is_refused_at_once(body, why, done):
    job = play(body, aflow)
    assert (job.state, job.attempt, effects()) == ("discarded", 1, done)
    assert why in job.error


def test_a_step_that_was_rolled_back_may_be_taken_again_but_no_wait_may_follow():
    def body(job):
        with suppress(KeyError), transaction.atomic():
            do("write")
            raise KeyError
        do("write")
        job.sleep("nap", 1)

    assert "'write' was rolled back" in play(body).error
    assert effects() == ["write"] * 2


def test_a_failure_that_was_stored_in_a_transaction_outlives_its_rollback():
    def body(job):
        with suppress(ConnectionError):
            do("provision", failures=1)
        with suppress(KeyError), transaction.atomic():
            job.step("note", int)
            raise KeyError
        do("refund", failures=1)

    assert (play(body).state, effects()) == ("completed", ["provision", "refund", "refund"])


@dataclass
class Card:
    number: str

    def __post_init__(self):
        self.number = {"4242 4242": "4242"}[self.number]


def test_a_value_whose_class_cannot_read_it_back_has_its_effect_once():
    def save_card() -> Card:
        return Card(effect("4242 4242"))

    job = play(lambda job: job.step("save", save_card))
    assert (job.state, effects()) == ("discarded", ["4242 4242"])
    assert "KeyError" in job.error and "'save'" in job.error


def test_a_refusal_cannot_be_caught():
    def body(job):
        try:
            job.step("create", Counter.objects.create, name="order")
        except Exception:
            do("fallback")

    job = play(body)
    assert (job.state, job.attempt, effects()) == ("discarded", 1, [])
    assert "pass primary keys" in job.error
    assert (Counter.objects.count(), Job.objects.count()) == (1, 1)
