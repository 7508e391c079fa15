"""Holding the handlers' records against the promises, and against the faults."""

import json
from collections import Counter, defaultdict
from itertools import accumulate, pairwise
from types import SimpleNamespace

from django_moul.models import Job
from tests.app.models import Counter as Effect
from tests.chaos import features
from tests.chaos.faults import POISONING, Fault
from tests.chaos.load import BATCH_SIZE, RATE, RUNNING, SLOTS, fragile, poisonous

NEVER = float("inf")
AFTERMATH = 1  # Seconds that a host may take to learn what a fault has cost it.
ATOMIC = ("atomic", "batched atomic")
DATABASE_ERRORS = ("OperationalError", "InterfaceError", "InternalError")


class Audit:
    """A job's winner is the run whose name is its result. Every other run is a repeat."""

    def __init__(self, graph, faults, events, seconds):
        self.graph, self.faults = graph, faults
        self.runs, self.steps, self.events = _read(events)
        poisonings = [self._as_fault(event) for event in self.events["poisoning"]]
        rows = Job.objects.values_list(
            "id", "state", "result", "attempted_by", "error", "worker", named=True
        )
        self.jobs = {row.id: row for row in rows}
        named = [job for job in self.jobs.values() if isinstance(job.result, str)]
        self.winners = {job.id: self.runs[job.result] for job in named if job.result in self.runs}
        self.repeats = [run for run in self.runs.values() if self.winners.get(run.job) is not run]
        self.batches = defaultdict(list)
        for run in self.runs.values():
            if run.kind.startswith("batched"):
                self.batches[run.batch].append(run)
        for run in self.repeats:
            run.taken_by = next((f for f in faults + poisonings if _takes(f, run)), None)
            if run.kind in ATOMIC and _succeeded(run):
                run.error = _commit_error(run)
        checks = [
            self.lost,
            self.unrun,
            self.late,
            self.overlapping,
            self.unexplained,
            self.early,
            self.steps_redone,
            self.effects,
            self.mixed,
            self.crowded,
            self.hurried,
            self.innocent,
            self.isolated,
            *features.checks(self.events),
        ]
        self.breaches = {check.__doc__: list(check()) for check in checks}
        kinds = Counter(run.kind for run in self.winners.values())
        self.figures = {
            "seconds": round(seconds),
            "jobs": len(self.jobs),
            **{f"  {kind}": count for kind, count in kinds.most_common()},
            "batches": len(self.batches),
            "faults": len(faults),
            **{f"  {name} ": n for name, n in sorted(Counter(f.kind.name for f in faults).items())},
            "nodes killed by a job": len(poisonings),
            "receivers blocked": len(self.events["blocked"]),
            "one-attempt jobs discarded by a fault": len(self._discarded_fragile()),
            "nodes that ran a job": len({run.node for run in self.runs.values()}),
            "repeats": len(self.repeats),
            **{f"  {why}": n for why, n in Counter(map(self.reason, self.repeats)).most_common()},
        }

    def reason(self, run):
        if run.error == "Planned" or self._was_spoilt(run):
            return "failed as planned"
        if run.taken_by:
            return f"after {run.taken_by.kind.name}"
        if run.error in DATABASE_ERRORS and any(_breaks(fault, run) for fault in self.faults):
            return "database error during a fault"
        if run.kind == "one attempt" and self.jobs[run.job].state == "discarded":
            return "not repeated, but discarded"
        return "unexplained"

    def lost(self):
        """No job was lost."""
        yield from self.graph.keys() - self.jobs.keys()
        for job in self.jobs.values():
            may_die = job.worker in (fragile.name, poisonous.name, features.doomed.name)
            if job.state != "completed" and not (may_die and job.state == "discarded"):
                yield job

    def unrun(self):
        """None completed without running to its end."""
        for job in filter(None, map(self.jobs.get, self.graph)):
            run = self.winners.get(job.id)
            if job.state == "completed" and not (run and run.job == job.id and _succeeded(run)):
                yield job

    def late(self):
        """Each result is that of the job's last owner."""
        for job_id, run in self.winners.items():
            if run.node != self.jobs[job_id].attempted_by:
                yield self.jobs[job_id], run

    def overlapping(self):
        """Two runs of a job overlapped only where one was frozen past its lease."""
        repeated = {run.job for run in self.repeats}
        runs = defaultdict(list)
        for run in self.runs.values():
            is_in_question = run.job in repeated and run.ended < NEVER
            if is_in_question and not any(_freezes(fault, run) for fault in self.faults):
                runs[run.job].append(run)
        for same_job in runs.values():
            yield from (pair for pair in pairwise(same_job) if pair[1].at < pair[0].ended)

    def unexplained(self):
        """Every repeat was planned, or was on a node that a fault hit while it held the job."""
        return (run for run in self.repeats if self.reason(run) == "unexplained")

    def early(self):
        """No dependant ran before its upstream jobs had ended, and each saw their results."""
        for run in self.runs.values():
            upstream = [self.winners.get(job_id) for job_id in self.graph.get(run.job, ())]
            # A database that crashes may forget an outcome, along with all that followed from it.
            if upstream and not (run.taken_by and run.taken_by.kind.takes == "all"):
                results = [each and each.ended < run.at and each.run for each in upstream]
                if not all(results) or run.results not in (None, results):
                    yield run, upstream

    def steps_redone(self):
        """A finished step kept its value."""
        return ((step, values) for step, values in self.steps.items() if len(values) > 1)

    def effects(self):
        """Each atomic job's effect happened exactly once, and each ORM job's happened."""
        wanted = {f"{run.job} {run.run}" for run in self.winners.values() if run.kind in ATOMIC}
        wanted |= {f"orm {run.job}" for run in self.winners.values() if run.kind == "orm"}
        return wanted ^ set(Effect.objects.values_list("name", flat=True))

    def mixed(self):
        """Jobs ran in batches, each within its size and of one key, and only on a first attempt."""
        if not any(len(runs) > 1 for runs in self.batches.values()):
            yield "No batch had two jobs."
        for runs in self.batches.values():
            keys = {run.key for run in runs}
            if len(runs) > BATCH_SIZE or len(keys) > 1 or any(run.attempt > 1 for run in runs):
                yield runs

    def crowded(self):
        """The running limit held over leased attempts."""
        edges = defaultdict(list)
        for run in self.runs.values():
            leased_until = min(run.ended, run.taken_by.began if run.taken_by else NEVER)
            if run.kind == "limited" and run.at < leased_until:
                edges[run.key] += [(run.at, 1), (leased_until, -1)]
        for key, changes in edges.items():
            if (most := max(accumulate(change for _, change in sorted(changes)))) > RUNNING:
                yield f"{most} jobs of key {key} ran at once"

    def hurried(self):
        """The rate limit held over leased attempts."""
        rated = (run for run in self.runs.values() if run.kind == "rated" and not run.taken_by)
        starts = sorted(run.started for run in rated)
        for first, last in zip(starts, starts[RATE:], strict=False):
            if last - first < 1:
                yield f"{RATE + 1} starts in {last - first:.3f} s from {first:.3f}"

    def innocent(self):
        """A job with one attempt was discarded only from a slot of a node that a fault hit."""
        nodes = {e["node"]: SimpleNamespace(**e) for e in self.events["node"]}
        poisoned = {event["node"] for event in self.events["poisoning"]}
        for node, count in Counter(job.attempted_by for job in self._discarded_fragile()).items():
            # A node that loses its lease and gets it back can be hit more than once.
            hits = (node in poisoned) + sum(_may_take_from(f, nodes[node]) for f in self.faults)
            if count > SLOTS * hits:
                yield f"{count} jobs on {node}"

    def isolated(self):
        """After its first crash a poisonous job ran alone, unless its supervisor was hit too."""
        attempts = defaultdict(list)
        for event in self.events["poisoning"]:
            attempts[event["job"]].append(SimpleNamespace(**event))
        busy = {run.node for run in self.runs.values() if run.attempt == 1}
        for same_job in attempts.values():
            for before, after in pairwise(same_job):
                was_seen = not any(_blinds(fault, before) for fault in self.faults)
                if was_seen and after.node in busy:
                    yield after

    def _was_spoilt(self, run):
        """The handler returned an exception for this job, or for any of an atomic batch."""
        if run.kind == "batched atomic":
            return any(each.fails == "itself" for each in self.batches[run.batch])
        return run.kind == "batched" and run.fails == "itself"

    def _discarded_fragile(self):
        return [
            j for j in self.jobs.values() if j.worker == fragile.name and j.state == "discarded"
        ]

    def _as_fault(self, poisoning):
        """Only a job that was running, or had only just returned, may be repeated after it."""
        at = poisoning["at"]
        runs = [run for run in self.runs.values() if run.node == poisoning["node"]]
        held = {(run.job, run.node) for run in runs if run.ended > at - AFTERMATH}
        return Fault(POISONING, poisoning["host"], poisoning["pid"], at, held, at)


