"""Jobs that run more than once, or not at all, by design. Each kind has checks of its own."""

import secrets
import time
from collections import Counter, defaultdict
from contextlib import suppress
from decimal import Decimal
from itertools import pairwise
from uuid import UUID

from django.db.models import F

from django_moul import ChildFailed, Debounce, Discard, current_job, emit, enqueue_many, worker
from django_moul.models import Job, Schedule
from tests.app.models import Ticket
from tests.chaos.load import EAGERLY, Planned
from tests.events import record

CHILDREN = 3
EDITS = 4
MESSAGES = 4
UNDOS = 2
TICKETS = 12
OTHERS = 9  # The jobs of a group that are not children of `flow`, undos or messages.


@worker(**EAGERLY)
def flow(key: str):
    job = current_job()

    def step(name):
        job.step(name, record, "step ran", step=name)
        record("step stored", step=name)

    step("first")
    job.sleep("nap", 0.05)
    event = job.wait_for("approval", f"approved:{key}")
    children = job.run_many("parts", (child.prepare(key, n) for n in range(CHILDREN)))
    step("last")
    return [event.value, *(each.result for each in children)]


@worker(**EAGERLY)
def child(key: str, number: int):
    return number


@worker(**EAGERLY)
def approve(key: str):
    emit(f"approved:{key}", key, id=key)


@worker(**EAGERLY)
def order(key: str):
    """Its card is declined at random, so a failure that was not stored shows as another branch."""
    job = current_job()

    def charge():
        if secrets.randbelow(2):
            raise Planned
        return "card"

    job.undo("refund", errand.prepare(key, "dropped undo"))
    try:
        paid_by = job.step("card", charge)
    except Planned:
        paid_by = job.step("invoice", lambda: "invoice")
    record("answered", step="payment", answer=paid_by)
    if job.patched("receipts"):
        record(
            "answered", step="receipt", answer=job.enqueue("receipt", errand.prepare(key, "once"))
        )
    with suppress(ChildFailed):
        return job.run("saga", doomed.prepare(key), when="finished")
    return job.run("price", price.prepare()) * 2 == Decimal("19.80")


@worker(**EAGERLY)
def doomed(key: str):
    for number in range(UNDOS):
        current_job().undo(f"undo {number}", errand.prepare(key, f"undo {number}"))
        current_job().sleep(f"nap {number}", 0.02)
    raise Discard("as planned")


@worker(**EAGERLY)
def price() -> Decimal:
    return Decimal("9.90")


@worker(**EAGERLY)
def errand(key: str, name: str): ...


@worker(**EAGERLY)
async def chat(key: str, heard: list[int]):
    job = current_job()
    message = await job.await_for("message", f"said:{key}")
    record("answered", step=f"turn {len(heard)}", answer=[message.value, job.run_id])
    heard = [*heard, message.value]
    if len(heard) < MESSAGES:
        job.restart(key, heard)
    return sorted(heard)


@worker(**EAGERLY)
def say(key: str, number: int):
    emit(f"said:{key}", number, id=number)


@worker(**EAGERLY)
def backfill(tickets: list[UUID]):
    def visit(ticket):
        Ticket.objects.filter(pk=ticket.pk).update(visits=F("visits") + 1)

    return current_job().each("visit", Ticket.objects.filter(pk__in=tickets), visit, size=3)


@worker(**EAGERLY, queue="fair", fair="{account}")
def edit(account: int, doc: str):
    began = time.monotonic()
    render.enqueue(doc)
    record("edited", doc=doc, began=began)


@worker(**EAGERLY, queue="fair", unique=Debounce(0.05))
def render(doc: str):
    record("rendered", doc=doc)


@worker(**EAGERLY)
def scheduled(name: str): ...


