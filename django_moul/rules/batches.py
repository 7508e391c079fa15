"""Gathering jobs into batches, for workers that have a batch handler.

Jobs that may share a batch form a group. A batch is claimed as one `Claim`, that of its first
job, which carries the others. So it takes one slot, and one start under a limit.

A claim that picks such a job looks further down the queue for more of its group. If they are too
few and too recent, they are parked at a gate that is named after the group (see `gates.py`), and
hold no slot. A later claim takes the parked jobs along, either because its own jobs fill the batch,
or because a recheck has found the group full or overdue, and has released the first of them.

Only the jobs are locked, never their group. No batch starts early, because a claim judges it by the
jobs that it has itself locked. None starts late, because parking always commits with a recheck: if
two nodes fill a group between them, the later recheck sees that.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, NamedTuple

from django_moul.core import transitions
from django_moul.core.claim import read_arguments
from django_moul.core.due import LONGEST_RECHECK_SECONDS, Subjects
from django_moul.core.outcomes import Claim, new_token
from django_moul.core.rules import Request, Rule, Workers
from django_moul.db import Database, chunks
from django_moul.rules import gates, limits, unique
from django_moul.rules.deferred_keys import Keys, decodes_own_types
from django_moul.rules.gates import Position

if TYPE_CHECKING:
    from django_moul.jobs.batching import Batching

LOOK_AHEAD = 500  # The most jobs that one claim reads, unless a single batch is larger.
# In a backlog every job is overdue, and many groups may be mixed together. A group then gets this
# long to fill from the jobs behind it, or each batch would be only as large as one claim can see.
SORTING_SECONDS = 1
CLOCK_ERROR_SECONDS = 0.001  # A due time loses some precision on its way through a float.

_PREFIX = "batch:"
# A job that has waited in its plain handler must go on there, and a suspect must run alone.
_IS_ORDINARY = "wait_step IS NULL AND suspect IS NULL"
_IN_LANE = f"queue = ? AND priority = ? AND lane = ? AND {_IS_ORDINARY}"
_LANE_ORDER = "scheduled_at, sequence"
_FOLLOWING = f"""moul_job @index(moul_available) WHERE state = 'available' AND {_IN_LANE}
    ORDER BY {_LANE_ORDER} LIMIT ? @skip_locked"""
_GATED = "moul_job @index(moul_gated) WHERE"
# The subquery keeps PostgreSQL from that state's own index, where it would search for the gate.
_IS_PARKED = "state = (SELECT 'waiting')"

Group = tuple[str, ...]  # What the jobs of one batch have in common.


class _Waiting(NamedTuple):
    """The parked jobs of one group."""

    length: int = 0
    oldest: float = math.inf  # When the job that has waited longest was due.
    worker: str = ""
    queue: str = ""


def is_filling(gate: str | None) -> bool:
    return gate is not None and gate.startswith(_PREFIX)


class Batches(Rule):
    def __init__(self, node: str, workers: Workers) -> None:
        super().__init__(node, workers)
        self._groups = Keys(self._group_of, self._runs_project_code)
        self._put_off: dict[str, str] = {}  # By queue, the last pick to wait for `prepare`.

    def _group_of(self, job: Claim) -> Group:
        batching = _batching(self.workers, job.worker)
        assert batching
        return batching.group_of(job)

    def _runs_project_code(self, name: str) -> bool:
        worker = self.workers[name]
        assert worker and worker.batching
        has_key = worker.batching.key or (worker.limit and worker.limit.key)
        return bool(has_key) and decodes_own_types(worker)

    def prepare(self) -> None:
        self._groups.work_out()

    def needing_slots(self, request: Request, jobs: list[Claim]) -> list[Claim]:
        return self._joining(jobs)

    def start(self, request: Request, jobs: list[Claim]) -> list[Claim]:
        """Replace the jobs that belong in a batch with their batches.

        One claim deals with one worker, priority and lane. Other such jobs stay in the queue.
        """
        joining = [job.id for job in self._joining(jobs)]
        if not joining:
            return jobs
        source = f"@by_id(moul_job) WHERE id @in_list AND {_IS_ORDINARY}"
        rows = request.db.rows(f"SELECT id, worker, priority, lane FROM {source}", joining)
        kinds = {job_id: kind for job_id, *kind in rows}
        if not kinds:
            return jobs
        alone = [job for job in jobs if job.id not in kinds]
        kind = next(kinds[job.id] for job in jobs if job.id in kinds)
        worker, priority, lane = kind
        batching = _batching(self.workers, worker)
        assert batching
        picks = [job for job in jobs if kinds.get(job.id) == kind]
        gathering = _Gathering(request, batching, picks, self._groups)
        found = gathering.candidates(priority, lane, alone)
        unknown = {job.id for job in self._groups.unknown(found)}
        # Jobs may arrive faster than we go round, so those behind the picks are waited for once.
        is_second_try = self._put_off.get(request.queue) == picks[0].id
        if unknown and not (is_second_try and unknown.isdisjoint(job.id for job in picks)):
            self._put_off[request.queue] = picks[0].id
            return alone
        return alone + gathering.run(lane, [job for job in found if job.id not in unknown])

    def _joining(self, jobs: list[Claim]) -> list[Claim]:
        names = [name for name in {job.worker for job in jobs} if _batching(self.workers, name)]
        return [job for job in jobs if job.worker in names and _may_join(job)] if names else []


class _Gathering:
    """One claim's work on the jobs of one worker, priority and lane. Groups go by their gates."""

    def __init__(
        self, request: Request, batching: "Batching", picks: list[Claim], groups: Keys[Group]
    ) -> None:
        self.request = request
        self.groups = groups
        self.db = request.db
        self.batching = batching
        self.picks = picks
        self.picked = {job.id for job in picks}
        self.worker = picks[0].worker
        self.queue = picks[0].queue
        self.now = transitions.now().timestamp()
        self.has_more_behind = False  # The worker's jobs seem to go on past those that were read.
        self.unique_keys: set[str] = set()  # Of the jobs seen so far; their duplicates are skipped.

    def candidates(self, priority: int, lane: str, alone: list[Claim]) -> list[Claim]:
        """The picks, the jobs that follow them in the queue, and those held by their limit."""
        self.unique_keys = {job.unique_key for job in alone if job.unique_key}
        most = max(self.batching.size, min(self.batching.size * len(self.picks), LOOK_AHEAD))
        following = self.request.read(_FOLLOWING, self.queue, priority, lane, most)
        self.has_more_behind = len(following) == most and following[-1].worker == self.worker
        limited = {job.gate for job in self.picks if job.gate}
        keys = [("waiting", gate, self.queue, priority, lane) for gate in limited]
        held = gates.first_at(self.db, keys, _IN_LANE, _LANE_ORDER, most)
        self.has_more_behind |= most in Counter(job.gate for job in held).values()
        following += self._lock(held)
        return self._usable(self.picks + [job for job in following if job.id not in self.picked])

    def run(self, lane: str, candidates: list[Claim]) -> list[Claim]:
        found = defaultdict(list)
        for job in candidates:
            # A job that was released has had its wait, and stays in the queue until it is picked.
            # Parking it at each claim would make a backlog of small groups take quadratic time.
            if not is_filling(job.gate) or job.gate in found:
                found[self._gate_of(lane, job)].append(job)
        stored = defaultdict(_Waiting, _waiting_at(self.db, list(found)))
        ready = {gate for gate in found if self._is_ready(stored[gate], found[gate])}
        next_look = {
            gate: self._next_look(stored[gate], found[gate]) for gate in found.keys() - ready
        }
        # A group that is ready and has no pick stays in the queue, for a later claim.
        starting = [gate for gate in found if gate in ready and self._starts(found[gate])]

        parked = self._lock_parked([gate for gate in starting if stored[gate].length])
        for gate, jobs in parked.items():
            ours = _Waiting(len(jobs), min([job.due for job in jobs], default=math.inf))
            if not self._is_ready(ours, found[gate]):  # Another node has got to them first.
                next_look[gate] = self.now + transitions.SOON
        joining = self._usable([job for gate in parked.keys() - next_look for job in parked[gate]])
        if self.groups.unknown(joining):
            return []

        self._park({gate: found[gate] for gate in next_look}, next_look)
        transitions.recheck(self.db, "gate", parked.keys() - next_look)
        groups = {gate: found[gate] for gate in starting if gate not in next_look}
        self._join(lane, groups, joining)
        return self._form_batches(list(groups.values()))

    def _gate_of(self, lane: str, job: Claim) -> str:
        return _PREFIX + limits.digest(self.worker, self.queue, lane, *self.groups[job])

    def _starts(self, jobs: list[Claim]) -> list[Claim]:
        """The picks among these jobs. Each has a slot, and has passed its limit."""
        return [job for job in jobs if job.id in self.picked]

    def _lock_parked(self, names: list[str]) -> dict[str, list[Claim]]:
        """As many as a batch holds at each gate, less those that others have locked."""
        keys = [("waiting", gate, self.queue) for gate in names]
        parked: dict[str, list[Claim]] = {gate: [] for gate in names}
        for job in self._lock(gates.first_at(self.db, keys, most=self.batching.size)):
            parked[job.gate or ""].append(job)
        return parked

    def _lock(self, parked: list[Position]) -> list[Claim]:
        """Those of these jobs that can be locked and are still at their gates, in order."""
        source = f"@by_id(moul_job) WHERE id @in_list AND {_IS_PARKED} @skip_locked"
        rows = self.request.read(source, [job.id for job in parked]) if parked else []
        locked = {(job.id, job.gate): job for job in rows}
        return [locked[job.id, job.gate] for job in parked if (job.id, job.gate) in locked]

    def _usable(self, jobs: list[Claim]) -> list[Claim]:
        """Those that can join a batch, with their arguments. A later claim deals with the rest."""
        usable = []
        for job in jobs:
            has_expired = job.expires and job.expires <= self.now
            if job.worker != self.worker or has_expired or not _may_join(job):
                continue
            if job.unique_key:
                if job.unique_key in self.unique_keys:
                    continue
                self.unique_keys.add(job.unique_key)
            usable.append(job)
        read_arguments(self.db, usable)
        return usable

    def _is_ready(self, waiting: _Waiting, found: list[Claim]) -> bool:
        if self.request.flush or waiting.length + len(found) >= self.batching.size:
            return True
        # A pick with no other job of its group in sight gains nothing by waiting for the backlog.
        has_others = len(found) > len(self._starts(found))
        may_fill = self.has_more_behind and self.batching.wait > 0 and has_others
        return not may_fill and self._is_overdue(waiting, found)

    def _is_overdue(self, waiting: _Waiting, found: list[Claim]) -> bool:
        deadline = min(waiting.oldest, *[job.due for job in found]) + self.batching.wait
        return deadline <= self.now + CLOCK_ERROR_SECONDS

    def _next_look(self, waiting: _Waiting, found: list[Claim]) -> float:
        """When to recheck a group that is not ready. That recheck plans the one at its deadline."""
        is_sorting = self._is_overdue(waiting, found)
        return self.now + (min(self.batching.wait, SORTING_SECONDS) if is_sorting else 0)

    def _park(self, groups: dict[str, list[Claim]], next_look: dict[str, float]) -> None:
        self._move(dict(groups.items()), state="waiting")
        rechecks = [("gate", gate, _moment(at)) for gate, at in next_look.items()]
        transitions.store_rechecks(self.db, rechecks)

    def _join(self, lane: str, groups: dict[str, list[Claim]], parked: list[Claim]) -> None:
        """Add parked jobs to their groups, in claim order."""
        grown = set()
        for job in parked:
            gate = self._gate_of(lane, job)
            if gate == job.gate:  # A deploy may have changed its key since it was parked.
                groups[gate].append(job)
                grown.add(gate)
        ids = [job.id for gate in grown for job in groups[gate]]
        positions = {job.id: job for job in gates.positions(self.db, ids)}
        for gate in grown:
            groups[gate].sort(key=lambda job: positions[job.id])

    def _form_batches(self, groups: list[list[Claim]]) -> list[Claim]:
        """At most one for each pick, and only a group's first may be short. Other jobs stay."""
        size = self.batching.size
        starts = [self._starts(jobs) for jobs in groups]
        taken = [
            jobs[: size * max(1, min(len(picks), len(jobs) // size))]
            for jobs, picks in zip(groups, starts, strict=True)
        ]
        starting = {job.id for job in unique.start(self.db, [j for jobs in taken for j in jobs])}
        batches = []
        moves = defaultdict(list)
        for jobs, picks in zip(taken, starts, strict=True):
            for first, *others in chunks([job for job in jobs if job.id in starting], size):
                token = new_token()  # It tells this batch's jobs apart, should the node die.
                for job in first, *others:
                    job.token = token
                    job.unique_key = None  # It has been dealt with above.
                first.batched_with = others
                batches.append(first)
                # Every job of a group has the same limit, against which only the first counts.
                moves[picks[0].gate].append(first)
                moves[None] += others
        self._move({gate: [job for job in moves[gate] if job.gate != gate] for gate in moves})
        return batches

    def _move(self, by_gate: dict[str | None, list[Claim]], **change: str) -> None:
        """Give jobs new gates. Each gate that they leave needs a recheck, for those behind them."""
        left = {job.gate for jobs in by_gate.values() for job in jobs if job.gate}
        transitions.recheck(self.db, "gate", left)
        ids = {gate: [job.id for job in jobs] for gate, jobs in by_gate.items() if jobs}
        self.db.update_groups("gate", ids, **change)
        for gate, jobs in by_gate.items():
            for job in jobs:
                job.gate = gate


def recheck(db: Database, subjects: Subjects, workers: Workers) -> None:
    """Act on the rechecks of gates: those of batches here, and the others in `gates`."""
    names = subjects["gate"]
    others = {gate for gate in names if not is_filling(gate)}
    now = transitions.now().timestamp()
    ready = []
    deadlines = {}
    for gate, waiting in _waiting_at(db, list(names - others)).items():
        batching = _batching(workers, waiting.worker)
        if not batching:
            others.add(gate)  # Its worker no longer has a batch handler.
            continue
        deadline = waiting.oldest + batching.wait
        if waiting.length >= batching.size or deadline <= now + CLOCK_ERROR_SECONDS:
            ready.append(("waiting", gate, waiting.queue))
        else:
            deadlines[gate] = _moment(min(deadline, now + LONGEST_RECHECK_SECONDS))
    gates.make_available(db, gates.first_at(db, ready))
    gates.recheck_by(db, deadlines)
    gates.release(db, others, workers)


def end_waits(db: Database, served: Collection[str]) -> Iterator[None]:
    """Release one group's first job at each step, oldest first, until no group is left waiting.

    An empty `served` means every queue.
    """
    has_released = True
    while has_released:
        has_released = False
        # ";" is the character that follows ":".
        names = db.distinct("gate", f"{_GATED} gate > ? AND gate < ?", _PREFIX, _PREFIX[:-1] + ";")
        firsts = [first for firsts in gates.first_parked(db, names) for first in firsts]
        for first in sorted(first for first in firsts if not served or first.queue in served):
            with db.transaction():
                count = gates.make_available(db, [first])
            if count:
                has_released = True
                yield


def _waiting_at(db: Database, names: list[str]) -> dict[str, _Waiting]:
    """The groups that have any job parked, by gate."""
    sql = f"""SELECT gate, COUNT(*), MIN(@epoch(scheduled_at)), MIN(worker), MIN(queue)
        FROM {_GATED} gate @in_list AND {_IS_PARKED} GROUP BY gate"""
    rows = [row for some in chunks(names, db.keys_per_lookup) for row in db.rows(sql, some)]
    return {gate: _Waiting(length, float(due), *names) for gate, length, due, *names in rows}


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _batching(workers: Workers, name: str) -> "Batching | None":
    worker = workers[name]
    return worker.batching if worker else None


def _may_join(job: Claim) -> bool:
    """A retry runs alone, and so does a job that another's failure would discard."""
    return job.attempt == 1 and job.max_attempts > 1
