"""A workflow, laid out for drawing: rows of boxes, and the lines between them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlencode

from django_moul.admin import display
from django_moul.masking import Masker
from django_moul.models import Job
from django_moul.operate import graph, search
from django_moul.operate.graph import Crowd, Link

MAX_BOXES_IN_A_ROW = 4  # A wider row has a box for each worker, or failing that one for them all.

# In pixels.
BOX_WIDTH = 200
TITLE_HEIGHT = 50
STATE_HEIGHT = 22
COLUMN_GAP = 20
ROW_GAP = 36

_GONE = display.Badge("deleted", "scheduled")


class State(NamedTuple):
    text: str
    tone: str
    query: str | None = None  # It makes the job list show these jobs.


@dataclass(eq=False)
class Box:
    """One job, or several."""

    title: str
    subtitle: str
    states: list[State]
    ids: list[str] = field(default_factory=list)
    job_id: str | None = None  # Set if it is one job that still exists.
    x: int = 0
    y: int = 0

    @property
    def short_title(self) -> str:
        return self.title.rpartition(".")[2] if self.ids else self.title

    @property
    def height(self) -> int:
        return TITLE_HEIGHT + STATE_HEIGHT * len(self.states)

    @property
    def tone(self) -> str:
        """The colour of whichever state most needs attention."""
        tones = {state.tone for state in self.states}
        by_urgency = ("discarded", "retryable", "executing", "available", "waiting", "completed")
        return next((tone for tone in by_urgency if tone in tones), "scheduled")


def drawing(job: Job, masker: Masker) -> dict[str, Any] | None:
    """None for a job that is linked to no other."""
    workflow = graph.around(job.id)
    if not workflow.links and not workflow.crowds:
        return None
    jobs = Job.objects.only("worker", *display.BADGE_COLUMNS).in_bulk(workflow.ids)
    depths = _depths(workflow.ids, workflow.links)
    ids_by_depth = defaultdict(list)
    for job_id in sorted(workflow.ids):
        ids_by_depth[depths[job_id]].append(job_id)
    rows = defaultdict[int, list[Box]](list)
    for depth, ids in ids_by_depth.items():
        rows[depth] = [
            _box(group, jobs, workflow.links) for group in _groups(ids, jobs, apart=job.id)
        ]

    box_of = {job_id: box for row in rows.values() for box in row for job_id in box.ids}
    lines = {(box_of[link.earlier], box_of[link.later]): link.is_child for link in workflow.links}
    for crowd in workflow.crowds:
        box = _crowd_box(crowd, masker)
        rows[depths[crowd.parent] + 1].append(box)
        lines[box_of[crowd.parent], box] = True

    row_bottoms = _place([rows[depth] for depth in sorted(rows)], lines)
    return {
        "boxes": list(row_bottoms),
        "lines": sorted(
            (_path(start, end, row_bottoms[start]), is_child)
            for (start, end), is_child in lines.items()
            if start.y < end.y
        ),
        "box_width": BOX_WIDTH,
        "width": max(box.x for box in row_bottoms) + BOX_WIDTH,
        "height": max(row_bottoms.values()),
        "is_whole": workflow.is_whole,
    }


def _depths(ids: set[str], links: set[Link]) -> dict[str, int]:
    """Each job's row, which is below those of all the jobs that lead to it."""
    later = defaultdict(list)
    for link in links:
        later[link.earlier].append(link.later)
    unplaced_before = Counter(link.later for link in links)
    depths: dict[str, int] = {}
    row = {job_id for job_id in ids if not unplaced_before[job_id]}
    depth = 0
    while row:
        depths |= dict.fromkeys(row, depth)
        following = [job_id for placed in row for job_id in later[placed]]
        unplaced_before.subtract(following)
        row = {job_id for job_id in following if not unplaced_before[job_id]}
        depth += 1
    # Unique children can close a circle, whose jobs have no order. They share the last row.
    return dict.fromkeys(ids, depth) | depths


def _groups(ids: list[str], jobs: dict[str, Job], apart: str) -> list[list[str]]:
    """Divide a row among its boxes. The job whose page this is always has its own."""
    own = [[apart]] if apart in ids else []
    others = [job_id for job_id in ids if job_id != apart]
    if len(ids) <= MAX_BOXES_IN_A_ROW:
        return own + [[job_id] for job_id in others]
    by_worker = defaultdict(list)
    for job_id in others:
        by_worker[jobs[job_id].worker if job_id in jobs else None].append(job_id)
    groups = own + list(by_worker.values())
    return groups if len(groups) <= MAX_BOXES_IN_A_ROW else [*own, others]