def enqueue(count, random):
    """Enqueue about `count` jobs, children included."""
    jobs = []
    for _ in range(count // (CHILDREN + UNDOS + MESSAGES + OTHERS)):
        key = f"{random.getrandbits(64):x}"
        # The event comes before, while or after its flow begins to wait.
        jobs += [flow.prepare(key), approve.using(delay=random.uniform(0, 0.5)).prepare(key)]
        jobs += [order.prepare(key), chat.prepare(key, [])]
        jobs += [say.using(delay=random.uniform(0, 0.5)).prepare(key, n) for n in range(MESSAGES)]
        tickets = Ticket.objects.bulk_create(Ticket() for _ in range(TICKETS))
        jobs.append(backfill.prepare([ticket.pk for ticket in tickets]))
    enqueue_many(jobs)
    names = [f"{random.getrandbits(64):x}" for _ in range(count // 20 + 1)]
    for name in names:
        scheduled.schedule(name, cron="0 0 29 2 *", args={"name": name})
        enqueue_many(
            edit.using(delay=random.uniform(0, 0.2)).prepare(random.randrange(5), name)
            for _ in range(EDITS)
        )
    Schedule.objects.filter(name__in=names).update(next_tick=time.time())  # One tick, now.


def checks(events):
    def flows_resumed():
        """No flow missed its wake-up, and each saw its own event and children."""
        for job in Job.objects.filter(worker=flow.name).iterator():
            if job.result != [job.args["key"], *range(CHILDREN)]:
                yield job.id, job.state, job.waits_for, job.error

    def children_once():
        """No child was made twice."""
        made = Job.objects.filter(worker=child.name).values_list("args", flat=True)
        counts = Counter((args["key"], args["number"]) for args in made.iterator())
        return (each for each, count in counts.items() if count > 1)

    def stored_steps_once():
        """No step ran again once it was stored."""
        stored = defaultdict(lambda: float("inf"))
        for event in events["step stored"]:
            key = (event["job"], event["step"])
            stored[key] = min(stored[key], event["at"])
        return (e for e in events["step ran"] if e["at"] > stored[e["job"], e["step"]])

    def same_answers():
        """Every run of a flow saw the same answers, and took the same branch after a failure."""
        answers = defaultdict(set)
        for event in events["answered"]:
            answers[event["job"], event["step"]].add(repr(event["answer"]))
        yield from ((step, seen) for step, seen in answers.items() if len(seen) > 1)
        orders = Job.objects.filter(worker=order.name).values_list("id", "result")
        yield from (row for row in orders.iterator() if row[1] is not True)

    def undone_in_order():
        """Each enqueue and each discarded flow's undo made one job, and undos ran newest first."""
        errands = defaultdict(list)
        for job in Job.objects.filter(worker=errand.name).iterator():
            errands[job.args["key"]].append(job)
        for args in Job.objects.filter(worker=order.name).values_list("args", flat=True):
            jobs = sorted(errands[args["key"]], key=lambda job: job.args["name"])
            names = [job.args["name"] for job in jobs]
            if names != ["once", *(f"undo {number}" for number in range(UNDOS))]:
                yield args, names
            for older, newer in pairwise(jobs[1:]):
                if older.completed_at and older.attempted_at < newer.completed_at:
                    yield older, newer

    def messages_once():
        """A flow that restarts took each event exactly once."""
        for job in Job.objects.filter(worker=chat.name).iterator():
            if job.result != list(range(MESSAGES)):
                yield job.id, job.state, job.args, job.result

    def rows_once():
        """A walk changed each of its rows exactly once, and counted them."""
        yield from Ticket.objects.exclude(visits=1).values_list("pk", "visits")
        walks = Job.objects.filter(worker=backfill.name).values_list("id", "result")
        yield from (row for row in walks.iterator() if row[1] != TICKETS)

    def edits_rendered():
        """A debounced job ran after the last edit of each document."""
        rendered = defaultdict(float)
        for event in events["rendered"]:
            rendered[event["doc"]] = max(rendered[event["doc"]], event["at"])
        return (event for event in events["edited"] if event["began"] > rendered[event["doc"]])

    def ticks_once():
        """Each stored schedule's tick made exactly one job."""
        made = Job.objects.filter(worker=scheduled.name).values_list("args", flat=True)
        counts = Counter(args["name"] for args in made.iterator())
        return (row.name for row in Schedule.objects.all() if counts[row.name] != 1)

    flows = [flows_resumed, children_once, stored_steps_once, same_answers, undone_in_order]
    return [*flows, messages_once, rows_once, edits_rendered, ticks_once]