def _may_take_from(fault, node):
    return bool(fault.reaches(fault.kind.takes, node)) and node.at < fault.ended + AFTERMATH


def _blinds(fault, crash):
    """Whether the fault may have kept the node's own supervisor from releasing its jobs."""
    is_near = fault.began - AFTERMATH <= crash.at <= fault.ended + AFTERMATH
    return (
        fault.kind.takes in ("host", "all") and fault.reaches(fault.kind.takes, crash) and is_near
    )


def _read(events):
    runs, steps, others = {}, defaultdict(set), defaultdict(list)
    with events.open() as lines:
        for event in map(json.loads, lines):
            match event.pop("name"):
                case "began":
                    blank = {"ended": NEVER, "error": None, "results": None, "taken_by": None}
                    runs[event["run"]] = SimpleNamespace(**event, **blank)
                case "ended":
                    event["ended"] = event.pop("at")
                    vars(runs[event["run"]]).update(event)
                case "saw":
                    runs[event["run"]].results = event["results"]
                case "stepped":
                    steps[event["job"], event["step"]].add(event["value"])
                case name:
                    others[name].append(event)
    return runs, steps, others


def _succeeded(run):
    return run.ended < NEVER and not run.error


def _commit_error(run):
    """An atomic job commits after its handler returns, so only the job knows if that failed."""
    for error in Job.objects.get(pk=run.job).errors:
        if (error["attempt"], error["node"]) == (run.attempt, run.node):
            return error["exception"].rpartition(".")[2]
    return None


def _takes(fault, run):
    """The job was this node's when the fault began, or became so while it lasted."""
    was_held = (run.job, run.node) in fault.executing
    return fault.reaches(fault.kind.takes, run) and (
        was_held or fault.began <= run.at <= fault.ended + AFTERMATH
    )


def _breaks(fault, run):
    was_held = (run.job, run.node) in fault.executing
    return fault.reaches(fault.kind.breaks, run) and (was_held or _overlaps(fault, run))


def _freezes(fault, run):
    return fault.kind.name == "freeze host" and run.host == fault.host and _overlaps(fault, run)


def _overlaps(fault, run):
    return fault.began <= run.ended and run.at <= fault.ended + AFTERMATH
