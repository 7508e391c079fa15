"""The web process's side of `with_worker`: start a launcher, and hold a pipe to it.

    web process --> launcher --> moul_worker --> nodes

The pipe closes when the web process ends, even by SIGKILL, and the worker then stops. The web
process gets no thread and no signal handler, so it stays safe to fork, and its server's own signals
work as before.
"""

import atexit
import hashlib
import logging
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Literal, TypeVar

import psutil
from django.conf import settings
from django.core import mail

from django_moul.db import database
from django_moul.db.notify import folders
from django_moul.engine.processes import IS_POSIX, Child

logger = logging.getLogger("django_moul")

Application = TypeVar("Application")

# Set for the worker, so that a job which imports wsgi.py does not start another.
INSIDE_WORKER = "DJANGO_MOUL_INSIDE_WORKER"


def with_worker(
    application: Application,
    *,
    queues: str | Sequence[str] | None = None,
    concurrency: int | None = None,
    processes: int | Literal["auto"] | None = None,
    max_jobs: int | None = None,
    max_memory: int | None = None,
    verbosity: int | None = None,
    reload: bool = False,
) -> Application:
    """Keep one `moul_worker` running on this host, for as long as the site runs.

    Call it in wsgi.py or asgi.py. The options are the command's, and the application is returned
    as it is. If the worker cannot start, that is logged and the site serves without it.
    """
    if _is_test_run() or INSIDE_WORKER in os.environ:
        return application
    if queues is not None and not isinstance(queues, str):
        queues = ",".join(queues)
    options = {
        "--queues": queues,
        "--concurrency": concurrency,
        "--processes": processes,
        "--max-jobs": max_jobs,
        "--max-memory": max_memory,
        "--verbosity": verbosity,
    }
    arguments = [f"{name}={value}" for name, value in options.items() if value is not None]
    if reload:
        arguments.append("--reload")
    try:
        _start_launcher(_lock_path(queues), arguments)
    except Exception:
        logger.exception("The worker could not be started. The site runs, but its jobs wait.")
    return application


def _is_test_run() -> bool:
    # pytest imports test modules before Django's test environment, with its outbox, is set up.
    return "PYTEST_VERSION" in os.environ or hasattr(mail, "outbox")


def _lock_path(queues: str | None) -> str:
    """One lock for each database and choice of queues, so that no site's queues go unserved."""
    digest = hashlib.sha256(repr(queues).encode()).hexdigest()[:16]
    folder = folders.create(database().connection)
    return os.path.join(folder, f".worker-{digest}.lock") if folder else ""


def _environment() -> Mapping[str, str]:
    """What a new interpreter needs in order to find the same code and settings."""
    if not settings.SETTINGS_MODULE:
        raise RuntimeError("with_worker needs a settings module, not settings.configure().")
    return os.environ | {
        "DJANGO_SETTINGS_MODULE": settings.SETTINGS_MODULE,
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        INSIDE_WORKER: "1",
    }


def _start_launcher(lock_path: str, arguments: list[str]) -> None:
    command = [_python(), "-P", "-m", "django_moul.embedded.launcher", lock_path, *arguments]
    launcher = Child(command, _environment(), stdin=subprocess.DEVNULL)
    waiting_pid = os.getpid() if _is_servers_main_process() else None

    def stop() -> None:
        launcher.close()
        if os.getpid() == waiting_pid:  # A fork inherits this hook.
            launcher.process.wait()

    atexit.register(stop)


def _python() -> str:
    """Where a server embeds Python, as uWSGI does, `sys.executable` may be that server."""
    is_embedded = not sys.orig_argv or "uwsgi" in sys.modules
    if not is_embedded:
        return sys.executable
    name = f"python{sys.version_info.major}.{sys.version_info.minor}"
    return os.path.join(sys.exec_prefix, f"bin/{name}" if IS_POSIX else "python.exe")


def _is_servers_main_process() -> bool:
    """That process waits for the worker, because a container ends with it.

    One of the server's children must not wait: it may be leaving to be replaced, and requests would
    go unanswered. Such a child runs the same program as its parent, in its parent's process group.
    """
    if not IS_POSIX:
        return False
    if os.getpgrp() == os.getpid():
        return True
    try:
        return psutil.Process(os.getppid()).exe() != psutil.Process().exe()
    except psutil.Error:  # A server that runs as root has given this child to another user.
        return False
