"""The process that `moul_worker` starts. It runs no jobs, but keeps nodes running.

It is one task group, whose loops call three threads for whatever may block:

    supervisor
    ├── renew leases                     heartbeat thread
    ├── release dead nodes' jobs         rescuer thread
    ├── start nodes for suspects         rescuer thread
    ├── tick schedules, prune old jobs   chores thread
    └── keep a node, for each process
        └── outlive it, then release its jobs

The supervisor ends when its last node has. Its event loop runs none of the project's code.
"""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from django_moul import conf, runtime
from django_moul.core import callbacks
from django_moul.core.threads import DatabaseThread, protect_this_thread
from django_moul.db import database, disconnect, notify
from django_moul.db.notify import fifo, folders
from django_moul.engine.processes import Parent, on_stop_signals
from django_moul.engine.shared import Launch, NodeConfig
from django_moul.engine.supervisor import chores
from django_moul.engine.supervisor.caps import BorrowedSlots
from django_moul.engine.supervisor.leases import Heartbeat, extend_by_file
from django_moul.engine.supervisor.process import NodeProcess
from django_moul.engine.supervisor.rescuer import Rescuer, release_jobs_of
from django_moul.exceptions import MoulError
from django_moul.rules import suspects
from django_moul.timing import (
    LAST_CALL_SECONDS,
    LAST_HOOKS_SECONDS,
    LAST_RELEASE_SECONDS,
    RETRY,
    timing,
)

logger = logging.getLogger("django_moul")

MAX_SUSPECT_NODES = 10  # Each is a whole process, and the crash may have been for lack of memory.
SUSPECT_POLL_SECONDS = 1
STOPPING_CHECK_SECONDS = 0.1
FLUSH_SECONDS = 0.25
# Nodes that die before they have worked are started ever more slowly.
RESTART = runtime.ExponentialDelay(initial=0.25, factor=2, maximum=5)


class StartFailed(MoulError):
    """A node exited before it could look for work."""


def supervise(config: NodeConfig, processes: int, launch: Launch) -> None:
    """Run nodes until a signal stops them, or a burst is over."""
    database().prepare()
    supervisor = Supervisor(config, processes, launch)
    disconnect()
    with callbacks.running():
        protect_this_thread()
        try:
            runtime.run(supervisor.run)
        finally:
            callbacks.flush(FLUSH_SECONDS)


