"""Running `moul_worker` in a new interpreter with the same project: as a node, or for `--reload`.

From the command line, that is the same command again, as with Django's reloader. So whatever
`manage.py` sets up is set up there too. A script that calls `call_command` cannot be run again, as
it may do anything. Its nodes get its import path and its settings instead.
"""

import logging
import os
import pickle
import sys
import sysconfig
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import django
from django.apps import apps
from django.conf import ENVIRONMENT_VARIABLE, settings
from django.core.management import CommandError, call_command
from django.utils import autoreload

from django_moul.engine.processes import Child, Parent, on_stop_signals
from django_moul.engine.shared import Assignment, Launch, SharedFile

logger = logging.getLogger("django_moul")

WATCHED = "DJANGO_MOUL_WATCHED"  # Set in the environment of a reloader's child.
WATCH_SECONDS = 0.5

_START_NODE = f"""
import sys
verbosity, *sys.path[:] = sys.argv[1:]
from {__name__} import start_node
start_node(int(verbosity))
"""


def choose_launch(verbosity: int, declaring_modules: set[str]) -> Launch:
    if sys.argv[1:2] == ["moul_worker"] and "moul_worker" in sys.orig_argv:
        with suppress(RuntimeError):  # manage.py has changed to another folder.
            return Launch(command=_this_command())
    if "__main__" in declaring_modules:
        raise CommandError(
            "A worker is declared in the script that calls moul_worker, where nodes cannot find "
            "it. Move it to an app's workers.py, or to a module in MOUL['IMPORTS']."
        )
    command = [sys.executable, "-c", _START_NODE, str(verbosity), *sys.path]
    return Launch(command=command, settings=_pickled_settings())


def _this_command() -> list[str]:
    return [str(word) for word in autoreload.get_child_arguments()]


def _pickled_settings() -> dict[str, bytes]:
    """The caller may have changed settings. A test runner, for one, has chosen another database."""
    pickled = {}
    for name in filter(str.isupper, dir(settings)):
        try:
            if name != "SETTINGS_MODULE" and settings.is_overridden(name):  # type: ignore[misc]
                pickled[name] = pickle.dumps(getattr(settings, name))
        except Exception as error:
            # With a settings module, the node builds such a value for itself.
            if not os.environ.get(ENVIRONMENT_VARIABLE):
                raise CommandError(f"The setting {name} cannot be sent to nodes: {error}") from None
    return pickled


def start_node(verbosity: int) -> None:
    """The whole program of a node whose supervisor was started from a script."""
    assignment: Assignment = SharedFile.inherit().read_message()
    given = {name: pickle.loads(value) for name, value in assignment.launch.settings.items()}
    if os.environ.get(ENVIRONMENT_VARIABLE):
        for name, value in given.items():
            setattr(settings, name, value)
    else:
        settings.configure(**given)
    django.setup()
    call_command("moul_worker", verbosity=verbosity)


class Reloader:
    """Runs this command in a child process, and again whenever the code changes.

    Django's own reloader takes the main thread and exits without warning. A supervisor needs that
    thread for its signals, and time to finish its jobs.
    """

    def __init__(self) -> None:
        self._workers: list[Child] = []  # All but the last are finishing their jobs.
        self._signals = 0
        self._is_stopping = False

    def run(self) -> None:
        if parent := Parent.inherit():
            parent.follow(self._stop)
        with on_stop_signals(self._note_signal):
            self._follow_changes()
            self._stop(now=False)  # A worker may have started just as the stop began.
            for worker in self._workers:
                worker.process.wait()

    def _follow_changes(self) -> None:
        snapshot = _snapshots()
        files = snapshot()
        worker = self._start()
        has_failed = False
        while not self._is_stopping:
            before = files
            files = snapshot()
            if changed := before.items() ^ files.items():
                logger.info("%s changed, reloading.", min(changed)[0])
                worker.stop()
                worker = self._start()
                has_failed = False
            elif worker.process.poll() and not has_failed:
                logger.warning("The worker has stopped. It starts again when a file changes.")
                has_failed = True
            time.sleep(WATCH_SECONDS)

    def _start(self) -> Child:
        worker = Child(_this_command(), os.environ | {WATCHED: "1"})
        self._workers = [old for old in self._workers if old.process.poll() is None] + [worker]
        return worker

    def _note_signal(self) -> None:
        self._signals += 1
        self._stop(now=self._signals > 1)
        if self._signals > 2:  # A worker that hangs as it starts hears no request.
            for worker in self._workers:
                worker.process.kill()

    def _stop(self, now: bool) -> None:
        self._is_stopping = True
        for worker in self._workers:
            worker.stop(now=now)


def _snapshots() -> Callable[[], dict[Path, float]]:
    """Watches imported modules, and whole apps: nodes import some workers only when needed."""
    reloader = autoreload.StatReloader()
    for app in apps.get_app_configs():
        if not Path(app.path).is_relative_to(sysconfig.get_path("purelib")):
            reloader.watch_dir(app.path, "**/*.py")
    return lambda: dict(reloader.snapshot_files())
