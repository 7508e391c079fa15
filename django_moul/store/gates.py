"""Holding jobs back, for a limit or for a paused worker.

A job that meets a closed gate is parked as `waiting`, out of the way of other jobs. Whenever a job
of that gate moves, or its rate allows, a node lets as many back as there is room for. Only the
check at claim time is relied on to keep a limit, and nodes make it in turn.
"""

from collections import defaultdict
from collections.abc import Mapping
from datetime import timedelta
from typing import Protocol

from django_moul import conf
from django_moul.store import changes, limits, pauses
from django_moul.store.claims import Claim
from django_moul.store.databases import BATCH, Database
from django_moul.store.limits import Limit

MARGIN = 0.005  # From a slot taking a job to its handler's first line.


class Declared(Protocol):
    @property
    def limit(self) -> Limit | None: ...

    def gate(self, args: str) -> str | None: ...


Workers = Mapping[str, Declared | None]


def admit(db: Database, jobs: list[Claim], workers: Workers, paused: set[str]) -> list[Claim]:
    """Park the jobs that may not start, and return the others. `paused` is a hint, by worker."""
    db.take_turn()
    paused = paused and pauses.paused(db).get(jobs[0].queue, set()) & paused
    changed, by_gate = {}, {}
    for job in jobs:
        worker, gate = workers[job.worker], None
        if job.worker in paused:
            gate = pauses.gate(job.queue, job.worker)
        elif worker and worker.limit and (gate := worker.gate(job.args)):
            by_gate[gate] = job.limit = worker.limit
        if gate != job.gate:
            changed[job.id] = job.gate
        job.gate = gate
    left = {gate: room.jobs for gate, room in limits.room(db, by_gate).items()}
    admitted, parked = list[Claim](), list[Claim]()
    for job in jobs:
        if job.gate in left:
            left[job.gate] -= 1
        (admitted if not job.gate or left.get(job.gate, -1) >= 0 else parked).append(job)
    db.update(changed, gate={job.id: job.gate for job in jobs})
    db.update([job.id for job in parked], state="waiting")
    # A running limit needs no note: the jobs that fill it will each leave one.
    timed = {gate for gate, limit in by_gate.items() if limit.rate}
    changes.recheck(db, "gate", timed | {gate for gate in changed.values() if gate})
    return admitted


def spend(db: Database, jobs: list[Claim]) -> None:
    """Count these jobs against their rates, as if they started at the last possible moment."""
    if rated := [(job, job.limit.period) for job in jobs if job.limit and job.limit.rate]:
        latest = db.clock() + conf.settings().lease
        rows = [(job.gate, job.token, latest + period) for job, period in rated]
        db.insert("moul_rate_use", ("gate", "claim", "ends"), rows)


def note_started(db: Database, jobs: list[Claim], margin: float = MARGIN) -> None:
    """Every job of these claims has started by now, so their periods can run from now."""
    claims = defaultdict(set)
    for job in jobs:
        assert job.limit
        claims[job.token, job.limit.period].add(job.gate)
    started = db.clock() + margin
    for (token, period), gates in claims.items():
        sql = "UPDATE moul_rate_use SET ends = ? WHERE claim = ? AND gate IN ?"
        db.execute(sql, started + period, token, list(gates))


def release(db: Database, gates: set[str], workers: Workers) -> None:
    """Let parked jobs back: in each queue, as another may be paused or have no node."""
    source = "moul_job BY moul_gated WHERE gate = ? AND state = 'waiting'"
    lines = {gate: queues for gate in gates if (queues := db.distinct("queue", source, gate))}
    for gate in pauses.closed(db, list(lines)):
        del lines[gate]
    source += " AND queue = ? ORDER BY priority, scheduled_at, sequence LIMIT ?"
    by_gate = {}
    for gate, queues in lines.items():
        for name in db.column(f"SELECT worker FROM {source}", gate, queues[0], 1):
            if not pauses.is_pause(gate) and (worker := workers[name]) and worker.limit:
                by_gate[gate] = worker.limit
    rooms, now = limits.room(db, by_gate), changes.now()
    for gate, queues in lines.items():
        room = rooms.get(gate, limits.Room(BATCH, 0))
        again_in = room.grows_in if room.jobs <= 0 or gate not in rooms else None
        for queue in queues:
            wanted = room.jobs - (_let_back_already(db, gate, queue) if gate in rooms else 0)
            if wanted > 0:
                ids = db.column(f"SELECT id FROM {source}", gate, queue, min(wanted, BATCH))
                rows = changes.lock(db, ids, "SKIP LOCKED")
                db.update([row.id for row in rows if row.state == "waiting"], state="available")
                db.wake(queue)
                if len(rows) < len(ids) or wanted > len(ids) == BATCH:
                    again_in = 0.05
        if again_in is not None:
            changes.recheck(db, "gate", [gate], now + timedelta(seconds=again_in))


def _let_back_already(db: Database, gate: str, queue: str) -> int:
    sql = """SELECT COUNT(*) FROM moul_job BY moul_gated
        WHERE gate = ? AND state = 'available' AND queue = ?"""
    return int(db.column(sql, gate, queue)[0])
