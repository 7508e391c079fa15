"""Bar charts of the nodes' per-minute totals, as numbers for an SVG template."""

import time
from collections.abc import Callable
from typing import Any

from django.db.models import Sum

from django_moul.admin import display
from django_moul.models import Total

BARS = 60
HEIGHT = 100


def charts(hours: int) -> list[dict[str, Any]]:
    """Each bar spans as many minutes as the chart does hours."""
    first = (int(time.time() // 60) // hours - BARS + 1) * hours
    completed, failed, waited = ([0.0] * BARS for _ in range(3))
    minutes = Total.objects.filter(minute__range=(first, first + BARS * hours - 1))
    sums = Sum("completed"), Sum("failed"), Sum("wait_seconds")
    for minute, *row in minutes.values_list("minute").annotate(*sums):
        for series, value in zip((completed, failed, waited), row, strict=True):
            series[(minute - first) // hours] += value
    attempts = [good + bad for good, bad in zip(completed, failed, strict=True)]
    waits = [seconds / (count or 1) for seconds, count in zip(waited, attempts, strict=True)]
    times = [f"{display.local((first + bar * hours) * 60):%H:%M}" for bar in range(BARS)]
    count = "{:,.0f}".format

    def chart(
        title: str, kind: str, values: list[float], overall: float, spell: Callable[[float], str]
    ) -> dict[str, Any]:
        peak = max(values)
        heights = [max(2, round(HEIGHT * value / peak)) if value else 0 for value in values]
        bars = [
            {"y": HEIGHT - height, "height": height, "label": f"{at}  {spell(value)}"}
            for at, value, height in zip(times, values, heights, strict=True)
        ]
        labels = {"overall": spell(overall), "peak": peak and spell(peak), "start": times[0]}
        return {"title": title, "kind": kind, "bars": bars, **labels}

    return [
        chart("Completed", "completed", completed, sum(completed), count),
        chart("Failed attempts", "discarded", failed, sum(failed), count),
        chart(
            "Mean wait", "available", waits, sum(waited) / (sum(attempts) or 1), display.duration
        ),
    ]
