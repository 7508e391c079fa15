"""A node rests slots while quick jobs keep Python busy, and only then."""

import os
import random
import threading
import time
from types import SimpleNamespace

import pytest

from django_moul import enqueue_many, worker
from tests.engine.support import all_complete
from tests.events import happened, record
from tests.internals import crowding

if os.environ.get("ALWAYS_CROWDED"):  # A busy test machine never gives a node a whole core.
    crowding.WAITING_CORES = crowding.LEAST_RATE = 0
    crowding.Crowding._step = lambda self, cores, crowd: setattr(self, "resting", 8)

running = set()
all_slots = threading.Barrier(10)


@worker
def quick(number: int):
    running.add(number)
    time.sleep(0.001)
    record("quick", beside=len(running))
    running.remove(number)


@worker(max_attempts=1)
def meet():
    all_slots.wait(20)


@pytest.fixture
def review(monkeypatch):
    """Returns a function that lets a moment pass, in which every open slot runs like jobs."""
    clock = SimpleNamespace(now=0, cpu=0, monotonic=lambda: clock.now, thread_time=lambda: 0)
    clock.process_time = lambda: clock.cpu
    monkeypatch.setattr(crowding, "time", clock)

    def after(node, cores, jobs=40, held=0):
        seconds = 0.11
        clock.now += seconds
        clock.cpu += cores * seconds
        finished = [(node.open_slots - held) * seconds / jobs for _ in range(jobs)]
        if held:
            finished.append(2)  # A long job ends, and another takes its slot.
        node.review(finished)
        return node.open_slots

    return after


@pytest.mark.parametrize(
    ("load", "slots"),
    [
        pytest.param({"cores": 0.95}, 2, id="busy in Python"),
        pytest.param({"cores": 0.95, "held": 5}, 7, id="beside five long jobs"),
        pytest.param({"cores": 0.4}, 10, id="mostly waiting"),
        pytest.param({"cores": 3}, 10, id="busy without the GIL"),
        pytest.param({"cores": 0.95, "jobs": 3}, 10, id="slow jobs"),
    ],
)
def test_slots_rest_only_for_quick_jobs_that_use_about_one_core(review, load, slots):
    node = crowding.Crowding(10)
    assert [review(node, **load) for _ in range(10)][-1] == slots
    assert review(node, cores=0, jobs=0) == 10


def test_resting_that_slows_the_jobs_down_is_undone_and_seldom_tried_again(review):
    node = crowding.Crowding(20)
    slots = [review(node, cores=node.open_slots / 21, jobs=2 * node.open_slots) for _ in range(200)]
    assert min(slots) < 20 and sum(slots) > 0.98 * 20 * 200


@pytest.mark.parametrize("size", [1, 2, 3, 10, 1000])
def test_a_node_keeps_two_slots_open_and_never_more_than_it_has(review, size):
    chance = random.Random(size)
    node = crowding.Crowding(size)
    for _ in range(500):
        assert min(size, 2) <= review(node, chance.choice([0.6, 0.75, 0.9, 1, 1.1])) <= size


@pytest.mark.on("sqlite")
def test_resting_slots_come_back_for_jobs_that_need_them_all(site):
    enqueue_many(map(quick.prepare, range(3000)))
    enqueue_many(meet.prepare() for _ in range(10))
    site.worker(MOUL={"IMPORTS": [__name__]}, env={"ALWAYS_CROWDED": "1"})
    all_complete()
    beside = [event.beside for event in happened("quick")]
    assert len(beside) == 3000
    assert any(max(beside[start : start + 50]) <= 3 for start in range(500, 2900))
