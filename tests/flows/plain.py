"""The oracle for flows: a program run once from top to bottom, with nothing stored or replayed.

A step is a call, a child is a call, and a wait moves the flow's own clock on. Children that run
side by side share nothing but events, which are known beforehand, so each can run to its end.
"""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager
from types import SimpleNamespace

from django_moul import ChildFailed, Discard
from tests.flows.programs import Declined, Flaky, Handler


class World:
    """What has been done, which is all that a flow and its oracle must agree on."""

    def __init__(self):
        self.effects = Counter()  # Of (what, the answers that led to it, whether it failed, when).
        self.acted = set()
        self.undone = Counter()  # How many undos have run, by flow.

    def act(self, key, seen, has_failed, now):
        effect = (key, seen, has_failed, now)
        self.effects[effect] += 1
        self.acted.add(key)
        return effect

    def act_as_job(self, key, seen, undoes, now):
        if undoes:
            self.undone[undoes] += 1
            key = f"{key} as number {self.undone[undoes]}"
        self.act(key, seen, False, now)


class PlainWorld(World):
    def __init__(self, events, deploy_at=None, cancel_at=None):
        super().__init__()
        self.events = events
        self.deploy_at = deploy_at
        self.cancel_at = cancel_at
        self.code = "old"
        self.is_cancelled = False
        self.wake_ups = set()


class Restart(BaseException):
    pass


class Cancelled(BaseException):
    pass


class PlainFlow:
    """It stands for both the job and the attempt."""

    run_id = None
    gives_up_when_told = False

    def __init__(self, world, now=0):
        self.world = world
        self.now = now
        self.taken = set()
        self.undos = []
        self.one_child_at_a_time = asyncio.Lock()

    async def live(self, flow, path, seen):
        """Return the job's state, and its result or the name of its error."""
        arguments = (path, 0, seen)
        while True:
            try:
                result = await Handler(self, self, *arguments).run(flow["program"])
                self.check_not_cancelled()
                return "completed", result
            except Restart as restart:
                arguments = restart.args
                self.undos.clear()
            except (Declined, Discard, Cancelled) as error:
                for undo in reversed(self.undos):
                    self.world.act_as_job(*undo, self.now)
                return "discarded", None if self.world.is_cancelled else type(error).__name__

    def check_not_cancelled(self):
        if self.world.is_cancelled:
            raise Cancelled

    def wait_until(self, moment):
        self.now = max(self.now, moment)
        self.world.wake_ups.add(self.now)

    # As a job

    async def astep(self, name, function):
        self.check_not_cancelled()
        try:
            return await function()
        except Flaky:
            return await self.astep(name, function)

    async def asleep(self, name, seconds):
        self.check_not_cancelled()
        self.wait_until(self.now + seconds)

    async def await_for(self, name, names, timeout):
        self.check_not_cancelled()
        for number, (at, event) in enumerate(self.world.events):
            if event in names and number not in self.taken and at < self.now + timeout:
                self.taken.add(number)
                self.wait_until(at)
                return SimpleNamespace(name=event, value=number)
        self.wait_until(self.now + timeout)
        return None

    async def arun_many(self, name, jobs, when):
        self.check_not_cancelled()
        start = self.now
        entries = []
        for job in jobs:
            child = PlainFlow(self.world, start)
            state, result = await child.live(*job)
            entries.append(
                SimpleNamespace(state=state, result=result if state == "completed" else None)
            )
            self.wait_until(child.now)
        return entries

    async def arun(self, name, job, when):
        async with self.one_child_at_a_time:
            (child,) = await self.arun_many(name, [job], when)
        if child.state != "completed":
            raise ChildFailed.__new__(ChildFailed)
        return child.result

    async def aenqueue(self, name, job):
        self.check_not_cancelled()
        self.world.act_as_job(*job, self.now)

    async def aundo(self, name, job):
        self.undos.append(job)

    def patched(self, name):
        return True

    def restart(self, *arguments):
        self.check_not_cancelled()
        raise Restart(*arguments)

    # As an attempt

    @property
    def code(self):
        return self.world.code

    async def reach(self, where, key, branch):
        if (where, key) == self.world.deploy_at:
            self.world.code = "patched"
        if (where, key) == self.world.cancel_at:
            self.world.is_cancelled = True

    @asynccontextmanager
    async def waiting(self, key, branch):
        await self.reach("suspended", key, branch)
        yield

    def act(self, key, seen, has_failed, branch, step):
        self.world.act(key, seen, has_failed, self.now)

    def has_acted(self, key):
        return key in self.world.acted

    def prepare(self, flow, path, seen):
        return flow, path, seen

    def prepare_effect(self, key, seen, undoes=None):
        return key, seen, undoes

    def _ignore(self, *arguments):
        """Nothing is replayed here, so there is nothing to check. A retry is the caller's loop."""

    go_on = same_every_time = check_run_id = retry = _ignore
