"""The subcommands that list jobs: list and list-failed."""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from django_moul import validation
from django_moul.db import chunks
from django_moul.management.actions import note_retrying, selected
from django_moul.management.terminal import (
    causes_table,
    counted,
    iso,
    table,
    write_json,
    write_table,
)
from django_moul.models import Job, JobQuerySet
from django_moul.operate import browse, filters, masked, search, stats
from django_moul.operate.browse import Position
from django_moul.operate.masked import Summary

DEFAULT_LIMIT = 50
JOBS_READ_AT_ONCE = 200  # Each may be long.
MAX_VALUE_CHARACTERS = 40  # Of one argument in the table.

_FILTERS = ("state", "queue", "worker", "tag", "since", "until")
_LISTED = ("id", "state", "queue", "worker", "attempt", "max_attempts", "inserted_at", "tags")
_FAILED_IN_JSON = (
    *("id", "queue", "worker", "attempt", "discarded_at", "error", "cause", "raised_in"),
    *("max_attempts", "priority", "inserted_at", "cancelled_at", "tags", "args", "errors"),
)


def list_jobs(command: BaseCommand, given: Namespace) -> None:
    limit = given.limit or DEFAULT_LIMIT
    matches = _matches(given, limit + 1)
    ids = [match.id for match in matches[:limit]]
    if given.json:
        write_json(command, map(_as_json, _summaries(ids)))
    elif ids:
        header = ("ID", "STATE", "QUEUE", "WORKER", "ENQUEUED", "ARGUMENTS AND LAST ERROR")
        command.stdout.write(table(header, [_as_row(summary) for summary in _summaries(ids)]))
    else:
        command.stdout.write("No job matches.")
    if len(matches) > limit:
        stream = command.stderr if given.json else command.stdout
        stream.write(
            f"More jobs match. To go on, add --before {matches[limit - 1]}", style_func=str
        )


def list_failed(command: BaseCommand, given: Namespace) -> None:
    jobs = selected(given).filter(state="discarded")
    if given.json:
        write_json(command, _failed_in_full(jobs, given.unmasked))
        return
    if given.unmasked:
        raise CommandError("--unmasked needs --json.")
    causes = Counter[tuple[str, str, str, str | None]]()

    def rows() -> Iterator[tuple[object, ...]]:
        for ids in chunks(_oldest_first(jobs), JOBS_READ_AT_ONCE):
            for job in masked.dead_letters(ids):
                causes[job.queue, job.worker, job.cause, job.raised_in] += 1
                yield job.id, job.queue, job.worker, job.attempt, iso(job.discarded_at), job.error

    header = ("ID", "QUEUE", "WORKER", "ATTEMPTS", "DISCARDED", "ERROR")
    if not write_table(command, header, rows()):
        command.stdout.write("No failed jobs match.")
        retrying = selected(given).filter(state__in=stats.RETRYING_STATES, cause__isnull=False)
        note_retrying(command, retrying, see="status")
        return
    # Last, so that it is what stays on the screen after a long list.
    command.stdout.write(f"\n{counted(causes.total(), 'failed job')}, by cause:")
    command.stdout.write(_causes(causes))


def _causes(causes: Counter[tuple[str, str, str, str | None]]) -> str:
    """Where a cause was raised is given only if that is what tells two groups apart."""
    places = Counter(group[:3] for group in causes)
    rows = []
    for (queue, worker, cause, raised_in), count in causes.most_common():
        is_ambiguous = raised_in and places[queue, worker, cause] > 1
        rows.append((count, queue, worker, f"{cause}  (in {raised_in})" if is_ambiguous else cause))
    return causes_table(("JOBS", "QUEUE", "WORKER", "CAUSE"), rows)


def _matches(given: Namespace, wanted: int) -> list[Position]:
    """No web server is waiting, so the search goes on until it has enough or has seen every job."""
    chosen = filters.parse({name: getattr(given, name) for name in _FILTERS})
    terms = search.parse(given.terms if isinstance(given.terms, str) else " ".join(given.terms))
    start = validation.clean({"before": given.before}, {"before": Position.parse}, "option")
    before = start.get("before")
    matches: list[Position] = []
    while True:
        found = browse.find(chosen, terms, before, wanted=wanted - len(matches))
        matches += found.matches
        before = found.stopped_at
        if len(matches) >= wanted or not before:
            return matches


def _oldest_first(jobs: JobQuerySet) -> list[str]:
    """Ids first, since a server-side cursor over the jobs would fail behind PgBouncer."""
    return list(jobs.order_by("discarded_at", "sequence").values_list("id", flat=True))


def _summaries(ids: list[str]) -> Iterator[Summary]:
    for chunk in chunks(ids, JOBS_READ_AT_ONCE):
        yield from masked.summaries(chunk)


def _failed_in_full(jobs: JobQuerySet, is_unmasked: bool) -> Iterator[dict[str, Any]]:
    for ids in chunks(_oldest_first(jobs), JOBS_READ_AT_ONCE):
        found = Job.objects.in_bulk(ids)
        masker_of = {} if is_unmasked else masked.maskers_of(found.values())
        for job in (found[job_id] for job_id in ids if job_id in found):
            fields = {name: getattr(job, name) for name in _FAILED_IN_JSON}
            if masker := masker_of.get(job.id):
                fields["args"] = masker.args
                fields["error"] = job.error and masker.error_line(job.error)
                fields["errors"] = masker.errors(job.errors)
            yield fields


def _as_row(summary: Summary) -> tuple[str, ...]:
    job = summary.job
    if summary.args is None:
        text = "(too long to list)"
    else:
        text = " ".join(f"{name}={_start(value)}" for name, value in summary.args.items())
    if summary.wait:
        deadline = summary.wait.deadline
        text += f"  ({summary.wait.in_words(iso(deadline) if deadline else None)})"
    if summary.error:
        text += f"  ! {summary.error}"
    return job.id, job.state, job.queue, job.worker, iso(job.inserted_at), text.strip()


def _as_json(summary: Summary) -> dict[str, Any]:
    fields = {name: getattr(summary.job, name) for name in _LISTED}
    if summary.wait:
        fields["waiting_for"] = summary.wait.as_json()
    return fields | {"args": summary.args, "error": summary.error}


def _start(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= MAX_VALUE_CHARACTERS else f"{text[:MAX_VALUE_CHARACTERS]}…"
