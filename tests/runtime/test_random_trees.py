"""Random trees of groups, timeouts, failures and cancellations keep the runtime's promises."""

import asyncio
import itertools
import random
from collections import Counter
from contextlib import suppress
from functools import partial

from django_moul import runtime as rt

from .actors import FOREVER, Boom, cancel_after, clock, context_chain

SEEDS = range(1000)
PERMITS = 2


class Tree:
    """Grows as it runs. Times are small whole numbers, so that events often coincide."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.semaphore = rt.Semaphore(PERMITS)
        self.queue = rt.Queue(rt.Blocking(self.random.randrange(3)))
        self.items = itertools.count()
        self.holders = 0
        self.sent, self.received = [], []
        self.running = Counter()  # Live nodes beneath each node, by path.
        self.names = itertools.count()
        self.faults = []

    def seconds(self):
        return self.random.randrange(4)

    def chance(self, odds):
        return self.random.random() < odds

    async def node(self, path, escaped):
        """Run one random step. Whatever comes out must hold every error that left a child."""
        path = (*path, next(self.names))
        leaves = [self.sleep, self.fail, self.hold, self.put, self.get]
        branches = [self.group, self.group, self.timeout, self.foreign, self.protect, self.batch]
        step = self.random.choice(branches if self.chance(1.25 - len(path) / 4) else leaves)
        from_children, outcome = [], None
        self.running.update(path[:-1])
        try:
            await step(partial(self.node, path, from_children))
        except Boom as error:
            outcome = error
            escaped.extend(e for e in context_chain(error) if isinstance(e, Boom))
            raise
        finally:
            self.running.subtract(path[:-1])
            if self.running[path[-1]]:
                self.faults.append(f"a task outlived its {step.__name__}")
            if not set(from_children) <= set(context_chain(outcome)):
                self.faults.append(f"{step.__name__} lost an error")

    async def sleep(self, _):
        await rt.sleep(self.seconds())

    async def fail(self, _):
        try:
            await asyncio.sleep(self.seconds())
        finally:
            if self.chance(0.5):
                raise Boom

    async def hold(self, _):
        async with self.semaphore:
            self.holders += 1
            try:
                assert self.holders <= PERMITS
                await rt.sleep(self.seconds())
            finally:
                self.holders -= 1

    async def put(self, _):
        item = next(self.items)

        async def put():
            await self.queue.put(item)
            return [item]

        self.sent.extend(await rt.with_timeout_opt(self.seconds(), put, default=[]))

    async def get(self, _):
        with suppress(TimeoutError):
            self.received.append(await rt.with_timeout(self.seconds(), self.queue.get))

    async def group(self, child):
        async def body(group):
            tasks = [group.spawn(child, no_wait=self.chance(0.2)) for _ in range(3)]
            if self.chance(0.3):
                group.add_defer(child)
            await rt.sleep(self.seconds())
            self.random.choice(tasks).cancel(grace=self.seconds())
            if self.chance(0.2):
                await group.return_immediately()

        await rt.with_task_group(body)

    async def timeout(self, child):
        await rt.with_timeout_opt(self.seconds(), child)

    async def foreign(self, child):
        with suppress(TimeoutError):
            async with asyncio.timeout(self.seconds()):
                await child()

    async def protect(self, child):
        await rt.protect_from_cancel(child)

    async def batch(self, child):
        combine = self.random.choice([rt.all, rt.any])
        await combine([child] * 3, max_concurrent=self.random.choice([None, 1, 2]))

    async def run(self):
        """Run a tree, and cancel it at a random moment. That must stop the sleep that follows."""

        async def root():
            with suppress(Boom):
                await self.node((), [])
            await asyncio.sleep(FOREVER)

        started = clock()
        task = await cancel_after(self.random.randrange(8), root, grace=self.seconds())
        assert task.cancelled
        assert clock() - started < FOREVER


async def test_no_task_error_permit_or_item_is_lost():
    items_passed = 0
    for seed in SEEDS:
        tree = Tree(seed)
        await tree.run()
        left_over = list(iter(tree.queue.try_get, None))
        free_permits = list(iter(tree.semaphore.try_acquire, False))
        assert tree.faults == [], seed
        assert asyncio.all_tasks() == {asyncio.current_task()}, seed
        assert sorted(tree.received + left_over) == sorted(tree.sent), seed
        assert len(free_permits) == PERMITS, seed
        items_passed += len(tree.received)
    assert items_passed > len(SEEDS) / 10
