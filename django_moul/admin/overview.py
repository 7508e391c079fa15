"""Queues, failing workers, charts, nodes and schedules on one page, with their switches."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any
from urllib.parse import urlencode

from django.core.exceptions import BadRequest
from django.db.models import Sum
from django.http import HttpRequest, HttpResponse

from django_moul.admin import display, schedules
from django_moul.admin.base import ReadOnlyAdmin, Report, is_refresh
from django_moul.admin.sections import Sections, since_minute
from django_moul.core import totals
from django_moul.exceptions import InvalidJob
from django_moul.jobs import registry
from django_moul.models import Job, Schedule, Total
from django_moul.rules import pauses

BARS = 60
CHART_HEIGHT = 100  # In the SVG's own units, as is the next.
MIN_BAR_HEIGHT = 2  # So that one failure among a million still shows.
MARKED_BARS = (0, 15, 30, 45)  # The axis gives the time at which each of these begins.


def view(page: ReadOnlyAdmin, request: HttpRequest) -> HttpResponse:
    if request.method == "POST":
        return _act(page, request)
    page.require(request)
    hours = 24 if request.GET.get("hours") == "24" else 1
    find = request.GET.get("find", "")
    return page.render(
        request,
        "overview/live" if is_refresh(request) else "overview/page",
        title="Overview",
        now=display.exact(datetime.now(UTC)),
        recent=totals.RECENT_MINUTES,
        hours=hours,
        find=find,
        charts=_charts(hours),
        declared=sorted({worker.name for worker in registry.workers.values()}),
        **Sections(find).context(),
        schedules=schedules.first_few(),
    )


def _act(page: ReadOnlyAdmin, request: HttpRequest) -> HttpResponse:
    page.require(request, "manage_queues")
    action = request.POST.get("action")
    if "schedule" in request.POST:
        return schedules.act(ReadOnlyAdmin(Schedule, page.admin_site), request)
    if action not in ("pause", "resume"):
        raise BadRequest("Unknown action.")
    queue, worker = request.POST.get("queue", ""), request.POST.get("worker")
    subject = f"queue {queue}" if worker is None else f"worker {worker} in queue {queue}"
    return page.perform(request, subject, partial(_switch, action, queue, worker, subject))


def _switch(action: str, queue: str, worker: str | None, subject: str) -> Report:
    try:
        if action == "pause" and worker and not _is_in_queue(worker, queue):
            return False, f"Nothing was paused: {worker} has never used the queue {queue}."
        if action == "pause":
            paused = pauses.pause(queue, worker)
            return paused, f"Paused {subject}." if paused else f"The {subject} was paused already."
        resumed = pauses.resume(queue, worker)
        return resumed, f"Resumed {subject}." if resumed else f"The {subject} was not paused."
    except InvalidJob as error:
        return False, str(error)


def _is_in_queue(worker: str, queue: str) -> bool:
    # `registry.find` would import whatever module the form names.
    declared = registry.workers.get(worker)
    names = {"worker": worker, "queue": queue}
    return (
        bool(declared and (declared.option("queue") or "default") == queue)
        or Total.objects.filter(minute=totals.ALL_TIME, **names).exists()
        or Job.objects.filter(**names).exists()
    )


def _charts(hours: int) -> list[dict[str, Any]]:
    """Each bar spans as many minutes as the chart does hours."""
    first_minute = (totals.current_minute() // hours - BARS + 1) * hours
    completed, failed, waited = _sums(first_minute, minutes_per_bar=hours)
    attempts = [good + bad for good, bad in zip(completed, failed, strict=True)]
    waits = [seconds / (count or 1) for seconds, count in zip(waited, attempts, strict=True)]
    mean_wait = sum(waited) / (sum(attempts) or 1)
    times = [f"{display.local((first_minute + bar * hours) * 60):%H:%M}" for bar in range(BARS)]
    since = since_minute(first_minute)
    return [
        _chart("Completed", "completed", times, completed, sum(completed), display.number)
        | {"query": urlencode({"state": "completed", "completed_since": since})},
        _chart("Failed attempts", "discarded", times, failed, sum(failed), display.number)
        | {"query": urlencode({"failed_since": since})},
        _chart("Mean wait", "available", times, waits, mean_wait, display.duration),
    ]


def _sums(first_minute: int, minutes_per_bar: int) -> list[list[float]]:
    """For each bar: completions, failed attempts and seconds waited, as three lists."""
    series = [[0.0] * BARS for _ in range(3)]
    last_minute = first_minute + BARS * minutes_per_bar - 1
    minutes = Total.objects.filter(minute__range=(first_minute, last_minute)).values_list("minute")
    for minute, *sums in minutes.annotate(Sum("completed"), Sum("failed"), Sum("wait_seconds")):
        for bars, value in zip(series, sums, strict=True):
            bars[(minute - first_minute) // minutes_per_bar] += value
    return series


def _chart(
    title: str,
    tone: str,
    times: list[str],
    values: list[float],
    overall: float,
    spell: Callable[[float], str],
) -> dict[str, Any]:
    peak = max(values)
    bars = []
    for at, value in zip(times, values, strict=True):
        height = max(MIN_BAR_HEIGHT, round(CHART_HEIGHT * value / peak)) if value else 0
        bars.append(
            {"y": CHART_HEIGHT - height, "height": height, "label": f"{at}  {spell(value)}"}
        )
    labels = {
        "overall": spell(overall),
        "peak": peak and spell(peak),
    }
    marks = [times[bar] for bar in MARKED_BARS]
    return {"title": title, "tone": tone, "bars": bars, "marks": marks, **labels}
