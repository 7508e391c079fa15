"""Random workflows with limits and pauses, in which anything may happen between a node's moves.

GRAPH_SEEDS=500 tries more of them.
"""

import os
import random
from collections import Counter, defaultdict

import pytest

from django_moul import Limit, pause, resume, worker
from django_moul.models import Job, Recheck
from django_moul.testing import drain
from tests import by_hand
from tests.internals import Ending

QUEUES = ["default", "other"]
ENDINGS = [*[Ending.COMPLETED] * 4, Ending.FAILED, Ending.DISCARDED, Ending.UNSTARTED]


@worker(max_attempts=2)
def free(key): ...


@worker(max_attempts=2, limit=Limit(running=2, key="{key}"))
def limited(key): ...


@worker(max_attempts=2, unique=True, limit=Limit(running=1))
def single(key): ...


def is_met(when, upstream):
    """`upstream` has a set of states for each job."""
    if when == "completed":
        return all("completed" in states for states in upstream)
    if when == "finished":
        return all(states & {"completed", "discarded", "deleted"} for states in upstream)
    return any(states & {"discarded", "deleted"} for states in upstream)


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.needs, self.running = {}, []
        self.state, self.history = {}, defaultdict(set)

    def observe(self):
        stored = dict(Job.objects.values_list("id", "state"))
        for job_id, last in self.state.items():
            stored.setdefault(job_id, "completed" if last == "completed" else "deleted")
        self.state = stored
        for job_id, state in stored.items():
            self.history[job_id].add(state)

    def needs_a_deleted_job(self, job_id):
        when, after = self.needs.get(job_id, (None, []))
        return when == "completed" and any(
            self.state[upstream] == "deleted"
            or (self.state[upstream] == "discarded" and self.needs_a_deleted_job(upstream))
            for upstream in after
        )

    def some(self, count, **filters):
        jobs = list(Job.objects.filter(**filters).order_by("sequence"))[-8:]
        return self.random.sample(jobs, min(count, len(jobs)))

    def enqueue(self):
        choice = self.random.choice
        chosen = choice([free, limited, limited, single])
        chosen = chosen.using(queue=choice(QUEUES), priority=choice([0, 0, 1]))
        after = [] if chosen.unique else self.some(choice([0, 0, 1, 2, 3]))
        when = choice(["completed", "completed", "finished", "discarded"])
        job = (chosen.using(after=after, when=when) if after else chosen).enqueue(choice("aab"))
        if after:
            self.needs[job.id] = when, [upstream.id for upstream in after]

    def claim(self):
        for job in by_hand.claim(self.random.randint(1, 4), self.random.choice(QUEUES)):
            when, after = self.needs.get(job.id, ("completed", []))
            assert is_met(when, [self.history[upstream] for upstream in after]), "too early"
            self.running.append(job)
        busy = Counter(
            (job.worker, job.worker == limited.name and job.args) for job in self.running
        )
        for (name, _), count in busy.items():
            assert count <= {limited.name: 2, single.name: 1}.get(name, count)

    def end(self):
        if self.running:
            job = self.running.pop(self.random.randrange(len(self.running)))
            by_hand.end(job, self.random.choice(ENDINGS))

    def interfere(self):
        action = self.random.choice(["retry", "retry", "cancel", "delete"])
        for job in self.some(1, **{"state": "discarded"} if action == "retry" else {}):
            getattr(Job.objects.filter(pk=job.id) if action == "delete" else job, action)()

    def switch(self):
        name = self.random.choice([free, limited, single]).name
        self.random.choice([pause, resume])(self.random.choice(QUEUES), name)

    def finish(self):
        for job in self.running:
            by_hand.end(job)
        for queue in QUEUES:
            for each in (free, limited, single):
                resume(queue, each.name)
        drain()
        self.observe()


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRAPH_SEEDS", 5))))
def test_no_job_runs_too_early_and_none_is_stranded(db, clock, seed):
    world = World(seed)
    moves = [world.enqueue, world.claim, world.end, by_hand.catch_up]
    moves += [world.interfere, world.switch, by_hand.prune_all]
    for move in world.random.choices(moves, [6, 6, 8, 5, 3, 1, 0.5], k=200):
        clock.tick()
        move()
        world.observe()
    world.finish()

    for job in Job.objects.exclude(state__in=["completed", "discarded"]):
        when, after = world.needs[job.id]
        upstream = [{world.state[job_id]} for job_id in after]
        assert job.state == "waiting" and not is_met(when, upstream)
        assert {"waiting"} in upstream or (when == "completed" and {"discarded"} in upstream)
        assert not world.needs_a_deleted_job(job.id)
    for job in Job.objects.filter(cause__contains="UpstreamDeleted"):
        assert world.needs_a_deleted_job(job.id)
    assert not Recheck.objects.exists()
