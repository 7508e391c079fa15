"""Holding jobs back, for a limit or for a paused worker.

A gate is the name that jobs share when one limit, or one pause, applies to them all. A job that
meets a closed gate is parked as `waiting`, out of the way of other jobs. Whenever a job of that
gate changes state, or its rate allows, a node rechecks the gate and makes as many available again
as may start. Only the check at claim time is relied on to keep a limit, and nodes make it
one at a time, under `lock_scheduler`.

No job is stranded, because a gate with parked jobs always has a job that is running, a job that is
available in the same queue, or a recheck.
"""

from collections import defaultdict
from datetime import timedelta
from functools import cache, partial
from typing import Any, NamedTuple

from django_moul import conf
from django_moul.core import transitions
from django_moul.core.due import LONGEST_RECHECK_SECONDS
from django_moul.core.outcomes import Claim
from django_moul.core.rules import Request, Rule, Workers
from django_moul.db import Database
from django_moul.db.base import LANE_ORDER
from django_moul.options import PLAIN_LANE
from django_moul.rules import fairness, limits, pauses
from django_moul.rules.deferred_keys import Keys, decodes_own_types
from django_moul.rules.limits import Allowance, Limit

MOST_RELEASED = 200  # Jobs made available at once. Claiming them releases the next.

_ORDER = "priority, lane, scheduled_at, sequence"
# The subquery keeps PostgreSQL from that state's own index, where it would search for the gate.
_GATED = "moul_job @index(moul_gated) WHERE gate = ? AND state = (SELECT '{}')"
_PARKED = _GATED.format("waiting")


class _Position(NamedTuple):
    """Where a job stands at its gate. Positions in one lane sort in claim order."""

    priority: int
    lane: str
    scheduled_at: Any
    sequence: int
    id: str


class Limits(Rule):
    def __init__(self, node: str, workers: Workers) -> None:
        super().__init__(node, workers)
        self._gates = Keys(self._gate_of, self._runs_project_code)

    def _gate_of(self, job: Claim) -> str | None:
        worker = self.workers[job.worker]
        return worker.gate(job.args, job.meta) if worker else None

    def _runs_project_code(self, name: str) -> bool:
        worker = self.workers[name]
        return bool(worker and worker.limit and worker.limit.key) and decodes_own_types(worker)

    def prepare(self) -> None:
        self._gates.work_out()

    def unprepared(self, jobs: list[Claim]) -> list[Claim]:
        return self._gates.unknown(jobs)

    def admit(self, request: Request, jobs: list[Claim]) -> list[Claim]:
        workers = [self.workers[name] for name in {job.worker for job in jobs}]
        is_limited = any(worker and worker.limit for worker in workers)
        if is_limited or [job for job in jobs if job.gate]:
            return _park_beyond_limits(request.db, jobs, self.workers, self._gates)
        return jobs

    def needing_slots(self, request: Request, jobs: list[Claim]) -> list[Claim]:
        """A job counts against its limit from its claim, even while it waits for a slot."""
        return [job for job in jobs if job.gate]


class Rates(Rule):
    def start(self, request: Request, jobs: list[Claim]) -> list[Claim]:
        """Count jobs against their rates, as if they started at the last possible moment."""
        rated = [job for job in jobs if job.gate and self._period(job)]
        if rated:
            latest = request.db.clock() + conf.settings().lease
            rows = [(job.gate, job.token, latest + self._period(job)) for job in rated]
            request.db.insert("moul_rate_use", ("gate", "claim", "ends"), rows)
        for job in rated:
            job.reports_start = True
        return jobs

    def note_started(self, db: Database, jobs: list[Claim], by: float) -> None:
        """Their periods can now run from when they really started."""
        claims = defaultdict(set)
        for job in jobs:
            claims[job.token, self._period(job)].add(job.gate)
        for (token, period), gates in claims.items():
            sql = "UPDATE moul_rate_use SET ends = ? WHERE claim = ? AND gate @in_list"
            db.execute(sql, by + period, token, list(gates))

    def _period(self, job: Claim) -> int:
        """0 if the job has no rate."""
        worker = self.workers[job.worker]
        return worker.limit.period if worker and worker.limit else 0


def _park_beyond_limits(
    db: Database, jobs: list[Claim], workers: Workers, gates: Keys[str | None]
) -> list[Claim]:
    """Park the jobs that may not start, and return the others."""
    db.lock_scheduler()
    by_gate, to_recheck = _assign_gates(db, jobs, workers, gates)
    left = {gate: allowance.jobs for gate, allowance in limits.allowances(db, by_gate).items()}
    behind, with_parked = _behind_parked_jobs(db, jobs, left)
    admitted = []
    parked = []
    for job in jobs:
        if not job.gate:
            admitted.append(job)
        elif left.get(job.gate, 0) > 0 and job.id not in behind:
            left[job.gate] -= 1
            admitted.append(job)
        else:
            parked.append(job.id)
            with_parked.add(job.gate)
    db.update(parked, state="waiting")
    # A running limit that is full needs no recheck: the jobs that fill it will each leave one.
    to_recheck |= {
        gate for gate in with_parked & by_gate.keys() if left[gate] > 0 or by_gate[gate].rate
    }
    transitions.recheck(db, "gate", to_recheck)
    return admitted


def _assign_gates(
    db: Database, jobs: list[Claim], workers: Workers, gates: Keys[str | None]
) -> tuple[dict[str, Limit], set[str]]:
    """Today's code decides a job's gate. Returns the limits by gate, and the gates left behind."""
    by_gate = {}
    changed = {}
    former = set()
    for job in jobs:
        worker = workers[job.worker]
        gate = None
        if worker and worker.limit:
            gate = gates[job]
            if gate:
                by_gate[gate] = worker.limit
        if gate != job.gate:
            if job.gate:
                former.add(job.gate)
            changed[job.id] = job.gate = gate
    new = set(changed.values())
    db.update(changed, gate=new.pop() if len(new) == 1 else changed)
    return by_gate, former


