"""Reading what is new in jobs, for many readers at once. `chunks.py` explains their cursors."""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime
from typing import Any, NamedTuple

from django_moul import serialization
from django_moul.core.transitions import FINISHED
from django_moul.db import Database, chunks
from django_moul.watch.links import Link

PAGE = 250  # The most chunks in one update.
PAGES_PER_QUERY = 500  # SQLite refuses a condition of a thousand parts.

_JOBS = """SELECT id, inserted_at, state, cancelled_at IS NOT NULL, progress,
        CASE WHEN state = 'completed' THEN result END,
        COALESCE((SELECT MIN(number) FROM moul_chunk WHERE job_id = moul_job.id), 1),
        COALESCE((SELECT MAX(number) FROM moul_chunk WHERE job_id = moul_job.id), 0)
    FROM @by_id(moul_job) WHERE id @in_list"""

Update = dict[str, Any]  # What a reader is told. docs/reference/rest.md describes it.


class Reader(NamedTuple):
    link: Link
    cursor: int  # The number of the last chunk that it has. It starts at 0.


class _Job(NamedTuple):
    id: str
    inserted_at: datetime | str
    state: str
    is_cancelled: bool
    progress: str | None
    result: str | None
    first: int  # This and the next are the numbers at the ends of its stream.
    last: int

    def knows(self, cursor: int) -> bool:
        """Whether what a reader has read up to this cursor still stands."""
        return cursor == 0 or self.first <= cursor <= self.last

    def page_after(self, cursor: int) -> "_Page":
        after = max(cursor if self.knows(cursor) else 0, self.first - 1)
        return _Page(self.id, after, min(after + PAGE, self.last))


class _Page(NamedTuple):
    job_id: str
    after: int
    through: int


def read(db: Database, readers: Collection[Reader]) -> dict[Reader, Update]:
    """An update for each reader whose job still exists.

    One query reads the jobs, and another their new chunks. Chunks that are withdrawn or moved in
    between are outside every page, and the readers' next update tells them to start again.
    """
    rows = db.rows(_JOBS, list({reader.link.job_id for reader in readers}))
    by_id = {job.id: job for job in map(_Job._make, rows)}
    jobs = {
        reader: job
        for reader in readers
        if (job := by_id.get(reader.link.job_id)) and reader.link.is_for(db.moment(job.inserted_at))
    }
    pages = {reader: job.page_after(reader.cursor) for reader, job in jobs.items()}
    values = _read_pages(db, set(pages.values()))
    return {
        reader: _update(reader, job, pages[reader], values[job.id]) for reader, job in jobs.items()
    }


def _read_pages(db: Database, pages: set[_Page]) -> dict[str, dict[int, Any]]:
    """The chunks on these pages, by job and then by number."""
    values = defaultdict[str, dict[int, Any]](dict)
    for some in chunks((page for page in pages if page.after < page.through), PAGES_PER_QUERY):
        wanted = " OR ".join(["(job_id = ? AND number > ? AND number <= ?)"] * len(some))
        sql = f"SELECT job_id, number, value FROM moul_chunk WHERE value IS NOT NULL AND ({wanted})"
        for job_id, number, value in db.rows(sql, *(part for page in some for part in page)):
            values[job_id][number] = serialization.loads(value)
    return values


def _update(reader: Reader, job: _Job, page: _Page, values: dict[int, Any]) -> Update:
    numbers = range(page.after + 1, page.through + 1)
    has_more = page.through < job.last
    update = {
        "state": job.state,
        "cancelled": bool(job.is_cancelled),
        "progress": _progress(job),
        "reset": not job.knows(reader.cursor),
        "chunks": [values[number] for number in numbers if number in values],
        "cursor": page.through,
        "more": has_more,
        "finished": job.state in FINISHED and not has_more,
    }
    if reader.link.shows_result and job.state == "completed" and not has_more:
        update["result"] = serialization.loads(job.result or "null")
    return update


def _progress(job: _Job) -> dict[str, Any] | None:
    stored = serialization.loads(job.progress or "null")
    return stored and {key: stored[key] for key in ("done", "total", "message")}


def is_news(update: Update, previous: Update) -> bool:
    return any(update[key] != previous[key] for key in ("state", "cancelled", "progress", "cursor"))
