"""Flows that restart, are undone, or outlive their events' usual time."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest
from django.db import OperationalError, connection, transaction
from django.utils import timezone

from django_moul import Discard, InvalidJob, current_job, emit, worker
from django_moul.models import Event, Job, PastWait, Recheck, Step, Taken
from django_moul.testing import drain
from tests import by_hand
from tests.app.workers import echo
from tests.events import happened, record
from tests.flows.bodies import ado, aflow, do, effect, effects, go_on, kinds, play
from tests.flows.scripts import deploy
from tests.internals import Ending

pytestmark = pytest.mark.django_db

DAY = timedelta(days=1)


@worker
def chat(turns: int, name: str = "say", nap: int = 0):
    job = current_job()
    if nap:
        job.sleep("nap", nap * DAY)
        job.restart(turns, name)
    for turn in range(turns):
        said = job.wait_for(f"turn {turn}", name).value
        job.step(f"answer {turn}", record, "answered", said=said, by=job.id, run=job.run_id)
    job.restart(turns, name)


def answered(job):
    return [each.said for each in happened("answered", by=job.id)]


def test_a_restart_keeps_the_id_and_takes_each_event_once():
    job = chat.enqueue(2)
    for said in range(7):
        emit("say", said)
        if said % 3 == 0:
            drain()
    late = chat.enqueue(3)
    drain()
    assert answered(job) == answered(late) == list(range(7))
    runs = [each.run for each in happened("answered", by=job.id)]
    assert runs[0] == job.id and len(set(runs)) == 4
    assert kinds(job) == [("event", "turn 0"), ("step", "answer 0"), ("event", "turn 1")]
    assert Taken.objects.filter(job=job).count() == 1


def test_an_event_that_commits_late_is_taken_after_any_number_of_restarts():
    emit("say", "slow")
    slow = Event.objects.get()
    Event.objects.all().delete()
    job = chat.enqueue(1)
    for said in "abc":
        emit("say", said)
    drain()
    slow.save()
    emit("say", "d")
    drain()
    assert answered(job) == ["a", "b", "c", "slow", "d"]


def test_what_a_flow_remembers_of_events_is_pruned_with_them():
    job = chat.enqueue(1)
    emit("say")
    drain()
    job.cancel()
    Job.objects.update(discarded_at=timezone.now() - 40 * DAY)
    drain(advance=31 * DAY)
    by_hand.prune_all()
    assert Event.objects.count() == Taken.objects.count() == PastWait.objects.count() == 0


def test_a_restart_with_bad_arguments_is_refused():
    job = play(lambda job: job.restart(wrong=1))
    assert (job.state, job.attempt) == ("discarded", 1) and "wrong" in job.error


def sleeper(job):
    job.sleep("year", 365 * DAY)
    event = job.wait_for("cancel", "say", timeout=0)
    return event and event.value


@pytest.mark.parametrize(("keep", "result"), [({}, 1), ({"KEEP_EVENTS": 30 * DAY}, None)])
def test_an_event_outlasts_the_waits_under_way_unless_the_project_sets_a_limit(
    settings, keep, result
):
    settings.MOUL = settings.MOUL | keep
    job = play(sleeper, advance=100 * DAY)
    emit("say", 1)
    drain(advance=200 * DAY)
    by_hand.prune_all()
    assert (go_on(job, 66 * DAY).state, job.result) == ("completed", result)
    drain(advance=31 * DAY)
    by_hand.prune_all()
    assert not Event.objects.exists()


def test_an_event_outlasts_a_wait_that_a_restart_has_forgotten():
    emit("say", "too old")
    drain(advance=DAY)
    job = chat.enqueue(1, nap=365)
    drain(advance=100 * DAY)
    emit("say", 1)
    drain(advance=266 * DAY)
    assert answered(job) == [1]


def test_an_event_outlasts_a_wait_that_a_rerun_has_forgotten():
    job = play(lambda job: job.wait_for("approval", "yes"))
    emit("say", 1)
    drain(advance=100 * DAY)
    deploy(job, lambda job: job.wait_for("message", "say").value)
    job.retry(from_step="approval")
    assert go_on(job).result == 1


def test_an_id_repeats_only_under_the_same_name():
    assert [emit(name, id=17) for name in ("paid:17", "shipped:17", "paid:17")] == [1, 1, 0]


def test_a_limit_counts_only_when_its_wait_is_first_reached():
    due = timezone.now() + DAY

    def body(job):
        left = DAY if not job.replay.is_replaying else -DAY
        job.sleep("nap", left)
        return [job.wait_for("a", "go", timeout=-DAY), job.wait_for("b", "go", timeout=due)]

    job = play(body, advance=DAY)
    assert job.wait_step == "b"
    assert go_on(job, 2 * DAY).result == [None, None]


def test_an_answered_wait_leaves_no_recheck():
    job = play(lambda job: job.wait_for("reply", "go", timeout=DAY).value)
    emit("go", 1)
    assert go_on(job, 0).result == 1
    assert not Recheck.objects.exists()


def test_a_backlog_of_events_is_answered_in_one_attempt():
    for number in range(120):
        emit("go", number)
    job = play(lambda job: [job.wait_for(str(n), "go").value for n in range(120)], advance=0)
    assert (job.result, job.wait_step) == (list(range(120)), None)


def test_children_under_gather_run_in_turn():
    async def body(job):
        return await asyncio.gather(*(job.arun(name, effect.prepare(name)) for name in "ab"))

    assert play(body, aflow).result == effects() == ["a", "b"]


def saga(job, end, failures=0):
    do("book")
    job.undo("unbook", effect.prepare("unbook"))
    do("charge")
    job.undo("refund", effect.using(priority=9).prepare("refund", failures))
    end(job)


def give_up(job):
    if not happened("mended"):
        raise Discard("no")


def test_undos_run_newest_first_each_after_the_one_before():
    play(lambda job: saga(job, give_up, failures=1))
    assert effects() == ["book", "charge", "refund"]
    Job.objects.get(worker=effect.name, state="discarded").retry()
    drain()
    assert effects()[3:] == ["refund", "unbook"]


@pytest.mark.parametrize("then", [lambda job: None, Job.delete])
def test_a_cancel_of_everything_spares_the_undos(then):
    job = play(lambda job: saga(job, lambda job: job.sleep("nap", DAY)))
    Job.objects.cancel()
    then(job)
    drain()
    assert effects() == ["book", "charge", "refund", "unbook"]


def test_a_crash_on_the_last_attempt_is_undone():
    job = play(lambda job: saga(job, lambda job: job.sleep("nap", DAY)))
    job.retry()
    by_hand.end(*by_hand.claim(), Ending.DISCARDED)
    drain()
    assert effects()[2:] == ["refund", "unbook"]


def test_an_undo_is_stored_after_the_attempt_was_told_to_stop():
    async def body(job):
        await job.astep("charge", lambda: Job.objects.get(pk=job.id).cancel())
        await job.aundo("refund", effect.prepare("refund"))
        await ado("ship")

    assert (play(body, aflow).state, effects()) == ("discarded", ["refund"])


def test_undos_wait_for_children_to_stop():
    child = echo.using(queue="other").prepare()
    job = play(lambda job: saga(job, lambda job: (job.sleep("a", DAY), job.run("child", child))))
    drain(queues=["default"], advance=DAY)
    (running,) = by_hand.claim(queue="other")
    job.cancel()
    drain()
    assert effects() == ["book", "charge"]
    by_hand.end(running, Ending.INTERRUPTED)
    drain()
    assert effects()[2:] == ["refund", "unbook"]


def test_completing_or_restarting_drops_the_undos():
    def restart_once(job):
        if job.run_id == job.id:
            job.restart(str(id(restarting)))

    def restarting(job):
        return saga(job, restart_once) if job.run_id == job.id else give_up(job)

    assert play(lambda job: saga(job, lambda job: None)).state == "completed"
    assert play(restarting).state == "discarded"
    assert effects() == ["book", "charge"] * 2
    assert not Step.objects.filter(prepared__isnull=False).exists()


def test_a_retry_before_any_undo_has_started_calls_them_off():
    job = play(lambda job: saga(job, lambda job: job.sleep("nap", DAY)))
    for _ in range(2):
        job.cancel()
        by_hand.catch_up()
        assert Job.objects.count() == 3
        assert job.retry()
    assert (go_on(job, DAY).state, effects()) == ("completed", ["book", "charge"])


def test_an_undone_flow_runs_again_only_from_its_start_and_when_its_undos_have_ended():
    job = play(lambda job: saga(job, give_up, failures=1))
    for from_step in (None, "book"):
        with pytest.raises(InvalidJob, match=r"An undo of .* has started"):
            job.retry(from_step=from_step)
    assert Job.objects.retry() == 1  # The undo that failed, and not the flow.
    drain()
    with pytest.raises(InvalidJob, match="at its first entry"):
        job.retry(from_step="charge")
    record("mended")
    assert job.retry(from_step="book")
    assert (go_on(job).state, effects()[-2:]) == ("completed", ["book", "charge"])


@pytest.mark.on("postgresql", "mysql")
@pytest.mark.django_db(transaction=True)
def test_a_retry_from_an_old_snapshot_does_not_run_a_flow_that_is_undone():
    job = play(lambda job: saga(job, lambda job: job.sleep("nap", DAY)))
    job.cancel()
    with suppress(InvalidJob, OperationalError), transaction.atomic():
        connection.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        Step.objects.count()
        by_hand.in_another_thread(drain).join()
        job.retry()
    assert effects()[2:] == ["refund", "unbook"]
    assert by_hand.states(job) == ["discarded"]


def test_an_undo_does_not_expire_while_it_waits_its_turn():
    def body(job):
        job.undo("refund", effect.using(expires=60).prepare("refund"))
        job.undo("unbook", effect.using(delay=100).prepare("unbook"))
        raise Discard

    play(body)
    assert effects() == ["unbook", "refund"]


def test_an_undo_that_would_not_keep_its_order_is_refused():
    assert "no id or after" in play(lambda job: job.undo("a", echo.using(id="a").prepare())).error
