"""One thread's database connections, as its jobs take them and give them back.

Django gives each thread a *wrapper* for each alias: the object that `django.db.connection` stands
for. When a job ends we drop the thread's wrappers, so Django makes new ones for the next job. Only
the driver's connection is kept (see `sessions.py`), and handed to a wrapper as it connects.

A connection that cannot be kept is treated as Django treats it at the end of a request.

Only its own thread touches anything here, except where a method says otherwise.
"""

import gc
import os
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn
from weakref import ref

from django.db import NotSupportedError, connections

from django_moul import compat, patches
from django_moul.engine.connections.sessions import IdleSessions, Session, open_session
from django_moul.engine.connections.waiting import ConnectionLimit, connect_patiently

# The connections to one server's alias that a node's async jobs hold, unless they are stalled.
MAX_ASYNC = 32
# How many of a job's cursors are remembered before the list is cleared of those that are gone.
CURSORS_BETWEEN_SWEEPS = 1000

# libpq's transaction statuses.
_IDLE = 0
_IN_TRANSACTION = 2
_UNKNOWN = 4
_MYSQL_IN_TRANSACTION = 1568  # "Transaction characteristics can't be changed while ..."


class NodeConnections:
    """What the threads of a node share."""

    def __init__(self) -> None:
        self.idle = IdleSessions()
        self._limits: dict[str, ConnectionLimit] = {}
        self._local = threading.local()
        self._inherited: list[object] = []
        self._create = patches.wrapper_creation(self._create_wrapper)
        if hasattr(os, "register_at_fork"):  # Windows has no fork.
            os.register_at_fork(after_in_child=self._disown)

    def serve_this_thread(self, *, is_async: bool = False) -> "ThreadConnections":
        thread = ThreadConnections(self, is_async)
        self._local.thread = thread
        thread.end_job()  # Start-up code may have used this thread's wrappers.
        return thread

    def limit(self, wrapper: Any, pool_size: int | None, is_async: bool) -> ConnectionLimit | None:
        if not pool_size and (not is_async or wrapper.vendor == "sqlite"):
            return None
        if wrapper.alias not in self._limits:
            limit = ConnectionLimit(pool_size or MAX_ASYNC, can_grow=not pool_size)
            self._limits.setdefault(wrapper.alias, limit)  # Another thread may have been quicker.
        return self._limits[wrapper.alias]

    def _create_wrapper(self, alias: str) -> Any:
        wrapper = self._create(alias)
        if thread := getattr(self._local, "thread", None):
            JobConnection(wrapper, thread)
        return wrapper

    def _disown(self) -> None:
        """Keep a handler's forked child off the node's connections.

        It starts with copies of them all. Whatever it sent on one, even the goodbye that a driver
        sends when it is collected, the server would take to come from the node.
        """
        gc.freeze()  # The other threads are gone, and their connections must not be collected.
        self._local.thread = None
        for wrapper in connections.all(initialized_only=True):
            self._inherited.append(wrapper.connection)
            compat.abandon_connection(wrapper)
        patches.refuse_sqlite_connections(_refuse_sqlite)


class ThreadConnections:
    def __init__(self, node: NodeConnections, is_async: bool) -> None:
        self.node = node
        self.is_async = is_async
        self.used: list[JobConnection] = []  # Those that have connected.

    def end_job(self) -> str | None:
        """Give everything back. If that rolled back a job's work, return the alias it was on."""
        rolled_back = None
        ended, self.used = self.used, []
        for each in ended:
            if each.end_job():
                rolled_back = each.alias
        persistent = [each.wrapper for each in self.used]
        # A site may add an alias for a tenant, and remove it again before the job ends.
        for alias in {*connections, *[each.alias for each in ended]}:
            wrapper = compat.existing_wrapper(alias)
            if wrapper is not None and wrapper not in persistent:
                del connections[alias]
                if wrapper.connection is not None:  # The project put it there itself.
                    with suppress(Exception):
                        wrapper.close()
        return rolled_back

    def in_transaction(self) -> set[str]:
        """The aliases that seem to be. Any thread may ask, since this sends no statement."""
        return {each.alias for each in self.used.copy() if _seems_in_transaction(each.wrapper)}

    def roll_back(self, aliases: set[str]) -> str | None:
        """In the middle of a job, undo its uncommitted work. Return an alias that had some."""
        undone = [each.alias for each in self.used if each.alias in aliases and each.roll_back()]
        return min(undone, default=None)


