from contextlib import suppress

import pytest

from django_moul import Debounce, InvalidJob, current_job, emit, enqueue_many, worker
from django_moul.exceptions import Suspended
from django_moul.models import Job
from django_moul.testing import drain
from tests import by_hand
from tests.app.workers import echo, fail
from tests.by_hand import prune_all, states
from tests.events import happened, record
from tests.flows.scripts import ascripted, fresh, prepare, start
from tests.internals import Ending

later = echo.using(delay=100)


@worker(max_attempts=1)
def mended():
    assert happened("mended")
    return "at last"


@worker
def tree(depth: int, width: int = 2):
    if not depth:
        return current_job().wait_for("leaf", "go").value
    subtrees = current_job().run_many("branches", [tree.prepare(depth - 1, width)] * width)
    return sum(subtree.result for subtree in subtrees)


@worker(unique=True, queue="unserved")
def reindex(document: int): ...


@worker(unique=Debounce(5), queue="unserved")
def render(document: int): ...


def quietly(body):
    (job,) = enqueue_many([prepare(body)])
    drain(raise_errors=False)
    return Job.objects.get(pk=job)


def outcomes(entries):
    return [[entry.state, entry.result] for entry in entries]


def test_children_are_enqueued_once_and_their_results_come_in_order(db):
    def parts():
        record("listed")
        yield from (echo.using(priority=-n).prepare(n) for n in range(3))

    def body(job):
        results = [part.result for part in job.run_many("parts", parts())]
        return job.run("whole", echo.prepare(results))

    assert start(body).result == [0, 1, 2]
    assert (len(happened("listed")), len(happened("ran")), Job.objects.count()) == (1, 4, 5)


def test_no_children_are_no_wait(db):
    assert start(lambda job: list(job.run_many("none", []))).result == []


def test_children_are_a_sequence_read_a_page_at_a_time(db, monkeypatch):
    monkeypatch.setattr("django_moul.flows.child_results.PAGE", 2)

    def body(job):
        parts = job.run_many("parts", map(echo.prepare, range(5)))
        with pytest.raises(IndexError):
            parts[5]
        return [len(parts), parts[-1].result, [part.result for part in [*parts[1:4], *parts]]]

    async def abody(job):
        parts = await job.arun_many("parts", map(echo.prepare, range(5)))
        return [part.result async for part in parts]

    assert start(body).result == [5, 4, [1, 2, 3, 0, 1, 2, 3, 4]]
    assert start(abody, ascripted).result == [0, 1, 2, 3, 4]

    async def blocking(job):
        return list(await job.arun_many("parts", map(echo.prepare, range(5))))

    with pytest.raises(InvalidJob, match="async for"):
        start(blocking, ascripted)


def test_a_parent_waits_for_a_dead_child_and_resumes_when_it_is_retried(db):
    job = quietly(lambda job: job.run("fragile", mended.prepare()))
    assert (job.state, job.waits_for) == ("waiting", "children")
    record("mended")
    Job.objects.filter(state="discarded").retry()
    drain()
    assert job.get_result() == "at last"


def test_deleting_a_child_ends_its_parents(db):
    job = tree.enqueue(2, 1)
    drain()
    Job.objects.get(waits_for="event").delete()
    drain()
    assert fresh(job).error.startswith("UpstreamDeleted")


def test_a_parent_can_handle_failures_and_its_answer_never_changes(db):
    def body(job):
        parts = job.run_many("parts", [echo.prepare(1), mended.prepare()], when="finished")
        job.run("afterwards", later.prepare())
        return outcomes(parts)

    job = quietly(body)
    record("mended")
    Job.objects.filter(state="discarded").retry()
    drain(advance=100)
    assert job.get_result() == [["completed", 1], ["discarded", None]]


def test_children_and_upstream_jobs_are_kept_apart(db):
    dead = fail.using(max_attempts=1).enqueue()
    drain(raise_errors=False)

    def body(job):
        return [job.run("child", echo.prepare(1)), outcomes(job.upstream())]

    assert start(body, after=dead, when="discarded").result == [1, [["discarded", None]]]


def test_children_that_end_before_their_parents_attempt_still_wake_it(db):
    def body(job):
        try:
            return job.run("child", echo.using(id="child").prepare())
        except Suspended:
            by_hand.end(*by_hand.claim())
            by_hand.catch_up()

    assert start(body).state == "completed"


def test_a_parents_progress_counts_its_children(db):
    parts = [echo.using(delay=seconds).prepare() for seconds in (0, 10, 20)]
    job = start(lambda job: len(job.run_many("parts", parts)))
    for done in (1, 2, 3):
        assert fresh(job).progress == {"done": done, "total": 3, "message": "", "step": "parts"}
        drain(advance=10)


def test_children_are_kept_until_their_parent_completes(db, clock):
    job = start(lambda job: [*job.run_many("parts", [echo.prepare(1)]), job.sleep("nap", 9)][0][2])
    clock.tick(9)
    assert prune_all() == 0
    drain()
    assert job.get_result() == 1
    clock.tick()
    assert prune_all() == 2


