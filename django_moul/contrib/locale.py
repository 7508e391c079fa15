"""Middleware that runs a job in the language and time zone of the code that enqueued it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any
from zoneinfo import ZoneInfo

from django.utils import timezone, translation

if TYPE_CHECKING:
    from django_moul.flows.running_job import RunningJob


class _Locale:
    async_safe = True

    def meta(self) -> dict[str, Any]:
        return {"language": translation.get_language(), "timezone": _current_zone()}

    @contextmanager
    def __call__(self, job: "RunningJob") -> Iterator[None]:
        # A job that was enqueued before this middleware was installed has neither key.
        with ExitStack() as stack:
            if "language" in job.meta:
                stack.enter_context(translation.override(job.meta["language"]))
            if "timezone" in job.meta:
                zone = job.meta["timezone"]
                if isinstance(zone, int):
                    zone = timezone.get_fixed_timezone(zone)
                stack.enter_context(timezone.override(zone))
            yield


def _current_zone() -> str | int:
    """The zone's name or, if it has none that can be looked up, its minutes east of UTC."""
    zone = timezone.get_current_timezone()
    if isinstance(zone, ZoneInfo) and zone.key:
        return zone.key
    offset = datetime.now(zone).utcoffset()
    return int(offset.total_seconds() // 60) if offset else 0


middleware = _Locale()
