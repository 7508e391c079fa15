"""Storing and reading the values of a job's steps."""

from typing import Any, NamedTuple

from django_moul import serialization
from django_moul.core import transitions
from django_moul.core.outcomes import Claim
from django_moul.core.rules import Request, Rule
from django_moul.db import CHUNK, Database
from django_moul.exceptions import ClaimLost

# One statement stores the steps of many jobs, and so needs no transaction around it. Its parameters
# are the time, and a JSON array that has each step's job id, claim, name and value. A job that is
# lost, cancelled or locked gives a null id, which fails the whole statement. MySQL has none:
# outside its strict mode it would store such a row, and it shares commits by itself.
_INSERT = "INSERT INTO moul_step (finished_at, job_id, name, value)"
_INSERT_TOGETHER = {
    "sqlite": f"""{_INSERT} SELECT ?,
        (SELECT id FROM @by_id(moul_job) WHERE id = json_extract(step.value, '$[0]')
            AND claim = json_extract(step.value, '$[1]') AND cancelled_at IS NULL),
        json_extract(step.value, '$[2]'), json_extract(step.value, '$[3]')
        FROM json_each(?) AS step""",
    "postgresql": f"""{_INSERT} SELECT CAST(? AS timestamptz),
        (SELECT id FROM moul_job WHERE id = step->>0
            AND claim = CAST(step->>1 AS bigint) AND cancelled_at IS NULL @skip_locked),
        step->>2, step->>3
        FROM jsonb_array_elements(CAST(? AS jsonb)) AS step""",
}


class NewStep(NamedTuple):
    job: Claim
    name: str
    value: str  # JSON.


# The workers whose handlers have taken steps in this process. No other job pays for `ReadAhead`.
_workers_with_steps: set[str] = set()

_VALUE = "COALESCE(value, 'null')"  # `loaddata` restores JSON's null as SQL's NULL.
_LONGEST_READ_AHEAD = 2**12  # Characters of one value.


def stored(db: Database, job: Claim) -> dict[str, str]:
    """The values of the job's finished steps, as JSON, by name."""
    _workers_with_steps.add(job.worker)
    return dict(db.rows(f"SELECT name, {_VALUE} FROM moul_step WHERE job_id = ?", job.id))


class ReadAhead(Rule):
    """Reads the steps of jobs that are being claimed, which spares each handler a statement."""

    def start(self, request: Request, jobs: list[Claim]) -> list[Claim]:
        wanted = {job.id: job for job in jobs if job.worker in _workers_with_steps}
        if wanted:
            _read_ahead(request.db, wanted)
        return jobs


def _read_ahead(db: Database, wanted: dict[str, Claim]) -> None:
    """Most jobs have no steps. Any that has many, or long ones, is left to read its own."""
    value = f"CASE WHEN @length(value) > {_LONGEST_READ_AHEAD} THEN NULL ELSE {_VALUE} END"
    source = "moul_step WHERE job_id @in_list LIMIT ?"
    rows = db.many_rows(f"job_id, name, {value}", source, list(wanted), CHUNK)
    if len(rows) == CHUNK:
        return
    found: dict[str, dict[str, Any]] = {job_id: {} for job_id in wanted}
    for job_id, name, value in rows:
        found[job_id][name] = value
    for job_id, values in found.items():
        if None not in values.values():
            wanted[job_id].steps = values


def record(db: Database, step: NewStep) -> bool:
    """Store a step in the caller's transaction, and return whether its job has been cancelled."""
    with db.transaction():
        row = lock_own(db, step.job, step.name)
        insert(db, step)
    return bool(row.cancelled)


def can_record_together(db: Database) -> bool:
    if db.connection.vendor == "sqlite":
        # In any other mode, a handler that is looping over a query would block the commit.
        return db.column("PRAGMA journal_mode") == ["wal"]
    return db.connection.vendor in _INSERT_TOGETHER


def record_together(db: Database, new: list[NewStep]) -> None:
    """Store all of these steps, or raise IntegrityError if a job is lost, cancelled or locked."""
    rows = serialization.dumps([(job.id, job.token, name, value) for job, name, value in new])
    db.execute(_INSERT_TOGETHER[db.connection.vendor], transitions.now(), rows)


def lock_own(db: Database, job: Claim, step: str) -> transitions.Row:
    """Lock a job, provided that it is still this attempt's."""
    rows = transitions.lock(db, [job.id])
    if [row.claim for row in rows] != [job.token]:
        raise ClaimLost(f"Step {step!r} was not recorded: {job.id} is no longer ours.")
    return rows[0]


def insert(db: Database, step: NewStep) -> None:
    """Its job must be locked."""
    row = (step.job.id, step.name, db.adapt(transitions.now()), step.value)
    db.insert("moul_step", ("job_id", "name", "finished_at", "value"), [row])
