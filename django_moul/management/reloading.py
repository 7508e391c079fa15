"""`--reload`: run this command in a child process, and again whenever the code changes.

Django's own reloader takes the main thread and exits without warning. A supervisor needs that
thread for its signals, and time to finish its jobs.
"""

import logging
import os
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

from django.apps import apps
from django.utils import autoreload

from django_moul.engine.processes import Child, Parent, on_stop_signals

logger = logging.getLogger("django_moul")

WATCHED = "DJANGO_MOUL_WATCHED"  # Set in the child's environment.
CHECK_SECONDS = 0.5


class Reloader:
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
            time.sleep(CHECK_SECONDS)

    def _start(self) -> Child:
        command = [str(word) for word in autoreload.get_child_arguments()]
        worker = Child(command, os.environ | {WATCHED: "1"})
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
