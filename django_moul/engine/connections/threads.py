"""One thread's database connections, as its jobs take them and give them back.

Django gives each thread a *wrapper* for each alias: the object that `django.db.connection` stands
for. The wrapper holds the driver's connection, which `sessions.py` calls a *session*. Between jobs
a wrapper is closed as far as Django knows, and its session waits in `idle.py`. When Django next
connects, it is handed a waiting session in place of a new one.

Only its own thread touches anything here, except where a method says otherwise.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import ref

from django.db import connections

from django_moul import compat
from django_moul.engine.connections.idle import IdleSessions
from django_moul.engine.connections.limits import ConnectionLimit, leave_pool
from django_moul.engine.connections.refusals import connect_patiently
from django_moul.engine.connections.sessions import Session, SQLiteSession, open_session
from django_moul.engine.connections.statements import may_leave_state
from django_moul.jobs.context import CURRENT

# The connections to one alias that a node's async jobs hold at once. As many again are in reserve.
MAX_ASYNC = 32
# How many of a job's cursors are remembered before the list is cleared of those that are gone.
CURSORS_BETWEEN_SWEEPS = 1000


class NodeConnections:
    """What the threads of a node share."""

    def __init__(self) -> None:
        self.idle = IdleSessions()
        self._limits: dict[str, ConnectionLimit] = {}

    def limit(self, alias: str, pool_size: int | None, is_async: bool) -> ConnectionLimit | None:
        if pool_size:
            return self._limits.setdefault(alias, ConnectionLimit(pool_size))
        if is_async:
            return self._limits.setdefault(alias, ConnectionLimit(MAX_ASYNC, reserve=MAX_ASYNC))
        return None


class ThreadConnections:
    def __init__(self, node: NodeConnections, ask_back: Callable[[], None] | None = None) -> None:
        """An async job's thread gives `ask_back`, which must lead to a call of `share`."""
        self._node = node
        self._ask_back = ask_back
        self._aliases: dict[str, KeptConnection] = {}
        self._follow_new_aliases()

    def end_job(self) -> str | None:
        """Give everything back. If that rolled back a job's work, return the alias it was on."""
        rolled_back = None
        if len(self._aliases) != len(connections.settings):  # Some sites add one for each tenant.
            self._follow_new_aliases()
        for alias, kept in self._aliases.items():
            if kept.end_job():
                rolled_back = alias
        return rolled_back

    def share(self) -> None:
        """Between two calls of a job, give back what it can spare and another job needs."""
        for kept in self._aliases.values():
            kept.share()

    def in_transaction(self) -> set[str]:
        """The aliases that seem to be. Any thread may ask, since this sends no statement."""
        return {alias for alias, kept in self._aliases.items() if kept.seems_in_transaction()}

    def roll_back(self, aliases: set[str]) -> str | None:
        """In the middle of a job, undo its uncommitted work. Return an alias that had some."""
        undone = [alias for alias in aliases if self._aliases[alias].roll_back()]
        return min(undone, default=None)

    def _follow_new_aliases(self) -> None:
        self._aliases = {
            alias: self._aliases.get(alias)
            or KeptConnection(connections[alias], self._node, self._ask_back)
            for alias in list(connections)
        }


