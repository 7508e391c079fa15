"""What a job's page shows. Everything that the job wrote passes through its Masker."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from django.db.models import Q, QuerySet

from django_moul.admin import display, effects, flows, graph, rerun
from django_moul.core import logs, nodes
from django_moul.db import database
from django_moul.masking import Masker
from django_moul.models import Dependency, Job, LogLine, Pause
from django_moul.operate import masked, timeline
from django_moul.operate.graph import dead_children
from django_moul.operate.timeline import Entry
from django_moul.rules import batches

MAX_SHOWN = 50  # Of its steps, and of each kind of relative.
MAX_BLOCKERS = 5
MAX_GENERATIONS = 30  # How far up a workflow to look for what holds a job back.

# The top line of the timeline, and the column that has its time.
_LATEST = {
    "available": ("Due, and waiting for a slot", "scheduled_at"),
    "scheduled": ("Due to run", "scheduled_at"),
    "retryable": ("Next attempt", "scheduled_at"),
    "completed": ("Completed", "completed_at"),
    "discarded": ("Discarded", "discarded_at"),
}

# Masking takes time, and the page is fetched again every few seconds.
MAX_LOG_CHARACTERS = 300_000

_LEVEL_TONES = {"WARNING": "retryable", "ERROR": "discarded", "CRITICAL": "discarded"}


def context(job: Job) -> dict[str, Any]:
    wait = timeline.current_wait(job)
    entries = [entry for entry in timeline.timeline(job, MAX_SHOWN) if entry.finished_at or wait]
    masker = masked.masker_of(job)
    data = {
        "Arguments": masker.named_args,
        "Result": masker.returned(job.result),
        "Meta": masker.data(job.meta) or None,
    }
    pauses = Pause.objects.filter(Q(worker=None) | Q(worker=job.worker), queue=job.queue)
    # In order of outcome, so that the first shown are those that hold the job back.
    upstream = job.dependencies.order_by("-outcome")
    dependants = Dependency.objects.filter(upstream_id=job.id)
    dead = dead_children([job.id])
    lost_node = (
        job.state == "executing" and nodes.lost(database()).filter(pk=job.attempted_by).first()
    )
    return {
        "title": job.worker.rpartition(".")[2],
        "job": job,
        "original": job,
        "now": display.exact(datetime.now(UTC)),
        "worker": display.name(job.worker),
        "raised_in": job.raised_in and display.name(job.raised_in),
        "last_heard": lost_node and display.relative(nodes.last_heard(lost_node)),
        "dead_children": dead.count(),
        "badge": display.badge(job),
        "is_filling_batch": batches.is_filling(job.gate),
        "timeout": job.timeout and display.duration(job.timeout),
        "fair": job.fair and masker.text(job.fair),
        "debounce_until": job.debounce_until and display.exact(job.debounce_until),
        "expires": job.expires_at and display.exact(job.expires_at),
        "progress": masker.data(job.progress),
        "pause": job.state != "completed" and pauses.first(),
        "blockers": _blockers(job),
        "is_followed_up": job.state == "discarded" and effects.count_followed_up([job.id]),
        "data": {name: display.pretty(value) for name, value in data.items() if value is not None},
        "timeline": _timeline(job, entries, masker),
        "has_earlier_steps": len(entries) >= MAX_SHOWN and job.steps.all()[MAX_SHOWN:].exists(),
        "wait": wait and flows.banner(job, wait, masker),
        "held": timeline.is_held(job) and masker.error_line(job.error or ""),
        "rerun_from": [(key, masker.text(name)) for key, name in rerun.starts(job)],
        "graph": graph.drawing(job, masker),
        "relatives": {
            "Comes after": _relatives("upstream_id", upstream.filter(step=None)),
            "Comes before": _relatives("job_id", dependants.filter(step=None)),
            "Child of": _relatives("job_id", dependants.exclude(step=None)),
            "Children": _relatives("upstream_id", dead, upstream.exclude(step=None)),
        },
        "log_runs": _logged_runs(job, masker),
        "most": MAX_SHOWN,
    }


def _timeline(job: Job, entries: list[Entry], masker: Masker) -> list[dict[str, Any]]:
    """The latest first."""
    events = [_event("Enqueued", job.inserted_at)]
    # Once the job has completed, its failures are history and no cause for alarm.
    tone = "scheduled" if job.state == "completed" else "discarded"
    for error in masker.errors(job.errors):
        at = datetime.fromisoformat(error["at"])
        text = f"Attempt {error['attempt']} failed on {error['node']}"
        if not error["node"] or error["exception"].endswith(".JobCancelled"):
            has_run = error["node"] or (
                job.attempted_at and job.attempted_at.timestamp() < at.timestamp()
            )
            text = "Stopped" if has_run else "Did not run"
        elif error["exception"].endswith(".FlowHeld"):
            text = f"Held on {error['node']}"
        events.append(_event(text, at, tone, error))
    if job.attempted_at and job.state in ("executing", "completed"):
        text = f"Attempt {job.attempt} started on {job.attempted_by}"
        events.append(_event(text, job.attempted_at, "executing"))
    if job.cancelled_at:
        events.append(_event("Cancelled", job.cancelled_at))
    events += [_step_event(entry, masker) for entry in entries if entry.finished_at]
    events.sort(key=lambda event: event["order"])
    if entries and not entries[-1].finished_at:
        events.append(_step_event(entries[-1], masker))
    elif job.state in _LATEST:
        text, column = _LATEST[job.state]
        badge = display.badge(job)
        text = badge.text.capitalize() if badge.note else text
        events.append(_event(text, getattr(job, column), badge.tone))
    return events[::-1]


def _event(text: str, at: datetime, tone: str = "scheduled", error: Any = None) -> dict[str, Any]:
    times = {"order": at.timestamp(), "exact": display.exact(at), "relative": display.relative(at)}
    return {"text": text, "tone": tone, "error": error, **times}


def _step_event(entry: Entry, masker: Masker) -> dict[str, Any]:
    line = flows.line(entry, masker)
    details = {"step": line.step, "value": line.value, "job_id": line.job_id}
    return _event(line.text, line.at, line.tone) | details


def _relatives(column: str, *sources: QuerySet[Dependency]) -> list[dict[str, Any]]:
    """A relative that has been deleted or pruned has only its id."""
    found = [
        id for edges in sources for id in edges.values_list(column, flat=True)[: MAX_SHOWN + 1]
    ]
    ids = list(dict.fromkeys(found))
    jobs = Job.objects.only("worker", *display.BADGE_COLUMNS).in_bulk(ids)
    known = {
        id: {"worker": display.short_name(job.worker), "badge": display.badge(job)}
        for id, job in jobs.items()
    }
    return [{"id": id, **known.get(id, {})} for id in ids]


def _blockers(job: Job) -> list[Job]:
    """The discarded jobs that must complete before this one can run, however far up they are."""
    blockers: list[str] = []
    generation = [job.id] if job.state == "waiting" else []
    for _ in range(MAX_GENERATIONS):
        if not generation or len(blockers) >= MAX_BLOCKERS:
            break
        edges = Dependency.objects.filter(job_id__in=generation)
        dead = edges.filter(job__run_when="completed", outcome="discarded")
        blockers += dead.values_list("upstream_id", flat=True)[:MAX_BLOCKERS]
        pending = edges.filter(outcome="pending").values_list("upstream_id", flat=True)
        generation = list(pending[:MAX_SHOWN])
    return list(Job.objects.filter(pk__in=blockers[:MAX_BLOCKERS]).only("worker", "cause"))


@dataclass
class Run:
    """One run of the handler. After a snooze or a wait, the next has the same attempt number."""

    claim: int
    attempt: int
    started: str
    left_out: int = 0  # Its lines that were not kept or are not shown.
    lines: list[dict[str, Any]] = field(default_factory=list)


def _logged_runs(job: Job, masker: Masker) -> list[Run]:
    """The latest first."""
    runs: dict[int, Run] = {}
    for line in _latest_lines(logs.lines_of(job.id)):
        if line.claim not in runs:
            runs[line.claim] = Run(line.claim, line.attempt, display.exact(line.at))
        run = runs[line.claim]
        # A handler may log faster than its lines are stored, which leaves gaps.
        run.left_out = line.number - 1 - len(run.lines)
        run.lines.append(_shown_line(line, masker))
    return list(runs.values())[::-1]


def _latest_lines(lines: list[LogLine]) -> list[LogLine]:
    characters = 0
    for index in reversed(range(len(lines))):
        characters += len(lines[index].message)
        if characters > MAX_LOG_CHARACTERS:
            return lines[index + 1 :]
    return lines


def _shown_line(line: LogLine, masker: Masker) -> dict[str, Any]:
    return {
        "number": line.number,
        "time": f"{display.local(line.at.timestamp()):%H:%M:%S}",
        "level": line.level,
        "tone": _LEVEL_TONES.get(line.level, "scheduled"),
        "logger": line.logger,
        "message": masker.text(line.message),
    }
