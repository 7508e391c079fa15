"""Every schedule, declared or stored. Staff can change when one runs, but never what it runs."""

from functools import partial
from typing import Any

from django.contrib.admin.models import CHANGE, DELETION
from django.core.exceptions import BadRequest
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse

from django_moul.admin import display
from django_moul.admin.base import ReadOnlyAdmin, Report
from django_moul.exceptions import InvalidJob
from django_moul.models import Schedule
from django_moul.schedules import actions, stored
from django_moul.schedules.actions import Entry

PER_PAGE = 50
ON_OVERVIEW = 10  # Of each kind.

_TIMING = ("cron", "timezone", "every", "spread")
_GONE = False, "Nothing was done: that schedule has changed or gone since the page was loaded."


class ScheduleAdmin(ReadOnlyAdmin):
    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.may(request, "manage_queues")

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if request.method == "POST":
            return self.act(request)
        self.require(request)
        if "edit" in request.GET:
            self.require(request, "manage_queues")
            row = Schedule.objects.filter(pk=request.GET["edit"]).first()
            if row:
                return self._form(request, row, _as_typed(row))
        search = request.GET.get("q", "").strip()
        page = Paginator(actions.stored_rows(search), PER_PAGE).get_page(request.GET.get("p"))
        declared = actions.declared(search)
        rows = [*declared, *page] if page.number == 1 else list(page)
        return self.render(
            request,
            "schedules/list",
            title="Schedules",
            search=search,
            page=page,
            total=len(declared) + page.paginator.count,
            schedules=[_shown(entry) for entry in actions.entries(rows)],
        )

    def _form(
        self, request: HttpRequest, row: Schedule, typed: dict[str, str], error: str = ""
    ) -> HttpResponse:
        title = f"Schedule {row.name}"
        return self.render(
            request, "schedules/edit", title=title, row=row, typed=typed, error=error
        )

    def act(self, request: HttpRequest) -> HttpResponse:
        self.require(request, "manage_queues")
        action = request.POST.get("action", "")
        if action not in _ACTIONS:
            raise BadRequest("Unknown action.")
        row = actions.find(request.POST.get("schedule", ""))
        if not row:
            return self.perform(request, "a schedule that has gone", lambda: _GONE)
        if action in ("retime", "delete") and row.origin != "stored":
            raise BadRequest("A declared schedule is changed in the code.")
        act = partial(_ACTIONS[action], row)
        if action == "retime":
            typed = {name: request.POST.get(name, "").strip() for name in _TIMING}
            try:
                act = partial(act, _timing(typed))
            except InvalidJob as error:
                return self._form(request, row, typed, str(error))
        flag = DELETION if action == "delete" else CHANGE
        return self.perform(request, f"schedule {row.name}", act, flag=flag)


def first_few() -> list[dict[str, Any]]:
    """For the overview: declared schedules, and then the stored ones that run next."""
    soonest = Schedule.objects.filter(next_tick__gt=0).order_by("next_tick")
    rows = [*actions.declared()[:ON_OVERVIEW], *soonest[:ON_OVERVIEW]]
    return [_shown(entry) for entry in actions.entries(rows)]


def _shown(entry: Entry) -> dict[str, Any]:
    entry = entry.masked()
    return vars(entry) | {
        "args": display.one_line(entry.args) if entry.args else "",
        "next_run": entry.next_run and display.relative(entry.next_run),
        "last_run": entry.last_run and display.relative(entry.last_run),
    }


def _as_typed(row: Schedule) -> dict[str, str]:
    values = {name: getattr(row, name) or "" for name in _TIMING}
    return {name: str(value).removesuffix(".0") for name, value in values.items()}


def _timing(typed: dict[str, str]) -> dict[str, Any]:
    """The form's fields as options, checked."""
    timing: dict[str, Any] = {name: text or None for name, text in typed.items()}
    for name in ("every", "spread"):
        try:
            timing[name] = timing[name] and float(timing[name])
        except ValueError:
            raise InvalidJob(f"{name} must be a number of seconds.", name) from None
    stored.parse_timing(**timing)
    return timing


def _run(row: Schedule) -> Report:
    try:
        return True, f"Enqueued {row.worker} as {actions.run_now(row).id}."
    except InvalidJob as error:
        why = actions.masker_of(row.worker, row.args).text(str(error))
        return False, f"Nothing was run. {why}"


def _pause(row: Schedule) -> Report:
    if actions.set_enabled(row, False):
        return True, f"Paused the schedule {row.name}."
    return False, f"The schedule {row.name} was paused already."


def _resume(row: Schedule) -> Report:
    if actions.set_enabled(row, True):
        return True, f"Resumed the schedule {row.name}. Ticks that it missed are not made up."
    return False, f"The schedule {row.name} was not paused."


def _retime(row: Schedule, timing: dict[str, Any]) -> Report:
    if actions.retime(row, **timing):
        return True, f"Changed the timing of the schedule {row.name}."
    return _GONE


def _delete(row: Schedule) -> Report:
    if stored.remove(row.name, row.scope):
        return True, f"Deleted the schedule {row.name}."
    return _GONE


_ACTIONS: dict[str, Any] = {
    "run": _run,
    "pause": _pause,
    "resume": _resume,
    "retime": _retime,
    "delete": _delete,
}
