"""The life cycle, against a model that is simple enough to read."""

import json
import time
from collections import Counter
from dataclasses import dataclass
from itertools import count

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run

from django_moul import Debounce, unschedule, worker
from django_moul.models import Job, Schedule
from tests import by_hand
from tests.internals import Ending, ExitReport, database, release_jobs_of, tick

BACKOFF = 5
PERIOD = 3
AT_MOST = 7
FAIR_KEYS = st.sampled_from([None, None, "x", "y"])
NODES = st.sampled_from("ab")
PLACES = st.integers(0, 99)
ENDINGS = ["COMPLETED", "FAILED", "DISCARDED", "SNOOZED", "INTERRUPTED", "UNSTARTED"]


@worker(backoff=lambda attempt: BACKOFF)
def modelled(): ...


@worker(backoff=lambda attempt: BACKOFF, unique=Debounce(PERIOD, key="{doc}", at_most=AT_MOST))
def debounced(doc, edit): ...


@dataclass
class ExpectedSchedule:
    every: int
    next_tick: float | None
    last_job: "Expected | None" = None


@dataclass
class Expected:
    id: str
    state: str
    priority: int
    due: int
    number: int
    max_attempts: int
    attempt: int = 0
    claim: object = None
    node: str | None = None
    cancelled: bool = False
    crashed_last: bool = False
    has_started: bool = False
    fair: str | None = None
    edit: int | None = None
    deadline: int = 0

    def end(self, ending, now):
        self.claim = self.node = None
        if ending == "UNSTARTED" and self.attempt == 1 and not self.cancelled:
            self.has_started = False
        is_fatal = {
            "DISCARDED": True,
            "FAILED": self.attempt >= self.max_attempts,
            "CRASHED": self.attempt >= self.max_attempts,
            "INTERRUPTED": self.max_attempts == 1,
        }
        if self.cancelled or is_fatal.get(ending):
            self.state, self.crashed_last = "discarded", ending == "CRASHED" and not self.cancelled
        elif ending == "COMPLETED":
            self.state = "completed"
        elif ending == "CRASHED" and not self.crashed_last:
            self.state, self.crashed_last = "available", True
        elif ending in ("FAILED", "CRASHED"):
            self.state, self.due, self.crashed_last = "retryable", now + BACKOFF, ending != "FAILED"
        elif ending == "SNOOZED":
            self.state, self.due, self.attempt = "scheduled", now + BACKOFF, self.attempt - 1
        else:
            self.state, self.attempt = "available", self.attempt - 1


