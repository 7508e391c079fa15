import os
import random
from datetime import timedelta

import pytest
from django.db import transaction

from django_moul import Debounce, InvalidJob, current_job, enqueue_many, worker
from django_moul.models import Job
from django_moul.testing import drain
from tests import by_hand
from tests.events import happened, record
from tests.internals import Chunk, Ending, Masker, database
from tests.jobs.test_decorated import supplies_the_first
from tests.rules.test_fairness import tenancy, tenant
from tests.rules.test_unique import elsewhere, overlapping


@worker(unique=Debounce(5, key="{doc}", at_most=60))
def reindex(doc, text=""):
    record("reindex", doc=doc, text=text)
    return text


@worker(unique=Debounce(timedelta(seconds=2)))
def notify(user, channel="mail"): ...


def texts():
    return [event.text for event in happened("reindex")]


def duplicate(*args):
    """Store a job as a caller does that cannot see or lock the one that is there."""
    with (db := database()).transaction():
        chunk = Chunk(db, [reindex.prepare(*args)], {})
        chunk.store(is_late=True)
    return chunk.first()


def test_a_burst_is_one_run_with_the_latest_arguments(db, clock):
    for edit in range(12):
        job = reindex.enqueue(1, edit)
        clock.tick(2)
        assert drain() == 0
    assert (job.args["text"], Job.objects.count()) == (11, 1)
    clock.tick(2.9)
    assert drain() == 0
    clock.tick(0.1)
    assert drain() == 1
    assert texts() == [11]


def test_a_merge_takes_the_meta_that_says_where_the_new_secrets_are(db):
    @worker(name="sign_in", unique=Debounce(5, key="{user}"))
    @supplies_the_first
    def sign_in(client, password, remember=False, *, user): ...

    sign_in.enqueue(password="hunter1", user="ann")
    job = sign_in.enqueue("hunter2", True, user="ann")
    job.refresh_from_db()
    assert Job.objects.count() == 1
    assert "hunter2" in str(job.args)
    assert "hunter2" not in str(Masker(job.worker, job.args, job.meta).args)


def test_endless_edits_run_at_most_so_long_after_the_first(db, clock):
    for edit in range(31):
        reindex.enqueue(1, edit)
        clock.tick(4)
        drain()
    assert texts() == [14, 29]


def test_without_a_key_all_arguments_are_the_key_and_ten_periods_the_most(db):
    ids = enqueue_many([notify.prepare(1), notify.prepare(1, "mail"), notify.prepare(1, "sms")])
    assert ids[0] == ids[1] != ids[2]
    job = Job.objects.get(pk=ids[0])
    assert job.debounce_until - job.inserted_at == timedelta(seconds=20)
    assert drain(advance=2) == 2


def test_an_edit_after_the_start_gets_a_run_of_its_own(db, clock):
    first = reindex.enqueue(1, "old")
    clock.tick(5)
    by_hand.catch_up()
    by_hand.claim()
    assert reindex.enqueue(1, "new") != first


def test_an_older_duplicate_waits_for_the_newer_which_keeps_the_first_deadline(db, clock):
    first = duplicate(1, 0)
    for edit in range(1, 15):
        clock.tick(4)
        duplicate(1, edit)
        assert drain() == 0
    clock.tick(4)
    assert drain() == 1
    assert texts() == [14]
    assert first.get_result(0) == 14


def test_of_duplicates_that_are_all_due_the_one_with_the_latest_edit_runs(db, clock):
    duplicate(1, "a")
    duplicate(1, "b")
    reindex.enqueue(1, "c")
    clock.tick(100)
    assert drain() == 1
    assert texts() == ["c"]


def started(*args):
    job = reindex.enqueue(*args)
    job.retry()
    (claim,) = by_hand.claim()
    return job, claim


@pytest.mark.parametrize("ends_first", [True, False])
@pytest.mark.parametrize("ending", [Ending.FAILED, Ending.SNOOZED, Ending.DISCARDED])
def test_an_older_job_takes_the_result_of_a_newer_that_has_run(db, ending, ends_first):
    old, claim = started(1, "old")
    if ends_first:
        by_hand.end(claim, ending, delay=60)
    reindex.enqueue(1, "new")
    drain(advance=5)
    by_hand.end(claim, ending, delay=60)
    old.retry()
    drain()
    assert texts() == ["new"]
    assert old.get_result(0) == "new"