class JobConnection:
    """Follows one job's wrapper, through the methods with which it connects and closes."""

    def __init__(self, wrapper: Any, thread: ThreadConnections) -> None:
        self.wrapper = wrapper
        self.alias: str = wrapper.alias
        self._thread = thread
        self._idle = thread.node.idle
        self._limit = thread.node.limit(wrapper, compat.leave_pool(wrapper), thread.is_async)
        self._session: Session | None = None
        self._is_connecting = False
        self._cursors: list[ref[Any]] = []
        ours = (self._connect, self._get_driver, self._make_cursor, self._close_driver)
        self._django = compat.intercept_connecting(wrapper, compat.ConnectingMethods(*ours))
        self._server_facts = self._idle.server_facts(wrapper)
        vars(wrapper).update(self._server_facts)

    # Django calls these.

    def _connect(self) -> None:
        wrapper = self.wrapper
        if compat.existing_wrapper(self.alias) is not wrapper:
            # The project has made itself an extra wrapper, and may keep it after the job.
            compat.stop_intercepting(wrapper)
            self._django.connect()
            return
        if self not in self._thread.used:
            self._thread.used.append(self)
        if self._limit:
            self._limit.enter(self)
        # A reset undoes the work of Django and the receivers, so all of it is done for each job.
        self._is_connecting = True
        try:
            connect_patiently(wrapper, self._django.connect)
        finally:
            self._is_connecting = False
        if self._session and not self._session.server_facts:
            self._session.server_facts = compat.server_facts(wrapper)

    def _get_driver(self, params: dict[str, Any]) -> Any:
        if not self._is_connecting:  # The project wants a driver's connection for itself.
            return self._django.new_driver(params)
        self._session = self._idle.take(self.wrapper)
        if self._session:
            return self._session.resume(self.wrapper)
        for name in self._server_facts:  # The server may have changed since they were read.
            vars(self.wrapper).pop(name, None)
        driver = self._django.new_driver(params)
        self._session = open_session(self.wrapper, driver)
        return driver

    def _make_cursor(self, name: str | None = None) -> Any:
        cursor = self._django.cursor(name)
        self._cursors.append(ref(cursor))
        if len(self._cursors) % CURSORS_BETWEEN_SWEEPS == 0:
            self._cursors = [each for each in self._cursors if each()]
        return cursor

    def _close_driver(self) -> None:
        """A job that closes its connection gives its permit to another."""
        self._session = None
        try:
            self._django.close_driver()
        finally:
            self._return_permit()

    # The thread calls these.

    def roll_back(self) -> bool:
        """Return whether there was work to undo. The job keeps its wrapper, and so its tenant."""
        # Without autocommit, a middleware may be what commits.
        if self.wrapper.settings_dict["AUTOCOMMIT"] and _has_uncommitted_work(self.wrapper):
            self._close()
            return True
        return False

    def end_job(self) -> bool:
        """Return whether work was rolled back."""
        wrapper = self.wrapper
        rolled_back = _has_uncommitted_work(wrapper)
        try:
            if rolled_back:
                self._close()
            elif self._session:
                self._give_back(self._session)
            elif self._limit:  # It could not stay open without keeping its permit.
                self._close()
            else:
                wrapper.close_if_unusable_or_obsolete()
        except Exception:  # The connection is broken.
            self._close()
        self._return_permit()
        if wrapper.connection is None or wrapper.closed_in_transaction:
            compat.stop_intercepting(wrapper)
        else:  # Under CONN_MAX_AGE it serves the thread's next job, as it would the next request.
            wrapper.health_check_enabled = True
            wrapper.queries_log.clear()
            self._thread.used.append(self)
        return rolled_back

    def _give_back(self, session: Session) -> None:
        wrapper = self.wrapper
        self._close_cursors()
        is_fit = (
            session.driver is wrapper.connection
            and not wrapper.errors_occurred
            and not _driver_in_transaction(wrapper)
            and time.monotonic() < session.retire_at
        )
        if is_fit and session.reset():
            wrapper.connection = None
            self._idle.put(session)
        else:
            self._close()

    def _close_cursors(self) -> None:
        """An unfinished iterator would hold on to a snapshot, and on SQLite to its locks too.

        When it was collected, it might also run a statement in some later job's transaction.
        """
        cursors, self._cursors = self._cursors, []
        for each in cursors:
            if (cursor := each()) is not None:
                with suppress(Exception):
                    cursor.close()

    def _close(self) -> None:
        with suppress(Exception):
            compat.roll_back_atomic_blocks(self.wrapper)
        self._close_cursors()
        with suppress(Exception):
            self.wrapper.close()

    def _return_permit(self) -> None:
        if self._limit:
            self._limit.leave(self)