class Supervisor:
    def __init__(self, config: NodeConfig, process_count: int, launch: Launch) -> None:
        self._config = config
        self._process_count = process_count
        self._launch = launch
        self._db = database()  # Only its settings are used. The threads have their own.
        self._processes: dict[str, NodeProcess] = {}
        self._heartbeat = Heartbeat(self._processes)
        self._rescuer = Rescuer(self._heartbeat)
        self._rescuer_thread = DatabaseThread("moul-rescuer")
        self._chores_thread = DatabaseThread("moul-chores")
        self._changed = runtime.Cond()  # A node has exited, or a stop has begun.
        self._released = runtime.Cond()
        self._borrowed = BorrowedSlots(config, process_count)
        self._awaiting_a_node: set[str] = set()  # Queues whose suspects have one on its way.
        self._was_signalled = False
        self._grace_ends = float("inf")
        self._waited_until = 0.0  # When a stop was last held up by an unrepeatable job.

    async def run(self) -> None:
        self._folder = folders.create(self._db.connection)
        self._call_on_loop = asyncio.get_running_loop().call_soon_threadsafe
        if parent := Parent.inherit():
            parent.follow(self._follow_parent)
        with on_stop_signals(partial(self._call_on_loop, self._note_signal)):
            try:
                await runtime.with_task_group(self._run_loops)
                await self._unless(self._is_out_of_time, self._finish)
            finally:
                threads = self._heartbeat.thread, self._rescuer_thread, self._chores_thread
                await runtime.protect_from_cancel(partial(runtime.all, [t.close for t in threads]))

    async def _finish(self) -> None:
        await self._heartbeat.thread.call(lambda db: db.finish())

    async def _run_loops(self, group: runtime.TaskGroup) -> None:
        urgently = dataclasses.replace(RETRY, maximum=timing().retry_renewal_within)
        group.spawn_loop(self._heartbeat.renew, no_wait=True, retry=urgently)
        thread = self._chores_thread
        group.spawn_loop(partial(chores.tick, thread), no_wait=True, retry=RETRY)
        group.spawn_loop(partial(chores.prune_all, thread, sweeps={}), no_wait=True, retry=RETRY)
        if self._config.burst:
            await self._unless(self._is_stopping, self._rescue_before_burst)
        group.spawn_loop(self._rescue, no_wait=True, retry=RETRY)
        group.spawn_loop(partial(self._serve_suspects, group), no_wait=True, retry=RETRY)
        for number in range(self._process_count):
            group.spawn(partial(self._keep_a_node, group, number))

    # Nodes

    async def _keep_a_node(self, group: runtime.TaskGroup, number: int) -> None:
        """Start a node, and another as soon as that one claims no more."""
        delays = RESTART.delays()
        while not self._is_stopping():
            process = self._new_process(self._config)
            self._borrowed.add_lender(number, process)
            await self._start(process)
            outlived = group.spawn(partial(self._outlive, process))
            await self._until(partial(_claims_no_more, process))
            if self._is_stopping() or process.shared.is_done:
                return
            if self._config.burst:  # The next node must see the jobs that this one leaves behind.
                await outlived.wait()
            if process.has_worked:
                delays = RESTART.delays()
            elif self._config.burst:
                raise StartFailed("A node exited as it started; its error is above.")
            else:
                await self._unless(self._is_stopping, partial(runtime.sleep, next(delays)))

    async def _serve_suspects(self, group: runtime.TaskGroup) -> None:
        """Start a node of one slot where suspects are waiting, and those that we have are busy."""
        await runtime.with_timeout_opt(SUSPECT_POLL_SECONDS, self._released.wait)
        if self._is_stopping():
            return
        most = min(self._config.concurrency, MAX_SUSPECT_NODES)
        waiting = partial(suspects.waiting, served=self._config.queues)
        for queue in await self._rescuer_thread.call(waiting):
            has_slot = self._borrowed.counts.total() < most and self._borrowed.can_borrow(queue)
            if has_slot and queue not in self._awaiting_a_node:
                self._awaiting_a_node.add(queue)
                asked_at = self._borrowed.borrow(queue)
                group.spawn(partial(self._run_suspects, group, queue, asked_at))

    async def _run_suspects(self, group: runtime.TaskGroup, queue: str, asked_at: float) -> None:
        await self._until(lambda: self._is_stopping() or self._borrowed.is_free(queue, asked_at))
        config = dataclasses.replace(
            self._config, queues={queue: None}, concurrency=1, burst=True, runs_suspects=True
        )
        process = self._new_process(config)
        await self._start(process)
        group.spawn(partial(self._outlive, process))
        await self._until(lambda: process.has_worked or process.has_exited)
        self._awaiting_a_node.remove(queue)
        await self._until(lambda: process.has_exited)
        self._borrowed.give_back(queue)

    def _new_process(self, config: NodeConfig) -> NodeProcess:
        # The folder is made each time, since a cleaner of old files may have removed it.
        process = NodeProcess(config, folders.create(self._db.connection))
        self._processes[process.name] = process
        return process

    async def _start(self, process: NodeProcess) -> None:
        register = partial(runtime.retry, RETRY, partial(self._heartbeat.register, process))
        await self._unless(self._is_stopping, register)
        if not self._is_stopping():
            try:
                process.start(self._launch, partial(self._call_on_loop, self._changed.broadcast))
            except OSError:
                logger.exception("Cannot start a node.")

    async def _outlive(self, process: NodeProcess) -> None:
        """Wait for a node to exit, ending it if need be, and release its jobs."""
        try:
            while not process.has_exited:
                if self._db.has_one_writer:
                    extend_by_file(process, self._folder)
                process.kill_if_overdue()
                self._waited_until = max(self._waited_until, process.waited_until)
                self._heartbeat.replace_if_stalled(process)
                await self._pause()
            await self._unless(self._is_out_of_time, partial(self._release, process))
            self._released.broadcast()
        finally:
            del self._processes[process.name]
            process.close()

    async def _release(self, process: NodeProcess) -> None:
        release = partial(release_jobs_of, node=process.name, report=process.exit_report())
        try:
            while not await runtime.retry(RETRY, partial(self._rescuer_thread.call, release)):
                await runtime.sleep(timing().retry_renewal_within)
        except asyncio.CancelledError:
            logger.warning(
                "Node %s could not be released, since the database did not answer in time. "
                "The next worker will treat any jobs that it held as crashed.",
                process.name,
            )
            raise

    # Other supervisors' nodes

    async def _rescue(self) -> None:
        await runtime.sleep(await self._sweep())

    async def _rescue_before_burst(self) -> None:
        """A burst could be over before we may believe in a lapsed lease, and so never rescue."""
        wait = await runtime.retry(RETRY, self._sweep)
        while self._rescuer.is_in_doubt:
            await runtime.sleep(wait)
            wait = await runtime.retry(RETRY, self._sweep)

    async def _sweep(self) -> float:
        return await self._rescuer_thread.call(partial(self._rescuer.sweep, ours=self._processes))

    # Stopping

    def _is_stopping(self) -> bool:
        return self._grace_ends < float("inf")

    def _note_signal(self) -> None:
        self._stop(now=self._was_signalled)
        self._was_signalled = True

    def _follow_parent(self, now: bool) -> None:
        with suppress(RuntimeError):  # This is another thread, and the loop may have closed.
            self._call_on_loop(self._stop, now)

    def _stop(self, now: bool) -> None:
        grace = 0 if now else conf.settings().shutdown_grace
        if not (now or self._is_stopping()):
            logger.info("Stopping: jobs have %g s to finish. A second signal stops them.", grace)
        self._grace_ends = min(self._grace_ends, time.monotonic() + grace)
        for process in self._processes.values():
            process.shared.stop(self._grace_ends, waits_for_unrepeatable=not now)
        fifo.notify(self._folder, notify.ANYTHING)
        self._changed.broadcast()

    def _is_out_of_time(self) -> bool:
        overtime = LAST_CALL_SECONDS + LAST_HOOKS_SECONDS + LAST_RELEASE_SECONDS
        return time.monotonic() > max(self._grace_ends, self._waited_until) + overtime

    async def _unless(self, condition: Callable[[], bool], work: runtime.Fn[object]) -> None:
        """Do the work, but give it up as soon as the condition holds."""
        rivals: list[runtime.Fn[object]] = [work, partial(self._until, condition)]
        await runtime.any(rivals)

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._pause()

    async def _pause(self) -> None:
        seconds = timing().check_every
        if self._is_stopping() or self._config.max_jobs:
            seconds = min(seconds, STOPPING_CHECK_SECONDS)
        await runtime.with_timeout_opt(seconds, self._changed.wait)


def _claims_no_more(process: NodeProcess) -> bool:
    return process.shared.is_leaving or process.has_exited
