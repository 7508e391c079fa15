"""Every schedule, declared or stored. Staff can change when one runs, but never what it runs."""

import time
from functools import partial
from typing import Any

from django.contrib.admin.models import CHANGE, DELETION
from django.core.exceptions import BadRequest
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.utils.crypto import salted_hmac

from django_moul.admin import base, display
from django_moul.admin.base import ReadOnlyAdmin, Report
from django_moul.admin.timing_form import TimingForm
from django_moul.exceptions import InvalidJob
from django_moul.models import Schedule
from django_moul.schedules import actions, stored
from django_moul.schedules.actions import Entry

PER_PAGE = 50
ON_OVERVIEW = 10  # Of each kind.

_GONE = False, "Nothing was done: that schedule has changed or gone since the page was loaded."
_OVERTAKEN = "Nothing was saved: someone has changed this schedule. Here it is as it stands now."


def view(page: ReadOnlyAdmin, request: HttpRequest) -> HttpResponse:
    if request.method == "POST":
        return act(page, request)
    page.require(request)
    if "edit" in request.GET:
        page.require(request, "manage_queues")
        row = Schedule.objects.filter(pk=request.GET["edit"]).first()
        if row:
            return _form(page, request, row, TimingForm(row))
    search = request.GET.get("q", "").strip()
    listed = Paginator(actions.stored_ids(search), PER_PAGE).get_page(request.GET.get("p"))
    declared = actions.declared(search)
    rows = list(actions.stored_rows().filter(pk__in=list(listed)))
    return page.render(
        request,
        "schedules/list",
        title="Schedules",
        search=search,
        page=listed,
        total=len(declared) + listed.paginator.count,
        schedules=_shown([*declared, *rows] if listed.number == 1 else rows),
    )


def _form(
    page: ReadOnlyAdmin, request: HttpRequest, row: Schedule, form: TimingForm, refusal: str = ""
) -> HttpResponse:
    return page.render(
        request,
        "schedules/edit",
        title=f"Schedule {row.name}",
        row=row,
        version=_version(row),
        form=form,
        refusal=refusal,
    )


def act(page: ReadOnlyAdmin, request: HttpRequest) -> HttpResponse:
    page.require(request, "manage_queues")
    action = request.POST.get("action", "")
    if action not in (*_ACTIONS, "preview", "retime"):
        raise BadRequest("Unknown action.")
    row = actions.find(request.POST.get("schedule", ""))
    if not row:
        return page.perform(request, "a schedule that has gone", lambda: _GONE)
    if action in ("preview", "retime", "delete") and row.origin != "stored":
        raise BadRequest("A declared schedule is changed in the code.")
    is_as_shown = request.POST.get("version", _version(row)) == _version(row)
    if action in ("preview", "retime"):
        if not is_as_shown and not base.is_repeat(request):
            return _form(page, request, row, TimingForm(row), _OVERTAKEN)
        form = TimingForm(row, request.POST)
        if not form.is_valid() or action == "preview":
            return _form(page, request, row, form)
        return page.perform(request, _subject(row), partial(_retime, row, form.timing))
    change = partial(_ACTIONS[action], row) if is_as_shown else lambda: _GONE
    flag = DELETION if action == "delete" else CHANGE
    return page.perform(request, _subject(row), change, flag=flag)


def first_few() -> list[dict[str, Any]]:
    """For the overview: declared schedules, and then the stored ones that run next."""
    soonest = Schedule.objects.filter(next_tick__gt=0).order_by("next_tick")
    return _shown([*actions.declared()[:ON_OVERVIEW], *soonest[:ON_OVERVIEW]])


def _shown(rows: list[Schedule]) -> list[dict[str, Any]]:
    entries = zip(rows, actions.entries(rows), strict=True)
    return [_table_row(entry.masked()) | {"version": _version(row)} for row, entry in entries]


def _table_row(entry: Entry) -> dict[str, Any]:
    overdue = time.time() - entry.next_run.timestamp() if entry.next_run else 0
    return vars(entry) | {
        "is_late": overdue >= display.LATE_SECONDS,
        "worker_name": display.worker(entry.worker),
        "args": display.summary(entry.args),
        "next_run": entry.next_run and display.relative(entry.next_run),
        "last_run": entry.last_run and display.relative(entry.last_run),
    }


def _version(row: Schedule) -> str:
    """It changes when what a schedule runs, or when it runs, does. A declared one's id does that.

    The digest is keyed, so that it cannot be used to guess a masked argument.
    """
    if row.origin != "stored":
        return ""
    shown = [row.worker, row.args, row.cron, row.timezone, row.every, row.spread]
    return salted_hmac(__name__, ascii(shown), algorithm="sha256").hexdigest()[:32]


def _subject(row: Schedule) -> str:
    """Tenants may each have a schedule of one name."""
    return f"schedule {row.name} of {row.scope}" if row.scope else f"schedule {row.name}"


def _run(row: Schedule) -> Report:
    try:
        return True, f"Enqueued {actions.run_now(row).id} for the {_subject(row)}."
    except InvalidJob as error:
        why = actions.masker_of(row.worker, row.args).text(str(error))
        return False, f"Nothing was run. {why}"


def _pause(row: Schedule) -> Report:
    if actions.set_enabled(row, False):
        return True, f"Paused the {_subject(row)}."
    return False, f"The {_subject(row)} was paused already."


def _resume(row: Schedule) -> Report:
    if actions.set_enabled(row, True):
        return True, f"Resumed the {_subject(row)}. Ticks that it missed are not made up."
    return False, f"The {_subject(row)} was not paused."


def _retime(row: Schedule, timing: dict[str, Any]) -> Report:
    if actions.retime(row, **timing):
        return True, f"Changed the timing of the {_subject(row)}."
    return _GONE


def _delete(row: Schedule) -> Report:
    if stored.remove(row.name, row.scope):
        return True, f"Deleted the {_subject(row)}."
    return _GONE


_ACTIONS = {
    "run": _run,
    "pause": _pause,
    "resume": _resume,
    "delete": _delete,
}
