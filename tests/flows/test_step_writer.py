"""On a node, the steps of many jobs share a commit. That must change nothing else."""

from contextlib import suppress

from django.db import connection, transaction

from django_moul import current_job, emit, enqueue_many, worker
from django_moul.models import Job, Step
from tests import by_hand
from tests.app.workers import echo
from tests.events import happened, record, until
from tests.internals import Ending, Entry, database, store_together

AWKWARD = "tab\t 'quote\" \\u0041 %s ? é😀"


def stored_names():
    return list(Step.objects.filter(job=current_job().id).values_list("name", flat=True))


@worker(max_attempts=1)
def careful(number: int):
    job = current_job()
    job.step(AWKWARD, lambda: [AWKWARD, number])
    with suppress(KeyError), transaction.atomic():
        job.step("undone", int)
        raise KeyError
    seen = job.step("look", stored_names)
    if number % 10 == 0:
        job.step("cancel", Job.objects.get(pk=job.id).cancel)
    job.step("last", record, "last")
    return seen


def test_each_step_is_stored_before_the_next_begins_unless_its_transaction_is_undone(site):
    enqueue_many(map(careful.prepare, range(40)))
    site.burst()
    assert [job.result for job in Job.objects.filter(state="completed")] == [[AWKWARD]] * 36
    assert len(happened("last")) == 36
    values = sorted(step.value for step in Step.objects.filter(name=AWKWARD))
    assert values == [[AWKWARD, number] for number in range(40)]


def test_no_step_is_stored_for_a_job_that_another_attempt_has_claimed(transactional_db):
    enqueue_many([echo.prepare()] * 2)
    kept, lost = by_hand.claim(2)
    by_hand.end(lost, Ending.UNSTARTED)
    (again,) = by_hand.claim()

    def store(job, value):
        return store_together(database(), [(job, [Entry(job.id, 1, "a", "step", value)])])

    assert store(lost, "1") == [False]
    assert store(kept, "2") == store(again, "2") == [True]
    assert [step.value for step in Step.objects.all()] == [2, 2]


def noting_own_statements():
    def note(execute, sql, *others):
        record("statement", job=current_job().id, sql=sql)
        return execute(sql, *others)

    return connection.execute_wrapper(note)


@worker(max_attempts=1)
def patient(number: int):
    job = current_job()
    with noting_own_statements():
        job.step("before", int)
        early = job.wait_for("early", f"early:{number}", timeout=100)
        job.sleep("nap", 0.01)
        late = job.wait_for("late", f"late:{number % 2}")
        child = job.run("child", echo.prepare(number))
        pair = job.run_many("pair", [echo.prepare(-1), echo.prepare(number)])
        return [early.value, late.value, child, *(each.result for each in pair)]


def test_a_flow_sends_no_statement_of_its_own_and_gets_its_own_answers(site):
    enqueue_many(map(patient.prepare, range(30)))
    for number in range(30):
        emit(f"early:{number}", number)
    site.ready_worker()
    until(lambda: Job.objects.filter(waits_for="event").count() == 30)
    emit("late:0", 0)
    emit("late:1", 1)
    flows = Job.objects.filter(worker=patient.name).order_by("sequence")
    assert [job.get_result(30) for job in flows] == [[n, n % 2, n, -1, n] for n in range(30)]
    assert happened("statement") == []


@worker(max_attempts=1)
def reader(length: int):
    children = current_job().run_many("children", [echo.prepare(""), echo.prepare("x" * length)])
    return [len(each.result) for each in children]


def test_children_with_long_results_are_read_beside_those_with_short_ones(site):
    flows = [reader.enqueue(length) for length in (1, 100_000)]
    site.burst()
    assert [job.get_result(0) for job in flows] == [[0, 1], [0, 100_000]]
