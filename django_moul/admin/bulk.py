"""Retrying, cancelling and deleting many jobs: ask first, and then act on just those counted."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from django.apps import apps
from django.contrib.admin.models import CHANGE, DELETION
from django.db import IntegrityError
from django.http import HttpRequest, HttpResponse

from django_moul.admin import base, display, effects
from django_moul.admin.base import ModelAdmin, ReadOnlyAdmin, Report
from django_moul.core import transitions
from django_moul.core.transitions import FINISHED, Row
from django_moul.db import chunks, database
from django_moul.models import Job
from django_moul.operate import actions, references, submissions

MAX_LISTED = 20

# An action on more jobs has one entry in the admin's log, and none in each job's history.
MAX_JOBS_WITH_HISTORY = 10_000


@dataclass
class Deletion:
    """What deleting jobs would do to the project's own rows."""

    counts: Counter[str] = field(default_factory=Counter)  # Rows that would go too, by kind.
    forbidden: set[str] = field(default_factory=set)  # Kinds that the user may not delete.
    protected: list[str] = field(default_factory=list)  # The first rows that prevent it, as HTML.

    @property
    def is_allowed(self) -> bool:
        return not (self.forbidden or self.protected)

    @property
    def kinds(self) -> list[tuple[str, int]]:
        return self.counts.most_common()


def foresee_deletion(job_admin: ModelAdmin, request: HttpRequest, ids: list[str]) -> Deletion:
    """Django's own verdict, sought only for the jobs that the project's rows refer to."""
    referenced: set[str] = set()
    for relation, rows in references.referring_rows(ids):
        referenced.update(rows.values_list(relation.field.attname, flat=True))
    theirs = {
        str(model._meta.verbose_name_plural)
        for model in apps.get_models(include_auto_created=True)
        if model._meta.app_label != Job._meta.app_label
    }
    deletion = Deletion()
    for chunk in chunks(sorted(referenced)):
        jobs = Job.objects.filter(pk__in=chunk).only("id")
        _, counts, forbidden, protected = job_admin.get_deleted_objects(jobs, request)
        deletion.counts.update({str(kind): n for kind, n in counts.items() if str(kind) in theirs})
        deletion.forbidden.update(map(str, forbidden))
        deletion.protected += protected[: MAX_LISTED - len(deletion.protected)]
    return deletion


def warnings_of(verb: actions.Verb, ids: list[str]) -> dict[str, object]:
    """What a confirmation says about other jobs. An action that has any of these must ask first."""
    return {
        "effects": effects.foresee(verb, ids),
        "followed_up": verb == "retry" and effects.count_followed_up(ids),
    }


@dataclass(frozen=True)
class BulkAction:
    label: str
    verb: actions.Verb
    done: str
    permission: str
    # Says why a job is left out, in words that follow "3 jobs", or gives None if it is not.
    objection: Callable[[Row], str | None]


def _against_retrying(row: Row, include_cancelled: bool) -> str | None:
    if row.state == "discarded":
        return "that someone cancelled" if row.cancelled and not include_cancelled else None
    return None if actions.is_backing_off(row) else "neither discarded nor waiting to retry"


ACTIONS = {
    "retry": BulkAction(
        "Retry selected jobs now",
        "retry",
        "Retried",
        "change_job",
        partial(_against_retrying, include_cancelled=False),
    ),
    "retry_cancelled_too": BulkAction(
        "Retry selected jobs now, even if cancelled",
        "retry",
        "Retried",
        "change_job",
        partial(_against_retrying, include_cancelled=True),
    ),
    "cancel": BulkAction(
        "Cancel selected jobs",
        "cancel",
        "Cancelled",
        "change_job",
        lambda row: "that had finished" if row.state in FINISHED else None,
    ),
    "delete_selected": BulkAction(
        "Delete selected jobs",
        "delete",
        "Deleted",
        "delete_job",
        lambda row: "still executing" if row.state == "executing" else None,
    ),
}


