"""Our flows, by the name of a trial's body. The peers' modules spell out those that they share."""

import time
from collections.abc import Callable
from functools import partial

from benchmarks.handlers import NAP_SECONDS, ask_for_event, nothing, timed, trial
from benchmarks.trial import JOB_SECONDS, WARM_UP
from django_moul import Discard, current_job, worker

Flow = Callable[[int], None]

FAN_OUT = 20
EVENTS = 5
SAGA_STAGES = 4
JOURNAL_STEPS = 200
STEPS_BETWEEN_SLEEPS = 20
DEPTH = 4


@worker(name="double")
def double(number: int, seconds: float = 0) -> int:
    if seconds:
        time.sleep(seconds)
    return 2 * number


@worker(name="book")
def book(is_refused: bool) -> None:
    if is_refused:
        raise Discard("refused")


@worker(name="descend")
def descend(depth: int) -> int:
    return 1 + current_job().run("below", descend.prepare(depth - 1)) if depth else 0


def between_steps(middle: Flow) -> Flow:
    def flow(number: int) -> None:
        current_job().step("before", nothing)
        middle(number)
        current_job().step("after", nothing)

    return flow


def step(number: int) -> None:
    current_job().step("between", nothing)


def sleep(number: int) -> None:
    current_job().sleep("nap", NAP_SECONDS)


def event(number: int) -> None:
    if number != WARM_UP:
        current_job().wait_for("wait", ask_for_event(number))


def child(number: int, seconds: float = 0) -> None:
    assert current_job().run("child", double.prepare(number, seconds)) == 2 * number


def fan_out(number: int) -> None:
    children = current_job().run_many("children", map(double.prepare, range(FAN_OUT)))
    assert [each.result for each in children] == [2 * each for each in range(FAN_OUT)]


def event_loop(number: int) -> None:
    for nth in range(1, EVENTS + 1):
        current_job().wait_for(f"wait {nth}", ask_for_event(number, nth))
        current_job().step(f"handle {nth}", nothing)


def saga(number: int) -> None:
    """Each stage is a child. The last is refused in every other flow, which undoes the rest."""
    job = current_job()
    for stage in range(1, SAGA_STAGES + 1):
        booking = book.prepare(is_refused=stage == SAGA_STAGES and number % 2 == 0)
        [booked] = job.run_many(f"book {stage}", [booking], when="finished")
        if booked.state != "completed":
            for earlier in reversed(range(1, stage)):
                job.step(f"undo {earlier}", nothing)
            return
        job.step(f"note {stage}", nothing)


def long_journal(number: int) -> None:
    for nth in range(1, JOURNAL_STEPS + 1):
        current_job().step(f"step {nth}", nothing)
        if nth % STEPS_BETWEEN_SLEEPS == 0:
            current_job().sleep(f"nap {nth}", NAP_SECONDS)


def nested(number: int) -> None:
    assert descend(DEPTH) == DEPTH


FLOWS: dict[str, Flow] = {
    "steps": between_steps(step),
    "sleep": between_steps(sleep),
    "event": between_steps(event),
    "child": between_steps(child),
    "wait": event,
    "slow_child": partial(child, seconds=JOB_SECONDS),
    "fan_out": fan_out,
    "event_loop": event_loop,
    "saga": saga,
    "long_journal": long_journal,
    "nested": nested,
}


def run_flow(number: int) -> None:
    with timed(number):
        FLOWS[trial.body](number)
