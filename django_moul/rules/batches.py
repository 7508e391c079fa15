"""Gathering jobs into batches, for workers that have a batch handler.

Jobs that may share a batch form a group. A batch is claimed as one `Claim`, that of its first
job, which carries the others. So it takes one slot, and one start under a limit.

A claim that picks such a job looks further down the queue for more of its group. If they are too
few and too recent, they are parked: they become `waiting`, behind a gate that is named after the
group (see `gates.py`), and hold no slot. A later claim takes the parked jobs along,
either because its own jobs fill the batch, or because a recheck at the end of the wait has made
the first of them available again.

No job is stranded, because a gate with parked jobs always has a recheck, or an available job.
Nodes park and release jobs one node at a time, under `lock_scheduler`.
"""

import math
from collections import defaultdict
from collections.abc import Collection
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
_ORDER = "ORDER BY priority, lane, scheduled_at, sequence"
_FIRST = f"{_ORDER} LIMIT ? @skip_locked"
_IN_LANE = f"""queue = ? AND priority = ? AND lane = ? AND {_IS_ORDINARY}
    ORDER BY scheduled_at, sequence LIMIT ? @skip_locked"""
_AVAILABLE = f"moul_job @index(moul_available) WHERE state = 'available' AND {_IN_LANE}"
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
        request.db.lock_scheduler()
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
    def __init__(
        self, request: Request, batching: "Batching", picks: list[Claim], groups: Keys[Group]
    ) -> None:
        self.request = request
        self.groups = groups
        self.db = request.db
        self.batching = batching
        self.picks = picks
        self.worker = picks[0].worker
        self.queue = picks[0].queue
        self.now = transitions.now().timestamp()
        self.has_more_behind = False  # The worker's jobs seem to go on past those that were read.
        self.unique_keys: set[str] = set()  # Of the jobs seen so far; their duplicates are skipped.
        self.left_gates: set[str] = set()  # Each needs a recheck, for the jobs still behind it.

    def run(self, lane: str, candidates: list[Claim]) -> list[Claim]:
        groups = defaultdict(list)
        for job in candidates:
            groups[self.groups[job]].append(job)
        names = {group: self._gate_of(lane, group) for group in groups}
        stored = _waiting_at(self.db, list(names.values()))
        waiting = {group: stored.get(names[group], _Waiting()) for group in groups}
        picked = {job.id for job in self.picks}
        starts = {group: [job for job in groups[group] if job.id in picked] for group in groups}
        ready = {
            group: self._is_ready(waiting[group], found, len(starts[group]))
            for group, found in groups.items()
        }
        parked = {
            group: self._read_parked(names[group])
            for group in groups
            if ready[group] and starts[group] and waiting[group].length
        }
        if self.groups.unknown([job for jobs in parked.values() for job in jobs]):
            return []
        batches = []
        for group, found in groups.items():
            if group in parked:
                # A deploy may have changed the key since they were parked, so it is checked again.
                joining = [job for job in parked[group] if self.groups[job] == group]
                found = self._in_order(found + joining)
            if not ready[group]:
                self._park(names[group], waiting[group], found)
            elif starts[group]:
                batches += self._form_batches(found, starts[group])
        transitions.recheck(self.db, "gate", self.left_gates)
        return batches

    def _gate_of(self, lane: str, group: Group) -> str:
        return _PREFIX + limits.digest(self.worker, self.queue, lane, *group)

    def candidates(self, priority: int, lane: str, alone: list[Claim]) -> list[Claim]:
        """The picks, the jobs that follow them in the queue, and those held by their limit."""
        self.unique_keys = {job.unique_key for job in alone if job.unique_key}
        most = max(self.batching.size, min(self.batching.size * len(self.picks), LOOK_AHEAD))
        following = self.request.read(_AVAILABLE, self.queue, priority, lane, most)
        self.has_more_behind = len(following) == most and following[-1].worker == self.worker
        held = f"{_GATED} gate = ? AND {_IS_PARKED} AND {_IN_LANE}"
        for gate in {job.gate for job in self.picks if job.gate}:
            behind_limit = self.request.read(held, gate, self.queue, priority, lane, most)
            self.has_more_behind |= len(behind_limit) == most
            following += behind_limit
        picked = {job.id for job in self.picks}
        return self._usable(self.picks + [job for job in following if job.id not in picked])

    def _read_parked(self, gate: str) -> list[Claim]:
        source = f"{_GATED} gate = ? AND {_IS_PARKED} AND queue = ? {_FIRST}"
        self.left_gates.add(gate)
        return self._usable(self.request.read(source, gate, self.queue, self.batching.size))

    def _in_order(self, jobs: list[Claim]) -> list[Claim]:
        by_id = {job.id: job for job in jobs}
        sql = f"SELECT id FROM @by_id(moul_job) WHERE id @in_list {_ORDER}"
        return [by_id[job_id] for job_id in self.db.column(sql, list(by_id))]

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

    def _is_ready(self, waiting: _Waiting, found: list[Claim], picked: int) -> bool:
        if self.request.flush or waiting.length + len(found) >= self.batching.size:
            return True
        # A pick with no other job of its group in sight gains nothing by waiting for the backlog.
        may_fill = self.has_more_behind and self.batching.wait > 0 and len(found) > picked
        return not may_fill and self._deadline(waiting, found) <= self.now + CLOCK_ERROR_SECONDS

    def _deadline(self, waiting: _Waiting, found: list[Claim]) -> float:
        return min(waiting.oldest, *[job.due for job in found]) + self.batching.wait

    def _park(self, gate: str, waiting: _Waiting, found: list[Claim]) -> None:
        self.db.update([job.id for job in found], state="waiting", gate=gate)
        self.left_gates.update(job.gate for job in found if job.gate)
        if any(job.due < waiting.oldest for job in found):  # Otherwise its recheck is soon enough.
            deadline = self._deadline(waiting, found)
            if deadline <= self.now:
                deadline = self.now + min(self.batching.wait, SORTING_SECONDS)
            _recheck_at(self.db, gate, deadline)

    def _form_batches(self, jobs: list[Claim], starts: list[Claim]) -> list[Claim]:
        """At most one for each pick, and only the first may be short. The rest stay as they are."""
        size = self.batching.size
        count = max(1, min(len(starts), len(jobs) // size))
        # Every job of a group has the same limit, which the picks have already passed.
        gate = starts[0].gate
        batches = []
        for members in chunks(unique.start(self.db, jobs[: count * size]), size):
            first, *others = members
            self._move_to(gate, [first])
            self._move_to(None, others)
            token = new_token()  # It tells this batch's jobs apart, should the node die.
            for job in members:
                job.token = token
                job.gate = None
                job.unique_key = None  # It has been dealt with above.
            first.gate = gate
            first.batched_with = others
            batches.append(first)
        return batches

    def _move_to(self, gate: str | None, jobs: list[Claim]) -> None:
        moving = [job for job in jobs if job.gate != gate]
        self.db.update([job.id for job in moving], gate=gate)
        self.left_gates.update(job.gate for job in moving if job.gate)


def recheck(db: Database, subjects: Subjects, workers: Workers) -> None:
    """Act on the rechecks of gates: those of batches here, and the others in `gates`."""
    names = subjects["gate"]
    others = {gate for gate in names if not is_filling(gate)}
    now = transitions.now().timestamp()
    for gate, waiting in _waiting_at(db, list(names - others)).items():
        batching = _batching(workers, waiting.worker)
        if not batching:
            others.add(gate)  # Its worker no longer has a batch handler.
            continue
        deadline = waiting.oldest + batching.wait
        if waiting.length >= batching.size or deadline <= now + CLOCK_ERROR_SECONDS:
            _release_first(db, gate, waiting)
        else:
            _recheck_at(db, gate, deadline)
    gates.release(db, others, workers)


def end_waits(db: Database, served: Collection[str]) -> bool:
    """Release the first job of every group in these queues, or in all. False if there was none."""
    db.lock_scheduler()
    # ";" is the character that follows ":".
    names = db.distinct("gate", f"{_GATED} gate > ? AND gate < ?", _PREFIX, _PREFIX[:-1] + ";")
    waiting = _waiting_at(db, names)
    wanted = [gate for gate, waiting in waiting.items() if not served or waiting.queue in served]
    released = [_release_first(db, gate, waiting[gate]) for gate in wanted]
    return any(released)


def _release_first(db: Database, gate: str, waiting: _Waiting) -> bool:
    sql = f"SELECT id FROM {_GATED} gate = ? AND {_IS_PARKED} AND queue = ? {_FIRST}"
    first = db.column(sql, gate, waiting.queue, 1)
    if first:
        db.update(first, state="available")
        db.wake(waiting.queue)
    else:  # Other transactions have them all locked.
        transitions.recheck_soon(db, "gate", [gate])
    return bool(first)


def _waiting_at(db: Database, names: list[str]) -> dict[str, _Waiting]:
    """The groups that have any job parked, by gate."""
    sql = f"""SELECT gate, COUNT(*), MIN(@epoch(scheduled_at)), MIN(worker), MIN(queue)
        FROM {_GATED} gate @in_list AND {_IS_PARKED} GROUP BY gate"""
    rows = db.rows(sql, names) if names else []
    return {gate: _Waiting(length, float(due), *names) for gate, length, due, *names in rows}


def _recheck_at(db: Database, gate: str, seconds: float) -> None:
    """A long wait takes several rechecks, since a distant one means that the clock went back."""
    seconds = min(seconds, transitions.now().timestamp() + LONGEST_RECHECK_SECONDS)
    transitions.recheck(db, "gate", [gate], datetime.fromtimestamp(seconds, UTC))


def _batching(workers: Workers, name: str) -> "Batching | None":
    worker = workers[name]
    return worker.batching if worker else None


def _may_join(job: Claim) -> bool:
    """A retry runs alone, and so does a job that another's failure would discard."""
    return job.attempt == 1 and job.max_attempts > 1
