"""Reading a flow's story: the entries of its journal, and what it waits for now."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from django.db.models import QuerySet
from django.db.models.functions import Length

from django_moul import masking
from django_moul.core import transitions
from django_moul.fields import AsWritten
from django_moul.flows.journal import WAITS
from django_moul.masking import LONGEST_STEP_VALUE, Masker
from django_moul.models import Job, Step

MAX_NAMES_IN_WORDS = 4

_IN_WORDS = {
    "step": "Done",
    "failure": "Failed, and the flow went on",
    "patch": "Took the patched code",
    "enqueue": "Enqueued a job",
    "sleep": "Slept",
}


@dataclass
class Entry:
    """One entry of a journal. `flows.journal.Kind` lists the kinds.

    An event's value has its `name`, `value` and `at`, and is None if the wait timed out. The value
    of a wait for one child is that child's result.
    """

    name: str
    kind: str
    position: int
    started_at: datetime | None = None  # Only a wait's start is stored.
    finished_at: datetime | None = None  # None while a wait has no answer.
    value: Any = None
    is_too_long: bool = False  # The value was left out.
    error: str | None = None  # A stored failure, or that of an only child.
    job_id: str | None = None  # The job that an `enqueue` or an undo has made, or a failed child.
    undo: str | None = None  # "stored", "dropped", the state of its job, or "deleted".
    deadline: datetime | None = None
    event_names: list[str] = field(default_factory=list)
    scope: str = ""  # An event must be emitted in this scope to reach the wait.
    children: int | None = None
    children_done: int = 0  # Counted only while the job is waiting for them.

    @property
    def awaited(self) -> str:
        """The events or the children that a wait is for, in words."""
        if self.children is not None:
            everyone = f"{self.children:,} {'child' if self.children == 1 else 'children'}"
            left = self.children - self.children_done
            return f"{left:,} of {everyone}" if self.children_done else everyone
        names = " or ".join(self.event_names[:MAX_NAMES_IN_WORDS])
        others = len(self.event_names) - MAX_NAMES_IN_WORDS
        return f"{names} or {others} more" if others > 0 else names

    def in_words(self, deadline: str | None) -> str:
        """A wait that has no answer yet, given its deadline as the reader should see it."""
        text = "Sleeping" if self.kind == "sleep" else f"Waiting for {self.awaited}"
        return f"{text} until {deadline}" if deadline else text

    @property
    def has_timed_out(self) -> bool:
        return self.kind == "event" and self.value is None and not self.is_too_long

    @property
    def outcome(self) -> str:
        """What came of a finished entry, in words."""
        if self.kind == "children":
            return "Its child failed" if self.error else f"Ran {self.awaited}"
        if self.has_timed_out:
            return f"Timed out waiting for {self.awaited}"
        if self.kind == "event":
            return f"Received {self.awaited if self.is_too_long else self.value['name']}"
        if self.undo == "stored":
            return "Stored an undo, which runs if the flow is discarded"
        if self.undo == "dropped":
            return "Stored an undo, which was not needed"
        if self.undo:
            return f"Stored an undo, whose job is now {self.undo}"
        return _IN_WORDS.get(self.kind, "Done")

    @property
    def answer(self) -> Any:
        """The value that a reader cares for, which of an event is what it carried."""
        return self.value["value"] if self.kind == "event" and self.value else self.value

    def masked(self, masker: Masker) -> "Entry":
        """With any secret hidden."""
        value = self.answer
        if value is not None:
            value = masking.MASK if masking.is_secret(self.name) else masker.returned(value)
        if self.kind == "event" and self.value:
            value = self.value | {"name": masker.text(self.value["name"]), "value": value}
        return replace(
            self,
            name=masker.text(self.name),
            event_names=[masker.text(name) for name in self.event_names],
            error=self.error and masker.error_line(self.error),
            value=value,
        )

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

    def in_full(self) -> dict[str, Any]:
        """Any entry, as REST and the command line give it."""
        return self.as_json() | {
            "position": self.position,
            "finished_at": self.finished_at and self.finished_at.astimezone(UTC),
            "value": self.value,
            "is_too_long": self.is_too_long,
            "error": self.error,
            "job_id": self.job_id,
            "undo": self.undo,
        }


def timeline(job: Job, most: int = 200, before: int | None = None) -> list[Entry]:
    """The latest entries of the job's journal, or those before a position, oldest first."""
    earlier = _steps().filter(job=job, **({"position__lt": before} if before else {}))
    sized = earlier.annotate(size=Length(AsWritten("value")), undo_size=Length("prepared"))
    steps = list(sized.order_by("-position")[:most])
    # A failure's value is the exception itself, with attributes that nobody chose to show.
    shown = [step for step in steps if step.kind not in ("failure", "patch")]
    too_long = {step.pk for step in shown if (step.size or 0) > LONGEST_STEP_VALUE}
    short = Step.objects.filter(pk__in=[step.pk for step in shown if step.pk not in too_long])
    values = dict(short.values_list("id", "value"))
    undos = [values[step.pk] for step in steps if step.kind == "undo" and values.get(step.pk)]
    states = dict(Job.objects.filter(pk__in=undos).values_list("id", "state"))

    entries = []
    for step in reversed(steps):
        entry = _entry(step, job)
        entry.is_too_long = step.pk in too_long
        if step.kind in ("enqueue", "undo") or (step.kind == "children" and step.error):
            entry.job_id = values.get(step.pk)
        elif step.children in (None, 1):  # Of several children only their number is stored.
            entry.value = values.get(step.pk)
        if step.kind == "undo" and entry.job_id:
            entry.undo = states.get(entry.job_id, "deleted")
        elif step.kind == "undo":
            entry.undo = "stored" if step.undo_size else "dropped"
        if step.kind == "sleep" and not entry.finished_at:
            entry.finished_at = _woke_at(job, step, is_newest=step is steps[0] and not before)
        entries.append(entry)
    return entries


