"""Keeping a driver's connection, here called a *session*, from one job to the next.

A session is kept only if we know all that was done to open it, and can either undo or notice all
that a job may do to it. `open_session` has those conditions. No job's SQL is ever looked at.
"""

import atexit
import math
import random
import sqlite3
import threading
import time
from contextlib import suppress
from copy import copy
from functools import cache, partial
from typing import Any

from django_moul import compat, db
from django_moul.db.sqlite.driver import Connection as SQLiteConnection

# A connection is replaced after this long unless CONN_MAX_AGE says otherwise, so that handlers
# follow a failover or a change to the server's defaults.
LIFETIME_SECONDS = 60
IDLE_SECONDS = 1
MAX_IDLE = 64
SWEEP_SECONDS = 0.25
# A reset has just shown that the connection works. After this long, it is tested again.
TRUSTED_SECONDS = 0.002

# Any other backend may set up a new connection in some way that a reset would undo.
KNOWN_BACKENDS = {
    "django.db.backends.base.base",
    "django.db.backends.sqlite3.base",
    "django.db.backends.postgresql.base",
    "django.db.backends.mysql.base",
    "django.contrib.gis.db.backends.postgis.base",
    "django_tenants.postgresql_backend.base",
}
_LOGIN_SETTINGS = ("NAME", "USER", "PASSWORD", "HOST", "PORT", "TIME_ZONE")


def login_of(wrapper: Any) -> object:
    """The settings from which a known backend opens a connection. A site may change them."""
    settings = wrapper.settings_dict
    return [settings[name] for name in _LOGIN_SETTINGS], settings["OPTIONS"].copy()


def open_session(wrapper: Any, driver: Any) -> "Session | None":
    """The session for a connection that has just opened, or None if it cannot be kept."""
    kind = _kind_of_session(type(wrapper), type(driver))  # type: ignore[arg-type]
    return kind(wrapper, driver) if kind and kind.can_keep(wrapper, driver) else None


@cache
def _kind_of_session(backend: Any, driver: type) -> "type[Session] | None":
    if any(each.__module__ not in KNOWN_BACKENDS for each in backend.__mro__[:-1]):
        return None
    if driver is SQLiteConnection:
        return SQLiteSession
    if backend.get_new_connection.__module__ not in KNOWN_BACKENDS:  # The project has replaced it.
        return None
    # PyMySQL is not among these, since it has no way to reset a session.
    return {
        "psycopg.Connection": Psycopg3Session,
        "psycopg2.extensions.connection": Psycopg2Session,
        "MySQLdb.connections.Connection": MySQLSession,
    }.get(f"{driver.__module__}.{driver.__name__}")


class Session:
    """One thread at a time uses a session. Any method but `close` may raise a driver's error."""

    def __init__(self, wrapper: Any, driver: Any) -> None:
        self.driver = driver
        self.alias = wrapper.alias
        self.login = login_of(wrapper)
        # What Django has asked the server about itself, so that each new wrapper need not ask.
        self.server_facts: dict[str, object] = {}
        self.idle_since = 0.0
        max_age = wrapper.settings_dict["CONN_MAX_AGE"]
        now = time.monotonic()
        self._wanted_until = math.inf if max_age is None else now + max_age
        self.retire_at = now + LIFETIME_SECONDS if max_age == 0 else self._wanted_until

    @staticmethod
    def can_keep(wrapper: Any, driver: Any) -> bool:
        """Whether a reset would leave this connection as it is now, when it has just opened."""
        raise NotImplementedError

    def reset(self) -> bool:
        """Remove what a job has left, and say whether the connection is now as good as new."""
        raise NotImplementedError

    def resume(self, wrapper: Any) -> Any:
        """Do for a wrapper what its `get_new_connection` would, and return the connection."""
        return self.driver

    def ping(self) -> None:
        """Raise if the server has gone."""

    def is_spare(self, now: float) -> bool:
        """Whether it has been idle for long enough to close."""
        return now > max(self.idle_since + IDLE_SECONDS, self._wanted_until)

    def close(self) -> None:
        with suppress(Exception):
            self.driver.close()


_SQLITE_OPTIONS = {"cached_statements", "init_command", "timeout", "transaction_mode"}
_SQLITE_NAMES = set(dir(SQLiteConnection))
_SQLITE_CHANGES = {sqlite3.SQLITE_PRAGMA, sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_DETACH}
# The driver's methods that change a connection without a statement, such as `create_function` and
# `set_authorizer`, or that leave something open which Django never sees.
_SQLITE_METHODS = [
    name
    for name in _SQLITE_NAMES
    if name.startswith(("create_", "set", "enable_", "load_", "deserialize", "execute", "blobopen"))
]


