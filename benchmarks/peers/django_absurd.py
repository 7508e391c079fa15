"""django-absurd, tuned: it has many slots, not one, and polls every 10 ms, not every 250.

Its flows cannot wait for a child.
"""

from django.db import transaction
from django.tasks import task
from django_absurd import emit_event, get_absurd_context

from benchmarks.handlers import NAP_SECONDS, ask_for_event, event_name, nothing, timed, trial

flags = [f"--concurrency={trial.concurrency}", "--poll-interval=0.01"]
COMMANDS = [["django", "absurd_worker", *flags]]


@task
def flow(number: int) -> None:
    context = get_absurd_context()
    with timed(number):
        context.step("before", nothing)
        if trial.body == "sleep":
            context.sleep_for("nap", NAP_SECONDS)
        elif trial.body == "event":
            context.await_event(ask_for_event(number))
        else:
            context.step("between", nothing)
        context.step("after", nothing)


@transaction.atomic
def enqueue(numbers: range) -> None:
    for number in numbers:
        flow.enqueue(number)


def wake(number: int, nth: int) -> None:
    emit_event(event_name(number, nth))
