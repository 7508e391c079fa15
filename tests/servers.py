"""Throwaway servers on loopback, for the tests and the benchmarks.

`python -m tests.servers postgres|mariadb -- COMMAND...` runs a command with DATABASE_URL set.
"""

import argparse
import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from glob import glob
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit

HOST = "127.0.0.1"
START_TIMEOUT = 60


def program(name: str) -> str:
    # Debian keeps its servers off an ordinary user's PATH.
    postgres = sorted(glob("/usr/lib/postgresql/*/bin"), reverse=True)
    path = os.pathsep.join([*postgres, *os.get_exec_path(), "/usr/sbin"])
    if found := shutil.which(name, path=path):
        return found
    raise FileNotFoundError(f"{name} is not installed, or not on PATH")


def at_port(url: str, port: int) -> str:
    parts = urlsplit(url)
    login, at, _ = parts.netloc.rpartition("@")
    return parts._replace(netloc=f"{login}{at}{HOST}:{port}").geturl()


def execute(url: str, statement: str) -> None:
    parts = urlsplit(url)
    if parts.scheme == "mysql":
        import MySQLdb

        connection = MySQLdb.connect(
            host=parts.hostname,
            port=parts.port or 3306,
            user=unquote(parts.username or ""),
            password=unquote(parts.password or ""),
        )
    else:
        import psycopg

        connection = psycopg.connect(url, autocommit=True)
    with closing(connection):
        connection.cursor().execute(statement)


@contextmanager
def fresh_database(server_url: str) -> Iterator[str]:
    """Yield the URL of a new, empty database, and drop it afterwards."""
    parts, name = urlsplit(server_url), f"moul_{uuid.uuid4().hex[:12]}"
    mysql = parts.scheme == "mysql"
    encoding = "CHARACTER SET utf8mb4" if mysql else "ENCODING 'UTF8' TEMPLATE template0"
    execute(server_url, f"CREATE DATABASE {name} {encoding}")
    try:
        yield parts._replace(path=f"/{name}").geturl()
    finally:
        execute(server_url, f"DROP DATABASE {name}" + ("" if mysql else " WITH (FORCE)"))


class Server:
    """A server at a free port, whose data lasts until the `with` block ends."""

    base_url: str
    stop_signal = signal.SIGKILL
    process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        with socket.create_server((HOST, 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = at_port(self.base_url, self.port)
        self.directory = Path(tempfile.mkdtemp(prefix="moul-"))
        self.log = self.directory / "log"
        try:
            self.install()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
        shutil.rmtree(self.directory)

    def install(self) -> None:
        """Write the files that the first start needs."""

    def command(self) -> list[str]:
        raise NotImplementedError

    def ping(self) -> None:
        execute(self.url, "SELECT 1")

    def start(self) -> None:
        self.process = self.process or self.spawn(*self.command())
        deadline = time.monotonic() + START_TIMEOUT
        while True:
            try:
                return self.ping()
            except ImportError:
                raise
            except Exception as error:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"No server started:\n{self.log.read_text()}") from error
            time.sleep(0.05)

    def stop(self) -> None:
        """Stop as in a crash: clients get no warning, and the next start has to recover."""
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait()
            self.process = None

    def restart(self) -> None:
        self.stop()
        self.start()

    def run(self, *command: str) -> None:
        if self.spawn(*command).wait():
            raise RuntimeError(f"{command[0]} failed:\n{self.log.read_text()}")

    def spawn(self, name: str, *arguments: str) -> subprocess.Popen[bytes]:
        account: dict[str, Any] = {}
        if os.geteuid() == 0:  # These servers refuse to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self.directory, nobody.pw_uid, nobody.pw_gid)
            account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        with self.log.open("ab") as log:
            return subprocess.Popen(
                [program(name), *arguments],
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # On Ctrl-C it must outlast its clients' clean-up.
                **account,
            )


class Postgres(Server):
    base_url = f"postgres://postgres@{HOST}/postgres"
    stop_signal = signal.SIGQUIT  # SIGKILL would leave its backends running.

    def install(self) -> None:
        self.run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "data")

    def command(self) -> list[str]:
        return ["postgres", "-D", "data", "-h", HOST, "-p", str(self.port), "-k", ""]