def _woke_at(job: Job, sleep: Step, is_newest: bool) -> datetime | None:
    """A sleep has no stored answer. It is over at its deadline, once the job has left it."""
    assert sleep.deadline
    is_in_it = job.state == "scheduled" and (job.waits_for, job.wait_step) == ("sleep", sleep.name)
    is_over = not is_newest or (sleep.deadline <= transitions.now() and not is_in_it)
    return sleep.deadline if is_over else None


def is_held(job: Job) -> bool:
    """Whether the job's code no longer fits its journal. Its `error` then says how."""
    return (job.state, job.waits_for) == ("waiting", "code")


def current_wait(job: Job) -> Entry | None:
    """What the job's handler is waiting for, and until when. None if it is not waiting."""
    return current_waits([job]).get(job.id)


def current_waits(jobs: Iterable[Job]) -> dict[str, Entry]:
    """As `current_wait`, by job id, in one query. It takes none if no job is waiting."""
    waiting = {job.id: job for job in jobs if _is_waiting(job)}
    names = {job.wait_step for job in waiting.values()}
    waits = _steps().filter(job_id__in=waiting, name__in=names, kind__in=WAITS)
    return {
        wait.job_id: _entry(wait, waiting[wait.job_id])
        for wait in waits
        if waiting[wait.job_id].wait_step == wait.name
    }


def _is_waiting(job: Job) -> bool:
    return job.waits_for in WAITS and job.state in ("scheduled", "waiting")


def _steps() -> QuerySet[Step]:
    """A cursor, which is how far an unfinished `each` has got, is not an answer."""
    return Step.objects.exclude(kind="cursor").defer("value", "types", "prepared")


def _entry(step: Step, job: Job) -> Entry:
    return Entry(
        step.name,
        step.kind,
        step.position,
        started_at=step.started_at,
        finished_at=step.finished_at,
        error=step.error,
        deadline=step.deadline,
        event_names=step.event_names or [],
        scope=step.scope or "",
        children=step.children,
        children_done=_children_done(step, job),
    )


def _children_done(step: Step, job: Job) -> int:
    """Nodes keep this count in a waiting parent's progress, so no page has to read the children."""
    is_current = _is_waiting(job) and (step.kind, step.name) == ("children", job.wait_step)
    return int(job.progress["done"]) if is_current and job.progress else 0
