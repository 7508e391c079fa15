"""Celery's tasks under a real `moul_worker`."""

import os
import signal

import pytest
from celery import bootsteps, chord
from celery.exceptions import ChordError, TaskRevokedError, WorkerLostError
from django.core.management import call_command
from kombu.common import Broadcast

from django_moul.models import Job
from tests.app.workers import echo as native
from tests.celery import project
from tests.celery.project import app, echo, errback
from tests.events import happened, record, until

ONE = ("--processes", "1")
TWO = ("--processes", "2")


def outcome(result):
    return result.get(timeout=60, propagate=False)


def test_a_worker_from_its_start_to_its_stop(site):
    beat = {"tick": {"task": echo.name, "schedule": 0.2, "args": ["tick"]}}
    worker = site.ready_worker(*ONE, CELERY_BEAT_SCHEDULE=beat, MOUL={"SHUTDOWN_GRACE": 0})
    assert "1 slot" in worker.output
    assert native.enqueue(7).get_result(30) == 7
    until(lambda: happened("echo", value="tick"))
    (reply,) = until(app.control.ping)
    (name,) = reply
    assert project.digest.name in app.control.inspect().registered()[name]

    held = project.hold.delay("first")
    until(lambda: happened("holding"))
    # A tick may be claimed ahead for a moment, and is then listed too.
    (active,) = [
        task for task in app.control.inspect([name]).active()[name] if task["args"] != ["tick"]
    ]
    assert (active["id"], active["args"]) == (held.id, ["first"])
    held.revoke(terminate=True)
    assert isinstance(outcome(held), TaskRevokedError)

    held = project.hold.delay("second")
    until(lambda: happened("holding", what="second"))
    worker.terminate()
    until(lambda: "the stop waits" in worker.output)
    record("release")
    assert worker.wait(60) == 0
    assert held.get(timeout=1) == "second"
    sent = [event.which for event in happened("signal") if event.which in project.WORKER_SIGNALS]
    assert sorted(sent) == sorted(project.WORKER_SIGNALS)
    assert app.control.ping() == []
    assert "succeeded" not in worker.output  # That line has the result, and Celery hides it too.
    assert "No hostname" not in worker.output


@pytest.mark.slow
def test_a_task_whose_process_is_killed_follows_its_settings(site):
    lost = [
        task.apply_async([task.name], link_error=errback.s())
        for task in (project.die, project.die_late)
    ]
    survivor = chord([project.die_and_return.s("part"), project.add.s(1)], echo.s()).delay()
    broken = chord([project.die.s("doomed"), project.add.s(1)], echo.s().on_error(errback.s()))()
    site.worker(*TWO)
    assert [type(outcome(result)) for result in lost] == [WorkerLostError] * 2
    assert outcome(survivor) == ["part", 2]
    assert isinstance(outcome(broken), ChordError)
    until(lambda: not Job.objects.exclude(state__in=["completed", "discarded"]).exists())
    assert sorted(event.task for event in happened("errback")) == sorted(
        result.id for result in [*lost, broken]
    )
    assert len(happened("dying")) == 5
    assert len(happened("echo")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["killed", "forced to stop"])
def test_when_a_whole_worker_is_lost_only_late_tasks_run_again(site, ending):
    early = project.hold.apply_async(["early"], link_error=errback.s())
    whole = chord([project.hold_late.s("late"), project.add.s(1)], echo.s()).delay()
    worker = site.worker(*TWO)
    until(lambda: len(happened("holding")) == 2)
    if ending == "killed":
        worker.signal_all(signal.SIGKILL)
    else:
        worker.terminate()
        until(lambda: "the stop waits" in worker.output)
        worker.terminate()
    worker.wait(60)
    record("release")
    site.worker(*ONE)
    assert outcome(whole) == ["late", 2]
    assert isinstance(outcome(early), WorkerLostError)
    until(lambda: happened("errback"))
    assert sorted(event.what for event in happened("holding")) == ["early", "late", "late"]
    assert len(happened("echo")) == 1


@pytest.mark.slow
def test_chords_finish_exactly_once_through_deploys_and_kills(site):
    record("release")
    numbers = range(40)
    headers = [[project.hold_late.si([number, part]) for part in range(8)] for number in numbers]
    # A body that a kill interrupts runs again, so what is counted is how often each was sent.
    results = [
        (project.hold_late.si("start") | chord(header, project.hold_late.s())).delay()
        for header in headers
    ]
    for count, stop in enumerate([signal.SIGTERM, signal.SIGKILL, signal.SIGKILL], 1):
        worker = site.worker(*TWO)
        until(lambda count=count: len(happened("holding")) >= 60 * count)
        worker.signal_all(stop)
        worker.wait(60)
    site.burst(*TWO)
    expected = [[[number, part] for part in range(8)] for number in numbers]
    assert [result.get(timeout=1) for result in results] == expected
    assert Job.objects.filter(worker=project.hold_late.name).count() == 10 * len(numbers)


def work_with_all_that_is_unsupported():
    app.steps["worker"].add(bootsteps.Step)
    app.conf.task_queues = [Broadcast("all")]
    app.conf.update(worker_pool="gevent", task_protocol=1)
    echo.Strategy = "celery_batches:strategy"
    call_command("moul_worker", "--concurrency", "2")


@pytest.mark.on("sqlite")
def test_a_worker_refuses_what_it_does_not_support(site):
    worker = site.call(work_with_all_that_is_unsupported)
    assert worker.wait(60) == 1
    refusal = worker.output.splitlines()[-1]
    for named in ("bootsteps", "broadcast", "gevent", "task_protocol", "Strategy", "soft_time"):
        assert named in refusal


@pytest.mark.slow
@pytest.mark.on("sqlite")
def test_a_worker_has_a_process_for_each_core_and_names_what_will_differ(site):
    differing = {"CELERY_TASK_QUEUE_MAX_PRIORITY": 9, "CELERY_WORKER_SEND_TASK_EVENTS": True}
    output = site.burst(env={"LOKY_MAX_CPU_COUNT": "2"}, **differing).output
    assert f"{min(2, os.cpu_count())} node" in output
    assert "a lower priority runs first" in output
    assert "sends no Celery events" in output


@pytest.mark.on("sqlite")
def test_a_site_without_the_setting_imports_no_celery(site):
    check = "import sys, django; django.setup(); import django_moul.management.running; "
    check += "assert not {'celery', 'kombu', 'django_moul.celery'} & set(sys.modules)"
    process = site.python("-c", check, MOUL={"CELERY_APP": None})
    assert process.wait(60) == 0, process.output