class Bulk:
    """One request's action. `states` are those that the user's filters allow."""

    def __init__(
        self,
        page: ReadOnlyAdmin,
        request: HttpRequest,
        action: BulkAction,
        subject: str,
        states: tuple[str, ...],
    ) -> None:
        self.page = page
        self.request = request
        self.action = action
        self.subject = subject
        self.states = states
        self.left_out: dict[str, int] = {}

    def respond(self, find: Callable[[], list[str]], *, must_ask: bool) -> HttpResponse:
        """Act on the jobs that `find` gives, or first ask. The answer names the jobs counted."""
        form = self.request.POST
        is_settled = "confirmed" in form or base.is_repeat(self.request)
        ids = submissions.selection(form["selection"]) if "selection" in form else find()
        is_delete = self.action.verb == "delete"
        if is_settled and not is_delete:
            return self._perform(ids)
        eligible = self._eligible(ids)
        deletion = is_delete and foresee_deletion(self.page, self.request, eligible)
        is_refused = deletion and not deletion.is_allowed
        if eligible and (is_refused or not is_settled):
            warnings = warnings_of(self.action.verb, eligible)
            if is_refused or must_ask or any(warnings.values()):
                return self._ask(eligible, deletion=deletion, **warnings)
        return self._perform(eligible)

    def _eligible(self, ids: list[str]) -> list[str]:
        rows = (row for chunk in chunks(ids) for row in transitions.lock(database(), chunk, ""))
        return [row.id for row in rows if self._applies_to(row)]

    def _applies_to(self, row: Row) -> bool:
        has_moved = row.state not in self.states
        objection = "that had changed state" if has_moved else self.action.objection(row)
        if objection:
            self.left_out[objection] = self.left_out.get(objection, 0) + 1
        return not objection

    def _ask(self, ids: list[str], **warnings: object) -> HttpResponse:
        form = self.request.POST
        sent = [(name, form.getlist(name)) for name in form if name not in _NOT_SENT_AGAIN]
        return self.page.render(
            self.request,
            "confirm",
            title="Are you sure?",
            verb=self.action.verb,
            what=ids[0] if len(ids) == 1 and ids[0] == self.subject else display.jobs(len(ids)),
            subject=self.subject,
            left_out=self._left_out("Leaves"),
            back=self.request.get_full_path(),
            fields=[*sent, ("selection", [submissions.save_selection(ids)])],
            **warnings,
        )

    def _perform(self, ids: list[str]) -> HttpResponse:
        return self.page.perform(
            self.request,
            self.subject,
            partial(self._act, ids),
            job_id=ids[0] if len(ids) == 1 else None,
            flag=DELETION if self.action.verb == "delete" else CHANGE,
        )

    def _act(self, ids: list[str]) -> Report:
        if not ids and "selection" in self.request.POST and not self.left_out:
            return False, "Nothing was done: those jobs are gone, or the page was over a day old."
        has_history = self.action.verb != "delete" and 1 < len(ids) <= MAX_JOBS_WITH_HISTORY
        count = 0
        for chunk in chunks(ids):
            try:
                changed = actions.apply_where(self.action.verb, chunk, self._applies_to)
            except IntegrityError:
                done = f"{self.action.done} {display.jobs(count)}"
                return False, f"{done}, and stopped at one that the project's own rows refer to."
            count += len(changed)
            if has_history:
                text = f"{self.action.done} the job, as one of {self.subject}."
                base.add_to_history(self.request, changed, text)
        return bool(count), f"{self.action.done} {display.jobs(count)}.{self._left_out('Left')}"

    def _left_out(self, verb: str) -> str:
        return "".join(f" {verb} out {display.jobs(n)} {why}." for why, n in self.left_out.items())


_NOT_SENT_AGAIN = ("csrfmiddlewaretoken", "nonce", "index", "confirmed", "selection")