def _box(ids: list[str], jobs: dict[str, Job], links: set[Link]) -> Box:
    workers = {jobs[job_id].worker for job_id in ids if job_id in jobs}
    if len(workers) > 1:
        title = f"{display.number(len(workers))} workers"
    else:
        title = next(iter(workers), "Deleted or pruned")
    by_badge = defaultdict(list)
    for job_id in ids:
        by_badge[display.badge(jobs[job_id]) if job_id in jobs else _GONE].append(job_id)
    if len(ids) == 1:
        (badge,) = by_badge
        job_id = ids[0]
        states = [State(badge.text, badge.tone)]
        return Box(title, job_id, states, ids, job_id if job_id in jobs else None)
    states = [
        _counted(
            len(members),
            badge,
            None if badge is _GONE else _filters_for([jobs[id] for id in members], links),
        )
        for badge, members in sorted(by_badge.items())
    ]
    return Box(title, display.jobs(len(ids)), states, ids)


def _crowd_box(crowd: Crowd, masker: Masker) -> Box:
    states = []
    for state, count in sorted(crowd.states.items()):
        if state == _GONE.text:
            states.append(_counted(count, _GONE, None))
        else:
            filters = {"parent": crowd.parent, "state": state}
            states.append(_counted(count, display.Badge(state, state), filters))
    uncounted = crowd.total - crowd.states.total()
    if uncounted:
        badge = display.Badge("not counted", "scheduled")
        states.append(_counted(uncounted, badge, {"parent": crowd.parent}))
    return Box(masker.text(crowd.step), f"{display.number(crowd.total)} children", states)


def _filters_for(members: list[Job], links: set[Link]) -> dict[str, str]:
    """Few jobs are named. More are found by what they share, which other jobs may share too."""
    ids = {job.id for job in members}
    if len(" ".join(ids)) <= search.MAX_CHARACTERS:
        return {"q": " ".join(sorted(ids))}
    shared = {
        "state": {job.state for job in members},
        "worker": {job.worker for job in members},
        "parent": {link.earlier for link in links if link.is_child and link.later in ids},
    }
    return {name: values.pop() for name, values in shared.items() if len(values) == 1}


def _counted(count: int, badge: display.Badge, filters: dict[str, str] | None) -> State:
    query = urlencode(filters) if filters else None
    return State(f"{display.number(count)} {badge.text}", badge.tone, query)


def _place(rows: list[list[Box]], lines: Iterable[tuple[Box, Box]]) -> dict[Box, int]:
    """Give each box its position. Returns the bottom of each one's row."""
    above = defaultdict(list)
    for start, end in lines:
        above[end].append(start)
    bottoms = {}
    top = 0
    for row in rows:
        # Keeping a box near those that lead to it makes fewer lines cross.
        row.sort(key=lambda box: min((start.x for start in above[box]), default=0))
        bottom = top + max(box.height for box in row)
        for column, box in enumerate(row):
            box.x = COLUMN_GAP + column * (BOX_WIDTH + COLUMN_GAP)
            box.y = top
            bottoms[box] = bottom
        top = bottom + ROW_GAP
    return bottoms


def _path(start: Box, end: Box, row_bottom: int) -> str:
    """An SVG path from the bottom of one box to the top of another."""
    start_x = start.x + BOX_WIDTH // 2
    end_x = end.x + BOX_WIDTH // 2
    down = f"M{start_x} {start.y + start.height} V{row_bottom}"
    if end.y == row_bottom + ROW_GAP:
        return f"{down} {_bend(start_x, end_x, row_bottom)}"
    # It passes other rows between their boxes, so as not to seem to come from one of them.
    gap_x = end.x - COLUMN_GAP // 2
    last_gap = end.y - ROW_GAP
    return f"{down} {_bend(start_x, gap_x, row_bottom)} V{last_gap} {_bend(gap_x, end_x, last_gap)}"


def _bend(from_x: int, to_x: int, top: int) -> str:
    """A curve across the gap between two rows."""
    middle = top + ROW_GAP // 2
    return f"C{from_x} {middle} {to_x} {middle} {to_x} {top + ROW_GAP}"
