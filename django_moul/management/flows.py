"""The subcommands for flows: steps, and retry with --from-step."""

import json
import sys
from argparse import Namespace

from django.core.management.base import BaseCommand, CommandError
from django.db.models import Q

from django_moul.exceptions import InvalidJob
from django_moul.management.terminal import counted, iso, printable, table, write_json
from django_moul.models import Job, JobQuerySet
from django_moul.operate import masked, timeline
from django_moul.operate.timeline import Entry

DEFAULT_LIMIT = 50
MAX_VALUE_CHARACTERS = 80


def list_steps(command: BaseCommand, given: Namespace) -> None:
    job = Job.objects.filter(pk=given.id).first()
    if not job:
        raise CommandError(f"No job has the id {given.id}.")
    limit = given.limit or DEFAULT_LIMIT
    masker = masked.masker_of(job)
    found = timeline.timeline(job, limit + 1)
    entries = [entry.masked(masker) for entry in found[-limit:]]
    notes = command.stderr if given.json else command.stdout
    if len(found) > limit:
        notes.write(f"Only the last {limit:,} are shown; see --limit.", style_func=str)
    if given.json:
        write_json(command, (entry.in_full() for entry in entries))
    elif entries:
        command.stdout.write(table(("WHEN", "STEP", "WHAT"), list(map(_as_row, entries))))
    error = f" {printable(masker.error_line(job.error))}" if job.error else ""
    state = "held" if timeline.is_held(job) else job.state
    notes.write(
        f"{job.id} is {state}{'' if entries else ', and has no steps'}.{error}", style_func=str
    )


def _as_row(entry: Entry) -> tuple[str, str, str]:
    if not entry.finished_at:
        assert entry.started_at
        deadline = iso(entry.deadline) if entry.deadline else None
        return iso(entry.started_at), entry.name, entry.in_words(deadline)
    details = [entry.job_id, entry.error, entry.is_too_long and "(too long to show)"]
    if entry.answer is not None:
        text = json.dumps(entry.answer, ensure_ascii=False)
        details.append(text[:MAX_VALUE_CHARACTERS] + "…" * (len(text) > MAX_VALUE_CHARACTERS))
    text = ": ".join([entry.outcome, *map(str, filter(None, details))])
    return iso(entry.finished_at), entry.name, text


def stuck(jobs: JobQuerySet, given: Namespace) -> list[Job]:
    """The discarded and held jobs that have the step. Any other must be named by its id."""
    dead = Q(state="discarded") & (Q() if given.include_cancelled else Q(cancelled_at=None))
    found = jobs.filter(dead | Q(state="waiting", waits_for="code"), steps__name=given.from_step)
    return list(found.only("id").order_by("id").distinct())


def rerun(command: BaseCommand, jobs: list[Job], given: Namespace) -> None:
    subject = f"{counted(len(jobs), 'job')} in {given.queue} from {given.from_step!r}"
    if given.dry_run:
        command.stdout.write(f"Would rerun up to {subject}.")
        return
    if jobs and not given.noinput:
        _ask(command, subject)
    count = 0
    refused = 0
    for job in jobs:
        try:
            count += job.retry(from_step=given.from_step)
        except InvalidJob as refusal:
            refused += 1
            command.stderr.write(printable(str(refusal)))
    command.stdout.write(f"Reran {counted(count, 'job')} in {given.queue}.")
    if refused:
        raise CommandError(f"{counted(refused, 'job')} could not be rerun.")


def _ask(command: BaseCommand, subject: str) -> None:
    warning = (
        f"This reruns {subject}. That step and all later ones will have their effects again, and "
        "unfinished children started there will be cancelled. It cannot be undone."
    )
    if not sys.stdin.isatty():
        raise CommandError(f"{warning} To go ahead, add --noinput.")
    command.stdout.write(f"{warning}\nType yes to go ahead: ", ending="")
    command.stdout.flush()
    if sys.stdin.readline().strip().lower() != "yes":
        raise CommandError("Nothing was rerun.")
