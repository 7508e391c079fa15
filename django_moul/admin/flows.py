"""A flow on its job's page: its steps in words, and the buttons that end its wait."""

import hashlib
from datetime import datetime
from typing import Any, NamedTuple

import msgspec
from django import forms

from django_moul import serialization
from django_moul.admin import display
from django_moul.admin.base import Report
from django_moul.core import transitions
from django_moul.core.transitions import Row
from django_moul.db import database
from django_moul.flows.emitting import emit_in
from django_moul.flows.events import has_event_for
from django_moul.masking import Masker
from django_moul.models import Job
from django_moul.operate import actions, masked, timeline
from django_moul.operate.timeline import Entry

MOVED_ON: Report = (False, "Nothing was done: the job is no longer in that wait.")


class Line(NamedTuple):
    """An entry as the timeline shows it."""

    step: str
    text: str
    at: datetime
    tone: str
    value: str | None = None
    job_id: str | None = None  # The job that it leads to.


def line(entry: Entry, masker: Masker) -> Line:
    entry = entry.masked(masker)
    if entry.finished_at is None:
        assert entry.started_at
        return Line(entry.name, waiting(entry), entry.started_at, "executing")

    text = entry.outcome
    if entry.kind == "sleep":
        assert entry.started_at
        slept = entry.finished_at - entry.started_at
        text += f" for {display.duration(slept.total_seconds())}"
    tone = "retryable" if entry.error or entry.has_timed_out else "completed"
    if entry.undo == "discarded":
        tone = "discarded"
    return Line(entry.name, text, entry.finished_at, tone, _shown(entry), entry.job_id)


def _shown(entry: Entry) -> str | None:
    if entry.is_too_long:
        return "(too long to show)"
    return entry.error if entry.answer is None else display.one_line(entry.answer)


def waiting(wait: Entry) -> str:
    return wait.in_words(display.exact(wait.deadline) if wait.deadline else None)


def banner(job: Job, wait: Entry, masker: Masker) -> dict[str, Any]:
    return {
        "kind": wait.kind,
        "key": key(job, wait),
        "text": waiting(wait.masked(masker)),
        "ends": wait.deadline and display.relative(wait.deadline),
        "too_late": why_too_late(job, wait),
    }


def why_too_late(job: Job, wait: Entry) -> str | None:
    """Why an event that is emitted now would not end this wait, if it would not.

    It would be kept all the same, and might answer a later wait that nobody meant it for.
    """
    if wait.kind != "event":
        return None
    if has_event_for(database(), job.id):
        return "its event has arrived already"
    if wait.deadline and wait.deadline.timestamp() <= transitions.now().timestamp():
        return "its wait has timed out"
    return None


def key(job: Job, wait: Entry) -> str:
    """Tells a wait from any other, in a form. Its name would do, but may hold a secret."""
    assert wait.started_at
    identity = ascii([job.id, wait.name, wait.started_at.timestamp()])
    return hashlib.sha256(identity.encode()).hexdigest()[:32]


def still_waiting(job: Job, kind: str, given_key: str | None) -> Entry | None:
    """The wait that a page showed, unless the job has moved on since."""
    wait = timeline.current_wait(job)
    return wait if wait and wait.kind == kind and key(job, wait) == given_key else None


def wake(job: Job, wait: Entry | None) -> Report:
    if not wait:
        return MOVED_ON

    def is_in_that_sleep(row: Row) -> bool:
        return (row.state, row.waits_for, row.wait_step) == ("scheduled", "sleep", wait.name)

    is_woken = actions.apply_where("retry", [job.id], is_in_that_sleep)
    return (True, "Woke the job.") if is_woken else MOVED_ON


class EmitForm(forms.Form):
    """One of the events that a job is waiting for."""

    event = forms.TypedChoiceField(coerce=int, widget=forms.RadioSelect)
    value = forms.CharField(
        required=False,
        widget=forms.Textarea({"rows": 5, "spellcheck": "false"}),
        help_text='Optional. JSON, such as {"by": "support"}.',
    )

    def __init__(self, job: Job, wait: Entry, data: Any = None) -> None:
        super().__init__(data, initial={"event": 0} if len(wait.event_names) == 1 else None)
        self._wait = wait
        self.key = key(job, wait)
        self._shown_names = wait.masked(masked.masker_of(job)).event_names
        self.fields["event"].choices = list(enumerate(self._shown_names))  # type: ignore[attr-defined]

    def clean_value(self) -> Any:
        text = self.cleaned_data["value"].lstrip("\N{BYTE ORDER MARK}")
        try:
            value = msgspec.json.decode(text or "null")
        except (msgspec.DecodeError, RecursionError) as error:
            raise forms.ValidationError(
                f"The value is not JSON, in which text needs double quotes. {error}."
            ) from None
        try:
            serialization.PLAIN.encode(value)
        except ValueError as error:
            raise forms.ValidationError(f"The value {error}.") from None
        return value

    def emit(self) -> Report:
        index = self.cleaned_data["event"]
        name = self._wait.event_names[index]
        # The id is the wait's, so that two operators who answer alike at once store one event.
        if emit_in(self._wait.scope, name, self.cleaned_data["value"], id=f"admin:{self.key}"):
            return True, f"Emitted {self._shown_names[index]}."
        return False, "Nothing was emitted: someone has answered this wait already."
