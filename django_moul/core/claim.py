"""Taking jobs from the head of a queue."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from django_moul.core.outcomes import Claim, members
from django_moul.core.rules import Request, Rule
from django_moul.db import CHUNK, Database, Sql

MOST_AHEAD_BYTES = 2**24  # The long arguments that one claim may read ahead of the free slots.


class Claimed(NamedTuple):
    jobs: list[Claim]
    is_empty: bool  # The queue has no more.
    needs_slot: bool  # Its next job cannot be taken ahead of a free slot.


def claim(request: Request, rules: Sequence[Rule], node: str, free: int, ahead: int) -> Claimed:
    """Claim a job for each free slot, and up to `ahead` more that can wait in the node for one."""
    admitted = _look_for_jobs(request, rules, free, ahead)
    able_to_wait = _count_able_to_wait(request, rules, admitted.jobs[free:])
    taken = admitted.jobs[: free + able_to_wait]
    started = _start(request, rules, taken)
    _mark_executing(request, node, members(started))
    return Claimed(
        started,
        is_empty=admitted.is_empty and started == admitted.jobs,
        needs_slot=admitted.needs_slot or len(taken) < len(admitted.jobs),
    )


def _look_for_jobs(request: Request, rules: Sequence[Rule], free: int, ahead: int) -> Claimed:
    """Lock the next jobs that every rule lets start, and read their arguments."""
    size = wanted = free + ahead
    while True:
        picked = _pick(request, rules, size)
        readable = picked[: free + _count_readable_ahead(request.db, picked[free:])]
        read_arguments(request.db, readable)
        judged = _before_unprepared(rules, readable)
        admitted = _admit(request, rules, judged)
        # Where the rules refuse most jobs, look further, since others are waiting behind them.
        can_look_further = len(judged) == size < CHUNK and not request.put_off
        if not can_look_further or 2 * len(admitted) >= wanted:
            is_empty = len(admitted) == len(picked) < size == wanted
            return Claimed(admitted[:wanted], is_empty, needs_slot=len(readable) < len(picked))
        size = min(4 * size, CHUNK)


def _pick(request: Request, rules: Sequence[Rule], count: int) -> list[Claim]:
    for rule in rules:
        jobs = rule.pick(request, count)
        if jobs is not None:
            return jobs
    return request.head(count)


def _before_unprepared(rules: Sequence[Rule], jobs: list[Claim]) -> list[Claim]:
    """The jobs before the first that a rule cannot judge yet. A later claim takes the others."""
    firsts = [job for rule in rules for job in rule.unprepared(jobs)[:1]]
    return jobs[: min(map(jobs.index, firsts))] if firsts else jobs


def _admit(request: Request, rules: Sequence[Rule], jobs: list[Claim]) -> list[Claim]:
    for rule in rules:
        jobs = rule.admit(request, jobs)
    return jobs


def _start(request: Request, rules: Sequence[Rule], jobs: list[Claim]) -> list[Claim]:
    for rule in rules:
        jobs = rule.start(request, jobs)
    return jobs


def read_arguments(db: Database, jobs: list[Claim]) -> None:
    """Give their arguments to the jobs that were picked without them, because they are long."""
    long = {job.id: job for job in jobs if not job.args}
    if long:
        sql = "SELECT id, @args FROM @by_id(moul_job) WHERE id @in_list"
        for job_id, args in db.rows(sql, list(long)):
            long[job_id].args = args


def _count_readable_ahead(db: Database, jobs: list[Claim]) -> int:
    """How many of these jobs, from the first, have arguments that may be read ahead."""
    long = [job for job in jobs if not job.args]
    if not long:
        return len(jobs)
    if db.has_one_writer:  # The site would wait for the write lock while we read.
        return jobs.index(long[0])
    sql = "SELECT id, @length(args) FROM @by_id(moul_job) WHERE id @in_list"
    lengths = dict(db.rows(sql, [job.id for job in long]))
    totals = accumulate(lengths.get(job.id, 0) for job in jobs)
    return sum(total <= MOST_AHEAD_BYTES for total in totals)


def _count_able_to_wait(request: Request, rules: Sequence[Rule], jobs: list[Claim]) -> int:
    """How many of these jobs come before the first that needs a slot. Order is kept that way."""
    # If the host were lost, a job that had only waited here would have used its last attempt.
    firsts = [job for job in jobs if job.attempt >= job.max_attempts][:1]
    for rule in rules:
        firsts += rule.needing_slots(request, jobs)[:1]
    return min(map(jobs.index, firsts), default=len(jobs))


def _mark_executing(request: Request, node: str, jobs: list[Claim]) -> None:
    gated: dict[int, list[str]] = defaultdict(list)
    ungated: dict[int, list[str]] = defaultdict(list)  # A rule may have just cleared their gates.
    for job in jobs:
        (gated if job.gate else ungated)[job.token].append(job.id)  # Each batch has its own token.
    executing = {
        "state": "executing",
        "attempt": Sql("attempt + 1"),
        "attempted_at": request.now,
        "attempted_by": node,
    }
    request.db.update_groups("claim", gated, **executing)
    request.db.update_groups("claim", ungated, **executing, gate=None)
