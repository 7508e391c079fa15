"""The form that says when a stored schedule runs."""

import math
import time
from dataclasses import replace
from typing import Any

from django import forms

from django_moul import validation
from django_moul.admin import display
from django_moul.exceptions import InvalidJob
from django_moul.models import Schedule
from django_moul.schedules import stored, timetable
from django_moul.schedules.timetable import Timetable

RUNS_PREVIEWED = 5


class TimingForm(forms.Form):
    cron = forms.CharField(
        label="Cron expression",
        required=False,
        help_text="Minute, hour, day, month and weekday, such as 30 6 * * mon-fri.",
    )
    timezone = forms.CharField(
        label="Time zone",
        required=False,
        help_text="For the cron expression, such as Europe/Berlin. Empty means the site's.",
    )
    every = forms.FloatField(
        label="Or an interval",
        required=False,
        min_value=timetable.SHORTEST_INTERVAL_SECONDS,
        max_value=int(validation.LONGEST),
        help_text="In seconds. An hour is 3600, and a day 86400.",
    )
    spread = forms.FloatField(
        label="Spread",
        required=False,
        min_value=0,
        max_value=int(validation.LONGEST),
        help_text="Optional. Every run is late by the same amount, of up to so many seconds.",
    )

    def __init__(self, row: Schedule, data: Any = None) -> None:
        initial = {
            name: str(getattr(row, name) or "").removesuffix(".0") for name in self.base_fields
        }
        super().__init__(data, initial=initial, label_suffix="")
        self._seed = row.id
        self._timetable: Timetable = stored.Stored(row).timetable
        self.timing: dict[str, Any] = {}  # As `Worker.schedule()` takes it, once it is valid.

    def clean(self) -> None:
        if self.errors:
            return
        self.timing = {name: value or None for name, value in self.cleaned_data.items()}
        if bool(self.timing["cron"]) == bool(self.timing["every"]):
            raise forms.ValidationError("Give either a cron expression or an interval.")
        if self.timing["every"]:
            self.timing["timezone"] = None  # An interval is the same in every zone.
        try:
            self._timetable = replace(stored.parse_timing(**self.timing), seed=self._seed)
        except InvalidJob as error:
            self.add_error(error.field, str(error).replace("cron must", "This must"))

    def next_runs(self) -> list[str]:
        """Of the timing that the form holds, in its own zone. There are none if it is not valid."""
        runs: list[str] = []
        when = self._timetable
        tick = time.time()
        while not self.errors and len(runs) < RUNS_PREVIEWED:
            tick = when.next_tick(tick)
            if tick == math.inf:
                break
            moment = (
                display.local(tick).astimezone(when.timezone) if when.cron else display.local(tick)
            )
            runs.append(f"{moment:%a %Y-%m-%d %H:%M:%S %Z}")
        return runs
