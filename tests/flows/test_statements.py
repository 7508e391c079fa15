"""A node records waits, children and answers in the same few statements, however many."""

from contextvars import copy_context

import pytest
from django.db import connection

from django_moul import current_job, emit, enqueue_many, worker
from django_moul.models import Event, Job, Recheck
from tests.app.workers import echo
from tests.engine.test_statements import on_a_node
from tests.internals import Attempt, Surroundings, execute, record_outcomes, registry


@worker
def sleeper(number: int):
    current_job().sleep("nap", 3600)


@worker
def waiter(number: int):
    return current_job().wait_for("wait", [f"go:{number}", "stop"], timeout=3600).value


@worker
def parent(number: int):
    return current_job().run("child", echo.prepare(number))


@worker
def parent_of_two(number: int):
    jobs = [echo.prepare(number), echo.using(queue="elsewhere").prepare(number)]
    current_job().run_many("children", jobs)


def go_round(node, times):
    """The handlers run between the cycles, and only the cycles' statements are counted."""

    def record_and_claim(db):
        with node.cycle.transaction(db):
            record_outcomes(db, outcomes)
            node.cycle.release_due(db)
            node.running = node.cycle.claim(db, "default", node.slots).jobs

    for _ in range(times):
        attempts = [
            Attempt(job, registry.workers[job.worker], Surroundings()) for job in node.running
        ]
        outcomes = [copy_context().run(execute, attempt) for attempt in attempts]
        node.cycle.poll(node.db)
        node.counts.append(node.count(record_and_claim))


def look_again(handler):
    for job in Job.objects.filter(worker=handler.name):
        assert job.retry()


def sleeps(node, numbers):
    enqueue_many(map(sleeper.prepare, numbers))
    go_round(node, 2)
    look_again(sleeper)
    go_round(node, 2)


def events(node, numbers):
    enqueue_many(map(waiter.prepare, numbers))
    go_round(node, 3)
    look_again(waiter)
    go_round(node, 3)
    for number in numbers:
        emit(f"go:{number}", number)
    go_round(node, 2)


def children(node, numbers):
    enqueue_many(map(parent.prepare, numbers))
    go_round(node, 5)


def children_waited_for_again(node, numbers):
    enqueue_many(map(parent_of_two.prepare, numbers))
    go_round(node, 4)
    look_again(parent_of_two)
    go_round(node, 3)
    progress = [job.progress for job in Job.objects.filter(worker=parent_of_two.name)]
    assert progress == [{"done": 1, "total": 2, "message": "", "step": "children"}] * len(numbers)


@pytest.mark.parametrize(
    ("scenario", "completed"),
    [(sleeps, 1), (events, 1), (children, 2), (children_waited_for_again, 1)],
)
def test_a_cycle_sends_no_more_statements_for_many_flows_than_for_two(
    transactional_db, scenario, completed
):
    def statements(flows):
        counts = on_a_node(lambda node: scenario(node, range(flows)) or node.counts, slots=flows)
        assert Job.objects.filter(state="completed").count() == flows * completed
        Job.objects.all().delete()
        Event.objects.all().delete()
        Recheck.objects.all().delete()
        return counts

    # The others take a statement for every 64 rows that get values of their own, such as answers.
    many = 70 if connection.vendor == "postgresql" else 20
    few = statements(2)
    assert statements(many) == few
    assert max(few) <= 25
