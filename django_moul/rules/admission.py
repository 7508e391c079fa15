"""Keeping limits, at the moment when jobs are claimed.

No limit can be breached. A limited job starts only in a claim that holds the lock of its gate, and
that counted the gate's running jobs and recent starts after it took the lock. The lock lasts until
the claim commits, so the next holder counts these jobs too. Whatever happens without the lock can
only lower those counts.

A claim never waits for a gate's lock, so nodes cannot deadlock over them, and one gate does not
hold up another. The jobs of a gate that is locked stay in the queue for another try.
"""

from collections import Counter, defaultdict
from datetime import timedelta

from django_moul import conf
from django_moul.core import transitions
from django_moul.core.outcomes import Claim
from django_moul.core.rules import Request, Rule, Workers
from django_moul.db import Database
from django_moul.rules import gates, limits
from django_moul.rules.deferred_keys import Keys, decodes_own_types
from django_moul.rules.limits import Limit

# A node that has frozen keeps its locks until it is cut off. So after this many tries in a row, the
# jobs of a locked gate are set aside for a while, and those behind them in the queue get through.
MOST_TRIES = 50
SET_ASIDE_FOR = timedelta(seconds=1)


class Limits(Rule):
    def __init__(self, node: str, workers: Workers) -> None:
        super().__init__(node, workers)
        self._gates = Keys(self._gate_of, self._runs_project_code)
        self._tries: dict[str, Counter[str]] = defaultdict(Counter)  # By queue, and locked gate.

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
        if not (is_limited or [job for job in jobs if job.gate]):
            return jobs
        limit_of = self._assign_gates(request.db, jobs)
        ours = request.db.try_lock(limit_of)
        theirs = limit_of.keys() - ours
        self._put_off(request, [job for job in jobs if job.gate in theirs], limit_of)
        jobs = [job for job in jobs if job.gate not in theirs]
        return _park_beyond_limits(request, jobs, {gate: limit_of[gate] for gate in ours})

    def _assign_gates(self, db: Database, jobs: list[Claim]) -> dict[str, Limit]:
        """Today's code decides a job's gate. Returns the limits by gate."""
        limit_of = {}
        moving = defaultdict(list)
        former = set()
        for job in jobs:
            worker = self.workers[job.worker]
            gate = None
            if worker and worker.limit and (gate := self._gates[job]):
                limit_of[gate] = worker.limit
            if gate != job.gate:
                if job.gate:
                    former.add(job.gate)
                moving[gate].append(job.id)
                job.gate = gate
        db.update_groups("gate", moving)
        transitions.recheck(db, "gate", former)
        return limit_of

    def _put_off(self, request: Request, jobs: list[Claim], limit_of: dict[str, Limit]) -> None:
        """Deal with the jobs whose gates another node has locked."""
        before = self._tries[request.queue]
        tries = Counter({job.gate: before[job.gate] + 1 for job in jobs if job.gate})
        self._tries[request.queue] = tries
        stuck = {gate for gate in tries if tries[gate] > MOST_TRIES}
        request.put_off.extend(job for job in jobs if job.gate not in stuck)
        later = request.now + SET_ASIDE_FOR
        # The claim that has the lock will not see these jobs parked. Unless its own jobs count as
        # running, nothing would come back for them, so they are scheduled instead.
        parked = {gate for gate in stuck if limit_of[gate].running}
        request.db.update([job.id for job in jobs if job.gate in parked], state="waiting")
        transitions.recheck(request.db, "gate", parked, later)
        rows = transitions.lock(request.db, [job.id for job in jobs if job.gate in stuck - parked])
        scheduled = {"state": "scheduled", "scheduled_at": later}
        transitions.move(request.db, [(row, scheduled) for row in rows])

    def needing_slots(self, request: Request, jobs: list[Claim]) -> list[Claim]:
        """A job counts against its limit from its claim, even while it waits for a slot."""
        return [job for job in jobs if job.gate]


def _park_beyond_limits(
    request: Request, jobs: list[Claim], limit_of: dict[str, Limit]
) -> list[Claim]:
    """Park the jobs that may not start, and return the others. Their gates are locked."""
    db = request.db
    one_of_each = {job.gate: job.id for job in jobs if job.gate}
    allowances = limits.allowances(db, limit_of, list(one_of_each.values()))
    left = {gate: allowance.jobs for gate, allowance in allowances.items()}
    with_parked = [gate for gate in left if left[gate] > 0 and allowances[gate].has_parked]
    keys = [("waiting", gate, request.queue) for gate in with_parked]
    first_parked = {first.gate: first for first in gates.first_at(db, keys)}
    behind = _behind(db, [job.id for job in jobs if job.gate in first_parked], first_parked)
    admitted = []
    parked = {}
    for job in jobs:
        if not job.gate:
            admitted.append(job)
        elif left[job.gate] > 0 and job.id not in behind:
            left[job.gate] -= 1
            admitted.append(job)
        else:
            parked[job.id] = job.gate
    db.update(parked, state="waiting")
    # Parked jobs need not wait for these to end, unless these have filled a running limit.
    may_follow = {gate for gate in first_parked if left[gate] > 0 or limit_of[gate].rate}
    transitions.recheck(db, "gate", may_follow.union(parked.values()))
    return admitted


def _behind(db: Database, ids: list[str], first_parked: dict[str, gates.Position]) -> set[str]:
    """Those of these jobs that would overtake a parked job."""
    behind = set()
    by_lane = defaultdict(list)
    for job in gates.positions(db, ids):
        first = first_parked[job.gate]
        if first.priority == job.priority and first.lane != job.lane:
            # Lanes are served in rotation, so only a job of its own lane can be ahead of it.
            by_lane["waiting", job.gate, job.queue, job.priority, job.lane].append(job)
        elif first < job:
            behind.add(job.id)
    in_lane = "queue = ? AND priority = ? AND lane = ?"
    for first in gates.first_at(db, list(by_lane), in_lane, "scheduled_at, sequence"):
        jobs = by_lane["waiting", first.gate, first.queue, first.priority, first.lane]
        behind.update(job.id for job in jobs if first < job)
    return behind


class Rates(Rule):
    def start(self, request: Request, jobs: list[Claim]) -> list[Claim]:
        """Count jobs against their rates, as if they started at the last possible moment."""
        rated = self._rated([job for job in jobs if job.gate])
        if rated:
            latest = request.db.clock() + conf.settings().lease
            rows = [(job.gate, _mark(job, limit), latest + limit.period) for job, limit in rated]
            request.db.insert("moul_rate_use", ("gate", "claim", "ends"), rows)
        for job, limit in rated:
            job.reports_start = True
            if not limit.running:
                job.gate = None  # Its end lets no other job through, so it needs no recheck.
        return jobs

    def note_started(self, db: Database, jobs: list[Claim], by: float) -> None:
        """Their periods can now run from when they really started."""
        by_period = defaultdict(set)
        for job, limit in self._rated(jobs):
            by_period[limit.period].add(_mark(job, limit))
        for period, marks in by_period.items():
            db.update_where("moul_rate_use", "ends", by + period, "claim @in_list", list(marks))

    def _rated(self, jobs: list[Claim]) -> list[tuple[Claim, Limit]]:
        rated = []
        for job in jobs:
            worker = self.workers[job.worker]
            if worker and worker.limit and worker.limit.rate:
                rated.append((job, worker.limit))
        return rated


def _mark(job: Claim, limit: Limit) -> int:
    """What finds a start again. Those of one claim and one period end together, and share it."""
    return job.token ^ limit.period