class KeptConnection:
    """One wrapper, and the session that it has for the present job."""

    def __init__(
        self, wrapper: Any, node: NodeConnections, ask_back: Callable[[], None] | None
    ) -> None:
        if not wrapper.in_atomic_block:
            wrapper.close()  # Start-up code may have connected on this thread, or to Django's pool.
        self._wrapper = wrapper
        self._idle = node.idle
        self._is_async = ask_back is not None
        self.ask_back = ask_back or (lambda: None)
        self._limit = node.limit(wrapper.alias, leave_pool(wrapper), self._is_async)
        self._has_place = False
        self._session: Session | None = None
        self._cursors: list[ref[Any]] = []
        self._is_setting_up = False
        self._has_state = False
        ours = compat.ConnectingMethods(self._connect, self._get_driver, self._make_cursor)
        self._django = compat.intercept_connecting(wrapper, ours)
        self._unused = compat.WrapperState(wrapper)

    # Django calls these.

    def _connect(self) -> None:
        wrapper = self._wrapper
        if self._limit and not self._has_place:
            self._wait_for_place(self._limit)
        self._has_state = False
        if wrapper.vendor != "sqlite":
            # The reset has undone the work of Django and the receivers, so they do it again.
            self._set_up(self._django.connect)
        elif not self._resume_sqlite():
            with self._unused.keeping_changes():
                self._set_up(self._django.connect)
            if isinstance(self._session, SQLiteSession):
                self._session.watch()
        is_watched = self._is_async or (self._session and not self._session.can_reset)
        if is_watched and self._watch not in wrapper.execute_wrappers:
            # It goes first, since `execute_wrapper` removes the last when its block ends.
            wrapper.execute_wrappers.insert(0, self._watch)

    def _get_driver(self, params: dict[str, Any]) -> Any:
        return connect_patiently(self._wrapper, partial(self._take_or_open, params))

    def _make_cursor(self, name: str | None = None) -> Any:
        cursor = self._set_up(self._django.cursor, name)
        self._cursors.append(ref(cursor))
        if len(self._cursors) % CURSORS_BETWEEN_SWEEPS == 0:
            self._cursors = [each for each in self._cursors if each()]
        return cursor

    def _watch(self, execute: Any, sql: str, params: Any, many: bool, context: Any) -> Any:
        if not (self._has_state or self._is_setting_up):
            self._has_state = may_leave_state(sql)
        return execute(sql, params, many, context)

    # Taking a session.

    def _wait_for_place(self, limit: ConnectionLimit) -> None:
        """The wait does not count against a sync job's timeout."""
        job = CURRENT.get(None)
        if self._is_async or job is None or job.cancelled:
            limit.enter(self)
        else:
            time_left = job.deadline - time.monotonic()
            job.deadline = math.inf
            try:
                limit.enter(self)
            finally:
                job.deadline = time.monotonic() + time_left
        self._has_place = True

    def _resume_sqlite(self) -> bool:
        if self._wrapper.in_atomic_block:
            return False
        self._session = self._idle.take(SQLiteSession.key_for(self._wrapper))
        if self._session:
            self._wrapper.connection = self._session.driver
        return self._session is not None

    def _take_or_open(self, params: dict[str, Any]) -> Any:
        self._session = self._idle.take((self._wrapper.alias, params))
        if self._session:
            self._session.resume(self._wrapper)
            return self._session.driver
        driver = self._django.new_driver(params)
        self._session = open_session(self._wrapper, driver, params)
        return driver

    def _set_up(self, function: Callable[..., Any], *args: object) -> Any:
        """What a backend runs as it connects or makes a cursor, it would run on any session.

        So that is not the job's own state. django-tenants sets the search path in this way.
        """
        was_setting_up = self._is_setting_up
        self._is_setting_up = True
        try:
            return function(*args)
        finally:
            self._is_setting_up = was_setting_up

    # Giving it back.

    def end_job(self) -> bool:
        """Return whether work was rolled back."""
        wrapper = self._wrapper
        rolled_back = False
        if wrapper.connection is not None:
            rolled_back = self._has_uncommitted_work()
            if rolled_back:
                self._close()
            else:
                self._give_back()
        if self._has_place:
            self._leave_place()
        if wrapper.connection is None:
            self._session = None
            self._unused.restore()
        else:
            wrapper.queries_log.clear()
        return rolled_back

    def share(self) -> None:
        """The job keeps its wrapper, and so its tenant, and takes a session at its next query."""
        if not (self._has_place and self._limit and self._limit.waiting):
            return
        wrapper = self._wrapper
        if wrapper.connection is not None:
            is_in_use = wrapper.in_atomic_block or not wrapper.autocommit or self._open_cursors()
            if is_in_use or self._has_state or self._has_uncommitted_work():
                return
            self._give_back()
            wrapper.close()  # A backend may have its own notes on the session to forget.
        self._leave_place()

    def roll_back(self) -> bool:
        """Return whether there was work to undo. The job keeps its wrapper, and so its tenant."""
        # Without autocommit, a middleware may be what commits.
        if self._wrapper.settings_dict["AUTOCOMMIT"] and self._has_uncommitted_work():
            self._close()
            return True
        return False

    def seems_in_transaction(self) -> bool:
        """MySQL's drivers do not say if raw SQL has begun one, but the others do."""
        driver = self._wrapper.connection
        if driver is None:
            return False
        if self._wrapper.in_atomic_block or not self._wrapper.autocommit:
            return True
        with suppress(Exception):  # Its own thread may have just closed it.
            if self._wrapper.vendor == "postgresql":
                return bool(driver.info.transaction_status)
            return self._wrapper.vendor == "sqlite" and bool(driver.in_transaction)
        return False

    def _has_uncommitted_work(self) -> bool:
        wrapper = self._wrapper
        if wrapper.in_atomic_block:
            return True
        if self._session:
            with suppress(Exception):  # If the connection is lost, Django's word has to do.
                return self._session.has_uncommitted_work()
        return bool(wrapper.settings_dict["AUTOCOMMIT"] and not wrapper.autocommit)

    def _give_back(self) -> None:
        wrapper = self._wrapper
        session = self._session
        try:
            if session is None or session.driver is not wrapper.connection:
                # We cannot keep this kind of connection, so treat it as Django does in a request.
                wrapper.close_if_unusable_or_obsolete()
                wrapper.health_check_enabled = True
            elif self._make_as_new(session):
                wrapper.connection = None
                self._idle.put(session)
            else:
                self._close()
        except Exception:  # The connection is broken.
            self._close()

    def _make_as_new(self, session: Session) -> bool:
        wrapper = self._wrapper
        # An unfinished iterator would hold on to a snapshot, or run a statement of its own in
        # some later job's transaction when it is collected.
        for cursor in self._open_cursors():
            cursor.close()
        self._cursors.clear()
        return (
            not wrapper.errors_occurred
            and wrapper.autocommit == wrapper.settings_dict["AUTOCOMMIT"]
            and time.monotonic() < session.retire_at
            and (session.can_reset or not self._has_state)
            and session.reset()
        )

    def _open_cursors(self) -> list[Any]:
        return [cursor for each in self._cursors if (cursor := each()) is not None]

    def _close(self) -> None:
        with suppress(Exception):
            compat.roll_back_atomic_blocks(self._wrapper)
        # SQLite does not let go of its locks on closing while a statement is unfinished.
        for cursor in self._open_cursors():
            with suppress(Exception):
                cursor.close()
        self._cursors.clear()
        with suppress(Exception):
            self._wrapper.close()

    def _leave_place(self) -> None:
        assert self._limit
        self._has_place = False
        self._limit.leave(self)
