"""Random flows meet random events, waits of time, cancels and retries, beside a simple model.

A program is a list of instructions, and its result is what each of them answered. The model keeps
every flow in memory, with its place in its program, and so never replays anything.

FLOW_SEEDS=500 tries more of them.
"""

import os
import random
from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta

import pytest

from django_moul import current_job, emit, worker
from django_moul.models import Job
from django_moul.testing import drain

NAMES = "abc"
MINUTE = timedelta(minutes=1)

steps_taken = Counter()


@worker(max_attempts=1)
def interpret(path: str, program: list):
    job = current_job()
    answers = []
    for place, (kind, *operands) in enumerate(program):
        name = f"{path}.{place}"
        if kind == "step":
            answers.append(job.step(name, steps_taken.update, [name]))
        elif kind == "sleep":
            answers.append(job.sleep(name, operands[0] * MINUTE))
        elif kind == "wait":
            names, minutes = operands
            event = job.wait_for(name, list(names), minutes and minutes * MINUTE)
            answers.append(event and event.value)
        else:
            when, programs = operands
            jobs = (interpret.prepare(f"{name}/{n}", each) for n, each in enumerate(programs))
            answers.append([child.result for child in job.run_many(name, jobs, when)])
    return answers


def random_program(chance, depth):
    def instruction(kind):
        if kind == "sleep":
            return [kind, chance.randint(1, 9)]
        if kind == "wait":
            return [kind, "".join(chance.sample(NAMES, 2)), chance.choice([None, 2, 5])]
        if kind == "children":
            programs = [random_program(chance, depth - 1) for _ in range(chance.randint(0, 2))]
            return [kind, chance.choice(["completed", "finished"]), programs]
        return [kind]

    kinds = ["step", "sleep", "wait", "wait", *["children"] * depth]
    return [instruction(kind) for kind in chance.choices(kinds, k=chance.randint(1, 4))]


@dataclass
class Flow:
    path: str
    program: list
    answers: list = field(default_factory=list)
    taken: set = field(default_factory=set)
    deadline: float | None = None  # This and `children` belong to the present instruction.
    children: list | None = None
    cancelled_by: int | None = None  # Which cancel it was.

    @property
    def is_completed(self):
        return len(self.answers) == len(self.program)

    def family(self):
        yield self
        for child in self.children or []:
            yield from child.family()


class Model:
    def __init__(self):
        self.now = 0
        self.flows = {}
        self.events = []  # Names and times. An event's value is its place here.
        self.cancels = 0

    def start(self, path, program):
        self.flows[path] = Flow(path, program)
        return self.flows[path]

    def run(self):
        while any(self.go_on(flow) for flow in list(self.flows.values())):
            pass

    def go_on(self, flow):
        """Carry out the flow's next instruction if it can be, and say whether anything changed."""
        if flow.is_completed or flow.cancelled_by:
            return False
        kind, *operands = flow.program[len(flow.answers)]
        if kind == "children":
            return self.run_children(flow, *operands)
        if kind == "step":
            return self.answer(flow, None)
        if flow.deadline is None:
            flow.deadline = self.now + (operands[-1] or float("inf"))
        for number, (name, at) in enumerate(self.events if kind == "wait" else []):
            if name in operands[0] and number not in flow.taken and at <= flow.deadline:
                flow.taken.add(number)
                return self.answer(flow, number)
        return flow.deadline <= self.now and self.answer(flow, None)

    def run_children(self, flow, when, programs):
        if flow.children is None:
            name = f"{flow.path}.{len(flow.answers)}"
            flow.children = [self.start(f"{name}/{n}", each) for n, each in enumerate(programs)]
            return True
        for child in flow.children:
            if not (child.is_completed or (child.cancelled_by and when == "finished")):
                return False
        return self.answer(flow, [c.answers if c.is_completed else None for c in flow.children])

    def answer(self, flow, value):
        flow.answers.append(value)
        flow.deadline = flow.children = None
        return True

    def cancel(self, flow):
        if not flow.cancelled_by:
            self.cancels += 1
            for each in flow.family():
                if not (each.is_completed or each.cancelled_by):
                    each.cancelled_by = self.cancels

    def retry(self, flow):
        cancel = flow.cancelled_by
        if cancel:
            for each in flow.family():
                if each.cancelled_by == cancel:
                    each.cancelled_by = None
        elif flow.program[len(flow.answers)][0] == "sleep":
            flow.deadline = self.now

    def expected(self):
        return {
            path: ("completed", flow.answers)
            if flow.is_completed
            else ("discarded" if flow.cancelled_by else "unfinished", None)
            for path, flow in self.flows.items()
        }


def stored():
    jobs = list(Job.objects.all())
    found = {
        job.args["path"]: (
            "unfinished" if job.state in ("scheduled", "waiting") else job.state,
            job.result,
        )
        for job in jobs
    }
    assert len(found) == len(jobs), "A child was enqueued twice."
    return found


@pytest.mark.parametrize("seed", range(int(os.environ.get("FLOW_SEEDS", 6))))
def test_flows_agree_with_the_model(db, clock, seed):
    chance = random.Random(seed)
    model = Model()
    steps_taken.clear()
    moves = ["start", "emit", "tick", "cancel", "retry"]
    for number, move in enumerate(chance.choices(moves, [3, 4, 5, 2, 3], k=40)):
        unfinished = [flow for flow in model.flows.values() if not flow.is_completed]
        if move == "start":
            flow = model.start(str(number), random_program(chance, 2))
            interpret.enqueue(flow.path, flow.program)
        elif move in ("emit", "tick"):
            # Several things may happen before a node next looks.
            for _ in range(chance.randint(1, 3)):
                if move == "emit":
                    name = chance.choice(NAMES)
                    emit(name, len(model.events))
                    model.events.append((name, model.now))
                minutes = chance.randint(0, 2)
                clock.tick(minutes * MINUTE)
                model.now += minutes
        elif unfinished:
            flow = chance.choice(unfinished)
            clock.tick(MINUTE)  # A retry tells one cancel from another by their times.
            model.now += 1
            getattr(Job.objects.get(args__path=flow.path), move)()
            getattr(model, move)(flow)
        drain()
        model.run()
        assert stored() == model.expected()
    assert set(steps_taken.values()) <= {1}
