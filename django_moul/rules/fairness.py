"""Sharing the slots fairly among the keys of a queue.

Each `fair` key has a lane, and jobs without a key share one more. The index of available jobs is
ordered by queue, priority and lane, so a node can step from one lane to the next at a fixed cost,
however many lanes there are and however long each is. It goes round them, remembering where it
stopped. A free slot goes to the lane that has the fewest jobs executing on all nodes, and among
equals to the one that comes next. Enqueueing counts nothing and locks nothing.
The jobs that a limit holds back are let through in the same way; see `next_at_gate`.

A lane's name begins with a hexadecimal digest, so the plain lane sorts last. The ordinary claim
therefore meets a fair job first if there is one, and costs nothing more if there is none.
"""

import heapq
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from django_moul.core.outcomes import COLUMNS, Claim, Ending, Outcome
from django_moul.core.rules import Among, Request, Rule, Workers
from django_moul.db import Database
from django_moul.db.base import LANE_ORDER, Lanes
from django_moul.options import PLAIN_LANE
from django_moul.rules.limits import digest

QUICK_SECONDS = 0.05  # Jobs this short may fill every slot, since nobody waits long for them.
MOST_REMEMBERED = 10_000  # Lanes or priorities. Forgetting them costs only a little accuracy.

_MANY = 10**6  # More lanes than there can be jobs executing.
_DIGEST_LENGTH = 16
_SHOWN_LENGTH = 47  # What is left of the column for the key itself.
_AVAILABLE = "moul_job @index(moul_available) WHERE state = 'available' AND queue = ?"
_NEXT_PRIORITY = f"SELECT priority FROM {_AVAILABLE} AND priority >= ? ORDER BY priority LIMIT 1"
# The subquery keeps PostgreSQL from that state's own index, where it would search for the gate.
_AT_GATE = "moul_job @index(moul_gated) WHERE gate = ? AND state = (SELECT '{}')"

_last_released: dict[str, str] = {}  # The lane that this process last let through, by gate.


@lru_cache(maxsize=1024)
def lane_of(key: str) -> str:
    """The digest tells keys apart. What follows it is for people, and safe in any database."""
    if not key:
        return PLAIN_LANE
    shown = "".join(
        char if char.isprintable() and char < "\ufffe" else "?" for char in key[:_SHOWN_LENGTH]
    )
    return f"{digest(ascii(key))[:_DIGEST_LENGTH]}:{shown}".rstrip()


def _any_has_fair_key(jobs: list[Claim]) -> bool:
    return bool([job for job in jobs if job.lane != PLAIN_LANE])


class _Pick(NamedTuple):
    priority: int
    is_alone: bool  # Its lane has no other job executing, or picked before it.


class Fairness(Rule):
    def __init__(self, node: str, workers: Workers) -> None:
        super().__init__(node, workers)
        # Each node starts somewhere else, so that restarts do not favour the first lanes.
        self._start = digest(node)
        self._last_served: dict[tuple[str, int], str] = {}  # Lanes, by queue and priority.
        self._quick: set[str] = set()  # The lanes whose latest job here was quick.
        self._picks: dict[str, _Pick] = {}  # By job, for the claim that is under way.
        self._queues: set[str] = set()  # Those in which the last claim found fair jobs.

    def pick(self, request: Request, count: int) -> list[Claim]:
        if request.queue not in self._queues:
            jobs = request.head(count)
            if request.among is Among.SUSPECTS or not _any_has_fair_key(jobs):
                return jobs
        return self._pick_from_lanes(request, count)

    def _pick_from_lanes(self, request: Request, count: int) -> list[Claim]:
        """Lock up to `count` jobs, in the order in which they should start."""
        db = request.db
        queue = request.queue
        self._picks = {}
        jobs: list[Claim] = []
        held, first = _survey(db, queue)
        for priority in _priorities(db, queue, first):
            start = self._last_served.get((queue, priority), self._start)
            lanes = _Lanes(db, COLUMNS, request.among.value, (queue, priority), held, lock=True)
            for row in lanes.deal(start, count - len(jobs)):
                job = Claim(request.token, queue, *row)
                self._picks[job.id] = _Pick(priority, is_alone=not held[job.lane])
                held[job.lane] += 1
                jobs.append(job)
            if len(jobs) == count:
                break
        if _any_has_fair_key(jobs):
            self._queues.add(queue)
        else:
            self._queues.discard(queue)
        return jobs

    def needing_slots(self, request: Request, jobs: list[Claim]) -> list[Claim]:
        return list(filter(self._needs_slot, jobs)) if request.queue in self._queues else []

    def _needs_slot(self, job: Claim) -> bool:
        """Whether a picked job may be claimed only for a slot that is free now.

        Jobs that are claimed ahead start in order as slots come free. Among quick jobs that is
        harmless, but slow ones would stay, and one key would end up in every slot.
        """
        pick = self._picks.get(job.id)
        return pick is not None and not pick.is_alone and job.lane not in self._quick

    def start(self, request: Request, jobs: list[Claim]) -> list[Claim]:
        if not self._picks:
            return jobs
        if len(self._last_served) > MOST_REMEMBERED:
            self._last_served.clear()
        for job in jobs:
            pick = self._picks.get(job.id)
            if pick:
                self._last_served[request.queue, pick.priority] = job.lane
        self._picks = {}
        return jobs

    def note_outcomes(self, outcomes: list[Outcome]) -> None:
        if not self._queues:
            return
        if len(self._quick) > MOST_REMEMBERED:
            self._quick.clear()
        for outcome in outcomes:
            lane = outcome.claim.lane
            if outcome.ran > QUICK_SECONDS:
                self._quick.discard(lane)
            elif outcome.ending is not Ending.UNSTARTED:
                self._quick.add(lane)


