"""Paused queues and workers.

Nodes claim nothing from a paused queue. A paused worker's jobs are parked at a gate of their own
(see `gates`), out of the way of the queue's other jobs. Parking and resuming each commit with a
recheck of that gate, so no job stays parked, whichever of the two commits last.
"""

from collections import defaultdict

from django_moul import models, options, validation
from django_moul.core import transitions
from django_moul.core.outcomes import Claim
from django_moul.core.rules import Request, Rule
from django_moul.db import Database, database
from django_moul.fields import as_django_time
from django_moul.rules import limits

_PREFIX = "pause:"
_CHECKS = {"queue": options.queue_name, "worker": options.worker_name}


def pause(queue: str, worker: str | None = None) -> bool:
    """Start no more jobs of a queue, or of one worker in it. False if that was so already."""
    validation.clean({"queue": queue or "", "worker": worker}, _CHECKS, "option")
    db = database()
    with db.transaction():
        fields = {"queue": queue, "worker": worker, "paused_at": as_django_time(transitions.now())}
        _, created = models.Pause.objects.get_or_create(gate=gate(queue, worker), defaults=fields)
        db.wake()
    return created


def resume(queue: str, worker: str | None = None) -> bool:
    """Undo the `pause` that had these arguments. False if there was none."""
    validation.clean({"queue": queue or "", "worker": worker}, _CHECKS, "option")
    db = database()
    with db.transaction():
        deleted, _ = models.Pause.objects.filter(gate=gate(queue, worker)).delete()
        transitions.recheck(db, "gate", [gate(queue, worker)])
        db.wake()
    return bool(deleted)


class Pauses(Rule):
    probe = "SELECT 1 FROM moul_pause LIMIT 1"
    _paused: dict[str, set[str]] = {}  # As of the last poll.

    def closed_queues(self, db: Database, has_found: bool) -> set[str]:
        self._paused = paused(db) if has_found else {}
        return {queue for queue, workers in self._paused.items() if "" in workers}

    def admit(self, request: Request, jobs: list[Claim]) -> list[Claim]:
        db = request.db
        workers = self._paused.get(request.queue)
        if not workers or not any(job.worker in workers for job in jobs):
            return jobs
        # After a resume, we would otherwise park and release the same jobs until the next poll.
        workers = paused(db).get(request.queue, set())
        held = [job for job in jobs if job.worker in workers]
        by_gate = defaultdict(list)
        for job in held:
            by_gate[gate(job.queue, job.worker)].append(job.id)
        db.update_groups("gate", by_gate, state="waiting")
        transitions.recheck(db, "gate", {job.gate for job in held if job.gate}.union(by_gate))
        return [job for job in jobs if job.worker not in workers]


def paused(db: Database) -> dict[str, set[str]]:
    """Paused workers by queue. The empty name stands for the whole queue."""
    found: dict[str, set[str]] = {}
    for queue, worker in db.rows("SELECT queue, worker FROM moul_pause"):
        found.setdefault(queue, set()).add(worker or "")
    return found


def gate(queue: str, worker: str | None) -> str:
    return _PREFIX + limits.digest(queue, worker or "")


def is_pause(gate: str) -> bool:
    return gate.startswith(_PREFIX)


def closed(db: Database, gates: set[str]) -> set[str]:
    """Which of these gates are pauses that are still in force."""
    pauses = [gate for gate in gates if is_pause(gate)]
    sql = "SELECT gate FROM moul_pause WHERE gate @in_list"
    return set(db.column(sql, pauses)) if pauses else set()