class MariaDB(Server):
    base_url = f"mysql://root@{HOST}/moul"

    def install(self) -> None:
        login = "--auth-root-authentication-method=normal"
        self.run("mariadb-install-db", *self.options(), "--skip-test-db", login)
        (self.directory / "init.sql").write_text("CREATE DATABASE IF NOT EXISTS moul;\n")

    def options(self) -> list[str]:
        return ["--no-defaults", f"--datadir={self.directory}/data"]

    def command(self) -> list[str]:
        return [
            "mariadbd",
            *self.options(),
            f"--bind-address={HOST}",
            f"--port={self.port}",
            f"--socket={self.directory}/socket",
            f"--init-file={self.directory}/init.sql",
            "--character-set-server=utf8mb4",
        ]


class PgBouncer(Server):
    """Transaction pooling in front of every database of a PostgreSQL server."""

    def __init__(self, postgres_url: str) -> None:
        self.base_url = postgres_url

    def install(self) -> None:
        server = urlsplit(self.base_url)
        password = f"password='{unquote(server.password)}'" if server.password else ""
        (self.directory / "pgbouncer.ini").write_text(
            "[databases]\n"
            f"* = host={server.hostname} port={server.port or 5432} "
            f"user={server.username} {password}\n"
            "[pgbouncer]\n"
            f"listen_addr = {HOST}\n"
            f"listen_port = {self.port}\n"
            "unix_socket_dir =\n"
            "auth_type = any\n"
            "pool_mode = transaction\n"
        )

    def command(self) -> list[str]:
        return ["pgbouncer", "pgbouncer.ini"]


class Redis(Server):
    base_url = f"redis://{HOST}/0"

    def command(self) -> list[str]:
        return ["redis-server", "--bind", HOST, "--port", str(self.port)]

    def ping(self) -> None:
        with socket.create_connection((HOST, self.port)) as connection:
            connection.sendall(b"PING\r\n")
            if (reply := connection.recv(64)) != b"+PONG\r\n":
                raise ConnectionError(reply)


class Proxy:
    """A TCP proxy in front of the server at `url`, whose connections can be cut."""

    def __init__(self, url: str) -> None:
        server = urlsplit(url)
        self.target = (server.hostname, server.port or (3306 if server.scheme == "mysql" else 5432))
        self.listener = socket.create_server((HOST, 0))
        self.url = at_port(url, self.listener.getsockname()[1])
        self.sockets: set[socket.socket] = set()
        self.lock = threading.Lock()
        self.is_up = True
        threading.Thread(target=self.accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.down()
        hang_up(self.listener)
        self.listener.close()

    def cut(self) -> None:
        """Drop every open connection."""
        with self.lock:
            hang_up(*self.sockets)

    def down(self) -> None:
        """Drop every open connection, and each new one until `up()`."""
        self.is_up = False
        self.cut()

    def up(self) -> None:
        self.is_up = True

    def accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                threading.Thread(target=self.serve, args=[client], daemon=True).start()

    def serve(self, client: socket.socket) -> None:
        with client, suppress(OSError), socket.create_connection(self.target) as server:
            with self.lock:
                if not self.is_up:
                    return
                self.sockets |= {client, server}
            replies = threading.Thread(target=forward, args=[server, client], daemon=True)
            replies.start()
            forward(client, server)
            replies.join()
            with self.lock:
                self.sockets -= {client, server}


def forward(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65536):
            sink.sendall(data)
    hang_up(source, sink)


def hang_up(*sockets: socket.socket) -> None:
    # Unlike close(), shutdown() wakes a thread that is blocked on the socket.
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def main() -> int:
    servers = {"postgres": Postgres, "mariadb": MariaDB}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", choices=servers)
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), servers[options.server]() as server:
        return subprocess.call(options.command, env=os.environ | {"DATABASE_URL": server.url})
    return 130


if __name__ == "__main__":
    sys.exit(main())
