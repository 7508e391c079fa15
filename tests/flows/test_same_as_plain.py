"""A flow has the effects and the result of a run that was never interrupted.

Each random program of `programs.py` is run by the oracle of `plain.py`, and then as a real flow
that is suspended, stopped, killed, cancelled or redeployed. Only a step that is cut off may repeat.
"""

import asyncio
import os
import random
import time
from collections import Counter
from contextlib import asynccontextmanager
from decimal import Decimal

import pytest
from asgiref.sync import sync_to_async
from django.db import transaction

from django_moul import Retry, current_job, emit, worker
from django_moul.exceptions import Suspended
from django_moul.models import Job
from django_moul.testing import drain
from tests.flows.plain import PlainFlow, PlainWorld, World
from tests.flows.programs import Declined, Flaky, Generator, Handler
from tests.internals import ExitReport, database, release_jobs_of

# A case is one run of one program, and each program has about ten. Two have every instruction.
PROGRAMS = max(2, int(os.environ.get("ORACLE_CASES", 0)) // 10)
ROOT = "root"
AT_ONCE = {"max_attempts": 1000, "backoff": lambda attempt: 0}

world = None


@worker(**AT_ONCE)
def sync_flow(path: str, turn: int, seen: str) -> Decimal:
    return finish(Attempt(path).run(Blocking(current_job()), turn, seen))


@worker(**AT_ONCE)
async def async_flow(path: str, turn: int, seen: str) -> Decimal:
    return await Attempt(path).run(current_job(), turn, seen)


@worker
def effect(key: str, seen: str, undoes: str | None):
    world.act_as_job(key, seen, undoes, world.now)


def finish(coroutine):
    """Run async code that never really waits."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("A sync handler waited for the event loop.")


class Blocking:
    """A job whose async methods are its sync ones."""

    def __init__(self, job):
        self.job = job

    async def astep(self, name, function):
        return self.job.step(name, lambda: finish(function()))

    def __getattr__(self, name):
        async def call(*arguments, **options):
            return getattr(self.job, name[1:])(*arguments, **options)

        return call if name.startswith("a") else getattr(self.job, name)


class Killed(BaseException):
    pass


class RealWorld(World):
    def __init__(self, plan):
        super().__init__()
        self.plan = plan  # Gives the fault, if any, for a point that is reached for the first time.
        self.now = 0
        self.code = "old"
        self.flows = {}
        self.points = {}  # Whether each is one of the root's, outside `gather`.
        self.attempts = {}  # The latest of each flow.
        self.answers = {}
        self.may_repeat = Counter()
        self.breaches = []  # A handler cannot assert, since its failure would only be retried.
        self.was_held = False

    def prepare(self, flow, path, seen):
        self.flows[path] = flow
        return (async_flow if flow["is_async"] else sync_flow).prepare(path, 0, seen)


class Attempt:
    """Brings the faults to one attempt, and notes which of its steps they cut off."""

    def __init__(self, path):
        self.path = path
        self.job = current_job()
        self.code = world.code
        self.fault = None
        self.error = None
        self.unsettled = []  # Effects that the handler has not gone on from, with where they were.
        self.prepare = world.prepare
        if earlier := world.attempts.get(path):
            earlier.allow_repeats()
        world.attempts[path] = self

    async def run(self, job, turn, seen):
        try:
            handler = Handler(job, self, self.path, turn, seen)
            return await handler.run(world.flows[self.path]["program"])
        except BaseException as error:
            self.error = error
            raise

    @property
    def gives_up_when_told(self):
        return self.fault == "stop and give up"

    # What may repeat

    def act(self, key, seen, has_failed, branch, step):
        self.check_alive()
        done = world.act(key, seen, has_failed, world.now)
        self.unsettled.append((done, has_failed, branch, step))

    def go_on(self, branch, to_step=None):
        """A sibling's next step is not going on, and neither is trying the same step again."""
        self.check_alive()
        self.unsettled = [
            (done, has_failed, where, step)
            for done, has_failed, where, step in self.unsettled
            if step == to_step or (branch and where and branch != where)
        ]

    def allow_repeats(self):
        if isinstance(self.error, Declined) and not self.fault:
            world.breaches.append(f"{self.path} was retried after a stored failure escaped.")
        for done, has_failed, branch, _ in self.unsettled:
            if has_failed:
                is_cut_off = self.fault or isinstance(self.error, Flaky)
            else:
                is_cut_off = self.fault == "kill" or (self.fault and branch)
            world.may_repeat[done] += bool(is_cut_off)

    # Faults

    def check_alive(self):
        if self.fault == "kill":
            raise Killed

    async def reach(self, where, key, branch):
        self.check_alive()
        point = (where, key)
        if self.fault or point in world.points:
            return
        world.points[point] = self.path == ROOT and not branch
        fault = world.plan(point)
        if fault in ("patched", "careless"):
            world.code = fault
            fault = None if where == "suspended" else "kill"
        self.fault = fault
        if fault == "kill":
            await self.call(release_jobs_of, database, "drain", ExitReport(death="it was killed"))
            raise Killed
        if fault == "cancel":
            await self.call(lambda jobs: jobs.cancel(), lambda: Job.objects.filter(pk=self.job.id))
        if fault:
            self.job.interrupted_at = time.monotonic()

    async def call(self, function, first, *others):
        def call():
            function(first(), *others)

        if world.flows[self.path]["is_async"]:
            await sync_to_async(call)()
        else:
            call()

    @asynccontextmanager
    async def waiting(self, key, branch):
        try:
            yield
        except Suspended:
            await self.reach("suspended", key, branch)
            raise

    # The rest of what a handler asks

    def has_acted(self, key):
        return key in world.acted

    def retry(self):
        raise Retry(0)

    def prepare_effect(self, key, seen, undoes=None):
        return effect.prepare(key, seen, undoes)

    def same_every_time(self, key, answer):
        first = world.answers.setdefault(key, repr(answer))
        if repr(answer) != first and answer != "half done":
            world.breaches.append(f"{key} answered {first}, and later {answer!r}.")

    def check_run_id(self, key, run_id):
        self.same_every_time(key, run_id)
        if world.answers.setdefault(run_id, key) != key:
            world.breaches.append(f"{key} is not new.")


class Case:
    def __init__(self, seed, clock):
        generator = Generator(random.Random(seed))
        self.flow = generator.flow_of_every_kind(bool(seed)) if seed < 2 else generator.flow()
        self.events = generator.events()
        self.clock = clock

    def check(self, what, plan, **plain_faults):
        """Run the program both ways, and return the real world."""
        global world
        plain = PlainWorld(self.events, **plain_faults)
        expected = asyncio.run(PlainFlow(plain).live(self.flow, ROOT, "0"))
        world = RealWorld(plan)
        with transaction.atomic():
            ending = self.run({0, *plain.wake_ups})
            transaction.set_rollback(True)

        print(f"{what}: {self.flow}")  # pytest shows this if the test fails.
        assert not world.breaches, what
        assert not plain.effects - world.effects, f"{what}: effects are missing"
        assert not world.effects - plain.effects - world.may_repeat, f"{what}: too many effects"
        assert ending == expected, what
        return world

    def run(self, wake_ups):
        world.flows[ROOT] = self.flow
        job = (async_flow if self.flow["is_async"] else sync_flow).enqueue(ROOT, 0, "0")
        unsent = list(enumerate(self.events))
        for now in sorted(wake_ups):
            while unsent and unsent[0][1][0] <= now:
                number, (at, name) = unsent.pop(0)
                self.move_to(max(at, 0))
                emit(name, number)
            self.move_to(now)
            drain(raise_errors=False)
            job.refresh_from_db()
            if job.waits_for == "code":
                self.mend(job)
        job.refresh_from_db()
        if job.state == "discarded":
            error = job.errors[-1]["exception"].rpartition(".")[2]
            return job.state, None if job.cancelled_at else error
        return job.state, job.result and Decimal(job.result)

    def move_to(self, now):
        self.clock.tick(now - world.now)
        world.now = now

    def mend(self, job):
        """Only a careless deploy may hold a flow, and the refusal names the new step."""
        assert world.code == "careless", job.error
        assert "'step" in job.error and "patched" in job.error
        world.was_held = True
        world.code = "patched"
        assert job.retry()
        drain(raise_errors=False)


@pytest.mark.oracle
@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_flow_does_what_plain_calls_do(db, clock, seed):
    case = Case(seed, clock)
    chance = random.Random(seed)
    points = case.check("no fault", lambda point: None).points

    faults = ["kill", "stop", "stop and give up"]
    for fault in faults:
        case.check(f"{fault} at every point", lambda point, fault=fault: fault)
    case.check("a mix of faults", lambda point: chance.choice([*faults, *[None] * 9]))

    def some(*places):
        found = [point for point, is_root in points.items() if is_root and point[0] in places]
        return chance.sample(found, min(2, len(found)))

    for point in some("inside", "stored", "after", "suspended", "end"):
        case.check(f"cancel at {point}", {point: "cancel"}.get, cancel_at=point)
    for point in some("stored", "suspended"):
        case.check(f"patched deploy at {point}", {point: "patched"}.get, deploy_at=point)
    # What is new after the flow's last wait cannot be told from its future.
    for point in some("suspended"):
        case.check(f"careless deploy at {point}", {point: "careless"}.get, deploy_at=point)
