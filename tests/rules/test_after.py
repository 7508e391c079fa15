import signal

import pytest
from django.db import transaction

from django_moul import InvalidJob, current_job, enqueue_many, worker
from django_moul.models import Dependency, Job
from django_moul.testing import drain
from tests import by_hand
from tests.app.workers import echo, fail, hold
from tests.by_hand import prune_all, states
from tests.events import happened, reaches, record, until

doomed = fail.using(max_attempts=1)


@worker
def gather():
    record("gathered")
    return [[job.state, job.result] for job in current_job().upstream()]


@worker
async def agather():
    return [job.id for job in await current_job().aupstream()]


@worker(max_attempts=1)
def mended():
    assert happened("mended")


def test_a_dependant_gets_its_upstream_results_in_order(db):
    ids = enqueue_many(echo.prepare(value) for value in (0, None, {"a": 1}))
    job, other = (each.using(after=ids[::-1]).enqueue() for each in (gather, agather))
    assert job.state == "waiting"
    drain()
    assert job.get_result() == [["completed", {"a": 1}], ["completed", None], ["completed", 0]]
    assert other.get_result() == ids[::-1]


def test_one_call_can_enqueue_a_whole_graph(db):
    graph = {"a": None, "b": "a", "c": "a", "d": ["b", "c"]}
    enqueue_many(
        echo.using(id=name, after=after, priority=-ord(name)).prepare(name)
        for name, after in graph.items()
    )
    drain()
    assert [event.value for event in happened("ran")] == ["a", "c", "b", "d"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"after": "nobody"}, "unknown job, 'nobody'"),
        ({"after": "me", "id": "me"}, "unknown job, 'me'"),
        ({"after": 5}, "after must be"),
        ({"when": "finished"}, "when needs after"),
        ({"after": [], "when": "failed"}, "when must be completed, finished or discarded"),
    ],
)
def test_a_bad_dependency_is_refused(db, options, message):
    with pytest.raises(InvalidJob, match=message):
        echo.using(**options).enqueue()
    assert not Job.objects.exists()


@pytest.mark.parametrize(
    ("fates", "expected"),
    [
        ([], ["ran", "ran", "completed"]),
        (["completed", "completed"], ["ran", "ran", "completed"]),
        (["completed", "failed"], ["waiting", "ran", "ran"]),
        (["completed", "cancelled"], ["waiting", "ran", "ran"]),
        (["completed", "deleted"], ["discarded", "ran", "ran"]),
        (["completed", "pending"], ["waiting", "waiting", "waiting"]),
        (["pending", "failed"], ["waiting", "waiting", "ran"]),
    ],
)
def test_when_decides_what_a_dependant_needs(db, fates, expected):
    kinds = {"completed": echo, "failed": doomed}
    upstream = [kinds.get(fate, echo.using(delay=100)).enqueue() for fate in fates]
    whens = ("completed", "finished", "discarded")
    jobs = [gather.using(after=upstream, when=when).enqueue() for when in whens]
    for fate, job in zip(fates, upstream, strict=True):
        if action := {"cancelled": job.cancel, "deleted": job.delete}.get(fate):
            action()
    drain(raise_errors=False)
    ran = {event.job for event in happened("gathered")}
    assert ["ran" if job.id in ran else states(job)[0] for job in jobs] == expected


def test_retrying_a_dead_upstream_job_resumes_the_workflow(db):
    first = mended.enqueue()
    last = echo.using(after=echo.using(after=first).enqueue()).enqueue()
    assert drain(raise_errors=False) == 1
    record("mended")
    first.retry()
    assert drain() == 3
    assert states(last) == ["completed"]


def test_a_cancelled_dependant_that_is_retried_waits_again(db, clock):
    job = echo.using(after=echo.using(delay=10).enqueue()).enqueue()
    job.cancel()
    job.retry()
    assert drain() == 0
    clock.tick(10)
    assert drain() == 2


def test_a_dependant_keeps_its_own_delay(db, clock):
    echo.using(after=echo.enqueue(), delay=10).enqueue()
    assert drain() == 1
    clock.tick(10)
    assert drain() == 1


def test_pruning_keeps_a_result_until_its_dependants_have_completed(db, clock):
    early, late = echo.enqueue("early"), echo.using(delay=100).enqueue("late")
    job = gather.using(after=[early, late]).enqueue()
    drain()
    clock.tick(100)
    assert prune_all() == 0
    drain()
    assert job.get_result() == [["completed", "early"], ["completed", "late"]]
    clock.tick()
    assert prune_all() == 3
    assert not Dependency.objects.exists()


def test_deleting_a_completed_upstream_job_loses_only_its_result(db):
    first = echo.enqueue(1)
    job = gather.using(after=first).enqueue()
    by_hand.end(*by_hand.claim())
    first.delete()
    drain()
    assert job.get_result() == [["completed", None]]


def test_a_fan_out_may_be_wider_than_a_batch(db):
    first = echo.enqueue()
    enqueue_many([echo.using(after=first, queue="other").prepare()] * 2100)
    drain(queues=["default"])
    assert Job.objects.filter(state="available").count() == 2100


@pytest.mark.on("postgresql", "mysql")
def test_an_upstream_job_may_complete_before_its_dependant_is_committed(site):
    site.ready_worker()
    first = reaches(hold.enqueue(), "executing")
    with transaction.atomic():
        job = gather.using(after=first).enqueue()
        record("go")
        reaches(first, "completed")
    assert job.get_result(30) == [["completed", None]]


def test_a_dependant_runs_once_when_its_last_upstream_jobs_end_together(site):
    ids = enqueue_many([*[hold.prepare()] * 2, *[echo.prepare()] * 1200])
    job = gather.using(after=ids).enqueue()
    for _ in range(2):
        site.worker("--concurrency", 1)
    until(lambda: len(happened("holding")) == 2)
    site.worker()
    until(lambda: len(happened("ran")) == 1200, 60)
    assert states(job) == ["waiting"]
    record("go")
    assert job.get_result(30) == [["completed", None]] * 1202
    assert len(happened("gathered")) == 1


def test_a_workflow_outlives_the_nodes_that_ran_its_first_jobs(site):
    finished, crashed = echo.enqueue(), hold.using(max_attempts=1).enqueue()
    sequel = gather.using(after=finished).enqueue()
    clean_up = gather.using(after=crashed, when="discarded").enqueue()
    by_hand.catch_up()
    by_hand.end(*by_hand.claim())  # Its node got no further than the outcome.
    process = site.ready_worker()
    until(lambda: happened("holding"))
    assert sequel.get_result(30) == [["completed", None]]
    process.nodes[0].send_signal(signal.SIGKILL)
    assert clean_up.get_result(30) == [["discarded", None]]