def next_at_gate(db: Database, gate: str, queue: str, priority: int, count: int) -> list[str]:
    """The `count` parked jobs that are next to pass a gate that several lanes share."""
    sql = f"SELECT lane, COUNT(*) FROM {_AT_GATE.format('executing')} GROUP BY lane"
    held = Counter(dict(db.rows(sql, gate)))
    start = _last_released.get(gate) or secrets.token_hex(_DIGEST_LENGTH)
    parked = _AT_GATE.format("waiting")
    lanes = _Lanes(db, "id, lane", parked, (gate, queue, priority), held, lock=False)
    rows = lanes.deal(start, count)
    if len(_last_released) > MOST_REMEMBERED:
        _last_released.clear()
    if rows:
        _last_released[gate] = rows[-1][-1]
    return [job_id for job_id, _ in rows]


class _Lanes:
    """The lanes of one queue and priority, read no further than one claim needs.

    `columns` end in the lane. `params` are those of `source`, and then the queue and the priority.
    """

    def __init__(
        self,
        db: Database,
        columns: str,
        source: str,
        params: Sequence[Any],
        held: Counter[str],
        *,
        lock: bool,
    ) -> None:
        self.db = db
        self.columns = columns
        self.source = f"{source} AND queue = ? AND priority = ?"
        self.params = params
        self.held = held
        self.lock = lock
        self.fronts: dict[str, list[Any]] = {}  # Each lane's first rows, in rotation order.
        self.ended: set[str] = set()  # The lanes that have no more jobs than have been read.

    def deal(self, start: str, count: int) -> list[Any]:
        """The rows that get `count` slots, each ending in its lane. The round begins after `start`.

        A lane that cannot use its share leaves it to the others.
        """
        # No lane can beat one that holds nothing, and with many keys there are enough of those.
        busy = set(+self.held)
        heads = self._heads(Lanes(start, PLAIN_LANE, busy), count)
        if len(heads) < count:
            heads += self._heads(Lanes("", start, busy), count - len(heads))
        if len(heads) == count:
            return heads

        # So the lanes are few, and we can list them all.
        found = self.db.distinct("lane", self.source, *self.params, most=_MANY) if busy else []
        idle = {row[-1]: [row] for row in heads}
        lanes = [*idle, *(lane for lane in found if self.held[lane])]
        lanes.sort(key=lambda lane: (lane <= start, lane))
        self.fronts = {lane: idle.get(lane, []) for lane in lanes}
        while True:
            shares = self._share(count)
            unread = {lane: index + 1 for lane, index in shares if index >= len(self.fronts[lane])}
            if not unread:
                return [self.fronts[lane][index] for lane, index in shares]
            self._read(list(unread), depth=max(unread.values()))

    def _heads(self, lanes: Lanes, count: int) -> list[Any]:
        return self.db.lane_heads(
            self.columns, self.source, *self.params, lanes=lanes, count=count, lock=self.lock
        )

    def _share(self, count: int) -> list[tuple[str, int]]:
        """Give one slot after another to the lane that holds fewest, as an index into that lane."""
        waiting = [
            (self.held[lane], order, lane, 0)
            for order, lane in enumerate(self.fronts)
            if self._has(lane, 0)
        ]
        heapq.heapify(waiting)
        shares: list[tuple[str, int]] = []
        while waiting and len(shares) < count:
            holds, order, lane, index = heapq.heappop(waiting)
            shares.append((lane, index))
            if self._has(lane, index + 1):
                heapq.heappush(waiting, (holds + 1, order, lane, index + 1))
        return shares

    def _has(self, lane: str, index: int) -> bool:
        """Whether a lane has a job at this index, for all that we know."""
        return lane not in self.ended or index < len(self.fronts[lane])

    def _read(self, lanes: list[str], depth: int) -> None:
        found = defaultdict(list)
        source = f"{self.source} AND lane = ?"
        keys = [(*self.params, lane) for lane in lanes]
        rows = self.db.fronts(self.columns, source, LANE_ORDER, keys, depth, lock=self.lock)
        for row in rows:
            found[row[-1]].append(row)
        for lane in lanes:
            self.fronts[lane] = found[lane]
            if len(found[lane]) < depth:
                self.ended.add(lane)


def _survey(db: Database, queue: str) -> tuple[Counter[str], int | None]:
    """How many jobs each lane has executing, and the first priority that has any available."""
    sql = f"""SELECT lane, COUNT(*) FROM moul_job @index(moul_executing)
        WHERE state = 'executing' AND queue = ? GROUP BY lane
        UNION ALL SELECT NULL, ({_NEXT_PRIORITY})"""
    counts = dict(db.rows(sql, queue, queue, -(2**31)))
    priority = counts.pop(None)
    return Counter(counts), priority


def _priorities(db: Database, queue: str, priority: int | None) -> Iterator[int]:
    """From this one on, those that have available jobs."""
    while priority is not None:
        yield priority
        found = db.column(_NEXT_PRIORITY, queue, priority + 1) if priority + 1 < 2**31 else []
        priority = found[0] if found else None
