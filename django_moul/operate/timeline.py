"""Reading a flow's story: its steps, sleeps, events and children, and what it waits for now."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from django.db.models.functions import Length
from django.utils import timezone

from django_moul.fields import AsWritten
from django_moul.flows.journal import WAITS
from django_moul.masking import LONGEST_STEP_VALUE, Masker
from django_moul.models import Job, Step

MAX_NAMES_IN_WORDS = 4


@dataclass
class Entry:
    """One named step. `kind` is "step" for a plain one, or else "sleep", "event" or "children".

    An event's value has its `name`, `value` and `at`, and is None if the wait timed out. The value
    of `run` is the child's result, and that of `run_many` the number of children.
    """

    name: str
    kind: str
    started_at: datetime | None = None  # A plain step's start is not stored.
    finished_at: datetime | None = None  # None while a wait has no answer.
    value: Any = None
    is_too_long: bool = False  # The value was left out.
    deadline: datetime | None = None
    event_names: list[str] = field(default_factory=list)
    scope: str = ""  # An event must be emitted in this scope to reach the wait.
    children: int | None = None

    @property
    def awaited(self) -> str:
        """The events or the children that a wait is for, in words."""
        if self.kind == "children":
            return f"{self.children:,} {'child' if self.children == 1 else 'children'}"
        names = " or ".join(self.event_names[:MAX_NAMES_IN_WORDS])
        others = len(self.event_names) - MAX_NAMES_IN_WORDS
        return f"{names} or {others} more" if others > 0 else names

    def in_words(self, deadline: str | None) -> str:
        """A wait that has no answer yet, given its deadline as the reader should see it."""
        text = "Sleeping" if self.kind == "sleep" else f"Waiting for {self.awaited}"
        return f"{text} until {deadline}" if deadline else text

    def masked(self, masker: Masker) -> "Entry":
        """With any secret in its names hidden."""
        event_names = [masker.text(name) for name in self.event_names]
        return replace(self, name=masker.text(self.name), event_names=event_names)

    def as_json(self) -> dict[str, Any]:
        """A wait that has no answer yet, as REST and the command line give it."""
        return {
            "kind": self.kind,
            "step": self.name,
            "events": self.event_names,
            "scope": self.scope,
            "children": self.children,
            "until": self.deadline and self.deadline.astimezone(UTC),
        }


def timeline(job: Job, most: int = 200) -> list[Entry]:
    """The job's latest steps, oldest first, followed by the wait that it is in."""
    steps = list(
        Step.objects.filter(job=job, kind__in=["step", *WAITS])
        .annotate(size=Length(AsWritten("value")))
        .defer("value", "types")
        .order_by("-id")[:most]
    )
    short = [step.pk for step in steps if (step.size or 0) <= LONGEST_STEP_VALUE]
    values = dict(Step.objects.filter(pk__in=short).values_list("id", "value"))
    waiting = current_wait(job)

    entries = []
    for step in reversed(steps):
        entry = _entry(step)
        is_slept = step.kind == "sleep" and step.deadline <= timezone.now()
        entry.finished_at = step.finished_at or (step.deadline if is_slept else None)
        if not entry.finished_at or (waiting and waiting.name == step.name):
            continue
        entry.value = values.get(step.pk)
        entry.is_too_long = step.pk not in values
        entries.append(entry)
    return [*entries, waiting] if waiting else entries


def current_wait(job: Job) -> Entry | None:
    """What the job's handler is waiting for, and until when. None if it is not waiting."""
    return current_waits([job]).get(job.id)


def current_waits(jobs: Iterable[Job]) -> dict[str, Entry]:
    """As `current_wait`, by job id, in one query. It takes none if no job is waiting."""
    steps = {
        job.id: job.wait_step
        for job in jobs
        if job.waits_for in WAITS and job.state in ("scheduled", "waiting")
    }
    waits = Step.objects.filter(job_id__in=steps, name__in=set(steps.values()), kind__in=WAITS)
    return {wait.job_id: _entry(wait) for wait in waits if steps[wait.job_id] == wait.name}


def _entry(wait: Step) -> Entry:
    return Entry(
        wait.name,
        wait.kind,
        started_at=wait.started_at,
        deadline=wait.deadline,
        event_names=wait.event_names or [],
        scope=wait.scope or "",
        children=wait.children,
    )
