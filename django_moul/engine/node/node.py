"""A process that runs jobs, from its start to its exit.

The event loop has a thread of its own. That leaves the main thread free to be the slot of a node
that has only one, since some things, such as `signal.signal`, work on no other thread.
"""

import asyncio
import logging
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NoReturn

from asgiref.sync import ThreadSensitiveContext
from django.dispatch import Signal

from django_moul import conf, runtime, signals
from django_moul.core import callbacks
from django_moul.core.threads import DatabaseThread, SerialExecutor, protect_this_thread
from django_moul.db import database, disconnect, notify
from django_moul.db.notify.fifo import FifoListener
from django_moul.db.sqlite import write_lock
from django_moul.engine import processes
from django_moul.engine.attempt import subprocesses
from django_moul.engine.attempt.attempt import Surroundings
from django_moul.engine.node.dispatcher import Dispatcher
from django_moul.engine.node.monitor import Monitor
from django_moul.engine.node.orm_threads import OrmThreadPool
from django_moul.engine.node.slots import Slots
from django_moul.engine.shared import ENVIRONMENT_KEY, Assignment, SharedFile, is_repeatable
from django_moul.flows.step_writer import StepWriter
from django_moul.jobs import layers
from django_moul.models import Node as NodeRow
from django_moul.timing import LAST_CALL_SECONDS, RETRY

logger = logging.getLogger("django_moul")

# The dispatcher holds locks while it waits for the GIL, which by default takes 5 ms each time.
SWITCH_SECONDS = 0.001
FLUSH_SECONDS = 0.5
RECEIVER_SECONDS = 5  # A node that is leaving waits this long for any one receiver.


def run_node() -> None:
    """Be the node that a supervisor has started this process to be."""
    file = SharedFile.inherit()
    del os.environ[ENVIRONMENT_KEY]  # A handler's subprocess would take itself for a node.
    supervisor = processes.Parent.inherit()
    assert supervisor
    supervisor.die_with_it()  # Without it, our jobs may be given to another node at any moment.
    Node(file.read_message(), file).run()


