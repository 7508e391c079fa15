"""Values as the pages show them. Callers mask a job's data before it comes here."""

import json
import re
import time
from datetime import datetime
from typing import Any, NamedTuple

from django.utils import formats, timezone
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

from django_moul.models import Job

MAX_TEXT_CHARACTERS = 20_000  # Of one argument, result or step on a job's page.
MAX_SUMMARY_CHARACTERS = 60  # Of one argument in a row.
MAX_SUMMARY_ARGUMENTS = 12
LATE_SECONDS = 60  # What has been due for so long is marked.

# A name may wrap after a separator or before a capital, and within a word only if that is long.
_UNBROKEN = re.compile(r"[A-Z]{0,16}[^A-Z._:/-]{0,16}[._:/-]{0,4}")

_UNITS = ((86400, "d"), (3600, "h"), (60, "min"))

BADGE_COLUMNS = ("state", "attempt", "run_when")  # What `badge` reads.


def pretty(value: Any) -> str:
    """Indented JSON. Each member is cut short by itself, so that a long one hides no other."""
    if not isinstance(value, dict) or not value:
        return _cut(_json(value, indent=2))
    limit = max(MAX_SUMMARY_CHARACTERS, MAX_TEXT_CHARACTERS // len(value))
    members = [f"{_json(key)}: {_cut(_json(item, indent=2), limit)}" for key, item in value.items()]
    body = ",\n".join(members).replace("\n", "\n  ")
    return _cut(f"{{\n  {body}\n}}", 5 * MAX_TEXT_CHARACTERS)


def one_line(value: Any) -> str:
    return _cut(_json(value))


def summary(args: dict[str, Any]) -> list[tuple[str, str]]:
    """The first arguments' names, each with the start of its value."""
    shown = list(args.items())[:MAX_SUMMARY_ARGUMENTS]
    pairs = [(_start(key), _start(_json(value))) for key, value in shown]
    return [*pairs, ("…", "")] if len(args) > len(shown) else pairs


def name(text: str) -> SafeString:
    """A worker's or a queue's name, which wraps between its words."""
    parts = [[part] for part in _UNBROKEN.findall(text) if part]
    return format_html_join(SafeString("<wbr>"), "{}", parts)


def short_name(worker: str) -> SafeString:
    return name(worker.rpartition(".")[2])


def worker(full_name: str) -> SafeString:
    """The short name leads, since the workers of a site mostly differ at their ends."""
    if "." not in full_name:
        return name(full_name)
    html = '{0} <span class="moul-place" title="{1}">{1}</span>'
    return format_html(html, short_name(full_name), full_name)


def number(value: float, decimals: int = 0) -> str:
    """With the separators of the user's locale."""
    return formats.number_format(round(value, decimals), decimals, force_grouping=True)


def jobs(count: int) -> str:
    return f"{number(count)} job{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    for size, unit in _UNITS:
        if seconds >= 2 * size:
            return f"{_short_number(seconds / size)} {unit}"
    if seconds >= 1:
        return f"{_short_number(seconds)} s"
    return "<1 ms" if 0 < seconds < 0.001 else f"{seconds * 1000:.0f} ms"


def local(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, timezone.get_current_timezone())


def exact(moment: datetime) -> str:
    return f"{local(moment.timestamp()):%Y-%m-%d %H:%M:%S %Z}"


def relative(moment: datetime) -> SafeString:
    """How long ago or how soon, with the exact time as a tooltip."""
    ahead = moment.timestamp() - time.time()
    span = duration(max(1, round(abs(ahead))))
    text = f"in {span}" if ahead > 0 else f"{span} ago"
    return format_html('<time title="{}">{}</time>', exact(moment), text)


def describe(filters: dict[str, str]) -> str:
    return ", ".join(f"{label(key)} {value}" for key, value in filters.items() if value)


def label(filter_name: str) -> str:
    return "search" if filter_name == "q" else filter_name.replace("_", " ")


def _short_number(value: float) -> str:
    """With a decimal only where it says something."""
    has_decimal = value < 10 and round(value, 1) != round(value)
    return number(value, decimals=int(has_decimal))


def _json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=False)


def _cut(text: str, limit: int = MAX_TEXT_CHARACTERS) -> str:
    excess = len(text) - limit
    return f"{text[:limit]} … [{number(excess)} characters cut]" if excess > 0 else text


def _start(text: str) -> str:
    return text if len(text) <= MAX_SUMMARY_CHARACTERS else f"{text[:MAX_SUMMARY_CHARACTERS]}…"


class Badge(NamedTuple):
    text: str
    tone: str  # The state whose colour it has.
    note: str = ""


def badge(job: Job) -> Badge:
    """A job can complete without running, which a green badge would hide."""
    if job.state == "completed" and not job.attempt and job.run_when == "discarded":
        return Badge("skipped", "scheduled", "never ran, as nothing before it was discarded")
    if job.state == "completed" and not job.attempt and job.run_when:
        return Badge("merged", "scheduled", "never ran, as a duplicate ran for it")
    return Badge(job.state, job.state)