class SQLiteSession(Session):
    """SQLite has no reset. But it reports what each statement does, so a change is noticed."""

    def __init__(self, wrapper: Any, driver: Any) -> None:
        super().__init__(wrapper, driver)
        self._is_changed = False
        wrapper.connection = driver
        db.set_up(wrapper)  # Our own pragmas would otherwise count as a change.
        driver.set_authorizer(self._note_action)
        for name in _SQLITE_METHODS:
            setattr(driver, name, partial(self._note_call, name))
        self._options = self._read_options()

    @staticmethod
    def can_keep(wrapper: Any, driver: Any) -> bool:
        options = wrapper.settings_dict["OPTIONS"]
        return options.keys() <= _SQLITE_OPTIONS and not wrapper.is_in_memory_db()

    def reset(self) -> bool:
        if self.driver.readers:  # A half-read cursor would keep the database as it was.
            for cursor in list(self.driver.readers):
                cursor.close()
        return not self._is_changed and self._read_options() == self._options

    def _read_options(self) -> object:
        driver = self.driver
        mode = getattr(driver, "autocommit", None)  # Python 3.11 lacks it.
        return driver.row_factory, driver.text_factory, mode, vars(driver).keys() - _SQLITE_NAMES

    def _note_action(self, action: int, name: Any, detail: Any, schema: Any, trigger: Any) -> int:
        """SQLite calls this as it compiles a statement, so a repeated statement costs nothing."""
        is_private_write = schema not in ("main", None) and action != sqlite3.SQLITE_READ
        if is_private_write or action in _SQLITE_CHANGES:
            self._is_changed = True
        return sqlite3.SQLITE_OK

    def _note_call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        self._is_changed = True
        return getattr(SQLiteConnection, name)(self.driver, *args, **kwargs)


# This is DISCARD ALL without DISCARD PLANS: no job can see the plans, and foreign key checks use
# them. Spelled out, it can share a round trip with setting the time zone, and with undoing setseed.
_POSTGRES_RESET = (
    "CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ALL; DEALLOCATE ALL; UNLISTEN *; "
    "DISCARD TEMP; DISCARD SEQUENCES; "
    "SELECT pg_catalog.pg_advisory_unlock_all(), pg_catalog.setseed({seed})"
)
_POSTGRES_LOGIN = """SELECT pg_catalog.pg_backend_pid(), EXISTS (
    SELECT FROM pg_catalog.pg_event_trigger WHERE evtevent = 'login' AND evtenabled <> 'D')"""
_seeds = random.Random()  # A job may seed the module's own generator.
# libpq's statuses of a result.
_COMMAND_OK = 1
_ROWS_OK = 2


class PostgresSession(Session):
    def __init__(self, wrapper: Any, driver: Any) -> None:
        super().__init__(wrapper, driver)
        self._isolation_level = wrapper.isolation_level
        zone = (wrapper.timezone_name or "").replace("'", "''")
        self._set_zone = f"; SET TIME ZONE '{zone}'" if zone else ""

    @staticmethod
    def can_keep(wrapper: Any, driver: Any) -> bool:
        driver.autocommit = True  # Django is about to set this as the project wants it.
        with driver.cursor() as cursor:
            cursor.execute(_POSTGRES_LOGIN)
            process, has_login_trigger = cursor.fetchone()
        # A pooler makes up the process id. A reset sent through it would reach some other
        # client's session, and take away the role or search path that it has set.
        return process == driver.info.backend_pid and not has_login_trigger

    def resume(self, wrapper: Any) -> Any:
        wrapper.isolation_level = self._isolation_level
        return self.driver

    def ping(self) -> None:
        self._run("SELECT 1")

    def _reset_server(self) -> None:
        self._run(_POSTGRES_RESET.format(seed=_seeds.uniform(-1, 1)) + self._set_zone)

    def _run(self, sql: str) -> None:
        """Run SQL without beginning a transaction."""
        raise NotImplementedError


class Psycopg3Session(PostgresSession):
    """psycopg's connection is a thin object around libpq's, so each job gets a new one."""

    def __init__(self, wrapper: Any, driver: Any) -> None:
        super().__init__(wrapper, driver)
        self._renew = compat.psycopg_renewer(driver)

    def reset(self) -> bool:
        self._reset_server()
        while self.driver.pgconn.notifies():
            pass
        self.driver = self._renew(self.driver)
        return True

    def _run(self, sql: str) -> None:
        # A cursor would cost more than the server's work here.
        result = self.driver.pgconn.exec_(sql.encode())
        if result.status not in (_COMMAND_OK, _ROWS_OK):
            raise self.driver.OperationalError(result.error_message.decode(errors="replace"))


class Psycopg2Session(PostgresSession):
    # All that can be set on its connection, but for `autocommit`, which Django sets each time.
    _OPTIONS = (
        *("isolation_level", "readonly", "deferrable", "encoding"),
        *("cursor_factory", "string_types", "binary_types"),
    )

    def __init__(self, wrapper: Any, driver: Any) -> None:
        super().__init__(wrapper, driver)
        self._options = [copy(option) for option in self._read_options()]

    def reset(self) -> bool:
        self._reset_server()
        self.driver.notices = []
        self.driver.notifies = []
        return self._read_options() == self._options

    def _read_options(self) -> list[object]:
        return [getattr(self.driver, name) for name in self._OPTIONS]

    def _run(self, sql: str) -> None:
        self.driver.autocommit = True
        with self.driver.cursor() as cursor:
            cursor.execute(sql)


