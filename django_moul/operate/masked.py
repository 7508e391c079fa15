"""Stored jobs as people may see them: a masker for each, and the rows of a list.

A job's steps are read too. A flow often signs in at one step, and later quotes the token.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models.functions import Substr

from django_moul import serialization
from django_moul.db import chunks, database
from django_moul.fields import AsWritten
from django_moul.masking import LONGEST_STEP_VALUE, Masker
from django_moul.models import Job
from django_moul.operate import timeline
from django_moul.operate.timeline import Entry

# Masking needs all of a job's arguments and result, and a page of the largest would take seconds.
MAX_SUMMARISED_CHARACTERS = 100_000
STEPS_AT_EACH_END = 50  # Of a long flow, so that what is read of one job stays small.

# A join would tempt a planner to scan. A server counts lengths in bytes, up to four a character.
_VALUE = f"""SELECT value FROM moul_step
    WHERE moul_step.id = numbered.id AND @length(value) <= {4 * LONGEST_STEP_VALUE}"""
_STEPS = f"""SELECT job_id, name, kind, ({_VALUE}) FROM (
        SELECT id, job_id, name, kind, COUNT(*) OVER (PARTITION BY job_id) AS total,
            ROW_NUMBER() OVER (PARTITION BY job_id ORDER BY id) AS place
        FROM moul_step WHERE job_id @in_list
    ) AS numbered WHERE place <= {STEPS_AT_EACH_END} OR place > total - {STEPS_AT_EACH_END}"""
_DEAD_LETTERS = f"""SELECT id, queue, worker, attempt, discarded_at, cause, raised_in, error, meta,
        SUBSTR(@args, 1, {MAX_SUMMARISED_CHARACTERS}),
        SUBSTR(result, 1, {MAX_SUMMARISED_CHARACTERS})
    FROM @by_id(moul_job) WHERE id @in_list"""


class DeadLetterRow(NamedTuple):
    id: str
    queue: str
    worker: str
    attempt: int
    discarded_at: datetime
    cause: str
    raised_in: str | None
    error: str | None


class Summary(NamedTuple):
    job: Job  # Without its long columns.
    args: dict[str, Any] | None  # By parameter name. None if they are too long.
    error: str | None
    wait: Entry | None  # What its handler is waiting for.


def masker_of(job: Job) -> Masker:
    return maskers_of([job])[job.id]


def maskers_of(jobs: Collection[Job]) -> dict[str, Masker]:
    """By id, for jobs that are shown in full."""
    steps = step_values(job.id for job in jobs)
    return {
        job.id: Masker(job.worker, job.args, job.meta, job.result, steps[job.id]) for job in jobs
    }


def summaries(ids: list[str]) -> list[Summary]:
    """In the order of the ids, leaving out any job that has been deleted."""
    jobs = Job.objects.defer("args", "result", "errors").annotate(
        start_of_args=Substr(AsWritten("args"), 1, MAX_SUMMARISED_CHARACTERS),
        start_of_result=Substr(AsWritten("result"), 1, MAX_SUMMARISED_CHARACTERS),
    )
    found = jobs.in_bulk(ids)
    waits = timeline.current_waits(found.values())
    steps = step_values(found)
    return [
        _summary(job, job.start_of_args, job.start_of_result, waits.get(id), steps[id])
        for id in ids
        if (job := found.get(id))
    ]


def _summary(
    job: Job, args: str, result: str | None, wait: Entry | None, steps: dict[str, Any]
) -> Summary:
    masker = _masker_unless_cut(job.worker, args, job.meta, result, steps)
    if not masker:
        return Summary(job, None, job.cause, None)
    error = job.error and masker.error_line(job.error)
    return Summary(job, masker.named_args, error, wait and wait.masked(masker))


def dead_letters(ids: list[str]) -> list[DeadLetterRow]:
    """As `summaries`, for a list that may run to every dead job, and so builds no instances.

    A job that has been retried since its id was read is left out too.
    """
    db = database()
    steps = step_values(ids)
    found = {}
    for row in db.rows(_DEAD_LETTERS, ids):
        id, queue, worker, attempt, discarded_at, cause, raised_in, error, meta, args, result = row
        if discarded_at:
            masker = _masker_unless_cut(worker, args, serialization.loads(meta), result, steps[id])
            error = error and masker.error_line(error) if masker else cause
            moment = db.moment(discarded_at)
            found[id] = DeadLetterRow(id, queue, worker, attempt, moment, cause, raised_in, error)
    return [found[id] for id in ids if id in found]


def _masker_unless_cut(
    worker: str, args: str, meta: Any, result: str | None, steps: dict[str, Any]
) -> Masker | None:
    """None if only the start of the JSON was read, since masking needs all of a job's secrets.

    The job's cause can still be shown: that is masked before it is stored.
    """
    result = result or "null"
    if max(len(args), len(result)) >= MAX_SUMMARISED_CHARACTERS:
        return None
    return Masker(worker, serialization.loads(args), meta, serialization.loads(result), steps)


def step_values(ids: Iterable[str]) -> defaultdict[str, dict[str, Any]]:
    """By job, and then by step. A job without steps has an empty dict."""
    found = defaultdict[str, dict[str, Any]](dict)
    for chunk in chunks(ids):
        for job_id, name, kind, value in database().rows(_STEPS, chunk):
            if kind == "failure":  # A step named "card" returns a secret, but its error is none.
                name = f"failure {len(found[job_id])}"
            if value and len(value) <= LONGEST_STEP_VALUE:
                found[job_id][name] = serialization.loads(value)
    return found