class Node:
    def __init__(self, assignment: Assignment, file: SharedFile) -> None:
        self._assignment = assignment
        self._file = file
        self._shared = file.state
        self._main_thread = SerialExecutor()

    def run(self) -> None:
        sys.setswitchinterval(SWITCH_SECONDS)
        write_lock.act_as_node()
        processes.reset_signals_in_forks()
        with callbacks.running(), processes.on_stop_signals(self._stop):
            self._send(signals.node_started)
            disconnect()
            loop_thread = SerialExecutor().start("moul-loop")
            loop_thread.submit(self._run_loop)
            self._main_thread.serve()
            callbacks.flush(FLUSH_SECONDS)

    def _run_loop(self) -> None:
        protect_this_thread()
        try:
            runtime.run(self._set_up_loop)
        except BaseException:
            logger.exception("Node %s failed.", self._assignment.name)
            _exit_abruptly(1)
        self._main_thread.stop()

    async def _set_up_loop(self) -> None:
        self._orm_threads = OrmThreadPool()
        loop = asyncio.get_running_loop()
        loop.set_default_executor(self._orm_threads.default)
        subprocesses.track(loop)
        async with ThreadSensitiveContext(executor=self._orm_threads.sensitive):
            await runtime.with_task_group(self._live)

    async def _live(self, group: runtime.TaskGroup) -> None:
        """A node's life: work, let the running jobs finish, interrupt the rest, and leave."""
        self._start_work(group)
        until = self._monitor.until
        await until(lambda: self._shared.is_leaving)
        callbacks.signal_thread.call_soon(partial(self._send, signals.node_stopping))
        await until(lambda: not self._has_jobs_to_wait_for())
        self._slots.interrupt_all()
        await runtime.with_timeout_opt(LAST_CALL_SECONDS, partial(until, self._is_all_recorded))
        await self._send_last_signal()
        await runtime.with_timeout_opt(LAST_CALL_SECONDS, self._save_outcomes)
        if self._monitor.must_leave_now:
            os._exit(0)
        if self._slots.running:
            _exit_abruptly(0)  # Python would wait for the stuck handler's thread.

    def _start_work(self, group: runtime.TaskGroup) -> None:
        name = self._assignment.name
        config = self._assignment.config
        is_single = config.concurrency == 1
        threads = (
            self._main_thread if is_single else ThreadPoolExecutor(config.concurrency, "moul-slot")
        )
        fifo = FifoListener.open(notify.folder(database().connection), name)
        self._slots = Slots(
            config.concurrency, group, threads, self._orm_threads, self._file.ledger
        )
        surroundings = Surroundings(
            [self._orm_threads.left_open_check], StepWriter(), self._file.ledger
        )
        self._dispatcher = Dispatcher(name, config, self._shared, fifo, self._slots, surroundings)
        self._monitor = Monitor(self._assignment, self._shared, self._slots, self._dispatcher)
        self._dispatcher_thread = DatabaseThread("moul-dispatcher")
        self._shared.is_quiet = False
        group.add_defer(self._dispatcher_thread.close)
        group.spawn_loop(self._monitor.check, no_wait=True)
        group.spawn_loop(self._dispatch, no_wait=True, retry=RETRY)

    async def _dispatch(self) -> None:
        await self._dispatcher_thread.call(self._dispatcher.run_cycle)
        self._monitor.check_now.signal()
        if self._dispatcher.is_finished:
            raise runtime.BreakFromSpawnLoop

    def _stop(self) -> None:
        grace_ends = time.monotonic() + conf.settings().shutdown_grace
        self._shared.stop(grace_ends, waits_for_unrepeatable=True)

    def _send(self, signal: Signal) -> None:
        signal.send_robust(NodeRow, node=self._assignment.name)

    def _has_jobs_to_wait_for(self) -> bool:
        held = self._dispatcher.recorder.held.copy()
        working = [attempt for attempt in held if not (attempt.outcome or attempt.is_stuck)]
        now = time.monotonic()
        if now < self._shared.grace_ends:
            return bool(working)
        has_unrepeatable = not all(is_repeatable(attempt.claim) for attempt in working)
        return has_unrepeatable and now < self._shared.stop_by

    def _is_all_recorded(self) -> bool:
        held = self._dispatcher.recorder.held.copy()
        only_stuck_are_left = bool(held) and all(attempt.is_stuck for attempt in held)
        return self._dispatcher.is_finished or only_stuck_are_left

    async def _save_outcomes(self) -> None:
        """Leave the supervisor what we could not record.

        It records that only when this process is gone, so a job whose thread still runs here
        cannot start again elsewhere.
        """

        def save() -> None:
            held = self._dispatcher.recorder.held.copy()
            self._file.write_message([attempt.abandoned() for attempt in held])
            self._shared.ended_at = time.monotonic()

        thread = SerialExecutor().start("moul-exit")  # `abandoned` may call a backoff function.
        thread.submit(protect_this_thread)
        await asyncio.wrap_future(thread.submit(save))

    async def _send_last_signal(self) -> None:
        callbacks.signal_thread.call_soon(partial(self._send, signals.node_stopped))
        sent = callbacks.signal_thread.caught_up()

        def is_over() -> bool:
            is_blocked = callbacks.signal_thread.is_blocked_for(RECEIVER_SECONDS)
            return sent.done() or is_blocked or time.monotonic() >= self._shared.grace_ends

        await self._monitor.until(is_over)


def _exit_abruptly(code: int) -> NoReturn:
    """Exit hooks will not run, so send off what we know to be buffered."""
    callbacks.flush(FLUSH_SECONDS)
    for flush in layers.hooks("flush_reports"):
        flush()
    for stream in sys.stdout, sys.stderr:
        with suppress(Exception):
            stream.flush()
    os._exit(code)
