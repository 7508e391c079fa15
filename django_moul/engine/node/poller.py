"""When a node looks at the queues: at each notification, and by polling behind them.

The dispatcher's thread owns a Poller. Other threads may only call `wake`.
"""

import socket
import time
from contextlib import suppress
from selectors import EVENT_READ, BaseSelector, DefaultSelector

from django_moul.db import Database, notify
from django_moul.db.notify.fifo import FifoListener
from django_moul.db.notify.postgres import COALESCE_SECONDS, PostgresListener
from django_moul.engine.cycle import Cycle
from django_moul.engine.shared import NodeConfig
from django_moul.rules import suspects

POLL_SECONDS = 0.1
NOTIFIED_POLL_SECONDS = 0.5  # Where every host's notifications arrive, polls find little.


class Poller:
    def __init__(self, fifo: FifoListener | None, config: NodeConfig, cycle: Cycle) -> None:
        self._cycle = cycle
        self.poll_at = 0.0
        self.has_seen_suspects = False  # A burst stays until they have run.
        self._config = config
        self._fifo = fifo
        self._postgres: PostgresListener | None = None
        self._is_asleep = False
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._selector = self._new_selector()

    def wake(self) -> None:
        """End `wait` early."""
        if self._is_asleep:
            self._is_asleep = False
            with suppress(BlockingIOError):
                self._wake_writer.send(b".")

    def expect_wake(self) -> None:
        """Call this before deciding how long to `wait`, so that no `wake` falls in between."""
        self._is_asleep = True

    def wait(self, db: Database, seconds: float) -> None:
        """Take in notifications. Sleep for one, but not past the next poll or due time."""
        self._listen(db)
        until_due = min(self._cycle.next_due) - time.time()
        seconds = min(seconds, until_due, self.poll_at - time.monotonic())
        heard = self._heard_from_postgres()
        events = self._selector.select(0 if heard else seconds)
        readable = [key.data for key, _ in events]
        self._is_asleep = False
        if self._wake_reader in readable:
            self._wake_reader.recv(4096)
        if self._fifo and self._fifo in readable:
            heard |= self._fifo.heard()
        if self._postgres in readable:
            heard |= self._heard_from_postgres()
        if heard:
            self._act_on(heard)

    def _act_on(self, heard: set[str]) -> None:
        if notify.RECHECK in heard:
            self._cycle.expect_recheck()
        if notify.ANYTHING in heard:
            self.poll_at = 0
        self._cycle.add(heard - {notify.ANYTHING, notify.RECHECK})

    def poll(self, db: Database) -> None:
        interval = NOTIFIED_POLL_SECONDS if self._postgres else POLL_SECONDS
        self.poll_at = time.monotonic() + interval
        self._cycle.poll(db)
        if self._config.burst and not self._config.runs_suspects:
            with db.reading():
                self.has_seen_suspects = suspects.are_unfinished(db, self._config.queues)

    def poll_within(self, seconds: float) -> None:
        self.poll_at = min(self.poll_at, time.monotonic() + seconds)

    def _listen(self, db: Database) -> None:
        """Subscribe again whenever the connection has been replaced."""
        wanted = db.connection.connection if db.can_listen() else None
        listening_on = self._postgres.driver if self._postgres else None
        if wanted is not listening_on:
            self._postgres = PostgresListener(db.connection) if wanted else None
            replaced = self._selector
            self._selector = self._new_selector()
            replaced.close()

    def _new_selector(self) -> BaseSelector:
        selector = DefaultSelector()
        for source in self._wake_reader, self._fifo, self._postgres:
            if source:
                selector.register(source, EVENT_READ, data=source)
        return selector

    def _heard_from_postgres(self) -> set[str]:
        heard = self._postgres.heard() if self._postgres else set()
        if heard:
            self.poll_within(1.5 * COALESCE_SECONDS)
        return heard
