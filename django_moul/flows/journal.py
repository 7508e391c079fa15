"""A job's journal, as it is stored: an entry for each answer that its handler has been given.

Only the holder of a job's lock writes its journal, and an attempt must also still own the job.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import astuple

from django_moul import validation
from django_moul.core import transitions
from django_moul.core.outcomes import Claim
from django_moul.db import Database, chunks
from django_moul.exceptions import ClaimLost

Kind = Literal[
    "step", "failure", "patch", "each", "cursor", "enqueue", "undo", "sleep", "event", "children"
]
WAITS = ("sleep", "event", "children")

NAME = validation.text(
    r"(?!\s)[^\0\ud800-\udfff]{1,190}(?<!\s)",
    "a name of up to 190 characters, with no NUL and no space at either end",
)

SHORT = 2**12  # A longer value is read by the handler that needs it, and not with the claim.
LEFT_OUT = ""  # Stands for such a value. No JSON is empty.


class Entry(Struct, gc=False):
    """A row of `moul_step`. The model `Step` says what the columns hold."""

    job_id: str
    position: int
    name: str
    kind: Kind
    value: str = "null"
    types: str | None = None
    error: str | None = None
    children: int | None = None
    run_when: str | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    deadline: datetime | None = None
    # No handler needs these, so they are not read.
    event_id: int | None = None
    scope: str | None = None
    event_names: str | None = None
    prepared: str | None = None

    @property
    def is_open(self) -> bool:
        return self.finished_at is None


_VALUE = "COALESCE(value, 'null')"  # `loaddata` restores JSON's null as SQL's NULL.
_IS_LONG = f"(@length(value) > {SHORT} OR @length(types) > {SHORT})"
_COLUMNS = f"""job_id, position, name, kind,
    CASE WHEN {_IS_LONG} THEN '{LEFT_OUT}' ELSE {_VALUE} END,
    CASE WHEN {_IS_LONG} THEN NULL ELSE types END,
    error, children, run_when, started_at, finished_at, deadline"""


def read(db: Database, ids: list[str]) -> dict[str, list[Entry]]:
    """The journals of these jobs, in order, without their long values."""
    journals = defaultdict(list)
    rows = db.many_rows(_COLUMNS, "moul_step WHERE job_id @in_list", ids)
    for *columns, started_at, finished_at, deadline in rows:
        entry = Entry(*columns)
        entry.started_at = started_at and db.moment(started_at)
        entry.finished_at = finished_at and db.moment(finished_at)
        entry.deadline = deadline and db.moment(deadline)
        journals[entry.job_id].append(entry)
    for entries in journals.values():
        entries.sort(key=lambda entry: entry.position)
    return journals


def read_long_values(db: Database, job_id: str, entries: Iterable[Entry]) -> None:
    """Fill in what `read` left out of a job's entries."""
    wanted = {entry.position: entry for entry in entries if entry.value == LEFT_OUT}
    sql = f"SELECT position, types, {_VALUE} FROM moul_step WHERE job_id = ? AND position @in_list"
    for positions in chunks(wanted):
        for position, types, value in db.rows(sql, job_id, positions):
            wanted[position].types = types
            wanted[position].value = value


def lock_own(db: Database, job: Claim) -> transitions.Row:
    """Lock a job, provided that it is still this attempt's."""
    rows = transitions.lock(db, [job.id])
    if [row.claim for row in rows] != [job.token]:
        raise ClaimLost(f"Nothing more is stored for {job.id}, which is no longer ours.")
    return rows[0]


# The jobs must be locked for each of these.


def insert(db: Database, entries: Collection[Entry]) -> None:
    if entries:
        rows = [[db.adapt(value) for value in astuple(entry)] for entry in entries]
        db.insert("moul_step", Entry.__struct_fields__, rows)


def open_waits(db: Database, ids: Collection[str], kind: Kind) -> dict[str, int]:
    """The row of the wait that each of these jobs is in, if that is of this kind."""
    source = "moul_step WHERE job_id @in_list AND kind = ? AND finished_at IS NULL"
    return dict(sorted(db.many_rows("job_id, id", source, list(ids), kind))) if ids else {}


def answer(db: Database, answers: dict[Any, dict[str, Any]]) -> None:
    """End waits, given the new values of their columns by row."""
    ended = {"finished_at": transitions.now()}
    if answers:
        transitions.write(db, "moul_step", {row: ended | new for row, new in answers.items()})


def forget(db: Database, job_id: str, first_row: int) -> None:
    """Delete an entry, and all that were stored after it."""
    db.execute("DELETE FROM moul_step WHERE job_id = ? AND id >= ?", job_id, first_row)


def count_attempts_afresh(db: Database, job: Claim) -> None:
    """Make the running attempt the first, so that a long flow does not die of rare failures."""
    # A job on its first attempt could expire, which is meant only for one that never started.
    db.update([job.id], attempt=1, expires_at=None)
    db.afterwards(lambda: setattr(job, "attempt", 1))
