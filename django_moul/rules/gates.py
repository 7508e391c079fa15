"""Gates, at which jobs are held back for a limit, a pause or a batch that is filling.

A gate is the name that jobs share when one reason to wait applies to them all. A claim *parks* a
job that may not start: it becomes `waiting`, out of the way of other jobs. A recheck of the gate
*releases* as many as may start now, by making them available again.

Releasing takes no lock on the gate, since it breaks no promise to release too many: each job is
judged again when it is claimed. Nor can a wake-up be missed. Parking a job, ending one and taking
one away from its gate each commit with a recheck, and a recheck is acted on only after its commit.
So of two changes that race, the later one's recheck sees both. A recheck that leaves jobs parked
has seen a job that is running or available, which will leave the next, or else plans one itself.
A job whose limit is only a rate leaves its gate as it starts, with a recheck if it sees any parked.

Gates are read together, a thousand in the same statements as one. Only a gate that several lanes
share needs statements of its own.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django_moul.core import due, transitions
from django_moul.core.rules import Workers
from django_moul.db import Database
from django_moul.options import PLAIN_LANE
from django_moul.rules import fairness, limits, pauses
from django_moul.rules.limits import Allowance, Limit

MOST_RELEASED = 200  # Jobs made available at once. Claiming them releases the next.
_UNLIMITED = Allowance(MOST_RELEASED, grows_in=None, has_parked=True)

ORDER = "priority, lane, scheduled_at, sequence"
# As a parameter, the state cannot draw PostgreSQL to its own index, which does not have the gate.
_AT_GATE = "moul_job @index(moul_gated) WHERE state = ? AND gate = ?"


class Position(NamedTuple):
    """Where a job stands at its gate. Positions in one lane sort in claim order."""

    priority: int
    lane: str
    scheduled_at: Any
    sequence: int
    id: str
    gate: str
    queue: str
    worker: str


_COLUMNS = ", ".join(Position._fields)


# Reading


def positions(db: Database, ids: list[str]) -> list[Position]:
    rows = db.many_rows(_COLUMNS, "@by_id(moul_job) WHERE id @in_list", ids) if ids else []
    return [Position(*row) for row in rows]


def first_at(
    db: Database,
    keys: Sequence[tuple[Any, ...]],
    where: str = "queue = ?",
    order: str = ORDER,
    most: int = 1,
) -> list[Position]:
    """The first jobs for each key, which is a state, a gate and then the parameters of `where`."""
    rows = db.fronts(_COLUMNS, f"{_AT_GATE} AND {where}", order, keys, most)
    return [Position(*row) for row in rows]


def first_parked(db: Database, gates: Collection[str]) -> Iterator[list[Position]]:
    """The first parked job at each gate, for one queue after another."""
    queue = ""
    while True:
        keys = [("waiting", gate, queue) for gate in gates]
        firsts = first_at(db, keys, "queue > ?", f"queue, {ORDER}")
        if not firsts:
            return
        queue = min(first.queue for first in firsts)
        yield [first for first in firsts if first.queue == queue]
        gates = [first.gate for first in firsts]


# Releasing


def release(db: Database, gates: set[str], workers: Workers) -> None:
    """Make parked jobs available: in each queue, as another may be paused or have no node."""
    chosen = []
    next_look = {}
    now = transitions.now()
    for firsts in first_parked(db, gates - pauses.closed(db, gates)):
        limit_of = _limits_of(firsts, workers)
        limited = [first.id for first in firsts if first.gate in limit_of]
        allowances = {first.gate: _UNLIMITED for first in firsts if first.gate not in limit_of}
        # If a job has left its gate since, whatever took it has seen to those behind it.
        allowances |= limits.allowances(db, limit_of, limited)
        # Gates are read together to one depth, so those of a wide limit are kept from the others.
        counts: dict[Limit | None, dict[str, int]] = defaultdict(dict)
        for gate, allowance in allowances.items():
            if allowance.jobs > 0:
                counts[limit_of.get(gate)][gate] = min(allowance.jobs, MOST_RELEASED)
            elif allowance.grows_in is not None:
                next_look[gate] = now + timedelta(seconds=allowance.grows_in)
        for alike in counts.values():
            chosen += _parked_in_front(db, firsts[0].queue, alike)
    make_available(db, chosen)
    recheck_by(db, next_look)


def _limits_of(firsts: list[Position], workers: Workers) -> dict[str, Limit]:
    """The limit that today's code gives the first job at each gate, if it still has one."""
    by_gate = {}
    for first in firsts:
        worker = None if pauses.is_pause(first.gate) else workers[first.worker]
        if worker and worker.limit:
            by_gate[first.gate] = worker.limit
    return by_gate