def test_a_cancel_reaches_every_depth_and_a_retry_undoes_only_that(db):
    root = tree.enqueue(2)
    drain()
    leaf = Job.objects.filter(waits_for="event").first()
    leaf.cancel()
    assert root.cancel()
    assert Job.objects.filter(state="discarded").count() == 7
    assert root.retry()
    emit("go", 1)
    drain()
    assert Job.objects.get(state="discarded") == leaf
    leaf.retry()
    drain()
    assert root.get_result() == 4
    assert Job.objects.count() == 7


def test_a_revived_parent_does_not_take_its_children_for_failures(db):
    job = start(lambda job: outcomes(job.run_many("parts", [later.prepare(1)], when="finished")))
    job.cancel()
    drain()
    job.retry()
    drain(advance=100)
    assert job.get_result() == [["completed", 1]]


def test_a_retry_revives_a_child_whose_handler_has_yet_to_stop(db):
    job = start(lambda job: job.run("child", echo.using(queue="other").prepare(1)), delay=1)
    drain(queues=["default"], advance=1)
    (child,) = by_hand.claim(queue="other")
    job.cancel()
    job.retry()
    by_hand.end(child, Ending.INTERRUPTED)
    drain()
    assert job.get_result() == 1


def test_a_cancelled_parent_enqueues_no_child(db):
    def body(job):
        Job.objects.get().cancel()
        with suppress(Exception):
            job.run("child", echo.prepare())

    assert start(body).state == "discarded"
    assert Job.objects.count() == 1


def test_a_cancel_spares_the_job_that_a_unique_child_merged_into(db):
    shared = reindex.enqueue(1)
    body = prepare(lambda job: job.run_many("both", map(reindex.prepare, [1, 2])))
    (parent,) = enqueue_many([body])
    drain(queues=["default"])
    Job.objects.get(pk=parent).cancel()
    assert Job.objects.exclude(state="discarded").get() == shared
    assert states(parent) == ["discarded"]


def flows(*bodies):
    ids = enqueue_many(map(prepare, bodies))
    drain(queues=["default"])
    return [Job.objects.get(pk=each) for each in ids]


@pytest.mark.parametrize("merging", [reindex, render])
def test_a_cancel_spares_a_child_into_which_another_caller_has_merged(db, merging):
    (parent,) = flows(lambda job: job.run_many("both", map(merging.prepare, [1, 2, 2])))
    shared = merging.enqueue(1)
    parent.cancel()
    assert Job.objects.exclude(state="discarded").get() == shared
    assert drain(advance=5) == 1


def test_a_child_of_two_flows_is_cancelled_only_with_both(db):
    def body(job):
        job.run("index", reindex.prepare(1))

    first, second = flows(body, body)
    child = Job.objects.get(worker=reindex.name)
    Job.objects.filter(pk__in=[first.id, second.id]).cancel()
    assert states(child) == ["discarded"]
    first.retry()
    second.retry()
    first.cancel()
    drain()
    assert states(first, second, child) == ["discarded", "completed", "completed"]


@pytest.mark.parametrize(
    "retry",
    [Job.retry, lambda job: Job.objects.retry(include_cancelled=True)],
    ids=["the parent", "every job"],
)
def test_revived_children_are_due_when_they_were(db, retry):
    def body(job):
        first = echo.using(id="first", queue="unserved").prepare(1)
        parts = [first, later.prepare(2), later.using(after="first").prepare(3)]
        return [part.result for part in job.run_many("parts", parts)]

    (parent,) = flows(body)
    parent.cancel()
    retry(parent)
    drain(advance=90)
    assert [event.value for event in happened("ran")] == [1]
    drain(advance=10)
    assert parent.get_result(0) == [1, 2, 3]


def test_one_slot_is_enough_for_a_parent_and_its_children(site):
    job = tree.enqueue(3)
    emit("go", 1)
    site.burst("--concurrency", 1)
    assert job.get_result(0) == 8


def test_a_wait_for_children_replaces_the_handlers_own_progress(db):
    @worker
    def parent():
        current_job().progress(50, 100)
        current_job().run_many("parts", [echo.using(queue="unserved").prepare()] * 3)

    job = parent.enqueue()
    drain(queues=["default"])
    assert fresh(job).progress == {"done": 0, "total": 3, "message": "", "step": "parts"}


def test_the_generator_of_children_may_take_a_step(db):
    @worker
    def parent():
        def jobs():
            yield from map(echo.prepare, current_job().step("ids", lambda: [1, 2]))

        return [child.result for child in current_job().run_many("all", jobs())]

    job = parent.enqueue()
    drain()
    assert job.get_result(0) == [1, 2]


@pytest.mark.parametrize("name", ["a\tb", "a\nb", 'a\\t"b', "a\x01b"])
def test_a_child_is_found_whatever_its_steps_name_holds(db, name):
    @worker
    def parent():
        return current_job().run(name, echo.prepare("result"))

    job = parent.enqueue()
    drain()
    assert job.get_result(0) == "result"