# The options that mysqlclient turns into statements, and those that outlast a new login.
_MYSQL_OPTIONS = {
    *("charset", "collation", "init_command", "sql_mode"),
    *("compress", "isolation_level", "local_infile", "ssl", "ssl_mode", "use_unicode"),
    *("connect_timeout", "read_timeout", "write_timeout"),
}


class MySQLSession(Session):
    """Logging in again resets a session, except that MariaDB keeps its role."""

    def __init__(self, wrapper: Any, driver: Any) -> None:
        super().__init__(wrapper, driver)
        self._params = wrapper.get_connection_params()
        # Asking for the role costs a round trip, which a user who has none is spared.
        any_role = "SELECT COUNT(*) FROM information_schema.applicable_roles"
        is_mariadb = "mariadb" in driver.get_server_info().lower()
        self._has_roles = not is_mariadb or bool(_mysql_value(driver, any_role))
        self._role = self._read_role()
        self._options = [copy(option) for option in self._read_options()]

    @staticmethod
    def can_keep(wrapper: Any, driver: Any) -> bool:
        settings = wrapper.settings_dict
        has_login = settings["USER"] and settings["NAME"]
        if not has_login or settings["OPTIONS"].keys() - _MYSQL_OPTIONS:
            return False
        # The server runs `init_connect` for a new connection, but not for a second login.
        return not _mysql_value(driver, "SELECT @@GLOBAL.init_connect")

    def reset(self) -> bool:
        if self._read_options() != self._options:
            return False
        driver, params = self.driver, self._params
        driver.change_user(params["user"], params.get("password", ""), params["database"])
        if params.get("init_command"):
            with driver.cursor() as cursor:
                cursor.execute(params["init_command"])
        if params.get("init_command") or params.get("collation"):
            driver.set_character_set(params["charset"], params.get("collation"))
        if params.get("sql_mode"):
            driver.set_sql_mode(params["sql_mode"])
        return self._read_role() == self._role

    def ping(self) -> None:
        _mysql_value(self.driver, "SELECT 1")

    def _read_role(self) -> object:
        return _mysql_value(self.driver, "SELECT CURRENT_ROLE()") if self._has_roles else None

    def _read_options(self) -> list[object]:
        return [*vars(self.driver).values(), self.driver.converter]


def _mysql_value(driver: Any, sql: str) -> object:
    driver.query(sql)
    return driver.store_result().fetch_row()[0][0]


class IdleSessions:
    """The sessions that no job is using. Any handler's thread may put and take them."""

    def __init__(self) -> None:
        self._sessions: list[Session] = []  # The most recently used is last.
        self._lock = threading.Lock()
        self._is_sweeping = False
        atexit.register(self._close_all)

    def put(self, session: Session) -> None:
        session.idle_since = time.monotonic()
        with self._lock:
            self._sessions.append(session)
            oldest = self._sessions.pop(0) if len(self._sessions) > MAX_IDLE else None
            if not self._is_sweeping:
                threading.Thread(target=self._sweep, name="moul-idle", daemon=True).start()
                self._is_sweeping = True
        if oldest:
            oldest.close()

    def take(self, wrapper: Any) -> Session | None:
        """A working session. It is the last one used, so that those not needed fall idle."""
        while session := self._pop(wrapper.alias):
            with suppress(Exception):
                if session.login == login_of(wrapper):
                    if time.monotonic() > session.idle_since + TRUSTED_SECONDS:
                        session.ping()
                    return session
            session.close()
        return None

    def server_facts(self, wrapper: Any) -> dict[str, object]:
        """Those of the session that this wrapper is likely to take."""
        with self._lock:
            session = self._last(wrapper.alias)
        if session and session.server_facts and session.login == login_of(wrapper):
            return session.server_facts
        return {}

    def _last(self, alias: str) -> Session | None:
        for session in reversed(self._sessions):
            if session.alias == alias:
                return session
        return None

    def _pop(self, alias: str) -> Session | None:
        with self._lock:
            if session := self._last(alias):
                self._sessions.remove(session)
        return session

    def _sweep(self) -> None:
        """Close the sessions that are no longer needed, for as long as any are idle."""
        is_needed = True
        while is_needed:
            time.sleep(SWEEP_SECONDS)
            now = time.monotonic()
            with self._lock:
                spare = [session for session in self._sessions if session.is_spare(now)]
                self._sessions = [session for session in self._sessions if session not in spare]
                is_needed = self._is_sweeping = bool(self._sessions)
            for session in spare:
                session.close()

    def _close_all(self) -> None:
        with self._lock:
            while self._sessions:
                self._sessions.pop().close()
