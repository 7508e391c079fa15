"""Random programs for flows, and the handler that carries them out.

A program is a list of instructions. The handler is written once, in async code, against a `job`
that is either a real one or the plain stand-in of `plain.py`. Each effect names the step, the time
and every answer that led to it, so two runs with the same effects did the same things in the same
order for the same reasons.
"""

import asyncio
import hashlib
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import count
from typing import Any
from uuid import UUID

from django_moul import ChildFailed, Discard

EVENT_NAMES = "abc"
# How often each instruction is chosen. `Handler` has a method for each.
KINDS = {
    "step": 3,
    "flaky": 1,
    "again": 1,
    "retry": 1,
    "gather": 4,
    "catch": 3,
    "finally": 1,
    "loop": 2,
    "changed": 4,
    "dropped": 1,
    "sleep": 3,
    "event": 3,
    "run": 1,
    "run_many": 1,
    "enqueue": 1,
    "undo": 3,
}
VALUES = [
    None,
    "9.90",
    Decimal("9.90"),
    {"due": [datetime(2030, 1, 1, tzinfo=UTC), timedelta(days=1)], "id": UUID(int=7)},
]


class Declined(Exception):
    """Programs catch this. It cannot be made again from its `args`."""

    def __init__(self, *, code):
        super().__init__(f"declined: {code}")
        self.code = code


class Flaky(Exception):
    """No program catches this, and a step raises it only once."""


