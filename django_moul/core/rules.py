"""How a feature takes part in a claim. `engine/features.py` lists the rules, in order."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum
from typing import TYPE_CHECKING, Any

from django_moul.core.outcomes import COLUMNS, Claim, Outcome
from django_moul.db import Database

if TYPE_CHECKING:
    from django_moul.jobs.worker import Worker

# By name. None stands for a worker that this node cannot run.
Workers = Mapping[str, "Worker[..., Any] | None"]

# This index holds only suspects. The subquery keeps PostgreSQL from the state's own, larger one.
SUSPECTS = "moul_job @index(moul_suspect) WHERE suspect = TRUE AND state = (SELECT '{}')"
_AVAILABLE = "moul_job @index(moul_available) WHERE state = 'available'"
_HEAD = "AND queue = ? ORDER BY priority, lane, scheduled_at, sequence LIMIT ? @skip_locked"


class Among(Enum):
    """The jobs that a node chooses from, as SQL."""

    ALL = _AVAILABLE
    SUSPECTS = SUSPECTS.format("available")
    OTHERS = f"{_AVAILABLE} AND suspect IS NULL"


@dataclass(frozen=True, kw_only=True)
class Request:
    """One claim on one queue, within the node's transaction."""

    db: Database
    queue: str
    token: int
    now: datetime
    among: Among
    flush: bool  # No more jobs are expected, so none should wait for others.
    # The jobs that a rule cannot judge while another node is deciding. They stay in the queue.
    put_off: list[Claim] = field(default_factory=list)

    def read(self, source: str, *params: object) -> list[Claim]:
        rows = self.db.many_rows(COLUMNS, source, *params)
        return [Claim(self.token, self.queue, *row) for row in rows]

    def head(self, count: int) -> list[Claim]:
        """Lock the first jobs of the queue."""
        return self.read(f"{self.among.value} {_HEAD}", self.queue, count)


class Rule:
    """Has a say in which jobs start, and when. A rule overrides only the methods that it needs.

    Each node has its own instance, which only its dispatcher calls. Every job passes through every
    rule, so a method is given all of a claim's jobs at once. It must send no statement unless one
    of them concerns it.
    """

    probe = ""  # A query for one value or none. Each poll sends it as a part of its own statement.

    def __init__(self, node: str, workers: Workers) -> None:
        self.node = node
        self.workers = workers

    def closed_queues(self, db: Database, has_found: bool) -> set[str]:
        """The queues from which nothing is to be claimed. A poll asks this, after the `probe`."""
        return set()

    def prepare(self) -> None:
        """Called between claims, with no lock held. Only this may run the project's code."""

    # A claim calls these in this order, with the jobs locked.

    def pick(self, request: Request, count: int) -> list[Claim] | None:
        """Lock the jobs to offer instead of the queue's head. None leaves that to others."""
        return None

    def unprepared(self, jobs: list[Claim]) -> list[Claim]:
        """Which of these jobs, in order, it cannot judge until `prepare` has been called."""
        return []

    def admit(self, request: Request, jobs: list[Claim]) -> list[Claim]:
        """The jobs that may start. Move the others to another state, or add them to `put_off`.

        A job that is admitted may still be left in the queue, so spend nothing on it yet.
        """
        return jobs

    def needing_slots(self, request: Request, jobs: list[Claim]) -> list[Claim]:
        """Which of these jobs, in order, must not be claimed until a slot is free for them."""
        return []

    def start(self, request: Request, jobs: list[Claim]) -> list[Claim]:
        """The jobs that do start. Merge them here, or spend what they cost."""
        return jobs

    # These follow in later transactions.

    def note_started(self, db: Database, jobs: list[Claim], by: float) -> None:
        """Jobs whose `reports_start` was set had begun by this time on the database's clock."""

    def note_outcomes(self, outcomes: list[Outcome]) -> None:
        """These have been recorded."""