def test_a_failed_job_is_retried_while_no_newer_one_of_its_key_has_started(db):
    _, claim = started(1, "old")
    by_hand.end(claim, Ending.FAILED, delay=8)
    reindex.enqueue(2, "other")
    drain(advance=5)
    reindex.enqueue(1, "new")
    drain(advance=5)
    assert texts() == ["other", "old", "new"]


def test_an_older_job_says_why_it_does_not_run_when_the_newer_has_failed(db):
    old = duplicate(1, "old")
    new = duplicate(1, "new")
    new.retry()
    by_hand.end(*by_hand.claim(), Ending.DISCARDED)
    drain(advance=60)
    old.refresh_from_db()
    assert (old.state, texts()) == ("discarded", [])
    assert old.error.startswith("JobSuperseded")
    assert Job.objects.retry() == 2
    drain()
    assert (old.get_result(0), texts()) == ("new", ["new"])


def test_a_flow_that_has_begun_to_wait_goes_on_to_its_end(db):
    @worker(unique=Debounce(5, key="{doc}"))
    def publish(doc, text):
        current_job().sleep("embargo", 60)
        record("reindex", text=text)

    for text in "ab":
        publish.enqueue(1, text)
        drain(advance=10)
    drain(advance=60)
    assert texts() == ["a", "b"]


@overlapping
def test_a_newer_job_does_not_slip_past_an_older_that_is_locked(transactional_db):
    old, claim = started(1, "old")
    by_hand.end(claim, Ending.DISCARDED)
    reindex.enqueue(1, "new").retry()
    with transaction.atomic():
        old.retry()
        assert elsewhere(by_hand.claim) == []
    drain(advance=1)
    assert texts()[-1] == "new"


@pytest.mark.oracle
@pytest.mark.parametrize("seed", range(int(os.environ.get("ORACLE_CASES", 8))))
def test_whatever_happens_an_older_edit_never_starts_after_a_newer(db, clock, seed):
    chance = random.Random(seed)
    running = []
    edits = []
    for edit in range(60):
        job = chance.choice([None, *Job.objects.order_by("sequence")])
        move = chance.choice(
            ["enqueue", "duplicate", "end", "end", "retry", "retry", "cancel", "prune"]
        )
        if move in ("enqueue", "duplicate"):
            (duplicate if move == "duplicate" else reindex.enqueue)(1, edit)
        elif move == "end" and running:
            ending = chance.choice(["COMPLETED", "FAILED", "DISCARDED", "SNOOZED", "INTERRUPTED"])
            by_hand.end(running.pop(chance.randrange(len(running))), Ending[ending], delay=10)
        elif move == "prune":
            by_hand.prune_all()
        elif job and move in ("retry", "cancel"):
            getattr(job, move)()
        clock.tick(chance.choice([0.5, 3, 6]))
        by_hand.catch_up()
        claims = by_hand.claim(chance.randint(1, 3))
        running += claims
        edits += [Job.objects.get(pk=claim.id).args["text"] for claim in claims]
    assert edits and edits == sorted(edits)

    for claim in running:
        by_hand.end(claim)
    drain(advance=100)
    assert not Job.objects.exclude(state__in=["completed", "discarded"])


def test_tenants_do_not_share_a_key(db, settings):
    settings.MOUL = {"MIDDLEWARE": [f"{tenancy.__module__}.tenancy"]}
    for name in "aba":
        with tenant(name):
            reindex.enqueue(1, name)
    assert drain(advance=5) == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Debounce(0), "period must be more than zero"),
        (lambda: Debounce("5s"), "period must be seconds"),
        (lambda: Debounce(5, at_most=1), "at_most must be as long"),
        (lambda: Debounce(5, key="doc"), "key must name an argument in braces"),
        (lambda: worker(unique=Debounce(5, key="{dok}"))(lambda doc: 0), "no parameter for"),
        (lambda: worker(unique=5)(lambda: 0), "True, False or a Debounce"),
        (lambda: reindex.using(delay=1), "debounced, so it takes no delay"),
    ],
)
def test_bad_options_are_refused(make, message):
    with pytest.raises(InvalidJob, match=message):
        make()
