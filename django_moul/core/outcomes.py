"""What a node holds while a job is its own, and what it gives back."""

import os
from datetime import datetime
from enum import Enum, auto
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace

from django_moul.core.failures import Failure
from django_moul.db import Database
from django_moul.db.base import LONG_CHARACTERS
from django_moul.options import PLAIN_LANE

# The fields of a `Claim` from `id` to `lane`. Long arguments are left for `claim.read_arguments`.
COLUMNS = f"""id, worker,
    CASE WHEN @length(args) < {LONG_CHARACTERS} THEN args ELSE '' END,
    meta, CASE WHEN state = 'executing' THEN attempt ELSE attempt + 1 END, max_attempts, timeout,
    @epoch(scheduled_at), @epoch(expires_at), unique_key, gate,
    attempted_at IS NULL, run_id, lane"""


class Claim(Struct, gc=False):
    token: int
    queue: str
    id: str
    worker: str
    args: str
    meta: str
    attempt: int
    max_attempts: int
    timeout: float | None
    due: float
    expires: float | None
    unique_key: str | None
    gate: str | None
    is_new: bool = False  # No handler has ever been given this job.
    run_id: str | None = None
    lane: str = PLAIN_LANE  # See `fairness.py`, which needs it to be the last column.
    reports_start: bool = False  # A rule wants to hear when its handler has begun.
    batched_with: "list[Claim] | None" = None  # If it is the first job of a batch, the others.
    journal: list[Any] | None = None  # What a flow has stored; see `flows/journal.py`.


class Ending(Enum):
    COMPLETED = auto()
    FAILED = auto()
    DISCARDED = auto()
    CRASHED = auto()
    # These use no attempt.
    SNOOZED = auto()
    SUSPENDED = auto()
    INTERRUPTED = auto()
    UNSTARTED = auto()
    UNFIT = auto()


FAILURES = (Ending.FAILED, Ending.DISCARDED, Ending.CRASHED)


class Line(Struct, gc=False):
    """A log record of a handler's. `number` counts an attempt's lines, from 1."""

    number: int
    at: float
    level: str
    logger: str
    message: str


class Suspension(Struct):
    """What ended a flow's attempt early: a wait, a restart or changed code. Each is a subclass."""

    step: str

    def put_aside(self, now: datetime) -> dict[str, Any]:
        """The new values of its job's columns."""
        raise NotImplementedError

    @classmethod
    def record(cls, db: Database, by_job: dict[str, Self]) -> None:
        """Store all else for the locked jobs that have just been put aside in this way."""


class Outcome(Struct, gc=False):
    claim: Claim
    ending: Ending
    result: str | None = None
    failure: Failure | None = None
    delay: float = 0
    progress: str | None = None
    waited: float = 0
    ran: float = 0
    signature: int | None = None  # Of the worker that the arguments did not fit.
    suspension: Suspension | None = None
    changes: dict[str, Any] | None = None  # New values of a requeued job's columns.
    is_suspect: bool = False  # It may have caused its node's crash.
    is_recorded: bool = False  # It was committed with the handler's own writes.
    log: list[Line] | None = None  # The lines that are not stored yet.
    parts: "list[Outcome] | None" = None  # For each job of a batch, unless all ended alike.


def is_final(ending: Ending, attempt: int, max_attempts: int) -> bool:
    """Whether a failure sends its job to the dead-letter queue, rather than to a retry."""
    return ending is Ending.DISCARDED or attempt >= max_attempts


def new_token() -> int:
    """What a claim writes into its jobs' `claim` column. Only its holder may record outcomes."""
    return int.from_bytes(os.urandom(8), signed=True)


def members(claims: list[Claim]) -> list[Claim]:
    """Every job that these claims stand for: the first of each batch carries the others."""
    if not [claim for claim in claims if claim.batched_with]:
        return claims
    return [job for claim in claims for job in (claim, *(claim.batched_with or ()))]


def for_each_job(outcomes: list[Outcome]) -> list[Outcome]:
    """These outcomes, with that of each batch replaced by one for each of its jobs."""
    if not [outcome for outcome in outcomes if outcome.claim.batched_with is not None]:
        return outcomes
    return [part for outcome in outcomes for part in _parts(outcome)]


def _parts(whole: Outcome) -> list[Outcome]:
    first = whole.claim
    if first.batched_with is None:
        return [whole]
    jobs = [replace(first, batched_with=None), *first.batched_with]
    parts = whole.parts or [replace(whole, claim=job) for job in jobs]
    share = whole.ran / len(jobs)
    started = first.due + whole.waited
    for part in parts:
        part.ran = share
        part.waited = max(0, started - part.claim.due)
        part.is_recorded = whole.is_recorded
        part.log = whole.log if part.claim.id == first.id else None
    return parts