def _behind_parked_jobs(
    db: Database, jobs: list[Claim], left: dict[str, int]
) -> tuple[set[str], set[str]]:
    """The jobs that would overtake a parked job, and which of these gates have any parked."""
    queue = jobs[0].queue
    fronts = {gate: _first_at(db, gate, "waiting", queue, 1) for gate in left}
    first_parked = {gate: front[0] for gate, front in fronts.items() if front}
    open_gates = {gate for gate in first_parked if left[gate] > 0}
    gate_of = {job.id: job.gate for job in jobs if job.gate and job.gate in open_gates}
    sql = f"SELECT {_ORDER}, id FROM @by_id(moul_job) WHERE id @in_list"
    rows = db.rows(sql, list(gate_of)) if gate_of else []
    first_in_lane = cache(partial(_first_in_lane, db, queue))
    behind = set()
    for position in map(_Position._make, rows):
        gate = gate_of[position.id]
        first = first_parked[gate]
        rival: _Position | None = first
        if first.priority == position.priority and first.lane != position.lane:
            # Lanes are served in rotation, so only a job of its own lane can be ahead of it.
            rival = first_in_lane(gate, position.priority, position.lane)
        if rival and rival < position:
            behind.add(position.id)
    return behind, set(first_parked)


def _first_in_lane(
    db: Database, queue: str, gate: str, priority: int, lane: str
) -> _Position | None:
    source = f"{_PARKED} AND queue = ? AND priority = ? AND lane = ? {LANE_ORDER} LIMIT 1"
    rows = db.rows(f"SELECT {_ORDER}, id FROM {source}", gate, queue, priority, lane)
    return _Position(*rows[0]) if rows else None


def release(db: Database, gates: set[str], workers: Workers) -> None:
    """Make parked jobs available: in each queue, as another may be paused or have no node."""
    not_paused = gates.difference(pauses.closed(db, list(gates)))
    parked_in = {gate: db.distinct("queue", _PARKED, gate) for gate in not_paused}
    parked_in = {gate: queues for gate, queues in parked_in.items() if queues}
    allowances = limits.allowances(db, _limits_of(db, parked_in, workers))
    released: dict[str, str] = {}  # Gates, by job.
    delays = {}
    for gate, queues in parked_in.items():
        allowance = allowances.get(gate, Allowance(MOST_RELEASED, None))
        if allowance.jobs > 0:
            for queue in queues:
                ids = _parked_in_front(db, gate, queue, min(allowance.jobs, MOST_RELEASED))
                released |= dict.fromkeys(ids, gate)
        elif allowance.grows_in is not None:
            delays[gate] = min(allowance.grows_in, LONGEST_RECHECK_SECONDS)
    rows = transitions.lock(db, released, "@skip_locked") if released else []
    db.update([row.id for row in rows if row.state == "waiting"], state="available")
    db.wake_all({row.queue for row in rows})
    for locked in released.keys() - {row.id for row in rows}:
        delays[released[locked]] = transitions.SOON
    for gate, delay in delays.items():
        _recheck_within(db, gate, delay)


def _limits_of(db: Database, parked_in: dict[str, list[str]], workers: Workers) -> dict[str, Limit]:
    """The limit that today's code gives the first job at each gate, if it still has one."""
    by_gate = {}
    sql = f"SELECT worker FROM {_PARKED} AND queue = ? ORDER BY {_ORDER} LIMIT 1"
    for gate, queues in parked_in.items():
        if not pauses.is_pause(gate):
            for name in db.column(sql, gate, queues[0]):
                worker = workers[name]
                if worker and worker.limit:
                    by_gate[gate] = worker.limit
    return by_gate


def _recheck_within(db: Database, gate: str, seconds: float) -> None:
    """Unless one is on its way: each leads to the next, so a second would never die out."""
    now = transitions.now()
    due = now + timedelta(seconds=seconds)
    sql = """SELECT 1 FROM moul_recheck @index(moul_gate_rechecks)
        WHERE kind = 'gate' AND subject = ? AND due_at > ? AND due_at <= ? LIMIT 1"""
    if not db.rows(sql, gate, now, due):
        transitions.recheck(db, "gate", [gate], due)


def _parked_in_front(db: Database, gate: str, queue: str, count: int) -> list[str]:
    """The parked jobs among the first `count` at a gate, counting those that are available."""
    waiting = _first_at(db, gate, "waiting", queue, count)
    available = _first_at(db, gate, "available", queue, count)
    if waiting and waiting[0].lane != PLAIN_LANE:
        priority = waiting[0].priority
        count -= sum(position.priority <= priority for position in available)
        # If they are all locked, the caller finds that out from the first, and tries again soon.
        fair = fairness.next_at_gate(db, _PARKED, gate, queue, priority, count) if count else []
        return fair or [position.id for position in waiting[:count]]
    front = sorted(waiting + available)[:count]
    return [position.id for position in set(front).intersection(waiting)]


def _first_at(db: Database, gate: str, state: str, queue: str, most: int) -> list[_Position]:
    """The first jobs at a gate. Within a priority, those that have a `fair` key come first."""
    source = f"{_GATED.format(state)} AND queue = ? ORDER BY {_ORDER} LIMIT ?"
    rows = db.rows(f"SELECT {_ORDER}, id FROM {source}", gate, queue, most)
    return [_Position(*row) for row in rows]
