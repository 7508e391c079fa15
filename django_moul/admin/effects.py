"""What retrying, cancelling or deleting some jobs would do to others, so that a page can say so."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from django.db.models import QuerySet

from django_moul.core.transitions import FINISHED
from django_moul.db import chunks
from django_moul.models import Dependency, Job, Step
from django_moul.operate.actions import Verb
from django_moul.rules.after import SUPERSEDED

MAX_NAMED = 10

_TO_CHILDREN = {
    "retry": "Cancelled children that will be retried too",
    "cancel": "Children that will be cancelled too, with theirs, unless others share them",
    "delete": "Unfinished children that will go on without a parent",
}


class Effect(NamedTuple):
    text: str
    total: int
    examples: list[Job]


def foresee(verb: Verb, ids: list[str]) -> list[Effect]:
    acted_on = set(ids)
    reached = defaultdict[str, set[str]](set)
    for chunk in chunks(ids):
        for text, job_id in (*_on_children(verb, chunk), *_on_dependants(verb, chunk)):
            if job_id not in acted_on:
                reached[text].add(job_id)
        if verb == "cancel":
            reached["Flows whose undos will run"].update(_with_undos(chunk))
    return _named(reached)


def of_rerun(job: Job, forgotten: QuerySet[Step]) -> list[Effect]:
    links = job.dependencies.filter(step__in=forgotten.filter(kind="children").values("name"))
    children = Job.objects.filter(pk__in=links.values("upstream_id")).exclude(state__in=FINISHED)
    return _named({_TO_CHILDREN["cancel"]: set(children.values_list("id", flat=True))})


def _named(reached: dict[str, set[str]]) -> list[Effect]:
    jobs = Job.objects.only("worker").order_by("id")
    return [
        Effect(text, len(others), list(jobs.filter(pk__in=sorted(others)[:MAX_NAMED])))
        for text, others in sorted(reached.items())
        if others
    ]


def count_followed_up(ids: list[str]) -> int:
    """How many of these jobs' failures have set off another job, such as a refund."""
    count = 0
    for chunk in chunks(ids):
        # A dependant loses its `run_when` when it is let go. One with a `step` is a flow's parent.
        released = Dependency.objects.filter(
            upstream_id__in=chunk, outcome="discarded", step=None, job__run_when=None
        )
        count += released.values("upstream_id").distinct().count()
    return count


def _with_undos(ids: list[str]) -> list[str]:
    undos = Step.objects.filter(job_id__in=ids, kind="undo").exclude(job__state__in=FINISHED)
    return list(undos.values_list("job_id", flat=True))


def _on_children(verb: Verb, ids: list[str]) -> Iterator[tuple[str, str]]:
    links = Dependency.objects.filter(job_id__in=ids).exclude(step=None)
    if verb == "retry":
        links = links.filter(job__cancelled_at__isnull=False)
    for chunk in chunks(links.exclude(outcome="completed").values_list("upstream_id", flat=True)):
        children = Job.objects.filter(pk__in=chunk).values_list("id", "state", "cancelled_at")
        for job_id, state, cancelled_at in children:
            if cancelled_at if verb == "retry" else state not in FINISHED:
                yield _TO_CHILDREN[verb], job_id


def _on_dependants(verb: Verb, ids: list[str]) -> Iterator[tuple[str, str]]:
    """The jobs that wait for these, whether by `after` or as their parents."""
    if verb == "retry":
        return
    links = Dependency.objects.filter(upstream_id__in=ids, outcome__in=("pending", "discarded"))
    waiting = links.values_list("job_id", "job__state", "job__run_when", "step")
    for job_id, state, run_when, step in waiting:
        if state == "waiting" and run_when:
            yield f"{'Parents' if step else 'Later jobs'} {_fate(verb, run_when)}", job_id


def _fate(verb: Verb, run_when: str) -> str:
    if run_when == "completed" and verb == "cancel":
        return "that will be held up until a retry"
    if run_when in ("completed", SUPERSEDED):
        return "that will be discarded"
    if run_when == "finished":
        return "that will no longer wait for it"
    return "that this will set off, such as a refund or a clean-up"