class Generator:
    def __init__(self, chance):
        self.chance = chance
        self.numbers = count()

    def flow_of_every_kind(self, is_async):
        """One of each instruction, so that even a short test meets them all."""
        kinds = KINDS if is_async else without(KINDS, "gather")
        program = [self.instruction(kind, kinds, 0) for kind in [*kinds, "undo"]]
        self.chance.shuffle(program)
        program[:0] = [self.instruction(kind, kinds, 0) for kind in ("undo", "event", "restart")]
        program.append(self.instruction("raise again", kinds, 0))
        return {"is_async": is_async, "program": program}

    def flow(self, depth=2, may_die=True):
        is_async = self.chance.random() < 0.5
        kinds = KINDS if is_async else without(KINDS, "gather")
        program = self.block(kinds, depth, most=2 + 2 * depth)
        if self.chance.random() < 0.3:
            program.insert(self.chance.randint(1, len(program)), ["restart", "restart"])
        if may_die and self.chance.random() < 0.5:
            last = self.chance.choice(["discard", "raise again"])
            program.append(self.instruction(last, kinds, depth))
        return {"is_async": is_async, "program": program}

    def block(self, kinds, depth, most=2):
        if depth == 0:
            nested = ("catch", "finally", "loop", "changed", "run", "run_many", "gather")
            kinds = without(kinds, *nested)
        length = self.chance.randint((most + 1) // 2, most)
        chosen = self.chance.choices(list(kinds), list(kinds.values()), k=length)
        return [self.instruction(kind, kinds, depth - 1) for kind in chosen]

    def instruction(self, kind, kinds, depth):
        return [kind, f"{kind}{next(self.numbers)}", *self.operands(kind, kinds, max(depth, 0))]

    def operands(self, kind, kinds, depth):
        chance = self.chance

        def one(kind):
            return self.instruction(kind, kinds, 0)

        def maybe(block):
            return chance.choice([[], block])

        def child(when):
            return self.flow(depth, may_die=when == "finished")

        when = chance.choice(["completed", "finished"])
        match kind:
            case "step":
                return [chance.randrange(len(VALUES))]
            case "sleep":
                return [chance.choice([-1, 1, 2, 3])]
            case "event":
                return [chance.sample(EVENT_NAMES, 2), chance.choice([1, 4, 20])]
            case "catch":
                return [
                    [*maybe(self.block(kinds, depth)), one("decline")],
                    self.block(kinds, depth),
                ]
            case "raise again":
                return [[one("decline")], [one("step"), *maybe([one("sleep")])]]
            case "finally":
                # A step in `finally` goes on from any failure, so that none could be retried.
                body = self.block(without(kinds, "flaky", "retry", "gather"), depth)
                return [[*body, *maybe([one("decline")])], [one("step")]]
            case "loop":
                return [chance.randint(2, 3), self.block(kinds, depth)]
            case "changed":
                return [
                    maybe(self.block(kinds, depth)),
                    [one("step"), *self.block(kinds, depth, 1)],
                ]
            case "run":
                return [when, child(when)]
            case "run_many":
                return [when, [child(when) for _ in range(chance.randint(0, 2))]]
            case "gather" if chance.random() < 0.2:
                return [[[one("run")], [one("run")]]]
            case "gather":
                steps = {"step": 4, "flaky": 2, "catch": 1}
                return [[self.block(steps, 1) for _ in range(chance.randint(2, 3))]]
        return []

    def events(self):
        """Each has a second of its own in the minute, so that none ties with a deadline."""
        minutes = [self.chance.randint(-2, 12) for _ in range(8)]
        return sorted(
            (60 * minute + second, self.chance.choice(EVENT_NAMES))
            for second, minute in enumerate(minutes, 1)
        )


def without(kinds, *unwanted):
    return {kind: weight for kind, weight in kinds.items() if kind not in unwanted}


@dataclass
class Handler:
    """One run of a program. `attempt` is its way to the world, and says which code is deployed."""

    job: Any
    attempt: Any
    path: str
    turn: int  # How many times it has restarted.
    seen: str  # A digest of every answer so far.
    loops: str = ""
    branch: tuple = ()  # Its place under `gather`.
    answered: list = field(default_factory=list)  # The names of steps, as they answer.

    def key(self, name):
        return f"{self.path} {self.turn} {name}"

    def see(self, name, answer):
        self.attempt.same_every_time(self.key(name), answer)
        self.seen = hashlib.sha256(f"{self.seen} {answer!r}".encode()).hexdigest()[:8]

    async def run(self, program):
        self.attempt.check_run_id(self.key("run_id"), self.job.run_id)
        await self.block(program)
        await self.attempt.reach("end", self.key("end"), self.branch)
        return Decimal(int(self.seen, 16))

    async def block(self, instructions):
        for kind, name, *operands in instructions:
            await getattr(self, f"do_{kind.replace(' ', '_')}")(name + self.loops, *operands)

    # Steps

    async def step(self, name, outcome, label="", may_deploy=True):
        """`outcome` gives the step's value, or the exception for it to raise."""
        key = self.key(name + label)

        async def function():
            self.attempt.go_on(self.branch, self.key(name))
            await self.attempt.reach("before", key, self.branch)
            if self.attempt.gives_up_when_told and self.job.cancelled:
                return "half done"
            if self.branch:
                for _ in range(hashlib.sha256(key.encode()).digest()[0] % 4):
                    await asyncio.sleep(0)
            result = outcome()
            has_failed = isinstance(result, Exception)
            self.attempt.act(key, self.seen, has_failed, self.branch, self.key(name))
            await self.attempt.reach("inside", key, self.branch)
            if has_failed:
                raise result
            return result

        value = await self.job.astep(name, function)
        self.answered.append(name)
        self.attempt.go_on(self.branch)
        await self.attempt.reach("stored" if may_deploy else "after", key, self.branch)
        return value

    async def do_step(self, name, value):
        self.see(name, await self.step(name, lambda: VALUES[value]))

    async def do_decline(self, name):
        await self.step(name, lambda: Declined(code=name))

    async def do_flaky(self, name):
        await self.step(name, lambda: None if self.attempt.has_acted(self.key(name)) else Flaky())

    async def do_again(self, name):
        try:
            await self.step(name, lambda: Declined(code=name), label=" first")
        except Declined as error:
            self.see(f"{name} first", error.code)
            self.see(name, await self.step(name, lambda: "second"))

    async def do_retry(self, name):
        def outcome():
            is_reported = self.attempt.has_acted(self.key(f"{name} report"))
            return None if is_reported else Declined(code=name)

        while True:
            try:
                return await self.step(name, outcome)
            except Declined:
                await self.step(f"{name} report", lambda: None, may_deploy=False)
                self.attempt.retry()

    async def do_gather(self, name, blocks):
        answered = []
        branches = [
            replace(self, branch=(name, number), answered=answered) for number in range(len(blocks))
        ]
        await asyncio.gather(*map(Handler.block, branches, blocks))
        firsts = [block[0][1] + self.loops for block in blocks]
        order = [step for step in answered if step in firsts]
        self.attempt.same_every_time(self.key(f"{name} order"), order)
        self.see(name, [branch.seen for branch in branches])

    # Control

    async def do_catch(self, name, body, handler):
        try:
            await self.block(body)
        except Declined as error:
            self.see(name, (error.args, error.code))
            await self.block(handler)

    async def do_raise_again(self, name, body, handler):
        try:
            await self.block(body)
        except Declined:
            await self.block(handler)
            raise

    async def do_finally(self, name, body, clean_up):
        try:
            try:
                await self.block(body)
            finally:
                await self.block(clean_up)
        except Declined as error:
            self.see(name, error.code)

    async def do_loop(self, name, times, body):
        outer = self.loops
        for number in range(times):
            self.loops = f"{outer}.{number}"
            await self.block(body)
        self.loops = outer

    async def do_discard(self, name):
        raise Discard(name)

    # Changes of code

    async def do_changed(self, name, old, new):
        if self.attempt.code == "patched":
            is_new = self.job.patched(name.removesuffix(self.loops))
        else:
            is_new = self.attempt.code == "careless"
        await self.block(new if is_new else old)

    async def do_dropped(self, name):
        if self.attempt.code == "old":
            await self.step(name, lambda: None, may_deploy=False)

    # Waits and other jobs

    async def call(self, name, method, *arguments, **options):
        key = self.key(name)
        await self.attempt.reach("before", key, self.branch)
        async with self.attempt.waiting(key, self.branch):
            answer = await method(name, *arguments, **options)
        self.attempt.go_on(self.branch)
        await self.attempt.reach("after", key, self.branch)
        return answer

    async def do_sleep(self, name, minutes):
        self.see(name, await self.call(name, self.job.asleep, 60 * minutes))

    async def do_event(self, name, names, minutes):
        event = await self.call(name, self.job.await_for, names, 60 * minutes)
        self.see(name, event and (event.name, event.value))

    def child(self, name, flow):
        return self.attempt.prepare(flow, self.key(name), self.seen)

    async def do_run(self, name, when, flow):
        async def run(name):
            try:
                return await self.job.arun(name, self.child(name, flow), when=when)
            except ChildFailed:
                return "failed"

        self.see(name, await self.call(name, run))

    async def do_run_many(self, name, when, flows):
        jobs = (self.child(f"{name}/{number}", flow) for number, flow in enumerate(flows))
        children = await self.call(name, self.job.arun_many, jobs, when=when)
        self.see(name, [(child.state, child.result) for child in children])

    async def do_enqueue(self, name):
        prepared = self.attempt.prepare_effect(self.key(name), self.seen)
        job_id = await self.call(name, self.job.aenqueue, prepared)
        self.attempt.same_every_time(self.key(name), job_id)

    async def do_undo(self, name):
        prepared = self.attempt.prepare_effect(self.key(name), self.seen, undoes=self.path)
        await self.call(name, self.job.aundo, prepared)

    async def do_restart(self, name):
        if self.turn < 2:
            async with self.attempt.waiting(self.key(name), self.branch):
                self.job.restart(self.path, self.turn + 1, self.seen)
