"""Arguments that are too long to be carried along with their job's row.

SQLite rewrites a whole row when any column changes length, as one does at each claim and outcome.
So there long arguments go in a table of their own, and the job's column holds a marker in their
place. `Job.args` and its lookups follow the marker. The servers do much the same by themselves.
"""

from itertools import accumulate
from typing import Any

from django_moul.fields import STORED_APART
from django_moul.store.databases import Database
from django_moul.store.outcomes import LONG_CHARACTERS, Claim

MOST_AHEAD_BYTES = 2**24  # The long arguments that one claim may read ahead of the free slots.

# Raw SQL reads a job's arguments through this.
IN_FULL = f"""CASE WHEN args != '{STORED_APART}' THEN args
    ELSE (SELECT apart.args FROM moul_long_arguments apart WHERE job_id = moul_job.id) END"""


def go_apart(db: Database, args: str) -> bool:
    return db.rewrites_whole_rows and len(args) >= LONG_CHARACTERS


def store_apart(db: Database, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Store the long arguments of these new jobs, and return the rows to insert for the jobs."""
    if not db.rewrites_whole_rows:
        return rows
    rows = rows.copy()
    for place, row in enumerate(rows):
        if len(row["args"]) >= LONG_CHARACTERS:
            sql = "REPLACE INTO moul_long_arguments (job_id, args) VALUES (?, ?)"
            db.execute(sql, row["id"], row["args"])
            rows[place] = row | {"args": STORED_APART}
    return rows


def read(db: Database, ids: list[str]) -> dict[str, str]:
    """These jobs' arguments, wherever they are."""
    sql = f"SELECT id, {IN_FULL} FROM @by_id(moul_job) WHERE id @in_list"
    return dict(db.rows(sql, ids))


def count_readable_ahead(db: Database, jobs: list[Claim]) -> int:
    """How many of these jobs, from the first, have arguments that may be read ahead."""
    long = [job for job in jobs if not job.args]
    if not long:
        return len(jobs)
    if db.has_one_writer:  # The site would wait for the write lock while we read.
        return jobs.index(long[0])
    sql = "SELECT id, @length(args) FROM @by_id(moul_job) WHERE id @in_list"
    lengths = dict(db.rows(sql, [job.id for job in long]))
    totals = accumulate(lengths.get(job.id, 0) for job in jobs)
    return sum(total <= MOST_AHEAD_BYTES for total in totals)


def fill_in(db: Database, jobs: list[Claim]) -> None:
    """Give their arguments to the jobs that were claimed without them."""
    long = {job.id: job for job in jobs if not job.args}
    if long:
        for job_id, args in read(db, list(long)).items():
            long[job_id].args = args


def delete_unused(db: Database) -> None:
    """Delete what is left when the project overwrites a job's arguments, perhaps to erase them."""
    if db.rewrites_whole_rows:
        unused = db.column(
            f"""SELECT job_id FROM moul_long_arguments WHERE NOT EXISTS
            (SELECT 1 FROM moul_job WHERE id = job_id AND args = '{STORED_APART}')"""
        )
        if unused:
            db.execute("DELETE FROM moul_long_arguments WHERE job_id @in_list", unused)
