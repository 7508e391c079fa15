"""Discarded jobs, grouped by worker, cause and where it was raised."""

import re
from datetime import UTC
from typing import Any
from urllib.parse import quote, unquote, urlencode

from django import forms
from django.core.exceptions import BadRequest
from django.http import HttpRequest, HttpResponse

from django_moul.admin import bulk, display
from django_moul.admin.base import ReadOnlyAdmin
from django_moul.db import database
from django_moul.operate import stats
from django_moul.operate.filters import NOWHERE, Filters
from django_moul.rules import pauses

MAX_GROUPS = 100

# A browser would change a line break in a form's field, and the cause would then match no job.
_ESCAPED_IN_A_FORM = re.compile(r"[%\r\n]")


class _Shown(forms.Form):
    """A group as its page showed it."""

    count = forms.IntegerField()
    last_seen = forms.DateTimeField()


def view(page: ReadOnlyAdmin, request: HttpRequest) -> HttpResponse:
    queue = request.GET.get("queue")
    if request.method == "POST":
        return _retry(page, request, queue)
    page.require(request)
    groups = stats.dead_letters(queue, limit=MAX_GROUPS + 1)
    paused = pauses.paused(database())
    return page.render(
        request,
        "dead_letters",
        title=f"Dead letters in {queue}" if queue else "Dead letters",
        queue=queue,
        groups=[_row(group, queue, paused) for group in groups[:MAX_GROUPS]],
        has_more=len(groups) > MAX_GROUPS,
    )


def _retry(page: ReadOnlyAdmin, request: HttpRequest, queue: str | None) -> HttpResponse:
    page.require(request, "change_job")
    if not {"worker", "cause"} <= request.POST.keys():
        raise BadRequest("A group has a worker and a cause.")
    cause = unquote(request.POST["cause"]).replace("\0", "")
    group: dict[str, Any] = {
        "worker": request.POST["worker"],
        "cause": cause,
        "raised_in": request.POST.get("raised_in"),
        "queue": queue or None,
    }
    jobs = Filters(state="discarded", **group).jobs()
    # Jobs that have joined the group since the page counted it are left for the next page.
    shown = _Shown(request.POST)
    if shown.is_valid():
        jobs = jobs.filter(failed_at__lte=shown.cleaned_data["last_seen"])
    ids = list(jobs.values_list("id", flat=True))
    name = "retry_cancelled_too" if cause.startswith(stats.CANCELLATION) else "retry"
    subject = f"the dead letters with {display.describe(group)}"
    retry = bulk.Bulk(page, request, bulk.ACTIONS[name], subject, ("discarded",))
    return retry.respond(ids.copy, must_ask=len(ids) != shown.cleaned_data.get("count"))


def _row(
    group: stats.DeadLetters, queue: str | None, paused: dict[str, set[str]]
) -> dict[str, Any]:
    of_worker = {"state": "discarded", "worker": group.worker} | ({"queue": queue} if queue else {})
    of_cause = of_worker | {"cause": group.cause, "raised_in": group.raised_in or NOWHERE}
    return vars(group) | {
        "name": display.worker(group.worker),
        "last_seen_field": group.last_seen.astimezone(UTC).isoformat(),
        "raised_in": group.raised_in and display.name(group.raised_in),
        "raised_in_field": group.raised_in or NOWHERE,
        "worker_query": urlencode(of_worker),
        "cause_query": urlencode(of_cause),
        "cause_field": _ESCAPED_IN_A_FORM.sub(lambda match: quote(match[0]), group.cause),
        "first_seen": display.relative(group.first_seen),
        "last_seen": display.relative(group.last_seen),
        "is_cancelled": group.cause.startswith(stats.CANCELLATION),
        "paused_in": [
            name for name in group.queues if paused.get(name, set()) & {"", group.worker}
        ],
    }