def next_multiple(seconds):
    return (time.time() // seconds + 1) * seconds


class LifeCycle(RuleBasedStateMachine):
    def __init__(self, clock):
        super().__init__()
        self.clock, self.now, self.numbers = clock, 0, count()
        self.jobs, self.claims = {}, []
        self.debouncing = {}  # The jobs that later edits join, by document.
        self.keys = {}
        self.schedule = None

    def teardown(self):
        Job.objects.update(state="completed")
        Job.objects.all().delete()
        Schedule.objects.all().delete()

    def pick(self, place):
        expected = list(self.jobs.values())[place % len(self.jobs)]
        return expected, Job.objects.get(pk=expected.id)

    @rule(
        priority=st.integers(0, 1),
        delay=st.sampled_from([0, 0, 3]),
        attempts=st.integers(1, 3),
        fair=FAIR_KEYS,
    )
    def enqueue(self, priority, delay, attempts, fair):
        options = {"priority": priority, "delay": delay, "max_attempts": attempts, "fair": fair}
        job = modelled.using(**options).enqueue()
        state, due = "scheduled" if delay else "available", self.now + delay
        self.jobs[job.id] = Expected(job.id, state, priority, due, next(self.numbers), attempts)
        self.jobs[job.id].fair = fair

    @rule(doc=st.integers(0, 1))
    def edit(self, doc):
        number = next(self.numbers)
        job = self.debouncing.get(doc)
        # Each job has a key of its own, since the model has no superseding. test_debounce.py does.
        if not job:
            self.keys[doc] = number
        stored = debounced.enqueue(self.keys[doc], number)
        if not job:
            job = Expected(stored.id, "scheduled", 0, 0, number, 20, deadline=self.now + AT_MOST)
            self.jobs[job.id] = self.debouncing[doc] = job
        assert stored.id == job.id
        job.number = job.edit = number
        job.due = min(self.now + PERIOD, job.deadline)
        if job.due > self.now:
            job.state = "scheduled"

    def stop_debouncing(self, job):
        self.debouncing = {doc: each for doc, each in self.debouncing.items() if each is not job}

    @rule(every=st.sampled_from([2, 5]), enabled=st.sampled_from([True, True, False]))
    def store_schedule(self, every, enabled):
        modelled.schedule("modelled", every=every, enabled=enabled)
        last_job = self.schedule and self.schedule.last_job
        self.schedule = ExpectedSchedule(every, next_multiple(every) if enabled else None, last_job)

    @precondition(lambda self: self.schedule)
    @rule()
    def remove_schedule(self):
        assert unschedule("modelled")
        self.schedule = None

    def follow_schedule(self):
        tick()
        schedule = self.schedule
        if schedule and schedule.next_tick and schedule.next_tick <= time.time():
            schedule.next_tick = next_multiple(schedule.every)
            last = schedule.last_job
            if not last or last.has_started or last.state == "discarded":
                job_id = Job.objects.exclude(pk__in=self.jobs).get().id
                job = Expected(job_id, "available", 0, self.now, next(self.numbers), 20)
                self.jobs[job_id] = schedule.last_job = job

    @rule(seconds=st.integers(0, 6))
    def pass_time(self, seconds):
        self.clock.tick(seconds)
        self.now += seconds
        by_hand.catch_up()
        self.follow_schedule()
        for job in self.jobs.values():
            if job.state in ("scheduled", "retryable") and job.due <= self.now:
                job.state = "available"

    @precondition(lambda self: self.jobs)
    @rule(node=NODES, most=st.integers(1, 3))
    def claim(self, node, most):
        available = [job for job in self.jobs.values() if job.state == "available"]
        available.sort(key=lambda job: (job.priority, job.due, job.number))
        claims = by_hand.claim(most, node=node)
        assert len(claims) == min(most, len(available))
        for claim in claims:
            # It is the first of its key at the most urgent priority, and no rival key holds fewer.
            job = self.jobs[claim.id]
            rivals = [each for each in available if each.priority == available[0].priority]
            held = Counter(each.fair for each in self.jobs.values() if each.state == "executing")
            assert job is next(each for each in rivals if each.fair == job.fair)
            assert held[job.fair] == min(held[each.fair] for each in rivals)
            assert json.loads(claim.args).get("edit") == job.edit
            available.remove(job)
            self.stop_debouncing(job)
            job.has_started = True
            job.state, job.claim, job.node, job.attempt = "executing", claim, node, job.attempt + 1
        self.claims += claims

    @precondition(lambda self: self.claims)
    @rule(place=st.integers(0, 3), ending=st.sampled_from(ENDINGS))
    def record_outcomes(self, place, ending):
        """Recent claims are settled again and again, and only the owner's first word counts."""
        claim = self.claims[-1 - place % len(self.claims)]
        by_hand.end(claim, Ending[ending], BACKOFF)
        if self.jobs[claim.id].claim is claim:
            self.jobs[claim.id].end(ending, self.now)

    @precondition(lambda self: self.claims)
    @rule(node=NODES)
    def rescue(self, node):
        release_jobs_of(database(), node, ExitReport(death="the test says so"))
        for job in self.jobs.values():
            if job.node == node:
                job.end("CRASHED", self.now)

    @precondition(lambda self: self.jobs)
    @rule(place=PLACES)
    def retry(self, place):
        job, stored = self.pick(place)
        applies = job.state in ("discarded", "scheduled", "retryable")
        assert stored.retry() == applies
        if job.state == "discarded":
            job.attempt, job.cancelled = 0, False
        if applies:
            job.state, job.due = "available", self.now

    @precondition(lambda self: self.jobs)
    @rule(place=PLACES)
    def cancel(self, place):
        job, stored = self.pick(place)
        applies = job.state not in ("completed", "discarded")
        assert stored.cancel() == applies
        job.cancelled |= applies
        self.stop_debouncing(job)
        if applies and job.state != "executing":
            job.state, job.crashed_last = "discarded", False

    @invariant()
    def agrees(self):
        stored = Job.objects.values_list("id", "state", "attempt", "cancelled_at")
        assert {i: (state, attempt, bool(at)) for i, state, attempt, at in stored} == {
            job.id: (job.state, job.attempt, job.cancelled) for job in self.jobs.values()
        }


def test_the_life_cycle_agrees_with_the_model(db, clock, own_schedules):
    run(lambda: LifeCycle(clock), settings=settings(max_examples=25, stateful_step_count=50))