def _parked_in_front(db: Database, queue: str, counts: dict[str, int]) -> list[Position]:
    """The parked jobs among the first few at each gate, counting those that are available."""
    keys = [(state, gate, queue) for gate in counts for state in ("waiting", "available")]
    rows = db.fronts(
        f"state, {_COLUMNS}", f"{_AT_GATE} AND queue = ?", ORDER, keys, max(counts.values())
    )
    waiting: dict[str, list[Position]] = defaultdict(list)
    available: dict[str, list[Position]] = defaultdict(list)
    for state, *columns in rows:
        job = Position(*columns)
        (waiting if state == "waiting" else available)[job.gate].append(job)

    # Within a priority, jobs that have a `fair` key come first.
    fair = [jobs[0] for jobs in waiting.values() if jobs[0].lane != PLAIN_LANE]
    lanes = [("waiting", job.gate, queue, job.priority, job.lane) for job in fair]
    shared = {job.gate for job in first_at(db, lanes, "queue = ? AND priority = ? AND lane > ?")}

    chosen: list[Position] = []
    for gate, jobs in waiting.items():
        count = counts[gate]
        if jobs[0].lane == PLAIN_LANE:
            chosen += set(sorted(jobs + available[gate])[:count]).intersection(jobs)
            continue
        priority = jobs[0].priority
        count -= sum(job.priority <= priority for job in available[gate])
        if count > 0 and gate in shared:
            chosen += positions(db, fairness.next_at_gate(db, gate, queue, priority, count))
        elif count > 0:
            chosen += [job for job in jobs[:count] if job.priority == priority]
    return chosen


def make_available(db: Database, parked: list[Position]) -> int:
    """Release and count those of these jobs that are still parked. Come back for locked ones."""
    gate_of = {job.id: job.gate for job in parked if job.gate}
    rows = transitions.lock(db, gate_of, "@skip_locked")
    released = [row for row in rows if row.state == "waiting" and row.gate == gate_of[row.id]]
    queues = {row.queue for row in released}
    db.wake_all([queue for queue in queues if not due.has_backlog(db, queue)])
    db.update([row.id for row in released], state="available")
    locked = gate_of.keys() - {row.id for row in rows}
    soon = transitions.now() + timedelta(seconds=transitions.SOON)
    recheck_by(db, {gate_of[job_id]: soon for job_id in locked})
    return len(released)


def recheck_by(db: Database, times: Mapping[str, datetime]) -> None:
    """Have each gate rechecked by its time, unless that is planned already.

    Each recheck leads to the next, so a second would never die out. A long wait takes several,
    since a distant recheck means that the clock has gone back.
    """
    if not times:
        return
    now = transitions.now()
    sql = """SELECT subject, MIN(due_at) FROM moul_recheck @index(moul_gate_rechecks)
        WHERE kind = 'gate' AND subject @in_list AND due_at > ? GROUP BY subject"""
    planned = {gate: db.moment(at) for gate, at in db.rows(sql, list(times), now)}
    latest = now + timedelta(seconds=due.LONGEST_RECHECK_SECONDS)
    wanted = {gate: min(at, latest) for gate, at in times.items()}
    missing = {gate: at for gate, at in wanted.items() if gate not in planned or at < planned[gate]}
    transitions.store_rechecks(db, [("gate", gate, at) for gate, at in missing.items()])
