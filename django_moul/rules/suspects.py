"""Suspects: the jobs that were running when their node died.

One of them may kill the next node too, along with whatever else runs there. So ordinary nodes
pass over them, and a supervisor starts nodes of one slot for them. A job stops being a suspect
when it completes or chooses to wait. In every other way it is an ordinary job.
"""

from collections.abc import Collection

from django_moul.core.rules import SUSPECTS
from django_moul.db import Database
from django_moul.rules import pauses


def waiting(db: Database, served: Collection[str]) -> list[str]:
    """The queues in which a suspect could start now. An empty `served` means every queue."""
    queues = _queues(db, "available", served)
    paused = pauses.paused(db) if queues else {}
    return [queue for queue in queues if "" not in paused.get(queue, ())]


def are_unfinished(db: Database, served: Collection[str]) -> bool:
    return bool(waiting(db, served) or _queues(db, "executing", served))


def _queues(db: Database, state: str, served: Collection[str]) -> list[str]:
    queues = set(db.column(f"SELECT queue FROM {SUSPECTS.format(state)}"))
    return [queue for queue in queues if not served or queue in served]