def _seems_in_transaction(wrapper: Any) -> bool:
    if wrapper.connection is None:
        return False
    return wrapper.in_atomic_block or not wrapper.autocommit or _driver_in_transaction(wrapper)


def _driver_in_transaction(wrapper: Any) -> bool:
    """MySQL's drivers do not say if raw SQL has begun a transaction, but the others do."""
    with suppress(Exception):  # Its own thread may have just closed it.
        if wrapper.vendor == "postgresql":
            return bool(wrapper.connection.info.transaction_status != _IDLE)
        return wrapper.vendor == "sqlite" and bool(wrapper.connection.in_transaction)
    return False


def _has_uncommitted_work(wrapper: Any) -> bool:
    """Ask the database, since Django knows nothing of a transaction begun in raw SQL."""
    if wrapper.connection is None:
        return False
    if wrapper.in_atomic_block:
        return True
    with suppress(Exception):  # If the connection is lost, Django's word has to do.
        if wrapper.vendor == "sqlite":
            return bool(wrapper.connection.in_transaction)
        if wrapper.vendor == "postgresql":
            return _postgres_has_work(wrapper.connection)
        if wrapper.vendor == "mysql":
            return _mysql_has_work(wrapper)
    return bool(wrapper.settings_dict["AUTOCOMMIT"] and not wrapper.autocommit)


def _postgres_has_work(driver: Any) -> bool:
    status = driver.info.transaction_status
    if status == _UNKNOWN:
        raise driver.OperationalError("The connection is lost.")
    if status == _IN_TRANSACTION:  # Without autocommit, even a read begins one.
        with suppress(driver.Error), driver.cursor() as cursor:
            cursor.execute("SELECT WHERE txid_current_if_assigned() IS NOT NULL")
            return bool(cursor.rowcount)
    return bool(status != _IDLE)


def _mysql_has_work(wrapper: Any) -> bool:
    """The drivers do not pass on the server's flag, and only MariaDB has a variable for it."""
    driver = wrapper.connection
    with driver.cursor(wrapper.Database.cursors.Cursor) as cursor:
        if wrapper.mysql_is_mariadb:
            cursor.execute("SELECT @@in_transaction")
            return bool(cursor.fetchone()[0])
        try:
            cursor.execute("SET TRANSACTION READ ONLY")
        except driver.Error as error:
            if error.args[0] != _MYSQL_IN_TRANSACTION:
                raise
            return True
    driver.rollback()  # Otherwise that statement would apply to the next transaction.
    return False


def _refuse_sqlite(*args: object) -> NoReturn:
    """SQLite's own record of its locks is copied too, so even a new connection is unsafe.

    It would wait for ever for threads that are gone, or write under locks that it does not hold.
    """
    raise NotSupportedError(
        "A process forked from a worker cannot use SQLite, since it inherits other threads' locks. "
        'Start it afresh: multiprocessing.get_context("spawn").Pool(initializer=django.setup).'
    )
